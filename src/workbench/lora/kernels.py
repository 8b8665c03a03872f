"""The Numba kernel that adds a low-rank update to a block of weights."""

import numpy as np

from workbench.core.dtypes import Array
from workbench.core.simd import kernel, to_float

RANKS_AT_ONCE = 8
_COLUMNS = 1024  # this much of eight rows of `right` stays in the nearest cache


@kernel
def add_product(weights: Array, left: Array, right: Array, scale: float, sums: Array, out: Array) -> None:
    """`out = weights + scale * (left @ right)`, for a rank that is a multiple of eight. `sums` is scratch for a row.

    Unlike BLAS, this adds in one order whatever the block's size, so a value is the same however it is read.
    """
    rows, columns = out.shape
    for start in range(0, columns, _COLUMNS):
        count = np.uint64(_COLUMNS if start + _COLUMNS < columns else columns - start)
        at = np.uint64(start)
        for row in range(rows):
            for j in range(count):
                sums[j] = 0
            for k in range(0, left.shape[1], RANKS_AT_ONCE):
                l0, l1, l2, l3 = left[row, k], left[row, k + 1], left[row, k + 2], left[row, k + 3]
                l4, l5, l6, l7 = left[row, k + 4], left[row, k + 5], left[row, k + 6], left[row, k + 7]
                for j in range(count):
                    c = at + j
                    low = (l0 * right[k, c] + l1 * right[k + 1, c]) + (l2 * right[k + 2, c] + l3 * right[k + 3, c])
                    high = (l4 * right[k + 4, c] + l5 * right[k + 5, c]) + (l6 * right[k + 6, c] + l7 * right[k + 7, c])
                    sums[j] += low + high
            for j in range(count):
                out[row, at + j] = to_float(weights[row, at + j]) + scale * sums[j]
