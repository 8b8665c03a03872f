"""Building a listing one tensor at a time, for formats whose headers are walked rather than decoded at once."""

from collections.abc import Hashable
from dataclasses import replace

from workbench.core import limits
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Finding
from workbench.core.dtypes import DType
from workbench.core.listing import Listing, objects
from workbench.core.sources import ByteSource
from workbench.core.stored import StoredArray
from workbench.core.text import plural, printable, some
from workbench.core.tiles import Shape
from workbench.formats.base import File


class Rows:
    """Plain tensors end up in the listing's columns, where scans can pack them; the others keep their arrays."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.names: list[str] = []
        self.ties: dict[int, Hashable] = {}  # by row
        self.files: dict[int, str] = {}  # by row, for tensors that lie in another file
        self._entries: list[tuple[Shape, DType, ByteSource | LazyArray, int]] = []

    def __len__(self) -> int:
        return len(self.names)

    def add_stored(self, name: str, shape: Shape, dtype: DType, source: ByteSource, offset: int) -> None:
        """A tensor that is row-major and little-endian from `offset` on."""
        self.names.append(name)
        self._entries.append((shape, dtype, source, offset))

    def add(self, name: str, array: LazyArray) -> None:
        self.names.append(name)
        if type(array) is StoredArray and array.row_major and not array.big_endian:
            self._entries.append((array.shape, array.dtype, array.source, array.offset))
        else:
            self._entries.append((array.shape, array.dtype, array, 0))

    def finish(self) -> tuple[Listing, list[Finding]]:
        """The listing, and a note where names had to be made unique."""
        limits.enforce(len(self), limits.TENSORS, "tensors", self.file.source.name)
        names, findings = self._unique_names()
        shapes, kinds, places, offsets = zip(*self._entries, strict=True) if names else ((), (), (), ())
        listing = Listing.stored(self.file.source, names, shapes, kinds, offsets, self.file.name)
        for column, changes in ((listing.ties, self.ties), (listing.files, self.files)):
            for row, value in changes.items():
                column[row] = value
        return replace(listing, places=objects(places, len(names))), findings

    def _unique_names(self) -> tuple[list[str], list[Finding]]:
        names = self.names
        if not "".join(names).isprintable():  # pandas cannot hold a lone surrogate
            names = [name.encode(errors="backslashreplace").decode() for name in names]
        taken = set(names)
        if len(taken) == len(names):
            return names, []
        copies: dict[str, int] = {}
        unique, renamed = [], []
        for name in names:
            copies[name] = copies.get(name, 0) + 1
            if copies[name] > 1:
                while (numbered := f"{name}#{copies[name]}") in taken:
                    copies[name] += 1
                renamed.append(numbered)
                name = numbered
            unique.append(name)
        message = f"{plural(len(renamed), 'tensor')} repeated an earlier name, so a number was added: {some(renamed)}."
        return unique, [Finding("note", self.file.name, message)]


def lost_finding(file: File, cause: str, lost: list[str], total: int) -> Finding:
    """The error for a file that still opens. `cause` is a sentence; `lost` names the tensors it costs."""
    cost = f"Lost: {plural(len(lost), 'tensor')} ({some(lost)}). " if lost else ""
    rest = f"{'The other ' if lost else ''}{plural(total - len(lost), 'tensor')} can still be read."
    return Finding("error", file.name, f"{printable(cause)} {cost}{rest} Download or copy it again.")
