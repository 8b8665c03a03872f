"""Building blocks of every static display: bounded, escaped, free of scripts, and right in any theme.

Plain strings are always escaped. Only `Html` passes through as it is.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from html import escape
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.text import byte_size, number, plural, printable, shape_text

MOST_ROWS = 40
_LONGEST_TEXT = 160
_LONGEST_SENTENCE = 1200


class Html(str):
    """Markup that is already safe."""


def safe(content: object, width: int = _LONGEST_SENTENCE) -> Html:
    return content if isinstance(content, Html) else Html(escape(printable(str(content), width)))


def tag(name: str, *children: object, cls: str = "", **attributes: object) -> Html:
    """An element. Children that are None or "" are left out."""
    pairs = {"class": cls, **{key.replace("_", "-"): value for key, value in attributes.items()}}
    written = "".join(f' {key}="{escape(str(value))}"' for key, value in pairs.items() if value != "")
    return Html(f"<{name}{written}>{''.join(safe(child) for child in children if child is not None)}</{name}>")


@cache
def stylesheet() -> str:
    return " ".join((files(__package__) / "static.css").read_text(encoding="utf-8").split())


def heading(title: object, subtitle: object) -> Html:
    return tag("div", tag("b", title, cls="wb-title"), " ", tag("span", subtitle, cls="wb-quiet"), cls="wb-head")


def page(title: object, subtitle: object, *body: Html | None) -> Html:
    """A whole display."""
    classes = "wb tex2jax_ignore mathjax_ignore"  # or a name such as $x$ would be typeset as maths
    return tag("div", tag("style", Html(stylesheet())), heading(title, subtitle), *body, cls=classes)


def facts(items: Mapping[str, object]) -> Html:
    """A row of headline figures, each with its label."""
    cells = (tag("div", tag("b", value), " ", tag("span", label, cls="wb-quiet")) for label, value in items.items())
    return tag("div", *cells, cls="wb-facts")


def banner(severity: str, *content: object) -> Html:
    """A message in the colour of "error", "warning", "note" or "ok"."""
    return tag("div", *content, cls=f"wb-banner wb-{severity}")


def section(title: object, *content: object, is_open: bool = True) -> Html:
    """A part that the reader can fold."""
    return tag("details", tag("summary", title), *content, open="open" if is_open else "")


def code(text: str) -> Html:
    return tag("pre", Html("\n".join(safe(line) for line in text.split("\n"))), cls="wb-code")


def cell_text(column: object, value: Any) -> str:
    """A table's value, written the same way in HTML and in terminals."""
    if isinstance(value, str):
        return value
    if value is None or value is pd.NA:
        return ""
    if isinstance(value, tuple) and all(isinstance(size, int | np.integer) for size in value):
        return shape_text(value)
    if isinstance(value, bool | np.bool_):
        return "yes" if value else ""
    if isinstance(value, int | np.integer):
        return byte_size(int(value)) if "bytes" in str(column) else str(value) if column == "id" else f"{value:,}"
    return number(float(value)) if isinstance(value, float | np.floating) else str(value)


def holds_numbers(column: Any) -> bool:
    """Whether a column is aligned to the right. One of objects may be, since exact extremes mix ints with floats."""
    return pd.api.types.infer_dtype(column) in ("integer", "floating", "mixed-integer-float", "complex")


def _shown(frame: pd.DataFrame, most: int | None) -> tuple[pd.DataFrame, list[bool]]:
    """The first rows with a named index as columns, and which columns hold numbers."""
    head = frame if most is None else frame.head(most)
    head = head.reset_index() if any(head.index.names) else head
    return head, [holds_numbers(column) for _, column in head.items()]


def _more(frame: pd.DataFrame, shown: pd.DataFrame) -> str:
    return f"… and {plural(len(frame) - len(shown), 'more row')}" if len(frame) > len(shown) else ""


def table(
    frame: pd.DataFrame, most: int = MOST_ROWS, formats: Mapping[str, Callable[[Any], object]] | None = None
) -> Html:
    """The first rows of a DataFrame. `formats` gives a column's cells as text or as `Html`."""
    shown, numeric = _shown(frame, most)

    def row(name: str, cells: Iterable[object]) -> Html:
        pairs = zip(cells, numeric, strict=True)
        return tag("tr", *(tag(name, cell, cls="wb-num" * right) for cell, right in pairs))

    def cell(column: str, value: Any) -> Html:
        if formats and column in formats:
            return safe(formats[column](value))
        text = cell_text(column, value)
        return safe(text, _LONGEST_SENTENCE // 2 if " " in text else _LONGEST_TEXT)

    body = (row("td", map(cell, shown.columns, values)) for values in shown.itertuples(index=False, name=None))
    grid = tag("table", tag("thead", row("th", shown.columns)), tag("tbody", *body))
    more = _more(frame, shown)
    return tag("div", grid, tag("div", more, cls="wb-quiet") if more else None, cls="wb-table")


def text_table(
    frame: pd.DataFrame, most: int | None = MOST_ROWS, formats: Mapping[str, Callable[[Any], object]] | None = None
) -> str:
    """The same rows as aligned plain text, for terminals and `repr`."""
    shown, numeric = _shown(frame, most)
    columns = []
    for name, right in zip(shown.columns, numeric, strict=True):
        write, values = (formats or {}).get(name, partial(cell_text, name)), shown[name].tolist()
        # Most columns repeat a few values, and each of those is written once.
        codes = pd.factorize(shown[name], use_na_sentinel=False)[0]
        firsts = np.unique(codes, return_index=True)[1].tolist()
        cells = [str(name), *(printable(str(write(values[first])), _LONGEST_SENTENCE) for first in firsts)]
        width = min(max(map(len, cells)), _LONGEST_TEXT)
        padded = np.array([cell.rjust(width) if right else cell.ljust(width) for cell in cells], object)
        columns.append(padded[np.append(0, codes + 1)].tolist())
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    return "\n".join(filter(None, [*lines, _more(frame, shown)]))
