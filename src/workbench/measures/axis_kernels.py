"""Statistics of the columns of a block, and the merging of many moments at once."""

import math

import numpy as np

from workbench.core.simd import kernel, to_float
from workbench.core.types import Array
from workbench.measures.stats_kernels import PENDING, merge_record

_ROWS_AT_ONCE = 4  # the running totals are loaded and stored once for this many rows


@kernel
def column_stats(data: Array, out: Array) -> None:
    """Fill `out` with the moments of each column of a matrix that float32 can hold.

    A column with a NaN or an Inf is left `PENDING`. Sums are in float64 and start from the column's first value, so
    they neither overflow nor cancel.
    """
    rows, width = data.shape
    shifts = np.empty(width, np.float32)
    for column in range(width):
        shifts[column] = to_float(data[0, column])
    lows, highs = shifts.copy(), shifts.copy()
    sums, squares, zeros = np.zeros(width), np.zeros(width), np.zeros(width, np.int32)
    for first in range(0, rows, _ROWS_AT_ONCE):
        for column in range(width):
            low, high, shift = lows[column], highs[column], np.float64(shifts[column])
            total, square, zero = sums[column], squares[column], zeros[column]
            for offset in range(_ROWS_AT_ONCE):
                # Past the end, the first row is read again. It moves no extreme and adds nothing to the sums.
                is_inside = first + offset < rows
                value = to_float(data[np.uint64((first + offset) * is_inside), column])
                low, high = value if value < low else low, value if value > high else high
                deviation = np.float64(value) - shift
                total, square = total + deviation, square + deviation * deviation
                zero = np.int32(zero + ((value == 0) & is_inside))
            lows[column], highs[column], sums[column], squares[column], zeros[column] = low, high, total, square, zero
    for column in range(width):
        result, drift = out[column], sums[column] / rows
        variance = squares[column] / rows - drift * drift
        result.finite = rows if squares[column] < np.inf else PENDING
        result.mean, result.std = shifts[column] + drift, math.sqrt(variance if variance > 0 else 0.0)
        result.min, result.max, result.zeros = lows[column], highs[column], zeros[column]
        result.nans, result.infs = 0, 0


@kernel
def merge_into(totals: Array, places: Array, parts: Array) -> None:
    """`totals[places[i]] = merge_moments(totals[places[i]], parts[i])` for each part."""
    for i in range(parts.size):
        merge_record(totals[places[i]], parts[i])
