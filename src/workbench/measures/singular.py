"""Singular values and leading vectors of lazy matrices, in float64.

They come from the eigenvalues of the smaller Gram matrix, which is several times quicker than an SVD and is summed a
band of rows at a time. So a thread holds a few squares of the shorter side, however long the other is.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from operator import iadd
from typing import Any, NamedTuple, TypeVar

import numpy as np

from workbench.core import layout, tiles
from workbench.core.arrays import LazyArray
from workbench.core.scan import ExecutorLike, Job
from workbench.core.sources import unless_stopped
from workbench.core.tiles import Box
from workbench.core.types import Array
from workbench.measures.whole import scan_whole

Result = TypeVar("Result")

_BAND_VALUES = 1 << 20
# Squaring turns singular values below about 1e-8 of the largest into noise. At this ratio they still have four digits.
_SMALLEST_TRUSTED = 1e-6
_SQUARES_HELD = 5  # the Gram matrix, and LAPACK's copy, workspace and vectors
_SAFE_SQUARES = (1e-200, 1e200)


class Truncation(NamedTuple):
    """The nearest matrix of a lower rank, `left * values @ right`, and the Frobenius norms that say how near it is."""

    left: Array  # (rows, rank)
    values: Array  # largest first
    right: Array  # (rank, columns)
    norm: float  # of the whole matrix
    error: float  # of what is left out, to within 1e-7 of `norm`


def scan_matrices(
    matrices: Sequence[LazyArray], function: Callable[[LazyArray], Result], executor: ExecutorLike, label: str
) -> list[Result]:
    """`function` of each matrix, one matrix a thread. It must be picklable, and no matrix may be empty.

    >>> scan_matrices([wb.open({"w": np.diag([3.0, -4.0])}).checkpoint.listing["w"]], singular_values, None, "Spectra")
    [array([4., 3.])]
    """
    side = max((min(matrix.shape) for matrix in matrices), default=1)
    jobs = [Job((matrix,)) for matrix in matrices]
    return scan_whole(jobs, partial(_of_matrix, function), _SQUARES_HELD * 8 * side**2, executor, label)


def _of_matrix(function: Callable[[LazyArray], Result], job: Job, _: Box) -> Result:
    return function(job.arrays[0])


def singular_values(matrix: LazyArray) -> Array:
    """All of them, largest first, each to within 1e-9 of the largest. All are NaN if any value is not finite."""
    from workbench.measures.eigenvalues import gram_eigenvalues

    tall = _tall(matrix)
    gram, unit = _gram(tall)
    if not np.isfinite(unit) or not unit:
        return np.full(len(gram), np.nan if unit else 0.0)
    values = np.sqrt(gram_eigenvalues(gram)[::-1].clip(min=0))
    if values[-1] < _SMALLEST_TRUSTED * values[0]:
        values = _by_qr(tall, unit)
    with np.errstate(over="ignore"):
        return values * unit


def _by_qr(tall: LazyArray, unit: float) -> Array:
    """For a nearly singular matrix. The triangle of `tall / unit` has its singular values, with nothing squared."""
    triangle: Any = np.empty((0, tall.shape[1]))
    for band in _bands(tall):
        triangle = np.linalg.qr(np.concatenate([triangle, band / unit]), mode="r")
    return np.linalg.svd(triangle, compute_uv=False)


def truncate(matrix: LazyArray, rank: int) -> Truncation:
    """The leading `rank` singular values and vectors, or as many as there are.

    Where the matrix is zero or not finite, all are zero and `norm` tells which.
    """
    tall = _tall(matrix)
    rank = min(rank, tall.shape[1])
    gram, unit = _gram(tall)
    if not np.isfinite(unit) or not unit:
        rows, columns = matrix.shape
        return Truncation(np.zeros((rows, rank)), np.zeros(rank), np.zeros((rank, columns)), unit, unit)
    squares, vectors = np.linalg.eigh(gram)
    short = np.ascontiguousarray(vectors[:, ::-1][:, :rank])
    long = np.concatenate([band @ short for band in _bands(tall)]) / unit
    values = np.linalg.norm(long, axis=0)
    np.divide(long, values, out=long, where=values > 0)
    order = np.argsort(-values, kind="stable")  # rounding may have swapped near equals
    left, right = (long, short) if tall is matrix else (short, long)
    norm, error = np.sqrt([gram.trace(), max(squares[:-rank].sum(), 0)]) * unit
    return Truncation(left[:, order], values[order] * unit, right[:, order].T, float(norm), float(error))


def _tall(matrix: LazyArray) -> LazyArray:
    rows, columns = matrix.shape
    return matrix if rows >= columns else layout.transpose(matrix)


def _bands(tall: LazyArray) -> Iterator[Array]:
    width = tall.shape[1]
    for box in unless_stopped(tiles.boxes(tall.shape, (max(width, _BAND_VALUES // width), width))):
        yield tall.values(box).astype(np.float64, copy=False)


def _gram(tall: LazyArray) -> tuple[Array, float]:
    """The Gram matrix of `tall / unit`, and that unit: 1, unless squares would overflow or vanish.

    The unit is 0 for a matrix of zeros, and is not finite where a value is not.
    """
    with np.errstate(all="ignore"):
        gram = _summed_gram(_bands(tall))
        squares = gram.trace()
    low, high = _SAFE_SQUARES
    if low < squares < high:
        return gram, 1.0
    largest = float(np.max([np.abs([band.max(), band.min()]) for band in _bands(tall)]))
    if 0 < largest < np.inf:
        gram = _summed_gram(band / largest for band in _bands(tall))
    return gram, largest


def _summed_gram(bands: Iterator[Array]) -> Array:
    # Most matrices of a difference between two models may be zero, and those need no product.
    return reduce(iadd, (band.T @ band if band[0].any() or band.any() else _zero_gram(band) for band in bands))


def _zero_gram(band: Array) -> Array:
    return np.zeros((band.shape[1],) * 2)


def singular_values_of_products(grams_of_a: Array, grams_of_b: Array) -> Array:
    """The singular values of each B·A, from stacks of the two Gram matrices; NaN where those are not finite."""
    finite = np.isfinite(grams_of_a).all(axis=(1, 2)) & np.isfinite(grams_of_b).all(axis=(1, 2))
    spectra = np.full(grams_of_a.shape[:2], np.nan)
    spectra[finite] = np.linalg.svd(_roots(grams_of_b[finite]).mT @ _roots(grams_of_a[finite]), compute_uv=False)
    return spectra


def _roots(grams: Array) -> Array:
    """For each Gram matrix, R with R·Rᵀ equal to it."""
    try:
        return np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:  # one is singular, as for an untrained B
        values, vectors = np.linalg.eigh(grams)
        return vectors * np.sqrt(values.clip(min=0))[:, None]
