"""The results of `Embeddings.compare`: DataFrames with a display and a plot of their own."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from workbench.core.text import plural, shown_name
from workbench.embeddings.comparing import Comparison
from workbench.embeddings.views.display import PicturedFrame
from workbench.views import html
from workbench.views.html import Html, tag

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_ROWS, _FIRST_ROWS, _LAST_ROWS = 20, 8, 4
_MOST_LISTED = 10  # neighbours in one cell


class About(NamedTuple):
    """What was compared. It is kept in `attrs["compared"]`."""

    stores: tuple[str, str]
    shared: int  # tokens
    k: int
    notes: tuple[str, ...]
    tokens: tuple[str, str] | None = None  # where one token was asked for, its text in each model
    partners: dict[int, int] | None = None  # and the other model's id for each of its neighbours in this one


class _Result(PicturedFrame):
    """Its display and plot hold while a user only picks or sorts rows. With other columns, it is an ordinary table."""

    _COLUMNS: tuple[str, ...] = ()

    def _repr_html_(self) -> str | None:
        if self.empty or not self._has_picture():
            return super()._repr_html_()
        return self._page(self.attrs["compared"])

    def _has_picture(self) -> bool:
        if not isinstance(self.attrs.get("compared"), About) or tuple(self.columns) != self._COLUMNS:
            return False
        return self.dtypes.iloc[0].kind == "i" and bool(self.notna().all(axis=None))

    def _page(self, about: About) -> Html:
        raise NotImplementedError


class Ranking(_Result):
    """Shared tokens, by how many of their neighbours two models have in common."""

    _COLUMNS = ("id", "token", "other_id", "other_token", "overlap", "common", "only_here", "only_other")

    def _page(self, about: About) -> Html:
        is_cut = len(self) > _MOST_ROWS
        shown = self.take([*range(_FIRST_ROWS), *range(-_LAST_ROWS, 0)]) if is_cut else self
        names = _short_names(about)
        columns: list[tuple[object, bool, list[Any]]] = [
            ("token", False, list(map(_pair, shown["id"], shown["token"], shown["other_token"]))),
            ("overlap", False, [_bar(share, f"{share:.0%}") for share in shown["overlap"]]),
            ("neighbours", False, [_lists(row, names) for row in shown.itertuples()]),
        ]
        if is_cut:
            for _, _, cells in columns:
                cells.insert(_FIRST_ROWS, html.quiet("⋮"))
        counted = "shared tokens" if len(self) == about.shared else f"of {about.shared:,} shared tokens"
        facts = {
            counted: f"{len(self):,}",
            "mean overlap": f"{self['overlap'].mean():.0%}",
            "with no neighbour in common": f"{(self['overlap'] == 0).sum():,}",
            "with all in common": f"{(self['overlap'] == 1).sum():,}",
        }
        hint = html.quiet("Next: .plot(), .query('overlap > 0'), or one token's lists with .compare(other, token)")
        return _page("Neighbours", about, html.facts(facts), html.grid(columns, cls="wb-lists"), hint)

    def _picture(self, **options: Any) -> "Figure":
        from workbench.embeddings.views import comparison_plots

        about = self.attrs["compared"]
        title = f"{' against '.join(_short_names(about))}: {plural(len(self), 'shared token')}"
        return comparison_plots.overlaps(self, about.k, title, **options)


class SideBySide(_Result):
    """One token's neighbours in two models."""

    _COLUMNS = tuple(side + name for side in ("", "other_") for name in ("id", "token", "similarity", "in_both"))

    def _page(self, about: About) -> Html:
        shown, columns = self.head(html.MOST_ROWS), []
        for side, name in zip(("", "other_"), _short_names(about), strict=True):
            rows = zip(shown[f"{side}id"], shown[f"{side}token"], shown[f"{side}in_both"], strict=True)
            columns.append((name, False, [_chips([text or token], is_common) for token, text, is_common in rows]))
            columns.append(("cosine", False, [_bar(cosine, f"{cosine:.3f}") for cosine in shown[f"{side}similarity"]]))
        rest = len(self) - len(shown)
        more = html.quiet(f"… and {plural(rest, 'more row')}") if rest else None
        table = html.grid([(self.index.name or "", True, shown.index), *columns], more)
        key = html.quiet("Tokens that are in both lists are ", _chips(["marked"], is_common=True), ".")
        return _page(_lists_title(about), about, table, key)

    def _picture(self, **options: Any) -> "Figure":
        from workbench.embeddings.views import comparison_plots

        about = self.attrs["compared"]
        return comparison_plots.two_lists(self, about.partners, _short_names(about), _lists_title(about), **options)


def _lists_title(about: About) -> str:
    return f"Neighbours of {' and '.join(dict.fromkeys(about.tokens or ()))}"


def _page(title: str, about: About, *body: Html) -> Html:
    first, second = map(shown_name, about.stores)
    method = html.quiet(f"The {about.k} nearest by cosine, among the {about.shared:,} tokens that both models have.")
    notes = (html.banner("note", note) for note in about.notes)
    return html.page(title, f"{first} against {second}", method, *body, *notes)


def _short_names(about: About) -> tuple[str, str]:
    first, second = (shown_name(name).rstrip("/\\").replace("\\", "/").rpartition("/")[2] for name in about.stores)
    if first == second or max(len(first), len(second)) > 20:
        return "this model", "the other"
    return first, second


def _chips(texts: Iterable[object], is_common: bool = False) -> Html:
    texts, kind = list(texts), "wb-chip wb-common" if is_common else "wb-chip"
    chips = [tag("span", html.safe(text, 18), cls=kind) for text in texts[:_MOST_LISTED]]
    more = [f"+{len(texts) - _MOST_LISTED}"] if len(texts) > _MOST_LISTED else []
    return Html(" ".join(chips + more))


def _lists(row: Any, names: tuple[str, str]) -> Html:
    lines = [("both", row.common), (names[0], row.only_here), (names[1], row.only_other)]
    cells = []
    for number, (name, texts) in enumerate(lines):
        if texts:
            cells += [html.quiet(name), tag("div", _chips(texts, is_common=number == 0))]
    return tag("div", *cells, cls="wb-lines")


def _pair(token: int, text: str, other_text: str) -> Html:
    other = html.quiet(html.safe(other_text, 24)) if other_text and other_text != text else None
    return tag("div", tag("b", html.safe(text or token, 24)), other, cls="wb-mono wb-name")


def _bar(share: float, text: str) -> Html:
    return tag("span", tag("span", tag("i", style=f"width: {max(share, 0):.0%}")), text, cls="wb-share")


def result(comparison: Comparison, token: int | None) -> pd.DataFrame:
    """The ranking, or the two lists of the token with this id."""
    columns = comparison.ranking() if token is None else comparison.side_by_side(token)
    columns |= {name: pd.Series(columns[name], dtype=str) for name in ("token", "other_token")}
    about = About(comparison.store_names, comparison.count, comparison.k, tuple(comparison.notes))
    frame: pd.DataFrame
    if token is None:
        frame = Ranking(columns)
    else:
        frame = SideBySide(columns)
        about = about._replace(tokens=comparison.labels(token), partners=comparison.partners(columns["id"]))
        frame.index = pd.RangeIndex(1, len(frame) + 1, name="rank")
    frame.attrs["compared"] = about
    return frame
