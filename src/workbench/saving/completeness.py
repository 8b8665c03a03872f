"""Whether a save would pass a part of a model off as the whole. Loaders fill what is missing at random, or abort.

A part comes about by accident, as when a shard is missing, or on purpose, through `select` and `drop`.
"""

import re
from dataclasses import replace

import numpy as np

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, UnreadableError
from workbench.core.listing import repeated
from workbench.core.names import NameParts, factorize, natural_sorted
from workbench.core.text import plural, some
from workbench.formats.gguf.metadata import Metadata
from workbench.formats.gguf.writer import GgufWriter
from workbench.models import hints, layer_names
from workbench.models.blocks import FOLDED, find_blocks, fold_lists
from workbench.models.config import LAYERS_KEYS, stated_size
from workbench.models.contradictions import is_stray
from workbench.models.departures import is_switched
from workbench.models.parts import (
    ADAPTER,
    CAUSAL_MASK,
    DERIVED_BUFFER,
    DRAFT_LAYERS,
    is_side_copy,
    is_training_state,
)
from workbench.saving import side_files, streaming
from workbench.saving.loader_files import CONFIG
from workbench.saving.options import SaveOptions
from workbench.saving.target import Target

_PARTIAL = "pass partial=True (--partial on the command line)"


def to_save(checkpoint: Checkpoint, target: Target, options: SaveOptions) -> tuple[Checkpoint, list[str]]:
    """What may be written, with notes on what it lacks. Without `partial`, a part that would look whole is refused."""
    lost_rows = streaming.unwritable_rows(checkpoint.listing) if checkpoint.errors else []
    is_model = target.is_folder or target.writer is GgufWriter or joins_a_config(target)
    is_excerpt = checkpoint.is_selection and not is_model and not options.max_shard_size
    losses = _losses(checkpoint, lost_rows, is_excerpt)
    left_out = _left_out(checkpoint) if _describes_model(checkpoint, target) else []
    needed = _needed(checkpoint, left_out, target) if left_out else []

    if losses and not options.partial:
        raise _incomplete(checkpoint, losses[0])
    if needed and not options.partial:
        description = "metadata" if target.writer is GgufWriter else "config"
        raise ArgumentError(
            f"The store leaves out {plural(len(needed), 'tensor')} of the model ({some(needed, 3)}), but would be "
            f"saved with the {description} of the whole, so a loader would fail or fill them at random. Save it as "
            f"one file that no loader takes for the model, such as part.safetensors, or {_PARTIAL}."
        )

    notes = [f"Incomplete: {loss}" for loss in losses]
    if left_out:
        notes.append(
            f"Left out: {plural(len(left_out), 'tensor')} ({some(left_out, 3)}). Load the result as a model that does "
            "without them."
        )
    if lost_rows:
        kept = np.ones(len(checkpoint.listing), bool)
        kept[lost_rows] = False
        checkpoint = replace(checkpoint, listing=checkpoint.listing.take(kept))
    return checkpoint, notes


def require_no_losses(checkpoint: Checkpoint) -> None:
    """The first check of `to_save`, for a translation that would otherwise only say which tensors it misses."""
    if losses := _losses(checkpoint, lost_rows=[], is_excerpt=False):
        raise _incomplete(checkpoint, losses[0])


def _incomplete(checkpoint: Checkpoint, loss: str) -> UnreadableError:
    return UnreadableError(
        f"{checkpoint.title} is incomplete, and once saved it would look whole. {loss} To save what is there, "
        f"{_PARTIAL}."
    )


