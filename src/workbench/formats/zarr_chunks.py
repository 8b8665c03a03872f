"""Large zarr chunks as byte sources. tensorstore decodes a chunk as a whole, and one can hold gigabytes."""

import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

from workbench.core import layout, limits, tiles
from workbench.core.arrays import LazyArray
from workbench.core.dtypes import DType
from workbench.core.errors import AccessError, FormatError, WorkbenchError, require
from workbench.core.folders import Folder
from workbench.core.sources import ByteSource, reading
from workbench.core.stored import StoredArray
from workbench.core.tiles import Shape
from workbench.formats.parts import Window

LARGE_BYTES = 4 << 20  # in the chunks that one row crosses; below this, tensorstore's cache is small enough
_MOST_ABREAST = 16  # chunks that one row crosses
_CURSORS_A_THREAD = 2 * _MOST_ABREAST  # a comparison reads two arrays in step
_PIECE_BYTES = 1 << 20
_SHARD_INDEX_BYTES = 20  # an offset, a length and a CRC, after a shard's only chunk


class _Cursor:
    """A place in a zstd stream. It cannot go back, so with `keep` it copies what it passes to a temporary file."""

    def __init__(self, packed: ByteSource, keep: bool) -> None:
        decoder = require("zstandard", "Reading a large Orbax array").ZstdDecompressor()
        self.reader, self.position = decoder.stream_reader(packed.stream(), read_across_frames=True), 0
        self.kept = tempfile.TemporaryFile() if keep else None  # noqa: SIM115
        if self.kept:
            weakref.finalize(self, self.kept.close)

    def fill(self, offset: int, buffer: memoryview) -> None:
        end = offset + len(buffer)
        if self.kept:
            self.kept.seek(self.position)
        while self.position < end:
            start = self.position
            data = self.reader.read(min((offset if start < offset else end) - start, _PIECE_BYTES))
            if not data:
                raise EOFError(f"it ends after {start:,} bytes")
            self.position += len(data)
            if self.kept:
                self.kept.write(data)
            elif start >= offset:
                buffer[start - offset : self.position - offset] = data
        if self.kept:
            self.kept.seek(offset)
            self.kept.readinto(buffer)


class _Cursors(threading.local):
    def __init__(self) -> None:
        self.recent: weakref.WeakKeyDictionary[ByteSource, _Cursor] = weakref.WeakKeyDictionary()


_cursors = _Cursors()


class _Unzipped(ByteSource):
    """What a zstd stream holds. Reads in order cost one pass, and reads in any order two."""

    sequential = True

    def __init__(self, packed: ByteSource, size: int) -> None:
        self.packed, self.size, self.name = packed, size, packed.name

    @property
    def origin(self) -> ByteSource:
        return self.packed.origin

    def _fill(self, offset: int, buffer: memoryview) -> None:
        recent = _cursors.recent
        cursor = recent.pop(self, None)  # one that fails, or is interrupted, is not used again
        try:
            with reading():
                self.packed.head(1)  # kept bytes must not outlive a change to the file
                if cursor is None or (offset < cursor.position and not cursor.kept):
                    cursor = _Cursor(self.packed, keep=cursor is not None)
                cursor.fill(offset, buffer)
                if cursor.position == self.size and cursor.reader.read(1):
                    raise EOFError("it holds more than its shape needs")
        except WorkbenchError:
            raise
        except OSError as error:
            raise AccessError(f"Cannot unpack {self.name} in {tempfile.gettempdir()}: {error.strerror}.") from error
        except (EOFError, require("zstandard", "Reading a large Orbax array").ZstdError) as error:
            raise FormatError(f"The chunk {self.name} is damaged ({error}). Copy the folder again.") from None
        if cursor.kept or cursor.position < self.size:
            recent[self] = cursor
        if len(recent) > _CURSORS_A_THREAD:
            del recent[next(iter(recent))]


class Chunks:
    """Where a folder's chunks lie. `pooled` gives the place of each value in its OCDBT store, if it has one."""

    def __init__(self, folder: Folder, pooled: Callable[[], Mapping[str, str]] | None) -> None:
        self._folder, self._pooled = folder, pooled

    @cached_property
    def _places(self) -> Mapping[str, str]:
        return self._pooled() if self._pooled else {}

    def _find(self, key: str) -> ByteSource | None:
        if not self._pooled:
            return self._folder.find(key)
        if key not in self._places:
            return None
        *file, offset, length = self._places[key].split(":")[1:]  # value:folder/:file:offset:length
        source = self._folder.find("".join(file))
        return source and Window(source, int(offset), int(length), f"{key} in {source.name}")

    def array(self, path: str, zarr: Mapping[str, Any], shape: Shape, chunk: Shape, dtype: DType) -> LazyArray | None:
        """An array of large, zstd-compressed chunks, all present. None for any other, which tensorstore then reads."""
        if not shape or 0 in shape or 0 in chunk:
            return None
        grid = [-(-size // side) for size, side in zip(shape, chunk, strict=True)]
        abreast, nbytes, encoding = prod(grid[1:]), prod(chunk) * dtype.block_bytes, _encoding(zarr, chunk)
        if not encoding or abreast > _MOST_ABREAST or abreast * nbytes < LARGE_BYTES or prod(grid) > limits.SHARDS:
            return None
        prefix, separator, trailer = encoding
        parts: list[LazyArray] = []
        for index in product(*map(range, grid)):
            found = self._find(f"{path}/{prefix}{separator.join(map(str, index))}")
            if found is None or found.size <= trailer:
                return None
            source = _Unzipped(Window(found, 0, found.size - trailer, found.name), nbytes)
            inside = tuple(min(side, size - n * side) for n, side, size in zip(index, chunk, shape, strict=True))
            parts.append(StoredArray(source, 0, inside, dtype, tiles.row_major_strides(chunk)))
        for axis, count in reversed(list(enumerate(grid))):
            parts = [layout.concatenate(parts[at : at + count], axis) for at in range(0, len(parts), count)]
        return parts[0]


def _encoding(zarr: Mapping[str, Any], chunk: Shape) -> tuple[str, str, int] | None:
    """For row-major, little-endian values under zstd: a key's prefix and separator, and the bytes after the stream."""
    match zarr:
        case {"compressor": {"id": "zstd"}, "order": "C", "filters": None, "dtype": str(kind)} if kind[:1] != ">":
            return "", str(zarr.get("dimension_separator", ".")), 0
        case {"codecs": [{"name": "sharding_indexed", "configuration": dict(shard)}]}:
            index = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]
            is_one = shard.get("chunk_shape") == list(chunk) and shard.get("index_codecs") == index
            if is_one and shard.get("index_location", "end") == "end" and _is_zstd(shard.get("codecs")):
                return "c/", "/", _SHARD_INDEX_BYTES
        case {"codecs": codecs} if _is_zstd(codecs):
            return "c/", "/", 0
    return None


def _is_zstd(codecs: object) -> bool:
    match codecs:
        case [{"name": "bytes", **rest}, {"name": "zstd"}]:
            return rest.get("configuration") in (None, {}, {"endian": "little"})
    return False
