"""Plots of embedding rows."""

from collections.abc import Sequence
from math import ceil, log2
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from workbench.core.arrays import MemoryArray
from workbench.core.errors import ArgumentError
from workbench.core.text import plural
from workbench.core.types import Array
from workbench.embeddings.projection import TSNE_COLUMNS, plane_columns
from workbench.embeddings.rows import norm_edges
from workbench.embeddings.views import position_plots
from workbench.embeddings.views.label_layout import place_labels
from workbench.views.colours import GREY, NAN_COLOUR, PALETTE
from workbench.views.figures import (
    DIVERGING,
    SEQUENTIAL,
    TEXT_POINTS,
    add_legend,
    clip_to_cells,
    colour_bar,
    footnote,
    label,
    log_counts,
    new_figure,
    set_title,
)
from workbench.views.heatmap.vector_ranges import Vector

MOST_STRIPS = 100
_LABEL_GRID = 10  # cells a side
_STRIP_CELLS = 768  # fewer than the pixels, so that no cell is dropped
_MOST_LABELS, _MOST_TICKS, _MOST_NUMBERED, _MOST_GROUPS = 150, 60, 14, 20
_SIGNED, _DISTANCES = (ramp.with_extremes(bad=NAN_COLOUR) for ramp in (DIVERGING, SEQUENTIAL))


def scatter(points: pd.DataFrame, figsize: tuple[float, float] = (8, 5.2)) -> Figure:
    """A projection's first two coordinates. Each point is labelled where there is room."""
    across, up = plane_columns(points)
    if not {"id", "token", across, up} <= set(points.columns):
        raise ArgumentError(
            f"The plot needs the columns id, token, {across} and {up}. Project onto two components or more."
        )
    points, is_tsne = points.dropna(subset=[across, up]), across in TSNE_COLUMNS
    figure, axes = new_figure(*figsize)
    xy, positions = points[[across, up]].to_numpy(), points.attrs.get("positions")
    if positions and "group" not in points and len(points):
        chosen, crowded = position_plots.mark(axes, points["id"].to_numpy(), xy, positions.grid), False
    else:
        crowded = len(points) > 2000
        _mark_groups(figure, axes, points, xy, crowded)
        chosen = _worth_a_label(xy, is_tsne)
    if is_tsne:
        axes.set(xticks=[], yticks=[], xlabel="t-SNE: near points are alike by cosine; far distances mean little")
        axes.spines[:].set_visible(False)
    else:
        shares = [f" ({share:.0%} of the variance)" for share in points.attrs.get("explained", ())] + ["", ""]
        axes.set(xlabel=f"first component{shares[0]}", ylabel=f"second component{shares[1]}")
    axes.margins(0.1)

    texts = [label(text or token, 24) for token, text in points[["id", "token"]].iloc[chosen].to_numpy()]
    figure.draw_without_rendering()
    spots = axes.transData.transform(xy[chosen]) * 72 / figure.dpi
    box = axes.bbox.extents * 72 / figure.dpi
    offsets = place_labels(spots, [0.6 * TEXT_POINTS * len(text) for text in texts], 1.15 * TEXT_POINTS, box, crowded)
    for text, at, offset in zip(texts, xy[chosen], offsets, strict=True):
        if offset is not None:
            if crowded or (is_tsne and len(chosen) < len(xy)):  # its own dot is hard to find
                axes.plot(*at, ".", color=GREY, markersize=4)
            line = {"arrowstyle": "-", "color": GREY, "lw": 0.5, "shrinkA": 0} if offset.far else None
            options = {"fontsize": TEXT_POINTS, "ha": "center", "va": "center", "arrowprops": line}
            axes.annotate(text, at, (offset.x, offset.y), textcoords="offset points", **options).set_in_layout(False)
    return figure


