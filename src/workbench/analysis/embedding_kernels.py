"""Arithmetic on whole rows of a block, in one pass while the block is in cache."""

# mypy: disable-error-code=assignment
import math

import numpy as np

from workbench.core.dtypes import Array
from workbench.core.simd import float_bits, float_from_bits, summing_kernel, to_float

_COSINE, _DOT = 0, 1  # places in neighbours.METRICS
# Outside this range, a norm from float32 squares has overflowed or lost bits.
_SMALLEST, _LARGEST = 1e-12, 1e15


@summing_kernel
def rough_products(data: Array, units: Array, dots: Array, squares: Array) -> None:
    """In float32, each row's sum of squares and its dot product with each unit query."""
    for row in range(data.shape[0]):
        for query in range(units.shape[0]):
            dot = total = np.float32(0)
            for i in range(data.shape[1]):
                value = np.float32(to_float(data[row, i]))
                dot += value * units[query, i]
                total += value * value
            dots[row, query], squares[row] = dot, total


@summing_kernel
def rough_products_of_pairs(pairs: Array, evens: Array, odds: Array, dots: Array, squares: Array) -> None:
    """The same for bfloat16, two values to an int32. A shift and a mask then decode both, at twice the speed."""
    for row in range(pairs.shape[0]):
        for query in range(evens.shape[0]):
            even_dot = odd_dot = even_total = odd_total = np.float32(0)
            for i in range(pairs.shape[1]):
                even = float_from_bits(np.int32(pairs[row, i] << 16))
                odd = float_from_bits(np.int32(pairs[row, i] & -0x10000))
                even_dot, odd_dot = even_dot + even * evens[query, i], odd_dot + odd * odds[query, i]
                even_total, odd_total = even_total + even * even, odd_total + odd * odd
            dots[row, query], squares[row] = even_dot + odd_dot, even_total + odd_total


@summing_kernel
def rough_products_by_fours(data: Array, units: Array, dots: Array, squares: Array) -> None:
    """The same for at least four queries, which share the decoding of each value four at a time."""
    for start in range(0, units.shape[0], 4):
        query = start if start + 4 <= units.shape[0] else units.shape[0] - 4  # the last four may overlap
        first, second, third, fourth = units[query], units[query + 1], units[query + 2], units[query + 3]
        for row in range(data.shape[0]):
            a = b = c = d = total = np.float32(0)
            for i in range(data.shape[1]):
                value = np.float32(to_float(data[row, i]))
                a, b, c, d = a + value * first[i], b + value * second[i], c + value * third[i], d + value * fourth[i]
                total += value * value
            dots[row, query], dots[row, query + 1], dots[row, query + 2], dots[row, query + 3] = a, b, c, d
            squares[row] = total


@summing_kernel
def keep_best(
    data: Array,
    first: int,
    rough_dots: Array,
    rough_sums: Array,
    metric: int,
    queries: Array,
    lengths: Array,
    scores: Array,
    ids: Array,
) -> None:
    """Offer each row to a heap for each query, whose root is the worst row that it keeps.

    The rough products give a score that the row cannot exceed. The few rows that might enter the heap are scored
    again in float64, so the result is that of a float64 search.
    """
    rows, width = data.shape
    kept = scores.shape[1]
    slack = (width + 8) * 2.0**-23  # twice the worst rounding of a float32 sum, in any order
    for row in range(rows):
        norm = math.sqrt(np.float64(rough_sums[row]))
        for query in range(queries.shape[0]):
            rough_dot, length = rough_dots[row, query], lengths[query]
            if _SMALLEST < norm < _LARGEST:
                if metric == _COSINE:
                    most = rough_dot / norm + slack
                elif metric == _DOT:
                    most = (rough_dot + slack * norm) * length
                else:
                    least = norm * norm - 2 * rough_dot * length + length * length - slack * (norm + length) ** 2
                    most = -math.sqrt(least) if least > 0 else 0.0
                if most < scores[query, 0]:
                    continue

            dot, squares, gap = 0.0, 0.0, 0.0
            for i in range(width):
                exact, wanted = np.float64(to_float(data[row, i])), queries[query, i]
                dot += exact * wanted
                squares += exact * exact
                gap += (exact - wanted) * (exact - wanted)
            if not 0 < squares < np.inf:  # a zero, NaN or Inf row
                break
            score = -math.sqrt(gap)
            if metric == _COSINE:
                score = dot / (math.sqrt(squares) * length)
            elif metric == _DOT:
                score = dot
            if not score > scores[query, 0]:  # of equal rows, the earlier one stays
                continue

            place, child = 0, 1
            while child < kept:
                if child + 1 < kept:
                    left, right = scores[query, child], scores[query, child + 1]
                    if right < left or (right == left and ids[query, child + 1] > ids[query, child]):
                        child += 1
                if scores[query, child] >= score:
                    break
                scores[query, place], ids[query, place] = scores[query, child], ids[query, child]
                place, child = child, 2 * child + 1
            scores[query, place], ids[query, place] = score, first + row


@summing_kernel
def measure_rows(data: Array, multipliers: Array, squares: Array, hashes: Array, total: Array) -> None:
    """Each row's sum of squares and a hash of its values. Finite rows are added to `total`."""
    rows, width = data.shape
    for row in range(rows):
        found, mixed = 0.0, np.uint64(0)
        for i in range(width):
            value = to_float(data[row, i])
            found += np.float64(value) * np.float64(value)
            bits = np.uint32(float_bits(np.float32(value))) if value != 0 else np.uint32(0)  # -0 equals 0
            mixed += np.uint64(bits) * np.uint64(multipliers[i])
        squares[row], hashes[row] = found, mixed
        if found < np.inf:
            for i in range(width):
                total[i] += to_float(data[row, i])


@summing_kernel
def nearest_centre(data: Array, centres: Array, distances: Array) -> None:
    """Each row's distance from the nearest of the float32 centres; Inf for a row that is not finite."""
    rows, width = data.shape
    for row in range(rows):
        least = np.inf
        for centre in range(centres.shape[0]):
            squares = np.float32(0)
            for i in range(width):
                gap = np.float32(to_float(data[row, i])) - centres[centre, i]
                squares += gap * gap
            least = squares if squares < least else least
        distances[row] = math.sqrt(least)
