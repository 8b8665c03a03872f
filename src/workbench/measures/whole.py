"""The scan, for work that takes each array whole."""

from collections.abc import Callable, Sequence
from typing import TypeVar, cast

from workbench.core.blas import blas_limited
from workbench.core.scan import MOST_THREADS, ExecutorLike, Job, scan, usable_cores
from workbench.core.tiles import Box

Result = TypeVar("Result")


def scan_whole(
    jobs: Sequence[Job], kernel: Callable[[Job, Box], Result], bytes_held: int, executor: ExecutorLike, label: str
) -> list[Result]:
    """`kernel` once for each job, on as many threads as can each hold `bytes_held`. No array may be empty."""
    import psutil

    fit_in_memory = psutil.virtual_memory().available // 2 // max(bytes_held, 1)
    threads = max(1, min(len(jobs), fit_in_memory, usable_cores(), MOST_THREADS))
    jobs = [job._replace(tile=job.arrays[0].shape) for job in jobs]
    # BLAS's own threads would fight ours for the cores, so it gets only those that we leave idle.
    with blas_limited(max(1, usable_cores() // threads)):
        return cast(list[Result], scan(jobs, kernel, executor=executor, label=label, most_threads=threads))
