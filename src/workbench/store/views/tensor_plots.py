"""Plots of one tensor's values. Importing this imports matplotlib."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.core.arrays import LazyArray
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import number, shape_text
from workbench.core.types import Array
from workbench.measures.histogram import histogram
from workbench.measures.spectra import tensor_singular_values
from workbench.store.views.filter_plots import draw_filters, suits_filters
from workbench.store.views.spectrum_plots import draw_spectrum
from workbench.views.colours import GREY, INF_COLOUR, NAN_COLOUR
from workbench.views.figures import (
    DIVERGING,
    LARGEST_ON_AXIS,
    SMALL_POINTS,
    TEXT_POINTS,
    colour_bar,
    given_axes,
    label,
    log_counts,
    new_figure,
    set_heading,
)
from workbench.views.heatmap.tiles import Plane, Tile, shown_axes
from workbench.views.heatmap.vector_ranges import Vector, is_vector

_HEIGHTS = {"heatmap": 4.2, "histogram": 3, "filters": 4.8, "spectrum": 3.5}  # in inches
_CELLS = (256, 384)  # fewer than the pixels, so that no cell is dropped
_MOST_RINGS, _MOST_POINTS = 40, 16_384
_MOST_RANGES = 1024  # for a vector with more values than points
_MARKS = ("NaN", np.isnan, NAN_COLOUR, "o"), ("Inf", np.isinf, INF_COLOUR, "s")
_LEGEND: dict[str, Any] = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0}
_LEGEND |= {"ncols": 2, "frameon": False, "fontsize": TEXT_POINTS}
_NOTE: dict[str, Any] = {"loc": "left", "y": 1, "fontsize": SMALL_POINTS, "color": GREY}


def tensor_figure(
    name: str, array: LazyArray, labels: Sequence[str], kind: str | None, executor: ExecutorLike = None
) -> Figure:
    """One of `_HEIGHTS`'s kinds. With none, the picture that suits the tensor goes beside the histogram.

    On a caller's single axes, the histogram is left out.
    """
    if kind not in (None, *_HEIGHTS):
        raise ArgumentError(f'A tensor plots as "heatmap", "histogram", "filters" or "spectrum", not as {kind!r:.60}.')
    if not array.size:
        raise ArgumentError(f"{name!r} has shape {shape_text(array.shape)}, so there are no values to plot.")
    has_one_panel = kind is not None or len(given_axes()) == 1
    if not has_one_panel:
        figure, (left, right) = new_figure(9, 3.7, ncols=2, width_ratios=[7, 4])
    else:
        figure, left = new_figure(7, _HEIGHTS[kind or "heatmap"])
        right = left
    if kind == "filters" or (kind is None and suits_filters(name, array)):
        left.set_title(draw_filters(left, name, array), **_NOTE)
    elif kind == "spectrum":
        left.set_title(draw_spectrum(left, name, tensor_singular_values(name, array, executor)), **_NOTE)
    elif kind is None and is_vector(array.shape):
        _draw_points(left, array, labels, executor)
    elif kind == "heatmap" and is_vector(array.shape):
        _draw_bands(left, array, labels, executor)
    elif kind != "histogram":
        _draw_heatmap(left, array, labels, executor)
    if kind == "histogram" or not has_one_panel:
        _draw_histogram(right, histogram(array, executor=executor), array.size)
    dtype = f"{array.dtype}, by magnitude" if array.dtype.kind == "complex" else array.dtype
    title = f"{label(name, 70)} · {label(shape_text(array.shape), 40)} · {dtype}"
    set_heading(figure, title)
    return figure


def _draw_histogram(axes: Axes, bins: pd.DataFrame, size: int) -> None:
    counts, edges = bins["count"].to_numpy(), np.append(bins["left"], bins["right"].iloc[-1])
    log_counts(axes, counts.max())
    axes.stairs(counts, _on_axis(edges), fill=True)
    left_out = size - counts.sum()
    axes.set_xlabel("value" + (f" ({left_out:,} NaN or Inf left out)" if left_out else ""))
    axes.set_ylabel("count")
    axes.locator_params(axis="x", nbins=5)


def _on_axis(values: Array) -> Array:
    values = values.astype(np.float64)
    if np.abs(values[np.isfinite(values)]).max(initial=0) > LARGEST_ON_AXIS:
        raise ArgumentError(f'Values beyond {LARGEST_ON_AXIS:g} do not fit on an axis. Use plot("heatmap").')
    return values


def _draw_points(axes: Axes, array: LazyArray, labels: Sequence[str], executor: ExecutorLike) -> None:
    """A vector's values. Colours centred on zero cannot tell apart a norm's weights, which are all near 1."""
    ranges, _, step = Vector(array, executor).tile(_MOST_POINTS if array.size <= _MOST_POINTS else _MOST_RANGES)
    low, high = _on_axis(ranges.low), _on_axis(ranges.high)
    places = np.arange(len(low)) * step
    (points,) = axes.plot(places, high, ".", ms=3 if len(places) > 100 else 7)
    if step > 1:
        axes.plot(places, low, ".", ms=3, color=points.get_color())
        axes.vlines(places, low, high, points.get_color(), lw=0.6, alpha=0.4)
        axes.set_title(f"each line: the minimum to the maximum of {step:,}", **_NOTE)
    for name, find, colour, _ in _MARKS:
        if (found := find(ranges.peak)).any():
            axes.vlines(places[found], 0, 1, colour, label=name, transform=axes.get_xaxis_transform())
            axes.legend(**_LEGEND)
    axes.xaxis.set_major_locator(_whole_numbers())
    axes.set_ylabel("value")
    axes.set_xlabel(label(_vector_title(array, labels)))


def _vector_title(array: LazyArray, labels: Sequence[str]) -> str:
    if not array.shape:
        return ""
    axis = array.shape.index(array.size)
    return labels[axis] or f"axis {axis}"


def _whole_numbers() -> ticker.Locator:
    return ticker.MaxNLocator(6, integer=True, min_n_ticks=1)


def _draw_heatmap(axes: Axes, array: LazyArray, labels: Sequence[str], executor: ExecutorLike) -> None:
    plane = Plane(array, executor=executor)
    tile = plane.tile(_CELLS)
    _draw_tile(axes, tile, plane.shape, [labels[axis] or f"axis {axis}" for axis in shown_axes(array.shape)])
    if tile.values.size < array.size:
        axes.set_title("each cell: the largest magnitude that it covers", **_NOTE)


def _draw_bands(axes: Axes, array: LazyArray, labels: Sequence[str], executor: ExecutorLike) -> None:
    """A vector's heatmap. Where a cell covers several values, its maximum lies above its minimum."""
    tile = Vector(array, executor).tile(_CELLS[1])
    bands = tile.bands() if tile.step > 1 else tile.peaks().values
    _draw_tile(axes, Tile(bands, (0, 0), (1, tile.step)), (len(bands), array.size), ["", _vector_title(array, labels)])
    if tile.step > 1:
        axes.set_yticks([0, 1], ["max", "min"])
        axes.set_title(f"each cell: the maximum and the minimum of {tile.step:,}", **_NOTE)


