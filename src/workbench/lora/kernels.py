"""The Numba kernel that adds a low-rank update to a block of weights."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from workbench.core.dtypes import Array
from workbench.core.simd import kernel, to_float

RANKS_AT_ONCE = 8
_CACHED_VALUES = 1 << 16  # of `right`, which every row of weights goes through
_MOST_COLUMNS = 1024


@intrinsic
def _multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the processor has it."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind = arguments[0].type
        function = builder.module.declare_intrinsic("llvm.fmuladd", [kind], ir.FunctionType(kind, [kind] * 3))
        return builder.call(function, arguments)

    return a(a, a, a), build


@kernel
def add_product(weights: Array, left: Array, right: Array, scale: float, sums: Array, out: Array) -> None:
    """`out = weights + scale * (left @ right)`, for a rank that is a multiple of eight. `sums` is scratch for a row.

    Unlike BLAS, this adds in one order whatever the block's size, so a value is the same however it is read.
    """
    rows, columns = out.shape
    width = _CACHED_VALUES // left.shape[1] // 128 * 128 + 128
    width = width if width < _MOST_COLUMNS else _MOST_COLUMNS
    for start in range(0, columns, width):
        at, count = np.uint64(start), np.uint64(width if start + width < columns else columns - start)
        for row in range(rows):
            for j in range(count):
                sums[j] = 0
            for k in range(0, left.shape[1], RANKS_AT_ONCE):
                l0, l1, l2, l3 = left[row, k], left[row, k + 1], left[row, k + 2], left[row, k + 3]
                l4, l5, l6, l7 = left[row, k + 4], left[row, k + 5], left[row, k + 6], left[row, k + 7]
                for j in range(count):
                    c = at + j
                    total = _multiply_add(l1, right[k + 1, c], _multiply_add(l0, right[k, c], sums[j]))
                    total = _multiply_add(l3, right[k + 3, c], _multiply_add(l2, right[k + 2, c], total))
                    total = _multiply_add(l5, right[k + 5, c], _multiply_add(l4, right[k + 4, c], total))
                    sums[j] = _multiply_add(l7, right[k + 7, c], _multiply_add(l6, right[k + 6, c], total))
            for j in range(count):
                out[row, at + j] = to_float(weights[row, at + j]) + scale * sums[j]
