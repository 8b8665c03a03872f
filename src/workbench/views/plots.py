"""Plots of a table of tensors. Importing this imports matplotlib."""

from math import ceil
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colors, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.core.errors import ArgumentError
from workbench.core.names import factorize
from workbench.core.text import byte_size, share_text, short_count
from workbench.core.types import Array
from workbench.views.colours import GREY, NAN_COLOUR, PALETTE
from workbench.views.figures import (
    DIVERGING,
    SEQUENTIAL,
    SMALL_POINTS,
    add_legend,
    clip_to_cells,
    colour_bar,
    label,
    new_figure,
    set_title,
)

_MOST_BARS, _MOST_MODULES, _MOST_COLUMNS = 20, 60, 512
_MOST_COLUMNS_WITH_GAPS = 48
_AXIS_CHARACTERS = 44  # of tick labels that fit side by side
_ROW_INCHES = 0.26
# How the tensors that share a cell, such as a layer's experts, are combined. Any other value is averaged.
COMBINE = {"min": "min", "max": "max", "abs_max": "max", "max_abs": "max"}
COMBINE |= dict.fromkeys(("zeros", "nans", "infs", "params", "bytes"), "sum")


def _require_rows(table: pd.DataFrame) -> None:
    if not len(table):
        raise ArgumentError("There are no tensors to plot.")


def _by_module(table: pd.DataFrame, value: str) -> pd.DataFrame:
    """A column's sum for each module and dtype: the largest modules first, and the rest in one row."""
    _require_rows(table)
    sums = table.groupby(["module", "dtype"], sort=False)[value].sum().unstack(fill_value=0)
    sums = sums.iloc[np.argsort(-sums.sum(axis=1).to_numpy(), kind="stable")]
    if len(sums) > _MOST_BARS:
        rest = sums.iloc[_MOST_BARS - 1 :]
        sums = pd.concat([sums.iloc[: _MOST_BARS - 1], rest.sum().to_frame(f"{len(rest):,} other modules").T])
    return sums[sums.sum().sort_values(ascending=False, kind="stable").index]


