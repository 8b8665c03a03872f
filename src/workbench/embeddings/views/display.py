"""Static displays of embeddings, and DataFrames that keep token text as text."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.plotting import PlotAccessor

from workbench.core.errors import ArgumentError, WorkbenchError
from workbench.core.row_scan import read_rows
from workbench.core.text import number, shown_name
from workbench.core.types import Array
from workbench.embeddings.source import TokenTable
from workbench.views import html
from workbench.views.html import Html, tag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PREVIEW_VALUES = 6


class TokenFrame(pd.DataFrame):
    """A DataFrame whose display keeps MathJax away from tokens such as `$x$`, and shows `attrs["notes"]`."""

    @property
    def _constructor(self) -> Any:
        return type(self)

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()  # type: ignore[misc]
        if table is None:
            return None
        notes = [html.banner(*note) for note in self.attrs.get("notes", ())]
        below = html.styled(*notes) if notes else None
        return tag("div", Html(table), below, cls="tex2jax_ignore mathjax_ignore")


class _OwnPlot(PlotAccessor):
    """pandas' `.plot`, except that a call which names no kind or columns draws the table's own picture."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        frame = self._parent  # type: ignore[attr-defined]
        if arguments or options.keys() & {"kind", "x", "y"} or not frame._has_picture():
            return super().__call__(*arguments, **options)
        from workbench.views.figures import drawn

        if unknown := options.keys() - {"ax", "title", "figsize"}:
            raise ArgumentError(
                f"This picture takes ax=, title= and figsize=, not {min(unknown)}=. Change the figure that it returns, "
                "or name one of pandas' plots with kind=."
            )
        if frame.empty:
            raise ArgumentError("The table is empty, so there is nothing to draw.")
        ax, title = options.pop("ax", None), options.pop("title", None)
        return drawn(lambda: frame._picture(**options), ax, title)


class PicturedFrame(TokenFrame):
    """A table whose `.plot()` draws its `_picture`."""

    plot = property(_OwnPlot)  # type: ignore[assignment]

    def _has_picture(self) -> bool:
        return True

    def _picture(self, **options: Any) -> "Figure":
        raise NotImplementedError


class Projection(PicturedFrame):
    """Tokens with their coordinates. `.plot()` draws them with labels."""

    def _picture(self, **options: Any) -> "Figure":
        from workbench.embeddings.views import plots

        return plots.scatter(self, **options)


class Similarities(PicturedFrame):
    """Tokens against tokens. `.plot()` draws the matrix."""

    def _picture(self, **options: Any) -> "Figure":
        from workbench.embeddings.views import plots

        return plots.matrix(self, **options)


def _preview(source: TokenTable, ids: Array) -> Html:
    try:
        rows = read_rows(source.array, ids).astype(np.float64)
    except WorkbenchError as error:
        return html.banner("error", error)
    columns: dict[str, Any] = {"id": ids}
    if source.tokenizer or source.grid:
        columns["token"] = source.texts(ids.tolist())
    columns["norm"] = np.hypot.reduce(rows, axis=1, initial=0)
    more = " …" if rows.shape[1] > _PREVIEW_VALUES else ""
    columns["values"] = [", ".join(map(number, row[:_PREVIEW_VALUES])) + more for row in rows]
    return html.table(
        pd.DataFrame(columns), formats={"token": lambda text: tag("span", html.safe(text, 60), cls="wb-mono")}
    )


def embeddings_html(source: TokenTable, ids: Array) -> Html:
    """The overview of an `Embeddings`, which reads only the rows `ids`."""
    banners = (html.banner(finding.severity, finding.message) for finding in source.structure())
    calls = ".neighbors(token), .search(text), .table, .project(tokens), .explore()"
    if source.positions:
        calls = ".similarity().plot(), .project().plot(), .neighbors(row), .table"
    body = html.facts(source.facts()), _preview(source, ids), *banners, html.quiet(f"Next: {calls}")
    return html.page(source.name, shown_name(source.store_name), *body)
