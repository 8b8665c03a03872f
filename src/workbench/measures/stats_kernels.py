"""Statistics of segments of a flat block, in one pass while the block is in cache.

Each kernel fills `out`, an array of `moments.MOMENTS`, with one record a segment.
"""

# mypy: disable-error-code=assignment
import math
from typing import Any

import numpy as np

from workbench.core.dtypes import DType
from workbench.core.file_kernels import Place, blocks_between, read_block
from workbench.core.kernel_input import kernel_input
from workbench.core.simd import kernel, summing_kernel, to_float
from workbench.core.types import Array
from workbench.core.vectors import (
    LANES,
    broadcast,
    count_equal,
    load_shuffled,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_min,
    reduce_sum,
    sum_counts,
    zero_counts,
)
from workbench.measures.moments import MOMENTS, merge_moments

# A run is summed in float32, and the runs in float64. Equal values round the same way at each addition, so to stay
# within 1e-6 a run is summed in parts.
_RUN, _PART = 1024, 256
# Outside this range of magnitudes, float32 squares would overflow or lose bits.
_SMALLEST, _LARGEST = 1e-12, 1e15
PENDING = -1  # in `finite`, marks a segment that is left to `careful_stats`

_merged = kernel(merge_moments)


def fill_moments(block: Array, dtype: DType, starts: Array, stops: Array, out: Array) -> None:
    """Put the moments of each segment of a flat carrier block in `out`."""
    data = kernel_input(block, dtype)
    if data.itemsize == 8:  # the quick kernel works in float32
        out["finite"] = PENDING
        careful_stats(data, starts, stops, out)
    elif quick_stats(data, starts, stops, out):
        careful_stats(data, starts, stops, out)


@kernel
def quick_stats(data: Array, starts: Array, stops: Array, out: Array) -> Any:
    """The usual case, vectorised. Returns how many segments it left `PENDING`."""
    pending, zero = 0, broadcast(0)
    for segment in range(starts.size):
        start, stop = starts[segment], stops[segment]
        count = stop - start
        end = stop - count % LANES
        result = out[segment]
        result.finite = PENDING
        shift = np.float32(0)
        for _ in range(2):  # the second pass is only for a mean that dwarfs the spread
            sums, squares, zeros = 0.0, 0.0, 0
            lows, highs, shifts = broadcast(np.inf), broadcast(-np.inf), broadcast(shift)
            for first in range(start, end, _RUN):
                run_sums, run_squares, run_zeros = zero, zero, zero_counts()
                for part in range(first, first + _RUN if first + _RUN < end else end, _PART):
                    part_sums, part_squares = zero, zero
                    for i in range(part, part + _PART if part + _PART < end else end, LANES):
                        prefetch(data, i + _RUN)
                        values = load_shuffled(data, i)
                        lows, highs = minimum(lows, values), maximum(highs, values)
                        run_zeros = count_equal(run_zeros, values, zero)
                        values = values - shifts
                        part_sums, part_squares = part_sums + values, part_squares + values * values
                    run_sums, run_squares = run_sums + part_sums, run_squares + part_squares
                sums, squares, zeros = (
                    sums + reduce_sum(run_sums),
                    squares + reduce_sum(run_squares),
                    zeros + sum_counts(run_zeros),
                )
            for i in range(end, stop):
                value = to_float(data[i])
                lows, highs = minimum(lows, broadcast(value)), maximum(highs, broadcast(value))
                deviation = np.float64(value) - shift
                sums, squares, zeros = sums + deviation, squares + deviation * deviation, zeros + (value == 0)
            if not squares < np.inf:  # there was a NaN or an Inf
                break
            low, high = np.float64(reduce_min(lows)), np.float64(reduce_max(highs))
            if not (low > -_LARGEST and high < _LARGEST):
                break
            offset = sums / count
            variance = squares / count - offset * offset
            if low == high:
                shift, offset, variance = np.float32(low), 0.0, 0.0
            elif high - low < _SMALLEST:
                break
            elif offset * offset > variance:  # the subtraction cancelled digits: sum again around the mean
                shift = np.float32(shift + offset)
                continue
            result.finite, result.mean, result.std = count, shift + offset, math.sqrt(variance)
            result.min, result.max, result.zeros = low, high, zeros
            result.nans, result.infs = 0, 0
            break
        pending += result.finite == PENDING
    return pending


@kernel
def quick_stats_in_file(starts: Array, first: int, stop: int, totals: Array, failed: Array, place: Place) -> None:
    """For a `file_scan.FileReduction`."""
    data, zero, count, found = place[2], np.empty(1, np.int64), np.empty(1, np.int64), np.empty(1, MOMENTS)
    blocks, zero[0] = blocks_between(starts, first, stop, data.size), 0
    for block in range(len(blocks)):
        tensor, at, count[0] = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        if failed[tensor] or not read_block(place, tensor, at, count[0]) or quick_stats(data, zero, count, found):
            failed[tensor] = True
        else:
            merge_record(totals[tensor], found[0])


@kernel
def merge_record(total: Any, part: Any) -> None:
    """Merge one record of `MOMENTS` into another."""
    both = _merged(total, part)
    total.finite, total.mean, total.std, total.min, total.max, total.zeros, total.nans, total.infs = both


@summing_kernel
def careful_stats(data: Array, starts: Array, stops: Array, out: Array) -> None:
    """Any values, in float64, for the segments that are `PENDING`."""
    for segment in range(starts.size):
        result = out[segment]
        if result.finite != PENDING:
            continue
        first, last = np.uint64(starts[segment]), np.uint64(stops[segment])
        low, high, zeros, nans, count = np.inf, -np.inf, 0, 0, 0
        for i in range(first, last):
            value = np.float64(to_float(data[i]))
            finite = abs(value) < np.inf
            low = value if finite & (value < low) else low
            high = value if finite & (value > high) else high
            zeros += value == 0
            nans += value != value
            count += finite
        mean, std = low, 0.0
        if low < high:
            # Scaling by a power of two is exact, and keeps the squares of any float64 in range.
            size = high if high > -low else -low
            scale = 2.0**-600 if size > 1e100 else 2.0**600 if size < 1e-100 else 1.0
            mean = 0.0
            for _ in range(2):
                total, squares = 0.0, 0.0
                for i in range(first, last):
                    value = np.float64(to_float(data[i]))
                    deviation = value * scale - mean if abs(value) < np.inf else 0.0
                    total += deviation
                    squares += deviation * deviation
                mean += total / count
            variance = squares / count - (total / count) ** 2
            mean, std = mean / scale, math.sqrt(variance if variance > 0 else 0.0) / scale
        result.finite, result.mean, result.std = count, mean, std
        result.min, result.max, result.zeros = low, high, zeros
        result.nans, result.infs = nans, stops[segment] - starts[segment] - count - nans
