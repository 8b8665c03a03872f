"""The threads of one scan.

An interrupt can leave a Future's lock held, and a ThreadPoolExecutor then waits for ever. These threads meet only in
SimpleQueues, whose calls are atomic.
"""

import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

Work = Callable[[threading.Event], Any]  # takes the event that asks it to stop
Outcome = SimpleQueue[Any]  # will hold the work's result, or what it raised


class Threads:
    """Up to `count` threads, which start as work is submitted."""

    def __init__(self, count: int) -> None:
        self._count, self._stop = count, threading.Event()
        self._threads: list[threading.Thread] = []
        self._queue: SimpleQueue[tuple[Work, Outcome] | None] = SimpleQueue()  # None ends every thread

    def submit(self, work: Work) -> Outcome:
        outcome: Outcome = SimpleQueue()
        self._queue.put((work, outcome))
        if len(self._threads) < self._count:
            self._threads.append(threading.Thread(target=self._serve, name="workbench", daemon=True))
            self._threads[-1].start()
        return outcome

    def _serve(self) -> None:
        for work, outcome in iter(self._queue.get, None):
            try:
                outcome.put(work(self._stop))
            except BaseException as error:
                outcome.put(error)
        self.no_more()

    def no_more(self) -> None:
        """Let the threads end once they have done what is submitted."""
        self._queue.put(None)

    def help_until(self, wanted: Outcome) -> None:
        """Work in the calling thread, until `wanted` is ready or all work is taken."""
        while wanted.empty():
            try:
                taken = self._queue.get_nowait()
            except Empty:
                return
            if taken is None:
                self.no_more()
                return
            work, outcome = taken
            outcome.put(work(self._stop))

    def stop(self, seconds: float) -> None:
        """Ask all work to stop, and wait that long for it. A thread that waits on a stalled server ends by itself."""
        self.no_more()
        self._stop.set()
        deadline = time.monotonic() + seconds
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(max(0, deadline - time.monotonic()))
