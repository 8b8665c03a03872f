"""Asking h5py about any byte source.

Damaged files make HDF5's C library crash, loop for ever or take gigabytes, so it runs in a worker process
(`worker.py`). That starts with the first HDF5 file, and serves all later ones.
"""

import atexit
import os
import pickle
import sys
import threading
from contextlib import suppress
from functools import cache
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired, list2cmdline
from typing import Any, NamedTuple

from workbench.core import limits
from workbench.core.errors import AccessError, FormatError, WorkbenchError, require
from workbench.core.sources import ByteSource, reading
from workbench.core.text import printable
from workbench.formats.hdf5.records import Question, Read
from workbench.storage.buffer import Buffer
from workbench.storage.files import HEAD_BYTES

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SIGNATURE_OFFSETS = (0, 512, 1024, 2048)  # a user block, such as MATLAB's, may come first
_SLOWEST_FILTER = 2e6  # bytes a second
_COPIES = 4  # that exist at once while h5py decodes values and the worker sends them
_STALLED = 1  # the worker's exit status when its watchdog ends it


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_SIGNATURE, offset) for offset in _SIGNATURE_OFFSETS)


def stated_size(source: ByteSource) -> int:
    """The size of the whole file, as its superblock has it; 0 where addresses do not take the usual 8 bytes."""
    head = source.head(HEAD_BYTES)
    start = next((offset for offset in _SIGNATURE_OFFSETS if head.startswith(_SIGNATURE, offset)), len(head))
    block = head[start : start + 64].ljust(64, b"\0")
    version = block[8]
    if version > 3 or not block.startswith(b"\x08\x08", 13 if version < 2 else 9):
        return 0
    at = (40, 44, 28, 28)[version]
    return min(int.from_bytes(block[at : at + 8], "little"), limits.VALUES)


def ask(source: ByteSource, function: str, *arguments: Any, decoded_bytes: int = 0) -> Any:
    """What a function in `questions.py` gives for this file. One that decodes values is allowed more for them."""
    size = max(source.size, stated_size(source))  # HDF5 would refuse a truncated file whole
    seconds = limits.HDF5_STALL_SECONDS + decoded_bytes / _SLOWEST_FILTER
    question = Question(function, arguments, source.name, size, seconds, limits.HDF5_MEMORY + _COPIES * decoded_bytes)
    with reading():
        answer = _worker(os.getpid()).ask(question, source)
    if isinstance(answer, WorkbenchError):
        raise answer
    if isinstance(answer, _Ended):
        what = "made no progress on it" if answer.status == _STALLED else "crashed on it"
        answer = RuntimeError(f"the HDF5 library {what}, in a process of its own")
    if isinstance(answer, Exception) and size > source.size:
        raise FormatError(
            f"{source.name} is truncated: it has {source.size:,} of {size:,} bytes. Download or copy it again."
        )
    if isinstance(answer, Exception):
        raise FormatError(
            f"{source.name} is a damaged HDF5 file ({printable(str(answer), 200)}). Download or copy it again."
        )
    return answer


class _Ended(NamedTuple):
    """The worker ended, and gave no answer."""

    status: int


class _Worker:
    def __init__(self) -> None:
        self._process: Any = None  # a `Popen` while it runs
        self._lock = threading.Lock()
        atexit.register(self.stop)

    def ask(self, question: Question, source: ByteSource) -> Any:
        with self._lock:
            was_running = self._process is not None
            answer = self._converse(question, source)
            if was_running and isinstance(answer, _Ended) and answer.status != _STALLED:
                return self._converse(question, source)  # an earlier file, or a signal, may have been the cause
            return answer

    def _converse(self, question: Question, source: ByteSource) -> Any:
        buffer = Buffer(source)
        try:
            if self._process is None:
                self._start()
            message = self._exchange(question)
            while isinstance(message, Read):
                data, at = buffer.around(*message)
                message = self._exchange(data[at:])
        except BaseException:  # an interrupt or a failed read leaves it in the middle of a question
            self.stop()
            raise
        return message

    def _start(self) -> None:
        require("h5py", "Reading a Keras or HDF5 file")
        command = [sys.executable, "-P", "-m", "workbench.formats.hdf5.worker"]
        # BLAS is not used there, and each of its threads would count against the limit on memory.
        settings = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=os.environ | settings)
        if isinstance(self._receive(), _Ended):
            raise AccessError(
                "HDF5 files are read in a process of their own, which did not start. To see why, run: "
                + list2cmdline(command)
            )

    def _exchange(self, message: object) -> Any:
        with suppress(OSError):  # if it has ended, reading tells how
            pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
            self._process.stdin.flush()
        return self._receive()

    def _receive(self) -> Any:
        process = self._process
        try:
            return pickle.load(process.stdout)
        except (EOFError, pickle.UnpicklingError):
            with suppress(TimeoutExpired):
                process.wait(1)
            self.stop()
            return _Ended(process.returncode)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # this closes its pipes, and waits for it
                process.kill()


@cache
def _worker(process_id: int) -> _Worker:
    """One for each process, since a fork must not share its parent's pipes."""
    return _Worker()