def _draw_tile(axes: Axes, tile: Tile, shape: tuple[int, int], titles: Sequence[str]) -> None:
    (rows, columns), scale = np.multiply(tile.values.shape, tile.step), tile.colour_scale()
    placing: dict[str, Any] = {
        "extent": (-0.5, columns - 0.5, rows - 0.5, -0.5),
        "aspect": "auto",
        "interpolation": "nearest",
    }
    image = axes.imshow(scale.along(tile.values), DIVERGING, vmin=-1, vmax=1, **placing)
    for name, find, colour, marker in _MARKS:
        if (found := find(tile.values)).any():
            axes.imshow(np.ma.masked_equal(found, False), colors.ListedColormap([colour]), **placing)
            ringed = np.argwhere(found) if found.sum() <= _MOST_RINGS else np.empty((0, 2))  # many show by themselves
            y, x = ((ringed + 0.5) * tile.step - 0.5).T
            axes.plot(x, y, marker, color=colour, fillstyle="none", ms=10, mew=2, label=name, clip_on=False)
            axes.legend(**_LEGEND)
    if scale.has_far_outlier:
        y, x = (np.argwhere(np.abs(tile.values) == scale.peak)[0] + 0.5) * tile.step - 0.5
        axes.plot(x, y, "o", color="#222", fillstyle="none", ms=10, mew=1, clip_on=False)
    axes.set(xlim=(-0.5, shape[1] - 0.5), ylim=(shape[0] - 0.5, -0.5))
    for axis, title in zip((axes.yaxis, axes.xaxis), titles, strict=True):
        axis.set_major_locator(_whole_numbers() if title else ticker.NullLocator())
        axis.set_label_text(label(title))
    axes.spines[:].set_visible(False)

    bar = colour_bar(image, axes, aspect=25)
    ticks = np.unique([-scale.peak, -scale.usual, 0, scale.usual, scale.peak])
    bar.set_ticks(scale.along(ticks).tolist(), labels=[number(float(f"{tick:.3g}")) for tick in ticks])
    bar.ax.set_ylim(*scale.along(ticks[[0, -1]]))
