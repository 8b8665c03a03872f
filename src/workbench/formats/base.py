"""What a format module is given, and what it provides.

A module for a file format has:

    def recognise(file: File) -> bool      by content, cheaply, and without raising on foreign bytes
    def read(file: File) -> Checkpoint     from headers alone

A module for a folder format has `recognise_folder(folder)` and `read_folder(folder)` instead.
Either is then named in `formats.registry`.
"""

from dataclasses import dataclass
from functools import cached_property

from workbench.core.folders import Folder
from workbench.core.sources import ByteSource

HEAD_BYTES = 4096


@dataclass(frozen=True, eq=False)
class File:
    source: ByteSource
    name: str  # inside its folder; this is what the table's `file` column shows
    folder: Folder | None = None  # for external data and the like

    @classmethod
    def inside(cls, folder: Folder, name: str) -> "File":
        return cls(folder.source(name), name, folder)

    @cached_property
    def head(self) -> bytes:
        """The first few kilobytes."""
        return self.source.head(HEAD_BYTES)
