"""Zip archives, for .npz and PyTorch files: the directory, where each member's bytes lie, and salvage.

`zipfile` would read each member's own header at a separate seek, and gives up on a file that is cut short.
"""

import struct
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import msgspec
from zlib_ng import zlib_ng

from workbench.core import limits
from workbench.core.checkpoint import Finding
from workbench.core.checksums import Checksums
from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource
from workbench.core.text import printable
from workbench.storage.buffer import Buffer
from workbench.storage.files import File
from workbench.storage.parts import Inflated, Window

_LOCAL, _CENTRAL, _DESCRIPTOR = b"PK\x03\x04", b"PK\x01\x02", b"PK\x07\x08"
_END, _END64, _LOCATOR64 = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_LOCAL_LENGTHS = struct.Struct("<4s22xHH")  # of the same header
_CENTRAL_HEADER = struct.Struct("<4s4xHH4xIIIHHH8xI")
_END_BYTES, _LOCATOR64_BYTES, _END64_BYTES = 22, 20, 56
_ENCRYPTED, _SIZES_FOLLOW = 1, 8
_STORED, _DEFLATED = 0, 8
_IN_ZIP64 = 0xFFFFFFFF
_BEST_DEFLATE_RATIO = 1032
_TAIL_BYTES = (64 << 10) + 128  # the end records, and the longest comment
_NEAR_BYTES, _SPAN_BYTES = 16 << 10, 4 << 20


class Member(msgspec.Struct, frozen=True, gc=False):
    header: int  # where its own header starts
    size: int
    packed_size: int
    method: int
    flags: int
    crc: int


class Archive:
    """`damage` is a sentence on why the members had to be salvaged, or "" for a sound archive."""

    def __init__(
        self, source: ByteSource, members: dict[str, Member], damage: str = "", comment: bytes = b"", trailing: int = 0
    ) -> None:
        self.source, self.members, self.damage, self.comment, self.trailing = source, members, damage, comment, trailing
        self.buffer = Buffer(source)  # near headers share one read
        self._lazy_members: dict[str, _LazyMember] = {}  # views of one storage share a source, and so its checksum
        self._files: dict[str, Window] = {}

    def warnings(self, file: File) -> list[Finding]:
        message = (
            f"The file has {self.trailing:,} trailing bytes after its zip directory. Every tensor is present. "
            f"Save this store again, or cut the file to {self.source.size - self.trailing:,} bytes."
        )
        return [Finding("warning", file.name, message)] if self.trailing else []

    def locate(self, name: str) -> tuple[ByteSource, int, int]:
        """A source that holds a member's bytes, their offset in it, and how many of them the archive has."""
        header, size, packed_size, method, flags, crc = msgspec.structs.astuple(self.members[name])
        source = self.source
        start = None if source.remote else _data_start(*self.buffer.around(header, _LOCAL_HEADER.size), header)
        if start and method == _STORED and not flags & _ENCRYPTED:
            if size > packed_size or start + size > source.size:
                return source, start, max(0, min(packed_size, source.size - start))
            _expect_crc(source, start, size, crc)
            return source, start, size
        where = f"{printable(name, 200)} in {source.name}"
        if flags & _ENCRYPTED or method not in (_STORED, _DEFLATED):
            how = "encrypted" if flags & _ENCRYPTED else f"compressed by zip method {method}, not stored or deflated"
            raise FormatError(f"{where} is {how}. Unpack the archive, and zip it again in the usual way.")
        if start == 0 or header >= source.size or size > (packed_size + 1) * _BEST_DEFLATE_RATIO:
            raise _misplaced(where)
        packed = self._lazy_members.setdefault(name, _LazyMember(source, header, start, packed_size, where))
        if start or self.damage:
            packed.size = max(0, min(packed_size, source.size - packed.start()))
        if method == _STORED:
            if packed.size >= size:
                _expect_crc(packed, 0, size, crc)
            return packed, 0, min(size, packed.size)
        # Part of a deflated member is gone: its start can be read, but there is no telling how much of it.
        size = min(size, (min(packed.size, source.size) + 1) * _BEST_DEFLATE_RATIO)
        return Inflated(packed, size, crc), 0, size if packed.size == packed_size else 0

    def open(self, name: str) -> ByteSource:
        """A member as a file of its own, for a format that does not know that it is inside an archive."""
        if name not in self._files:
            source, offset, present = self.locate(name)
            member = self.members[name]
            self._files[name] = window = Window(
                source, offset, present, f"{printable(name, 200)} in {self.source.name}"
            )
            # A zip has CRCs of its own, and an inflated member's is checked as it is read.
            if member.method == _STORED and present == member.size and window.head(len(_LOCAL)) != _LOCAL:
                _expect_crc(window, 0, present, member.crc)
        return self._files[name]

    def read(self, name: str, limit: int) -> bytes:
        source, offset, size = self.locate(name)
        limits.enforce(size, limit, f"bytes in {printable(name, 200)}", self.source.name)
        data, member = source.read(offset, size), self.members[name]
        if member.crc and size == member.size and (found := zlib_ng.crc32(data)) != member.crc:
            raise FormatError(
                f"{printable(name, 200)} in {self.source.name} has the CRC-32 {found:08x}, but the file records "
                f"{member.crc:08x}, so its names and shapes cannot be trusted. Download or copy the file again."
            )
        return data


