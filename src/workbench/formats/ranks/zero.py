"""DeepSpeed ZeRO. Each rank's `*_optim_states.pt` has a partition of the float32 weights, flat and with no names.

The `*_model_states.pt` file has their names and shapes in order, and the buffers and frozen parameters.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.casting.arrays import cast_array
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.dtypes import FLOAT32
from workbench.core.errors import FormatError, NotFoundError
from workbench.core.folders import Folder
from workbench.core.listing import Listing
from workbench.core.text import some
from workbench.core.tiles import Shape
from workbench.formats.lone_rank import ZERO_STATE, zero_rank_count
from workbench.formats.ranks import flat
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
from workbench.formats.ranks.slices import NO_AXES, Axes, Joined, join_slices, no_known_cut

_FILE = re.compile(r"(?P<prefix>(bf16_)?zero_pp_rank_)\d+_mp_rank_(?P<tensor>\d{2,4})_(?P<kind>optim|model)_states\.pt")
_OTHER_LAYOUTS = re.compile(r"layer_\d+.*model_states\.pt|exp(ert|p_rank)_\d+.*\.pt")
_SHAPE_KEY = re.compile(r"param_shapes\.(?P<group>\d{1,6})\.(?P<name>.+)", re.S)
# Where a rank keeps its flat weights, and the state of the optimiser that it wraps: in stages 1 and 2, and in 3.
_WEIGHTS = {False: f"{ZERO_STATE}single_partition_of_fp32_groups.", True: f"{ZERO_STATE}fp32_flat_groups."}
_SLOTS = {False: f"{ZERO_STATE}base_optimizer_state.state.", True: f"{ZERO_STATE}optimizer_state_dict.state."}
_BOOKKEEPING = ("module", "param_shapes", "frozen_param_", "shared_params", "buffer_names", "sparse_tensor_")


def _step_folder(folder: Folder) -> Folder:
    tag = latest_step(folder, "latest")
    return folder.subfolder(tag) if f"{tag}/" in folder.entries() else folder


def recognise_folder(folder: Folder) -> bool:
    return any(map(_FILE.fullmatch, _step_folder(folder).entries())) and not has_joined_weights(folder.entries())


def read_folder(folder: Folder, axes: Axes = NO_AXES) -> Checkpoint:
    folder = _step_folder(folder)
    if others := list(filter(_OTHER_LAYOUTS.fullmatch, folder.entries())):
        raise FormatError(
            f"{folder.name} has a file for each pipeline layer or expert ({some(others, 2)}), which is not supported. "
            "Convert it with DeepSpeed's ds_to_universal.py, or open one file to see what it holds."
        )
    files = RankFiles(folder)
    present = [found for found in map(_FILE.fullmatch, folder.entries()) if found]
    first = _Replica(files, present, 0)
    width = max(stated_count(first.model.metadata, "mp_world_size"), *(int(found["tensor"]) + 1 for found in present))
    replicas = [first, *(_Replica(files, present, rank) for rank in range(1, checked_count(width, folder)))]

    arrays, copies = _across(replicas, [replica.weights() for replica in replicas], axes)
    ties = {}
    for name, original in _under(first.model.metadata, "shared_params.").items():
        if isinstance(original, str) and original in arrays:
            arrays[name] = arrays[original]
            ties[name] = ties[original] = (folder.name, original)
    absent = {name: "DeepSpeed saved only its name" for name in first.placeholders() if name not in arrays}
    findings = files.findings()
    if absent:
        message = f"No rank has values for {some(absent)}. Older DeepSpeed versions do not save frozen parameters."
        findings += (Finding("error", next(iter(absent)), message),)
    metadata = {key: value for key, value in first.model.metadata.items() if not key.startswith(_BOOKKEEPING)}
    listing = Listing.of(arrays, "*_states.pt", ties)
    extra = ZeroOptimiser(tuple(replicas), dict(axes))
    joined = Checkpoint(listing, "deepspeed zero", metadata, findings=findings, absent=absent, extra=extra)
    return with_copies(joined, copies)


@dataclass(frozen=True)
class ZeroOptimiser:
    """The optimiser's state, which is partitioned as the weights are, and is joined only when asked for."""

    replicas: tuple["_Replica", ...]
    axes: Axes

    def listing(self) -> Listing:
        arrays: dict[str, LazyArray] = {}
        for slot in self.replicas[0].slot_names():
            joined = _across(self.replicas, [replica.slot(slot) for replica in self.replicas], self.axes)
            arrays |= {f"{name}.{slot}": array for name, array in joined.arrays.items()}
        return Listing.of(arrays, "*_optim_states.pt")


