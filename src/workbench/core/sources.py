"""Byte sources: anything that can fill a buffer from an offset.

A source holds no open file between calls, so a store can be pickled, shared among threads and left alive
while its files are deleted. `reading()` keeps handles open for a burst of reads in one thread.
"""

import io
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from workbench.core.checksums import Checksums
from workbench.core.errors import AccessError, ChangedError, FormatError, NotFoundError
from workbench.core.types import Array

Item = TypeVar("Item")

_OPEN_FILES_PER_THREAD = 4
_WORTH_ALIGNING = 64 << 10
_WORTH_NOTING = 256 << 10  # the CRCs of shorter rows would take too much memory to keep


def aligned_empty(shape: Sequence[int], kind: DTypeLike, boundary: int, past: int = 0) -> Array:
    """`np.empty`, starting `past` bytes after a multiple of `boundary`."""
    room = np.empty(prod(shape) * np.dtype(kind).itemsize + boundary, np.uint8)
    return np.ndarray(shape, kind, room, (past - room.ctypes.data) % boundary)


def read_buffer(length: int, offset: int) -> Array:
    """A buffer for the bytes at `offset` of a file, aligned for vector loads.

    Some AMD processors (Zen 3, not Zen 5) copy several times slower when the target starts 1 to 31 bytes further
    into a cache line than the source does. Starting in the same half of the line as the source avoids that.
    """
    if length < _WORTH_ALIGNING:
        return np.empty(length, np.uint8)
    return aligned_empty((length,), np.uint8, 64, offset & 32)


