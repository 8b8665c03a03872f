"""A t-SNE map of chosen rows. We find their exact neighbours by cosine, and openTSNE lays them out."""

from collections.abc import Iterator
from hashlib import blake2b
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.core.arrays import LazyArray, MemoryArray
from workbench.core.errors import ArgumentError, require
from workbench.core.progress import Progress
from workbench.core.row_scan import read_rows
from workbench.core.scan import ExecutorLike, usable_cores
from workbench.core.text import plural
from workbench.core.types import Array
from workbench.embeddings.all_pairs import Lists, nearest_of_each

_USUAL_PERPLEXITY, _MOST_PERPLEXITY = 30, 200
_NEIGHBOURS_PER_PERPLEXITY = 3  # rows beyond these get next to no weight
_FEWEST_ROWS, _MOST_ROWS = 4, 300_000  # the search for neighbours takes time in the square of the rows
_MOST_IN_MEMORY, _VALUES_AT_A_TIME = 1 << 23, 1 << 21
_START_SAMPLE = 512  # rows that choose the plane of the start
_START_SPREAD, _START_NOISE = 1e-4, 1e-6
_ROWS_PER_THREAD = 10_000  # with fewer, threads mostly wait for each other
_STEPS_PER_REPORT = 5
# openTSNE's defaults are 250 and 500 steps, and a grid step of 1. On GPT-2 they take about twice as long as these,
# for much the same map.
_EARLY_STEPS, _LATER_STEPS, _GRID_STEP = 100, 400, 1.5
# Exaggeration strengthens the pull between neighbours. In a large map, keeping a little of it to the end leaves fewer
# strangers side by side. A small one would shrink to a few dots.
_EARLY_EXAGGERATION, _LARGE_MAP_EXAGGERATION = 12, 1.3
_LARGE_MAP = 2500  # rows, from which a grid (FFT) is also quicker than a tree (Barnes-Hut)


class Layout(NamedTuple):
    coordinates: Array  # one row an id; NaN for a row that is zero or not finite
    perplexity: float  # lower than was asked for where the rows are few


class _Directions(NamedTuple):
    numbers: Array  # for each row, the number of its direction; -1 if it has none
    ids: Array  # for each direction, its first row
    norms: Array  # of those rows


def tsne(array: LazyArray, ids: Array, perplexity: float | None, seed: int, executor: ExecutorLike) -> Layout:
    """The rows `ids` in a plane. Rows with the very same direction count once, and share a point."""
    perplexity = _USUAL_PERPLEXITY if perplexity is None else perplexity
    ids, as_given = np.unique(ids, return_inverse=True)
    _check(len(ids), perplexity, seed)
    _library()  # fail before the long work
    if array.remote or len(ids) * array.shape[1] <= _MOST_IN_MEMORY:  # the search passes over the rows many times
        array, ids = MemoryArray(read_rows(array, ids)), np.arange(len(ids))
    distinct = _distinct_directions(array, ids)
    if len(distinct.ids) < _FEWEST_ROWS:
        raise ArgumentError(
            f"t-SNE needs {_FEWEST_ROWS} or more rows that are finite, are not zero and point different ways, and "
            f"found {len(distinct.ids)} among {plural(len(ids), 'row')}. Give more tokens, or use PCA."
        )
    perplexity = min(perplexity, (len(distinct.ids) - 1) / _NEIGHBOURS_PER_PERPLEXITY)
    k = round(_NEIGHBOURS_PER_PERPLEXITY * perplexity)
    near = nearest_of_each(array, distinct.ids, distinct.norms, k, executor, "Finding neighbours")
    near = near._replace(ids=np.searchsorted(distinct.ids, near.ids))
    points = _lay_out(near, _start(array, distinct.ids, np.random.default_rng(seed)), perplexity)
    numbers = distinct.numbers[as_given]
    return Layout(np.where(numbers[:, None] < 0, np.nan, points[numbers]), float(perplexity))


def _library() -> ModuleType:
    return require("openTSNE", "A t-SNE map")


