"""Lazy edits of a checkpoint. Each keeps the order of the tensors, and reads nothing."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace as changed
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from workbench.convert import wildcards
from workbench.core import dtypes, layout, selection
from workbench.core.arrays import LazyArray, zeros
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import Array
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.names import natural_sorted
from workbench.core.selection import Selector
from workbench.core.text import plural, shape_text, some
from workbench.core.tiles import Box, Shape
from workbench.formats.memory import as_lazy

Rule = Mapping[str, str] | str | re.Pattern[str] | Callable[[str], str | None]
Piece = tuple[int, str, LazyArray]  # a new tensor, with the row in whose place it goes


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"Cannot edit {name!r}. {error}") from None


def _with_absent(checkpoint: Checkpoint) -> Listing:
    """The listing, followed by stand-ins for the tensors of missing shards, which can be renamed or dropped too."""
    if not checkpoint.absent:
        return checkpoint.listing
    return Listing.join([checkpoint.listing, Listing.of(dict.fromkeys(checkpoint.absent, zeros((), dtypes.UINT8)))])


def _rows(listing: Listing, pattern: Selector) -> list[int]:
    """Like `required_rows`, and each entry of a list must match something."""
    if isinstance(pattern, list | tuple) and not all(item in listing for item in pattern):
        return sorted({row for item in pattern for row in selection.required_rows(listing, item)})
    return selection.required_rows(listing, pattern)


def rename(checkpoint: Checkpoint, rule: Rule, replacement: Any = None) -> Checkpoint:
    everything, count = _with_absent(checkpoint), len(checkpoint.listing)
    names = _new_names(everything, rule, replacement)
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        sources = [repr(old) for old, new in zip(everything.names, names, strict=True) if new == name]
        raise ArgumentError(f"{some(sources)} would share the name {name!r}. Narrow the rule, or drop one first.")
    absent = dict(zip(names[count:], checkpoint.absent.values(), strict=True))
    return changed(checkpoint, listing=checkpoint.listing.renamed(names[:count]), absent=absent)


def _new_names(listing: Listing, rule: Rule, replacement: Any) -> list[str]:
    names: list[str] = listing.names.tolist()
    if isinstance(rule, str | re.Pattern) != (replacement is not None):
        raise ArgumentError("rename takes a mapping, a function, or a regex together with its replacement.")
    if isinstance(rule, str | re.Pattern):
        try:
            regex = re.compile(rule)
            if not any(map(regex.search, names)):
                selection.required_rows(listing, regex)
            return [regex.sub(replacement, name) for name in names]
        except (re.error, IndexError) as error:
            raise ArgumentError(
                f"Cannot replace the regex {rule!r} with {replacement!r}: {error}. For * as a wildcard, give a mapping."
            ) from None
    if isinstance(rule, Mapping):
        for old, new in reversed(list(rule.items())):  # so that the first key to match has the last word
            for row, captured in wildcards.captures(listing, old).items():
                names[row] = wildcards.fill(new, captured) if captured else new
    elif callable(rule):
        names = [old if (given := rule(old)) is None else given for old in names]
    else:
        raise ArgumentError(f"rename takes a mapping, a function or a regex, not {rule!r:.60}.")
    if wrong := [name for name in names if not isinstance(name, str)]:
        raise ArgumentError(f"A new name must be text, not {wrong[0]!r:.60}.")
    return names


def drop(checkpoint: Checkpoint, pattern: Selector) -> Checkpoint:
    everything, count = _with_absent(checkpoint), len(checkpoint.listing)
    kept = np.ones(len(everything), bool)
    kept[_rows(everything, pattern)] = False
    absent = {name: why for (name, why), keep in zip(checkpoint.absent.items(), kept[count:], strict=True) if keep}
    return changed(checkpoint, listing=checkpoint.listing.take(kept[:count]), absent=absent)


def each(checkpoint: Checkpoint, pattern: Selector, edit: Callable[[LazyArray], LazyArray]) -> Checkpoint:
    """Apply `edit` to each chosen tensor. Those that were tied to each other stay tied."""
    listing, arrays = checkpoint.listing, {}
    for row in _rows(listing, pattern):
        with _about(listing.names[row]):
            arrays[row] = edit(listing.array(row))
    edited, mark = listing.with_arrays(arrays), object()
    for row in arrays:
        if listing.ties[row] is not None:
            edited.ties[row] = (listing.ties[row], mark)
    return changed(checkpoint, listing=edited)


def replace(checkpoint: Checkpoint, pattern: Selector, value: Any, add: bool = False) -> Checkpoint:
    if callable(value):
        return each(checkpoint, pattern, lambda array: _Computed(value, array))
    new = as_lazy(np.asarray(value) if isinstance(value, list | int | float) else value)
    if new is None:
        raise ArgumentError(f"New values are an array, a tensor or a function, not {value!r:.60}.")
    if isinstance(pattern, str) and pattern not in checkpoint.listing and (add or pattern in checkpoint.absent):
        return _appended(checkpoint, Listing.of({pattern: new}))
    listing = checkpoint.listing
    return changed(checkpoint, listing=listing.with_arrays(dict.fromkeys(_rows(listing, pattern), new)))


def _appended(checkpoint: Checkpoint, more: Listing) -> Checkpoint:
    absent = {name: why for name, why in checkpoint.absent.items() if name not in more}
    return changed(checkpoint, listing=Listing.join([checkpoint.listing, more]), absent=absent)


class _Computed(LazyArray):
    """A function of a whole tensor, worked out whenever values are read."""

    def __init__(self, function: Callable[[Array], Any], base: LazyArray) -> None:
        self.function, self.parts, self.shape = function, (base,), base.shape
        self.dtype = dtypes.from_numpy(base.dtype.value_type)

    def tile(self, values: int) -> Shape:
        return tuple(max(size, 1) for size in self.shape)

    def read(self, box: Box) -> Array:
        result = np.asarray(self.function(np.array(self.parts[0].values())))
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype.carrier, "same_kind"):
            raise ArgumentError(
                f"The function given to replace turned {self.dtype} {shape_text(self.shape)} into {result.dtype} "
                f"{shape_text(result.shape)}. To change the shape or the kind of number, pass an array."
            )
        index: tuple[Any, ...] = (*box, ...)
        return result[index].astype(self.dtype.carrier, copy=False)


def tie(checkpoint: Checkpoint, copies: Mapping[str, str]) -> Checkpoint:
    listing = checkpoint.listing
    rows, names = [], []
    for new, old in copies.items():
        for row, captured in wildcards.captures(listing, old).items():
            rows.append(row)
            names.append(wildcards.fill(new, captured))
    _require_free([*listing.names.tolist(), *names])
    ties = listing.ties.copy()
    for row in rows:
        key: Hashable = object() if ties[row] is None else ties[row]
        ties[row] = key
    listing = changed(listing, ties=ties)
    return _appended(changed(checkpoint, listing=listing), listing.take(rows).renamed(names))


def _require_free(names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        name = Counter(names).most_common(1)[0][0]
        raise ArgumentError(f"Two tensors would be called {name!r}. Choose another name, or drop one first.")


def _substituted(checkpoint: Checkpoint, removed: Sequence[int], pieces: Sequence[Piece]) -> Checkpoint:
    listing = checkpoint.listing
    kept = np.setdiff1d(np.arange(len(listing)), removed)
    _require_free([*listing.names[kept].tolist(), *checkpoint.absent, *(name for _, name, _ in pieces)])
    places = np.array([row for row, _, _ in pieces], np.intp)
    new = changed(Listing.of({name: array for _, name, array in pieces}), files=listing.files[places])
    order = np.argsort(np.concatenate([kept, places]), kind="stable")
    return changed(checkpoint, listing=Listing.join([listing.take(kept), new]).take(order))


def _in_groups(array: LazyArray, axis: int, groups: int) -> LazyArray:
    """`array` with `axis` made into two, the first of which counts the groups."""
    size = array.shape[axis]
    if groups < 1 or size % groups:
        raise ArgumentError(f"Axis {axis} of shape {shape_text(array.shape)} does not divide into {groups} groups.")
    return layout.reshape(array, (*array.shape[:axis], groups, size // groups, *array.shape[axis + 1 :]))


def _ungrouped(array: LazyArray, axis: int) -> LazyArray:
    shape = array.shape
    return layout.reshape(array, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def _cut(array: LazyArray, count: int, sizes: Sequence[int] | None, axis: int, groups: int) -> list[LazyArray]:
    total = array.shape[axis]
    if sizes is None:
        if not count or total % count:
            raise ArgumentError(f"{total:,} does not divide into {plural(count, 'equal part')}. Give sizes=.")
        sizes = [total // count] * count
    if isinstance(sizes, int) or len(sizes) != count or sum(sizes) != total or min(sizes) < 0:
        raise ArgumentError(f"sizes={sizes} must be {plural(count, 'number')} that add up to {total:,}.")
    ends = list(pairwise([0, *accumulate(sizes)]))
    if groups == 1:
        return [layout.crop_axis(array, axis, *side) for side in ends]
    grouped = _in_groups(array, axis, groups)
    if any(size % groups for size in sizes):
        raise ArgumentError(f"Each of sizes={list(sizes)} must divide into {groups} groups.")
    return [_ungrouped(layout.crop_axis(grouped, axis + 1, a // groups, b // groups), axis) for a, b in ends]


def split(
    checkpoint: Checkpoint,
    pattern: str,
    into: str | Sequence[str],
    sizes: Sequence[int] | None = None,
    axis: int = 0,
    groups: int = 1,
) -> Checkpoint:
    listing, pieces = checkpoint.listing, []
    matched = wildcards.captures(listing, pattern)
    for row, captured in matched.items():
        with _about(listing.names[row]):
            array = listing.array(row)
            at = layout.normal_axis(axis, array.shape)
            if isinstance(into, str):
                count = array.shape[at] if sizes is None else len(sizes)
                names = [wildcards.fill(into, (*captured, str(number))) for number in range(count)]
            else:
                names = [wildcards.fill(name, captured) for name in into]
            parts = _cut(array, len(names), sizes, at, groups)
            if isinstance(into, str) and sizes is None:
                parts = [layout.reshape(part, array.shape[:at] + array.shape[at + 1 :]) for part in parts]
        pieces += [(row, name, part) for name, part in zip(names, parts, strict=True)]
    return _substituted(checkpoint, list(matched), pieces)


def concat(
    checkpoint: Checkpoint, parts: str | Sequence[str], into: str, axis: int = 0, stack: bool = False, groups: int = 1
) -> Checkpoint:
    listing, pieces, removed = checkpoint.listing, [], []
    for name, rows in _gathered(checkpoint, [parts] if isinstance(parts, str) else parts, into).items():
        arrays = [listing.array(row) for row in rows]
        with _about(name):
            if stack:
                joined = layout.stack(arrays, axis)
            elif groups == 1:
                joined = layout.concatenate(arrays, axis)
            else:
                at = max(layout.normal_axis(axis, array.shape) for array in arrays)
                joined = _ungrouped(layout.concatenate([_in_groups(a, at, groups) for a in arrays], at + 1), at)
        pieces.append((min(rows), name, joined))
        removed += rows
    return _substituted(checkpoint, removed, pieces)


def _gathered(checkpoint: Checkpoint, patterns: Sequence[str], into: str) -> dict[str, list[int]]:
    """The rows that make each new tensor. Wildcards beyond those of `into` run over its parts, in natural order."""
    if not patterns:
        raise ArgumentError("concat needs the names of the tensors to join.")
    listing, shared = _with_absent(checkpoint), str(into).count("*")
    by_pattern = []
    for pattern in patterns:
        members: dict[str, dict[str, int]] = {}
        for row, captured in wildcards.captures(listing, pattern).items():
            if row >= len(checkpoint.listing):
                raise ArgumentError(f"{listing.names[row]!r} is lost: {checkpoint.absent[listing.names[row]]}.")
            members.setdefault(wildcards.fill(into, captured[:shared]), {})[".".join(captured[shared:])] = row
        by_pattern.append(members)
    gathered = {}
    for name in dict.fromkeys(name for members in by_pattern for name in members):
        if lacking := [pattern for pattern, members in zip(patterns, by_pattern, strict=True) if name not in members]:
            raise ArgumentError(f"Cannot make {name!r}: its part {lacking[0]!r} is not in the store.")
        for members in by_pattern:
            _require_no_gap(name, list(members[name]))
        gathered[name] = [members[name][key] for members in by_pattern for key in natural_sorted(list(members[name]))]
    return gathered


def _require_no_gap(name: str, keys: Sequence[str]) -> None:
    if all(key.isdecimal() for key in keys):
        numbers = sorted(map(int, keys))
        if gaps := [low + 1 for low, high in pairwise(numbers) if high > low + 1]:
            raise ArgumentError(f"Cannot make {name!r}: part {gaps[0]} is not in the store. List the parts by name.")