def _bar_figure(modules: "pd.Index[str]", title: str) -> tuple[Figure, Axes]:
    figure, axes = new_figure(8, 1 + _ROW_INCHES * len(modules))
    axes.set_yticks(range(len(modules)), [label(module) for module in modules])
    axes.set_ylim(len(modules) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    set_title(axes, title)
    return figure, axes


def parameters(table: pd.DataFrame, noun: str = "parameters") -> Figure:
    """Where the parameters are: a bar for each module, with its layers added up."""
    sums = _by_module(table, "params").sum(axis=1)
    total = int(sums.sum())
    figure, axes = _bar_figure(sums.index, f"Where the {short_count(total)} {noun} are")
    bars = axes.barh(range(len(sums)), sums, 0.7)
    texts = [f"{short_count(count)} · {share_text(count / max(total, 1))}" for count in sums]
    axes.bar_label(bars, texts, padding=4, fontsize=SMALL_POINTS)
    axes.set_xlim(0, max(sums.max(), 1) * 1.25)
    axes.xaxis.set_visible(False)
    axes.spines["bottom"].set_visible(False)
    return figure


def dtypes(table: pd.DataFrame) -> Figure:
    """Each module's share of each dtype, and its size."""
    sums = _by_module(table, "bytes")
    totals = sums.sum(axis=1)
    figure, axes = _bar_figure(sums.index, "Dtypes by module")
    shares = sums.div(totals.clip(lower=1), axis=0)
    starts = shares.cumsum(axis=1) - shares
    for place, dtype in enumerate(sums):
        name = f"{label(dtype, 24)} ({byte_size(sums[dtype].sum())})"
        axes.barh(range(len(sums)), shares[dtype], 0.7, starts[dtype], label=name, color=PALETTE[place % len(PALETTE)])
    for row, total in enumerate(totals):
        axes.text(1.02, row, byte_size(total), va="center", fontsize=SMALL_POINTS)
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    add_legend(figure, loc="outside lower center", ncols=4)
    return figure


def by_layer(
    table: pd.DataFrame,
    value: str,
    *,
    name: str | None = None,
    title: str | None = None,
    combine: str | None = None,
    across: str = "layer",
) -> Figure:
    """Any column as a grid of modules by layers. `table` needs the columns `module` and `across`.

    Tensors outside the layers get a last column. `combine` is "mean", "max", "min" or "sum", for tensors that share
    a cell. Colours are logarithmic where values span more than a factor of 8, and centre on zero where signs differ.
    `name` is what the values are called, where that is not their column.
    """
    _require_rows(table)
    name = name or value
    combine = combine or COMBINE.get(name, "mean")
    values = pd.Series(table[value].to_numpy(np.float64, na_value=np.nan))
    rows, modules = factorize(table["module"].to_numpy(object))
    columns, layers = pd.factorize(table[across], sort=True)
    if len(layers) > _MOST_COLUMNS:
        raise ArgumentError(f"{len(layers):,} values of {across} do not fit in a plot. Select up to {_MOST_COLUMNS}.")
    cells = values.groupby([rows, np.where(columns < 0, len(layers), columns)])
    combined = cells.agg(combine).where(cells.count() > 0)
    notes = [f"{combine} of each cell's tensors"] if len(combined) < len(values) else []
    if len(modules) > _MOST_MODULES:
        kept = combined.abs().fillna(np.inf).groupby(level=0).max().nlargest(_MOST_MODULES).index
        combined = combined[combined.index.get_level_values(0).isin(kept)]
        notes.append(f"the largest {_MOST_MODULES} of {len(modules):,} modules")
    grid = combined.unstack()
    undefined = (~np.isfinite(combined)).unstack(fill_value=False).to_numpy(bool)

    figure, axes = new_figure(min(5.5 + 0.3 * grid.shape[1], 10), 1.3 + _ROW_INCHES * len(grid))
    norm, ramp = colour_scale(combined[np.isfinite(combined)].to_numpy())
    mesh = axes.pcolormesh(np.ma.masked_invalid(grid.to_numpy()), cmap=ramp, norm=norm)
    if grid.shape[1] <= _MOST_COLUMNS_WITH_GAPS:
        clip_to_cells(mesh, np.argwhere(np.ones(grid.shape[::-1])) + 0.025, (0.95, 0.95))
    if undefined.any():
        axes.plot(*np.array(np.nonzero(undefined))[::-1] + 0.5, "x", color=NAN_COLOUR)
        notes.append("× has no finite value")
    if len(layers) and len(layers) in grid.columns:
        notes.append(f"the last column has no {across}")
    names = [label(layers[column], 12) if column < len(layers) else "–" for column in map(int, grid.columns)]
    stride = ceil(len(names) * max(2, *map(len, names)) / _AXIS_CHARACTERS)
    axes.set_xticks(np.arange(0, len(names), stride) + 0.5, names[::stride])
    axes.set_yticks(np.arange(len(grid)) + 0.5, [label(modules[row]) for row in grid.index])
    axes.invert_yaxis()
    if len(layers):
        notes.insert(0, across)
    else:
        axes.set_xticks([])
    axes.set_xlabel(" · ".join(notes))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    set_title(axes, title or (f"{name} by {across} and module" if len(layers) else f"{name} by module"))
    bar = colour_bar(mesh, axes, aspect=max(len(grid) * 1.6, 5))
    if isinstance(norm, colors.LogNorm):
        bar.locator = ticker.LogLocator(subs=(1, 2, 5) if norm.vmax < 300 * norm.vmin else (1,))  # type: ignore[operator]
    return figure


def colour_scale(values: Array) -> tuple[colors.Normalize, colors.Colormap]:
    """Exact zeros are grey on a one-sided scale, so that "unchanged" does not look like "small"."""
    low, high = values.min(initial=0), values.max(initial=0)
    if low < 0:
        reach = max(-low, high)
        return colors.Normalize(-reach, reach), DIVERGING
    least = values[values > 0].min(initial=high) or 1
    ramp = SEQUENTIAL.with_extremes(under=(GREY, 0.18))
    if high > 8 * least:
        return _LogNorm(least, high), ramp
    return colors.Normalize(least * (0.999 if high > 1.01 * least else 0.5), high or 1), ramp


class _LogNorm(colors.LogNorm):
    """Zero counts as under the scale, and not as missing."""

    def __call__(self, value: Any, clip: bool | None = None) -> Any:
        return super().__call__(np.ma.where(np.ma.equal(value, 0), self.vmin / 2, value), clip)  # type: ignore[operator]