def _expect_crc(source: ByteSource, start: int, size: int, crc: int) -> None:
    """Leave a stored member's CRC for checks and saves to verify. PyTorch writes 0 when told to compute none."""
    if crc and size:
        source.checksums = source.checksums or Checksums()
        source.checksums.add(start, size, crc)


def _data_start(data: bytes, at: int, header: int) -> int:
    """Where a member's data starts, or 0 where there is no header. `data` holds the header's bytes from `at` on."""
    if len(data) < at + _LOCAL_HEADER.size:
        return 0
    magic, name_length, extra_length = _LOCAL_LENGTHS.unpack_from(data, at)
    return header + _LOCAL_HEADER.size + name_length + extra_length if magic == _LOCAL else 0


class _LazyMember(ByteSource):
    """A member whose header is read only with its data, so that listing a remote archive costs no request for it."""

    def __init__(self, whole: ByteSource, header: int, start: int | None, size: int, name: str) -> None:
        self.whole, self.header, self.size, self.name, self.remote = whole, header, size, name, whole.remote
        self._start = start  # no cached_property: in Python 3.11 its one lock would queue every thread's request

    @property
    def origin(self) -> ByteSource:
        return self.whole.origin

    def start(self) -> int:
        if self._start is None:
            self._start = _data_start(self.whole.read(self.header, _LOCAL_HEADER.size), 0, self.header)
        if not self._start:
            raise _misplaced(self.name)
        return self._start

    def _fill(self, offset: int, buffer: memoryview) -> None:
        Window(self.whole, self.start(), self.size, self.name)._fill(offset, buffer)


class Misplaced(FormatError):
    """A member is not where, or not what, the directory says."""


def _misplaced(where: str) -> Misplaced:
    return Misplaced(f"{where} is not as the zip directory describes it. The file is damaged: download it again.")


_opened: WeakKeyDictionary[File, Archive] = WeakKeyDictionary()


def is_zip(file: File) -> bool:
    return file.head.startswith((_LOCAL, _END))


def archive(file: File) -> Archive:
    """The archive in a file. It is parsed once, however many formats look at it."""
    if file not in _opened:
        source = file.source
        try:
            _opened[file] = _from_directory(source)
        except _NoDirectory as error:
            _opened[file] = Archive(source, salvage(source, {}), str(error))
    return _opened[file]


class _NoDirectory(Exception):
    pass


