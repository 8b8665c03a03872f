"""Statistics of segments of a flat block, in one pass while the block is in cache.

Each kernel fills rows of `out` with: finite count, mean, std, min, max, zeros, NaNs, Infs.
"""

# mypy: disable-error-code=assignment
import math
from typing import Any

import numpy as np

from workbench.core.dtypes import Array
from workbench.core.simd import float_bits, float_from_bits, larger, smaller, summing_kernel, to_float

# Runs this short are summed in float32 to within 1e-6; their sums are added in float64.
_RUN = 1024
# Outside this range of magnitudes, float32 squares would overflow or lose bits.
_SMALLEST, _LARGEST = 1e-12, 1e15


@summing_kernel
def quick_stats(data: Array, starts: Array, stops: Array, out: Array) -> Any:
    """The usual case, vectorised. Returns how many segments it left, with a count of -1, to `careful_stats`."""
    left = 0
    for segment in range(starts.size):
        start, stop = starts[segment], stops[segment]
        count = stop - start
        out[segment, 0] = -1
        shift = np.float32(0)
        for _ in range(2):
            # The first value starts the extremes, and the sums too if it is the odd one out.
            odd, a = count % 2, to_float(data[start])
            total = odd * np.float64(a - shift)
            squares, zeros = total * total, odd * (a == 0)
            # A float maximum does not vectorise; three integer ones on the bit patterns do.
            signed_top = float_bits(a)
            top = bottom = np.uint32(signed_top)
            for first in range(start + odd, stop, _RUN):
                # Two halves side by side, or each addition would wait for the one before.
                half = np.uint64((_RUN if first + _RUN < stop else stop - first) // 2)
                total_a = total_b = squares_a = squares_b = np.float32(0)
                run_zeros = np.int32(0)
                for i in range(np.uint64(first), np.uint64(first) + half):
                    a, b = to_float(data[i]), to_float(data[i + half])
                    bits_a, bits_b = float_bits(a), float_bits(b)
                    signed_top = larger(signed_top, larger(bits_a, bits_b))
                    top = larger(top, larger(np.uint32(bits_a), np.uint32(bits_b)))
                    bottom = smaller(bottom, smaller(np.uint32(bits_a), np.uint32(bits_b)))
                    run_zeros = np.int32(run_zeros + (a == np.float32(0)) + (b == np.float32(0)))
                    a, b = a - shift, b - shift
                    total_a, total_b = total_a + a, total_b + b
                    squares_a, squares_b = squares_a + a * a, squares_b + b * b
                total += np.float64(total_a) + np.float64(total_b)
                squares += np.float64(squares_a) + np.float64(squares_b)
                zeros += run_zeros
            low = np.float64(float_from_bits(np.int32(top if top >= 2**31 else bottom)))
            high = np.float64(float_from_bits(signed_top if signed_top >= 0 else np.int32(bottom)))
            if not (low > -_LARGEST and high < _LARGEST):  # NaN and Inf are always an extreme pattern
                break
            offset = total / count
            variance = squares / count - offset * offset
            if low == high:
                shift, offset, variance = np.float32(low), 0.0, 0.0
            elif high - low < _SMALLEST:
                break
            elif offset * offset > variance:  # the subtraction cancelled digits: sum again around the mean
                shift = np.float32(shift + offset)
                continue
            out[segment, 0], out[segment, 1], out[segment, 2] = count, shift + offset, math.sqrt(variance)
            out[segment, 3], out[segment, 4], out[segment, 5] = low, high, zeros
            out[segment, 6], out[segment, 7] = 0, 0
            break
        left += out[segment, 0] < 0
    return left


@summing_kernel
def careful_stats(data: Array, starts: Array, stops: Array, out: Array) -> None:
    """Any values, in float64, for the segments whose count is -1."""
    for segment in range(starts.size):
        if out[segment, 0] >= 0:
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
        out[segment, 0], out[segment, 1], out[segment, 2] = count, mean, std
        out[segment, 3], out[segment, 4], out[segment, 5] = low, high, zeros
        out[segment, 6], out[segment, 7] = nans, stops[segment] - starts[segment] - count - nans
