"""The one block scan: cut arrays into cache-sized blocks, run a kernel on each, and merge the results."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from concurrent.futures import wait as wait_for
from contextlib import ExitStack
from functools import partial, reduce
from queue import Empty
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from workbench.core import job_cache, tiles
from workbench.core.arrays import LazyArray, shared_tile
from workbench.core.checksums import Run, noted_runs, noting_runs
from workbench.core.errors import ArgumentError
from workbench.core.job_cache import JobCache
from workbench.core.progress import Progress
from workbench.core.sources import reading, unless_stopped
from workbench.core.threads import Outcome, Threads
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array

Partial = TypeVar("Partial")
ExecutorLike = Any  # None for the default threads, a concurrent.futures.Executor, or a Dask client

BLOCK_BYTES = 2 << 20  # smaller blocks fit a nearer cache, but lose more to Python's overhead
REMOTE_BLOCK_BYTES = 4 << 20
# For kernels that keep up with reading: with half as many blocks they hold the GIL half as long.
LARGE_BLOCK_BYTES = 4 << 20
_SMALLEST_TASK, _USUAL_TASK = 4 << 20, 64 << 20
_MOST_TASKS = 2000  # few enough for a cluster's scheduler
_JOB_BYTES = 64 << 10  # the cost of starting a job, as bytes that could be scanned meanwhile
MOST_THREADS = 16  # beyond this the GIL is the limit, and memory would pass its bound
_REMOTE_THREADS = 8
_SETTLE_SECONDS = 3  # tasks that still run after an error might write to a file that the caller is about to remove
_WAKE_SECONDS = 0.2  # to show progress, and to let Ctrl-C through on Windows

# glibc returns freed memory to the system once it exceeds twice the largest allocation that was ever freed. Freeing
# this one, which is never touched, lets each thread keep its buffers. Without it a large diff faults them in again
# for every task, and takes at least a fifth longer.
np.empty(4 * REMOTE_BLOCK_BYTES, np.uint8)


class Job(NamedTuple):
    """Arrays of one shape to be scanned in step. `context` is anything picklable that the kernel needs."""

    arrays: tuple[LazyArray, ...]
    context: Any = None
    tile: Shape | None = None  # chosen from the arrays when None


class Piece(NamedTuple):
    """Blocks of one job that follow each other, and go to one thread or worker. `start` and `stop` count blocks."""

    job: Job
    tile: Shape
    start: int
    stop: int

    def boxes(self) -> list[Box]:
        return list(tiles.boxes(self.job.arrays[0].shape, self.tile, self.start, self.stop))

    def blocks(self) -> Iterator[tuple[Array, ...]]:
        """For each box, the block of each array. It lasts only until the next ones are read."""
        readers = [array.read_tiles(self.tile, self.start, self.stop) for array in self.job.arrays]
        return unless_stopped(zip(*readers, strict=True))


class _Done(NamedTuple, Generic[Partial]):
    parts: list[tuple[int, Partial]]  # with the job's number
    runs: list[Run]


class _Task(NamedTuple, Generic[Partial]):
    kernel: Callable[[Piece], Partial]
    pieces: dict[int, Piece]  # by the job's number
    caches: dict[int, JobCache]  # likewise
    nbytes: int
    notes_runs: bool  # whether the caller wants the CRCs of what is read

    def run(self, stop: threading.Event | None = None) -> _Done[Partial]:
        if self.notes_runs:
            return _Done(*noting_runs(partial(self._parts, stop)))
        return _Done(self._parts(stop), [])

    def _parts(self, stop: threading.Event | None) -> list[tuple[int, Partial]]:
        results = []
        with reading(stop):
            for number, piece in unless_stopped(self.pieces.items()):
                # Taken out, so that a job's cache is freed with its last piece. A task may be run twice.
                with job_cache.using(self.caches.pop(number, JobCache())):
                    results.append((number, self.kernel(piece)))
        return results


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def keep_first(first: Partial, _: Partial) -> Partial:
    """The merge for kernels that write their result elsewhere."""
    return first


def scan(
    jobs: Sequence[Job],
    kernel: Callable[[Job, Box], Partial],
    merge: Callable[[Partial, Partial], Partial] = keep_first,
    *,
    executor: ExecutorLike = None,
    label: str = "Scanning",
    most_threads: int = MOST_THREADS,
) -> list[Partial | None]:
    """For each job, `kernel(job, box)` over all its blocks, merged in row-major order of the blocks.

    A job with no values gives None. The kernel reads its own block, with `job.arrays[i].read(box)`. It and `merge`
    must be picklable, and `merge` may reuse its first argument. How the work is cut does not depend on the
    executor, so every executor gives the same bits. A kernel with large tiles lowers `most_threads` to bound memory.
    """
    return scan_pieces(
        jobs, block_by_block(kernel, merge), merge, executor=executor, label=label, most_threads=most_threads
    )


def block_by_block(
    kernel: Callable[[Job, Box], Partial], merge: Callable[[Partial, Partial], Partial] = keep_first
) -> Callable[[Piece], Partial]:
    """A kernel for pieces, from one for single blocks."""
    return partial(_each_block, kernel, merge)


def _each_block(
    kernel: Callable[[Job, Box], Partial], merge: Callable[[Partial, Partial], Partial], piece: Piece
) -> Partial:
    return reduce(merge, (kernel(piece.job, box) for box in unless_stopped(piece.boxes())))


def scan_pieces(
    jobs: Sequence[Job],
    kernel: Callable[[Piece], Partial],
    merge: Callable[[Partial, Partial], Partial],
    *,
    executor: ExecutorLike = None,
    label: str = "Scanning",
    most_threads: int = MOST_THREADS,
    usual_task: int = _USUAL_TASK,
) -> list[Partial | None]:
    """The same for a kernel that loops over `piece.blocks()` itself, which costs less and lets it keep state.

    `usual_task` is in bytes. Each task holds the GIL for about 0.15 ms, and progress moves only as tasks end.
    """
    sources = [{source for array in job.arrays for source in array.sources()} for job in jobs]
    remote = any(source.remote for found in sources for source in found)
    sizes = [sum(array.size * array.dtype.carrier.itemsize for array in job.arrays) for job in jobs]
    total = sum(sizes)
    in_order = [any(source.sequential for source in found) for found in sources]
    work = total + _JOB_BYTES * len(jobs)
    task_bytes = max(_SMALLEST_TASK, min(work // (2 * most_threads), usual_task), work // _MOST_TASKS)
    runs = noted_runs.get()

    def tasks() -> Iterator[_Task[Partial]]:
        """Large jobs are cut into pieces of about `task_bytes`, and small ones share a task."""
        pieces: dict[int, Piece] = {}
        caches: dict[int, JobCache] = {}
        nbytes = 0
        for number, (job, size) in enumerate(zip(jobs, sizes, strict=True)):
            if not size:
                continue
            tile = job.tile or block_tile(job.arrays, REMOTE_BLOCK_BYTES if remote else BLOCK_BYTES)
            blocks = tiles.count_boxes(job.arrays[0].shape, tile)
            blocks_per_piece = blocks if in_order[number] else max(1, task_bytes * blocks // size)
            cache = JobCache()
            for start in range(0, blocks, blocks_per_piece):
                stop = min(start + blocks_per_piece, blocks)
                pieces[number] = Piece(job, tile, start, stop)
                caches[number] = cache
                nbytes += size * stop // blocks - size * start // blocks
                is_full = nbytes + _JOB_BYTES * len(pieces) >= task_bytes * 3 // 4
                if stop < blocks or is_full:
                    yield _Task(kernel, pieces, caches, nbytes, runs is not None)
                    pieces, caches, nbytes = {}, {}, 0
        if pieces:
            yield _Task(kernel, pieces, caches, nbytes, runs is not None)

    if remote:
        threads = min(max(usable_cores(), _REMOTE_THREADS), most_threads)
    elif total <= max(_SMALLEST_TASK * 3 // 2, _JOB_BYTES * len(jobs)):
        threads = 1  # too little work to start threads for, or pieces so small that they would only contend for the GIL
    else:
        threads = min(usable_cores(), most_threads)
    may_stall = remote or any(in_order)
    results: list[Any] = [None] * len(jobs)
    with Progress(label, total) as progress, ExitStack() as cleanup:
        if executor is None:
            finished = _run_here(tasks(), threads, may_stall, progress, cleanup)
        else:
            finished = _run_on(executor, tasks(), progress, cleanup)
        for done in finished:
            if runs is not None:
                runs += done.runs
            for number, part in done.parts:
                results[number] = part if results[number] is None else merge(results[number], part)
    return results


def block_tile(arrays: tuple[LazyArray, ...], nbytes: int) -> Shape:
    """A tile of about `nbytes` from each of several arrays of one shape."""
    itemsize = max(2, *(array.dtype.carrier.itemsize for array in arrays))
    values = nbytes // itemsize
    return arrays[0].tile(values) if len(arrays) == 1 else shared_tile(arrays, values)


def _run_here(
    tasks: Iterator[_Task[Partial]], count: int, may_stall: bool, progress: Progress, cleanup: ExitStack
) -> Iterator[_Done[Partial]]:
    """Each task's results, in order. Only a few tasks are in flight, so finished ones cannot pile up.

    The caller is one of the `count` threads, since waking it for each result would hold up the others. Where a task
    may stall it only waits, so that it can show progress.
    """
    if count == 1 and not may_stall:
        for task in tasks:
            yield task.run()
            progress.advance(task.nbytes)
        return
    threads = Threads(count if may_stall else count - 1)
    cleanup.callback(threads.stop, _SETTLE_SECONDS)
    waiting: deque[tuple[Outcome, int]] = deque()

    def oldest() -> _Done[Partial]:
        outcome, nbytes = waiting.popleft()
        if not may_stall:
            threads.help_until(outcome)
        while True:
            try:
                result: _Done[Partial] | BaseException = outcome.get(timeout=_WAKE_SECONDS)
                break
            except Empty:
                progress.advance(0)
        if isinstance(result, BaseException):
            raise result
        progress.advance(nbytes)
        return result

    for task in tasks:
        waiting.append((threads.submit(task.run), task.nbytes))
        if len(waiting) >= 3 * count:
            yield oldest()
    threads.no_more()
    while waiting:
        yield oldest()


def _run_on(
    given: ExecutorLike, tasks: Iterator[_Task[Partial]], progress: Progress, cleanup: ExitStack
) -> Iterator[_Done[Partial]]:
    """The same on a caller's executor."""
    executor, window = _as_executor(given)
    waiting: deque[tuple[Future[_Done[Partial]], int]] = deque()
    cleanup.callback(lambda: wait_for([future for future, _ in waiting if not future.cancel()], _SETTLE_SECONDS))

    def oldest() -> _Done[Partial]:
        future, nbytes = waiting[0]
        while not future.done() and not wait_for([future], _WAKE_SECONDS).done:
            progress.advance(0)
        waiting.popleft()
        progress.advance(nbytes)
        return future.result()

    for task in tasks:
        waiting.append((executor.submit(task.run), task.nbytes))
        if len(waiting) >= window:
            yield oldest()
    while waiting:
        yield oldest()


def _as_executor(executor: ExecutorLike) -> tuple[Executor, int]:
    """A caller's executor, and how many tasks to keep in flight on it."""
    if hasattr(executor, "get_executor"):  # a Dask client
        return executor.get_executor(pure=False), max(16, 4 * sum(executor.nthreads().values()))
    if isinstance(executor, Executor):
        return executor, 4 * getattr(executor, "_max_workers", MOST_THREADS)
    raise ArgumentError(
        f"executor= takes a concurrent.futures.Executor or a Dask client, not a {type(executor).__name__}."
    )
