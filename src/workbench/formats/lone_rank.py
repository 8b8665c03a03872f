"""Telling that a file is one rank's, so that it does not pass for the whole model."""

import re
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

from workbench.core.checkpoint import Checkpoint, Finding, Gap
from workbench.core.errors import FormatError
from workbench.core.folders import Folder
from workbench.core.limits import SHARDS
from workbench.core.listing import Listing
from workbench.core.text import some
from workbench.core.tiles import Shape
from workbench.models.parallel import META_TELLTALES, meta_rank_count
from workbench.storage.files import File

META_FILE = re.compile(r"consolidated\.(?P<rank>\d\d)(?P<suffix>\.pth?)")
_META_NAME = re.compile(r"consolidated\.(?P<rank>\d\d)(?P<suffix>\..+)")  # also once converted to another format
_WRAPPERS = ("", "model.", "module.", "state_dict.")
MEGATRON_SIZES = ("args.tensor_model_parallel_size", "args.pipeline_model_parallel_size")
ZERO_STATE = "optimizer_state_dict."
RANK_IN_NAME = re.compile(r"(?:rank[-_]?|^consolidated\.(?=\d\d\.)|^shard-(?=\d+-model-))(?P<rank>\d{1,5})(?!\d)")


def meta_params(folder: Folder | None) -> Mapping[str, Any]:
    params = (folder.read_json("params.json") if folder else None) or {}
    return inner if isinstance(inner := params.get("model"), dict) else params


def meta_shapes(listing: Listing) -> dict[str, Shape]:
    """The shapes that show how many ranks share a model of Meta's, by their names without a wrapper's key."""
    found = ((name, listing.rows.get(key + name)) for key in reversed(_WRAPPERS) for name in META_TELLTALES)
    return {name: listing.shapes[row] for name, row in found if row is not None}


def _count(value: Any) -> int:
    return value if type(value) is int and value > 0 else 1


def zero_rank_count(metadata: Mapping[str, Any]) -> int:
    """How many data-parallel ranks an `*_optim_states.pt` records. Stages 1 and 2 give a count for each group."""
    counts = metadata.get(f"{ZERO_STATE}partition_count")
    return max(map(_count, counts), default=1) if isinstance(counts, list) else _count(counts)


def numbered_like(name: str, entries: Sequence[str]) -> dict[int, str]:
    """By rank, the names that differ from `name` only in its rank."""
    if not (found := RANK_IN_NAME.search(name)):
        return {}
    before, after = re.escape(name[: found.start("rank")]), re.escape(name[found.end("rank") :])
    pattern = re.compile(rf"{before}(\d{{1,5}}){after}")
    return dict(sorted((int(match[1]), match.string) for match in map(pattern.fullmatch, entries) if match))


def lone_rank_findings(file: File, checkpoint: Checkpoint) -> list[Finding]:
    """A gap, if the file holds only a slice of its model."""
    if (checkpoint.format == "pytorch" or _META_NAME.fullmatch(file.name)) and (found := _meta_rank(file, checkpoint)):
        return [found]
    if checkpoint.format == "pytorch":
        metadata = checkpoint.metadata
        if (count := prod(_count(metadata.get(key)) for key in MEGATRON_SIZES)) > 1 and _is_megatron(metadata):
            return [_gap(file, f"one of {count:,} Megatron ranks", "the folder that holds mp_rank_*")]
        is_stage_3 = "ds_version" in metadata and _has_placeholders(checkpoint)
        if f"{ZERO_STATE}partition_count" in metadata or is_stage_3 or _count(metadata.get("mp_world_size")) > 1:
            return [_gap(file, "one rank of a DeepSpeed run", "its folder")]
        if "ds_version" in metadata:
            return []  # in stages 1 and 2, mp_rank_00_model_states.pt has the whole model
    if not checkpoint.gaps and RANK_IN_NAME.search(file.name) and file.folder:
        siblings = numbered_like(file.name, file.folder.entries())
        if 0 in siblings and len(siblings) > 1:  # a LoRA's rank is never 0
            return [_gap(file, f"named like one of {len(siblings)} ranks", "its folder")]
    return []


def _is_megatron(metadata: Mapping[str, Any]) -> bool:
    """Converted models keep the arguments of the run that they came from, but not its counter."""
    return "iteration" in metadata or "checkpoint_version" in metadata


def _has_placeholders(checkpoint: Checkpoint) -> bool:
    listing = checkpoint.listing
    return any(name.startswith("module.") for name in listing.names[listing.params == 0].tolist())


def _gap(file: File, what: str, whole: str) -> Gap:
    return Gap("note", file.name, f"This file is {what}, with only that rank's slices. Open {whole} to join them.")


def _meta_rank(file: File, checkpoint: Checkpoint) -> Finding | None:
    shapes, found = meta_shapes(checkpoint.listing), _META_NAME.fullmatch(file.name)
    if not found and meta_rank_count(shapes, {}) is None:
        return None
    try:
        params = meta_params(file.folder)
    except FormatError:
        params = {}  # it was not asked for
    count = meta_rank_count(shapes, params)
    if count is None and found and int(found["rank"]):
        return _gap(file, f"named like rank {int(found['rank'])} of several", "the folder with all of them")
    if count is None or not 1 < count <= SHARDS:
        return None
    if found and file.folder and not file.folder.remote:
        names = (f"consolidated.{rank:02}{found['suffix']}" for rank in range(count))
        entries = set(file.folder.entries())
        if missing := [name for name in names if name not in entries]:
            message = (
                f"This file has the slices of one of {count} ranks, and its folder lacks {some(missing, 8)}. Copy the "
                "files of every rank into it, and open the folder."
            )
            return Gap("warning", file.name, message)
    return _gap(file, f"one of {count} tensor-parallel ranks", "its folder")
