"""Megatron's `torch` format: a folder for each tensor and pipeline rank, such as mp_rank_01_003/model_optim_rng.pt."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.copies import Copies
from workbench.core.errors import FormatError, NotFoundError
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.text import some
from workbench.formats.lone_rank import MEGATRON_SIZES
from workbench.formats.ranks.agreement import with_copies
from workbench.formats.ranks.files import (
    Rank,
    RankFiles,
    check_one_save,
    checked_count,
    has_joined_weights,
    latest_step,
    stated_count,
)
from workbench.formats.ranks.slices import NO_AXES, Axes, Joined, join_slices
from workbench.models.parallel import megatron_cut

_RANK_FOLDER = re.compile(r"mp_rank_(?P<tensor>\d{2,4})(_(?P<stage>\d{3})(_\d{3})?)?/")
_FILES = ("model_optim_rng.pt", "model_rng.pt")
_POINTER = "latest_checkpointed_iteration.txt"
_CHUNK = re.compile(r"model\d{0,4}\.")  # an interleaved pipeline gives each stage several: model0, model1
_LAYER = re.compile(r"(?P<stack>(.*?\.)??layers\.)(?P<number>\d{1,6})(?P<rest>\..*)")
_TOKEN_TABLE = re.compile(r"model\d{0,4}\.(.*\.)?word_embeddings\.weight")
_KEPT_METADATA = ("args.", "iteration", "checkpoint_version")


def _step_folder(folder: Folder) -> Folder:
    step = latest_step(folder, _POINTER)
    name = f"iter_{step:0>7}" if step.isdecimal() else step
    return folder.subfolder(name) if f"{name}/" in folder.entries() else folder


def _rank_folders(folder: Folder) -> list[re.Match[str]]:
    return [found for found in map(_RANK_FOLDER.fullmatch, folder.entries()) if found]


def recognise_folder(folder: Folder) -> bool:
    return bool(_rank_folders(_step_folder(folder))) and not has_joined_weights(folder.entries())


def read_folder(folder: Folder, axes: Axes = NO_AXES) -> Checkpoint:
    folder = _step_folder(folder)
    present, files = _rank_folders(folder), RankFiles(folder)
    file = next((name for name in _FILES if any(folder.find(found.string + name) for found in present)), _FILES[0])
    first = files.first([found.string + file for found in present])
    stages = [files.read(names) for names in _file_names(folder, present, file, first.metadata)]
    for number, ranks in enumerate(stages):
        if not any(rank.checkpoint for rank in ranks):
            raise NotFoundError(
                f"{folder.name} has no readable rank of pipeline stage {number}, so its layers cannot be listed: "
                f"{ranks[0].why_lost}."
            )
    check_one_save([rank for ranks in stages for rank in ranks], "iteration")

    version = first.metadata.get("checkpoint_version")
    known = partial(megatron_cut, version=version if isinstance(version, int | float) else 0)
    prefixes = {found[0] for name in first.listing.names.tolist() if (found := _CHUNK.match(name))}
    if not prefixes:
        raise FormatError(f'The ranks in {folder.name} have no "model" entry. Open one file to see what it holds.')
    chunks = [  # in the order of the layers: the first chunk of every stage, then the second
        join_slices([_weights(rank, prefix, first.metadata, number) for rank in ranks], known, axes)
        for prefix in sorted(prefixes, key=lambda prefix: (len(prefix), prefix))
        for number, ranks in enumerate(stages)
    ]
    metadata = {key: value for key, value in first.metadata.items() if key.startswith(_KEPT_METADATA)}
    arrays, copies = _in_sequence(chunks, folder)
    listing = Listing.of(arrays, f"mp_rank_*/{file}")
    joined = Checkpoint(listing, "megatron", metadata, findings=(*files.findings(), *_notes(first, file)))
    return with_copies(joined, [*copies, *_tied_tables(stages, first.metadata)])


def _file_names(
    folder: Folder, present: Sequence[re.Match[str]], file: str, metadata: Mapping[str, Any]
) -> list[list[str]]:
    """For each pipeline stage, the file of each tensor rank."""
    if stated_count(metadata, "args.expert_model_parallel_size") > 1:
        raise FormatError(
            f"{folder.name} spreads its experts over ranks, which is not supported. Load it in Megatron, and save it "
            "with --expert-model-parallel-size 1, or open one rank's file to see its slices."
        )
    highest = (max(int(found[kind] or 0) for found in present) for kind in ("tensor", "stage"))
    width, depth = (stated_count(metadata, key) or top + 1 for key, top in zip(MEGATRON_SIZES, highest, strict=True))
    checked_count(width * depth, folder)
    suffixes = [f"_{stage:03}" for stage in range(depth)] if depth > 1 or present[0]["stage"] else [""]
    names = [[f"mp_rank_{rank:02}{suffix}/" for rank in range(width)] for suffix in suffixes]
    if odd := sorted({found.string for found in present}.difference(*names)):
        raise FormatError(
            f"{folder.name} was saved by {width} tensor x {depth} pipeline ranks, but also holds {some(odd)}. "
            "Keep only the ranks of one save in the folder."
        )
    return [[name + file for name in stage] for stage in names]


def _tied_heads(metadata: Mapping[str, Any], stage: int) -> list[str]:
    """The last stage keeps its own copy of a tied token table, which the whole model does not have."""
    names = ["word_embeddings_for_head.weight"]
    if stage > 0 and metadata.get("args.untie_embeddings_and_output_weights") is False:
        names.append("output_layer.weight")
    return names


def _tied_tables(stages: Sequence[Sequence[Rank]], metadata: Mapping[str, Any]) -> list[Copies]:
    """Each slice of the token table with that copy of it: all that the first and the last stage have in common."""
    copies, heads = [], _tied_heads(metadata, len(stages) - 1)
    for first, last in zip(stages[0], stages[-1], strict=True):
        if not (first.checkpoint and last.checkpoint):
            continue
        start, end = first.checkpoint.listing, last.checkpoint.listing
        table = next(filter(_TOKEN_TABLE.fullmatch, start.rows), None)
        head = next((name for name in end.rows if name.partition(".")[2] in heads), None)
        if table and head:
            copies += Copies.of(table.partition(".")[2], {first.file: start[table], last.file: end[head]})
    return copies


def _weights(rank: Rank, prefix: str, metadata: Mapping[str, Any], stage: int) -> Rank:
    """A rank with only the weights of one chunk, under the names that they have in the model."""
    if rank.checkpoint is None:
        return rank
    listing, copies = rank.checkpoint.listing, _tied_heads(metadata, stage)
    names = {name.removeprefix(prefix): row for name, row in listing.rows.items() if name.startswith(prefix)}
    kept = {name: row for name, row in names.items() if name not in copies and "._extra_state" not in name}
    return rank._replace(checkpoint=replace(rank.checkpoint, listing=listing.take(list(kept.values())).renamed(kept)))


def _in_sequence(chunks: Sequence[Joined], folder: Folder) -> Joined:
    """The chunks as one model. Each counts its layers from 0, so they are numbered on from the chunk before."""
    arrays: dict[str, LazyArray] = {}
    depths: Counter[str] = Counter()  # by stack
    copies = []
    for chunk, its_copies in chunks:
        layers = {name: found for name in chunk if (found := _LAYER.fullmatch(name))}
        offsets = {found["stack"]: depths[found["stack"]] for found in layers.values() if int(found["number"]) == 0}
        new_names = {}
        for name, array in chunk.items():
            if found := layers.get(name):
                number = int(found["number"]) + offsets.get(found["stack"], 0)
                depths[found["stack"]] = max(depths[found["stack"]], number + 1)
                name = new_names[found.string] = f"{found['stack']}{number}{found['rest']}"
            if name in arrays and "embedding." not in name:  # a decoder's first stage has the encoder's tables too
                raise FormatError(
                    f"Several pipeline stages in {folder.name} hold {name!r:.200}, and nothing records how they "
                    "follow each other. Open one rank's file to see what it holds."
                )
            arrays.setdefault(name, array)
        copies += [each._replace(name=new_names.get(each.name, each.name)) for each in its_copies]
    return Joined(arrays, copies)


def _notes(first: Checkpoint, file: str) -> list[Finding]:
    notes: list[Finding] = []
    if not all(stated_count(first.metadata, key) for key in MEGATRON_SIZES):
        message = "The files do not record how many ranks there were, so the last ones may be missing unnoticed."
        notes.append(Finding("note", file, message))
    if others := [name for name in first.listing.names.tolist() if not _CHUNK.match(name) or "._extra_state" in name]:
        notes.append(Finding("note", file, f"Left out, as each rank's own training state: {some(others, 3)}."))
    return notes
