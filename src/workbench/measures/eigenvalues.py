"""The eigenvalues of a symmetric matrix that fits in a core's cache, in a little over half of LAPACK's time.

The method is LAPACK's: reflections make the matrix tridiagonal, and QL steps make that diagonal. LAPACK passes over the
matrix twice for each reflection, which pays only once it no longer fits in the cache. Here one pass does both.
"""

import math

import numpy as np

from workbench.core.simd import kernel, summing_kernel
from workbench.core.sources import aligned_empty
from workbench.core.types import Array

_LARGEST_SIDE = 1280
_TILE = 32  # every loop over a row covers a multiple of this, so none has values left over from its vectors
_NEGLIGIBLE = 2.0**-106  # a square, beside entries of at most 1: its root is half of float64's rounding
_MOST_STEPS = 50  # for one eigenvalue; two are usual


def gram_eigenvalues(gram: Array) -> Array:
    """Ascending, each to within about 1e-14 of the largest. The matrix is some xᵀ·x, finite and not zero."""
    side = len(gram)
    if side > _LARGEST_SIDE:
        return np.linalg.eigvalsh(gram)
    largest = gram.diagonal().max()
    padded = aligned_empty((-(-side // _TILE) * _TILE,) * 2, np.float64, 64)
    np.divide(gram, largest, out=padded[:side, :side])
    padded[side:] = padded[:, side:] = 0
    diagonal, squares = np.empty(side), np.zeros(side)
    _tridiagonalise(padded, aligned_empty((4, len(padded)), np.float64, 64), diagonal, squares)
    if not _diagonalise(diagonal, squares):
        return np.linalg.eigvalsh(gram)
    return np.sort(diagonal) * largest


@summing_kernel
def _tridiagonalise(matrix: Array, room: Array, diagonal: Array, squares: Array) -> None:
    """Fill `diagonal`, and `squares[i]` with the square of the entry that joins i and i + 1. `matrix` is used up.

    From the last row up, the reflection I - u·uᵀ clears each row but for two entries. It changes the rest by
    -(v·wᵀ + w·vᵀ), where v is u; that change is made during the pass that works out the next reflection's product.
    """
    u, product, v, w = room[0], room[1], room[2], room[3]
    for j in range(len(u)):
        u[j] = product[j] = v[j] = w[j] = 0
    for last in range(len(diagonal) - 1, -1, -1):
        for j in range(last + 1):
            u[j] = matrix[last, j] - v[last] * w[j] - w[last] * v[j]
        diagonal[last], u[last] = u[last], 0
        if last == 0:
            break
        square = 0.0
        for j in range(last):
            square += u[j] * u[j]
        squares[last - 1], scale = square, 0.0
        if square > _NEGLIGIBLE:
            length = math.copysign(math.sqrt(square), u[last - 1])
            u[last - 1] += length
            scale = 1 / math.sqrt(length * u[last - 1])
        for j in range(last):
            u[j] *= scale
        _update_and_multiply(matrix, last, v, w, u, product)
        overlap = 0.0
        for j in range(last):
            overlap += product[j] * u[j]
        for j in range(last):
            v[j], w[j] = u[j], product[j] - overlap / 2 * u[j]
        v[last] = w[last] = 0


@summing_kernel
def _update_and_multiply(matrix: Array, rows: int, v: Array, w: Array, u: Array, product: Array) -> None:
    """On the first `rows` rows: `matrix -= v·wᵀ + w·vᵀ`, and then `product = matrix @ u`.

    Tiles above the diagonal are left alone, since they mirror those below. Two rows share each load of a vector.
    """
    for i in range(0, rows, 2):
        upper, lower = matrix[i], matrix[i + 1]
        v0, w0, u0, v1, w1, u1 = v[i], w[i], u[i], v[i + 1], w[i + 1], u[i + 1]
        tile_start, sum0, sum1 = np.uint64(i - i % _TILE), 0.0, 0.0
        for j in range(tile_start + np.uint64(_TILE)):
            x, y = upper[j] - v0 * w[j] - w0 * v[j], lower[j] - v1 * w[j] - w1 * v[j]
            upper[j], lower[j] = x, y
            sum0, sum1 = sum0 + x * u[j], sum1 + y * u[j]
            product[j] += x * u0 + y * u1 if j < tile_start else 0.0
        product[i], product[i + 1] = sum0, sum1


@kernel
def _diagonalise(diagonal: Array, squares: Array) -> bool:
    """Turn `diagonal` into the eigenvalues, by Pal, Walker and Kahan's QL steps. False if one did not settle."""
    for first in range(len(diagonal) - 1):
        for _ in range(_MOST_STEPS):
            end = first
            while squares[end] > _NEGLIGIBLE:  # the last one is zero
                end += 1
            if end == first:
                break
            # The shift is the eigenvalue of the first two rows that is nearer to the first entry.
            half_gap = (diagonal[first + 1] - diagonal[first]) / 2
            root = math.copysign(math.sqrt(half_gap * half_gap + squares[first]), half_gap)
            shift = diagonal[first] - squares[first] / (half_gap + root)
            # Each rotation is known by the squares of its cosine and sine, so no root is taken.
            cosine, sine, gamma = 1.0, 0.0, diagonal[end] - shift
            pivot = gamma * gamma
            for i in range(end - 1, first - 1, -1):
                total, previous_cosine, previous_gamma = pivot + squares[i], cosine, gamma
                squares[i + 1] = sine * total
                cosine, sine = pivot / total, squares[i] / total
                gamma = cosine * (diagonal[i] - shift) - sine * previous_gamma
                diagonal[i + 1] = previous_gamma + (diagonal[i] - gamma)
                pivot = gamma * gamma * (total / pivot) if pivot > 1e-200 else previous_cosine * squares[i]
            squares[first], diagonal[first] = sine * pivot, shift + gamma
        else:
            return False
    return True
