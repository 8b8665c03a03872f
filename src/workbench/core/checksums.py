"""The CRCs that a file records for parts of itself, and those of the bytes that a scan reads anyway."""

import os
from array import array
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import NamedTuple, TypeVar

import numpy as np

from workbench.core.crcs import CRC32, Algorithm
from workbench.core.types import Array

Result = TypeVar("Result")


class Spans(NamedTuple):
    """Ranges of bytes and their CRCs, as columns, since a file may have a million members."""

    starts: Array
    stops: Array
    crcs: Array


class Run(NamedTuple):
    """One read, cut where members end."""

    key: bytes  # of the source's `Checksums`
    spans: Spans


# Where the reads of this thread are noted; None outside a check or a save.
noted_runs: ContextVar[list[Run] | None] = ContextVar("noted_runs", default=None)


def noting_runs(work: Callable[[], Result]) -> tuple[Result, list[Run]]:
    """The work's result, and the runs that it read. A context of its own ends with it, even on an interrupt."""
    runs: list[Run] = []
    context = copy_context()
    context.run(noted_runs.set, runs)
    return context.run(work), runs


class Checksums:
    """The members of one byte source, each with the CRC that it should have."""

    def __init__(self, algorithm: Algorithm = CRC32) -> None:
        self.algorithm = algorithm
        self.key = os.urandom(8)  # it survives pickling, so runs that a worker read find their way back
        self._numbers = array("q")  # each member's start, stop and CRC
        self._members: Spans | None = None

    def add(self, start: int, size: int, crc: int) -> None:
        self._numbers.fromlist([start, start + size, crc])
        self._members = None

    def members(self) -> Spans:
        """In the order of the file, each once."""
        if self._members is None:
            rows = np.array(self._numbers, np.int64).reshape(-1, 3)
            _, first_of_each = np.unique(rows[:, 0], return_index=True)
            self._members = Spans(*np.ascontiguousarray(rows[first_of_each].T))
        return self._members

    def note(self, offset: int, data: memoryview) -> None:
        """Take the CRC of bytes that were just read, while they are in the cache, if this thread is asked to."""
        runs = noted_runs.get()
        if runs is None:
            return
        members, end = self.members(), offset + len(data)
        touched = slice(members.stops.searchsorted(offset, "right"), members.starts.searchsorted(end))
        starts, stops = np.maximum(members.starts[touched], offset), np.minimum(members.stops[touched], end)
        inside = zip((starts - offset).tolist(), (stops - offset).tolist(), strict=True)
        crcs = np.array([self.algorithm.of(data[start:stop]) for start, stop in inside], np.int64)
        runs.append(Run(self.key, Spans(starts, stops, crcs)))
