"""From a store's checkpoint to the one that the target's loader wants. This comes before any file is planned."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, some
from workbench.formats.gguf.metadata import Metadata
from workbench.formats.gguf.writer import field_of
from workbench.formats.writing import own_keys
from workbench.models.config import VOCABULARY_KEYS, size_of
from workbench.models.families import family_of
from workbench.models.gguf_names import has_gguf_names
from workbench.saving import completeness, saved_metadata, sdcpp
from workbench.saving.llama_cpp import converting
from workbench.saving.llama_cpp.dtypes import runnable_listing
from workbench.saving.loader_files import CONFIG
from workbench.saving.options import PLAIN, SaveOptions
from workbench.saving.side_files import OWN_CONFIG
from workbench.saving.target import Target

_OTHER_NAMING = ("sbs", "flax", "orbax", "onnx", "hdf5", "keras", "tensorflow", "tflite")
# Names that Flax, Keras and ONNX exporters give. transformers passes over them, and fills the model at random.
_FOREIGN_NAME = re.compile(r"/|^onnx::|^val_\d+$|_quantized$|\.(kernel|embedding)$")
_NOT_TRANSLATED = "No name, layout or config is translated, so from_pretrained cannot load this folder as it is."


class Translated(NamedTuple):
    checkpoint: Checkpoint
    notes: Sequence[str] = ()  # on how it differs from the store, for the preview
    keys_left_out: Sequence[str] = ()  # of the store's metadata
    warnings: Sequence[str] = ()  # such as on texts for which the loader's tokenizer gives other ids


def for_loader(checkpoint: Checkpoint, target: Target, options: SaveOptions, executor: ExecutorLike) -> Translated:
    if options.profile == PLAIN:
        is_foreign = target.is_folder and checkpoint.format in ("gguf", *_OTHER_NAMING)
        return Translated(checkpoint, [_NOT_TRANSLATED] if is_foreign else [])
    if options.profile == sdcpp.PROFILE:
        listing, warnings = sdcpp.loadable_listing(checkpoint, executor)
        return Translated(replace(checkpoint, listing=listing), warnings=warnings)
    if target.format.name == "gguf":
        return _for_llama_cpp(checkpoint, options, executor)
    if target.is_folder:
        return _for_transformers(checkpoint, options)
    return Translated(checkpoint)


def converts_to_gguf(checkpoint: Checkpoint) -> bool:
    """Whether a Hugging Face config describes a model that reads tokens. For others, GGUF is only a container."""
    config = checkpoint.config
    has_tokens = size_of(config, *VOCABULARY_KEYS) is not None or family_of(config).gguf is not None
    return "model_type" in config and has_tokens and not isinstance(checkpoint.extra, Metadata)


def _for_llama_cpp(checkpoint: Checkpoint, options: SaveOptions, executor: ExecutorLike) -> Translated:
    translated = Translated(checkpoint)
    for finding in checkpoint.damage:
        if finding.subject == CONFIG and not checkpoint.config:  # it would pass for a store with no model
            raise ArgumentError(f"llama.cpp needs the config. {finding.message} {converting.PLAIN_WAY_OUT}")
    if converts_to_gguf(checkpoint):
        if not options.partial:
            completeness.require_no_losses(checkpoint)
        converted, notes, warnings = converting.to_gguf(checkpoint, options.partial, executor)
        converted, left_out = _with_own_metadata(converted, checkpoint, options)
        translated = Translated(converted, notes, left_out, warnings)
    listing, recast = runnable_listing(translated.checkpoint)
    if not recast:
        return translated
    tensors = f"{plural(len(recast), 'tensor')} ({some(recast, 3)})"
    note = f"Written in a dtype that llama.cpp can compute with, not the store's: {tensors}."
    runnable = replace(translated.checkpoint, listing=listing)
    return translated._replace(checkpoint=runnable, notes=[*translated.notes, note])


def _with_own_metadata(converted: Checkpoint, source: Checkpoint, options: SaveOptions) -> tuple[Checkpoint, list[str]]:
    """Add the source's metadata, and give the keys that stay behind. None may pass for a key of llama.cpp's."""
    fields = converted.extra.fields
    reserved = ("general.", "tokenizer.", "split.", f"{fields['general.architecture'].value}.")
    keys = [key for key in own_keys(source.metadata) if key != "format"]  # that names a framework
    private = saved_metadata.private_keys(source)
    wanted = (key for key in keys if options.metadata is True or (options.metadata is None and key not in private))
    added = {key: field_of(source.metadata[key]) for key in wanted if key and not key.startswith(reserved)}
    metadata = Metadata(fields | added)
    converted = replace(converted, metadata=metadata, extra=metadata, private_keys=frozenset())
    return converted, [key for key in keys if key not in added]


def _for_transformers(checkpoint: Checkpoint, options: SaveOptions) -> Translated:
    if isinstance(checkpoint.extra, Metadata) and checkpoint.config and has_gguf_names(checkpoint.listing.names):
        if not options.partial:
            completeness.require_no_losses(checkpoint)
        return Translated(*converting.to_hugging_face(checkpoint, options.partial))
    if checkpoint.format in _OTHER_NAMING:
        _require_translated_names(checkpoint)
    return Translated(checkpoint, [_NOT_TRANSLATED] if checkpoint.format in OWN_CONFIG else [])


def _require_translated_names(checkpoint: Checkpoint) -> None:
    names = checkpoint.listing.names.tolist()
    foreign = list(filter(_FOREIGN_NAME.search, names))
    is_as_opened = all(name in (checkpoint.opened or checkpoint.listing) for name in names)
    if foreign or is_as_opened:
        raise ArgumentError(
            f"{checkpoint.title} has {checkpoint.format} names ({some(foreign or names, 3)}), so from_pretrained would "
            "fill the model with random weights. Translate them with wb.diagnose(store, model).repair(), or save to a "
            f".safetensors file, which has no config. {converting.PLAIN_WAY_OUT}"
        )
