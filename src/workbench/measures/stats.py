"""Exact statistics of every tensor."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.arrays import LazyArray, readable
from workbench.core.dtypes import EXACT_IN_FLOAT64, DType
from workbench.core.errors import warn
from workbench.core.file_scan import FileReduction, scan_in_files
from workbench.core.listing import Listing
from workbench.core.packs import Pack, find_packs, scan_packed
from workbench.core.scan import LARGE_BLOCK_BYTES, ExecutorLike, Job, Piece, block_tile
from workbench.core.stored import StoredArray
from workbench.core.text import plural, some
from workbench.core.types import Array
from workbench.measures.gpu_stats import gpu_moments
from workbench.measures.moments import MOMENTS, Moments, merge_moments
from workbench.models.description import frame

_COUNTS = ("zeros", "nans", "infs")
STATISTICS = ("min", "max", "abs_max", "mean", "std", "norm", *_COUNTS)


def listing_stats(listing: Listing, executor: ExecutorLike = None) -> pd.DataFrame:
    """One row a tensor. Those that cannot be read get an empty row, and a warning names them."""
    report_unreadable(listing)
    return frame(listing, stats_columns(listing, executor))


def report_unreadable(listing: Listing) -> None:
    """Warn of the tensors that will have no statistics. If that is all of them, raise."""
    if listing.unreadable:
        readable_rows(listing, range(len(listing)), "statistics")


def readable_rows(listing: Listing, rows: Sequence[int], measure: str) -> list[int]:
    """Those of `rows` that can be read. A warning names the others, or an error if there are only those."""
    unreadable = listing.unreadable
    if lost := [row for row in rows if row in unreadable]:
        if len(lost) == len(rows):
            readable(listing.names[lost[0]], listing.array(lost[0]))
        names = some(listing.names[lost])
        warn(f"No {measure} for {plural(len(lost), 'tensor')} ({names}). For the first, {unreadable[lost[0]]}.")
    return [row for row in rows if row not in unreadable]


def array_stats(array: LazyArray, executor: ExecutorLike = None) -> dict[str, Any]:
    """The statistics of one array, by name."""
    columns = stats_columns(Listing.of({"": array}), executor)
    return {name: column.tolist()[0] for name, column in columns.items()}


def stats_columns(listing: Listing, executor: ExecutorLike = None) -> dict[str, Any]:
    """A column for each of `STATISTICS`, in the listing's own order, missing where a tensor cannot be read."""
    skipped = np.zeros(len(listing), bool)
    skipped[list(listing.unreadable)] = True
    found = gpu_moments(listing, np.flatnonzero(~skipped))
    skipped[list(found)] = True
    in_file = FileReduction(_stats_in_file, Moments, MOMENTS, merge_moments, "Statistics")
    found |= scan_in_files([listing], np.flatnonzero(~skipped), in_file, executor)
    skipped[list(found)] = True
    packs, singles = find_packs([listing], np.flatnonzero(~skipped))
    jobs = {row: statistics_job(listing.array(row)) for row in singles}
    results = scan_packed(
        packs, _pack_moments, jobs, _piece_moments, merge_moments, executor=executor, label="Statistics"
    )
    return columns_from(listing, [*results, (np.fromiter(found, np.intp), list(found.values()))])


def columns_from(listing: Listing, results: Iterable[tuple[Array, Any]]) -> dict[str, Any]:
    """The same columns from a scan's results: some rows, with the moments of each."""
    skipped = np.isin(np.arange(len(listing)), list(listing.unreadable))
    moments = np.zeros(len(listing), MOMENTS)
    exact: dict[int, tuple[float, float]] = {}
    for rows, found in results:
        moments[rows] = found
        for position in rounded_extremes(moments[rows]):
            if listing.dtypes[rows[position]].is_wide_integer:
                exact[rows[position]] = found[position].min, found[position].max

    columns = moment_columns(moments, exact)
    if skipped.any():
        columns["norm"][skipped] = np.nan
        columns |= {name: pd.arrays.IntegerArray(columns[name], skipped) for name in _COUNTS}
    return columns


def moment_columns(moments: Array, exact: Mapping[int, tuple[float, float]]) -> dict[str, Any]:
    """A column for each of `STATISTICS`. `exact` has the minimum and maximum of the rows with huge integers."""
    finite = moments["finite"]
    mean, std, low, high = (np.where(finite == 0, np.nan, moments[name]) for name in ("mean", "std", "min", "max"))
    with np.errstate(over="ignore"):
        norm = np.where(finite == 0, 0, np.sqrt(finite) * np.hypot(mean, std))
    if any(max(-least, most) > EXACT_IN_FLOAT64 for least, most in exact.values()):
        low, high = low.astype(object), high.astype(object)
        for row, extremes in exact.items():
            low[row], high[row] = extremes
    with np.errstate(invalid="ignore"):
        abs_max = np.maximum(abs(low), abs(high))
    counts = [moments[name].copy() for name in _COUNTS]
    return dict(zip(STATISTICS, (low, high, abs_max, mean, std, norm, *counts), strict=True))


def statistics_job(array: LazyArray) -> Job:
    """Edited and packed arrays keep the usual blocks, since reading one makes several copies of its size."""
    is_read_directly = isinstance(array, StoredArray) and array.dtype.block_values == 1 and array.size > 0
    return Job((array,), tile=block_tile((array,), LARGE_BLOCK_BYTES) if is_read_directly else None)


def rounded_extremes(moments: Array) -> list[int]:
    """The places whose minimum or maximum may have been rounded, if the values are integers."""
    return np.flatnonzero(np.maximum(-moments["min"], moments["max"]) >= EXACT_IN_FLOAT64).tolist()


def segment_moments(block: Array, dtype: DType, starts: Array, stops: Array) -> Array | list[Moments]:
    """The moments of each range of a flat carrier block."""
    from workbench.measures.stats_kernels import fill_moments

    found = np.empty(len(starts), MOMENTS)
    fill_moments(block, dtype, starts, stops, found)
    return _with_exact_extremes(found, block, starts, stops) if dtype.is_wide_integer else found


def _stats_in_file(*arguments: Any) -> None:
    from workbench.measures.stats_kernels import quick_stats_in_file

    quick_stats_in_file(*arguments)


def _pack_moments(pack: Pack) -> Array | list[Moments]:
    (segments,) = pack.segments
    return segment_moments(segments.read(), segments.array.dtype, segments.starts, segments.stops)


def _piece_moments(piece: Piece) -> Moments:
    from workbench.measures.stats_kernels import fill_moments

    dtype = piece.job.arrays[0].dtype
    start, stop, found = np.zeros(1, np.int64), np.zeros(1, np.int64), np.empty(1, MOMENTS)
    parts: list[Any] = []
    for (block,) in piece.blocks():
        flat, stop[0] = block.ravel("K"), block.size
        fill_moments(flat, dtype, start, stop, found)
        parts += _with_exact_extremes(found, flat, start, stop) if dtype.is_wide_integer else found.tolist()
    return reduce(merge_moments, map(Moments._make, parts))


def _with_exact_extremes(found: Array, integers: Array, starts: Array, stops: Array) -> list[Moments]:
    moments = list(map(Moments._make, found.tolist()))
    for segment in rounded_extremes(found):
        values = integers[starts[segment] : stops[segment]]
        moments[segment] = moments[segment]._replace(min=int(values.min()), max=int(values.max()))
    return moments
