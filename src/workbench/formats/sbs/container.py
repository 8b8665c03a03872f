"""The blob store under every `.sbs` file: keyed byte ranges, with the directory first (V1) or last (V2)."""

import struct
from collections.abc import Mapping
from typing import NamedTuple

from workbench.core.errors import ArgumentError, FormatError
from workbench.core.sources import ByteSource
from workbench.core.text import some

MAGIC = b"SBS\n"
KEY_BYTES = 16
MOST_BLOBS = 16383  # that a gemma.cpp of late 2025 loads
_MOST_BLOBS_READ = 1 << 17  # later models have three for each expert of each layer
_HEADER = struct.Struct("<4sIQ")  # magic, blobs, file size
_RANGE = struct.Struct("<QQ")
_ENTRY_BYTES = KEY_BYTES + _RANGE.size
_BLOB_ALIGNMENT, _FILE_ALIGNMENT = 256, 65536


class Blob(NamedTuple):
    offset: int
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Directory(NamedTuple):
    version: int
    file_size: int  # as the header states it
    blobs: dict[str, Blob]

    def pieces(self) -> dict[int, bytes]:
        """The headers and the directory by offset. All else between the blobs is zeros."""
        header = _HEADER.pack(MAGIC, len(self.blobs), self.file_size)
        keys = b"".join(key.encode().ljust(KEY_BYTES, b"\0") for key in self.blobs)
        table = keys + b"".join(_RANGE.pack(*blob) for blob in self.blobs.values())
        if self.version == 1:
            return {0: header + table}
        return {0: _HEADER.pack(MAGIC, 0, _FILE_ALIGNMENT), self.file_size - len(table + header): table + header}


def _round_up(size: int, unit: int = _BLOB_ALIGNMENT) -> int:
    return size + -size % unit


def lay_out(sizes: Mapping[str, int], version: int) -> Directory:
    """Where blobs of these sizes go."""
    if long := [key for key in sizes if len(key) > KEY_BYTES]:
        raise ArgumentError(f"A .sbs key has at most {KEY_BYTES} characters, so this model is too deep: {some(long)}.")
    if len(sizes) > MOST_BLOBS:
        raise ArgumentError(f"A .sbs file holds at most {MOST_BLOBS:,} blobs, and this model needs {len(sizes):,}.")
    directory_bytes = _round_up(_HEADER.size + _ENTRY_BYTES * len(sizes))
    at, blobs = directory_bytes if version == 1 else _BLOB_ALIGNMENT, {}
    for key, size in sizes.items():
        blobs[key] = Blob(at, size)
        at += _round_up(size)
    return Directory(version, at if version == 1 else _round_up(at + directory_bytes, _FILE_ALIGNMENT), blobs)


def read_directory(source: ByteSource) -> Directory:
    def damaged(what: str) -> FormatError:
        return FormatError(f"{source.name} starts like a .sbs file, but {what}. Download or copy it again.")

    _, count, file_size = _HEADER.unpack(source.read(0, _HEADER.size))
    version, start = 1, _HEADER.size
    if not count:
        magic, count, file_size = _HEADER.unpack(source.read(source.size - _HEADER.size, _HEADER.size))
        if magic != MAGIC or file_size != source.size:
            raise damaged(
                f"its directory is not at the end of its {source.size:,} bytes. It is probably truncated, "
                "and without the directory no tensor can be found"
            )
        version, start = 2, source.size - _HEADER.size - _ENTRY_BYTES * count
    if not 0 < count <= _MOST_BLOBS_READ:
        raise damaged(f"it claims {count:,} blobs, where 1 to {_MOST_BLOBS_READ:,} are allowed")
    table = source.read(start, _ENTRY_BYTES * count)
    keys = [key.rstrip(b"\0").decode("ascii", "replace") for (key,) in struct.iter_unpack("16s", table[: 16 * count])]
    blobs = dict(zip(keys, map(Blob._make, _RANGE.iter_unpack(table[KEY_BYTES * count :])), strict=True))
    if len(blobs) < count or "" in blobs:
        raise damaged("its directory has an empty or a repeated key")
    if outside := [key for key, blob in blobs.items() if blob.end > min(file_size, 1 << 56)]:
        raise damaged(f"its directory puts {some(outside)} past the {file_size:,} bytes that its header states")
    return Directory(version, file_size, blobs)
