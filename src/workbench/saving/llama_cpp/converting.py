"""Whole models: a Hugging Face checkpoint as llama.cpp wants it, and a GGUF one as transformers does."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.arrays import MemoryArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.folders import MemoryFolder
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.formats.gguf.config import plain_value
from workbench.formats.gguf.metadata import STRING, Metadata
from workbench.formats.gguf.writer import model_field
from workbench.formats.writing import to_json
from workbench.models.config import TIE_KEY
from workbench.models.gguf_names import HEAD
from workbench.quantised.detection import detect
from workbench.saving.llama_cpp import rope, tensors, tokenizer_writing
from workbench.saving.llama_cpp.settings import CannotConvertError, Settings, family_for, hugging_face_config
from workbench.saving.llama_cpp.tokenizer_reading import read_vocabulary
from workbench.saving.llama_cpp.vocabulary import Vocabulary

PLAIN_WAY_OUT = 'profile="plain" (--profile plain) writes the tensors as they are, for no loader in particular.'


@contextmanager
def _explained(checkpoint: Checkpoint, result: str) -> Iterator[None]:
    try:
        yield
    except CannotConvertError as error:
        raise ArgumentError(f"{checkpoint.title} cannot be saved as {result}: {error} {PLAIN_WAY_OUT}") from None


def to_gguf(checkpoint: Checkpoint, partial: bool, executor: ExecutorLike) -> tuple[Checkpoint, list[str], list[str]]:
    """The model under GGUF's names and metadata, notes on the conversion, and warnings of other token ids."""
    with _explained(checkpoint, "a model for llama.cpp"):
        settings = Settings(checkpoint.config)
        if detect(checkpoint):
            raise CannotConvertError(
                "its weights are packed in a scheme that llama.cpp does not read. Use dequantize() first "
                "(--dequantize on the command line)."
            )
        rotary = rope.for_gguf(settings)
        own_keys = settings.metadata() | rotary.metadata
        arrays = {name: MemoryArray(values) for name, values in rotary.tensors.items()}
        listing = Listing.of({**arrays, **tensors.for_gguf(checkpoint.listing, settings, partial, executor)})
        opened_shapes = set((checkpoint.opened or checkpoint.listing).shapes)
        was_resized = (settings.vocabulary, settings.hidden) not in opened_shapes
        vocabulary = read_vocabulary(checkpoint.folder, checkpoint.config, settings.vocabulary, was_resized)

    architecture = settings.gguf.architecture
    values = {"general.architecture": architecture, "general.type": "model"}
    values |= {f"{architecture}.{key}": value for key, value in own_keys.items()} | vocabulary.metadata()
    metadata = Metadata({key: model_field(key, value, None) for key, value in values.items()})
    notes = [f"Converted for llama.cpp, as its {architecture} architecture, with the tokenizer."]
    if settings.context < settings.positions:
        notes.append(
            f"llama.cpp cannot slide this model's window, so the context is set to the window's "
            f"{settings.context:,} tokens, not {settings.positions:,}. Up to there it computes the same."
        )
    converted = replace(_with_listing(checkpoint, listing), metadata=metadata, extra=metadata)
    return converted, [*notes, *rotary.notes], vocabulary.notes


def to_hugging_face(checkpoint: Checkpoint, partial: bool) -> tuple[Checkpoint, list[str]]:
    """The model under transformers' names, in a folder of side files that exist only in memory."""
    metadata, listing = checkpoint.extra, checkpoint.listing
    with _explained(checkpoint, "a model for transformers"):
        if (kind := metadata.get("general.type", "model")) != "model":
            raise CannotConvertError(
                f"it holds no model, but is of type {kind!r:.60}. For an adapter, see wb.lora.open."
            )
        arrays = {name: listing[name] for name in listing.names.tolist()}
        divisors = {name: arrays.pop(name).values().astype(np.float32) for name in rope.TENSORS if name in arrays}
        _require_rope_tensors(checkpoint, partial)
        config = _config(checkpoint, divisors)
        settings = Settings(config)
        rope.for_gguf(settings)  # refuses a scaling that the family cannot have
        translated = Listing.of(tensors.for_hugging_face(arrays, settings, partial))
        try:
            vocabulary = Vocabulary.from_metadata(metadata)
            tokenizer = tokenizer_writing.tokenizer_json(vocabulary)
        except CannotConvertError:
            raise
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise CannotConvertError(f"its tokenizer's metadata is not sound ({error}).") from None

    ids: dict[str, Any] = {f"{role}_token_id": vocabulary.roles.get(role) for role in ("bos", "eos", "pad")}
    files = {
        "tokenizer.json": tokenizer,
        "tokenizer_config.json": to_json(tokenizer_writing.tokenizer_config(vocabulary), 2).encode(),
        "generation_config.json": to_json(ids | {"eos_token_id": vocabulary.stops}, 2).encode(),
    }
    notes = [f"Converted for transformers, as a {settings.conversion.class_name}, with its config and tokenizer."]
    if any(dtype.kind == "block" for dtype in set(listing.dtypes)):
        notes.append('Quantised blocks are written as float32, which changes no value. cast("bfloat16") halves that.')
    converted = replace(
        _with_listing(checkpoint, translated),
        format="safetensors",
        config=config | ids | {"torch_dtype": "float32"},  # the save makes the dtype true
        folder=MemoryFolder(checkpoint.name, files),
        metadata={},
        extra=None,
    )
    return converted, notes


def _require_rope_tensors(checkpoint: Checkpoint, partial: bool) -> None:
    """No key of the metadata would miss them."""
    removed = {name for removal in checkpoint.removals for name in removal.names.tolist()}
    lost = [name for name in rope.TENSORS if name in removed and name not in checkpoint.listing]
    if lost and not partial:
        raise CannotConvertError(f"it is only a part of a model, without {lost[0]}. Keep that tensor.")


def _config(checkpoint: Checkpoint, divisors: dict[str, Any]) -> dict[str, Any]:
    metadata, listing = checkpoint.extra, checkpoint.listing
    architecture = metadata["general.architecture"]
    own_keys = {
        key.removeprefix(f"{architecture}."): field.value if field.type == STRING else plain_value(field)
        for key, field in metadata.fields.items()
        if key.startswith(f"{architecture}.")
    }
    family = family_for(architecture, checkpoint.config)
    assert family.conversion
    config = hugging_face_config(family, checkpoint.config, own_keys)
    config |= rope.for_config(family, config, own_keys, divisors)
    config |= {key: f"blk.0.{modules[0]}.bias" in listing for key, modules in family.conversion.biased_if.items()}
    return config | {TIE_KEY: bool(checkpoint.config.get(TIE_KEY)) and HEAD not in listing}


def _with_listing(checkpoint: Checkpoint, listing: Listing) -> Checkpoint:
    """What `select` and `drop` removed has been weighed against what the model needs, so only losses are kept."""
    removals = tuple(removal._replace(names=removal.names[:0]) for removal in checkpoint.removals)
    opened = checkpoint.opened or checkpoint.listing
    return replace(checkpoint, listing=listing, opened=opened, removals=removals, selected_from=None)
