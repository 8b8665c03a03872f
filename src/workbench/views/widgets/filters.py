"""Filtering and sorting a table's rows, quickly enough to follow typing at 100,000 of them."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.names import NameParts
from workbench.core.types import Array
from workbench.names import selection

_MOST_PADDED_BYTES = 32 << 20
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


class Filter(NamedTuple):
    """A box above a table: a menu where there are `choices`, and free text otherwise."""

    key: str
    hint: str
    mask: Callable[[str], Array]  # from what was typed or chosen, to the rows that pass
    choices: Sequence[str] = ()


def _folded(text: str) -> bytes:
    return text.lower().encode(errors="surrogatepass")


def text_filter(key: str, texts: "pd.Index[Any] | pd.Series[Any]", hint: str = "") -> Filter:
    """Every word typed must occur, in any case. `*` in a word stands for anything."""
    lowered = [_folded(str(text)) for text in texts.to_numpy(object).tolist()]
    # NumPy searches bytes of one width ten times as fast as Python does, but one long text would widen them all.
    is_even = len(lowered) * max(map(len, lowered), default=0) <= _MOST_PADDED_BYTES
    column = np.array(lowered, "S" if is_even else object)
    find: Any = np.strings.find if is_even else np.frompyfunc(bytes.find, 3, 1)

    def mask(typed: str) -> Array:
        passed = np.ones(len(column), bool)
        for word in typed.split():
            ends = np.zeros(len(column), np.intp)  # of the word's previous piece
            for piece in filter(None, _folded(word).split(b"*")):
                starts = find(column, piece, ends).astype(np.intp)
                passed &= starts >= 0
                ends = starts + len(piece)
        return passed

    return Filter(key, hint or f"Filter by {key}", mask)


def choice_filter(key: str, column: "pd.Series[Any]") -> Filter:
    codes, values = pd.factorize(column)
    choices = [str(value) for value in values]
    return Filter(key, f"Any {key}", lambda chosen: np.array([*(c == chosen for c in choices), False])[codes], choices)


def shape_filter(key: str, column: "pd.Series[Any]") -> Filter:
    """`4096` matches any axis, and `(*, 4096)` a whole shape. `1,536` is read both ways. No shape never passes."""

    def mask(typed: str) -> Array:
        known, passed = column.notna().to_numpy(), np.zeros(len(column), bool)
        for reading in {typed, _THOUSANDS_COMMA.sub("", typed)}:
            passed[known] |= selection.by_shape(column.to_numpy()[known], reading)
        return passed

    return Filter(key, "Shape: 4096 or (*, 4096)", mask)


def usual_filters(frame: pd.DataFrame) -> list[Filter]:
    """By the index where it is text, and by the columns `dtype` and `shape` where there are such."""
    is_text = frame.index.inferred_type in ("string", "empty")
    filters = [text_filter(str(frame.index.name or "name"), frame.index)] if is_text else []
    makers = {"dtype": choice_filter, "shape": shape_filter}
    return filters + [make(key, frame[key]) for key, make in makers.items() if key in frame and len(frame)]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.integer | np.floating)


def sort_keys(column: "pd.Index[Any] | pd.Series[Any]") -> Array:
    """Floats that order a column: numbers by value, shapes axis by axis, text naturally. Missing values are NaN."""
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan)
    cells = column.to_numpy(object)
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:  # a user's own column may hold arrays or lists, which have no hash
        codes, distinct = pd.factorize(pd.Series(cells).map(str, na_action="ignore").to_numpy(object))
    values = distinct.tolist()
    if all(map(_is_number, values)) or all(isinstance(each, tuple) and all(map(_is_number, each)) for each in values):
        order: Any = sorted(range(len(values)), key=values.__getitem__)
    else:
        order = NameParts([str(value) for value in values]).order
    return np.append(np.argsort(order), np.nan)[codes]