class ByteSource(ABC):
    """Immutable bytes of a known size. Instances can be pickled and shared among threads."""

    name: str  # the path or URL, for messages
    size: int
    remote = False  # reads have a long latency, so few large ones are best
    sequential = False  # reads are cheap only in order, as in a deflated stream
    checksums: Checksums | None = None  # for a zip's stored members; set while the file is listed

    @abstractmethod
    def _fill(self, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer, which is not empty and lies inside the source."""

    @property
    def origin(self) -> "ByteSource":
        """The file that these bytes come from, for a source that is part of another."""
        return self

    def _check_range(self, offset: int, length: int) -> None:
        if offset < 0 or length < 0 or offset + length > self.size:
            raise FormatError(
                f"{self.name} has {self.size:,} bytes, but bytes {offset:,} to {offset + length:,} are needed. "
                "It is cut short or damaged: download or copy it again."
            )

    def read(self, offset: int, length: int) -> bytes:
        """Exactly `length` bytes. A range that the source cannot hold is refused before allocating."""
        return self.read_array(offset, length).tobytes()

    def read_array(self, offset: int, length: int) -> Array:
        """The same as a fresh uint8 array."""
        self._check_range(offset, length)
        data = read_buffer(length, offset)
        if length:
            self._fill_and_note(offset, data.data)
        return data

    def read_into(self, offset: int, data: Array) -> None:
        """Fill a C-contiguous array that is not empty."""
        self._check_range(offset, data.nbytes)
        self._fill_and_note(offset, data.data.cast("B"))

    def _fill_and_note(self, offset: int, buffer: memoryview) -> None:
        self._fill(offset, buffer)
        if self.checksums:
            self.checksums.note(offset, buffer)

    def read_runs(self, offsets: Sequence[int], length: int) -> Array:
        """One row of `length` bytes for each of the ascending offsets."""
        self._check_range(offsets[0], offsets[-1] + length - offsets[0])
        data = np.empty(len(offsets) * length, np.uint8)
        view = data.data
        fill = self._fill_and_note if length >= _WORTH_NOTING else self._fill
        with reading():
            for start, offset in zip(range(0, data.size, length), offsets, strict=True):
                fill(offset, view[start : start + length])
        return data.reshape(-1, length)

    def head(self, length: int) -> bytes:
        """The first `length` bytes, or all of a shorter source."""
        return self.read(0, min(length, self.size))

    def stream(self, buffer_size: int = 1 << 16) -> io.BufferedReader:
        """A seekable file object, for libraries and for parsers that read in order."""
        return io.BufferedReader(_SourceStream(self), buffer_size)


class MemorySource(ByteSource):
    """Bytes that are already in memory."""

    def __init__(self, data: bytes, name: str = "memory") -> None:
        self.name, self.size, self._data = name, len(data), data

    def _fill(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self._data)[offset : offset + len(buffer)]


def _stamp(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ino


def changed(name: str, how: str = "changed") -> ChangedError:
    return ChangedError(f"{name} {how} after it was opened. Reopen it with wb.open() to see what is there now.")


class FileSource(ByteSource):
    """A local file, as it was when this object was made."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.name = os.path.abspath(path)
        try:
            self._stamp = _stamp(os.stat(self.name))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFoundError(f"{self.name} does not exist.") from None
        except OSError as error:
            raise self._cannot_read(error) from error
        self.size = self._stamp[0]

    @property
    def path(self) -> Path:
        return Path(self.name)

    def _cannot_read(self, error: OSError) -> AccessError:
        if isinstance(error, FileNotFoundError):
            return changed(self.name, "was deleted or moved")
        return AccessError(f"Cannot read {self.name}: {error.strerror or error}.")

    def _verify(self, file: io.FileIO) -> None:
        if _stamp(os.fstat(file.fileno())) != self._stamp:
            raise changed(self.name)

    def _open(self, files: dict["FileSource", io.FileIO]) -> io.FileIO:
        if len(files) >= _OPEN_FILES_PER_THREAD:
            _close(files)
        try:
            file = files[self] = io.FileIO(self.name)
        except OSError as error:
            raise self._cannot_read(error) from error
        self._verify(file)
        return file

    def _fill(self, offset: int, buffer: memoryview) -> None:
        files = _burst.files
        if files is None:
            with reading():
                return self._fill(offset, buffer)
        try:
            file = files.get(self) or self._open(files)
            while buffer:
                count = _read_at(file, buffer, offset)
                if not count:
                    raise changed(self.name, "was cut short")
                buffer, offset = buffer[count:], offset + count
        except AccessError:
            raise
        except OSError as error:
            raise self._cannot_read(error) from error


if hasattr(os, "preadv"):

    def _read_at(file: io.FileIO, buffer: memoryview, offset: int) -> int:
        return os.preadv(file.fileno(), [buffer[: 1 << 30]], offset)  # macOS refuses 2 GB at once

else:

    def _read_at(file: io.FileIO, buffer: memoryview, offset: int) -> int:
        file.seek(offset)  # safe, since a handle belongs to one thread
        return file.readinto(buffer) or 0


class _Burst(threading.local):
    files: dict[FileSource, io.FileIO] | None = None
    stop: threading.Event | None = None
    guard: object = None


_burst = _Burst()


def descriptors(sources: Sequence[FileSource]) -> list[int]:
    """Inside `reading()`, the descriptors of a few files. They last until this thread reads any other."""
    files = _burst.files
    assert files is not None
    if len(files.keys() | sources) > _OPEN_FILES_PER_THREAD:  # or opening one would close the others
        _close(files)
    return [(files.get(source) or source._open(files)).fileno() for source in sources]


def pause(seconds: float) -> None:
    """Wait between tries of a slow read, and give up as soon as the scan that it serves is stopped."""
    if (_burst.stop or threading.Event()).wait(seconds):
        raise CancelledError


def unless_stopped(items: Iterable[Item]) -> Iterator[Item]:
    """The items, until the scan that this thread serves is stopped."""
    stop = _burst.stop
    for item in items:
        if stop is not None and stop.is_set():
            raise CancelledError
        yield item


def _close(files: dict[FileSource, io.FileIO]) -> None:
    try:
        for source, file in files.items():
            source._verify(file)
    finally:
        while files:
            files.popitem()[1].close()


class reading:
    """Keep this thread's files open until the block ends, then raise if any of them changed meanwhile.

    An interrupt can skip any `__exit__`, and later reads would then never be checked. So a burst starts when the
    `with` statement takes its `__exit__`, and ends at the latest when the statement lets go of it.
    """

    def __init__(self, stop: threading.Event | None = None) -> None:
        self._stop = stop

    def __enter__(self) -> None:
        pass

    @property
    def __exit__(self) -> Callable[..., None]:
        if _burst.files is not None:
            return lambda *_: None
        end = partial(_end_burst)  # an object that no traceback holds
        _burst.guard, _burst.files, _burst.stop = weakref.ref(end, _abandon_burst), {}, self._stop
        return end


def _end_burst(*_: object) -> None:
    files = _burst.files or {}
    _burst.guard = _burst.files = _burst.stop = None
    _close(files)


def _abandon_burst(_: object) -> None:
    with suppress(OSError):  # nothing that it read is used
        _end_burst()


class _SourceStream(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError(f"Cannot seek before the start of {self._source.name}.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self._source.size - self._position))
        if count:
            self._source._fill(self._position, memoryview(buffer)[:count])
        self._position += count
        return count
