"""Scanning the large float tensors of local files with kernels that read their own blocks.

In a plain loop over tensors and blocks, Python holds the GIL for a twentieth of a quick scan, so many threads queue for
it. Here a file's tensors are one job, as if they lay end to end, and one call covers many blocks. Blocks can then be
small enough to stay in a core's own cache between being read and being reduced.
"""

import os
import threading
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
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
_CALL_BYTES = 64 << 20  # of each listing; an interrupt is seen only between calls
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
    starts: Array  # of each, and then the end of the last, in values, as if they lay end to end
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
    for pieces in scan_pieces(jobs, kernel, iadd, executor=executor, label=reduction.label):
        for found in pieces or ():
            for row, fields, failed in zip(found.rows, found.totals.tolist(), found.failed.tolist(), strict=True):
                part = reduction.result._make(fields)
                results[row] = reduction.merge(results[row], part) if row in results else part
                if failed:
                    given_up.add(row)
    return {row: result for row, result in results.items() if row not in given_up}


def _jobs(listings: Sequence[Listing], rows: Array) -> list[Job]:
    groups: dict[tuple[Any, ...], dict[int, list[int]]] = defaultdict(dict)  # by files and dtypes: each row's offsets
    for row in rows[listings[0].nbytes[rows] > LARGEST_PACKED].tolist():
        arrays = [array for listing in listings if _can_be_read_by_a_kernel(array := listing.array(row))]
        if len(arrays) == len(listings):
            groups[tuple((array.source, array.dtype) for array in arrays)][row] = [array.offset for array in arrays]
    jobs = []
    for files_and_dtypes, offsets in groups.items():
        in_order = sorted(offsets, key=offsets.__getitem__)
        starts = [0, *accumulate(listings[0].params[in_order].tolist())]
        tensors = _Tensors(in_order, np.array(starts), list(np.array([offsets[row] for row in in_order]).T.copy()))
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


def _buffers(job: Job, values: int) -> list[Array]:
    """One for each listing. A thread keeps its own until the job ends."""
    cache, thread = job_cache.current(), threading.get_ident()
    if thread not in cache:
        cache[thread] = [
            read_buffer(values * array.dtype.block_bytes, int(offsets[0])).view(_KERNEL_TYPES[array.dtype])
            for array, offsets in zip(job.arrays, job.context.offsets, strict=True)
        ]
    return cache[thread]  # type: ignore[no-any-return]


def _scan_piece(kernel: Callable[..., None], record: np.dtype, piece: Piece) -> list[_Found]:
    arrays: Any = piece.job.arrays
    tensors, (block,) = piece.job.context, piece.tile
    first, stop = piece.start * block, min(piece.stop * block, arrays[0].shape[0])
    low, high = bisect_right(tensors.starts, first) - 1, bisect_left(tensors.starts, stop)
    found = _Found(tensors.rows[low:high], np.zeros(high - low, record), np.zeros(high - low, bool))
    files, offsets = descriptors([array.source for array in arrays]), [each[low:high] for each in tensors.offsets]
    places = list(zip(files, offsets, _buffers(piece.job, block), strict=True))
    step = _CALL_BYTES // arrays[0].dtype.block_bytes
    for start in unless_stopped(range(first, stop, step)):
        kernel(tensors.starts[low : high + 1], start, min(start + step, stop), found.totals, found.failed, *places)
    return [found]
