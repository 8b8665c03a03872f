"""The many things that people call a TensorFlow checkpoint, each traced to its `.index` file."""

import posixpath
import re
from collections.abc import Sequence
from typing import Any

from workbench.core import limits
from workbench.core.errors import FormatError, NotFoundError
from workbench.core.folders import Folder, json_object, read_text
from workbench.core.sources import ByteSource, MemorySource
from workbench.core.text import printable
from workbench.formats import protobuf
from workbench.storage.files import File

SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_COMPANION = re.compile(r"(?P<prefix>.+)\.(?P<kind>data-\d{5}-of-\d{5}|meta)")
_STATE_FILE = "checkpoint"  # protobuf text that names the latest checkpoint
_LATEST = re.compile(r"""^[ \t]*model_checkpoint_path\s*:\s*(["'])(?P<path>.+)\1""", re.M)
_BACKSLASH_OR_BYTE = re.compile(rb"\\(?:(?P<octal>[23][0-7]{2})|\\?)")
_VARIABLES = "variables/variables.index"
_NODES, _NODE_PATH, _NODE_METADATA = 1, 3, 5


def index_for(file: File) -> File:
    """A `.data` or `.meta` file has no mark of its own, and stands for the index beside it. So does `checkpoint`."""
    if file.name == _STATE_FILE and b"model_checkpoint_path" in file.head and file.folder:
        return _latest_index(file, file.folder)
    companion = _COMPANION.fullmatch(file.name)
    if not companion or file.folder is None:
        return file
    name = f"{companion['prefix']}.index"
    if source := file.folder.find(name):
        return File(source, name, file.folder)
    if companion["kind"] == "meta":
        return file
    raise NotFoundError(
        f"{file.source.name} holds the values of a TensorFlow checkpoint, whose names and shapes are in {name}. "
        "That is missing: put it in the same folder."
    )


def _latest_index(state: File, folder: Folder) -> File:
    if (name := _latest_name(state.source)) is None:
        return state
    if folder.find(name) is None:
        raise NotFoundError(
            f"{state.source.name} only names TensorFlow's latest checkpoint, and its {printable(name)} is not in that "
            "folder. Copy it there with its .data files, or open another .index file."
        )
    return File.inside(folder, name)


def is_saved_model(entries: Sequence[str]) -> bool:
    return any(name in entries for name in SAVED_MODEL_FILES)


def saved_model_index(folder: Folder) -> File:
    if folder.find(_VARIABLES) is None:
        raise NotFoundError(
            f"{folder.name} is a SavedModel without {_VARIABLES}. If its weights are frozen into the graph, they are "
            "not read: open the checkpoint that it was made from. Otherwise, copy its variables folder too."
        )
    return File.inside(folder, _VARIABLES)


def saved_model_config(folder: Folder) -> dict[str, Any]:
    """The model's config, which Keras 2 writes beside the graph."""
    source = folder.find("keras_metadata.pb")
    if source is None or source.size > limits.KERAS_CONFIG_BYTES:
        return {}
    try:
        for span in protobuf.message(MemorySource(source.read(0, source.size))).messages(_NODES):
            if (node := span.fields()).text(_NODE_PATH) == "root":
                stated = json_object(node.text(_NODE_METADATA))
                return {key: stated[key] for key in ("class_name", "config") if key in stated}
    except FormatError:
        pass  # the variables mean the same without it
    return {}


def latest(folder: Folder, candidates: Sequence[str]) -> str | None:
    """Where a folder holds only TensorFlow checkpoints, the one that its `checkpoint` file calls the latest."""
    if not all(name.endswith(".index") for name in candidates) or not (state := folder.find(_STATE_FILE)):
        return None
    name = _latest_name(state)
    return name if name in candidates else None


def _latest_name(state: ByteSource) -> str | None:
    """The path is often an absolute one on the machine that trained. Letters outside ASCII are octal bytes."""
    if not (stated := _LATEST.search(read_text(state))):
        return None
    path = _BACKSLASH_OR_BYTE.sub(_unescaped, stated["path"].encode()).decode(errors="replace")
    return f"{posixpath.basename(path)}.index"


def _unescaped(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape["octal"], 8)]) if escape["octal"] else b"/"
