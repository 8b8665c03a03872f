"""Which metadata a save writes. A training run records its arguments, keys and paths beside its weights."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.secrets import holds_secret
from workbench.core.text import some
from workbench.formats.base import Format
from workbench.formats.comfy_metadata import COMFY_KEY
from workbench.formats.gguf.metadata import Metadata, peek
from workbench.formats.gguf.writer import GgufWriter, model_field
from workbench.formats.numpy.writer import NpzWriter
from workbench.formats.pytorch.writer import PytorchWriter
from workbench.formats.writing import Writer, own_keys
from workbench.quantised import detect

Request = bool | Mapping[str, Any] | None  # save's metadata=

# Their metadata is a header that travels with the weights already. That of any other format stays behind.
_HEADER_FORMATS = frozenset({"safetensors", "gguf", "npz", "ggla"})
# Top-level keys which show that a mapping is a loaded training checkpoint, and was not written by hand.
_TRAINING_TREE = re.compile(
    r"((\w+_)?state_dict|optimizer\w*|opt_state|hyper_parameters|hparams|((train|training|model)_)?args)($|[./])"
)
_PLAIN_VALUES = (str, bytes, int, float, list, tuple, type(None), os.PathLike)
# The framework, a diffusers LoRA's alphas, and ComfyUI's quantised layers.
_LOADER_KEYS = ("format", "lora_adapter_metadata", COMFY_KEY)
_TORCH_QUANTISATION = ("q_scheme", "q_scale", "q_zero_point", "q_axis")
# llama.cpp chooses some tokenizers' rules by general.name.
_GGUF_DESCRIPTION = re.compile(
    r"quantize\..*|general\.(?!(architecture|type|name|alignment|file_type|quantization_version)$|sampling\.).*|[^.]*"
)


def private_keys(checkpoint: Checkpoint) -> frozenset[str]:
    """The keys that a save leaves behind unless it is asked for them."""
    if checkpoint.private_keys is not None:
        return checkpoint.private_keys
    metadata = checkpoint.metadata
    if not metadata or _HEADER_FORMATS.issuperset(checkpoint.format.split(" + ")):
        return frozenset()
    if checkpoint.format != "memory" or any(map(_TRAINING_TREE.match, (*metadata, *checkpoint.listing.names))):
        return frozenset(metadata)
    return frozenset(
        key
        for key, value in metadata.items()
        if not isinstance(value, _PLAIN_VALUES) or (re.search("[./]", key) and holds_secret(key, value))
    )


def check_request(request: Request, format: Format) -> None:
    if not isinstance(request, bool | Mapping | None):
        raise ArgumentError(f"metadata= takes True, False or a mapping, not a {type(request).__name__}.")
    if isinstance(request, Mapping) and (odd := [key for key in request if not isinstance(key, str)]):
        raise ArgumentError(f"The keys of metadata= must be strings, and {odd[0]!r:.60} is not.")
    if request and not format.load_writer().holds_metadata:
        raise ArgumentError(f"The {format.name} format has no place for metadata=. Save as .safetensors or .npz.")


def with_saved_metadata(checkpoint: Checkpoint, writer: type[Writer], request: Request) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with the metadata that the file will have, and the keys that stay behind."""
    keys = own_keys(checkpoint.metadata)
    given = request if isinstance(request, Mapping) else {}
    gguf = checkpoint.extra if isinstance(checkpoint.extra, Metadata) else None
    stays_gguf = gguf is not None and writer is GgufWriter
    private = private_keys(checkpoint)
    if writer is PytorchWriter and (needed := [key for key in keys if _gives_meaning(key, checkpoint)]):
        raise ArgumentError(
            f"A state dict has no place for {some(needed, 3)}, without which the values mean nothing. Save as "
            ".safetensors, which keeps them as metadata."
        )

    def is_written(key: str) -> bool:
        if not writer.holds_metadata:
            return False
        if request is True or _is_needed(key, checkpoint) or (stays_gguf and not _GGUF_DESCRIPTION.fullmatch(key)):
            return True
        if gguf is not None and writer is NpzWriter and key.startswith("tokenizer."):
            return False  # a vocabulary does not fit a zip's comment
        return request is None and key not in private

    written = dict.fromkeys(filter(is_written, keys))
    left_out = [key for key in keys if key not in written and key not in given]
    if gguf is None or not stays_gguf:
        return replace(checkpoint, metadata={key: checkpoint.metadata[key] for key in written} | dict(given)), left_out
    fields = {key: field for key, field in gguf.fields.items() if key in written or key in given}
    fields |= {key: model_field(key, value, gguf.fields.get(key)) for key, value in given.items()}
    metadata = Metadata(fields)
    return replace(checkpoint, metadata=metadata, extra=metadata), left_out


def _is_needed(key: str, checkpoint: Checkpoint) -> bool:
    """Whether a loader, or the meaning of a tensor's values, depends on the key."""
    return (key in _LOADER_KEYS and key not in private_keys(checkpoint)) or _gives_meaning(key, checkpoint)


def _gives_meaning(key: str, checkpoint: Checkpoint) -> bool:
    if key == COMFY_KEY:
        packing = detect(checkpoint)
        return packing is not None and any(group.layout.in_comfy_metadata for group in packing.found)
    tensor, _, last = key.rpartition(".")
    if last == "shape":  # of a sparse tensor
        return f"{tensor}.values" in checkpoint.listing
    return last in _TORCH_QUANTISATION and tensor in checkpoint.listing


def secret_keys(metadata: Mapping[str, Any]) -> list[str]:
    return [key for key in metadata if holds_secret(key, peek(metadata, key))]
