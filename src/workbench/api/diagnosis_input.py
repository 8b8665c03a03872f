"""From whatever a user passes as `expected`, to what a checkpoint is held against."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workbench.analysis.diagnosis import expectation, hf_model
from workbench.analysis.diagnosis.expectation import Expected
from workbench.api.store import Store
from workbench.api.store import open as open_store
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, NotFoundError
from workbench.core.folders import Folder, read_json
from workbench.core.text import public_url
from workbench.formats.base import File
from workbench.formats.opening import locate


def as_found(given: Any) -> Checkpoint:
    if (
        isinstance(given, Mapping)
        and not isinstance(given, Store)
        and given
        and all(map(expectation.is_shape, given.values()))
    ):
        return expectation.without_values(expectation.from_shapes(given).shapes, "shapes", "The checkpoint")
    return open_store(given).checkpoint


def as_expected(given: Any, found: Checkpoint) -> Expected:
    if given is None:
        return _own_config(found)
    if isinstance(given, Store):
        return expectation.from_checkpoint(given.checkpoint, given.format == "torch module")
    if hasattr(given, "expected_shapes"):
        return expectation.from_shapes(given.expected_shapes(found), "the index")
    if hasattr(given, "model_type") and hasattr(given, "to_dict"):  # a transformers config
        return _from_settings(given.to_dict(), found, f"its {type(given).__name__}")
    if isinstance(given, Mapping):
        if any(isinstance(given.get(key), str) for key in ("model_type", "peft_type")):
            return _from_settings(given, found, "the given config")
        if any(map(expectation.is_shape, given.values())):
            return expectation.from_shapes(given)
    if isinstance(given, str | os.PathLike) and (expected := _config_at(given, found)):
        return expected
    checkpoint = open_store(given).checkpoint
    expected = expectation.from_checkpoint(checkpoint, checkpoint.format == "torch module")
    is_transformers = any(kind.__name__ == "PreTrainedModel" for kind in type(given).__mro__)
    return replace(expected, model=given) if is_transformers else expected


def _from_settings(config: Mapping[str, Any], found: Checkpoint, where: str) -> Expected:
    is_adapter = "peft_type" in config
    expected = (
        expectation.from_adapter_config(config, found) if is_adapter else hf_model.from_config(config, found, where)
    )
    return replace(expected, is_own=config == found.config)


def _config_at(path: str | os.PathLike[str], found: Checkpoint) -> Expected | None:
    """A config file, or a folder that has a config and no weights. None for anything else."""
    place, *others = locate(path)
    if others:
        return None
    if isinstance(place, File):
        config = read_json(place.source) if place.name.lower().endswith(".json") else {}
        if "weight_map" in config or not place.name.lower().endswith(".json"):
            return None
        if config and all(map(expectation.is_shape, config.values())):
            return expectation.from_shapes(config, public_url(os.fspath(path)))
        return _from_settings(config, found, public_url(os.fspath(path)))
    try:
        return expectation.from_checkpoint(open_store(path).checkpoint)
    except NotFoundError:
        if settings := place.read_json("config.json"):
            return _from_settings(settings, found, f"{public_url(os.fspath(path))}/config.json")
        raise


def _adapter_config(folder: Folder | None, found: Checkpoint) -> Mapping[str, Any] | None:
    is_adapter = any("lora_" in name for name in found.listing.names.tolist())
    return folder.read_json("adapter_config.json") if folder and is_adapter else None


def _own_config(found: Checkpoint) -> Expected:
    if config := _adapter_config(found.folder, found):
        return expectation.from_adapter_config(config, found)
    if not found.config:
        raise ArgumentError(
            f"{found.name} has no config.json beside it to be held against. Say what it should fit: a model, another "
            "checkpoint, a config.json or a mapping from name to shape."
        )
    return _from_settings(found.config, found, "its own config")
