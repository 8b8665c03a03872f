"""How a training run is shown."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.core.text import number, plural, printable, some
from workbench.views import html
from workbench.views.colours import NAN_COLOUR, PALETTE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_TITLES = {"norm": "Norm", "rel_l2": "Update size (rel_l2)"}
_MOST_MODULES = len(PALETTE)
_MOST_STEPS = 24
_FORMATS = {"step": str}


def _by_step(table: pd.DataFrame) -> pd.DataFrame:
    def summary(step: int, rows: pd.DataFrame) -> dict[str, Any]:
        moved = rows["rel_l2"].dropna()
        has_moved = len(moved) and moved.max() > 0
        return {
            "step": step,
            "norm": float(np.hypot.reduce(rows["norm"].fillna(0).to_numpy())),
            "median update": moved.median() if len(moved) else None,
            "largest update": moved.max() if len(moved) else None,
            "in": moved.idxmax() if has_moved else "",
            "nans": int(rows["nans"].sum()),
            "infs": int(rows["infs"].sum()),
        }

    steps = pd.DataFrame([summary(int(step), rows) for step, rows in table.groupby("step")])  # type: ignore[arg-type]
    return steps.astype({"median update": "Float64", "largest update": "Float64"})


def _first_with(table: pd.DataFrame, column: str) -> list[int]:
    """The first step that has "nans" or "infs", if any does."""
    return table.loc[table[column].fillna(0) > 0, "step"].head(1).tolist()


def _shown_steps(table: pd.DataFrame) -> pd.DataFrame:
    """Evenly spaced steps of a long run, with the one where NaN first appears."""
    steps = table["step"].unique()
    chosen = steps[np.linspace(0, len(steps) - 1, _MOST_STEPS).round().astype(int)].tolist()
    return _by_step(table[table["step"].isin(chosen + _first_with(table, "nans"))])


def _alarms(table: pd.DataFrame) -> list[str]:
    alarms = []
    for column, kind in (("nans", "NaN"), ("infs", "Inf")):
        for step in _first_with(table, column):
            names = table.index[(table["step"] == step) & (table[column].fillna(0) > 0)]
            alarms.append(f"{kind} first appears at step {step}, in {plural(len(names), 'tensor')}: {some(names, 3)}.")
    return alarms


def _subtitle(table: pd.DataFrame) -> str:
    steps = table["step"]
    tensors = plural(table.index.nunique(), "tensor")
    return f"{plural(steps.nunique(), 'checkpoint')} of {tensors}, from step {steps.min()} to {steps.max()}"


def text(table: pd.DataFrame) -> str:
    lines = [f"History: {_subtitle(table)}", *map(printable, _alarms(table))]
    return "\n".join([*lines, html.text_table(_shown_steps(table), formats=_FORMATS)])


def page(table: pd.DataFrame) -> html.Html:
    banners = [html.banner("error", alarm) for alarm in _alarms(table)] or [
        html.banner("ok", "No NaN or Inf at any step.")
    ]
    return html.page("History", _subtitle(table), *banners, html.table(_shown_steps(table), formats=_FORMATS))


def _course(rows: pd.DataFrame, column: str) -> "pd.Series[float]":
    """The mean at each step. Where it is infinite the line breaks."""
    steps = rows.groupby("step")[column]
    return steps.mean().where(steps.max() < np.inf)


def plot(table: pd.DataFrame, columns: Sequence[str]) -> "Figure":
    """For each column, its course by layer and by module. A line is the mean over its tensors."""
    from matplotlib import cm, colors, ticker

    from workbench.views.figures import SEQUENTIAL, SMALL_POINTS, colour_bar, label, new_figure, set_title

    figure, grid = new_figure(9.5, 0.9 + 2.7 * len(columns), nrows=len(columns), ncols=2, sharex=True, squeeze=False)
    layers = table["layer"].dropna()
    ramp = colors.ListedColormap(SEQUENTIAL(np.linspace(0.22, 0.86, 256)))  # each end is lost on one of the themes
    shades = cm.ScalarMappable(colors.Normalize(0, max(layers.max() if len(layers) else 0, 1)), ramp)
    values = table[list(columns)].astype(float).assign(step=table["step"])
    modules = values[columns[-1]].abs().groupby(table["module"].to_numpy()).mean().nlargest(_MOST_MODULES).index
    first_nan = _first_with(table, "nans")

    for column, (by_layer, by_module) in zip(columns, grid, strict=True):
        for layer, rows in values.groupby(table["layer"].array):
            by_layer.plot(_course(rows, column), ".-", color=shades.to_rgba(np.array(layer)), lw=1.2)
        for module in modules:
            line = _course(values[(table["module"] == module).to_numpy()], column)
            by_module.plot(line, ".-", lw=1.4, label=" " + label(module, 44))  # a leading _ would hide it
        for axes, group in ((by_layer, "layer"), (by_module, "module")):
            set_title(axes, f"{_TITLES.get(column, column)} by {group}")
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
            drawn = np.concatenate([[], *(line.get_ydata() for line in axes.lines)])
            drawn = drawn[np.isfinite(drawn)]
            if len(drawn) and 0 < 30 * drawn.min() < drawn.max():
                axes.set_yscale("log")
                axes.yaxis.set_major_formatter(lambda tick, _: number(tick))
                axes.yaxis.set_minor_locator(ticker.NullLocator())
            for step in first_nan:
                axes.axvline(step, color=NAN_COLOUR, ls="--", lw=1.2, label=" first NaN")
        if not len(layers):
            by_layer.text(0.5, 0.5, "No name has a layer number", ha="center", transform=by_layer.transAxes)
    for axes in grid[-1]:
        axes.set_xlabel("step")
    if len(layers):
        bar = colour_bar(shades, grid[:, 0], aspect=18 * len(columns), label="layer")
        bar.locator = ticker.MaxNLocator(integer=True)
    left_out = table["module"].nunique() - len(modules)
    title = f"The {len(modules)} modules with the largest {columns[-1]}" if left_out else None
    style: dict[str, Any] = {"loc": "outside lower center", "ncols": 3, "frameon": False, "fontsize": SMALL_POINTS}
    figure.legend(*grid[0, 1].get_legend_handles_labels(), title=title, title_fontsize=SMALL_POINTS, **style)
    return figure
