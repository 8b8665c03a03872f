"""The embedding explorer: search for a token, read its row, and follow its neighbours."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pandas as pd
import traitlets

from workbench.core.arrays import MemoryArray
from workbench.core.errors import ArgumentError
from workbench.core.text import number, plural, printable
from workbench.core.types import Array
from workbench.embeddings.neighbours import METRICS
from workbench.embeddings.rows import FLAGS, norm_edges
from workbench.embeddings.views.label_layout import place_labels
from workbench.embeddings.views.vocabulary_map import VocabularyMap
from workbench.tokens.vocabulary import Tokenizer
from workbench.views import html
from workbench.views.html import Html
from workbench.views.widgets.base import Answering, Panel, asset, script
from workbench.views.widgets.heatmap import Heatmap
from workbench.views.widgets.table import USUAL_ROWS, Table

_LISTED_NEIGHBOURS, _PLOTTED_NEIGHBOURS, _LINKED_NEIGHBOURS = 50, 20, 10
_MOST_PINNED, _MOST_NUMBERS, _BINS = 11, 16_384, 60
_MAP_SIZE = np.array([480.0, 280.0])  # the scatter's viewBox
_LETTER_WIDTH, _LINE_HEIGHT = 7.2, 15
_ALONG_THE_ROW = "position in the row"


class Explorable(Protocol):
    """What the explorer asks of a token table. `Embeddings` documents each member."""

    @property
    def name(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def tokenizer(self) -> Tokenizer | None: ...
    @property
    def grid(self) -> tuple[int, int] | None: ...
    @property
    def table(self) -> pd.DataFrame: ...
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any) -> Array: ...
    def id(self, token: int | str | bytes) -> int: ...
    def token(self, token: int | str | bytes) -> str: ...
    def search(self, text: str) -> pd.DataFrame: ...
    def neighbors(self, query: Any, k: int, *, metric: str) -> pd.DataFrame: ...
    def similarity(self, tokens: Any, others: Any) -> pd.DataFrame: ...
    def project(self, tokens: Any, components: int, *, method: str = ...) -> pd.DataFrame: ...


class _Part(Answering):
    """One of the explorer's own pieces. The browser draws `state`, and asks for the `actions` by name."""

    _esm = script(__package__, "explorer.js")
    _css = asset(__package__, "explorer.css")  # the tables bring the rest

    kind = traitlets.Unicode().tag(sync=True)
    state = traitlets.Dict().tag(sync=True)

    def __init__(self, kind: str, **actions: Callable[..., object]) -> None:
        self._actions = actions
        super().__init__(kind=kind)

    def _answer_act(self, action: str, arguments: list[Any]) -> dict[str, Any]:
        self._actions[action](*arguments)
        return {}


