"""Decoders of ggml's common block types, each named after its type: from flat bytes to flat float32.

They round as the gguf package does, operation for operation.
"""

from typing import Any

import gguf
import numpy as np

from workbench.core.ggml.low_bit import LOW_BIT_TYPES, levels_by_byte
from workbench.core.lanes import (
    NO_BIAS,
    int16_at,
    join_bits,
    load_bits,
    load_fields,
    load_grid_rows,
    store_scaled,
    table_lookup,
)
from workbench.core.simd import float_from_bits, kernel, to_float
from workbench.core.types import Array

_non_linear, _doubled_e2m1 = table_lookup(gguf.quants.IQ4_NL.kvalues), table_lookup(gguf.quants.MXFP4.kvalues)
_signs = table_lookup(LOW_BIT_TYPES["Q1_0"].levels * 8)
_TWO_BIT_LEVELS = levels_by_byte(LOW_BIT_TYPES["Q2_0"]).reshape(-1)


@kernel
def q1_0(data: Array, out: Array) -> None:
    for block in range(out.size // 128):
        at = 18 * block
        scale = to_float(int16_at(data, at))
        for part in range(8):
            store_scaled(out, 128 * block + 16 * part, _signs(load_bits(data, at + 2 + 2 * part)), 0, scale, NO_BIAS)


@kernel
def _two_bit_blocks(data: Array, out: Array, values: int) -> None:
    for block in range(out.size // values):
        at = (2 + values // 4) * block
        scale = to_float(int16_at(data, at))
        for part in range(values // 16):
            first = np.uint64(at + 2 + 4 * part)
            four = data[first], data[first + np.uint64(1)], data[first + np.uint64(2)], data[first + np.uint64(3)]
            store_scaled(out, values * block + 16 * part, load_grid_rows(_TWO_BIT_LEVELS, four), 0, scale, NO_BIAS)


@kernel
def q2_0(data: Array, out: Array) -> None:
    _two_bit_blocks(data, out, 64)


@kernel
def q2_0_g128(data: Array, out: Array) -> None:
    _two_bit_blocks(data, out, 128)


@kernel
def q8_0(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 34 * block
        scale = to_float(int16_at(data, at))
        for half in range(2):
            store_scaled(out, 32 * block + 16 * half, load_fields(data, at + 2 + 16 * half, 0, 255), 0, scale, NO_BIAS)


@kernel
def q4_0(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 18 * block
        scale = to_float(int16_at(data, at))
        for half in range(2):
            store_scaled(out, 32 * block + 16 * half, load_fields(data, at + 2, 4 * half, 15), 8, scale, NO_BIAS)


@kernel
def q4_1(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 20 * block
        scale, bias = to_float(int16_at(data, at)), to_float(int16_at(data, at + 2))
        for half in range(2):
            store_scaled(out, 32 * block + 16 * half, load_fields(data, at + 4, 4 * half, 15), 0, scale, bias)


@kernel
def q5_0(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 22 * block
        scale = to_float(int16_at(data, at))
        for half in range(2):
            codes = join_bits(load_fields(data, at + 6, 4 * half, 15), load_bits(data, at + 2 + 2 * half), 4)
            store_scaled(out, 32 * block + 16 * half, codes, 16, scale, NO_BIAS)


@kernel
def q5_1(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 24 * block
        scale, bias = to_float(int16_at(data, at)), to_float(int16_at(data, at + 2))
        for half in range(2):
            codes = join_bits(load_fields(data, at + 8, 4 * half, 15), load_bits(data, at + 4 + 2 * half), 4)
            store_scaled(out, 32 * block + 16 * half, codes, 0, scale, bias)


@kernel
def iq4_nl(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 18 * block
        scale = to_float(int16_at(data, at))
        for half in range(2):
            codes = _non_linear(load_fields(data, at + 2, 4 * half, 15))
            store_scaled(out, 32 * block + 16 * half, codes, 0, scale, NO_BIAS)


@kernel
def mxfp4(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 17 * block
        exponent = np.int64(data[at])
        scale = float_from_bits(np.int32(1 << 21 + exponent if exponent < 2 else exponent - 1 << 23))  # 2 ** (e - 128)
        for half in range(2):
            codes = _doubled_e2m1(load_fields(data, at + 1, 4 * half, 15))
            store_scaled(out, 32 * block + 16 * half, codes, 0, scale, NO_BIAS)


# The rest have 256 values a block, in sixteen parts or eight groups, each with a small integer that scales the scale.


@kernel
def q2_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 84 * block
        scale, least = to_float(int16_at(data, at + 80)), to_float(int16_at(data, at + 82))
        for part in range(16):
            codes = load_fields(data, at + 16 + 32 * (part >> 3) + 16 * (part & 1), part & 6, 3)
            both = data[at + part]
            store_scaled(
                out, 256 * block + 16 * part, codes, 0, scale * np.float32(both & 15), -(least * np.float32(both >> 4))
            )


@kernel
def q3_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 110 * block
        scale = to_float(int16_at(data, at + 108))
        for part in range(16):
            low = load_fields(data, at + 32 + 32 * (part >> 3) + 16 * (part & 1), part & 6, 3)
            codes = join_bits(low, load_fields(data, at + 16 * (part & 1), part >> 1, 1), 2)
            factor = data[at + 96 + (part & 7)] >> 4 * (part >> 3) & 15
            factor |= (data[at + 104 + (part & 3)] >> 2 * (part >> 2) & 3) << 4
            store_scaled(out, 256 * block + 16 * part, codes, 4, scale * np.float32(factor - 32), NO_BIAS)


@kernel
def _scale_and_bias(data: Array, at: int, group: int) -> tuple[Any, Any]:
    """Of a Q4_K or Q5_K block, which starts with two float16 and sixteen 6-bit factors."""
    first = np.uint64(at + 4 + (group & 3))
    a, b, c = data[first], data[first + np.uint64(4)], data[first + np.uint64(8)]
    if group < 4:
        factor, least = a & 63, b & 63
    else:
        factor, least = c & 15 | a >> 2 & 48, c >> 4 | b >> 2 & 48
    return to_float(int16_at(data, at)) * np.float32(factor), -(to_float(int16_at(data, at + 2)) * np.float32(least))


@kernel
def q4_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 144 * block
        for group in range(8):
            scale, bias = _scale_and_bias(data, at, group)
            for half in range(2):
                codes = load_fields(data, at + 16 + 32 * (group >> 1) + 16 * half, 4 * (group & 1), 15)
                store_scaled(out, 256 * block + 32 * group + 16 * half, codes, 0, scale, bias)


@kernel
def q5_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 176 * block
        for group in range(8):
            scale, bias = _scale_and_bias(data, at, group)
            for half in range(2):
                low = load_fields(data, at + 48 + 32 * (group >> 1) + 16 * half, 4 * (group & 1), 15)
                codes = join_bits(low, load_fields(data, at + 16 + 16 * half, group, 1), 4)
                store_scaled(out, 256 * block + 32 * group + 16 * half, codes, 0, scale, bias)


@kernel
def q6_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 210 * block
        scale = to_float(int16_at(data, at + 208))
        for part in range(16):
            low = load_fields(data, at + 64 * (part >> 3) + 16 * (part & 3), part & 4, 15)
            codes = join_bits(low, load_fields(data, at + 128 + 32 * (part >> 3) + 16 * (part & 1), part & 6, 3), 4)
            store_scaled(
                out, 256 * block + 16 * part, codes, 32, scale * np.float32(np.int8(data[at + 192 + part])), NO_BIAS
            )


@kernel
def iq4_xs(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 136 * block
        scale, high = to_float(int16_at(data, at)), int16_at(data, at + 2)
        for group in range(8):
            factor = data[at + 4 + (group >> 1)] >> 4 * (group & 1) & 15 | (high >> 2 * group & 3) << 4
            for half in range(2):
                codes = _non_linear(load_fields(data, at + 8 + 16 * group, 4 * half, 15))
                store_scaled(
                    out, 256 * block + 32 * group + 16 * half, codes, 0, scale * np.float32(factor - 32), NO_BIAS
                )
