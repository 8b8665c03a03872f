"""Plots of how two models' neighbours differ."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from workbench.views.colours import GREY, PALETTE
from workbench.views.figures import SMALL_POINTS, TEXT_POINTS, footnote, label, new_figure, set_title

_MOST_NUMBERED = 20  # neighbours; with more, the bars are too narrow for their counts


def overlaps(ranking: pd.DataFrame, k: int, title: str, figsize: tuple[float, float] = (8, 3.4)) -> Figure:
    """How many tokens have each number of neighbours in common."""
    figure, axes = new_figure(*figsize)
    counts = np.bincount([len(common) for common in ranking["common"]], minlength=k + 1)
    bars = axes.bar(np.arange(k + 1), counts)
    if k <= _MOST_NUMBERED:
        axes.bar_label(bars, [f"{count:,}" for count in counts], padding=2, fontsize=SMALL_POINTS)
    axes.xaxis.set_major_locator(MaxNLocator(_MOST_NUMBERED + 2, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.yaxis.set_major_formatter("{x:,.0f}")
    axes.margins(y=0.1)
    axes.set(xlim=(-0.6, k + 0.6), xlabel=f"neighbours that both models have, of the {k} nearest", ylabel="tokens")
    set_title(axes, title)
    return figure


def two_lists(
    lists: pd.DataFrame,
    partners: dict[int, int],
    names: tuple[str, str],
    title: str,
    figsize: tuple[float, float] | None = None,
) -> Figure:
    """Each model's neighbours from the nearest down. A line joins the two places of a token that both have."""
    figure, axes = new_figure(*figsize or (7, 1.1 + 0.24 * len(lists)))
    for x, side, align, gap in ((0, "", "right", -8), (1, "other_", "left", 8)):
        axes.text(x, -1, label(names[x]), ha=align, va="center", fontsize=TEXT_POINTS, fontweight="bold")
        rows = lists[[side + column for column in ("id", "token", "similarity", "in_both")]].itertuples(index=False)
        for y, (token, text, cosine, in_both) in enumerate(rows):
            axes.plot(x, y, "o", color=PALETTE[0 if in_both else 1], fillstyle="full" if in_both else "none", ms=5)
            style: dict[str, Any] = {"textcoords": "offset points", "ha": align, "va": "center"}
            axes.annotate(f"{cosine:.3f}", (x, y), (gap, 0), color=GREY, fontsize=SMALL_POINTS, **style)
            axes.annotate(label(text or token, 24), (x, y), (5.2 * gap, 0), fontsize=TEXT_POINTS, **style)
    place_there: dict[int | None, int] = {token: y for y, token in enumerate(lists["other_id"])}
    for y, token in enumerate(lists["id"]):
        if (partner := partners.get(token)) in place_there:
            axes.plot([0, 1], [y, place_there[partner]], color=PALETTE[0], linewidth=1, alpha=0.6, zorder=0)
    axes.set(xlim=(-1.3, 2.3), ylim=(len(lists) - 0.5, -1.7), xticks=[], yticks=[])
    axes.spines[:].set_visible(False)
    footnote(figure, "By cosine, the nearest first. A line joins a token's two places; a ring is in one list only.")
    set_title(axes, title)
    return figure
