"""Folders: where a checkpoint's shards and side files are found, locally or remotely."""

import ntpath
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from workbench.core import limits
from workbench.core.errors import FormatError, NotFoundError
from workbench.core.sources import ByteSource, MemorySource


class Folder(ABC):
    """Names inside a folder are relative and use `/`; none may lead out of it."""

    name: str  # the path or URL, for messages
    remote = False

    @abstractmethod
    def entries(self) -> list[str]:
        """The names directly inside, sorted, subfolders ending in `/`. Over HTTP, the usual ones that exist."""

    @abstractmethod
    def _source(self, name: str) -> ByteSource: ...

    @abstractmethod
    def _subfolder(self, name: str) -> "Folder": ...

    @property
    def searched(self) -> str:
        """Where a file that is absent was looked for, for messages."""
        return self.name

    @property
    def parent(self) -> "Folder | None":
        """The folder above, where it is part of the same disk or repository."""
        return None

    def inside(self, name: str) -> str:
        clean = posixpath.normpath(name.replace("\\", "/"))
        if clean.split("/")[0] in ("", "..") or ntpath.splitdrive(clean)[0] or "\0" in clean:
            raise FormatError(f"{name!r} points outside {self.name}, so it is not followed.")
        return clean

    def source(self, name: str) -> ByteSource:
        """The file called `name`; `NotFoundError` where there is none."""
        return self._source(self.inside(name))

    def subfolder(self, name: str) -> "Folder":
        return self._subfolder(self.inside(name))

    def find(self, name: str) -> ByteSource | None:
        try:
            return self.source(name)
        except NotFoundError:
            return None

    def read_json(self, name: str) -> dict[str, Any] | None:
        """The JSON object in a side file, or None where there is no such file."""
        source = self.find(name)
        return None if source is None else read_json(source)


class MemoryFolder(Folder):
    """Side files that exist only in memory."""

    def __init__(self, name: str, files: Mapping[str, bytes]) -> None:
        self.name, self._files = name, files

    def entries(self) -> list[str]:
        return sorted(self._files)

    def _source(self, name: str) -> ByteSource:
        if name not in self._files:
            raise NotFoundError(f"{self.name} has no file called {name!r}.")
        return MemorySource(self._files[name], f"{self.name}/{name}")

    def _subfolder(self, name: str) -> Folder:
        return MemoryFolder(f"{self.name}/{name}", {})


def read_side_file(source: ByteSource) -> bytes:
    """All of a config, index or tokenizer file."""
    limits.enforce(source.size, limits.SIDE_FILE_BYTES, "bytes", source.name)
    return source.read(0, source.size)


def read_text(source: ByteSource) -> str:
    """All of a text file, which must be UTF-8."""
    try:
        return read_side_file(source).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FormatError(f"{source.name} is not UTF-8: {error}. Save it as UTF-8, or download it again.") from None


def json_object(text: object) -> dict[str, Any]:
    """The object in JSON text; empty for anything else."""
    import json

    with suppress(ValueError, RecursionError):
        if isinstance(text, str) and isinstance(value := json.loads(text), dict):
            return value
    return {}


def read_json(source: ByteSource) -> dict[str, Any]:
    """A JSON object from a file that people may have edited."""
    import json  # unlike msgspec, it takes byte-order marks, UTF-16, and the NaN that Python writes

    data = read_side_file(source)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{source.name} is not valid JSON: {error}. Mend it, or download it again.") from None
    if not isinstance(value, dict):
        raise FormatError(f"{source.name} should hold a JSON object, but holds a {type(value).__name__}.")
    return value
