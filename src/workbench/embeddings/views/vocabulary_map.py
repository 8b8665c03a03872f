"""The explorer's map of every row. The kernel lays it out in a thread, and the browser draws it from there on."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import traitlets

from workbench.core.progress import reported_to
from workbench.core.text import plural, printable
from workbench.core.types import Array
from workbench.embeddings.projection import check_method, plane_columns
from workbench.embeddings.views import position_colours
from workbench.models.positions import Grid
from workbench.tokens.vocabulary import SPACE
from workbench.views.colours import GREY, PALETTE
from workbench.views.widgets.base import Answering, asset, error_text, run, script

_LONGEST_LABEL = 24
_LAST_LATIN = "\u024f"
_COLOURS = {
    "lower case": PALETTE[0],
    "capitalised": PALETTE[2],
    "digits": PALETTE[5],
    "other scripts": PALETTE[4],
    "symbols": PALETTE[3],
    "rows": PALETTE[0],  # that are not tokens
    "special, untrained or padding": GREY,
}


class _Work(NamedTuple):
    method: str
    stop: threading.Event


class VocabularyMap(Answering):
    """`rows` is `Embeddings.table` by id, and `project` makes the map of a method. `points` is the map that is shown.

    Points are coloured by their text where the rows `are_tokens`, and by position in a position table. The rest is
    what a click, typing and Enter do.
    """

    _esm = script(__package__, "vocabulary_map_paint.js", "vocabulary_map.js")
    _css = asset(__package__, "vocabulary_map.css")  # the explorer's tables bring the rest

    _status = traitlets.Dict().tag(sync=True)  # the method that is shown, the one being made, and how far that is
    _marks = traitlets.Dict().tag(sync=True)  # the current token, its neighbours and the pins
    _found = traitlets.Dict().tag(sync=True)  # the search's text, and the ids that it matched

    def __init__(
        self,
        rows: pd.DataFrame,
        are_tokens: bool,
        project: Callable[[str], pd.DataFrame],
        select: Callable[[int], object],
        find: Callable[[str], object],
        open_best: Callable[[str], object],
    ) -> None:
        self._rows, self._are_tokens, self._project = rows, are_tokens, project
        self._select, self._find, self._open_best = select, find, open_best
        self._maps: dict[str, pd.DataFrame] = {}
        self._work: _Work | None = None
        self._changing = threading.RLock()  # held while `_work` and `_status` change together
        self._making = threading.Lock()  # stopped work ends before the next begins
        super().__init__(_status={"shown": "", "making": "", "progress": "", "error": ""})

    @property
    def points(self) -> pd.DataFrame | None:
        return self._maps.get(self._status["shown"])

    def mark(self, current: int, neighbours: Sequence[int], pinned: Sequence[int]) -> None:
        self._marks = {"current": current, "neighbours": list(neighbours), "pinned": list(pinned)}

    def highlight(self, text: str, ids: Array | None) -> None:
        """Pick out the matches of a search, best first. None means that nothing is searched for."""
        self._found = {"text": text, "ids": None if ids is None else ids.astype("<i4").tobytes()}

    def show(self, method: str) -> None:
        """Switch to "pca" or "tsne". A map that is not yet made is made in a thread, and this returns at once."""
        check_method(method)
        with self._changing:
            if self._work and self._work.method == method:
                return
            if method in self._maps:
                self._update(shown=method, error="")
                return
            self.stop()
            self._work = _Work(method, threading.Event())
            self._update(making=method, progress="Working…", error="")
            run(partial(self._make, self._work), in_background=True)

    def stop(self) -> None:
        with self._changing:
            if self._work:
                self._work.stop.set()
                self._end()

    def close(self) -> None:
        self.stop()
        super().close()

    def _update(self, **changes: str) -> None:
        self._status = self._status | changes

    def _end(self, **changes: str) -> None:
        self._work = None
        self._update(making="", progress="", **changes)

    def _make(self, work: _Work) -> None:
        def report(label: str, done: int, total: int) -> None:
            with self._changing:
                if work.stop.is_set():
                    raise CancelledError
                self._update(progress=f"{label}: {done / total:.0%}")

        try:
            with self._making, reported_to(report):
                self._maps[work.method] = self._project(work.method)
            outcome = {"shown": work.method}
        except Exception as error:  # nothing else would see what a thread raises
            outcome = {"error": error_text(error)}
        with self._changing:
            if not work.stop.is_set():
                self._end(**outcome)

    def _answer_show(self, method: str) -> dict[str, Any]:
        self.show(method)
        return {}

    def _answer_stop(self) -> dict[str, Any]:
        self.stop()
        return {}

    def _answer_select(self, token: int) -> dict[str, Any]:
        self._select(token)
        return {}

    def _answer_find(self, text: str, enter: bool) -> dict[str, Any]:
        (self._open_best if enter else self._find)(text)
        return {"current": self._marks["current"], "isFound": bool(self._found["ids"])}

    def _answer_tokens(self) -> dict[str, Any]:
        """A byte for each row's kind, and then their labels, one a line."""
        texts = self._rows["token"].tolist()
        names = [_kind(text) if self._are_tokens and text else "rows" for text in texts]
        kinds = pd.Categorical(names, list(_COLOURS)).codes.astype(np.uint8)
        kinds[self._rows[["special", "untrained", "padding"]].any(axis=1).to_numpy()] = len(_COLOURS) - 1
        labels = "\n".join(printable(text, _LONGEST_LABEL) or str(row) for row, text in enumerate(texts))
        return {"count": len(texts), "kinds": list(_COLOURS.items()), "data": kinds.tobytes() + labels.encode()}

    def _answer_points(self, method: str) -> dict[str, Any]:
        """Pairs of float32 around (0, 0), at most 1 apart either way. A row with no place has NaN."""
        points = self._maps[method]
        xy = points.reindex(columns=plane_columns(points), fill_value=0.0).to_numpy()
        is_placed = np.isfinite(xy).all(axis=1)
        placed = xy[is_placed]
        if len(placed):
            xy = (xy - (placed.min(axis=0) + placed.max(axis=0)) / 2) / (np.ptp(placed, axis=0).max() or 1)
        if method == "pca":
            note = f"two components, with {sum(points.attrs['explained']):.0%} of the variance"
        else:
            note = "near points are alike by cosine; far distances mean little"
        if missing := len(xy) - len(placed):
            why = "not finite" if method == "pca" else "zero or not finite"
            note += f" · {plural(missing, 'row')} left out as {why}"
        reply: dict[str, Any] = {"note": note, "data": xy.astype("<f4").tobytes()}
        if (positions := points.attrs.get("positions")) and len(placed):
            reply["positions"] = _by_position(np.flatnonzero(is_placed), len(xy), positions.grid)
        return reply


