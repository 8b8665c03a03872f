"""Parsing one pickle, within a bound on the work, with errors that say what is wrong with its file."""

import gc
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from workbench.core import limits
from workbench.core.errors import FormatError, LimitError, WorkbenchError
from workbench.core.sources import ByteSource
from workbench.formats.pickles.machine import LazyMachine, Machine
from workbench.formats.pickles.objects import Pickle


class CutShort(FormatError):
    """The bytes end before the pickle does."""


@contextmanager
def without_collection() -> Iterator[None]:
    """Pause the cycle collector, which would pass over millions of new objects again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def parse(data: bytes, start: int, where: str, file_bytes: int) -> Pickle:
    """The pickle at `start`. Its work is bounded by the size of its file, since `data` may have been inflated."""
    return _parse(Machine(data, start, where), file_bytes)


def parse_lazily(source: ByteSource, start: int, end: int, where: str) -> Pickle:
    """The pickle at `start`, with its long runs of bytes as `Skipped`. It may not pass `end`."""
    return _parse(LazyMachine(source, start, end, where), source.origin.size)


def _parse(machine: Machine, file_bytes: int) -> Pickle:
    where, start = machine.where, machine.position
    most_steps = min(1_000_000 + 20 * file_bytes, 20 * limits.TENSORS)
    try:
        if machine.run(most_steps):
            steps = min(machine.position - start - machine.skipped, most_steps)
            return Pickle(machine.stack.pop(), machine.position, steps, list(machine.names), machine.references)
    except WorkbenchError:
        raise
    except (IndexError, KeyError, TypeError, ValueError, OverflowError, struct.error) as error:
        reach = machine.position + (8 if isinstance(error, struct.error) else 0)  # a number takes up to 8 bytes
        if reach >= machine.end:
            raise CutShort(
                f"{where} is truncated inside its pickle, so no tensor can be found. Download or copy it again."
            ) from None
        raise FormatError(
            f"The pickle in {where} is damaged near byte {machine.position:,} "
            f"({type(error).__name__}: {error!s:.100}). Download or save the file again."
        ) from None
    raise LimitError(
        f"The pickle in {where} takes more than {most_steps:,} steps, which no checkpoint of its size does. "
        "It is damaged or hostile: get it again from a source that you trust."
    )
