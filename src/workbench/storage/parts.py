"""Byte sources that are part of another: a plain range, a deflated one, and values out of a header."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple
from uuid import uuid4

from zlib_ng import zlib_ng  # a third faster than zlib at inflating, and three times at CRCs

from workbench.core import limits
from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource, MemorySource, reading

_LEAST_SPACING, _MARKS_A_STREAM = 1 << 20, 128
_WORTH_KEEPING = 4 << 10  # a cursor nearer the start, as after a header, saves less than it costs
_MOST_CURSORS = 640  # in the whole process; each holds about 70 kB
_FEED_BYTES, _READ_BYTES, _OUTPUT_BYTES = 32 << 10, 1 << 20, 1 << 20


class Window(ByteSource):
    """`size` bytes of `whole`, from `start` on."""

    def __init__(self, whole: ByteSource, start: int, size: int, name: str) -> None:
        self.whole, self.start, self.size, self.name = whole, start, size, name
        self.remote, self.sequential = whole.remote, whole.sequential

    @property
    def origin(self) -> ByteSource:
        return self.whole.origin

    def _fill(self, offset: int, buffer: memoryview) -> None:
        self.whole._check_range(self.start + offset, len(buffer))
        self.whole._fill(self.start + offset, buffer)


class Embedded(MemorySource):
    """Values that lay inside a file's header, and so have been read already."""

    def __init__(self, data: bytes, file: ByteSource) -> None:
        super().__init__(data, file.name)
        self._file = file

    @property
    def origin(self) -> ByteSource:
        return self._file.origin


class _Cursor(NamedTuple):
    """A place in a deflated stream from which inflating can go on."""

    position: int
    packed_position: int
    crc: int
    inflater: Any


class _Cursors:
    """Evenly spaced marks and the ends of the last few reads, for the streams that were read most recently."""

    def __init__(self) -> None:
        self._streams: OrderedDict[str, tuple[dict[int, _Cursor], deque[_Cursor]]] = OrderedDict()
        self._count = 0
        self._lock = threading.Lock()

    def before(self, stream: str, position: int) -> _Cursor:
        """The nearest cursor, with an inflater that the caller may use."""
        with self._lock:
            marks, ends = self._streams.get(stream) or ({}, ())
            usable = [cursor for cursor in (*marks.values(), *ends) if cursor.position <= position]
        if not usable:
            return _Cursor(0, 0, 0, zlib_ng.decompressobj(-15))
        nearest = max(usable, key=lambda cursor: cursor.position)
        return nearest._replace(inflater=nearest.inflater.copy())

    def keep(self, stream: str, cursor: _Cursor, is_mark: bool) -> None:
        with self._lock:
            marks, ends = self._streams.setdefault(stream, ({}, deque(maxlen=4)))
            self._streams.move_to_end(stream)
            self._count -= len(marks) + len(ends)
            if is_mark:
                marks[cursor.position] = cursor
            else:
                ends.append(cursor)
            self._count += len(marks) + len(ends)
            while self._count > _MOST_CURSORS:
                _, (oldest_marks, oldest_ends) = self._streams.popitem(last=False)
                self._count -= len(oldest_marks) + len(oldest_ends)


_cursors = _Cursors()


class Inflated(ByteSource):
    """What a raw deflate stream holds. Reads in order cost one pass; a jump back restarts from the nearest mark."""

    sequential = True

    def __init__(self, packed: ByteSource, size: int, crc: int) -> None:
        self.packed, self.size, self.crc, self.name, self.remote = packed, size, crc, packed.name, packed.remote
        self._key = uuid4().hex  # it survives pickling, so a worker's tasks share their cursors

    @classmethod
    def measured(cls, packed: ByteSource) -> tuple["Inflated", int]:
        """A stream of unknown size, and how many packed bytes it takes. This pass leaves marks for later reads."""
        stream = cls(packed, 0, 0)
        inflater = _cursors.before(stream._key, 0).inflater
        feed, used = stream._feed(0, _READ_BYTES), 0
        marks: list[_Cursor] = []
        pending: bytes | memoryview = b""
        spacing = _LEAST_SPACING
        while not inflater.eof:
            if not pending:
                pending = next(feed, b"")
                used += len(pending)
            data = stream._inflate(inflater, pending, min(spacing - stream.size % spacing, _OUTPUT_BYTES))
            if not data and not pending and not inflater.eof:
                raise FormatError(f"{packed.name} is truncated: its compressed data has no end. Download it again.")
            stream.size, stream.crc = stream.size + len(data), zlib_ng.crc32(data, stream.crc)
            limits.enforce_unpacked(stream.size, packed.size, packed.name)
            pending = inflater.unconsumed_tail
            if data and stream.size % spacing == 0 and not inflater.eof:
                marks.append(_Cursor(stream.size, used - len(pending), stream.crc, inflater.copy()))
                if len(marks) == 2 * _MARKS_A_STREAM:
                    marks, spacing = marks[1::2], 2 * spacing
        for mark in marks:
            _cursors.keep(stream._key, mark, is_mark=True)
        return stream, used - len(inflater.unused_data)

    @property
    def origin(self) -> ByteSource:
        return self.packed.origin

    def _damaged(self, why: str) -> FormatError:
        return FormatError(f"The compressed data of {self.name} is damaged ({why}). Download or copy the file again.")

    def _inflate(self, inflater: Any, packed: bytes | memoryview, most: int) -> bytes:
        try:
            data: bytes = inflater.decompress(packed, most)
        except zlib_ng.error as error:  # type: ignore[misc]
            raise self._damaged(str(error)) from None
        return data

    def _feed(self, start: int, wanted: int) -> Iterator[memoryview]:
        """Packed bytes in small pieces, since a kept inflater holds on to the rest of its last one."""
        length = min(max(wanted + 64, 1024), _READ_BYTES)
        while start < self.packed.size:
            data = self.packed.read_array(start, min(length, self.packed.size - start)).data
            yield from (data[at : at + _FEED_BYTES] for at in range(0, len(data), _FEED_BYTES))
            start, length = start + len(data), min(2 * length, _READ_BYTES)

    def _fill(self, offset: int, buffer: memoryview) -> None:
        end, spacing = offset + len(buffer), max(_LEAST_SPACING, self.size // _MARKS_A_STREAM)
        position, packed_position, crc, inflater = _cursors.before(self._key, offset)
        feed = self._feed(packed_position, end - position)
        pending: bytes | memoryview = b""
        with reading():
            while position < end:
                pending = pending or next(feed, b"")
                stop = min(offset if position < offset else end, position - position % spacing + spacing)
                data = self._inflate(inflater, pending, min(stop - position, _OUTPUT_BYTES))
                if not data and (inflater.eof or not pending):
                    raise self._damaged(f"it ends after {position:,} of {self.size:,} bytes")
                packed_position += len(pending) - len(inflater.unconsumed_tail)
                pending, crc = inflater.unconsumed_tail, zlib_ng.crc32(data, crc)
                if position >= offset:
                    buffer[position - offset : position - offset + len(data)] = data
                position += len(data)
                if data and position % spacing == 0 and position < self.size:
                    _cursors.keep(self._key, _Cursor(position, packed_position, crc, inflater.copy()), is_mark=True)
        if end == self.size and crc != self.crc:
            raise self._damaged("its CRC-32 is wrong")
        if _WORTH_KEEPING <= end < self.size:
            _cursors.keep(self._key, _Cursor(position, packed_position, crc, inflater), is_mark=False)