def _by_position(placed: Array, count: int, grid: Grid | None) -> dict[str, Any]:
    """The colours that `project().plot()` gives the `placed` rows, as a palette and each row's shade, with a key."""
    palette, chosen = np.unique(position_colours.as_hex(position_colours.of_rows(placed, grid)), return_inverse=True)
    shades = np.zeros(count, int)
    shades[placed] = chosen
    if grid:
        title, picture = position_colours.GRID_TITLE, position_colours.of_patches(grid)
        ends, others = ["0,0", f"{grid.height - 1},{grid.width - 1}"], [*grid.before, *grid.after]
    else:
        title, picture = position_colours.SEQUENCE_TITLE, position_colours.of_rows(np.arange(64), None)[None]
        ends, others = [str(placed[0]), str(placed[-1])], []
    other_kinds = ", ".join(dict.fromkeys(name.partition(" ")[0] for name in others))  # "register 3" is a register
    return {
        "palette": palette.tolist(),
        "shades": shades.tolist(),
        "key": {"title": title, "picture": list(map(position_colours.as_hex, picture)), "ends": ends},
        "kinds": [(other_kinds, GREY)] if others else [],
    }


def _kind(text: str) -> str:
    """What sort of token this is, by its first character after any mark of a space or of a word's continuation."""
    first = text.removeprefix("##").lstrip(SPACE)[:1]
    if first.isdigit():
        return "digits"
    if not first.isalpha():
        return "symbols"
    if first > _LAST_LATIN:
        return "other scripts"
    return "capitalised" if first.isupper() else "lower case"
