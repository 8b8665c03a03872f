"""Tensors that several of a checkpoint's files hold whole. One copy is read, and the others should equal it."""

from collections.abc import Sequence
from typing import NamedTuple

from workbench.core.arrays import LazyArray


class Copies(NamedTuple):
    name: str
    files: Sequence[str]
    arrays: Sequence[LazyArray]  # one for each file; the first is the one that is read

    @classmethod
    def of(cls, name: str, by_file: dict[str, LazyArray]) -> list["Copies"]:
        """One entry, or none where fewer than two copies can be read."""
        readable = {file: array for file, array in by_file.items() if not array.why_unreadable and array.size}
        return [cls(name, tuple(readable), tuple(readable.values()))] if len(readable) > 1 else []

    @property
    def is_weight(self) -> bool:
        """Each rank may well have a seed, a counter or a loss of its own."""
        return self.arrays[0].dtype.is_floating and self.arrays[0].size > 1
