"""What every matplotlib plot shares. Importing this imports matplotlib, so import plot modules on first use."""

import io
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure

from workbench.core.text import printable
from workbench.views.colours import PALETTE

DIVERGING, SEQUENTIAL = "RdBu_r", "viridis"


class NotebookFigure(Figure):
    """A figure that shows itself once in a notebook, with no pyplot state to leak."""

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=144, metadata={"Software": None})
        return image.getvalue(), {"width": round(self.get_figwidth() * 96)}


def new_figure(width: float = 8, height: float = 4, **grid: Any) -> tuple[Figure, Any]:
    """A figure in inches and its axes. Its own white ground keeps it legible in dark themes and on GitHub."""
    figure = NotebookFigure(figsize=(width, height), layout="constrained", facecolor="white")
    axes = figure.subplots(**grid)
    for each in figure.axes:
        each.spines[["top", "right"]].set_visible(False)
        each.set_prop_cycle(color=PALETTE)
        each.tick_params(labelsize=9)
    return figure, axes


@cache
def _glyphs(font: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(font).get_charmap())


def label(text: object, width: int = 60) -> str:
    """A user's text for a plot: `$` stays a dollar sign, and a character with no glyph shows as its escape."""
    glyphs = _glyphs(font_manager.findfont(font_manager.FontProperties()))
    shown = (c if ord(c) in glyphs else c.encode("unicode_escape").decode() for c in printable(str(text), width))
    return "".join(shown).replace("$", r"\$")
