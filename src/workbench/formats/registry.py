"""Every format: ours, and those that other packages add through the entry point `workbench.formats`.

Looking for entry points reads the metadata of every installed package, so it waits until none of ours will do.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import WorkbenchError, warn
from workbench.core.folders import Folder
from workbench.formats.base import File, Format

ENTRY_POINT = "workbench.formats"
FORMAT_KEY = "workbench.format"  # in a file's metadata, the name of a format that lives inside the file's own

# In the order in which they are tried: those with a magic number, then those that are told by their structure.
BUILT_IN = (
    Format(
        "safetensors",
        reader="workbench.formats.safetensors.reader",
        writer="workbench.formats.safetensors.writer:SafetensorsWriter",
        suffixes=(".safetensors", ".sft"),
    ),
    Format(
        "gguf",
        reader="workbench.formats.gguf.reader",
        writer="workbench.formats.gguf.writer:GgufWriter",
        suffixes=(".gguf",),
    ),
    Format(
        "npy",
        reader="workbench.formats.numpy.npy",
        writer="workbench.formats.numpy.writer:NpyWriter",
        suffixes=(".npy",),
    ),
    Format(
        "pytorch",
        reader="workbench.formats.pytorch.reader",
        writer="workbench.formats.pytorch.writer:PytorchWriter",
        suffixes=(".pt", ".pth", ".ckpt"),
    ),
    Format("keras", reader="workbench.formats.hdf5.keras_archive", suffixes=(".keras",)),
    Format(
        "npz",
        reader="workbench.formats.numpy.npz",
        writer="workbench.formats.numpy.writer:NpzWriter",
        suffixes=(".npz",),
    ),
    # After the zips of one kind, and before HDF5, whose signature may lie where a tar's first member does.
    Format("archive", reader="workbench.formats.archive"),
    Format("hdf5", reader="workbench.formats.hdf5.reader", suffixes=(".h5", ".hdf5")),
    Format("tflite", reader="workbench.formats.tensorflow.lite", suffixes=(".tflite",)),
    Format(
        "sbs",
        reader="workbench.formats.sbs.reader",
        writer="workbench.formats.sbs.writer:SbsWriter",
        suffixes=(".sbs",),
        saved_with="wb.gemma.plan(store).save(path)",
    ),
    Format(
        "ggla",
        reader="workbench.formats.ggla",
        writer="workbench.formats.ggla:GglaWriter",
        suffixes=(".bin", ".ggla"),
        saved_with="wb.lora.open(store).save(path)",
    ),
    Format("axmodel", reader="workbench.formats.axmodel", suffixes=(".axmodel",)),
    Format("pickle", reader="workbench.formats.plain_pickle", suffixes=(".pkl", ".pdparams")),
    Format("keras shards", reader="workbench.formats.hdf5.keras_shards"),
    Format("ollama", reader="workbench.formats.ollama"),
    Format("onnx", reader="workbench.formats.onnx.reader", suffixes=(".onnx",)),
    Format("flax", reader="workbench.formats.flax", suffixes=(".msgpack",)),
    Format("tensorflow", reader="workbench.formats.tensorflow.checkpoint"),
    Format("torch distributed", reader="workbench.formats.pytorch.distributed", is_folder=True),
    Format("orbax", reader="workbench.formats.orbax.reader", is_folder=True),
    Format("meta ranks", reader="workbench.formats.ranks.meta", is_folder=True),
    Format("megatron", reader="workbench.formats.ranks.megatron", is_folder=True),
    Format("deepspeed zero", reader="workbench.formats.ranks.zero", is_folder=True),
    # These have no bytes to be recognised by.
    Format("headerless", writer="workbench.formats.numpy.writer:HeaderlessWriter", suffixes=(".bin", ".raw")),
    Format("memory"),
    Format("torch module"),
    Format("trace", store="workbench.tracing.trace:Trace"),
)
_BY_NAME = {format.name: format for format in BUILT_IN}


@cache
def plugins() -> tuple[Format, ...]:
    """The formats of other packages, by name. One that cannot be loaded is passed over, with a warning."""
    from importlib.metadata import entry_points

    found: dict[str, Format] = {}
    for entry in sorted(entry_points(group=ENTRY_POINT), key=lambda entry: entry.name):
        try:
            format = entry.load()
            if not isinstance(format, Format):
                raise TypeError(f"{entry.value} is a {type(format).__name__}, not a workbench.formats.base.Format")
            if format.name in _BY_NAME or format.name in found:
                raise ValueError(f"another format is called {format.name!r}")
            found[format.name] = format
        except Exception as error:
            _warn_of_plugin(entry.name, error)
    return tuple(found.values())


def _warn_of_plugin(name: str, error: Exception) -> None:
    warn(f"The format plugin {name!r} is not used: {type(error).__name__}: {error}. Update or uninstall its package.")


def formats() -> Iterator[Format]:
    """Ours first. A caller that stops among them never looks for plugins."""
    yield from BUILT_IN
    yield from plugins()


def savable() -> Iterator[Format]:
    """The formats that `Store.save` writes."""
    return (format for format in formats() if format.writer and not format.saved_with)


def built_in(name: str) -> Format:
    return _BY_NAME[name]


def suffixes_of(*names: str) -> tuple[str, ...]:
    return tuple(suffix for name in names for suffix in built_in(name).suffixes)


def format_of(file: File, among: Iterable[str] | None = None) -> Format | None:
    """The format that recognises a file, out of all, or out of the built-in ones named."""
    candidates = formats() if among is None else map(built_in, among)
    return next((format for format in candidates if _recognises(format, file)), None)


def format_of_folder(folder: Folder, among: Iterable[Format]) -> Format | None:
    return next((format for format in among if _recognises(format, folder)), None)


def _recognises(format: Format, place: File | Folder) -> bool:
    if format.reader is None or format.is_folder != isinstance(place, Folder):
        return False
    try:
        reader = format.load_reader()
        return bool(reader.recognise_folder(place) if format.is_folder else reader.recognise(place))
    except Exception as error:
        is_unreadable = isinstance(error, WorkbenchError) and isinstance(error, OSError)  # no fault of a plugin's
        if format.name in _BY_NAME or is_unreadable:
            raise
        _warn_of_plugin(format.name, error)
        return False


def store_class(checkpoint: Checkpoint) -> Any:
    """The subclass of `Store` that a checkpoint opens as, or None. A file chooses among formats, and names no code."""
    stated = checkpoint.metadata.get(FORMAT_KEY)
    names = [stated, checkpoint.format] if isinstance(stated, str) else [checkpoint.format]
    for name in names:
        format = next((format for format in formats() if format.name == name), None)
        if format and format.store:
            try:
                return format.load_store()
            except Exception as error:
                if name in _BY_NAME:
                    raise
                _warn_of_plugin(name, error)
    return None
