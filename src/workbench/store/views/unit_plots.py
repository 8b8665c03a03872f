"""A measure of every head or expert, as grids of layers by heads. Importing this imports matplotlib."""

from collections.abc import Sequence
from math import ceil

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.core.errors import ArgumentError
from workbench.core.text import number
from workbench.views.colours import NAN_COLOUR
from workbench.views.figures import TEXT_POINTS, colour_bar, footnote, label, new_figure, set_heading
from workbench.views.plots import colour_scale

UNITS = ("head", "expert")
_PANELS_ACROSS, _MOST_PANELS = 4, 12
_MOST_CELLS = 4096  # along one side of a panel


def by_unit(table: pd.DataFrame, name: str, unit: str, notes: Sequence[str] = ()) -> Figure:
    """A panel for each module and projection. `table` has `value`, `layer`, `module` and `unit`."""
    if not len(table):
        raise ArgumentError("There are no tensors to plot.")
    notes = list(notes)
    is_bias = table["module"].str.endswith("bias")
    if is_bias.any() and not is_bias.all():
        table = table[~is_bias]
        notes.append("biases are not drawn")
    panels = _panels(table)
    if len(panels) > _MOST_PANELS:
        notes.append(f"the first {_MOST_PANELS} of {len(panels):,} modules")
        panels = dict(list(panels.items())[:_MOST_PANELS])
    if any(rows.duplicated(["layer", unit]).any() for rows in panels.values()):
        notes.append("mean of each cell's tensors")
    if not np.isfinite(table["value"]).all():
        notes.append("× has no finite value")
    if len(panels) > 1:
        notes.append("each panel has its own colour scale")

    across = min(len(panels), _PANELS_ACROSS)
    down, layers = ceil(len(panels) / across), table["layer"].nunique()
    height = 0.6 + down * (1.5 + min(0.11 * layers, 3.5))
    figure, grid = new_figure(min(3 + 2 * across, 10), height, nrows=down, ncols=across, squeeze=False)
    for place, (title, rows) in enumerate(panels.items()):
        axes = grid.flat[place]
        _draw_panel(axes, rows, unit)
        axes.set_title(_panel_title(title, 100 // across), loc="left", y=1, fontsize=TEXT_POINTS)
        if place % across == 0:
            axes.set_ylabel("layer")
    for axes in grid.flat[len(panels) :]:
        axes.set_visible(False)
    set_heading(figure, label(f"{name} by layer and {unit}", 80))
    if notes:
        footnote(figure, " · ".join(notes))
    return figure


def _panel_title(title: str, width: int) -> str:
    """A long one has its last part on a second line."""
    path, _, last = title.rpartition(".")
    return f"{label(path, width)}\n{label(last, width)}" if path and len(title) > width else label(title, width)


def _panels(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each panel's rows, under the part of its module's name that tells it from the others."""
    projections = table["projection"] if "projection" in table else pd.Series("", table.index)
    groups = [
        (str(module), str(projection), rows)
        for (module, projection), rows in table.groupby([table["module"], projections], sort=False)
    ]
    # One attention block's q, k, v and o go side by side: the first module with each projection, then the second.
    ranks = pd.Series([projection for _, projection, _ in groups])
    order = np.lexsort((ranks.map("qkvo".find), ranks.groupby(ranks).cumcount()))
    titles = _short_names([module for module, _, _ in groups])
    panels = {}
    for place in order:
        module, projection, rows = groups[place]
        title = titles[module]
        is_fused = sum(other == module for other, _, _ in groups) > 1
        panels[f"{title} ({projection})" if is_fused else title] = rows
    return panels


def _short_names(modules: list[str]) -> dict[str, str]:
    """Without their numbers, or the parts of the path that all have, unless two would then be alike."""
    paths = {module: module.removesuffix(".weight").split(".") for module in modules}
    shared = set.intersection(*map(set, paths.values()))
    short = {
        module: ".".join([*(part for part in path[:-1] if part not in shared and not part.isdigit()), path[-1]])
        for module, path in paths.items()
    }
    return short if len(set(short.values())) == len(short) else {module: module for module in modules}


def _draw_panel(axes: Axes, rows: pd.DataFrame, unit: str) -> None:
    down, layers = pd.factorize(rows["layer"], sort=True, use_na_sentinel=False)
    across, numbers = pd.factorize(rows[unit], sort=True)
    if max(len(layers), len(numbers)) > _MOST_CELLS:
        raise ArgumentError(f"{len(layers):,} layers by {len(numbers):,} {unit}s do not fit in a plot. Select fewer.")
    cells = rows["value"].groupby([down, across]).mean()
    values = cells.unstack().to_numpy(np.float64)
    norm, ramp = colour_scale(values[np.isfinite(values)])
    image = axes.imshow(np.ma.masked_invalid(values), ramp, norm, aspect="auto", interpolation="nearest")
    if undefined := cells.index[~np.isfinite(cells)].tolist():
        axes.plot(*np.transpose(undefined)[::-1], "x", color=NAN_COLOUR, ms=4)
    for axis, names in ((axes.yaxis, layers), (axes.xaxis, numbers)):
        ticks = ticker.MaxNLocator(7, integer=True, min_n_ticks=1).tick_values(0, len(names) - 0.5)
        places = [int(tick) for tick in ticks if 0 <= tick < len(names) and tick.is_integer()]
        axis.set_ticks(places, ["–" if pd.isna(names[place]) else label(names[place], 8) for place in places])
    axes.set_xlabel(unit)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    bar = colour_bar(image, axes, location="bottom", aspect=16)
    marks = np.asarray(norm.inverse(np.array([0, 0.5, 1]))).tolist()  # the middle one shows a logarithmic scale
    bar.set_ticks(marks, labels=[number(float(f"{mark:.3g}")) for mark in marks])
    for tick, side in zip(bar.ax.get_xticklabels(), ("left", "center", "right"), strict=True):
        tick.set(ha=side)
