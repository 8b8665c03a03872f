"""A token table in its store: which matrix it is, its tokenizer, its output head, and how well they fit."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from workbench import quantised
from workbench.core import layout, loading
from workbench.core.arrays import LazyArray, readable
from workbench.core.checkpoint import Checkpoint, Finding, Severity
from workbench.core.equality import same_values
from workbench.core.errors import ArgumentError, FormatError, UnknownNameError, warn
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import byte_size, plural, shape_text, short_count, some
from workbench.embeddings.rows import RESERVED
from workbench.embeddings.table import default_table, find_table, find_token_table
from workbench.models.config import INITIAL_STD_KEYS, stated_tie, text_part
from workbench.models.ends import find_output_head, table_is_head, token_tables
from workbench.models.positions import Grid, Positions, positions_of
from workbench.tokens.finding import TEXT_ENCODER, find_tokenizer, pipeline_tokenizer
from workbench.tokens.vocabulary import Tokenizer

_KEPT_BYTES = 160 << 20  # a remote table up to this size is fetched once, and not for each search
_MOST_PADDING = 1024  # for a matrix of no usual name to count as having a row a token


@dataclass(eq=False)
class TokenTable:
    name: str
    array: LazyArray
    stored_as: str
    tokenizer: Tokenizer | None
    of_tokens: bool  # its rows stand for tokens, whether or not their text is known
    is_input: bool  # it is the model's main table, which a head may be tied to
    checkpoint: Checkpoint
    positions: Positions | None = None  # where its rows stand for those
    _tie: tuple[bool | None, list[Finding]] | None = field(default=None, repr=False)

    @property
    def store_name(self) -> str:
        return self.checkpoint.name

    @property
    def grid(self) -> Grid | None:
        return self.positions.grid if self.positions else None

    @cached_property
    def patch_labels(self) -> list[str]:
        """Where the rows are a grid of patches, the name of each."""
        return self.grid.labels() if self.grid else []

    def texts(self, ids: Iterable[int]) -> list[str]:
        """What rows are shown as: a token, a patch's place, or else ""."""
        if self.tokenizer:
            return list(map(self.tokenizer.shown, ids))
        labels = self.patch_labels
        return [labels[row] if labels else "" for row in ids]

    def label(self, row: int) -> str:
        """A row's text, or its id where it has none."""
        return self.texts([row])[0] or str(row)

    @property
    def is_live(self) -> bool:
        """Whether it is a view of a user's arrays, so that nothing learnt about it may be kept."""
        return any(leaf.source is None for leaf in self.checkpoint.listing[self.name].leaves())

    @property
    def initial_std(self) -> float | None:
        """The standard deviation with which transformers fills a new row."""
        config = self.checkpoint.config
        values = (part.get(key) for part in (text_part(config), config) for key in INITIAL_STD_KEYS)
        return next((value for value in values if isinstance(value, float) and value > 0), None)

    @property
    def _remote(self) -> bool:
        return any(source.remote for source in self.array.sources())

    @property
    def fetched_each_time(self) -> bool:
        return self._remote and self.array.nbytes > _KEPT_BYTES

    def scanned(self) -> LazyArray:
        """The array, for a pass over every row."""
        if self._remote and not self.fetched_each_time:
            self.array = loading.snapshot(Listing.of({self.name: self.array})).array(0)
        return self.array

    def counterpart(self, source: Any) -> "TokenTable":
        """In anything that `wb.open` takes, the table to compare with this one."""
        checkpoint = import_module("workbench").open(source).checkpoint  # found late, since stores lie above us
        if self.is_input:
            return open_table(checkpoint, find_token_table(checkpoint), None)
        if self.name in checkpoint.listing:
            return open_table(checkpoint, self.name, None)
        if self.name == default_table(self.checkpoint) and (name := default_table(checkpoint)):
            other = open_table(checkpoint, name, None)
            if bool(other.positions) == bool(self.positions):
                return other
        raise UnknownNameError(
            f"{checkpoint.title} has no {self.name!r}. Choose its table: emb.compare(other.embeddings(name))."
        )

    def _finding(self, severity: Severity, message: str) -> Finding:
        return Finding(severity, self.name, message)

    def facts(self) -> dict[str, str]:
        rows, width = self.array.shape
        sizes = {"rows": f"{rows:,}", "values a row": f"{width:,}", "parameters": short_count(self.array.size)}
        return sizes | ({"tokens": f"{len(self.tokenizer):,}"} if self.tokenizer else {}) | {"dtype": self.stored_as}

    def _fit(self) -> list[Finding]:
        if self.positions and self.positions.note:
            return [self._finding("note", self.positions.note)]
        if self.tokenizer is None:
            message = "No tokenizer was found, so rows go by id. For token text, use store.embeddings(tokenizer=path)."
            return [self._finding("note", message)] if self.of_tokens else []
        rows, tokens = self.array.shape[0], len(self.tokenizer)
        if tokens > rows:
            beyond = some(filter(None, map(self.tokenizer.shown, range(rows, tokens))))
            message = (
                f"The tokenizer is longer than the table: {tokens:,} tokens for {rows:,} rows. Text with {beyond} "
                "will fail in the model. Resize the embeddings, or use the tokenizer that the model was saved with."
            )
            return [self._finding("warning", message)]
        if tokens == rows:
            return []
        spare = f"The tokenizer has {tokens:,} tokens, which leaves {plural(rows - tokens, 'row')} of padding"
        if rows - tokens > max(_MOST_PADDING, rows // 10):
            return [self._finding("warning", f"{spare}. That is unusually many: check that it is this model's.")]
        return [self._finding("note", f"{spare}. That is no fault: tables are often made larger, to a round size.")]

    def structure(self) -> list[Finding]:
        """What can be said without reading values."""
        findings = self._fit()
        head = find_output_head(self.checkpoint, self.name) if self.is_input else None
        if head is None:
            findings += self.tie()[1]
        else:
            findings.append(self._finding("note", f"The output head is {head}; .tied compares their values."))
        if self.fetched_each_time:
            message = f"Each search fetches {byte_size(self.array.nbytes)}. To fetch it once, use store.download()."
            findings.append(self._finding("note", message))
        return findings

    def findings(self, executor: ExecutorLike = None) -> list[Finding]:
        """How the table fits its tokenizer and its output head."""
        return [*self._fit(), *self.tie(executor)[1]]

    def tie(self, executor: ExecutorLike = None) -> tuple[bool | None, list[Finding]]:
        if not self.is_input:
            return None, []
        if self._tie is None or self.is_live:
            tied, severity, message = self._compare_head(executor)
            self._tie = tied, [self._finding(severity, message)]
        return self._tie

    def _compare_head(self, executor: ExecutorLike) -> tuple[bool | None, Severity, str]:
        checkpoint, stated = self.checkpoint, stated_tie(self.checkpoint.config)
        name = find_output_head(checkpoint, self.name)
        if name is None:
            if not checkpoint.absent and table_is_head(checkpoint):
                return True, "note", "The output head is tied: none is stored, so the model uses this table."
            if stated is False or checkpoint.absent:
                return None, "note", "No output head is in this store, so it cannot be compared with the table."
            return None, "note", "No output head is stored: the model uses this table for one, or has none."
        head = checkpoint.listing[name]
        if head.why_unreadable:
            return None, "warning", f"The output head {name} cannot be compared: {head.why_unreadable}."
        if any(same_values(self.array, way, executor) for way in (head, layout.transpose(head))):  # Flax turns it
            return True, "note", f"The output head is tied: {name} holds the same values."
        if stated:
            advice = "A loader that ties them will throw the head away: set tie_word_embeddings to false."
            if head.dtype is not self.array.dtype:
                advice = f"They are {self.array.dtype} and {head.dtype}, so rounding may be the only cause."
            return False, "warning", f"The config ties the output head, but {name} holds other values. {advice}"
        return False, "note", f"The output head is not tied: {name} holds other values."

    def row_findings(self, table: pd.DataFrame) -> list[Finding]:
        """What the flags in `Embeddings.table` mean."""
        used = table[~table["padding"]]
        special = used["special"]
        untrained = used["untrained"] & (used["id"] != self.checkpoint.config.get("pad_token_id"))  # a pad is masked
        cases: tuple[tuple[Severity, Any, str], ...] = (
            ("error", table["nan"], "NaN or Inf in {}. It spreads to every output that uses the row: restore it."),
            (
                "warning",
                special & untrained,
                "Special tokens are probably untrained in {}. Before a fine-tune relies on them, initialise those "
                "rows (to the mean of the others, say), and train the embeddings and the head too.",
            ),
            ("note", ~special & untrained, "Probably untrained: {}. Text with them may give odd output."),
            ("note", used["duplicate"], "Exact copies of another row: {}. The model cannot tell their tokens apart."),
        )
        findings = []
        for severity, mask, message in cases:
            if len(rows := table.loc[mask.index[mask]]):
                texts = (text or str(token) for token, text in zip(rows["id"], rows["token"], strict=True))
                names = some(sorted(texts, key=lambda text: bool(RESERVED.match(text))), 12)  # those in use first
                findings.append(self._finding(severity, message.format(f"{plural(len(rows), 'row')} ({names})")))
        return findings


def open_table(checkpoint: Checkpoint, name: str | None, given: Any, grid: Any = None) -> TokenTable:
    """The matrix called `name`, or else the token table, with the tokenizer `given` or the one that belongs to it."""
    chosen = find_table(checkpoint) if name is None else name
    if chosen in checkpoint.absent:
        raise UnknownNameError(f"{chosen!r} is lost: {checkpoint.absent[chosen]}.")
    checkpoint, scheme = _unpacked(checkpoint, chosen)
    positions = positions_of(checkpoint, chosen, None if grid is None else _grid_sides(grid))
    array = _as_matrix(chosen, readable(chosen, checkpoint.listing[chosen]), positions)
    if positions and given is None:
        return TokenTable(chosen, array, scheme, None, False, False, checkpoint, positions)
    tables, rows = token_tables(checkpoint), array.shape[0]
    of_tokens = chosen in tables or any(checkpoint.listing[table].shape[0] == rows for table in tables)
    tokenizer = find_tokenizer(checkpoint, given) if given is not None else _own_tokenizer(checkpoint, chosen)
    if given is None and tokenizer and not of_tokens and abs(rows - len(tokenizer)) > min(_MOST_PADDING, rows // 8):
        tokenizer = None  # the rows are positions or neurons, say
    is_input = tables[:1] == [chosen]
    return TokenTable(chosen, array, scheme, tokenizer, of_tokens or bool(tokenizer), is_input, checkpoint)


def _grid_sides(grid: Any) -> tuple[int, int]:
    sides = tuple(grid) if isinstance(grid, tuple | list) else ()
    if len(sides) != 2 or not all(isinstance(side, int | np.integer) and side > 0 for side in sides):
        raise ArgumentError(f"grid= is the number of patches down and across, such as (14, 14), not {grid!r:.60}.")
    return int(sides[0]), int(sides[1])


def _as_matrix(name: str, array: LazyArray, positions: Positions | None) -> LazyArray:
    """One row for each token or position."""
    shape = array.shape
    has_rows = len(shape) == 2 or positions is not None
    if not has_rows or not array.size or array.dtype.kind == "complex":
        raise ArgumentError(
            f"{name!r} is {array.dtype} of shape {shape_text(shape)}, but embeddings are a matrix of real "
            "numbers with one row a token. Choose another tensor, or use store.reshape() first."
        )
    if positions and positions.channels_first:
        return layout.transpose(layout.reshape(array, (shape[-3], shape[-2] * shape[-1])))
    return array if len(shape) == 2 else layout.reshape(array, (prod(shape[:-1]), shape[-1]))


def _own_tokenizer(checkpoint: Checkpoint, name: str) -> Tokenizer | None:
    component = re.match(rf"({TEXT_ENCODER})\.", name)
    if component and checkpoint.folder and (folder := pipeline_tokenizer(checkpoint.folder, component[1])):
        checkpoint = replace(checkpoint, folder=folder)
    try:
        return find_tokenizer(checkpoint)
    except FormatError as error:
        warn(f"{error} Until then, rows go by id alone.")
        return None


def _unpacked(checkpoint: Checkpoint, name: str) -> tuple[Checkpoint, str]:
    """The checkpoint with `name` and the output head as plain values, and how `name` is stored."""
    listing, packing = checkpoint.listing, quantised.detect(checkpoint)
    if packing and packing.problem:  # a table of ordinary floats is sound whatever the other weights are
        if name not in listing or listing[name].dtype.bits < 16 or not listing[name].dtype.is_floating:
            raise FormatError(packing.problem)
        packing = None
    if packing is None:
        return checkpoint, listing[name].dtype.name
    plain = quantised.dequantize(checkpoint)
    if name in packing.modules:
        return plain, packing.scheme
    stored = listing[name]  # dequantising would widen it to float32
    kept = plain.listing.with_arrays({plain.listing.row(name): stored}) if name in plain.listing else listing
    return replace(plain, listing=kept), stored.dtype.name