def _from_directory(source: ByteSource) -> Archive:
    tail_start = max(0, source.size - _TAIL_BYTES)
    tail = source.read(tail_start, source.size - tail_start)
    at = tail.rfind(_END, 0, max(0, len(tail) - _END_BYTES + len(_END)))
    if at < 0:
        raise _NoDirectory(f"The file is truncated: it ends after {source.size:,} bytes, before its zip directory.")
    damaged = _NoDirectory("The file is truncated, or the zip directory at its end is damaged.")
    length, start, comment_length = struct.unpack_from("<IIH", tail, at + 12)
    end, comment = tail_start + at, tail[at + _END_BYTES : at + _END_BYTES + comment_length]
    trailing = len(tail) - at - _END_BYTES - len(comment)
    locator64 = at - _LOCATOR64_BYTES
    end64 = locator64 - _END64_BYTES
    if end64 >= 0 and tail.startswith(_LOCATOR64, locator64) and tail.startswith(_END64, end64):
        length, start = struct.unpack_from("<QQ", tail, end64 + 40)
        end = tail_start + end64
    if start + length != end:
        raise damaged
    limits.enforce(length, limits.HEADER_BYTES, "bytes of zip directory", source.name)
    data = tail[start - tail_start : end - tail_start] if start >= tail_start else source.read(start, length)

    members, at, unpack = {}, 0, _CENTRAL_HEADER.unpack_from
    try:
        while at < length:
            magic, flags, method, crc, packed_size, size, name_length, extra_length, member_comment_length, header = (
                unpack(data, at)
            )
            extra = at + _CENTRAL_HEADER.size + name_length
            if magic != _CENTRAL:
                raise damaged
            if extra_length:
                size, packed_size, header = _with_zip64(data[extra : extra + extra_length], size, packed_size, header)
            name = data[extra - name_length : extra].decode(errors="replace")
            members[name] = Member(header, size, packed_size, method, flags, crc)
            at = extra + extra_length + member_comment_length
    except struct.error:
        raise damaged from None
    return Archive(source, members, comment=comment, trailing=trailing)


def _with_zip64(extra: bytes, *numbers: int) -> tuple[int, ...]:
    """The numbers, with those that did not fit in 32 bits taken from the zip64 extra field."""
    at = 0
    while _IN_ZIP64 in numbers and at + 4 <= len(extra):
        kind, length = struct.unpack_from("<HH", extra, at)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
            return tuple(next(wide) if number == _IN_ZIP64 else number for number in numbers)
        at += 4 + length
    return numbers


def salvage(source: ByteSource, sizes: Mapping[str, int]) -> dict[str, Member]:
    """The members that can be reached from the start, header by header.

    PyTorch writes a member's size only after its data, so the walk needs `sizes` to get past large ones.
    """
    members, at = {}, 0
    while at + _LOCAL_HEADER.size <= source.size:
        fields = _LOCAL_HEADER.unpack(source.read(at, _LOCAL_HEADER.size))
        magic, flags, method, crc, packed_size, size, name_length, extra_length = fields
        start = at + _LOCAL_HEADER.size + name_length + extra_length
        if magic != _LOCAL or start > source.size:
            break
        text = source.read(at + _LOCAL_HEADER.size, name_length + extra_length)
        name = text[:name_length].decode(errors="replace")
        try:
            size, packed_size = _with_zip64(text[name_length:], size, packed_size)
        except struct.error:
            break
        end = start + packed_size
        if flags & _SIZES_FOLLOW:
            known = sizes.get(name) if method == _STORED else None
            reach = limits.PICKLE_BYTES if name.endswith(".pkl") else _NEAR_BYTES
            found = _descriptor(source, start, known or 0, reach if known is None else 0)
            size = packed_size = source.size - start if known is None else known
            crc, packed_size, size, end = found or (crc, packed_size, size, source.size)
        members[name] = Member(at, size, packed_size, method, flags, crc)
        at = end
    return members


def _descriptor(source: ByteSource, start: int, least: int, reach: int) -> tuple[int, int, int, int] | None:
    """The CRC, both sizes and the end of the record that follows a member's data, which states its own distance."""
    at, step = start + least, 256
    while at <= start + least + reach and at + 16 <= source.size:
        data = source.read(at, min(step + 28, source.size - at))
        found = -1
        while 0 <= (found := data.find(_DESCRIPTOR, found + 1, step + 3)) <= len(data) - 16:
            narrow = len(data) < found + 24 or data.startswith((_LOCAL, _CENTRAL), found + 16)
            crc, packed_size, size = struct.unpack_from("<III" if narrow else "<IQQ", data, found + 4)
            if packed_size == at + found - start:
                return crc, packed_size, size, at + found + (16 if narrow else 24)
        at, step = at + step, min(4 * step, _SPAN_BYTES)
    return None
