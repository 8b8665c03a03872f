"""How far segments of two flat blocks are apart, in one pass.

Each kernel fills rows of `out` with: values that differ, the largest gap, the norms of a, b and b - a, the cosine.
"""

# mypy: disable-error-code=assignment
import math
from typing import Any

import numpy as np

from workbench.core.dtypes import Array
from workbench.core.simd import bfloat16_pair, float_bits, is_bfloat16, kernel, larger, summing_kernel, to_float

_RUN = 1024  # summed in float32, as in the statistics
_MOST_IMBALANCE = 9  # between the two sides' sums of squares
_SMALLEST, _LARGEST = 1e-24, 1e36  # sums of squares that float32 keeps well


@summing_kernel
def quick_diff(a: Array, b: Array, starts_a: Array, starts_b: Array, counts: Array, out: Array) -> Any:
    """The usual case, vectorised. Returns how many segments it left, with a count of -1, to `careful_diff`."""
    left, peaks = 0, np.empty(a.size // _RUN + 1, np.int32)
    for segment in range(counts.size):
        count, at_a, at_b = counts[segment], np.uint64(starts_a[segment]), np.uint64(starts_b[segment])
        # The first pair starts the widest gap, and the sums too if it is the odd one out.
        odd, first_a, first_b = count % 2, np.float64(to_float(a[at_a])), np.float64(to_float(b[at_b]))
        widest, widest_bits, differing = abs(first_b - first_a), np.int32(1), odd * (first_a != first_b)
        aa, bb, gaps = odd * first_a * first_a, odd * first_b * first_b, odd * widest * widest
        for first in range(odd, count, _RUN):
            # Two values at a time, or each addition would wait for the one before.
            start, half = np.uint64(first), np.uint64((_RUN if first + _RUN < count else count - first) // 2)
            xx = yy = uu = vv = run_gaps = other_gaps = np.float32(0)
            run_differing = run_bits = np.int32(0)
            for i in range(half):
                if is_bfloat16(a) & is_bfloat16(b):
                    (x, u), (y, v) = bfloat16_pair(a, at_a + start + i + i), bfloat16_pair(b, at_b + start + i + i)
                else:
                    x, u = to_float(a[at_a + start + i]), to_float(a[at_a + start + half + i])
                    y, v = to_float(b[at_b + start + i]), to_float(b[at_b + start + half + i])
                gap, other = y - x, v - u
                xx, yy, uu, vv = xx + x * x, yy + y * y, uu + u * u, vv + v * v
                run_gaps, other_gaps = run_gaps + gap * gap, other_gaps + other * other
                bits, other_bits = np.int32(float_bits(gap) & 0x7FFFFFFF), np.int32(float_bits(other) & 0x7FFFFFFF)
                run_bits = larger(run_bits, larger(bits, other_bits))
                run_differing = np.int32(run_differing + (x != y) + (u != v))
            aa, bb, gaps = aa + (xx + uu), bb + (yy + vv), gaps + (run_gaps + other_gaps)
            differing += run_differing
            if not aa + bb < _LARGEST:
                break
            peaks[first // _RUN], widest_bits = run_bits, larger(widest_bits, run_bits)
        # The dot product follows from the three norms, as long as one side does not dwarf the other.
        is_balanced = aa < _MOST_IMBALANCE * bb and bb < _MOST_IMBALANCE * aa
        if _SMALLEST < aa + bb < _LARGEST and is_balanced and (gaps > _SMALLEST or differing == 0):
            # float32 rounds a gap, so the few runs that may hold the widest are gone over again.
            for first in range(odd, count, _RUN):
                if peaks[first // _RUN] == widest_bits:
                    for i in range(np.uint64(first), np.uint64(first + _RUN if first + _RUN < count else count)):
                        exact = abs(np.float64(to_float(b[at_b + i])) - np.float64(to_float(a[at_a + i])))
                        widest = exact if exact > widest else widest
            out[segment, 0], out[segment, 1], out[segment, 2] = differing, widest, math.sqrt(aa)
            out[segment, 3], out[segment, 4] = math.sqrt(bb), math.sqrt(gaps)
            out[segment, 5] = (aa + bb - gaps) / 2 / math.sqrt(aa * bb)
        else:
            out[segment, 0] = -1
            left += 1
    return left


@kernel
def careful_diff(
    a: Array, b: Array, starts_a: Array, starts_b: Array, counts: Array, out: Array, atol: float, rtol: float
) -> None:
    """Any values and tolerances, in float64, for the segments whose count is -1.

    NaN or Inf on both sides alike counts as equal and is left out of the sums; on one side it is an infinite gap.
    """
    for segment in range(counts.size):
        if out[segment, 0] >= 0:
            continue
        count, at_a, at_b = np.uint64(counts[segment]), np.uint64(starts_a[segment]), np.uint64(starts_b[segment])
        differing, broken, widest, top_a, top_b = 0, 0, 0.0, 0.0, 0.0
        for i in range(count):
            x, y = np.float64(to_float(a[at_a + i])), np.float64(to_float(b[at_b + i]))
            finite = (abs(x) < np.inf) & (abs(y) < np.inf)
            broken += not (finite | (x == y) | ((x != x) & (y != y)))
            x, y = (x, y) if finite else (0.0, 0.0)
            gap = abs(y - x)
            differing += gap > atol + rtol * abs(x)
            widest = gap if gap > widest else widest
            top_a, top_b = abs(x) if abs(x) > top_a else top_a, abs(y) if abs(y) > top_b else top_b
        # Scaling by a power of two is exact, and keeps the squares of any float64 in range.
        scale_a = 2.0**-600 if top_a > 1e100 else 2.0**600 if top_a < 1e-100 else 1.0
        scale_b = 2.0**-600 if top_b > 1e100 else 2.0**600 if top_b < 1e-100 else 1.0
        scale_gap = 2.0**-600 if widest > 1e100 else 2.0**600 if widest < 1e-100 else 1.0
        aa, bb, ab, gaps = 0.0, 0.0, 0.0, 0.0
        for i in range(count if top_a + top_b > 0 else np.uint64(0)):
            x, y = np.float64(to_float(a[at_a + i])), np.float64(to_float(b[at_b + i]))
            x, y = (x, y) if (abs(x) < np.inf) & (abs(y) < np.inf) else (0.0, 0.0)
            gap, x, y = (y - x) * scale_gap, x * scale_a, y * scale_b
            aa, bb, ab, gaps = aa + x * x, bb + y * y, ab + x * y, gaps + gap * gap
        norm_a, norm_b = math.sqrt(aa), math.sqrt(bb)
        out[segment, 0], out[segment, 1] = differing + broken, np.inf if broken else widest
        out[segment, 2], out[segment, 3] = norm_a / scale_a, norm_b / scale_b
        out[segment, 4] = np.inf if broken else math.sqrt(gaps) / scale_gap
        out[segment, 5] = ab / norm_a / norm_b if aa > 0 and bb > 0 else 0.0
