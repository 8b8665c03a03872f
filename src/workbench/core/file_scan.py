"""Scanning the float tensors of local files with kernels that read their own blocks.

In a plain loop over tensors and blocks, Python holds the GIL for a twentieth of a quick scan, so many threads queue for
it. Here a file's tensors are one job, as if they lay end to end, and one call covers many blocks. Blocks can then be
small enough to stay in a core's own cache between being read and being reduced.
"""

import os
import threading
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from operator import iadd
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from workbench.core import dtypes, job_cache
from workbench.core.arrays import LazyArray
from workbench.core.checksums import noted_runs
from workbench.core.listing import Listing
from workbench.core.packs import LARGEST_PACKED
from workbench.core.scan import ExecutorLike, Job, Piece, scan_pieces
from workbench.core.sources import FileSource, descriptors, read_buffer, unless_stopped
from workbench.core.stored import StoredArray
from workbench.core.types import Array

_BUFFER_BYTES = 512 << 10  # for the blocks of all listings together
_CALL_SECONDS, _FEWEST_BLOCKS = 0.02, 16  # for one call of a kernel; an interrupt is seen only between calls
_TASK_BYTES = 128 << 20  # of each listing
_FEW_SMALL = 1000  # tensors; more than this are quicker to read in packs
_KERNEL_TYPES = {dtypes.BFLOAT16: np.uint16, dtypes.FLOAT16: np.int16, dtypes.FLOAT32: np.float32}


class FileReduction(NamedTuple):
    """What to work out for each tensor. Its members must be picklable.

    `kernel(starts, first, stop, totals, failed, *places)` goes through `file_kernels.blocks_between(starts, first,
    stop, …)`, reads each block from each listing's place with `file_kernels.read_block`, and merges what it finds into
    that tensor's record in `totals`. It marks in `failed` each tensor that it cannot read or cannot reduce.
    """

    kernel: Callable[..., None]
    result: Any  # a NamedTuple of numbers, whose zeros change nothing in a merge
    record: np.dtype  # the same fields
    merge: Callable[[Any, Any], Any]
    label: str


class _Tensors(NamedTuple):
    """Those of one job: they have one file and one dtype in each listing."""

    rows: list[int]
    starts: list[int]  # of each, and then the end of the last, in values, as if they lay end to end
    offsets: list[Array]  # for each listing, where each is in its file


class _Found(NamedTuple):
    rows: list[int]
    totals: Array
    failed: Array


def scan_in_files(
    listings: Sequence[Listing], rows: Array, reduction: FileReduction, executor: ExecutorLike
) -> dict[int, Any]:
    """By row, the results for those of `rows` that could be scanned this way. The listings have the same shapes.

    The others are for the usual scan, which also explains any read that failed here.
    """
    jobs = _jobs(listings, rows) if hasattr(os, "pread") else []
    if not jobs:
        return {}
    kernel = partial(_scan_piece, reduction.kernel, reduction.record)
    results: dict[int, Any] = {}
    given_up = set()
    task = _TASK_BYTES * len(listings)
    for pieces in scan_pieces(jobs, kernel, iadd, executor=executor, label=reduction.label, usual_task=task):
        for found in pieces or ():
            for row, fields, failed in zip(found.rows, found.totals.tolist(), found.failed.tolist(), strict=True):
                part = reduction.result._make(fields)
                results[row] = reduction.merge(results[row], part) if row in results else part
                if failed:
                    given_up.add(row)
    return {row: result for row, result in results.items() if row not in given_up}


def _jobs(listings: Sequence[Listing], rows: Array) -> list[Job]:
    groups: dict[tuple[Any, ...], dict[int, list[int]]] = defaultdict(dict)  # by files and dtypes: each row's offsets
    sizes = listings[0].nbytes[rows]
    is_large = sizes > LARGEST_PACKED
    takes_small_ones = is_large.any() and np.count_nonzero(~is_large) <= _FEW_SMALL
    for row in rows[sizes > 0 if takes_small_ones else is_large].tolist():
        arrays = [array for listing in listings if _can_be_read_by_a_kernel(array := listing.array(row))]
        if len(arrays) == len(listings):
            groups[tuple((array.source, array.dtype) for array in arrays)][row] = [array.offset for array in arrays]
    jobs = []
    for files_and_dtypes, offsets in groups.items():
        in_order = sorted(offsets, key=offsets.__getitem__)
        starts = [0, *accumulate(listings[0].params[in_order].tolist())]
        tensors = _Tensors(in_order, starts, list(np.array([offsets[row] for row in in_order]).T.copy()))
        # These stand for the tensors end to end, so that the scan can cut and count the work. They are never read.
        joined = tuple(StoredArray(source, 0, (starts[-1],), dtype) for source, dtype in files_and_dtypes)
        block = _BUFFER_BYTES // (len(joined) * max(array.dtype.block_bytes for array in joined))
        jobs.append(Job(joined, tensors, (block,)))
    return jobs


def _can_be_read_by_a_kernel(array: LazyArray) -> TypeGuard[StoredArray]:
    return (
        type(array) is StoredArray
        and type(array.source) is FileSource
        and array.is_plain
        and array.dtype in _KERNEL_TYPES
        and array.offset + array.nbytes <= array.source.size
        and not (array.source.checksums and noted_runs.get() is not None)  # only Python's reads take CRCs
    )


def _scan_piece(kernel: Callable[..., None], record: np.dtype, piece: Piece) -> list[_Found]:
    """Scanning has emptied the processor's caches, so each line here costs many times what it usually does."""
    tensors, (block,) = piece.job.context, piece.tile
    first, stop = piece.start * block, min(piece.stop * block, tensors.starts[-1])
    low, high = bisect_right(tensors.starts, first) - 1, bisect_left(tensors.starts, stop)
    found = _Found(tensors.rows[low:high], np.zeros(high - low, record), np.zeros(high - low, bool))
    cache, thread = job_cache.current(), threading.get_ident()
    reader = cache.get(thread) or cache.setdefault(thread, _Reader(piece.job, block))
    offsets = [each[low:high] for each in tensors.offsets]
    places = list(zip(descriptors(reader.files), offsets, reader.buffers, strict=True))
    starts = np.array(tensors.starts[low : high + 1])
    for start, end in unless_stopped(reader.calls(first, stop)):
        kernel(starts, start, end, found.totals, found.failed, *places)
    return [found]


class _Reader:
    """What one thread keeps from one piece of a job to the next."""

    def __init__(self, job: Job, block: int) -> None:
        self.files: list[Any] = [array.source for array in job.arrays]
        self.buffers = [
            read_buffer(block * array.dtype.block_bytes, int(offsets[0])).view(_KERNEL_TYPES[array.dtype])
            for array, offsets in zip(job.arrays, job.context.offsets, strict=True)
        ]
        self._fewest_values = self._values = _FEWEST_BLOCKS * block

    def calls(self, first: int, stop: int) -> Iterator[tuple[int, int]]:
        """The values for each call of the kernel: as many as the last one's speed allows. No sum depends on it."""
        while first < stop:
            end, started = min(first + self._values, stop), time.perf_counter()
            yield first, end
            seconds = max(time.perf_counter() - started, 1e-6)
            first, self._values = end, max(self._fewest_values, int((end - first) * _CALL_SECONDS / seconds))
