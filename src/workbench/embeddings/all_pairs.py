"""The nearest rows of every row of a matrix, by cosine, as a float64 search would find them.

A panel of rows is held in memory while a scan passes the later rows by it. Each product serves both of its rows, which
halves the work of searching for each row in turn.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from workbench.core import job_cache, layout
from workbench.core.arrays import LazyArray
from workbench.core.blas import blas_limited
from workbench.core.progress import Progress, reported_to
from workbench.core.row_scan import MOST_THREADS, read_rows, rows_of, scan_rows
from workbench.core.scan import ExecutorLike, Piece, usable_cores
from workbench.core.sources import unless_stopped
from workbench.core.types import Array

_PANEL_VALUES, _PANEL_NEIGHBOURS = 1 << 22, 1 << 17
_FIRST_PANEL_ROWS = 512  # until a row has a floor, many of its pairs are scored twice, so the panels start small
_TILE_SIDE = 1536  # rows; the float32 products then fill 9 MB
_DIAGONAL_ROWS = 384  # a tile that crosses the diagonal is partly wasted, so it is thinner
_MILLION = 10**6


class Lists(NamedTuple):
    """One row of neighbours for each row searched for: the nearest first, and of equal ones the lowest id."""

    ids: Array
    cosines: Array

    @classmethod
    def empty(cls, rows: int, k: int) -> "Lists":
        return cls(np.full((rows, k), -1, np.int32), np.full((rows, k), -np.inf))

    def part(self, rows: slice) -> "Lists":
        return Lists(self.ids[rows], self.cosines[rows])


class _Rows(NamedTuple):
    ids: Array  # ascending
    norms: Array
    floors: Array  # for each row, a cosine that `k` others are known to reach

    def part(self, rows: slice) -> "_Rows":
        return _Rows(self.ids[rows], self.norms[rows], self.floors[rows])


class _Pass(NamedTuple):
    array: LazyArray
    panel: _Rows
    passing: _Rows
    k: int
    is_mutual: bool  # the passing rows get neighbours too


class _Found(NamedTuple):
    of_panel: Lists
    of_passing: list[Lists]  # band by band


def nearest_of_each(array: LazyArray, ids: Array, norms: Array, k: int, executor: ExecutorLike, label: str) -> Lists:
    """The `k` nearest others of each of the rows `ids`, which ascend and are more than `k`. No norm is 0 or Inf."""
    from workbench.embeddings.pair_kernels import merge_lists

    lists, pairs_done = Lists.empty(len(ids), k), 0
    # BLAS's own threads would fight the scan's for the cores, so it gets only those that the scan leaves idle.
    blas_threads = max(1, usable_cores() // MOST_THREADS)
    with _PairProgress(label, _pairs(len(ids))) as progress, blas_limited(blas_threads):
        for panel in _panels(len(ids), array.shape[1], k):
            rows, later = _Rows(ids, norms, lists.cosines[:, -1].copy()), slice(panel.start, None)
            pairs = _pairs(len(ids) - panel.start) - _pairs(len(ids) - panel.stop)
            with reported_to(partial(progress.within_scan, pairs_done, pairs)):
                found = _scan(_Pass(array, rows.part(panel), rows.part(later), k, is_mutual=True), executor)
            merge_lists(*lists.part(panel), *found.of_panel)
            start = panel.start
            for band in found.of_passing:
                merge_lists(*lists.part(slice(start, start + len(band.ids))), *band)
                start += len(band.ids)
            pairs_done += pairs
            progress.reach(pairs_done)
    return lists


def nearest_of_one(array: LazyArray, ids: Array, norms: Array, k: int, row: int, executor: ExecutorLike) -> Lists:
    """What `nearest_of_each` gives for the id `row`, in one scan."""
    chosen = _Rows(np.array([row]), norms[ids == row], np.array([-np.inf]))
    others = _Rows(ids, norms, np.full(len(ids), np.inf))
    return _scan(_Pass(array, chosen, others, k, is_mutual=False), executor).of_panel


def _pairs(rows: int) -> int:
    return rows * (rows - 1) // 2


class _PairProgress(Progress):
    """One bar for all the scans of a search."""

    def __init__(self, label: str, pairs: int) -> None:
        super().__init__(label, pairs // _MILLION, "M pairs")

    def reach(self, pairs: int) -> None:
        self.advance(pairs // _MILLION - self._done)

    def within_scan(self, pairs_before: int, pairs: int, _label: str, done: int, total: int) -> None:
        self.reach(pairs_before + pairs * done // total)


def _panels(count: int, width: int, k: int) -> Iterator[slice]:
    most, start = max(1, min(_PANEL_VALUES // width, _PANEL_NEIGHBOURS // k)), 0
    while start < count:
        stop = min(count, start + min(most, max(2 * start, _FIRST_PANEL_ROWS)))
        yield slice(start, stop)
        start = stop


def _scan(work: _Pass, executor: ExecutorLike) -> _Found:
    first, last = work.passing.ids[[0, -1]].tolist()
    passing = layout.crop_axis(work.array, 0, first, last + 1)
    return scan_rows((passing,), _search_band, _merge, work, executor, "Searching")


def _merge(first: _Found, second: _Found) -> _Found:
    from workbench.embeddings.pair_kernels import merge_lists

    merge_lists(*first.of_panel, *second.of_panel)
    return _Found(first.of_panel, first.of_passing + second.of_passing)


def _directions(values: Array, norms: Array) -> Array:
    """Rows at length 1, rounded once to float32."""
    return np.multiply(values, 1 / norms[:, None], out=np.empty(values.shape, np.float32), casting="same_kind")


def _held_panel(work: _Pass) -> tuple[_Rows, Array, Array]:
    """The panel, its values and its directions. Threads share its floors, which only spares them work."""
    cache = job_cache.current()
    if "panel" not in cache:
        panel = work.panel._replace(floors=work.panel.floors.copy())
        values = np.ascontiguousarray(read_rows(work.array, panel.ids))
        cache["panel"] = panel, values, _directions(values, panel.norms)
    return cache["panel"]  # type: ignore[no-any-return]


def _search_band(band: Piece) -> _Found:
    from workbench.embeddings.pair_kernels import offer_pairs

    work: _Pass = band.job.context
    (panel, panel_values, panel_directions), passing = _held_panel(work), work.passing
    found = _Found(Lists.empty(len(panel.ids), work.k), [])
    error_bound = (work.array.shape[1] + 8) * 2.0**-23  # twice the worst rounding of a float32 sum, in any order
    room = np.empty(_TILE_SIDE * min(_TILE_SIDE, len(panel.ids)), np.float32)
    for start, (block,) in zip(rows_of(band)[:: band.tile[0]], band.blocks(), strict=True):
        first_id = passing.ids[0] + start
        rows = passing.part(slice(*np.searchsorted(passing.ids, [first_id, first_id + len(block)])))
        rows = rows._replace(floors=rows.floors.copy())
        values = np.ascontiguousarray(work.array.dtype.values(block[rows.ids - first_id]), panel_values.dtype)
        directions, lists = _directions(values, rows.norms), Lists.empty(len(rows.ids), work.k)
        for down, across in unless_stopped(_tiles(rows.ids, panel.ids, work.is_mutual)):
            left, right = directions[down], panel_directions[across]
            rough = np.matmul(left, right.T, out=room[: len(left) * len(right)].reshape(len(left), len(right)))
            if len(right) > work.k and rows.floors[down.start] == -np.inf:  # one of the k + 1 may be the row itself
                rows.floors[down] = np.partition(rough, -work.k - 1)[:, -work.k - 1] - error_bound
            of_block = values[down], *rows.part(down), *lists.part(down)
            of_panel = panel_values[across], *panel.part(across), *found.of_panel.part(across)
            offer_pairs(rough, of_block, of_panel, error_bound, work.is_mutual)
        if work.is_mutual:
            found.of_passing.append(lists)
    return found


def _tiles(ids: Array, panel_ids: Array, is_mutual: bool) -> Iterator[tuple[slice, slice]]:
    """Runs of passing rows and of the panel's. In a mutual search, a row meets only those of lower ids."""
    is_on_diagonal = len(ids) and ids[0] < panel_ids[-1]
    for down in _runs(len(ids), _DIAGONAL_ROWS if is_on_diagonal else _TILE_SIDE):
        needed = int(np.searchsorted(panel_ids, ids[down][-1])) if is_mutual else len(panel_ids)
        yield from ((down, across) for across in _runs(needed, _TILE_SIDE))


def _runs(count: int, length: int) -> list[slice]:
    return [slice(start, min(start + length, count)) for start in range(0, count, length)]
