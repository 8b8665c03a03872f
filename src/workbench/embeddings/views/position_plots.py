"""Plots of a position table, in which colour or place shows the position."""

from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from workbench.core.types import Array
from workbench.embeddings.views import position_colours
from workbench.models.positions import Grid
from workbench.views.colours import GREY
from workbench.views.figures import SMALL_POINTS, clip_to_cells, colour_bar, footnote, new_figure

_MOST_LABELS = 30
_MOST_MAPS = 16  # along a side; more would be too small to read
_ALONG_A_SEQUENCE = colors.LinearSegmentedColormap.from_list("position", position_colours.SEQUENCE_STOPS)


def mark(axes: Axes, ids: Array, xy: Array, grid: Grid | None) -> Array:
    """Draw points coloured by position. Gives the places in `ids` of those that are worth a label."""
    landmarks = _mark_patches(axes, ids, xy, grid) if grid else _mark_sequence(axes, ids, xy)
    return np.arange(len(ids)) if len(ids) <= _MOST_LABELS else landmarks


def _mark_sequence(axes: Axes, ids: Array, xy: Array) -> Array:
    """A line runs from each position to the next."""
    order = np.argsort(ids)
    axes.plot(*xy[order].T, color=GREY, linewidth=0.5, alpha=0.5, zorder=0)
    dots = axes.scatter(xy[:, 0], xy[:, 1], c=ids, cmap=_ALONG_A_SEQUENCE, s=_dot_size(len(ids)), linewidths=0)
    colour_bar(dots, axes, label=position_colours.SEQUENCE_TITLE)
    return order[[0, -1]]


def _mark_patches(axes: Axes, ids: Array, xy: Array, grid: Grid) -> Array:
    """Lines join each patch to those beside it, and a small picture of the grid is the key."""
    place_of_patch = np.full(len(grid.patches), -1)
    is_patch = (ids >= grid.patches.start) & (ids < grid.patches.stop)
    patches = ids[is_patch] - grid.patches.start
    place_of_patch[patches] = np.flatnonzero(is_patch)
    places = place_of_patch.reshape(grid.height, grid.width)
    starts, ends = np.append(places[:, :-1], places[:-1]), np.append(places[:, 1:], places[1:])
    joined = np.column_stack([starts, ends])[(starts >= 0) & (ends >= 0)]
    axes.add_collection(LineCollection(list(xy[joined]), colors=GREY, linewidths=0.5, alpha=0.5, zorder=0))

    shades, (x, y) = position_colours.of_rows(ids, grid), xy.T
    axes.scatter(x[is_patch], y[is_patch], c=shades[is_patch], s=_dot_size(len(ids)), linewidths=0)
    axes.scatter(x[~is_patch], y[~is_patch], c=shades[~is_patch], marker="D", s=28, linewidths=0)
    key = axes.inset_axes((1.06, 0.72, 0.16, 0.24))
    key.imshow(position_colours.of_patches(grid))
    key.set(xticks=[0, grid.width - 1], yticks=[0, grid.height - 1])
    key.set_title(position_colours.GRID_TITLE, fontsize=SMALL_POINTS)
    key.tick_params(labelsize=SMALL_POINTS, length=0)
    key.spines[:].set_visible(False)
    corners = np.unique(places[[0, 0, -1, -1], [0, -1, 0, -1]])
    return np.append(corners[corners >= 0], np.flatnonzero(~is_patch)[:8])


def _dot_size(count: int) -> int:
    return 28 if count <= 300 else 10


def holds_every_patch(scores: pd.DataFrame, grid: Grid) -> bool:
    """Whether a table of similarities, which a user may have cut or sorted, has each patch once on both sides."""
    labels = set(grid.labels()[grid.patches.start : grid.patches.stop])
    return all(side.is_unique and labels <= set(side) for side in scores.axes)


def patch_maps(
    scores: pd.DataFrame, grid: Grid, figsize: tuple[float, float] | None, colouring: dict[str, Any]
) -> tuple[Figure, AxesImage]:
    """At each patch's place, a small map of its similarity to every patch."""
    labels = np.reshape(grid.labels()[grid.patches.start : grid.patches.stop], (grid.height, grid.width))
    step = ceil(max(labels.shape) / _MOST_MAPS)
    rows, columns = (np.arange((size - 1) % step // 2, size, step) for size in labels.shape)
    chosen = scores.loc[labels[np.ix_(rows, columns)].ravel(), labels.ravel()].to_numpy(np.float64)
    maps = chosen.reshape(len(rows), len(columns), *labels.shape)

    # Each map fills one unit of the axes, but for a margin that is clipped away.
    margin = ceil(min(labels.shape) / 16)
    maps = np.pad(maps, ((0, 0), (0, 0), (margin, margin), (margin, margin)), mode="edge")
    mosaic = maps.swapaxes(1, 2).reshape(len(rows) * maps.shape[2], -1)
    inches = 7.5 / max(mosaic.shape)
    figure, axes = new_figure(*figsize or (mosaic.shape[1] * inches + 1.7, max(mosaic.shape[0] * inches + 0.9, 2.4)))
    extent = (-0.5, len(columns) - 0.5, len(rows) - 0.5, -0.5)
    image = axes.imshow(mosaic, extent=extent, aspect=maps.shape[2] / maps.shape[3], **colouring)
    size = (grid.width / maps.shape[3], grid.height / maps.shape[2])
    centres = np.array([(x, y) for x in range(len(columns)) for y in range(len(rows))])
    corners = centres - np.divide(size, 2)
    clip_to_cells(image, corners, size)
    frames = [Rectangle(corner, *size) for corner in corners]  # or a pale map would run into a white page
    axes.add_collection(PatchCollection(frames, facecolors="none", edgecolors=GREY, linewidths=0.4))
    axes.set_xticks(range(len(columns)), list(map(str, columns)))
    axes.set_yticks(range(len(rows)), list(map(str, rows)))
    axes.set(xlabel="column of the patch", ylabel="row of the patch")
    axes.tick_params(length=0)
    which = f"Maps are drawn for one row and column in {step}." if step > 1 else ""
    footnote(figure, f"Each map compares one patch with all {grid.height} × {grid.width}. {which}")
    return figure, image
