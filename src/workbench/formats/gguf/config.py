"""A GGUF model's settings, under the names that a Hugging Face `config.json` gives them."""

from typing import Any

import numpy as np

from workbench.core import limits
from workbench.core.listing import Listing
from workbench.formats.gguf.metadata import ARRAY, NUMBER_TYPES, TYPE_NAMES, Field, Metadata
from workbench.models.families import model_type_for
from workbench.models.gguf_keys import metadata_keys
from workbench.models.gguf_names import HEAD, TABLE


def model_config(metadata: Metadata, listing: Listing) -> dict[str, Any]:
    """Empty for a file that names no architecture, such as a later part of a split model."""
    architecture = metadata.get("general.architecture")
    if not isinstance(architecture, str):
        return {}
    keys = metadata_keys(architecture)
    stated = {name: plain_value(metadata.fields[key]) for name, key in keys.items() if key in metadata}
    config: dict[str, Any] = {"model_type": model_type_for(architecture)}
    config |= {name: value for name, value in stated.items() if value is not None}

    # What llama.cpp assumes where a key is absent.
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    if heads:
        config.setdefault("num_key_value_heads", heads)
    if isinstance(width, int) and isinstance(heads, int) and heads:
        config.setdefault("head_dim", width // heads)
    if (tokens := metadata.fields.get("tokenizer.ggml.tokens")) and tokens.count:
        config.setdefault("vocab_size", tokens.count)
    if TABLE in listing and len(shape := listing[TABLE].shape) == 2:
        config.setdefault("vocab_size", shape[0])
        if HEAD in listing or metadata.get("split.count", 1) in (0, 1):
            config["tie_word_embeddings"] = HEAD not in listing
    if isinstance(scaling := metadata.get(f"{architecture}.rope.scaling.type"), str) and scaling != "none":
        config["rope_scaling"] = {"rope_type": scaling}
        for name, key in (("factor", "factor"), ("original_max_position_embeddings", "original_context_length")):
            if field := metadata.fields.get(f"{architecture}.rope.scaling.{key}"):
                config["rope_scaling"][name] = plain_value(field)
    return config


def plain_value(field: Field) -> Any:
    """A number, or a list of one for each layer where they differ; None for anything else."""
    if field.type == ARRAY and field.item_type in NUMBER_TYPES and 0 < (field.count or 0) <= limits.CONFIG_REPEATS:
        return field.value[0] if len(set(field.value)) == 1 else field.value
    if TYPE_NAMES[field.type] == "float32":
        return float(str(np.float32(field.value)))  # 1e-05 as it was typed, not 9.99999974e-06
    return field.value if field.type in NUMBER_TYPES else None
