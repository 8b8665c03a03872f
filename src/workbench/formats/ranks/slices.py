"""Joining the slices of tensor-parallel ranks, and asking for the axes that are not known."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from workbench.core import layout
from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.copies import Copies
from workbench.core.errors import ArgumentError, FormatError
from workbench.core.listing import Listing
from workbench.core.text import plural, shape_text, some
from workbench.core.tiles import Shape
from workbench.formats.ranks.files import Rank
from workbench.models.parallel import Cut
from workbench.names import patterns

KnownCut = Callable[[str, Mapping[str, Shape]], Cut | None]  # from a name, and the shapes of one rank's tensors
Axes = Mapping[str, Any]  # `wb.open`'s axes=
NO_AXES: Axes = {}
_BLOCK_NUMBER = re.compile(r"(?<![^./])\d+(?![^./])")
HOW_TO_GIVE_AXES = (
    "0 for a slice of the rows, 1 for the columns, None for a whole copy on every rank, or (0, 2) for rows that hold "
    "two things end to end, such as gate and up"
)


class Joined(NamedTuple):
    arrays: dict[str, LazyArray]
    copies: list[Copies]  # what several ranks hold alike, and is read from the first


def no_known_cut(name: str, shapes: Mapping[str, Shape]) -> None:
    """For a trainer whose way of cutting tensors is not known."""


def _is_whole_number(value: Any) -> bool:
    return type(value) is int


def _given_cut(pattern: str, value: Any) -> Cut:
    if value is None or _is_whole_number(value):
        return Cut(value)
    if isinstance(value, tuple | list) and len(value) == 2 and _is_whole_number(value[0]):
        axis, parts = value
        if _is_whole_number(parts) and 0 < parts <= 1 << 16:
            return Cut(axis, (1,) * parts)
        if isinstance(parts, tuple | list) and parts and all(_is_whole_number(part) and part > 0 for part in parts):
            return Cut(axis, tuple(parts))
    raise ArgumentError(f"axes= gives {value!r:.60} for {pattern!r:.100}. Give {HOW_TO_GIVE_AXES}.")


def _cuts(listing: Listing, known: KnownCut, axes: Axes, ranks: int) -> dict[str, Cut]:
    names = listing.names.tolist()
    cuts: dict[str, Cut] = {}
    for pattern, value in axes.items():
        cut = _given_cut(pattern, value)
        for row in patterns.find(listing, pattern, shell=True):
            cuts.setdefault(names[row], cut)
    shapes = dict(zip(names, listing.shapes.tolist(), strict=True))
    for name in shapes.keys() - cuts.keys():
        if found := (known(name, shapes) if shapes[name] else Cut(None)):
            cuts[name] = found
    if unknown := {_BLOCK_NUMBER.sub("*", name): shapes[name] for name in names if name not in cuts}:
        kinds = some((f"{pattern} {shape_text(shape)}" for pattern, shape in unknown.items()), 12)
        raise ArgumentError(
            f"Nothing records how the {ranks} ranks share {plural(len(names) - len(cuts), 'tensor')}: {kinds}. Say it "
            f"with wb.open(…, axes={{{next(iter(unknown))!r:.200}: 0, …}}): {HOW_TO_GIVE_AXES}."
        )
    return cuts


def join_slices(ranks: Sequence[Rank], known: KnownCut, axes: Axes) -> Joined:
    """Each tensor from its slices. At least one of the ranks must have been read."""
    listings = {rank.file: rank.checkpoint.listing for rank in ranks if rank.checkpoint}
    first_file, first = next(iter(listings.items()))
    if len(ranks) == 1:
        return Joined({name: first.array(row) for name, row in first.rows.items()}, [])
    for file, listing in listings.items():
        if odd := sorted(listing.rows.keys() ^ first.rows.keys()):
            raise FormatError(
                f"{first_file} and {file} should hold slices of the same tensors, but only one has {some(odd, 3)}. "
                "Put only the ranks of one save together, or open one file to see what it holds."
            )
    cuts, joined, copies = _cuts(first, known, axes, len(ranks)), {}, []
    asked = {first.names[row] for pattern in axes for row in patterns.find(first, pattern, shell=True)}
    for name, row in first.rows.items():
        like = first.array(row)
        if cuts[name].axis is None:
            _require_one_shape(name, listings, "the same", "Give its axis in axes=.")
            by_file = {file: listing[name] for file, listing in listings.items()}
            joined[name] = next((copy for copy in by_file.values() if not copy.why_unreadable), like)
            copies += Copies.of(name, by_file)
            continue
        if name not in asked:  # the known trainers cut evenly
            _require_one_shape(name, listings, "an equal slice of", "Put only the ranks of one model together.")
        slices = [
            listings[rank.file][name] if rank.checkpoint else UnreadableArray(like.shape, like.dtype, rank.why_lost)
            for rank in ranks
        ]
        try:
            joined[name] = _joined(slices, cuts[name])
        except ArgumentError as error:
            raise ArgumentError(f"The ranks' slices of {name!r:.200} cannot be joined. {error}") from None
        if (count := cuts[name].copies) > 1:
            held = [(rank.file, array) for rank, array in zip(ranks, slices, strict=True)]
            for start in range(0, len(held), count):
                copies += Copies.of(name, dict(held[start : start + count]))
    return Joined(joined, copies)


def _require_one_shape(name: str, listings: Mapping[str, Listing], what: str, way_out: str) -> None:
    shapes = {listing.shapes[listing.rows[name]]: file for file, listing in listings.items()}
    if len(shapes) > 1:
        found = some(f"{shape_text(shape)} in {file}" for shape, file in shapes.items())
        raise FormatError(f"Every rank should hold {what} {name!r:.200}, but it is {found}. {way_out}")


def _joined(slices: Sequence[LazyArray], cut: Cut) -> LazyArray:
    assert cut.axis is not None
    axis = layout.normal_axis(cut.axis, slices[0].shape)
    if len({len(array.shape) for array in slices}) > 1:
        raise ArgumentError("They have different numbers of axes.")
    parts = [_parts(array, axis, cut.parts) for array in slices[:: cut.copies]]
    return layout.concatenate([array for same_part in zip(*parts, strict=True) for array in same_part], axis)


def _parts(array: LazyArray, axis: int, shares: Sequence[int]) -> list[LazyArray]:
    unit, rest = divmod(array.shape[axis], sum(shares))
    if rest:
        raise ArgumentError(f"Axis {axis} of {shape_text(array.shape)} does not divide into {sum(shares)} shares.")
    edges = accumulate(shares, initial=0)
    return [layout.crop_axis(array, axis, unit * start, unit * stop) for start, stop in pairwise(edges)]
