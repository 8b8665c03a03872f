"""Exact nearest rows of a matrix, in one scan of its stored values."""

from typing import NamedTuple

import numpy as np

from workbench.analysis.row_scan import kernel_blocks, scan_rows
from workbench.core.arrays import LazyArray
from workbench.core.dtypes import Array
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike, Job
from workbench.core.tiles import Box

METRICS = ("cosine", "dot", "euclidean")


class _Search(NamedTuple):
    k: int
    metric: int
    queries: Array
    lengths: Array
    units: Array  # the queries at length 1, in float32
    halves: tuple[Array, Array]  # their even and their odd columns


class Nearest(NamedTuple):
    """One row a query. A score is a cosine, a dot product or minus a distance; an empty place has id -1."""

    scores: Array
    ids: Array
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


def nearest(array: LazyArray, queries: Array, k: int, metric: str, executor: ExecutorLike = None) -> Nearest:
    """The best `k` rows for each finite query, best first, and of equal ones the lowest id first.

    Rows that are all zero or hold NaN or Inf are never among them.
    """
    queries = np.array(queries, np.float64, order="C")
    units = unit_rows(queries).astype(np.float32)
    halves = units[:, 0::2].copy(), units[:, 1::2].copy()
    search = _Search(
        min(k, array.shape[0]), metric_number(metric), queries, np.linalg.norm(queries, axis=1), units, halves
    )
    return _best(scan_rows((array,), _search_band, _merge, search, executor, "Searching"))


def _search_band(job: Job, band: Box) -> Nearest:
    from workbench.analysis import embedding_kernels as kernels

    k, metric, queries, lengths, units, halves = job.context
    shape = len(queries), min(k, band[0].stop - band[0].start)
    scores, ids = np.full(shape, -np.inf), np.full(shape, -1, np.int64)
    for rows, data in kernel_blocks(job, band):
        dots, squares = np.empty((len(data), len(queries)), np.float32), np.empty(len(data), np.float32)
        if len(queries) >= 4:
            kernels.rough_products_by_fours(data, units, dots, squares)
        elif data.dtype == np.uint16 and data.shape[1] % 2 == 0 and data.ctypes.data % 4 == 0:
            kernels.rough_products_of_pairs(data.view(np.int32), *halves, dots, squares)
        else:
            kernels.rough_products(data, units, dots, squares)
        kernels.keep_best(data, band[0].start + rows.start, dots, squares, metric, queries, lengths, scores, ids)
        del data  # the next block then reuses its memory, which is still in cache
    return Nearest(scores, ids, k)


def _merge(first: Nearest, second: Nearest) -> Nearest:
    both = Nearest(np.hstack([first.scores, second.scores]), np.hstack([first.ids, second.ids]), first.k)
    return _best(both) if both.ids.shape[1] > 2 * both.k else both


def _best(found: Nearest) -> Nearest:
    order = np.lexsort((found.ids, -found.scores))[:, : found.k]
    return Nearest(np.take_along_axis(found.scores, order, 1), np.take_along_axis(found.ids, order, 1), found.k)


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
