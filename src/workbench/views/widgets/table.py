"""A windowed table over any DataFrame. The rows stay in the kernel, and the browser asks for those in sight."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import traitlets

from workbench.core.errors import ArgumentError
from workbench.core.text import plural, printable, some
from workbench.core.types import Array
from workbench.names.tree import ModuleTree
from workbench.views import html
from workbench.views.html import Html, cell_text, holds_numbers
from workbench.views.widgets.base import Answering, error_text, script
from workbench.views.widgets.filters import Filter, sort_keys, usual_filters

USUAL_ROWS = 10
_MEASURED_ROWS = 300  # for the columns' widths
_MOST_ROWS, _MOST_BRANCHES, _LONGEST_CELL, _WIDEST_COLUMN = 500, 300, 400, 46


class _Filtered(NamedTuple):
    """A filter's last result, which is kept while another box is typed in."""

    typed: str
    mask: Array


class Contents(NamedTuple):
    """All that a table shows, for a report to answer its script from."""

    traits: dict[str, Any]
    frame: pd.DataFrame
    cells: Callable[[str, Array], list[str]]  # a shown column's text at some positions
    tree: ModuleTree | None


class Table(Answering):
    """Sorting, filters, ticks and a tree over `frame`, whose index is the first column.

    `columns` are those shown, by default all. `filters` default to `usual_filters`. `tree` names a column to group
    by: "module" nests at its dots. `formats` gives a column's cells as text. `ordered` says that the frame is
    already sorted by its index. `rows` is the height, which by default fits a short frame. `on_pick(callback)`
    reports the label of each row that is clicked or moved to. With `needs_enter`, moving is not enough, which suits
    a table whose rows a pick replaces.
    """

    _esm = script(__package__, "tree.js", "table.js")

    filters = traitlets.Dict().tag(sync=True)  # what is typed or chosen, by each filter's key
    sort: Any = traitlets.List().tag(sync=True)  # [column, descending], or empty for the frame's order
    branch: Any = traitlets.List().tag(sync=True)  # [path, is a leaf] of the chosen node of the tree, or empty
    ticked: Any = traitlets.List().tag(sync=True)  # positions in the frame
    picked = traitlets.Int(-1).tag(sync=True)  # a position in the frame
    _spec = traitlets.Dict().tag(sync=True)
    _shown = traitlets.Dict().tag(sync=True)

    def __init__(
        self,
        frame: pd.DataFrame,
        columns: Sequence[str] | None = None,
        *,
        filters: Sequence[Filter] | None = None,
        tree: str | None = None,
        formats: Mapping[str, Callable[[Any], str]] = {},
        noun: str = "row",
        rows: int | None = None,
        ticks: bool = True,
        ordered: bool = False,
        needs_enter: bool = False,
    ) -> None:
        self._filters = usual_filters(frame) if filters is None else filters
        self._tree = ModuleTree(frame[tree].to_numpy(object), nested=tree == "module") if tree else None
        self._wanted, self._formats = columns, formats
        self._take(frame, ordered)
        boxes = [{"key": each.key, "hint": each.hint, "choices": list(each.choices)} for each in self._filters]
        rows = rows or min(max(len(frame), 5 if tree and len(frame) else 2), USUAL_ROWS)
        spec = {"columns": self._headers(), "filters": boxes, "tree": tree, "noun": noun, "rows": rows, "ticks": ticks}
        spec["needsEnter"] = needs_enter
        super().__init__(_spec=spec, _shown={"version": 0, "count": len(frame), "total": len(frame), "error": ""})

    @property
    def visible(self) -> "pd.Index[Any]":
        """The labels of the rows that pass the filters, as sorted."""
        return self.frame.index[self._order]

    @property
    def selected(self) -> "pd.Index[Any]":
        """The labels of the ticked rows, or where none is ticked, of the visible ones."""
        return self.frame.index[sorted(self.ticked)] if self.ticked else self.visible

    @property
    def current(self) -> Hashable | None:
        """The label of the row that was last clicked or moved to."""
        return self.frame.index[self.picked] if 0 <= self.picked < len(self.frame) else None

    @property
    def contents(self) -> Contents:
        traits = {name: getattr(self, name) for name in Table.class_own_traits(sync=True)}
        return Contents(traits, self.frame, self._cells, self._tree)

    def on_pick(self, callback: Callable[[Any], object]) -> None:
        def report(_: object) -> None:
            try:
                if self.current is not None:
                    callback(self.current)
            except Exception as error:  # Jupyter would only log it
                self._shown = {**self._shown, "error": error_text(error)}

        self.observe(report, "picked")

    def show(self, frame: pd.DataFrame) -> None:
        """Put in other rows. It is for a table with no filters and no tree, such as a list of results."""
        self.picked, self.ticked = -1, []
        self._take(frame, ordered=False)
        self._spec = {**self._spec, "columns": self._headers()}
        self._arrange()

    def update(self, frame: pd.DataFrame) -> None:
        """Put in other values for the same rows. The filters, the order chosen, the ticks and the pick stay."""
        self._take(frame, ordered=self._is_ordered)
        self._spec = {**self._spec, "columns": self._headers()}
        self._arrange()

    def still(self) -> Html:
        rows = self._order[:USUAL_ROWS]
        columns = [(name, holds_numbers(column), self._cells(name, rows)) for name, column in self._columns.items()]
        rest = len(self._order) - len(rows)
        more = html.quiet(f"… and {plural(rest, 'more ' + self._spec['noun'])}") if rest else None
        return html.grid(columns, more, cls="wb-one-line")

    def _take(self, frame: pd.DataFrame, ordered: bool) -> None:
        self.frame, self._is_ordered, first = frame, ordered, str(frame.index.name or "")
        self._columns: dict[str, Any] = {first: frame.index}
        self._columns |= {str(name): frame[name] for name in (frame if self._wanted is None else self._wanted)}
        self._order: Array = np.arange(len(frame))
        self._sort_keys: dict[str, Array] = {first: self._order} if ordered else {}
        self._filtered: dict[str, _Filtered] = {}

    def _cells(self, name: str, rows: Array) -> list[str]:
        write = self._formats.get(name) or (lambda value: cell_text(name, value))
        return [printable(write(value), _LONGEST_CELL) for value in self._columns[name].take(rows).tolist()]

    def _headers(self) -> list[dict[str, Any]]:
        """Each column's name, alignment and width in characters, from the first rows, a spread and the largest."""
        numeric = {name: holds_numbers(column) for name, column in self._columns.items()}
        sizes = (np.nan_to_num(sort_keys(self._columns[name])) for name in numeric if numeric[name])
        largest = np.array([np.abs(size).argmax() for size in sizes if size.size], np.intp)
        stride = len(self._order) // _MEASURED_ROWS | 1  # odd, so that it meets weights and biases alike
        sample = np.concatenate([self._order[:USUAL_ROWS], self._order[::stride], largest])
        return [
            {
                "name": name,
                "numeric": numeric[name],
                "width": min(max(len(name) + 2, *map(len, self._cells(name, sample)), 4), _WIDEST_COLUMN),
            }
            for name in self._columns
        ]

    @traitlets.validate("filters")
    def _known_filters(self, proposal: Any) -> Any:
        keys = [each.key for each in self._filters]
        if unknown := [key for key in proposal["value"] if key not in keys]:
            raise ArgumentError(f"This table has no filter called {some(unknown)}. Its filters are {some(keys)}.")
        return proposal["value"]

    @traitlets.observe("filters", "sort", "branch")
    def _arrange(self, _: object = None) -> None:
        problem = ""
        try:
            order = np.flatnonzero(self._passing())
            if self.sort:
                name, descending = self.sort
                if name not in self._sort_keys:
                    self._sort_keys[name] = sort_keys(self._columns[name])
                keys = self._sort_keys[name][order]
                order = order[np.argsort(-keys if descending else keys, kind="stable")]
        except Exception as error:  # most often a shape that is half typed
            order, problem = self._order[:0], error_text(error)
        self._order = order
        counts = {"count": len(order), "total": len(self.frame)}
        self._shown = {"version": self._shown["version"] + 1, **counts, "error": problem}

    def _passing(self) -> Array:
        mask = np.ones(len(self.frame), bool)
        for box in self._filters:
            if typed := str(self.filters.get(box.key, "")).strip():
                if box.key not in self._filtered or self._filtered[box.key].typed != typed:
                    self._filtered[box.key] = _Filtered(typed, box.mask(typed))
                mask &= self._filtered[box.key].mask
        if self._tree and self.branch:
            mask &= self._tree.rows(self._tree.find(*self.branch))
        return mask

    def _answer_rows(self, start: int, count: int) -> dict[str, Any]:
        rows = self._order[start : start + min(count, _MOST_ROWS)]
        cells = list(zip(*(self._cells(name, rows) for name in self._columns), strict=True))
        return {"version": self._shown["version"], "positions": rows.tolist(), "cells": cells}

    def _answer_branches(self, path: str) -> dict[str, Any]:
        assert self._tree
        counts, nodes = self._tree.totals(), self._tree.children(self._tree.find(path))
        branches = [
            {
                "path": node.path,
                "label": printable(node.label, _LONGEST_CELL),
                "count": int(counts[node.members].sum()),
                "leaf": len(node.members) == 1,
            }
            for node in islice(nodes, _MOST_BRANCHES)
        ]
        return {"branches": branches, "more": next(nodes, None) is not None}
