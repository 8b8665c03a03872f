"""Changing a checkpoint's config. A GGUF model has its config in its metadata, which changes with it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workbench.core.checkpoint import Baseline, Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.text import some
from workbench.formats.gguf.metadata import ARRAY, Metadata
from workbench.formats.gguf.writer import model_field
from workbench.models.config import TEXT_KEY, TIE_KEY, Config, text_part
from workbench.models.contradictions import has_loaders_config
from workbench.models.gguf_keys import metadata_keys

_NAMES_THE_MODEL = ("model_type", "architectures")
_ROPE = "rope_parameters"
_OLDER_ROPE_KEYS = frozenset({"rope_theta", "rope_scaling", "partial_rotary_factor"})


def with_config(checkpoint: Checkpoint, changes: Config) -> Checkpoint:
    """Do what `Store.with_config` describes."""
    config, checkpoint = checkpoint.config, replace(checkpoint, baseline=baseline_of(checkpoint))
    if gguf_metadata(checkpoint):
        known = metadata_keys(checkpoint.extra["general.architecture"])
        if unknown := [key for key in changes if key not in known and key != TIE_KEY]:
            raise ArgumentError(
                f"A GGUF model has no place for {some(unknown)}. with_config() sets {', '.join(known)}. "
                "Give any other key by GGUF's name, with save(path, metadata={key: value})."
            )
    if text := text_part(config):
        # The language model's settings go where its loader reads them.
        own_keys = text.keys() | _OLDER_ROPE_KEYS
        inner = {key: value for key, value in changes.items() if key in own_keys and key not in _NAMES_THE_MODEL}
        outer = {key: value for key, value in changes.items() if key in config or key not in inner or key == TIE_KEY}
        config, changes = _merged(config, {TEXT_KEY: inner}), outer
    return configured(checkpoint, _merged(config, changes))


def _merged(config: Config, changes: Config) -> dict[str, Any]:
    """A nested config, such as `vision_config`, keeps the settings that are not given. Any other value is replaced."""
    merged = dict(config)
    for key, value in _with_rope_in_place(config, changes).items():
        is_nested = key.endswith("_config") and isinstance(value, Mapping) and isinstance(config.get(key), Mapping)
        merged[key] = _merged(config[key], value) if is_nested else value
    return merged


def _with_rope_in_place(config: Config, changes: Config) -> Config:
    """transformers 5 keeps RoPE's settings in `rope_parameters`.

    Beside that, it would pass over a `rope_theta`, and forget the base on seeing a `rope_scaling`.
    """
    parameters = config.get(_ROPE)
    if not isinstance(parameters, Mapping) or _ROPE in changes or not changes.keys() & _OLDER_ROPE_KEYS:
        return changes
    if any(isinstance(value, Mapping) for value in parameters.values()):
        raise ArgumentError(
            f"This config has RoPE settings for each kind of layer ({some(parameters)}). Give them all, with "
            f"with_config({_ROPE}={{…}})."
        )
    if "rope_scaling" in changes:
        if not isinstance(scaling := changes["rope_scaling"] or {}, Mapping):
            raise ArgumentError(f"rope_scaling takes a mapping or None, not {scaling!r:.60}.")
        unscaled = {key: value for key, value in parameters.items() if key in _OLDER_ROPE_KEYS}
        parameters = {**unscaled, "rope_type": scaling.get("type", "default"), **scaling}
    moved = {key: changes[key] for key in changes.keys() & _OLDER_ROPE_KEYS - {"rope_scaling"}}
    # A key that the config has in both places must agree in both.
    others = {key: value for key, value in changes.items() if key not in _OLDER_ROPE_KEYS or key in config}
    if "rope_scaling" in others:
        others["rope_scaling"] = None
    return others | {_ROPE: {**parameters, **moved}}


def baseline_of(checkpoint: Checkpoint) -> Baseline | None:
    """The baseline that an edit of this checkpoint has; None where no loader builds a model from its config."""
    if not has_loaders_config(checkpoint):
        return None
    return checkpoint.baseline or Baseline(checkpoint.listing.outline, checkpoint.config)


def gguf_metadata(checkpoint: Checkpoint) -> Metadata | None:
    """The typed metadata of a GGUF model; None for any other checkpoint, and for a plain container."""
    extra = checkpoint.extra
    return extra if isinstance(extra, Metadata) and "general.architecture" in extra else None


def configured(checkpoint: Checkpoint, config: Config) -> Checkpoint:
    """The checkpoint with another config."""
    changed = replace(checkpoint, config=config)
    if (metadata := gguf_metadata(checkpoint)) is None:
        return changed
    keys = metadata_keys(metadata["general.architecture"])
    values = {key: config.get(name) for name, key in keys.items() if config.get(name) != checkpoint.config.get(name)}
    if "head_dim" in config and keys["head_dim"] in values:
        values[keys["head_dim"].replace("key_length", "value_length")] = config["head_dim"]
    return with_gguf_values(changed, values)


def with_gguf_values(checkpoint: Checkpoint, values: Mapping[str, Any]) -> Checkpoint:
    """A GGUF model with other values in its metadata. None removes a key."""
    fields = dict(checkpoint.extra.fields)
    for key, value in values.items():
        earlier = fields.get(key)
        if value is None:
            fields.pop(key, None)
        else:  # a size may be one number or one for each layer
            is_same_form = earlier is not None and isinstance(value, list) == (earlier.type == ARRAY)
            fields[key] = model_field(key, value, earlier if is_same_form else None)
    metadata = Metadata(fields)
    return replace(checkpoint, metadata=metadata, extra=metadata)
