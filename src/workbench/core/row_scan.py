"""The block scan, for work that needs each row of a matrix whole."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from workbench.core import indexing
from workbench.core.arrays import LazyArray
from workbench.core.scan import ExecutorLike, Job, Piece, scan_pieces
from workbench.core.types import Array

Partial = TypeVar("Partial")

_BLOCK_BYTES = 4 << 20
MOST_THREADS = 8  # enough to fill the memory bus; a kernel may widen its block to float64


def scan_rows(
    arrays: tuple[LazyArray, ...],
    kernel: Callable[[Piece], Partial],
    merge: Callable[[Partial, Partial], Partial],
    context: Any,
    executor: ExecutorLike,
    label: str,
) -> Partial:
    """`kernel` on each band of rows of matrices that are not empty, merged in order."""
    width, itemsize = arrays[0].shape[1], max(2, *(array.dtype.carrier.itemsize for array in arrays))
    job = Job(arrays, context, (max(1, _BLOCK_BYTES // (width * itemsize * len(arrays))), width))
    (result,) = scan_pieces([job], kernel, merge, executor=executor, label=label, most_threads=MOST_THREADS)
    assert result is not None
    return result


def rows_of(band: Piece) -> range:
    return range(band.start * band.tile[0], min(band.stop * band.tile[0], band.job.arrays[0].shape[0]))


def kernel_blocks(band: Piece) -> Iterator[tuple[int, Array]]:
    """Each block of a band as kernels take it, after its first row's place in the band. It lasts until the next."""
    from workbench.core.kernel_input import kernel_input

    dtype, step = band.job.arrays[0].dtype, band.tile[0]
    return ((number * step, kernel_input(block, dtype)) for number, (block,) in enumerate(band.blocks()))


def read_rows(array: LazyArray, ids: Sequence[int] | Array) -> Array:
    """Chosen rows in a new array: float32, or float64 where that is needed to hold them."""
    values = array.dtype.values(indexing.index(array, np.asarray(ids, np.int64)))
    return values.astype(np.promote_types(values.dtype, np.float32))
