"""The block scan, for work that needs each row of a matrix whole."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from workbench.core import indexing
from workbench.core.arrays import LazyArray
from workbench.core.dtypes import Array
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.tiles import Box

Partial = TypeVar("Partial")

# A kernel gets a long band of rows and reads it in blocks, so that what it has learnt carries from block to block.
_BAND_BYTES, _BLOCK_BYTES = 48 << 20, 4 << 20
_FEWEST_BANDS = 16
_MOST_THREADS = 8  # enough to fill the memory bus; a kernel may widen its block to float64


def _rows_in(array: LazyArray, nbytes: int) -> int:
    return max(1, nbytes // (array.shape[1] * max(2, array.dtype.carrier.itemsize)))


def _block_rows(array: LazyArray) -> int:
    return _rows_in(array, _BLOCK_BYTES)


def scan_rows(
    arrays: tuple[LazyArray, ...],
    kernel: Callable[[Job, Box], Partial],
    merge: Callable[[Partial, Partial], Partial],
    context: Any,
    executor: ExecutorLike,
    label: str,
) -> Partial:
    """`kernel` on each band of rows of matrices that are not empty, merged in order."""
    rows, width = arrays[0].shape
    band = max(_block_rows(arrays[0]), min(_rows_in(arrays[0], _BAND_BYTES), rows // _FEWEST_BANDS))
    (result,) = scan(
        [Job(arrays, context, (band, width))], kernel, merge, executor=executor, label=label, most_threads=_MOST_THREADS
    )
    assert result is not None
    return result


def block_boxes(job: Job, band: Box) -> Iterator[Box]:
    """A band, cut into blocks that stay in cache."""
    rows, step = band[0], max(map(_block_rows, job.arrays))
    return ((slice(start, min(start + step, rows.stop)), band[1]) for start in range(rows.start, rows.stop, step))


def kernel_blocks(job: Job, band: Box) -> Iterator[tuple[slice, Array]]:
    """Each block of a band as kernels take it, with its rows counted from the band's first."""
    from workbench.core.simd import kernel_input

    array, first = job.arrays[0], band[0].start
    for box in block_boxes(job, band):
        yield slice(box[0].start - first, box[0].stop - first), kernel_input(array.read(box), array.dtype)


def extend(first: list[Any], second: list[Any]) -> list[Any]:
    """The merge for kernels that give a list of results."""
    first += second
    return first


def read_rows(array: LazyArray, ids: Sequence[int] | Array) -> Array:
    """Chosen rows in a new array: float32, or float64 where that is needed to hold them."""
    values = array.dtype.values(indexing.index(array, np.asarray(ids, np.int64)))
    return values.astype(np.promote_types(values.dtype, np.float32))
