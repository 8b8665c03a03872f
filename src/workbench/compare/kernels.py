"""How far segments of two flat blocks are apart, in one pass.

Each kernel fills `out`, an array of `gaps.GAPS`, with one record a segment.
"""

# mypy: disable-error-code=assignment
import math
from typing import Any

import numpy as np

from workbench.compare.gaps import GAPS, merge_gaps
from workbench.core.file_kernels import Place, blocks_between, read_block
from workbench.core.simd import is_bfloat16, kernel, to_float
from workbench.core.types import Array
from workbench.core.vectors import (
    LANES,
    absolute,
    broadcast,
    count_equal,
    load,
    load_shuffled,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    sum_counts,
    zero_counts,
)

_RUN, _PART = 1024, 256  # summed in float32, as in the statistics
_MOST_IMBALANCE = 9  # between the two sides' sums of squares
_SMALLEST, _LARGEST = 1e-24, 1e36  # sums of squares that float32 keeps well
PENDING = -1  # in `differing`, marks a segment that is left to `careful_diff`

_merged = kernel(merge_gaps)


@kernel
def quick_diff(a: Array, b: Array, starts_a: Array, starts_b: Array, counts: Array, out: Array) -> Any:
    """The usual case, vectorised. Returns how many segments it left `PENDING`."""
    pending, peaks, zero = 0, np.empty(a.size // _RUN + 1, np.float32), broadcast(0)
    for segment in range(counts.size):
        count, at_a, at_b = counts[segment], starts_a[segment], starts_b[segment]
        result, end = out[segment], count - count % LANES
        squares_a, squares_b, squares_gap, widest, peak, differing = 0.0, 0.0, 0.0, 0.0, np.float32(0), count
        for first in range(0, end, _RUN):
            run_a, run_b, run_gap, run_peaks, equal = zero, zero, zero, zero, zero_counts()
            for part in range(first, first + _RUN if first + _RUN < end else end, _PART):
                part_a, part_b, part_gap = zero, zero, zero
                for i in range(part, part + _PART if part + _PART < end else end, LANES):
                    prefetch(a, at_a + i + _RUN)
                    prefetch(b, at_b + i + _RUN)
                    if is_bfloat16(a) & is_bfloat16(b):
                        xs, ys = load_shuffled(a, at_a + i), load_shuffled(b, at_b + i)
                    else:
                        xs, ys = load(a, at_a + i), load(b, at_b + i)
                    gaps = ys - xs
                    part_a, part_b, part_gap = part_a + xs * xs, part_b + ys * ys, part_gap + gaps * gaps
                    run_peaks, equal = maximum(run_peaks, absolute(gaps)), count_equal(equal, xs, ys)
                run_a, run_b, run_gap = run_a + part_a, run_b + part_b, run_gap + part_gap
            squares_a, squares_b, squares_gap = (
                squares_a + reduce_sum(run_a),
                squares_b + reduce_sum(run_b),
                squares_gap + reduce_sum(run_gap),
            )
            if not squares_a + squares_b < _LARGEST:
                break
            differing -= sum_counts(equal)
            peaks[first // _RUN] = run_peak = reduce_max(run_peaks)
            peak = run_peak if run_peak > peak else peak
        for i in range(end, count):
            x, y = np.float64(to_float(a[at_a + i])), np.float64(to_float(b[at_b + i]))
            gap = abs(y - x)
            squares_a, squares_b, squares_gap, differing = (
                squares_a + x * x,
                squares_b + y * y,
                squares_gap + gap * gap,
                differing - (x == y),
            )
            widest = gap if gap > widest else widest
        # The dot product follows from the three norms, as long as one side does not dwarf the other.
        is_balanced = squares_a < _MOST_IMBALANCE * squares_b and squares_b < _MOST_IMBALANCE * squares_a
        if _SMALLEST < squares_a + squares_b < _LARGEST and is_balanced and (squares_gap > _SMALLEST or differing == 0):
            # float32 rounds a gap, so the few runs that may hold the widest are measured again in float64.
            for first in range(0, end if peak else 0, _RUN):
                if peaks[first // _RUN] == peak:
                    for i in range(first, first + _RUN if first + _RUN < end else end):
                        exact = abs(np.float64(to_float(b[at_b + i])) - np.float64(to_float(a[at_a + i])))
                        widest = exact if exact > widest else widest
            result.differing, result.max_abs, result.norm_a = differing, widest, math.sqrt(squares_a)
            result.norm_b, result.norm_gap = math.sqrt(squares_b), math.sqrt(squares_gap)
            result.cosine = (squares_a + squares_b - squares_gap) / 2 / math.sqrt(squares_a * squares_b)
        else:
            result.differing = PENDING
            pending += 1
    return pending


@kernel
def quick_diff_in_files(
    starts: Array, first: int, stop: int, totals: Array, failed: Array, place_a: Place, place_b: Place
) -> None:
    """For a `file_scan.FileReduction`."""
    a, b, zero, count, found = place_a[2], place_b[2], np.empty(1, np.int64), np.empty(1, np.int64), np.empty(1, GAPS)
    blocks, zero[0] = blocks_between(starts, first, stop, a.size), 0
    for block in range(len(blocks)):
        tensor, at, count[0] = blocks[block, 0], blocks[block, 1], blocks[block, 2]
        if failed[tensor]:
            continue
        is_read = read_block(place_a, tensor, at, count[0]) and read_block(place_b, tensor, at, count[0])
        if is_read and not quick_diff(a, b, zero, zero, count, found):
            total = totals[tensor]
            both = _merged(total, found[0])
            total.differing, total.max_abs, total.norm_a, total.norm_b, total.norm_gap, total.cosine = both
        else:
            failed[tensor] = True


@kernel
def careful_diff(
    a: Array, b: Array, starts_a: Array, starts_b: Array, counts: Array, out: Array, atol: float, rtol: float
) -> None:
    """Any values and tolerances, in float64, for the segments that are `PENDING`.

    NaN or Inf on both sides alike counts as equal and is left out of the sums; on one side it is an infinite gap.
    """
    for segment in range(counts.size):
        result = out[segment]
        if result.differing != PENDING:
            continue
        count, at_a, at_b = np.uint64(counts[segment]), np.uint64(starts_a[segment]), np.uint64(starts_b[segment])
        differing, infinite_gaps, widest, top_a, top_b = 0, 0, 0.0, 0.0, 0.0
        for i in range(count):
            x, y = np.float64(to_float(a[at_a + i])), np.float64(to_float(b[at_b + i]))
            finite = (abs(x) < np.inf) & (abs(y) < np.inf)
            infinite_gaps += not (finite | (x == y) | ((x != x) & (y != y)))
            x, y = (x, y) if finite else (0.0, 0.0)
            gap = abs(y - x)
            differing += gap > atol + rtol * abs(x)
            widest = gap if gap > widest else widest
            top_a, top_b = abs(x) if abs(x) > top_a else top_a, abs(y) if abs(y) > top_b else top_b
        # Scaling by a power of two is exact, and keeps the squares of any float64 in range.
        scale_a = 2.0**-600 if top_a > 1e100 else 2.0**600 if top_a < 1e-100 else 1.0
        scale_b = 2.0**-600 if top_b > 1e100 else 2.0**600 if top_b < 1e-100 else 1.0
        scale_gap = 2.0**-600 if widest > 1e100 else 2.0**600 if widest < 1e-100 else 1.0
        squares_a, squares_b, dot, squares_gap = 0.0, 0.0, 0.0, 0.0
        for i in range(count if top_a + top_b > 0 else np.uint64(0)):
            x, y = np.float64(to_float(a[at_a + i])), np.float64(to_float(b[at_b + i]))
            x, y = (x, y) if (abs(x) < np.inf) & (abs(y) < np.inf) else (0.0, 0.0)
            gap, x, y = (y - x) * scale_gap, x * scale_a, y * scale_b
            squares_a, squares_b, dot, squares_gap = (
                squares_a + x * x,
                squares_b + y * y,
                dot + x * y,
                squares_gap + gap * gap,
            )
        norm_a, norm_b = math.sqrt(squares_a), math.sqrt(squares_b)
        result.differing, result.max_abs = differing + infinite_gaps, np.inf if infinite_gaps else widest
        result.norm_a, result.norm_b = norm_a / scale_a, norm_b / scale_b
        result.norm_gap = np.inf if infinite_gaps else math.sqrt(squares_gap) / scale_gap
        result.cosine = dot / norm_a / norm_b if squares_a > 0 and squares_b > 0 else 0.0
