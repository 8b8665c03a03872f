"""Keras's sharded weights, by name: `model.weights.json` lists `model_00000.weights.h5` and the files after it."""

import re
from collections.abc import Collection, Iterable

from workbench.storage.files import File

_SHARD = re.compile(r"(?P<stem>.+)_\d{5}\.weights\.h5")


def is_index(file: File) -> bool:
    return file.head.lstrip().startswith(b"{") and b'"weight_map"' in file.head and b'.weights.h5"' in file.head


def _index_name(name: str) -> str:
    shard = _SHARD.fullmatch(name)
    return f"{shard['stem']}.weights.json" if shard else ""


def with_indexes(names: Iterable[str], present: Collection[str]) -> list[str]:
    """The names, with each set of shards replaced by its index. Numbered files that have none may be epochs."""
    return list(dict.fromkeys(index if (index := _index_name(name)) and index in present else name for name in names))


def index_for(file: File) -> File:
    """The index beside a shard; any other file stands for itself. One shard alone would be misnamed."""
    name = _index_name(file.name)
    source = file.folder.find(name) if name and file.folder else None
    return File(source, name, file.folder) if source else file
