"""Generated FlatBuffers classes over a byte source. Their own `Table` needs the whole file in memory."""

from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource

_PAGE_BYTES, _MOST_PAGES = 16 << 10, 2048
_MOST_READS_OF_A_BYTE = 32  # tables may be shared, so a small file could describe billions of them


class Pages:
    """Small reads in any order, as a FlatBuffer's pointers need them."""

    def __init__(self, source: ByteSource) -> None:
        self.source = source
        self._pages: dict[int, bytes] = {}
        self._fetched = self._used = 0

    def read(self, offset: int, length: int) -> bytes:
        self.source._check_range(offset, length)
        number, at = divmod(offset, _PAGE_BYTES)
        if at + length > _PAGE_BYTES:
            data = self.source.read(offset, length)
            self._fetched += length
        else:
            data = self._page(number)[at : at + length]
        self._used += length
        if self._used > _MOST_READS_OF_A_BYTE * min(self._fetched, self.source.size):
            raise FormatError(f"{self.source.name} is damaged: its tables repeat without end. Convert it again.")
        return data

    def _page(self, number: int) -> bytes:
        if number not in self._pages:
            if len(self._pages) == _MOST_PAGES:
                self._pages.clear()
            start = number * _PAGE_BYTES
            self._pages[number] = self.source.read(start, min(_PAGE_BYTES, self.source.size - start))
            self._fetched += _PAGE_BYTES
        return self._pages[number]

    def number(self, offset: int, size: int = 4, signed: bool = False) -> int:
        return int.from_bytes(self.read(offset, size), "little", signed=signed)


class Vector(NamedTuple):
    """Numbers that have not been read."""

    offset: int
    length: int
    kind: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return self.length * self.kind.itemsize

    def read(self, pages: Pages) -> list[Any]:
        values: list[Any] = np.frombuffer(pages.read(self.offset, self.nbytes), self.kind).tolist()
        return values


class Table:
    """The methods of `flatbuffers.table.Table` that generated code calls, with the names that it calls them by."""

    def __init__(self, pages: Pages, position: int) -> None:
        self.Bytes, self.Pos = pages, position
        self._vtable = position - pages.number(position, signed=True)
        self._vtable_size = pages.number(self._vtable, 2)

    def Offset(self, slot: int) -> int:
        return self.Bytes.number(self._vtable + slot, 2) if slot < self._vtable_size else 0

    def integer(self, slot: int) -> int:
        """A 32-bit field that the generated class does not know."""
        return self.Bytes.number(self.Pos + field, signed=True) if (field := self.Offset(slot)) else 0

    def child(self, slot: int) -> "Table | None":
        """The table that a field points to, such as a member of a union."""
        return Table(self.Bytes, self.Indirect(self.Pos + field)) if (field := self.Offset(slot)) else None

    def Get(self, flags: Any, offset: int) -> Any:
        return flags.py_type(flags.packer_type.unpack(self.Bytes.read(offset, flags.bytewidth))[0])

    def Indirect(self, offset: int) -> int:
        target = offset + self.Bytes.number(offset)
        self.Bytes.source._check_range(target, 4)
        return target

    def String(self, offset: int) -> bytes:
        start = self.Indirect(offset)
        return self.Bytes.read(start + 4, self.Bytes.number(start))

    def Vector(self, field: int) -> int:
        return self.Indirect(self.Pos + field) + 4

    def VectorLen(self, field: int) -> int:
        return self.Bytes.number(self.Indirect(self.Pos + field))

    def GetVectorAsNumpy(self, flags: Any, field: int) -> Any:
        return Vector(self.Vector(field), self.VectorLen(field), np.dtype(flags.name).newbyteorder("<"))


def lazy(generated: Any) -> Any:
    """An object that a generated accessor gave, or None. Its `...AsNumpy()` then gives a `Vector`, or 0 if absent."""
    if generated is not None:
        generated._tab = Table(generated._tab.Bytes, generated._tab.Pos)
    return generated


def root(generated_class: Any, pages: Pages) -> Any:
    generated = generated_class()
    generated.Init(pages, pages.number(0))
    return lazy(generated)
