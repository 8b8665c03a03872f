"""Chosen rows of a matrix, or all of them, in a few dimensions: the methods, and principal components."""

import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.core.arrays import LazyArray
from workbench.core.errors import ArgumentError, warn
from workbench.core.row_scan import read_rows, scan_rows
from workbench.core.scan import ExecutorLike, Piece
from workbench.core.types import Array

METHODS = ("pca", "tsne")
TSNE_COLUMNS = ("tsne1", "tsne2")
_MOST_IN_MEMORY = 1 << 21  # values
_SPARE_DIRECTIONS, _MOST_SCANS, _TOLERANCE = 14, 60, 1e-6


class Components(NamedTuple):
    coordinates: Array  # one row an id; NaN for a row that is not finite
    explained: Array  # each component's share of the variance


def check_method(method: str) -> None:
    if method not in METHODS:
        raise ArgumentError(f"Unknown method {method!r:.60}. Use one of {', '.join(METHODS)}.")


def check_options(method: str, components: int, width: int, perplexity: float | None) -> None:
    """Refuse what a method would otherwise ignore or fail on."""
    check_method(method)
    if method == "tsne":
        if components != len(TSNE_COLUMNS):
            raise ArgumentError(f"A t-SNE map has 2 components, not {components!r:.60}.")
    elif perplexity is not None:
        raise ArgumentError('perplexity is a setting of t-SNE. Add method="tsne", or leave it out.')
    elif not isinstance(components, int | np.integer) or not 1 <= components <= width:
        raise ArgumentError(f"components is a whole number from 1 to {width:,}, not {components!r:.60}.")


def plane_columns(points: pd.DataFrame) -> list[str]:
    """The names of a projection's first two coordinates."""
    return list(TSNE_COLUMNS) if TSNE_COLUMNS[0] in points else ["pc1", "pc2"]


def principal_components(array: LazyArray, ids: Array, count: int, executor: ExecutorLike = None) -> Components:
    """The rows `ids` along their own `count` directions of most variance. No row is sampled away."""
    if len(ids) * array.shape[1] <= _MOST_IN_MEMORY:
        found, total = _in_memory(read_rows(array, ids).astype(np.float64), count)
    else:
        found, total = _by_scans(array, np.bincount(ids, minlength=array.shape[0]), count, executor)
        found = found[ids]
    coordinates = np.pad(found, ((0, 0), (0, count - found.shape[1])))
    coordinates[np.isnan(coordinates).any(axis=1)] = np.nan
    known = np.nan_to_num(coordinates)
    # A component's sign is arbitrary, so fix it: the farthest point lies on the positive side.
    signs = np.where(known[np.abs(known).argmax(axis=0), np.arange(count)] < 0, -1, 1)
    return Components(coordinates * signs, np.square(known).sum(axis=0) / (total or 1))


def _in_memory(rows: Array, count: int) -> tuple[Array, float]:
    """The coordinates, and the sum of squares around the mean."""
    finite = np.asarray(np.isfinite(rows).all(axis=1))
    if not finite.any():
        return np.full((len(rows), count), np.nan), 0
    centred = np.where(finite[:, None], rows - rows[finite].mean(axis=0), np.nan)
    _, sizes, directions = np.linalg.svd(centred[finite], full_matrices=False)
    return centred @ directions[:count].T, np.square(sizes).sum()


def _by_scans(array: LazyArray, repeats: Array, count: int, executor: ExecutorLike) -> tuple[Array, float]:
    """Block Lanczos: each scan multiplies a few directions by the covariance, which is never held in memory."""
    width, repeats = array.shape[1], repeats.astype(np.min_scalar_type(repeats.max()))
    sums = scan_rows((array,), _sum_band, operator.add, repeats, executor, "Centring")
    mean = sums[1:] / max(sums[0], 1)
    basis = images = np.empty((width, 0))
    block = np.random.default_rng(0).standard_normal((width, count + _SPARE_DIRECTIONS))
    for _ in range(_MOST_SCANS):
        block = np.linalg.qr(np.hstack([basis, block]))[0][:, basis.shape[1] :]
        block, total = scan_rows((array,), _spread_band, _add, (repeats, mean, new := block), executor, "Projecting")
        basis, images = np.hstack([basis, new]), np.hstack([images, block])
        variances, mixes = np.linalg.eigh(basis.T @ images)
        variances, mixes = variances[::-1][:count], mixes[:, ::-1][:, :count]
        residuals = np.linalg.norm(images @ mixes - basis @ mixes * variances, axis=0)
        if basis.shape[1] == width or (residuals <= _TOLERANCE * variances[0]).all():
            break
    else:
        warn("The directions of most variance are nearly tied, so these coordinates are one choice among several.")
    parts = scan_rows((array,), _project_band, operator.iadd, (mean, basis @ mixes), executor, "Projecting")
    return np.concatenate(parts), total


def _chosen_blocks(band: Piece, repeats: Array) -> Iterator[Array]:
    """The chosen, finite rows of each block, in a new float64 array."""
    for box in band.boxes():
        if repeats[box[0]].any():
            values = band.job.arrays[0].values(box)
            times = repeats[box[0]] * np.isfinite(values).all(axis=1)
            yield (values if (times == 1).all() else values.repeat(times.astype(np.intp), axis=0)).astype(np.float64)


def _sum_band(band: Piece) -> Array:
    """The number of rows, and then their sum."""
    sums = np.zeros(1 + band.job.arrays[0].shape[1])
    for rows in _chosen_blocks(band, band.job.context):
        sums += np.append(len(rows), rows.sum(axis=0))
    return sums


def _spread_band(band: Piece) -> tuple[Array, float]:
    repeats, mean, directions = band.job.context
    images, total = np.zeros_like(directions), 0.0
    for rows in _chosen_blocks(band, repeats):
        rows -= mean
        images += rows.T @ (rows @ directions)
        total += float(np.vdot(rows, rows))
    return images, total


def _add(first: tuple[Array, float], second: tuple[Array, float]) -> tuple[Array, float]:
    return first[0] + second[0], first[1] + second[1]


def _project_band(band: Piece) -> list[Array]:
    mean, directions = band.job.context
    with np.errstate(invalid="ignore"):
        parts = [(band.job.arrays[0].dtype.values(block) - mean) @ directions for (block,) in band.blocks()]
    return [np.where(np.isfinite(part), part, np.nan) for part in parts]
