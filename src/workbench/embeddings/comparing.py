"""How the neighbours of the tokens that two tables share differ."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from workbench.core.equality import same_values
from workbench.core.errors import ArgumentError, UnknownNameError
from workbench.core.scan import ExecutorLike
from workbench.core.text import byte_size, plural, shown_name
from workbench.core.types import Array
from workbench.embeddings.all_pairs import Lists, nearest_of_each, nearest_of_one
from workbench.embeddings.rows import row_norms
from workbench.embeddings.source import TokenTable
from workbench.tokens.sharing import shared_tokens

MOST_NEIGHBOURS = 100


class _Side(NamedTuple):
    """One table's rows of the shared tokens. A token has the same place on both sides."""

    table: TokenTable
    ids: Array
    norms: Array

    def texts(self) -> Array:
        return np.array(self.table.texts(self.ids.tolist()), object)

    def nearest(self, k: int, place: int | None, executor: ExecutorLike) -> Lists:
        """The neighbours of every token, or of the one at `place`, with places for ids."""
        order = np.argsort(self.ids)
        array, ids, norms = self.table.scanned(), self.ids[order], self.norms[order]
        if place is None:
            found = nearest_of_each(
                array, ids, norms, k, executor, f"Neighbours in {shown_name(self.table.store_name)}"
            )
            found = Lists(*(part[np.argsort(order)] for part in found))
        else:
            found = nearest_of_one(array, ids, norms, k, int(self.ids[place]), executor)
        places = np.empty(array.shape[0], np.int32)
        places[self.ids] = np.arange(len(self.ids))
        return found._replace(ids=places[found.ids])


class Comparison:
    """The tokens that two tables share, and that have a direction in both. Neighbours are sought among these alone."""

    def __init__(self, table: TokenTable, other: TokenTable, k: int, executor: ExecutorLike) -> None:
        self._executor, self.store_names = executor, (table.store_name, other.store_name)
        pairs, self.notes = _paired_rows(table, other)
        norms = [row_norms(each.scanned(), executor)[ids] for each, ids in zip((table, other), pairs.T, strict=True)]
        usable = np.all([(each > 0) & (each < np.inf) for each in norms], axis=0)
        self._unusable = pairs[~usable, 0]
        if len(self._unusable):
            self.notes.append(
                f"Left out: {plural(len(self._unusable), 'token')} with a row that is zero or not finite."
            )
        self._mine = _Side(table, pairs[usable, 0], norms[0][usable])
        self._theirs = _Side(other, pairs[usable, 1], norms[1][usable])
        self.count = int(usable.sum())
        if self.count < 2:
            raise ArgumentError(
                f"{table.store_name} and {other.store_name} share {plural(self.count, 'token')} with a row that is "
                "finite and not zero, so there are no neighbours to compare."
            )
        self.k = min(k, self.count - 1)

    def ranking(self) -> dict[str, Any]:
        """Columns with one row a token, the least overlap first."""
        mine, theirs, executor = self._mine, self._theirs, self._executor
        for table in (mine.table, theirs.table):
            if table.fetched_each_time:
                raise ArgumentError(
                    f"The ranking would fetch {table.name!r} of {table.store_name} many times, and it has "
                    f"{byte_size(table.array.nbytes)}. Fetch it once, with store.download()."
                )
        here = mine.nearest(self.k, None, executor).ids
        is_same = np.array_equal(mine.ids, theirs.ids) and same_values(mine.table.array, theirs.table.array, executor)
        there = here if is_same else theirs.nearest(self.k, None, executor).ids
        in_theirs, in_mine = _is_among(here, there), _is_among(there, here)
        overlap, texts, other_texts = in_theirs.mean(axis=1), mine.texts(), theirs.texts()
        labels, other_labels = _labels(texts, mine.ids), _labels(other_texts, theirs.ids)
        columns = {
            "id": mine.ids,
            "token": texts,
            "other_id": theirs.ids,
            "other_token": other_texts,
            "overlap": overlap,
            "common": _tuples(labels[here], in_theirs),
            "only_here": _tuples(labels[here], ~in_theirs),
            "only_other": _tuples(other_labels[there], ~in_mine),
        }
        order = np.argsort(overlap, kind="stable")
        return {name: column[order] for name, column in columns.items()}

    def side_by_side(self, token: int) -> dict[str, Any]:
        """Columns with one row a rank, for the token with this id in the first table."""
        place = self._place(token)
        here, there = (side.nearest(self.k, place, self._executor) for side in (self._mine, self._theirs))
        columns: dict[str, Any] = {}
        for prefix, side, own, rest in (("", self._mine, here, there), ("other_", self._theirs, there, here)):
            ids = side.ids[own.ids[0]]
            columns[f"{prefix}id"] = ids
            columns[f"{prefix}token"] = side.table.texts(ids.tolist())
            columns[f"{prefix}similarity"] = own.cosines[0].clip(-1, 1)
            columns[f"{prefix}in_both"] = np.isin(own.ids[0], rest.ids[0])
        return columns

    def labels(self, token: int) -> tuple[str, str]:
        """How each table shows the token."""
        return self._mine.table.label(token), self._theirs.table.label(int(self._theirs.ids[self._place(token)]))

    def partners(self, tokens: Array) -> dict[int, int]:
        """The other table's id for each of these ids in the first."""
        chosen = np.isin(self._mine.ids, tokens)
        return dict(zip(self._mine.ids[chosen].tolist(), self._theirs.ids[chosen].tolist(), strict=True))

    def _place(self, token: int) -> int:
        if len(places := np.flatnonzero(self._mine.ids == token)):
            return int(places[0])
        text = self._mine.table.label(token)
        if token in self._unusable:
            raise ArgumentError(
                f"In one of the models, the row of {text} is zero or not finite, so nothing is near it."
            )
        raise UnknownNameError(
            f"{self._theirs.table.store_name} has no token for {text}. Only tokens that both models have are "
            "compared. For its neighbours in this one, use .neighbors()."
        )


