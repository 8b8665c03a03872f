"""Saving a store: its options, and the steps from its checkpoint to a plan."""

import os
from dataclasses import replace
from functools import partial

import pandas as pd

from workbench.core import dtypes
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import DType
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, some
from workbench.formats.writing import Writer
from workbench.quantised.detection import detect
from workbench.quantised.guard import require_whole_modules
from workbench.saving import completeness, saved_metadata, sdcpp, shards, side_files, streaming, translating, writing
from workbench.saving.folder_plan import add_folder
from workbench.saving.llama_cpp import quantizing
from workbench.saving.loadable import require_loadable
from workbench.saving.options import PLAIN, SaveOptions
from workbench.saving.plan import LeftOut, SavePlan
from workbench.saving.target import SAFETENSORS, Target, resolve_target
from workbench.storage.atomic import PathLike

_DEQUANTISE = "They belong to quantised weights. Call dequantize() first, or pass --dequantize on the command line."
_WIDER = {  # the narrowest dtypes of each kind that hold every value of those that a format lacks
    "bool": ("int8",),
    "int": ("int16", "int32", "int64"),
    "complex": ("complex64",),
}


def save(checkpoint: Checkpoint, path: PathLike, options: SaveOptions, executor: ExecutorLike = None) -> Checkpoint:
    """Do what `Store.save` describes, and open the result."""
    target = resolve_target(path, options.format)
    check_options(options, target)
    make_plan = partial(plan_save, checkpoint, target, options, executor)
    written = writing.write(target, make_plan, writing.open_written, options.overwrite, executor)
    return replace(written, name=os.fspath(path))


def check_options(options: SaveOptions, target: Target) -> None:
    """Raise for arguments that are wrong whatever the store holds."""
    profile = options.profile
    if profile not in (None, PLAIN, sdcpp.PROFILE):
        raise ArgumentError(f'profile= takes "{PLAIN}" or "{sdcpp.PROFILE}", not {profile!r:.60}.')
    if profile == sdcpp.PROFILE and target.format != SAFETENSORS:
        raise ArgumentError(f'profile="{profile}" is for safetensors files, and the target is {target.format.name}.')
    if options.quantize is not None:
        quantizing.check_options(options, target)
    _shard_bytes(target, options)
    saved_metadata.check_request(options.metadata, target.format)


def plan_save(checkpoint: Checkpoint, target: Target, options: SaveOptions, executor: ExecutorLike = None) -> SavePlan:
    """Translate the checkpoint for its loader, refuse what cannot be saved, and lay out the files."""
    require_loadable(checkpoint, target, options)
    translated = translating.for_loader(checkpoint, target, options, executor)
    checkpoint, notes_on_missing = completeness.to_save(translated.checkpoint, target, options)
    listing = checkpoint.listing
    require_whole_modules(checkpoint)
    streaming.require_writable(listing)
    _check_dtypes(checkpoint, target.writer(checkpoint), target.format.name)

    plan = SavePlan(target, side_files.own_files(checkpoint), tensors=translated.checkpoint.listing)
    plan.notes += [*translated.notes, *notes_on_missing]
    plan.warnings += translated.warnings
    if not listing.counted.all() and not target.writer.keeps_ties:
        tied = listing.names[~listing.counted]
        plan.notes.append(f"Tied to another tensor, and written as a copy of it: {some(tied, 3)}.")

    checkpoint, keys_left_out = saved_metadata.with_saved_metadata(checkpoint, target.writer, options.metadata)
    plan.left_out += [LeftOut("metadata", key) for key in (*translated.keys_left_out, *keys_left_out)]
    plan.metadata = checkpoint.metadata

    shard_bytes = _shard_bytes(target, options)
    if target.is_folder:
        add_folder(plan, checkpoint, shard_bytes, keeps_private=options.metadata is True)
    else:
        plan.add_weights(target.path.name, checkpoint, shard_bytes)
    if options.quantize is not None:
        quantizing.add_step(plan, options.quantize)
    return plan


def _shard_bytes(target: Target, options: SaveOptions) -> int | None:
    if options.max_shard_size is None:
        return shards.FOLDER_SHARD_BYTES if target.is_folder and options.profile != sdcpp.PROFILE else None
    if not target.writer.can_shard:
        raise ArgumentError(f"max_shard_size= is for safetensors and GGUF, and the target is {target.format.name}.")
    return shards.parse_size(options.max_shard_size)


def _check_dtypes(checkpoint: Checkpoint, writer: Writer, format: str) -> None:
    listing = checkpoint.listing
    for dtype in pd.unique(listing.dtypes):
        if not writer.can_name(dtype):
            names = listing.names[listing.dtypes == dtype]
            is_packed = (packing := detect(checkpoint)) and packing.is_member[listing.rows[names[0]]]
            way_out = _DEQUANTISE if is_packed else _way_out(dtype, names[0], writer)
            raise ArgumentError(
                f"The {format} format has no {dtype}, the dtype of {plural(len(names), 'tensor')} "
                f"({some(names, 3)}). {way_out}"
            )
        if (ragged := (listing.dtypes == dtype) & (listing.params % dtype.block_values != 0)).any():
            raise ArgumentError(
                f"{listing.names[ragged][0]!r} has {listing.params[ragged][0]:,} values of {dtype}, which do not "
                'fill whole bytes. Cast it to "float8_e4m3fn".'
            )


def _way_out(dtype: DType, name: str, writer: Writer) -> str:
    if dtype.is_floating:
        other = " Or save as .gguf, which keeps the blocks." if dtype.kind == "block" and dtype.gguf else ""
        return f'Use cast("float32") first, which changes no value, or cast("float16") for a smaller file.{other}'
    choices = [wider for wider in map(dtypes.get, _WIDER.get(dtype.kind, ())) if writer.can_name(wider)]
    if not choices:
        return "Drop such tensors, or save in another format."
    wider = next((wider for wider in choices if wider.bits > dtype.bits), choices[-1])
    return f'Cast such tensors to {wider}, by name: cast({{{name!r}: "{wider}"}}).'