def _check(count: int, perplexity: float, seed: int) -> None:
    if not isinstance(perplexity, int | float | np.integer | np.floating) or not 1 <= perplexity <= _MOST_PERPLEXITY:
        raise ArgumentError(f"perplexity is a number from 1 to {_MOST_PERPLEXITY}, not {perplexity!r:.60}.")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ArgumentError(f"seed is a whole number from 0 up, not {seed!r:.60}.")
    if count > _MOST_ROWS:
        raise ArgumentError(
            f"t-SNE takes up to {_MOST_ROWS:,} rows, not {count:,}. Choose some, as in "
            'emb.project(slice(50_000), method="tsne"), or use PCA.'
        )


def _unit_rows(array: LazyArray, ids: Array) -> Iterator[tuple[Array, Array]]:
    """The rows at length 1 in float32, and their norms, a run at a time."""
    step = max(1, _VALUES_AT_A_TIME // array.shape[1])
    with Progress("Reading rows", len(ids), "row") as progress:
        for start in range(0, len(ids), step):
            rows = read_rows(array, ids[start : start + step]).astype(np.float64)
            with np.errstate(all="ignore"):
                norms = np.linalg.norm(rows, axis=1)
                units = (rows / norms[:, None]).astype(np.float32)
            yield units, norms
            progress.advance(len(rows))


def _distinct_directions(array: LazyArray, ids: Array) -> _Directions:
    """Many copies of one row would fill each other's lists of neighbours, and be spread into a false cluster."""
    digests: list[bytes | None] = []
    all_norms = []
    for units, norms in _unit_rows(array, ids):
        units += 0  # which makes 0 of -0
        digests += [
            blake2b(row).digest() if 0 < norm < np.inf else None for row, norm in zip(units, norms, strict=True)
        ]
        all_norms.append(norms)
    numbers, _ = pd.factorize(np.array(digests, object))
    found, firsts = np.unique(numbers, return_index=True)
    firsts = firsts[found >= 0]
    return _Directions(numbers, ids[firsts], np.concatenate(all_norms)[firsts])


def _start(array: LazyArray, ids: Array, random: np.random.Generator) -> Array:
    """Two principal components, shrunk to a speck. A random start would scatter related clusters."""
    sample = np.concatenate([units for units, _ in _unit_rows(array, random.permutation(ids)[:_START_SAMPLE])])
    mean = sample.mean(axis=0, dtype=np.float64)
    plane = np.linalg.svd(sample - mean, full_matrices=False).Vh[:2].T
    points = np.concatenate([(units - mean) @ plane for units, _ in _unit_rows(array, ids)])
    return points * (_START_SPREAD / points[:, 0].std()) + random.normal(0, _START_NOISE, points.shape)


def _lay_out(near: Lists, start: Array, perplexity: float) -> Array:
    open_tsne, threads = _library(), min(usable_cores(), 1 + len(start) // _ROWS_PER_THREAD)
    # Between unit rows, the squared distance is 2 - 2 cosine. Taking off that of the nearest row changes no weight,
    # and keeps the weights from all rounding to zero where a row's neighbours are about equally far.
    distances = np.sqrt(2 * (near.cosines[:, :1] - near.cosines))
    known = open_tsne.nearest_neighbors.PrecomputedNeighbors(near.ids, distances)
    weights = open_tsne.affinity.PerplexityBasedNN(knn_index=known, perplexity=perplexity, n_jobs=threads)
    method, last_exaggeration = ("fft", _LARGE_MAP_EXAGGERATION) if len(start) >= _LARGE_MAP else ("bh", 1)
    points = open_tsne.TSNEEmbedding(
        start, weights, negative_gradient_method=method, ints_in_interval=_GRID_STEP, n_jobs=threads
    )
    with Progress("Laying out", _EARLY_STEPS + _LATER_STEPS, "step") as progress:
        for steps, exaggeration in (_EARLY_STEPS, _EARLY_EXAGGERATION), (_LATER_STEPS, last_exaggeration):
            points.optimize(
                steps,
                exaggeration=exaggeration,
                inplace=True,
                callbacks=lambda *_: progress.advance(_STEPS_PER_REPORT),
                callbacks_every_iters=_STEPS_PER_REPORT,
            )
    return np.array(points)