def _worth_a_label(xy: Array, is_tsne: bool) -> Array:
    if len(xy) <= _MOST_LABELS:
        return np.arange(len(xy))
    if not is_tsne:
        return np.argsort(-np.hypot(*xy.T))[:_MOST_LABELS]  # the outermost points are the ones with room
    # A t-SNE map is evenly full, so name one point in each cell of a grid: the middle one in the table's order.
    cells = pd.DataFrame(xy).apply(pd.cut, bins=_LABEL_GRID, labels=False)
    return np.array([places[len(places) // 2] for places in cells.groupby([0, 1]).indices.values()])


def _mark_groups(figure: Figure, axes: Any, points: pd.DataFrame, xy: Array, crowded: bool) -> None:
    style: dict[str, Any] = {"s": 3 if crowded else 28, "alpha": 0.35 if crowded else 1, "linewidths": 0}
    groups = points.groupby("group", sort=False).indices if "group" in points else {"": np.arange(len(xy))}
    if len(xy) > 20_000:
        style["s"] = 1  # or labels could not be read over them
    marks = [axes.scatter(*xy[places].T, rasterized=crowded, **style) for places in groups.values()]
    if "group" in points:
        names = [label(name, 30) for name in list(groups)[:_MOST_GROUPS]]
        add_legend(figure, marks[:_MOST_GROUPS], names, loc="outside upper center", ncols=6)


def _name_ticks(axis: Any, names: Sequence[object], are_positions: bool = False, **style: Any) -> None:
    if len(names) <= _MOST_TICKS:
        axis.set_ticks(range(len(names)), [label(name, 24) for name in names], **style)
    elif are_positions:
        places = np.arange(0, len(names), 2 ** ceil(log2(len(names) / 10)))
        axis.set_ticks(places, [label(names[place], 24) for place in places], **style)


def matrix(scores: pd.DataFrame, figsize: tuple[float, float] | None = None) -> Figure:
    """A similarity matrix, with its numbers where they fit. That of a whole grid of patches is cut into maps."""
    values, metric = scores.to_numpy(np.float64), scores.attrs.get("metric", "similarity")
    top = 1 if metric == "cosine" else np.abs(values[np.isfinite(values)]).max(initial=0) or 1
    colouring: dict[str, Any] = {"cmap": _SIGNED, "vmin": -top, "vmax": top}
    if metric == "euclidean":
        colouring |= {"cmap": _DISTANCES, "vmax": 0}
    positions = scores.attrs.get("positions")
    if positions and positions.grid and position_plots.holds_every_patch(scores, positions.grid):
        figure, image = position_plots.patch_maps(scores, positions.grid, figsize, colouring)
    else:
        figure, image = _cells(scores, figsize, colouring)
    image.axes.spines[:].set_visible(False)
    colour_bar(image, image.axes, label="minus the distance" if metric == "euclidean" else metric, shrink=0.8)
    return figure


def _cells(scores: pd.DataFrame, figsize: tuple[float, float] | None, colouring: dict[str, Any]) -> tuple[Figure, Any]:
    values, positions = scores.to_numpy(np.float64), scores.attrs.get("positions")
    longest = 6.5 if positions and max(values.shape) > _MOST_TICKS else 10
    height, width = (min(1.6 + 0.42 * size, longest) for size in values.shape)
    figure, axes = new_figure(*figsize or (width + 1.2, height))
    image = axes.imshow(values, **colouring)
    _name_ticks(axes.xaxis, list(scores.columns), bool(positions), rotation=45, ha="right", rotation_mode="anchor")
    _name_ticks(axes.yaxis, list(scores.index), bool(positions))
    if positions:
        axes.set(xlabel="position", ylabel="position")
        if positions.note and not positions.grid:
            footnote(figure, "The grid of these patches is not known. For a map of each, use store.embeddings(grid=).")
    if max(values.shape) <= _MOST_NUMBERED:
        for (row, column), value in np.ndenumerate(values):
            dark = np.dot(image.to_rgba(value)[:3], (0.3, 0.59, 0.11)) < 0.45
            text = f"{value:.2f}" if colouring["vmin"] > -10 else f"{value:.0f}"
            axes.text(column, row, text, ha="center", va="center", fontsize=8, color="white" if dark else "#111")
    return figure, image


def strips(rows: Array, names: Sequence[str]) -> Figure:
    """Rows one above another. The scale leaves out the largest 1% of values, or they would wash out the rest."""
    figure, axes = new_figure(9, min(1.1 + 0.28 * len(rows), 12))
    sizes = np.abs(rows[np.isfinite(rows)])
    top = float((np.quantile(sizes, 0.99) or sizes.max()) if sizes.size else 0) or 1
    tiles = [Vector(MemoryArray(row)).tile(_STRIP_CELLS) for row in rows]
    bands, step = np.concatenate([tile.bands() for tile in tiles]), tiles[0].step
    extent = (-0.5, bands.shape[1] * step - 0.5, len(rows) - 0.5, -0.5)
    image = axes.imshow(bands, _SIGNED, vmin=-top, vmax=top, aspect="auto", interpolation="nearest", extent=extent)
    _name_ticks(axes.yaxis, names)
    clip_to_cells(image, np.array([(-0.5, row - 0.46) for row in range(len(rows))]), (rows.shape[1], 0.92))
    axes.spines[:].set_visible(False)
    pooling = f" (each cell: the maximum over the minimum of {step})" if step > 1 else ""
    axes.set_xlabel("position in the row" + pooling)
    colour_bar(image, axes, extend="both", aspect=4 + len(rows))
    return figure


def norms(table: pd.DataFrame, name: str) -> Figure:
    """A histogram of row norms, on a scale that lets a single odd row show."""
    figure, axes = new_figure(8, 3.2)
    finite = table[~table["nan"]]
    odd = finite["untrained"] | finite["padding"]
    kinds = {"ordinary": ~odd, "probably untrained": finite["untrained"], "padding": finite["padding"]}
    edges = norm_edges(finite["norm"].to_numpy(), 80)
    for (kind, mask), colour in zip(kinds.items(), (PALETTE[0], PALETTE[1], PALETTE[-1]), strict=True):
        if mask.any():
            counts = np.histogram(finite["norm"][mask], edges)[0]
            axes.stairs(counts, edges, fill=True, color=colour, alpha=0.85, label=f"{kind} ({mask.sum():,})")
    if len(finite):
        log_counts(axes, np.histogram(finite["norm"], edges)[0].max())
        axes.legend(frameon=False, fontsize=TEXT_POINTS)
    not_finite = len(table) - len(finite)
    left_out = f" ({plural(not_finite, 'row')} with NaN or Inf left out)" if not_finite else ""
    axes.set(xlabel=f"norm of the row{left_out}", ylabel="rows")
    set_title(axes, name)
    return figure
