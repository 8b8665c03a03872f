"""From the ids, tokens and vectors that users give, to row numbers and query vectors."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.errors import ArgumentError, BadIndexError, UnknownNameError
from workbench.core.row_scan import read_rows
from workbench.core.text import shape_text
from workbench.core.types import Array
from workbench.embeddings.neighbours import unit_rows
from workbench.embeddings.source import TokenTable
from workbench.tokens.vocabulary import Tokenizer


class Asked(NamedTuple):
    vectors: Array  # float64, one row a query
    own_rows: list[list[int]]  # those to leave out of each query's result
    labels: list[str] | None  # None for a single query


def _is_id(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_one_token(item: Any) -> bool:
    return _is_id(item) or isinstance(item, str | bytes)


def _plain(given: Any) -> Any:
    """A table's ids, and any array as NumPy's."""
    if isinstance(given, pd.DataFrame) and "id" in given:
        return given["id"].to_numpy()
    if hasattr(given, "detach"):  # torch, whose bfloat16 NumPy cannot take
        given = given.detach().cpu()
        given = given.double() if given.is_floating_point() else given
    return np.asarray(given)[()] if hasattr(given, "__array__") else given


class Queries:
    def __init__(self, table: TokenTable) -> None:
        self._table = table
        self._rows, self._width = table.array.shape

    def tokenizer(self, text: object) -> Tokenizer:
        """The tokenizer, in order to look up `text`."""
        if self._table.tokenizer is None:
            raise UnknownNameError(
                f"{self._table.name!r} has no tokenizer, so {text!r:.60} cannot be looked up. Use ids, or give one: "
                "store.embeddings(tokenizer=path)."
            )
        return self._table.tokenizer

    def text(self, given: object) -> str:
        if not isinstance(given, str):
            raise ArgumentError(f"Give text in quotes, not {given!r:.60}. For the text of an id, use .token(id).")
        return given

    def id(self, token: Any) -> int:
        token = token if _is_one_token(token) else _plain(token)
        if not _is_one_token(token):
            raise ArgumentError(f"A token is an id or text, not {token!r:.60}.")
        if self._table.grid and not _is_id(token):
            return self._patch(token)
        found = int(token) if _is_id(token) else self.tokenizer(token).token_id(token)
        if -self._rows <= found < self._rows:
            return found % self._rows
        rows = f"{self._table.name!r} has {self._rows:,} rows"
        if _is_id(token):
            raise BadIndexError(f"Id {found} is outside the table: {rows}, with ids from 0 to {self._rows - 1}.")
        raise UnknownNameError(
            f"{token!r:.80} is token {found}, but {rows}. The tokenizer is longer than the table: "
            "use the tokenizer that the model was saved with, or resize the embeddings."
        )

    def _patch(self, label: str | bytes) -> int:
        labels = self._table.patch_labels
        wanted = label.replace(", ", ",") if isinstance(label, str) else ""
        if wanted not in labels:
            raise UnknownNameError(
                f"{self._table.name!r} has no row {label!r:.60}. A patch goes by its row and column in the picture, "
                f"and the rows run from {labels[0]!r} to {labels[-1]!r}."
            )
        return labels.index(wanted)

    def ids(self, tokens: Any) -> Array:
        """The ids of one token, a list, a slice, a mask, a table with an `id` column, or a dict of such groups."""
        if isinstance(tokens, slice):
            try:
                return np.arange(self._rows)[tokens]
            except (TypeError, ValueError):
                raise ArgumentError(f"A slice of rows takes ids, as in [10:20], not {tokens!r:.60}.") from None
        if isinstance(tokens, Mapping) and tokens:
            return np.concatenate(list(map(self.ids, tokens.values())))
        tokens = _plain(tokens)
        if self._is_mask(tokens):
            return np.flatnonzero(tokens)
        several = isinstance(tokens, Iterable) and not _is_one_token(tokens)
        return np.fromiter(map(self.id, tokens if several else [tokens]), np.int64)

    def _is_mask(self, given: Any) -> bool:
        return isinstance(given, np.ndarray) and given.dtype == bool and given.shape == (self._rows,)

    def read(self, key: Any) -> Array:
        """The rows that `key` names. As in NumPy, a second index picks columns; but several texts are all rows."""
        if isinstance(key, tuple) and not all(isinstance(part, str | bytes) for part in key):
            try:
                rows, columns = key
                np.empty(self._width, bool)[columns]
            except (IndexError, TypeError, ValueError):
                raise BadIndexError(
                    f"{key!r:.80} should be rows, and then positions from 0 to {self._width - 1}. "
                    "For several rows, give a list: emb[[1, 2]]."
                ) from None
            return self.read(rows)[..., columns]
        values = read_rows(self._table.array, self.ids(key))
        return values[0] if _is_one_token(key) or getattr(key, "shape", None) == () else values

    def some_ids(self, tokens: Any, most: int | None = None) -> Array:
        ids = self.ids(tokens)
        if not len(ids):
            raise ArgumentError("No tokens were given. Give a list of ids or texts.")
        if most is not None and len(ids) > most:
            raise ArgumentError(f"{len(ids):,} tokens are too many to draw. Choose up to {most}.")
        return ids

    def _terms(self, given: Any) -> tuple[list[int | Array], bool]:
        """Ids and vectors, and whether they came as a collection. Whole numbers are ids; floats make a vector."""
        given = _plain(given)
        if given is None:
            return [], False
        if isinstance(given, slice | Mapping) or self._is_mask(given):
            return self.ids(given).tolist(), True
        if _is_one_token(given) or not isinstance(given, Iterable):
            return [self.id(given)], False
        items = given if isinstance(given, np.ndarray) else list(given)
        if all(np.isscalar(item) and not isinstance(item, str | bytes) for item in items):  # noqa: SIM102
            if not all(map(_is_id, items)):
                return [self._vector(items)], False
        if isinstance(given, np.ndarray) and given.ndim == 2:
            return list(map(self._vector, given)), True
        return [self.id(item) if _is_one_token(item) else self._vector(item) for item in map(_plain, items)], True

    def _vector(self, given: Any) -> Array:
        try:
            vector = np.asarray(given).astype(np.float64, casting="same_kind")
        except (TypeError, ValueError):
            raise ArgumentError(f"A query is an id, a token or a vector of real numbers, not {given!r:.60}.") from None
        if vector.shape != (self._width,):
            raise ArgumentError(
                f"The query has shape {shape_text(vector.shape)}, but the rows of {self._table.name!r} have "
                f"{self._width:,} values. Give a vector of that length, an id or a token."
            )
        return vector

    def parse(self, query: Any, positive: Any, negative: Any, metric: str) -> Asked:
        (queries, several), (added, _), (subtracted, _) = map(self._terms, (query, positive, negative))
        terms = [*queries, *added, *subtracted]
        if not terms:
            raise ArgumentError("Give a query: an id, a token, a vector, a list of them, or positive= and negative=.")
        ids = [term for term in terms if isinstance(term, int)]
        rows = iter(read_rows(self._table.array, ids))
        vectors = np.array([next(rows) if isinstance(term, int) else term for term in terms], np.float64)
        labels = [self._table.label(term) if isinstance(term, int) else f"vector {n}" for n, term in enumerate(terms)]
        for term, label, vector in zip(terms, labels, vectors, strict=True):
            _require_usable(f"The row of {label}" if isinstance(term, int) else "The query vector", vector, metric)
        if not added and not subtracted:
            return Asked(vectors, [[t] if isinstance(t, int) else [] for t in terms], labels if several else None)
        signs = np.repeat([1.0, -1.0], [len(terms) - len(subtracted), len(subtracted)])
        combined = signs @ (unit_rows(vectors) if metric == "cosine" else vectors)
        _require_usable("The sum of positive and negative", combined, metric)
        return Asked(combined[None], [ids], None)


def _require_usable(what: str, vector: Array, metric: str) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        length = np.linalg.norm(vector)
    if not np.isfinite(length):
        raise ArgumentError(f"{what} holds NaN or Inf, so nothing is near it. Choose another query.")
    if metric == "cosine" and length == 0:
        raise ArgumentError(f'{what} is zero, so it has no direction. Choose another query, or metric="euclidean".')
