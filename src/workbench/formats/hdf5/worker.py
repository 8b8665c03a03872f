"""The process in which HDF5's C library runs, so that a damaged file that crashes it takes nothing else along.

It reads a pickled `Question` from its input, and writes `Read`s and then the answer or an error. It opens no file:
all bytes come from its parent, which can reach URLs and archives too.
"""

import faulthandler
import importlib
import io
import os
import pickle
import signal
import sys
import time
from contextlib import suppress
from typing import Any

import h5py

from workbench.core import limits
from workbench.core.errors import WorkbenchError
from workbench.formats.hdf5 import questions
from workbench.formats.hdf5.records import Question, Read

_PAGE_BYTES, _MOST_PAGES = 4 << 10, 16 << 10


class _Parent:
    def __init__(self) -> None:
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # whatever a library prints must not pass for a message

    def exchange(self, message: object) -> Any:
        """Send a message, and wait for the next one however long it takes."""
        faulthandler.cancel_dump_traceback_later()
        self._output.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        self._output.flush()
        return pickle.load(sys.stdin.buffer)


class _ParentsFile(io.RawIOBase):
    def __init__(self, parent: _Parent, question: Question) -> None:
        self._parent, self._question = parent, question
        self._pages: dict[int, bytes] = {}
        self._position = 0
        self._restart_watchdog()

    def _restart_watchdog(self) -> None:
        """It ends this process with status 1, even while a loop in C holds the GIL."""
        faulthandler.dump_traceback_later(self._question.stall_seconds, exit=True)
        self._next_restart = time.monotonic() + self._question.stall_seconds / 10

    def note_progress(self) -> None:
        if time.monotonic() > self._next_restart:
            self._restart_watchdog()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._question.file_size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        limits.enforce(len(buffer), limits.HEADER_BYTES, "bytes in one HDF5 structure", self._question.file_name)
        first, skipped = divmod(self._position, _PAGE_BYTES)
        numbers = range(first, first + -(-(skipped + len(buffer)) // _PAGE_BYTES))
        if not all(number in self._pages for number in numbers):
            self._fetch(numbers)
        memoryview(buffer)[:] = b"".join(map(self._pages.__getitem__, numbers))[skipped : skipped + len(buffer)]
        self._position += len(buffer)
        return len(buffer)

    def _fetch(self, numbers: range) -> None:
        """Pages past the end of a truncated file are zeros."""
        if len(self._pages) > _MOST_PAGES:
            self._pages.clear()
        data = self._parent.exchange(Read(numbers.start * _PAGE_BYTES, len(numbers) * _PAGE_BYTES))
        self._restart_watchdog()
        for count in range(max(len(numbers), len(data) // _PAGE_BYTES)):
            page = data[count * _PAGE_BYTES : (count + 1) * _PAGE_BYTES]
            self._pages[numbers.start + count] = page.ljust(_PAGE_BYTES, b"\0")


def _answer(parent: _Parent, question: Question) -> Any:
    _limit_memory(question.memory_bytes)
    stream = _ParentsFile(parent, question)
    try:
        with h5py.File(stream, "r") as file:
            opened = questions.Opened(file, question.file_name, stream.note_progress)
            return getattr(questions, question.function)(opened, *question.arguments)
    except WorkbenchError as error:
        return error
    except Exception as error:  # h5py turns the C library's errors into whichever of Python's is nearest
        return RuntimeError(str(error) or type(error).__name__)


def _limit_memory(most: int) -> None:
    """HDF5 allocates whatever a damaged length claims. Windows has no such limits, and macOS may refuse them."""
    with suppress(ImportError, ValueError, OSError):
        resource = importlib.import_module("resource")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash leaves no file behind
        resource.setrlimit(resource.RLIMIT_DATA, (most, resource.getrlimit(resource.RLIMIT_DATA)[1]))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what an interrupt ends
    parent, message = _Parent(), None  # the first message says that it is ready
    with suppress(EOFError, BrokenPipeError):
        while True:
            message = _answer(parent, parent.exchange(message))


if __name__ == "__main__":
    main()