def _across(replicas: Sequence["_Replica"], arrays: Sequence[dict[str, LazyArray]], axes: Axes) -> Joined:
    """Join what each tensor-parallel rank has. DeepSpeed leaves that cutting to the model's own code."""
    parts = [Checkpoint(Listing.of(each), "deepspeed zero") for each in arrays]
    ranks = [Rank(replica.model_files[0], part) for replica, part in zip(replicas, parts, strict=True)]
    return join_slices(ranks, no_known_cut, axes)


def _under(mapping: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in mapping.items() if key.startswith(prefix)}


class _Replica:
    """The data-parallel ranks that hold one model between them, or one tensor-parallel slice of it."""

    def __init__(self, files: RankFiles, present: Sequence[re.Match[str]], tensor_rank: int) -> None:
        self._where, ending = files.folder.name, f"mp_rank_{tensor_rank:02}"
        mine = [found for found in present if found["kind"] == "optim" and int(found["tensor"]) == tensor_rank]
        if not mine:
            raise NotFoundError(
                f"{self._where} has no zero_pp_rank_*_{ending}_optim_states.pt. ZeRO keeps the weights in those files "
                "too: copy the files of every rank into the folder."
            )
        self._like = files.first([found.string for found in mine])
        self.is_stage_3 = bool(_under(self._like.listing.rows, _WEIGHTS[True]))
        count = checked_count(zero_rank_count(self._like.metadata), files.folder)
        names = [f"{mine[0]['prefix']}{rank}_{ending}_optim_states.pt" for rank in range(count)]
        if odd := sorted({found.string for found in mine}.difference(names)):
            raise FormatError(
                f"{mine[0].string} records {count} ranks, which leaves no place for {some(odd, 3)}. Keep only the "
                f"files of one save in {self._where}."
            )
        self._ranks = files.read(names)
        check_one_save(self._ranks, f"{_SLOTS[self.is_stage_3]}0.step")
        self.model_files = [f"{ending}_model_states.pt"]
        if self.is_stage_3:
            self.model_files = [f"zero_pp_rank_{rank}_{ending}_model_states.pt" for rank in range(count)]
        self.model = files.first(self.model_files)
        self._models = files.read(self.model_files)
        check_one_save(self._models, "global_steps")
        self._groups = self._parameter_groups()

    def _damaged(self, what: str) -> FormatError:
        return FormatError(
            f"The ZeRO files in {self._where} cannot be joined: {what}. If they come from different saves, copy the "
            "whole checkpoint again; otherwise try the zero_to_fp32.py that was saved with it."
        )

    def _shape(self, name: str, value: Any) -> Shape:
        if not isinstance(value, tuple | list) or not all(type(size) is int and size >= 0 for size in value):
            raise self._damaged(f"{name!r:.200} has no shape")
        return tuple(value)

    def _parameter_groups(self) -> list[dict[str, Shape]]:
        groups: dict[int, dict[str, Shape]] = {}
        for key, value in self.model.metadata.items():
            if found := _SHAPE_KEY.fullmatch(key):
                groups.setdefault(int(found["group"]), {})[found["name"]] = self._shape(key, value)
        if not groups:
            raise self._damaged(f"{self.model_files[0]} has no param_shapes to name the values")
        return [groups.get(number, {}) for number in range(max(groups) + 1)]

    def weights(self) -> dict[str, LazyArray]:
        """Every tensor of the model, but for the further names of tied ones and for `placeholders`."""
        listing, metadata = self.model.listing, self.model.metadata
        arrays = self._unflattened(_WEIGHTS[self.is_stage_3], "")
        for name, value in _under(metadata, "frozen_param_shapes.").items():
            if f"frozen_param_fragments.{name}" in listing:
                arrays[name] = self._frozen(name, self._shape(name, value))
        # The rest are buffers, and in stage 1 the frozen parameters.
        buffers = set(names) if isinstance(names := metadata.get("buffer_names"), list) else set()
        for name, row in _under(listing.rows, "module.").items():
            array = listing.array(row)
            if name in arrays or f"shared_params.{name}" in metadata:
                continue
            if name in buffers and array.dtype.name in ("float16", "bfloat16"):
                arrays[name] = cast_array(array, FLOAT32, name=name)  # as zero_to_fp32.py does
            elif name in buffers or array.size or not self.is_stage_3:
                arrays[name] = array
        return arrays

    def placeholders(self) -> list[str]:
        """In stage 3 the model's own state dict has an empty tensor for each parameter."""
        listing = self.model.listing
        return [name for name, row in _under(listing.rows, "module.").items() if not listing.params[row]]

    def _frozen(self, name: str, shape: Shape) -> LazyArray:
        key = f"frozen_param_fragments.{name}"
        like = self.model.listing[key]
        values = flat.Vector([self._partition(rank, key, like, like.size) for rank in self._models])
        if values.size < prod(shape):
            raise self._damaged(f"the ranks hold {values.size:,} of the {prod(shape):,} values of {name!r:.200}")
        return flat.shaped(values.runs(0, prod(shape)), shape, like.dtype)

    def slot_names(self) -> list[str]:
        """What the optimiser keeps for each value, such as exp_avg."""
        listing, slots = self._like.listing, _under(self._like.listing.rows, _SLOTS[self.is_stage_3])
        return list(dict.fromkeys(key.partition(".")[2] for key, row in slots.items() if len(listing.shapes[row]) == 1))

    def slot(self, name: str) -> dict[str, LazyArray]:
        return self._unflattened(_SLOTS[self.is_stage_3], f".{name}")

    def _partition(self, rank: Rank, key: str, like: LazyArray, size_if_lost: int) -> LazyArray:
        if rank.checkpoint is None:
            return UnreadableArray((size_if_lost,), like.dtype, rank.why_lost)
        if key not in rank.checkpoint.listing or rank.checkpoint.listing[key].dtype is not like.dtype:
            raise self._damaged(f"{rank.file} has no {like.dtype} {key}")
        return rank.checkpoint.listing[key]

    def _unflattened(self, prefix: str, suffix: str) -> dict[str, LazyArray]:
        """The parameters, from the vectors that each rank calls `prefix`, a number and `suffix`."""
        keys: list[str] = []
        while (key := f"{prefix}{len(keys)}{suffix}") in self._like.listing:
            keys.append(key)
        if not keys or (not self.is_stage_3 and len(keys) < len(self._groups)):
            raise self._damaged(f"they have no {key}")
        try:
            return self._cut_by_parameter(keys) if self.is_stage_3 else self._cut_by_group(keys)
        except flat.Misfit as error:
            raise self._damaged(str(error)) from None

    def _cut_by_parameter(self, keys: Sequence[str]) -> dict[str, LazyArray]:
        likes = {key: self._like.listing[key] for key in keys}
        vectors = [
            flat.Vector([self._partition(rank, key, like, like.size) for key, like in likes.items()])
            for rank in self._ranks
        ]
        return flat.from_shares(vectors, {name: shape for group in self._groups for name, shape in group.items()})

    def _cut_by_group(self, keys: Sequence[str]) -> dict[str, LazyArray]:
        arrays: dict[str, LazyArray] = {}
        ranks = len(self._ranks)
        for number, (key, shapes) in enumerate(zip(keys, self._groups, strict=False)):
            gaps = self._like.metadata.get(f"{ZERO_STATE}param_alignment_paddings.{number}") or [0] * len(shapes)
            if len(gaps := self._shape("the padding", gaps)) != len(shapes):
                raise flat.Misfit(f"group {number} has {len(shapes)} parameters, but padding for {len(gaps)}")
            size = flat.partition_size(sum(map(prod, shapes.values())) + sum(gaps), ranks)
            vector = flat.Vector([self._partition(rank, key, self._like.listing[key], size) for rank in self._ranks])
            arrays |= flat.from_sequence(vector, shapes, gaps, ranks)
        return arrays
