"""What a pickle is parsed into, besides numbers, text, tuples and lists."""

from typing import Any, NamedTuple

import msgspec

from workbench.core import limits
from workbench.core.sources import ByteSource


class Global(NamedTuple):
    """A class or function that the pickle names."""

    path: str


class _Record(msgspec.Struct, eq=False):
    """A large file has several for each tensor, and a Struct is made in a third of a plain class's time."""

    __repr__ = object.__repr__  # printing what it holds might never end


class Persistent(_Record):
    """A reference to data outside the pickle, such as a tensor's storage."""

    id: Any


class Skipped(NamedTuple):
    """Bytes that were left in the file, such as an array's values."""

    source: ByteSource
    offset: int
    size: int
    isold_text: bool

    def read(self) -> "bytes | OldText":
        limits.enforce(self.size, limits.PICKLE_BYTES, "bytes in one pickled value", self.source.name)
        data = self.source.read(self.offset, self.size)
        return old_text(data) if self.isold_text else data


class Pairs(list[Any]):
    """A dict, as its keys and values in turn."""

    __slots__ = ()


class OldText(str):
    """A Python 2 string, which may stand for bytes."""

    encoding = "utf-8"  # which gives those bytes back


def old_text(data: bytes) -> OldText:
    """UTF-8 as torch reads it, or else Latin-1, as detectron2 does."""
    try:
        return OldText(data.decode())
    except UnicodeDecodeError:
        text = OldText(data.decode("latin-1"))
        text.encoding = "latin-1"
        return text


class Call(_Record):
    """An object that unpickling would make by calling `function`, and what would then be put into it."""

    function: Any
    args: Any
    state: Any = None
    pairs: Pairs | None = None
    items: list[Any] | None = None

    @property
    def path(self) -> str:
        """The name of what is called, or "" where that is itself computed."""
        return self.function.path if type(self.function) is Global else ""


class Pickle(NamedTuple):
    root: Any
    end: int
    steps: int  # a measure of its size, for bounding later work on it
    names: list[str]  # every class and function that it names
    references: list[Persistent]
