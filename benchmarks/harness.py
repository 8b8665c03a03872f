"""How a job is timed. Each `bench_*.py` module has `cases(inputs)`, which yields `Case`s."""

import gc
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.scan import usable_cores

_MOST_WARMED, _WARMED_A_SECOND = 3 << 30, 10 << 30  # bytes; more than a job writes or returns


@dataclass
class Case:
    name: str
    ours: Callable[[], Any]
    peer: Callable[[], Any] | None = None
    peer_name: str = ""
    agree: Callable[[Any, Any], Any] | None = None  # raises unless our answer and the peer's agree
    reads: Sequence[Path] = ()  # files that any solution must read
    target: float | None = None  # times the peer's speed
    limit_ms: float | None = None
    before: Callable[[], Any] | None = None  # untimed, before every run of either side
    own_process: bool = False  # the work is in a child process, so its memory is not seen


@dataclass
class Result:
    case: Case
    ours: float
    peer: float | None
    reading: float | None
    peak_bytes: int | None

    @property
    def ratio(self) -> float | None:
        return self.peer and self.peer / self.ours

    @property
    def met(self) -> bool:
        fast = not self.case.target or self.ratio >= self.case.target
        return fast and (not self.case.limit_ms or 1000 * self.ours <= self.case.limit_ms)


def read_plainly(paths: Sequence[Path]) -> None:
    """Read the bytes on every core, into one reused buffer each."""

    def read(path: Path, start: int) -> None:
        room = np.empty((1 << 20) + 64, np.uint8)
        buffer = room[-room.ctypes.data % 64 :][: 1 << 20]  # an unaligned one can be five times slower
        with open(path, "rb", buffering=0) as file:
            file.seek(start)
            for _ in range(32):
                file.readinto(buffer)

    parts = [(path, start) for path in paths for start in range(0, os.path.getsize(path), 32 << 20)]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(read, *zip(*parts, strict=True)))


def python(code: str, **environment: str) -> str:
    """Run code in a new process, and give what it prints."""
    return subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, text=True)


def command(*arguments: object) -> str:
    """Run the `workbench` command, and give what it prints."""
    done = subprocess.run([sys.executable, "-m", "workbench", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode < 2, done.stderr
    return done.stdout


def measure(case: Case, runs: int) -> Result:
    """Medians of alternating runs, after one that warms the page cache and checks the answers."""

    last: dict[object, float] = {}

    def timed(function: Callable[[], Any]) -> tuple[float, Any]:
        if case.before:
            case.before()
        gc.collect()
        # A virtual machine hands free pages back to its host, and the side that drew them would pay to get them again.
        np.empty(min(_MOST_WARMED, int(_WARMED_A_SECOND * last.get(function, 0))), np.uint8)[::4096] = 1
        time.sleep(0.05)  # the other side's idle threads spin for a while
        started = time.perf_counter()
        answer = function()
        last[function] = time.perf_counter() - started
        return last[function], answer

    sides = [case.ours, case.peer, (lambda: read_plainly(case.reads)) if case.reads else None]
    answers = [side and timed(side)[1] for side in sides]
    if case.agree:
        case.agree(*answers[:2])
    del answers
    rounds = [[side and timed(side)[0] for side in sides] for _ in range(runs)]
    medians = [side and statistics.median(times) for side, times in zip(sides, zip(*rounds, strict=True), strict=True)]

    peak = None
    if not case.own_process:
        last.clear()
        tracemalloc.start()
        timed(case.ours)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return Result(case, *medians, peak)
