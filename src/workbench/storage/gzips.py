"""A gzip file as the bytes that it holds."""

import struct

from zlib_ng import zlib_ng

from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource
from workbench.storage.parts import Inflated, Window

_GZIP_WINDOW = 31  # zlib's wbits for a gzip header and trailer
_HEAD_BYTES = 512
_TRAILER = struct.Struct("<II")  # the CRC and the size
_FIXED_HEADER, _LONGEST_HEADER = 10, 4 << 10
_HAS_CRC, _HAS_EXTRA, _HAS_NAME, _HAS_COMMENT = 2, 4, 8, 16


def unpacked_head(head: bytes) -> bytes:
    """The first bytes that a gzip file holds, or none for any other file."""
    try:
        return zlib_ng.decompressobj(_GZIP_WINDOW).decompress(head, _HEAD_BYTES)
    except zlib_ng.error:  # type: ignore[misc]
        return b""


def unpacked(source: ByteSource) -> ByteSource:
    """It takes one pass over the file, since gzip records only the low 32 bits of the size."""
    start = _data_start(source.head(_LONGEST_HEADER))
    inflated, length = Inflated.measured(Window(source, start, max(0, source.size - start), source.name))
    end = start + length + _TRAILER.size
    if _TRAILER.unpack(source.read(start + length, _TRAILER.size)) != (inflated.crc, inflated.size % (1 << 32)):
        raise FormatError(f"The gzip data of {source.name} is damaged (its CRC-32 is wrong). Download it again.")
    if any(source.read(end, min(2, source.size - end))):
        raise FormatError(f"{source.name} goes on after its first gzip stream. Unpack it with gunzip, and open that.")
    return inflated


def _data_start(head: bytes) -> int:
    flags, at = head[3], _FIXED_HEADER
    if flags & _HAS_EXTRA:
        at += 2 + int.from_bytes(head[at : at + 2], "little")
    for text in (_HAS_NAME, _HAS_COMMENT):
        if flags & text:
            at = head.find(b"\0", at) + 1
    return at + 2 if flags & _HAS_CRC else at
