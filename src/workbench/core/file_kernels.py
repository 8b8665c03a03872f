"""What the kernels of `file_scan` share: finding their blocks, and reading them without Python."""

from typing import Any

import numpy as np
from numba import types

from workbench.core.simd import kernel, larger, smaller
from workbench.core.types import Array

# A file's descriptor, each tensor's offset in it, and a buffer of one of the types that `kernel_input` gives.
Place = tuple[int, Array, Array]

_pread = types.ExternalFunction("pread", types.intp(types.intc, types.uintp, types.uintp, types.int64))


@kernel
def blocks_between(starts: Array, first: int, stop: int, length: int) -> Array:
    """For each block that starts from `first` to `stop`: its tensor, its first value in that, and its count.

    Blocks are cut from each tensor's own start, so its result does not depend on what is scanned with it.
    """
    blocks, count = np.empty(((stop - first) // length + starts.size, 3), np.int64), 0
    for tensor in range(starts.size - 1):
        start, size = starts[tensor], starts[tensor + 1] - starts[tensor]
        blocks_before = (larger(first - start, 0) + length - 1) // length
        for at in range(blocks_before * length, smaller(size, stop - start), length):
            blocks[count, 0], blocks[count, 1], blocks[count, 2] = tensor, at, smaller(length, size - at)
            count += 1
    return blocks[:count]


@kernel
def read_block(place: Place, tensor: int, first: int, count: int) -> Any:
    """Put some of a tensor's values at the start of the buffer, and say whether all of them came."""
    descriptor, offsets, buffer = place
    nbytes = count * buffer.itemsize
    return _pread(descriptor, buffer.ctypes.data, nbytes, offsets[tensor] + first * buffer.itemsize) == nbytes