def _paired_rows(table: TokenTable, other: TokenTable) -> tuple[Array, list[str]]:
    """The two ids of each shared token, in the first table's order, and notes on how they were paired."""
    rows = table.array.shape[0], other.array.shape[0]
    if table.tokenizer and other.tokenizer:
        shared = shared_tokens(table.tokenizer, other.tokenizer)
        pairs = np.array(shared.pairs, np.int64).reshape(-1, 2)
        notes = []
        if shared.by_case:
            notes.append(
                f"One vocabulary is uncased, so {shared.by_case:,} of its tokens pair with one in another case."
            )
        return pairs[(pairs < rows).all(axis=1)], notes
    if table.grid and other.grid and table.grid != other.grid:
        raise ArgumentError("The two tables do not have the same grid of patches, so their rows cannot be paired.")
    if rows[0] != rows[1]:
        nameless = other if table.tokenizer else table
        advice = " Give it one: store.embeddings(tokenizer=path)." if nameless.of_tokens else ""
        raise ArgumentError(
            f"The tables have {rows[0]:,} and {rows[1]:,} rows, and {nameless.name!r} of {nameless.store_name} has no "
            f"tokenizer by which to pair them.{advice}"
        )
    ids = np.arange(rows[0])
    if tokenizer := table.tokenizer or other.tokenizer:
        ids = ids[[tokenizer.piece(token) is not None for token in range(rows[0])]]
    note = "A tokenizer is missing, so rows are paired by id. That is right only if both models number tokens alike."
    return np.column_stack([ids, ids]), [note] if table.of_tokens or other.of_tokens else []


def _is_among(places: Array, others: Array) -> Array:
    """For each entry, whether the same row of `others` holds it."""
    found = np.zeros(places.shape, bool)
    for column in others.T:
        found |= places == column[:, None]
    return found


def _labels(texts: Array, ids: Array) -> Array:
    return np.array([text or str(token) for text, token in zip(texts, ids.tolist(), strict=True)], object)


def _tuples(labels: Array, kept: Array) -> Array:
    """The kept labels of each row, as one tuple a row."""
    flat, stops = tuple(labels[kept]), kept.sum(axis=1).cumsum().tolist()
    return np.fromiter((flat[start:stop] for start, stop in pairwise([0, *stops])), object, len(stops))
