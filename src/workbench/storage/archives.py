"""Zip and tar archives as folders whose files are read in place. Nothing is unpacked, and no link is followed."""

import posixpath
import tarfile
from collections.abc import Mapping
from typing import Any, NamedTuple

from workbench.core import limits
from workbench.core.errors import FormatError, LimitError, NotFoundError, WorkbenchError
from workbench.core.folders import Folder
from workbench.core.sources import ByteSource
from workbench.core.text import printable
from workbench.storage import gzips, zips
from workbench.storage.files import File
from workbench.storage.parts import Window

_TAR_MAGIC = slice(257, 262)
_LONGEST_TAR_HEADER = 1 << 16


class Member(NamedTuple):
    """A file of a zip, by its name there, or one of a tar, by its bytes."""

    size: int
    place: str | ByteSource


class ArchiveFolder(Folder):
    """`members` has every file at any depth. `passed_over` names links and the like, which have no bytes to read."""

    def __init__(self, name: str, members: Mapping[str, Member], zip: zips.Archive | None, remote: bool) -> None:
        self.name, self.members, self._zip, self.remote = name, members, zip, remote
        self.passed_over: list[str] = []
        self.damage = ""

    def entries(self) -> list[str]:
        return sorted({"".join(name.partition("/")[:2]) for name in self.members})

    def _source(self, name: str) -> ByteSource:
        if name not in self.members:
            raise NotFoundError(f"{self.name} has no file called {name!r}.")
        place = self.members[name].place
        if isinstance(place, ByteSource):
            return place
        assert self._zip
        return self._zip.open(place)

    def _subfolder(self, name: str) -> "ArchiveFolder":
        prefix = f"{name}/"
        inside = {key.removeprefix(prefix): member for key, member in self.members.items() if key.startswith(prefix)}
        return ArchiveFolder(f"{self.name}/{printable(name, 200)}", inside, self._zip, self.remote)


def is_tar(file: File) -> bool:
    return b"ustar" in (file.head[_TAR_MAGIC], gzips.unpacked_head(file.head)[_TAR_MAGIC])


def open_archive(file: File) -> ArchiveFolder:
    source = file.source
    if zips.is_zip(file):
        archive = zips.archive(file)
        found = {name: Member(member.size, name) for name, member in archive.members.items() if name[-1:] != "/"}
        folder = ArchiveFolder(source.name, {}, archive, source.remote)
        folder.damage = archive.damage
    else:
        folder = ArchiveFolder(source.name, {}, None, source.remote)
        found = _list_tar(source if file.head[_TAR_MAGIC] == b"ustar" else gzips.unpacked(source), folder)
    members = {}
    for name, member in found.items():
        try:
            members[folder.inside(name)] = member
        except FormatError:  # an absolute name, or one that leads out
            folder.passed_over.append(name)
    folder.members = members
    return folder


class _HeaderStream:
    """tarfile reads a long name or an extended header whole, whatever size it claims."""

    def __init__(self, source: ByteSource) -> None:
        self._stream = source.stream(4 << 10)
        self.seek, self.tell = self._stream.seek, self._stream.tell

    def read(self, length: int) -> bytes:
        if not 0 <= length <= _LONGEST_TAR_HEADER:
            raise tarfile.ReadError("a header is too long")
        return self._stream.read(length)


def _list_tar(source: ByteSource, folder: ArchiveFolder) -> dict[str, Member]:
    """The regular files. Anything else, and any damage, is noted in `folder`."""
    members: dict[str, Member] = {}
    stream: Any = _HeaderStream(source)
    end = 0
    try:
        with tarfile.open(fileobj=stream, mode="r:", errors="replace") as tar:
            for count, info in enumerate(tar, 1):
                if count > limits.SHARDS:
                    raise LimitError(f"{source.name} has over {limits.SHARDS:,} members. Unpack the one that you want.")
                if info.size < 0 or tar.offset <= end:
                    raise tarfile.ReadError("a size is negative")
                end = tar.offset
                tar.pax_headers.clear()  # type: ignore[attr-defined]  # each later member would get a copy of them all
                if info.isreg() and not info.issparse():
                    size = max(0, min(info.size, source.size - info.offset_data))
                    where = f"{printable(posixpath.normpath(info.name), 200)} in {source.name}"
                    members[info.name] = Member(size, Window(source, info.offset_data, size, where))
                elif not info.isdir():
                    folder.passed_over.append(info.name)
    except WorkbenchError:
        raise
    except (tarfile.TarError, ValueError, IndexError, OverflowError, OSError, RecursionError):
        pass  # tarfile also ends in silence at a bad header, so both are told by what follows the last member
    if end + tarfile.BLOCKSIZE > source.size:
        folder.damage = f"The tar is truncated: it ends after {source.size:,} bytes, before its end mark."
    elif any(source.read(end, tarfile.BLOCKSIZE)):
        folder.damage = f"The tar header at byte {end:,} is damaged."
    return members
