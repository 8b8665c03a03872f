"""The formats, in the order in which they are tried. Each module is imported when its turn comes."""

import importlib
from collections.abc import Iterator
from types import ModuleType

from workbench.core.folders import Folder
from workbench.formats.base import File

# Formats with a magic number come before those that are recognised by their structure.
FILE_FORMATS = ("safetensors", "gguf", "npy", "pytorch", "npz", "sbs", "ggla", "axmodel", "onnx", "flax")
FOLDER_FORMATS = ("torch_distributed", "orbax")


def _modules(names: tuple[str, ...]) -> Iterator[ModuleType]:
    return (importlib.import_module(f"workbench.formats.{name}") for name in names)


def format_of(file: File, among: tuple[str, ...] = FILE_FORMATS) -> ModuleType | None:
    return next((module for module in _modules(among) if module.recognise(file)), None)


def format_of_folder(folder: Folder) -> ModuleType | None:
    return next((module for module in _modules(FOLDER_FORMATS) if module.recognise_folder(folder)), None)
