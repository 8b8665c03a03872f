"""Exact comparison of two listings whose names are already lined up."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.compare.gaps import GAPS, Gaps, Tolerance, merge_gaps
from workbench.compare.gpu_diff import gpu_gaps
from workbench.core.arrays import LazyArray, MappedArray, MemoryArray
from workbench.core.dtypes import EXACT_IN_FLOAT64, FLOAT32, FLOAT64, DType
from workbench.core.file_scan import FileReduction, scan_in_files
from workbench.core.listing import Listing
from workbench.core.packs import Pack, find_packs, scan_packed
from workbench.core.row_scan import scan_rows
from workbench.core.scan import LARGE_BLOCK_BYTES, ExecutorLike, Job, Piece, block_tile
from workbench.core.types import Array
from workbench.models.description import frame

STATUSES = ("unreadable", "changed", "reshaped", "removed", "added", "renamed", "retyped", "same")  # the worst first


class Side(NamedTuple):
    """A flat carrier block, and where each tensor that is compared starts in it."""

    block: Array
    dtype: DType
    starts: Array

    def values(self, segment: int, count: int) -> Array:
        start = self.starts[segment]
        return self.dtype.values(self.block[start : start + count])

    def as_real_and_imaginary(self) -> "Side":
        with np.errstate(all="ignore"):  # a pack also holds whatever lies between its tensors
            values = np.asarray(self.dtype.values(self.block), np.complex128, "C")
        return Side(values.view(np.float64), FLOAT64, 2 * self.starts)


def compare(a: Listing, b: Listing, tolerance: Tolerance, executor: ExecutorLike = None) -> pd.DataFrame:
    """One row for each name on either side, in natural order."""
    partners = pd.Index(b.names, dtype=object).get_indexer(pd.Index(a.names, dtype=object))
    added = np.setdiff1d(np.arange(len(b)), partners)
    both = Listing.join([a, b.take(added)]) if added.size else a
    rows_b = np.concatenate([partners, added])
    in_a, in_b = np.arange(len(both)) < len(a), rows_b >= 0

    def of_b(column: Array, absent: Any = None) -> Array:
        return np.append(column, absent)[rows_b]  # -1 picks what was appended

    shapes_b, dtypes_b = of_b(b.shapes), of_b(b.dtype_names)
    paired = in_a & in_b & (both.shapes == shapes_b)
    lost = paired & (np.isin(np.arange(len(both)), list(a.unreadable)) | np.isin(rows_b, list(b.unreadable)))
    rows = np.flatnonzero(paired & ~lost)
    gaps = np.full(len(both), np.nan, GAPS)
    gaps[rows] = _measure(a.take(rows), b.take(rows_b[rows]), tolerance, executor)

    differing, widest, norm_a, norm_b, norm_gap, cosine = (gaps[field] for field in Gaps._fields)
    rel_l2 = relative_gap(gaps)
    with np.errstate(all="ignore"):
        # Between near neighbours, the gap gives digits of the cosine that the dot product has lost.
        near = 1 - (norm_gap / norm_a * (norm_gap / norm_b) - (1 - norm_b / norm_a) * (norm_a / norm_b - 1)) / 2
        cosine = np.where(rel_l2 < 0.1, near, np.where((norm_a > 0) & (norm_b > 0), cosine, np.nan))
    cosine = np.where(norm_gap == 0, 1, np.where(np.isinf(widest), np.nan, cosine.clip(-1, 1)))
    conditions = {  # the first that holds decides
        "unreadable": lost,
        "changed": differing > 0,
        "reshaped": in_a & in_b & ~paired,
        "removed": ~in_b,
        "added": ~in_a,
        "retyped": both.dtype_names != dtypes_b,
    }
    return frame(
        both,
        {
            "status": np.array(STATUSES, object)[
                np.select(list(conditions.values()), list(map(STATUSES.index, conditions)), STATUSES.index("same"))
            ],
            "max_abs": widest,
            "rel_l2": rel_l2,
            "cosine": cosine,
            "differing": pd.arrays.IntegerArray(np.nan_to_num(differing).astype(np.int64), np.isnan(differing)),
            "shape_a": np.where(in_a, both.shapes, None),  # type: ignore[call-overload]
            "shape_b": shapes_b,
            "dtype_a": np.where(in_a, both.dtype_names, None),  # type: ignore[call-overload]
            "dtype_b": dtypes_b,
        },
    )


def relative_gap(gaps: Array) -> Array:
    """`rel_l2`: the norm of b - a over that of a. It is NaN, and not 0, where a's norm is beyond float64."""
    norm_gap, norm_a = gaps["norm_gap"], gaps["norm_a"]
    with np.errstate(all="ignore"):
        return np.where(norm_gap == 0, 0, np.where(np.isinf(norm_a), np.nan, norm_gap / norm_a))