class EmbeddingExplorer(Panel):
    """`selected` is the current token's id and `pinned` the ids that stay in view; both can be observed."""

    selected = traitlets.Int(0, read_only=True)
    pinned = traitlets.Tuple((), read_only=True)

    def __init__(self, embeddings: Explorable, start: int | None = None) -> None:
        self._embeddings, self._metric = embeddings, METRICS[0]
        self._rows = embeddings.table.set_index("id")
        notes = self._rows.attrs.pop("notes")
        self._text = ["token"] if embeddings.tokenizer or embeddings.grid else []
        self._visited: list[int] = []
        self._neighbours = self._no_neighbours()

        head = _Part("head")
        self._search = _Part("search", find=self.find, open=self._open)
        self._near_bar = _Part("near", measure=self._measure)
        self._row = _Part("row", select=self.select, pin=self.pin, unpin=self.unpin, back=self._back)
        self._pictures = _Part("pictures", select=self.select)
        self._vocabulary_map = VocabularyMap(
            self._rows, bool(embeddings.tokenizer), self._project_all, self.select, self.find, self._open
        )
        options: dict[str, Any] = {"filters": (), "ticks": False, "rows": USUAL_ROWS}
        noun = "token" if embeddings.tokenizer else "row"
        self.matches = Table(self._rows, [*self._text, "norm", "flag"], noun=noun, ordered=True, **options)
        formats = {"similarity": "{:.3f}".format}
        self._near = Table(self._listed(), noun="neighbour", formats=formats, needs_enter=True, **options)
        self._strips = Heatmap(height=220)
        for table in (self.matches, self._near):
            table.on_pick(self.select)
        tables = Panel([Panel([self._search, self.matches]), Panel([self._near_bar, self._near])], "wb-halves")
        super().__init__([head, tables, self._row, self._strips, self._pictures, self._vocabulary_map])

        rows, width = embeddings.shape
        head.state = {
            "title": printable(embeddings.name, 200),
            "subtitle": f"{rows:,} rows of {width:,} {embeddings.dtype} values",
            "warnings": [message for severity, message in notes if severity != "note"],
        }
        self._search.state = {
            "hint": _search_hint(embeddings),
            "flags": [[flag, f"{flag} ({count:,})"] for flag in FLAGS if (count := self._rows[flag].sum())],
        }
        self._histogram = _histogram(self._rows)
        self._show(self._first_token() if start is None else start)

    @property
    def selection(self) -> pd.DataFrame:
        """The rows of `Embeddings.table` for the current token and then the pinned ones."""
        return self._rows.loc[self._in_view()].reset_index()

    @property
    def neighbors(self) -> pd.DataFrame:
        """The current token's neighbours, as listed."""
        return self._neighbours.copy()

    @property
    def map(self) -> pd.DataFrame | None:
        """The map of all rows that is shown, as `Embeddings.project` gives it; None until one is ready."""
        points = self._vocabulary_map.points
        return None if points is None else points.copy()

    def show_map(self, method: str) -> None:
        """Switch the map of all rows to "pca" or "tsne". This returns at once, and the map shows when it is ready."""
        self._vocabulary_map.show(method)

    def select(self, token: Any) -> None:
        """Show a token, given by id or text."""
        chosen = self._embeddings.id(token)
        if chosen != self.selected:
            self._visited.append(self.selected)
            self._show(chosen)

    def pin(self, token: Any) -> None:
        """Keep a token's row beside the current one."""
        pinned = tuple(dict.fromkeys([*self.pinned, self._embeddings.id(token)]))
        if len(pinned) > _MOST_PINNED:
            raise ArgumentError(f"Up to {_MOST_PINNED} rows can be pinned. Unpin one first.")
        self.set_trait("pinned", pinned)
        self._draw()

    def unpin(self, token: Any) -> None:
        self.set_trait("pinned", tuple(other for other in self.pinned if other != self._embeddings.id(token)))
        self._draw()

    def find(self, text: str | int = "", flag: str = "") -> None:
        """List the tokens that match `text` and have `flag`. Text that no token holds is shown as it splits."""
        if flag and flag not in FLAGS:
            raise ArgumentError(f"Unknown flag {flag!r:.60}. Use one of {', '.join(FLAGS)}.")
        text = str(text)
        ids, note = self._matching(text)
        if flag:
            ids = ids[self._rows[flag].to_numpy()[ids]]
        self.matches.show(self._rows.take(ids))
        self._vocabulary_map.highlight(text, ids if text or flag else None)
        self._search.state = {**self._search.state, "note": note, "text": text, "flag": flag}

    def _matching(self, text: str) -> tuple[Array, str]:
        """The ids for what was typed, best first, and a note. A number is a token if there is such, and then an id."""
        embeddings, tokenizer, note = self._embeddings, self._embeddings.tokenizer, ""
        ids = np.arange(0 if text else len(embeddings))
        if text and tokenizer:
            ids = embeddings.search(text)["id"].to_numpy()
            split = [token for token in tokenizer.split(text) if token < len(embeddings)]
            if len(split) == 1 and split[0] != tokenizer.unknown and tokenizer.find(text) is None:
                ids = np.append(split, ids[ids != split[0]])  # BERT makes "paris" of " Paris"
            elif not len(ids) and len(split) > 1:
                ids = np.array(split, np.int64)
                note = f"No one token holds this text. It splits into {plural(len(split), 'token')}:"
        elif text and embeddings.grid:
            ids = np.flatnonzero(self._rows["token"].str.startswith(text.strip().replace(", ", ",")))
        if (
            (digits := text.strip().removeprefix("#")).isdecimal()
            and len(digits) < 19
            and int(digits) < len(embeddings)
        ):
            is_token = tokenizer is not None and tokenizer.find(text) is not None
            others = ids[:0] if note else ids
            ids, note = pd.unique(np.insert(others, min(int(is_token), len(others)), int(digits))), ""
        return ids, note

    def still(self) -> Html:
        rows, width = self._embeddings.shape
        heading = html.heading(self._embeddings.name, f"{rows:,} rows of {width:,} {self._embeddings.dtype} values")
        return html.tag("div", heading, html.quiet("Nearest to ", self._label(self.selected)), self._near.still())

    def _open(self, text: str, flag: str = "") -> None:
        self.find(text, flag)
        if len(self.matches.frame):
            self.select(self.matches.frame.index[0])  # the best match, however the table is sorted

    def _project_all(self, method: str) -> pd.DataFrame:
        components = min(2, self._embeddings.shape[1]) if method == "pca" else 2
        return self._embeddings.project(None, components, method=method)

    def _measure(self, metric: str) -> None:
        self._metric = metric
        self._show(self.selected)

    def _back(self) -> None:
        if self._visited:
            self._show(self._visited.pop())

    def _first_token(self) -> int:
        """An ordinary word makes a better start than a control token, and the middle patch than a class token."""
        if (grid := self._embeddings.grid) and not self._embeddings.tokenizer:
            return self._embeddings.id(f"{grid[0] // 2},{grid[1] // 2}")
        first = self._rows.head(5000)
        ordinary = first["flag"] == ""
        words = first["token"].str.fullmatch(r"␣?[A-Za-z]{6,}") & ordinary
        return int((words if words.any() else ordinary).argmax())

    def _in_view(self) -> list[int]:
        return list(dict.fromkeys([self.selected, *self.pinned]))

    def _no_neighbours(self) -> pd.DataFrame:
        return self._rows.iloc[:0].reset_index()[["id", "token"]].assign(similarity=0.0)

    def _listed(self) -> pd.DataFrame:
        return self._neighbours.set_index("id")[[*self._text, "similarity"]]

    def _label(self, token: int) -> str:
        return printable(self._embeddings.token(token), 24) or str(token)

    def _show(self, token: int) -> None:
        try:
            self._neighbours, why = self._embeddings.neighbors(token, _LISTED_NEIGHBOURS, metric=self._metric), ""
        except ArgumentError:
            self._neighbours, why = self._no_neighbours(), "This row is zero or not finite, so nothing is near it."
        self._near.show(self._listed())
        if self.matches.current != token:
            self.matches.picked = -1  # so that a click on that row counts again
        self._near_bar.state = {"current": self._label(token), "metrics": METRICS, "metric": self._metric, "why": why}
        self.set_trait("selected", token)
        self._draw()

    def _draw(self) -> None:
        in_view, row = self._in_view(), self._rows.iloc[self.selected]
        values = self._embeddings[in_view]
        cosines = self._embeddings.similarity(in_view[:1], in_view).to_numpy()[0]
        if len(in_view) > 1:
            self._strips.show(MemoryArray(values), ("strip", _ALONG_THE_ROW))
        else:
            self._strips.show(MemoryArray(values[0]), (_ALONG_THE_ROW,))
        self._row.state = {
            "id": self.selected,
            "token": printable(self._embeddings.token(self.selected), 200),
            "facts": " · ".join(filter(None, [f"id {self.selected}", f"norm {number(row['norm'])}", row["flag"]])),
            "canGoBack": bool(self._visited),
            "isPinned": self.selected in self.pinned,
            "strips": [[t, self._label(t), f"{cosine:.2f}"] for t, cosine in zip(in_view, cosines, strict=True)],
            "numbers": list(map(number, values[0, :_MOST_NUMBERS].tolist())),
            "width": values.shape[1],
        }
        norm = float(row["norm"]) if np.isfinite(row["norm"]) else None
        self._pictures.state = {
            **self._neighbourhood(),
            **self._histogram,
            "norm": norm,
            "token": self._label(self.selected),
        }
        self._vocabulary_map.mark(self.selected, self._neighbours["id"].tolist()[:_LINKED_NEIGHBOURS], self.pinned)

    def _neighbourhood(self) -> dict[str, Any]:
        """The neighbourhood's first two components, as positions in the picture."""
        # A pinned row from elsewhere is left out: its shadow on this plane would pass for a near neighbour.
        near = self._neighbours["id"].tolist()
        ids = [
            self.selected,
            *near[:_PLOTTED_NEIGHBOURS],
            *(token for token in near[_PLOTTED_NEIGHBOURS:] if token in self.pinned),
        ]
        points = self._embeddings.project(ids, min(2, self._embeddings.shape[1]))
        explained = sum(points.attrs["explained"])
        points = points.reindex(columns=["id", "pc1", "pc2"], fill_value=0.0).dropna()
        xy, ids = points[["pc1", "pc2"]].to_numpy(), points["id"].tolist()
        low, high = xy.min(axis=0, initial=0), xy.max(axis=0, initial=0)
        spots = _MAP_SIZE * (0.5 + (xy - (low + high) / 2) / np.where(high > low, high - low, 1) * (0.84, -0.84))
        labels = list(map(self._label, ids))
        widths = [_LETTER_WIDTH * (len(text) + sum(c > "\u2e7f" for c in text)) for text in labels]  # CJK is wide
        offsets = place_labels(spots, widths, _LINE_HEIGHT, np.append([0, 0], _MAP_SIZE))
        roles = {**dict.fromkeys(self.pinned, "pinned"), self.selected: "current"}
        marks = [
            {"id": token, "label": text, "at": spot, "offset": offset and list(offset), "role": roles.get(token, "")}
            for token, text, spot, offset in zip(ids, labels, spots.tolist(), offsets, strict=True)
        ]
        return {"size": _MAP_SIZE.tolist(), "points": marks, "explained": f"{explained:.0%}"}


def _search_hint(embeddings: Explorable) -> str:
    if embeddings.tokenizer:
        return "Search by text, or #id"
    return "Go to row,column or an id" if embeddings.grid else "Go to an id"


def _histogram(rows: pd.DataFrame) -> dict[str, Any]:
    finite = rows[~rows["nan"]]
    counts, edges = np.histogram(finite["norm"], norm_edges(finite["norm"].to_numpy(), _BINS))
    odd = np.histogram(finite["norm"][finite["untrained"] | finite["padding"]], edges)[0]
    return {"counts": counts.tolist(), "odd": odd.tolist(), "edges": edges.tolist()}