def require_complete(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that has lost tensors by accident, for the conversions that take no `partial`."""
    if losses := _losses(checkpoint, lost_rows=[], is_excerpt=False):
        raise UnreadableError(
            f"{checkpoint.title} is incomplete, and once converted it would look whole. {losses[0]} If the model needs "
            "none of what is missing, convert a copy made with store.save(folder, partial=True)."
        )


def _losses(checkpoint: Checkpoint, lost_rows: list[int], is_excerpt: bool) -> list[str]:
    """A sentence on each way in which tensors are missing by accident. An excerpt answers only for what it lists."""
    listing, losses = checkpoint.listing, []
    absent = dict(checkpoint.absent)
    if not is_excerpt:
        for removal in checkpoint.removals:
            absent |= {name: why for name, why in removal.absent.items() if name not in listing}
        losses += [f"{gap.subject}: {gap.message}" for gap in checkpoint.gaps]
    if absent:
        losses.append(f"It lacks {plural(len(absent), 'tensor')} ({some(absent, 3)}): {next(iter(absent.values()))}.")
    if lost_rows:
        losses.append(
            f"The values of {plural(len(lost_rows), 'tensor')} ({some(listing.names[lost_rows], 3)}) cannot be read: "
            f"{listing.unreadable[lost_rows[0]]}. drop() leaves such tensors out."
        )
    return losses


def joins_a_config(target: Target) -> bool:
    """Whether the target is the file that transformers reads for a config.json that is there already."""
    return target.path.name in ("model.safetensors", "pytorch_model.bin") and (target.folder / CONFIG).is_file()


def _describes_model(checkpoint: Checkpoint, target: Target) -> bool:
    """Whether the save writes something from which a loader builds the whole model."""
    if target.writer is GgufWriter:
        return isinstance(checkpoint.extra, Metadata) and stated_size(checkpoint.config, *LAYERS_KEYS) is not None
    if joins_a_config(target):
        return True
    return target.is_folder and bool(checkpoint.config) and checkpoint.format not in side_files.OWN_CONFIG


def _left_out(checkpoint: Checkpoint) -> list[str]:
    """The names that were removed on purpose and have not come back, nor live on in a tensor tied to them."""
    listing, opened = checkpoint.listing, checkpoint.opened
    names = {name for removal in checkpoint.removals for name in removal.names.tolist()}
    if names and opened is not None:
        ties = set(listing.ties) - {None}
        names -= {name for name, tie in zip(opened.names, opened.ties, strict=True) if tie in ties}
    return natural_sorted(list(names.difference(listing.names.tolist()))) if names else []


def _needed(checkpoint: Checkpoint, left_out: list[str], target: Target) -> list[str]:
    """Those of `left_out` that belong to the model's body, as far as names and the config tell."""
    # Shapes are not known for what has gone, so the lists in a name are folded by its words alone.
    names = [*left_out, *checkpoint.listing.names.tolist()]
    parts = NameParts(names)
    modules, layers = fold_lists(parts), find_blocks(parts, repeated((), len(names))).layers[: len(left_out)]
    numbers, distinct = factorize(modules[: len(left_out)])
    stacked = (module for module in set(modules) if FOLDED in module)
    roots = {_root(module) for module in stacked}

    def is_body(module: str) -> bool:
        if _is_spare(module, target) or is_switched(module, checkpoint) or is_stray(module, checkpoint):
            return False
        # A head with a name of its own, such as `regressor`, lies beside the module that holds the blocks.
        if _root(module) in roots or _root(module) in layer_names.UNET_ENDS:
            return True
        return hints.is_table(module) or hints.is_norm(module) or bool(DERIVED_BUFFER.search(module))

    is_needed = np.array([is_body(module) for module in distinct], bool)[numbers]
    if count := stated_size(checkpoint.config, *LAYERS_KEYS):
        is_needed &= layers < count.value
    return [name for name, needed in zip(left_out, is_needed, strict=True) if needed]


def _is_spare(module: str, target: Target) -> bool:
    """Whether the model's body runs without this."""
    before_block = module.partition(FOLDED)[0]
    if hints.is_any_head(before_block) or DRAFT_LAYERS.search(before_block):
        return True
    if is_training_state(module) or is_side_copy(module) or ADAPTER.search(module):
        return True
    # llama.cpp's files hold no spare buffer: without rope_freqs, it computes something else.
    return target.writer is not GgufWriter and bool(DERIVED_BUFFER.search(module) or CAUSAL_MASK.search(module))


def _root(name: str) -> str:
    return re.split(r"[./]", name, maxsplit=1)[0]
