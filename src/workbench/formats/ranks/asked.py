"""`wb.open(…, axes=)`: ranks that are joined along the axes that the user gives."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, NotFoundError
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.text import some
from workbench.formats import files, registry
from workbench.formats.lone_rank import numbered_like
from workbench.formats.model_folder import candidates_in
from workbench.formats.ranks.agreement import with_copies
from workbench.formats.ranks.files import Rank, findings_of
from workbench.formats.ranks.slices import Axes, join_slices, no_known_cut
from workbench.storage.files import File

_LAYOUTS = ("meta ranks", "megatron", "deepspeed zero")


def open_ranks(places: Sequence[File | Folder], axes: Axes) -> Checkpoint:
    """A folder of ranks, or files in the order of their ranks."""
    if not isinstance(axes, Mapping):
        raise ArgumentError(f'axes= takes a mapping such as {{"*.wo.weight": 1}}, not a {type(axes).__name__}.')
    if len(places) == 1 and isinstance(folder := places[0], Folder):
        if format := registry.format_of_folder(folder, map(registry.built_in, _LAYOUTS)):
            return files.with_config(replace(format.load_reader().read_folder(folder, axes), folder=folder))
        return files.with_config(_joined([File.inside(folder, name) for name in _rank_names(folder)], axes))
    given = [place for place in places if isinstance(place, File)]
    if len(given) < max(2, len(places)):
        raise ArgumentError("axes= joins ranks, so it needs their folder, or a list or glob of two or more files.")
    names = [file.name for file in given]
    if len(numbered := numbered_like(names[0], names)) == len(given):
        _check_none_missing(numbered)
        given = [given[names.index(name)] for name in numbered.values()]
    elif (numbered := _by_number(names)) and min(numbered) <= 1:
        _check_none_missing(numbered, first=min(numbered))
    return _joined(given, axes)


def _rank_names(folder: Folder) -> list[str]:
    names = candidates_in(folder, folder.entries())
    if not (numbered := _by_number(names)):
        raise ArgumentError(
            f"axes= joins ranks, but {folder.name} is not a folder of files that differ only in a rank's number. It "
            f"holds {some(names or folder.entries()) or 'nothing'}. Give a list of the files, in rank order."
        )
    _check_none_missing(numbered)
    return list(numbered.values())


def _by_number(names: Sequence[str]) -> dict[int, str]:
    """Names that differ only in one short number, as tp0.pt and tp1.pt do, in its order. Empty for any others."""
    pieces = [re.split(r"([0-9]+)", name) for name in names]
    if len(set(map(len, pieces))) != 1:
        return {}
    varying = [column for column in zip(*pieces, strict=True) if len(set(column)) > 1]
    if len(varying) != 1 or not all(re.fullmatch("[0-9]{1,5}", piece) for piece in varying[0]):
        return {}
    numbered = dict(sorted(zip(map(int, varying[0]), names, strict=True)))
    return numbered if len(numbered) == len(names) else {}


def _check_none_missing(numbered: Mapping[int, str], first: int = 0) -> None:
    if missing := [rank for rank in range(first, max(numbered)) if rank not in numbered]:
        raise NotFoundError(
            f"Rank {some(missing)} is missing beside {some(numbered.values(), 3)}. Give the files of every rank."
        )


def _joined(given: Sequence[File], axes: Axes) -> Checkpoint:
    parts = [files.read_file(file) for file in given]
    ranks = [Rank(file.source.name, part) for file, part in zip(given, parts, strict=True)]
    arrays, copies = join_slices(ranks, no_known_cut, axes)
    listing, first = Listing.of(arrays, f"{len(ranks)} ranks"), parts[0]
    joined = Checkpoint(listing, first.format, first.metadata, findings=findings_of(ranks), folder=first.folder)
    return with_copies(joined, copies)