def with_lost(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Mark the tensors of a missing shard as unreadable. They were not removed, nor added on the other side."""
    if not names:
        return table
    unlisted = dict.fromkeys((name for name in names if name not in table.index), MemoryArray(np.zeros(0)))
    if unlisted:
        table = pd.concat([table, frame(Listing.of(unlisted), {})])
    return table.assign(status=table["status"].mask(table.index.isin(names), "unreadable"))


def worst_first(table: pd.DataFrame) -> pd.DataFrame:
    rank = pd.Index(STATUSES).get_indexer(pd.Index(table["status"]))
    return table.iloc[np.lexsort((-table["rel_l2"].fillna(0).to_numpy(), rank))]


def _measure(a: Listing, b: Listing, tolerance: Tolerance, executor: ExecutorLike) -> Array:
    """The gaps of listings with the same shapes, row by row."""
    every_row = np.arange(len(a))
    done = gpu_gaps(a, b, every_row, tolerance)
    if not any(tolerance):
        in_files = FileReduction(_gaps_in_files, Gaps, GAPS, merge_gaps, "Comparing")
        done |= scan_in_files([a, b], np.delete(every_row, list(done)), in_files, executor)
    packs, singles = find_packs([a, b], np.delete(every_row, list(done)))
    pairs = {row: (a.array(row), b.array(row)) for row in singles}
    jobs = {row: Job(pair, tile=block_tile(pair, LARGE_BLOCK_BYTES)) for row, pair in pairs.items()}
    pack_gaps, piece_gaps = partial(_pack_gaps, tolerance), partial(_piece_gaps, tolerance)
    gaps = np.zeros(len(a), GAPS)
    gaps[list(done)] = list(done.values())
    for rows, found in scan_packed(
        packs, pack_gaps, jobs, piece_gaps, merge_gaps, executor=executor, label="Comparing"
    ):
        gaps[rows] = found
    return gaps


def _gaps_in_files(*arguments: Any) -> None:
    from workbench.compare.kernels import quick_diff_in_files

    quick_diff_in_files(*arguments)


def _pack_gaps(tolerance: Tolerance, pack: Pack) -> Array:
    a, b = (Side(segments.read(), segments.array.dtype, segments.starts) for segments in pack.segments)
    return segment_gaps(a, b, pack.segments[0].stops - a.starts, tolerance)


def _piece_gaps(tolerance: Tolerance, piece: Piece) -> Gaps:
    dtype_a, dtype_b = (array.dtype for array in piece.job.arrays)
    start, count = np.zeros(1, np.int64), np.zeros(1, np.int64)
    parts = []
    for x, y in piece.blocks():
        order: Any = "F" if x.flags.f_contiguous and y.flags.f_contiguous else "C"
        a, b, count[0] = Side(x.ravel(order), dtype_a, start), Side(y.ravel(order), dtype_b, start), x.size
        parts += segment_gaps(a, b, count, tolerance).tolist()
    return reduce(merge_gaps, map(Gaps._make, parts))


def segment_gaps(a: Side, b: Side, counts: Array, tolerance: Tolerance) -> Array:
    """The gaps of each pair of segments, which have `counts` values."""
    from workbench.compare.kernels import PENDING, careful_diff, quick_diff
    from workbench.core.kernel_input import kernel_input

    if "complex" in (a.dtype.kind, b.dtype.kind):
        a, b, counts = a.as_real_and_imaginary(), b.as_real_and_imaginary(), 2 * counts
    x, y, out = kernel_input(a.block, a.dtype), kernel_input(b.block, b.dtype), np.zeros(len(counts), GAPS)
    if x.itemsize == 8 or y.itemsize == 8:  # the quick kernel works in float32
        out["differing"], any_pending = PENDING, True
    else:
        any_pending = quick_diff(x, y, a.starts, b.starts, counts, out) > 0
    if any(tolerance):  # which the quick kernel ignores
        differs = out["differing"] > 0
        out["differing"][differs] = np.where(out["max_abs"][differs] <= tolerance.atol, 0, PENDING)
        any_pending = (out["differing"] == PENDING).any()
    if any_pending:
        careful_diff(x, y, a.starts, b.starts, counts, out, *tolerance)
    if a.dtype.is_wide_integer or b.dtype.is_wide_integer:
        may_be_rounded = np.maximum(out["norm_a"], out["norm_b"]) >= EXACT_IN_FLOAT64
        for segment in np.flatnonzero(may_be_rounded & np.isfinite(out["max_abs"])).tolist():
            result, count = out[segment], counts[segment]
            exact = _large_integer_gaps(a.values(segment, count), b.values(segment, count), tolerance)
            result["differing"], result["max_abs"], result["norm_gap"] = exact
    return out


def _large_integer_gaps(x: Array, y: Array, tolerance: Tolerance) -> tuple[int, float, float]:
    """How many values differ, the largest gap and the norm of the gaps.

    float64 cannot tell neighbours above 2**53 apart, so the integers' high and low bits are subtracted separately.
    """

    def split_bits(values: Array) -> tuple[Array, Array]:
        low = values & 0xFFF if values.dtype.kind in "iu" and values.itemsize == 8 else np.zeros(1, values.dtype)
        return (values - low if low.any() else values).astype(np.float64), low.astype(np.float64)

    (high_x, low_x), (high_y, low_y) = split_bits(x), split_bits(y)
    gap = np.abs(high_y - high_x + (low_y - low_x))
    return int((gap > tolerance.atol + tolerance.rtol * np.abs(high_x)).sum()), gap.max(), math.hypot(*gap)


def _subtract(dtype_a: DType, dtype_b: DType, result: DType, a: Array, b: Array) -> Array:
    x, y = dtype_a.values(a), dtype_b.values(b)
    with np.errstate(all="ignore"):
        gap = np.abs(y - x) if "complex" in (dtype_a.kind, dtype_b.kind) else np.subtract(y, x, dtype=result.carrier)
    return np.where((x == y) | ((x != x) & (y != y)), 0, gap).astype(result.carrier, copy=False)


def difference(a: LazyArray, b: LazyArray) -> LazyArray:
    """b - a, lazily. It is zero wherever the two count as equal, as where both are NaN."""
    narrow = all(np.can_cast(side.dtype.value_type, np.float32) for side in (a, b))
    result = FLOAT32 if narrow else FLOAT64
    return MappedArray(partial(_subtract, a.dtype, b.dtype, result), result, a, b)


def row_distances(a: LazyArray, b: LazyArray, executor: ExecutorLike = None) -> tuple[Array, Array]:
    """For two matrices of one shape: how far each row moved, and its norm in `a`."""
    if not a.size:
        return np.zeros(a.shape[0]), np.zeros(a.shape[0])
    distances, norms = np.hstack(scan_rows((a, b), _row_norms, operator.iadd, None, executor, "Comparing rows"))
    return distances, norms


def _row_norms(band: Piece) -> list[Array]:
    a, b = band.job.arrays

    def norms(x: Array, y: Array) -> Array:
        blocks = _subtract(a.dtype, b.dtype, FLOAT64, x, y), a.dtype.values(x).astype(np.float64)
        return np.sqrt([np.einsum("ij,ij->i", block, block) for block in blocks])

    return list(starmap(norms, band.blocks()))
