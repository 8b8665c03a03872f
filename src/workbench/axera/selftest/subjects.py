"""The models that a self-test is given."""

import os
import posixpath
from dataclasses import dataclass
from typing import Any

from workbench import quantised
from workbench.axera.cpu.architecture import Architecture
from workbench.axera.cpu.layers import Recipe
from workbench.axera.device.device import Device
from workbench.axera.device.transfer import DeviceFolder, DevicePath
from workbench.axera.layer_files import LAYER_FILE
from workbench.axera.layout import Layout
from workbench.axera.model import CompiledModel
from workbench.axera.runtime.runtime import open as open_compiled
from workbench.core.errors import ArgumentError, FormatError
from workbench.core.sources import FileSource
from workbench.core.text import shape_text
from workbench.models.families import by_model_type
from workbench.storage.files import File
from workbench.store.store import Store
from workbench.store.store import open as open_store

SAMPLE = "/opt/data/npu/models/mobilenetv2.axmodel"  # AXERA's board images come with it
ONLY_FILE = "the file"  # how a report names a model that is no folder


@dataclass(frozen=True)
class Subject:
    """One .axmodel, or a runtime folder. `label` and the keys of `models` stand for names that may be private."""

    label: str
    compiled: str  # as it was given
    models: dict[str, CompiledModel]
    layout: Layout | None
    source: Store | None = None
    recipes: tuple[Recipe, ...] = ()  # how each of the source's layers computes

    @classmethod
    def find(cls, device: Device, number: int, compiled: str, source: Any = None) -> "Subject":
        """Whatever is wrong with the files themselves is raised here, so that it is not blamed on the device."""
        label = f"model {number}"
        found = _on_device(device, compiled) if isinstance(compiled, DevicePath) else _on_this_machine(compiled)
        if isinstance(found, CompiledModel):
            if source is not None:
                raise ArgumentError(f"Only a runtime folder can be held against a source, and {compiled} is one file.")
            layout, models = None, {ONLY_FILE: found}
        else:
            layout, files = found, {f"layer {index}": file for index, file in enumerate(found.layers())}
            models = {name: CompiledModel(file) for name, file in (files | {"the post model": layout.post()}).items()}
            layout.embeddings()
            layout.windows()
            named = LAYER_FILE.fullmatch(files["layer 0"].name)
            if family := named and by_model_type(named["prefix"]).name:
                label += f" ({family})"
        if damaged := [model for model in models.values() if model.is_damaged]:
            raise FormatError(f"{damaged[0].source.name}: {damaged[0].check()['message'].iloc[0]}")
        if layout is None or source is None:
            return cls(label, compiled, models, layout)
        store = open_store(source)
        architecture = Architecture(quantised.unpacked(store.checkpoint))
        built, given = (
            (layout.layer_count, layout.embeddings().shape),
            (architecture.count, architecture.embeddings.shape),
        )
        if built != given:
            raise ArgumentError(
                f"{compiled} has {built[0]} layers and embeddings of {shape_text(built[1])}, but its source has "
                f"{given[0]} and {shape_text(given[1])}. Give the model that it was compiled from."
            )
        return cls(label, compiled, models, layout, store, tuple(recipe for recipe, _ in architecture.layers))

    def place(self, device: Device) -> dict[str, DevicePath]:
        """Each model's path on the device, once it is there."""
        sources = {name: model.source for name, model in self.models.items()}
        return {
            name: device.upload(source.path) if isinstance(source, FileSource) else DevicePath(source.name)
            for name, source in sources.items()
        }


def has_file(device: Device, path: str) -> bool:
    return device._link.call("size", path=path)["size"] is not None


def _on_device(device: Device, path: DevicePath) -> CompiledModel | Layout:
    if not has_file(device, path):
        return Layout.find(DeviceFolder(device._link, path))
    folder, name = posixpath.split(path)
    return CompiledModel(File.inside(DeviceFolder(device._link, folder), name))


def _on_this_machine(path: str) -> CompiledModel | Layout:
    if "://" in os.fspath(path):
        raise ArgumentError(f"{path} is on a server. Download it, and name the copy.")
    opened = open_compiled(path)
    return opened if isinstance(opened, CompiledModel) else opened.layout
