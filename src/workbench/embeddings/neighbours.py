"""Exact nearest rows of a matrix, in one scan of its stored values."""

from typing import NamedTuple

import numpy as np

from workbench.core import gpu
from workbench.core.arrays import LazyArray
from workbench.core.errors import ArgumentError
from workbench.core.row_scan import kernel_blocks, rows_of, scan_rows
from workbench.core.scan import ExecutorLike, Piece
from workbench.core.types import Array
from workbench.embeddings.gpu_shortlist import shortlists

METRICS = ("cosine", "dot", "euclidean")
_MOST_UNSORTED = 4096  # candidates that wait for one sort


class _Search(NamedTuple):
    k: int
    metric: int
    queries: Array
    lengths: Array
    units: Array  # the queries at length 1, as the kernels take them
    floors: Array  # scores that `k` rows are known to reach; threads share it, which only spares them work
    norms: Array | None


class Nearest(NamedTuple):
    """One row a query. A score is a cosine, a dot product or minus a distance; an empty place has id -1."""

    scores: Array
    ids: Array
    norms: Array | None  # rough, of every row: a later search of the same values is quicker with them


class _Found(NamedTuple):
    scores: list[Array]
    ids: list[Array]
    norms: list[Array]
    k: int


def metric_number(metric: str) -> int:
    if metric not in METRICS:
        raise ArgumentError(f"Unknown metric {metric!r:.60}. Use one of {', '.join(METRICS)}.")
    return METRICS.index(metric)


def unit_rows(vectors: Array) -> Array:
    """Each row over its length, in float64. Zero rows stay zero."""
    vectors = np.asarray(vectors, np.float64)
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        return vectors / np.where(lengths == 0, 1, lengths)


def nearest(
    array: LazyArray, queries: Array, k: int, metric: str, executor: ExecutorLike = None, norms: Array | None = None
) -> Nearest:
    """The best `k` rows for each finite query, best first, and of equal ones the lowest id first.

    Rows that are all zero or hold NaN or Inf are never among them.
    """
    queries, k = np.array(queries, np.float64, order="C"), min(k, array.shape[0])
    if (table := gpu.tensor_of(array)) is None:
        return _scan(array, queries, k, metric, executor, norms)
    scores, ids = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    lengths = np.linalg.norm(queries, axis=1)
    for group, listed, rows in shortlists(array, table, unit_rows(queries), lengths, k, metric):
        found = _scan(rows, queries[group], k, metric, executor, None)
        places = group, slice(found.ids.shape[1])
        scores[places], ids[places] = found.scores, np.where(found.ids < 0, -1, listed[found.ids])
    return Nearest(scores, ids, None)


def _scan(
    array: LazyArray, queries: Array, k: int, metric: str, executor: ExecutorLike, norms: Array | None
) -> Nearest:
    from workbench.core.vectors import shuffled_like

    lengths, units = np.linalg.norm(queries, axis=1), shuffled_like(unit_rows(queries), array.dtype)
    norms = norms if executor is None else None  # each task would carry them all
    floors = np.full(len(queries), -np.inf)
    search = _Search(min(k, array.shape[0]), metric_number(metric), queries, lengths, units, floors, norms)
    found = scan_rows((array,), _search_band, _merge, search, executor, "Searching")
    return Nearest(*_best(found), np.concatenate(found.norms) if norms is None else norms)


def _search_band(band: Piece) -> _Found:
    from workbench.embeddings.kernels import keep_best, rough_dots, rough_norms

    k, metric, queries, lengths, units, floors, known_norms = band.job.context
    start, count = rows_of(band).start, len(rows_of(band))
    shape = len(queries), min(k, count)
    scores, ids = np.full(shape, -np.inf), np.full(shape, -1, np.int64)
    norms = np.empty(count, np.float32) if known_norms is None else known_norms[start : start + count]
    dots = np.empty((min(count, band.tile[0]), len(queries)), np.float32)
    for first, data in kernel_blocks(band):
        if known_norms is None:
            rough_norms(data, units, dots, norms[first:])
        if known_norms is not None or len(queries) > 1:
            rough_dots(data, units, dots)
        keep_best(data, start + first, dots, norms[first:], metric, queries, lengths, floors, scores, ids)
    if count >= k:
        np.maximum(floors, scores[:, 0], out=floors)
    return _Found([scores], [ids], [norms], k)


def _merge(first: _Found, second: _Found) -> _Found:
    both = _Found(first.scores + second.scores, first.ids + second.ids, first.norms + second.norms, first.k)
    if sum(part.size for part in both.ids) <= max(_MOST_UNSORTED, 2 * both.k * len(both.ids[0])):
        return both
    scores, ids = _best(both)
    return both._replace(scores=[scores], ids=[ids])


def _best(found: _Found) -> tuple[Array, Array]:
    scores, ids = np.hstack(found.scores), np.hstack(found.ids)
    order = np.lexsort((ids, -scores))[:, : found.k]
    return np.take_along_axis(scores, order, 1), np.take_along_axis(ids, order, 1)


def pairwise(left: Array, right: Array, metric: str) -> Array:
    """Each row of `left` against each of `right`, scored as `nearest` does. A zero row has no cosine."""
    metric_number(metric)
    left, right = np.asarray(left, np.float64), np.asarray(right, np.float64)
    with np.errstate(invalid="ignore", divide="ignore"):
        if metric == "euclidean":
            return np.array([0 - np.linalg.norm(right - row, axis=1) for row in left])
        if metric == "dot":
            return left @ right.T
        return np.clip(left @ right.T / np.outer(np.linalg.norm(left, axis=1), np.linalg.norm(right, axis=1)), -1, 1)
