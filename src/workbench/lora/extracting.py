"""An adapter from the difference of two models: a truncated SVD of each matrix, and the other changes kept whole."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise

import numpy as np

from workbench.core import layout, limits
from workbench.core.arrays import LazyArray, MappedArray, MemoryArray
from workbench.core.casting.arrays import cast_array
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import FLOAT32, FLOAT64, DType
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.tiles import Box
from workbench.core.types import Array
from workbench.lora.comparing import Models, line_up
from workbench.lora.dialects import peft
from workbench.lora.fitting import is_conv1d
from workbench.lora.form import Extraction, Kind, Lora, Loss, Outside, Update, unstack
from workbench.measures import singular
from workbench.models import hints
from workbench.models.experts import DOWN, ROUTERS, STACKS
from workbench.models.roles import LOOKUP_TABLES, Role, role_of

_LEAVES_OF_A_LAYER = {"weight", "bias"}


def extract(base: Checkpoint, tuned: Checkpoint, rank: int, executor: ExecutorLike) -> Lora:
    rank = layout.whole_number(rank, "The rank")
    if not 1 <= rank <= limits.LORA_RANK:
        raise ArgumentError(f"The rank must be from 1 to {limits.LORA_RANK:,}, not {rank:,}.")
    models = line_up(base, tuned)
    kinds = {name: kind for name in models.before if (kind := _kind_of(name, models))}
    updates, losses = _factors(models, kinds, rank, executor)
    if not updates:
        raise ArgumentError(
            f"No linear layer differs between {base.title} and {tuned.title}, so there is no adapter to extract. "
            "wb.diff(base, tuned) shows what does."
        )
    outside = _changes_outside(models, [name for name in models.after.rows if name not in kinds], executor)
    whole, copied = _kept_whole(models, [name for name, each in outside.items() if each.is_kept], updates)
    settings = {
        "modules_to_save": copied,
        "bias": "all" if any(name.endswith(".base_layer.bias") for name in whole) else "none",
    }
    has_conv1d = any(is_conv1d(name, models.after) for name in kinds)
    draft = Lora(base, "peft", updates, whole, settings, fan_in_fan_out=has_conv1d)
    # Read back from its saved form, so that it is in every way the adapter that a save gives.
    export = peft.export(draft)
    checkpoint = Checkpoint(
        Listing.of(export.tensors), "memory", name=f"{tuned.name or 'tuned'} - {base.name or 'base'}"
    )
    return replace(
        peft.read(checkpoint, export.config or {}, True),
        notes=tuple(models.notes),
        extraction=Extraction(losses, outside),
        side_sources=models.sources,
    )


def _kind_of(name: str, models: Models) -> Kind | None:
    """What kind of update PEFT can give this tensor, if any."""
    array, ends = models.after[name], models.ends
    if array.shape != models.before[name].shape or not array.dtype.is_floating or not array.size:
        return None
    module, _, leaf = name.rpartition(".")
    if len(array.shape) == 3 and leaf in STACKS and module.endswith(".experts"):
        return "experts" if name not in models.transposed_stacks else None
    if len(array.shape) != 2 or leaf != "weight" or not module:
        return None
    if role_of(name) in (*LOOKUP_TABLES, Role.HEAD) and ends:
        # An update to one side of a tie would not reach the other.
        if not models.has_plain_ends or name not in (ends.table, ends.head):
            return None
        return "embedding" if name == ends.table else "linear"
    # torch's MultiheadAttention reads the weight of its out_proj, and never calls it.
    is_bypassed = f"{module.rpartition('.')[0]}.in_proj_weight" in models.after
    # PEFT would wrap a table wrongly, or not at all.
    return None if hints.may_be_looked_up(name) or is_bypassed else "linear"


def _is_router(module: str, models: Models) -> bool:
    """A router is no linear layer in transformers 5, so PEFT adapts its parameter."""
    parent, _, last = module.rpartition(".")
    return last in ROUTERS and f"{parent}.experts.{DOWN}" in models.after


def _subtract(after: DType, before: DType, new: Array, old: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.subtract(after.values(new), before.values(old), dtype=np.float64)


def _change(name: str, models: Models) -> LazyArray:
    after, before = models.after[name], models.before[name]
    return MappedArray(partial(_subtract, after.dtype, before.dtype), FLOAT64, after, before)


def _factor_pair(rank: int, change: LazyArray) -> tuple[Array, Array, Loss]:
    """A and B, each with the square roots of the singular values."""
    found = singular.truncate(change, rank)
    roots = np.sqrt(found.values)
    a, b = (factor.astype(np.float32, order="C") for factor in (roots[:, None] * found.right, found.left * roots))
    return a, b, Loss(found.norm, found.error)


def _factors(
    models: Models, kinds: Mapping[str, Kind], rank: int, executor: ExecutorLike
) -> tuple[dict[str, Update], dict[str, Loss]]:
    """An update for each matrix or stack that changed, and what that loses."""
    matrices = {}
    for name, kind in kinds.items():
        change = _change(name, models)
        is_transposed = kind == "embedding" or is_conv1d(name, models.after)
        matrices[name] = (
            unstack(change) if kind == "experts" else [layout.transpose(change) if is_transposed else change]
        )
    every = [matrix for group in matrices.values() for matrix in group]
    found = iter(singular.scan_matrices(every, partial(_factor_pair, rank), executor, "Extracting"))
    updates, losses = {}, {}
    for name, kind in kinds.items():
        all_a, all_b, each_loss = zip(*islice(found, len(matrices[name])), strict=True)
        loss = Loss(*np.linalg.norm(each_loss, axis=0))
        if not np.isfinite(loss.change):
            raise ArgumentError(f"{name!r:.300} has a NaN or an infinity in one of the models. check() finds it.")
        if not loss.change:
            continue
        module = name.removesuffix(".weight")
        a, b = (MemoryArray(np.stack(each) if kind == "experts" else each[0]) for each in (all_a, all_b))
        is_parameter = kind == "experts" or _is_router(module, models)
        updates[module] = Update(a, b, 1.0, kind, parameter=name.rpartition(".")[2] if is_parameter else None)
        losses[module] = loss
    return updates, losses


def _squared_change(job: Job, box: Box) -> float:
    after, before = (array.values(box) for array in job.arrays)
    with np.errstate(all="ignore"):
        return float(
            np.square(
                np.subtract(after, before, dtype=np.float64), where=after != before, out=np.zeros(after.shape)
            ).sum()
        )


def _changes_outside(models: Models, names: list[str], executor: ExecutorLike) -> dict[str, Outside]:
    """Each of `names` that changed, grew or is new, and each tensor that the tuned model lacks."""
    after, before = models.after, models.before
    alike = [name for name in names if name in before and before[name].shape == after[name].shape]
    jobs = [Job((after[name], before[name])) for name in alike]
    squares = dict(
        zip(alike, scan(jobs, _squared_change, operator.add, executor=executor, label="Comparing"), strict=True)
    )
    outside = {}
    for name in names:
        if name not in squares:
            outside[name] = Outside("resized" if name in before else "new", after[name].shape, np.nan)
        elif square := squares[name]:
            outside[name] = Outside("changed", after[name].shape, np.sqrt(square))
    return outside | {name: Outside("absent", array.shape, np.nan) for name, array in models.absent.items()}


def _kept_whole(
    models: Models, changed: list[str], updates: Mapping[str, Update]
) -> tuple[dict[str, LazyArray], list[str]]:
    """The tensors to keep as they are, under PEFT's names, and the layers among them that PEFT is to copy.

    PEFT loads any other tensor into the base's own parameter, which keeps a tie.
    """
    after, copyable = models.after, _plain_layers(models.after)
    whole: dict[str, LazyArray] = {}
    copied: set[str] = set()
    for name in changed:
        module, _, leaf = name.rpartition(".")
        if module in copyable and module not in updates and not models.may_be_tied(name):
            copied.add(module)
            whole |= {other: after[other] for other in (f"{module}.weight", f"{module}.bias") if other in after}
        else:
            # Each adapted parameter wraps its module once more.
            wraps = (module in updates) + sum(f"{module}.{stack}" in updates for stack in STACKS)
            whole[module + ".base_layer" * wraps + name.removeprefix(module) if module else leaf] = after[name]
    decoded = {
        name: cast_array(array, FLOAT32, name=name) for name, array in whole.items() if array.dtype.kind == "block"
    }
    return whole | decoded, sorted(copied)


def _plain_layers(listing: Listing) -> set[str]:
    """The modules that hold only a weight or a bias, and that PEFT, which goes by endings, takes for no other."""
    contents: dict[str, set[str]] = {}
    for name in listing.rows:
        while "." in name:
            name, _, last = name.rpartition(".")
            contents.setdefault(name, set()).add(last)
    backwards = sorted(module[::-1] for module in contents)
    ambiguous = {first[::-1] for first, second in pairwise(backwards) if second.startswith(first)}
    return {module for module, leaves in contents.items() if leaves <= _LEAVES_OF_A_LAYER} - ambiguous
