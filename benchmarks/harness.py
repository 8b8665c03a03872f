"""How a job is timed."""

import gc
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.core.scan import usable_cores

_MEGABYTE = 1 << 20
_MOST_BYTES_TOUCHED = 3 << 30  # more than any job writes or returns
_BYTES_TOUCHED_PER_SECOND = 10 << 30  # of the job's time; no job fills memory faster
_NEEDS_NO_WARM_UP = 5  # seconds


class Times(NamedTuple):
    """Medians, in seconds."""

    ours: float
    peer: float | None
    reading: float | None


class Verdict(NamedTuple):
    text: str
    met: bool


Target = Callable[["Case", Times], Verdict]


@dataclass
class Case:
    title: str
    ours: Callable[[], Any]
    peer: Callable[[], Any] | None = None
    peer_name: str = ""
    agree: Callable[[Any, Any], Any] | None = None  # raises unless our answer and the peer's agree
    targets: Sequence[Target] = ()  # from targets.py
    reads: Sequence[Path] = ()  # files that any solution must read
    before: Callable[[], Any] = lambda: None  # untimed, before every run of either side


class _Side:
    """Our code or the peer's, with the seconds that each run took."""

    def __init__(self, function: Callable[[], Any], before: Callable[[], Any]) -> None:
        self._function, self._before = function, before
        self.seconds: list[float] = []

    def run(self) -> Any:
        self._before()
        gc.collect()
        if self.seconds:
            # A virtual machine hands free pages back to its host, and the side that drew them would pay for that.
            size = min(_MOST_BYTES_TOUCHED, int(_BYTES_TOUCHED_PER_SECOND * self.seconds[-1]))
            np.empty(size, np.uint8)[::4096] = 1
        time.sleep(0.05)  # the other side's idle threads spin for a while
        started = time.perf_counter()
        answer = self._function()
        self.seconds.append(time.perf_counter() - started)
        return answer


def measure(case: Case, runs: int) -> Times:
    """Medians of alternating runs, after one that warms the caches and checks the answers."""
    ours = _Side(case.ours, case.before)
    peer = _Side(case.peer, case.before) if case.peer else None
    our_answer = ours.run()
    peer_answer = peer.run() if peer else None
    if case.agree:
        case.agree(our_answer, peer_answer)
    del our_answer, peer_answer

    for number in range(1, runs + 1):
        ours.run()
        # A slow peer's first run counts as one of its runs, which keeps the whole set short.
        if peer and (number < runs or min(peer.seconds) < _NEEDS_NO_WARM_UP):
            peer.run()
    return Times(
        ours=statistics.median(ours.seconds[-runs:]),
        peer=statistics.median(peer.seconds[-runs:]) if peer else None,
        reading=statistics.median(_seconds_to_read(case.reads) for _ in range(runs)) if case.reads else None,
    )


def _seconds_to_read(paths: Sequence[Path]) -> float:
    """Read the files on every core, 32 MB a task, through one reused buffer each."""

    def read(path: Path, start: int) -> None:
        room = np.empty(_MEGABYTE + 64, np.uint8)
        buffer = room[-room.ctypes.data % 64 :][:_MEGABYTE]  # an unaligned one can be five times slower
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            for _ in range(32):
                file.readinto(buffer)

    parts = [(path, start) for path in paths for start in range(0, path.stat().st_size, 32 * _MEGABYTE)]
    started = time.perf_counter()
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(lambda part: read(*part), parts))
    return time.perf_counter() - started


class CannotRun(Exception):
    """The peer or the hardware is not here, so the row is skipped. The text says what is needed."""


def peer_path(variable: str, what: str) -> Path:
    """Where a peer is that the project's own environment lacks."""
    if not os.environ.get(variable) or not (path := Path(os.environ[variable])).exists():
        raise CannotRun(f"set {variable} to the path of {what}")
    return path


def python(code: str, **environment: str) -> str:
    """Run code in a new process, and give what it prints."""
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)
