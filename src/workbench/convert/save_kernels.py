"""Numba kernels for casting and writing. The casts return the largest magnitude that they saw, as float32 bits."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from workbench.core.dtypes import Array
from workbench.core.simd import float_bits, float_from_bits, kernel, larger, to_float

# Rows whose length is a power of two share a cache set, which has room for only eight of them.
_ROWS, _COLUMNS = 32, 8


@intrinsic
def half_bits(_: Any, value: Any) -> Any:
    """A float32 rounded to float16, as its bit pattern."""

    def build(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        triple, _, features = context.codegen().magic_tuple()
        if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
            return builder.bitcast(builder.fptrunc(arguments[0], ir.HalfType()), ir.IntType(16))
        return context.compile_internal(builder, _half_bits_by_arithmetic, types.uint16(types.float32), arguments)

    return types.uint16(types.float32), build


def _half_bits_by_arithmetic(value: Any) -> Any:
    """For processors with no float16 instruction."""
    bits = float_bits(value)
    size = bits & 0x7FFFFFFF
    if size >= 0x47800000:
        half = 0x7E00 if size > 0x7F800000 else 0x7C00
    elif size < 0x38800000:  # subnormal: beside 0.5, float32's own spacing is that of float16 near zero
        half = float_bits(float_from_bits(np.int32(size)) + np.float32(0.5)) - 0x3F000000
    else:
        half = (size - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13
    return np.uint16(half | bits >> 16 & 0x8000)


@kernel
def to_float16(data: Array, out: Array) -> Any:
    top = np.int32(0)
    for i in range(data.size):
        value = to_float(data[i])
        top = larger(top, np.int32(float_bits(value) & 0x7FFFFFFF))
        out[i] = half_bits(value)
    return top


@kernel
def to_bfloat16(data: Array, out: Array) -> Any:
    top = np.int32(0)
    for i in range(data.size):
        bits = float_bits(to_float(data[i]))
        size = np.int32(bits & 0x7FFFFFFF)
        top = larger(top, size)
        rounded = np.int32(bits | 0x400000) if size > 0x7F800000 else np.int32(bits + 0x7FFF + (bits >> 16 & 1))
        out[i] = np.uint16(rounded >> 16)
    return top


@kernel
def to_float32(data: Array, out: Array) -> None:
    for i in range(data.size):
        out[i] = to_float(data[i])


@kernel
def to_small_float(data: Array, table: Array, out: Array) -> Any:
    """`table` has the code for each bfloat16. Dropped bits stick to the last one, so nothing is rounded twice."""
    top = np.int32(0)
    for i in range(data.size):
        bits = float_bits(to_float(data[i]))
        top = larger(top, np.int32(bits & 0x7FFFFFFF))
        out[i] = table[np.uint16(bits >> 16 | (bits & 0xFFFF != 0))]
    return top


@kernel
def transpose_into(data: Array, out: Array, top: int, left: int) -> None:
    """`out[top:, left:] = data.T`, for C-contiguous matrices."""
    width, height = data.shape
    grouped = width - width % _COLUMNS
    for first in range(0, height, _ROWS):
        rows = range(np.uint64(first), np.uint64(first + _ROWS if first + _ROWS < height else height))
        for start in range(0, grouped, _COLUMNS):
            for row in rows:
                for step in range(_COLUMNS):
                    column = np.uint64(start + step)
                    out[np.uint64(top) + row, np.uint64(left) + column] = data[column, row]
        for rest in range(grouped, width):
            for row in rows:
                out[np.uint64(top) + row, np.uint64(left + rest)] = data[rest, row]
