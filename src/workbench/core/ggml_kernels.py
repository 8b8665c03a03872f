"""Decoders of ggml's common block types, each named after its type: from flat bytes to flat float32.

They round as the gguf package does, operation for operation. The arithmetic is written on vectors of 16 values, since
LLVM leaves loops this short scalar, and compiles unrolled ones slowly.
"""

from collections.abc import Callable
from typing import Any

import gguf
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from workbench.core.dtypes import Array
from workbench.core.simd import float_from_bits, kernel, to_float

_LANES = 16
_BYTES, _FLOATS = ir.VectorType(ir.IntType(8), _LANES), ir.VectorType(ir.FloatType(), _LANES)
_NO_BIAS = np.float32(-0.0)  # the one number whose addition changes no other


class _Lanes(types.Type):
    """Sixteen int8 in one register."""


_lanes = _Lanes("ggml_lanes")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _BYTES)


def _address(context: Any, builder: Any, kind: Any, array: Any, at: Any, pointee: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), pointee.as_pointer())


def _each(builder: Any, value: Any, vector: Any = _BYTES) -> Any:
    """A number in every lane."""
    value = builder.trunc(value, vector.element) if vector is _BYTES else value
    first = builder.insert_element(vector(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), _LANES)(None))


@intrinsic
def _fields(_: Any, data: Any, at: Any, shift: Any, mask: Any) -> Any:
    """`data[at : at + 16] >> shift & mask`."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        loaded = builder.load(_address(context, builder, data, given[0], given[1], _BYTES), align=1)
        return builder.and_(builder.lshr(loaded, _each(builder, given[2])), _each(builder, given[3]))

    return _lanes(data, types.intp, types.intp, types.intp), build


@intrinsic
def _bits(_: Any, data: Any, at: Any) -> Any:
    """The sixteen bits of two bytes, the lowest first."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        word = builder.load(_address(context, builder, data, given[0], given[1], ir.IntType(_LANES)), align=1)
        return builder.zext(builder.bitcast(word, ir.VectorType(ir.IntType(1), _LANES)), _BYTES)

    return _lanes(data, types.intp), build


@intrinsic
def _joined(_: Any, low: Any, high: Any, shift: Any) -> Any:
    """`low | high << shift`."""

    def build(_context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.or_(given[0], builder.shl(given[1], _each(builder, given[2])))

    return _lanes(_lanes, _lanes, types.intp), build


def _looking_up(table: tuple[int, ...]) -> Callable[..., Any]:
    @intrinsic
    def look_up(_: Any, codes: Any) -> Any:
        """`table[codes]`, which LLVM turns into one shuffle."""

        def build(_context: Any, builder: Any, _: Any, given: Any) -> Any:
            found = _BYTES(None)
            for lane in map(ir.IntType(32), range(_LANES)):
                entry = builder.extract_element(_BYTES(list(table)), builder.extract_element(given[0], lane))
                found = builder.insert_element(found, entry, lane)
            return found

        return _lanes(_lanes), build

    return look_up


_non_linear, _doubled_e2m1 = _looking_up(gguf.quants.IQ4_NL.kvalues), _looking_up(gguf.quants.MXFP4.kvalues)


@intrinsic
def _put(_: Any, out: Any, at: Any, codes: Any, zero: Any, scale: Any, bias: Any) -> Any:
    """`out[at : at + 16] = (codes - zero) * scale + bias`."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> None:
        values = builder.sitofp(builder.sub(given[2], _each(builder, given[3])), _FLOATS)
        values = builder.fmul(values, _each(builder, given[4], _FLOATS))
        values = builder.fadd(values, _each(builder, given[5], _FLOATS))
        builder.store(values, _address(context, builder, out, given[0], given[1], _FLOATS), align=4)

    return types.void(out, types.intp, _lanes, types.intp, types.float32, types.float32), build


@intrinsic
def _int16(_: Any, data: Any, at: Any) -> Any:
    """Two bytes, which `to_float` reads as a float16."""

    def build(context: Any, builder: Any, _: Any, given: Any) -> Any:
        return builder.load(_address(context, builder, data, given[0], given[1], ir.IntType(16)), align=1)

    return types.int16(data, types.intp), build


@kernel
def q8_0(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 34 * block
        scale = to_float(_int16(data, at))
        for half in range(2):
            _put(out, 32 * block + 16 * half, _fields(data, at + 2 + 16 * half, 0, 255), 0, scale, _NO_BIAS)


@kernel
def q4_0(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 18 * block
        scale = to_float(_int16(data, at))
        for half in range(2):
            _put(out, 32 * block + 16 * half, _fields(data, at + 2, 4 * half, 15), 8, scale, _NO_BIAS)


@kernel
def q4_1(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 20 * block
        scale, bias = to_float(_int16(data, at)), to_float(_int16(data, at + 2))
        for half in range(2):
            _put(out, 32 * block + 16 * half, _fields(data, at + 4, 4 * half, 15), 0, scale, bias)


@kernel
def q5_0(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 22 * block
        scale = to_float(_int16(data, at))
        for half in range(2):
            codes = _joined(_fields(data, at + 6, 4 * half, 15), _bits(data, at + 2 + 2 * half), 4)
            _put(out, 32 * block + 16 * half, codes, 16, scale, _NO_BIAS)


@kernel
def q5_1(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 24 * block
        scale, bias = to_float(_int16(data, at)), to_float(_int16(data, at + 2))
        for half in range(2):
            codes = _joined(_fields(data, at + 8, 4 * half, 15), _bits(data, at + 4 + 2 * half), 4)
            _put(out, 32 * block + 16 * half, codes, 0, scale, bias)


@kernel
def iq4_nl(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 18 * block
        scale = to_float(_int16(data, at))
        for half in range(2):
            _put(out, 32 * block + 16 * half, _non_linear(_fields(data, at + 2, 4 * half, 15)), 0, scale, _NO_BIAS)


@kernel
def mxfp4(data: Array, out: Array) -> None:
    for block in range(out.size // 32):
        at = 17 * block
        exponent = np.int64(data[at])
        scale = float_from_bits(np.int32(1 << 21 + exponent if exponent < 2 else exponent - 1 << 23))  # 2 ** (e - 128)
        for half in range(2):
            _put(out, 32 * block + 16 * half, _doubled_e2m1(_fields(data, at + 1, 4 * half, 15)), 0, scale, _NO_BIAS)


# The rest have 256 values a block, in sixteen parts or eight groups, each with a small integer that scales the scale.


@kernel
def q2_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 84 * block
        scale, least = to_float(_int16(data, at + 80)), to_float(_int16(data, at + 82))
        for part in range(16):
            codes = _fields(data, at + 16 + 32 * (part >> 3) + 16 * (part & 1), part & 6, 3)
            both = data[at + part]
            _put(
                out, 256 * block + 16 * part, codes, 0, scale * np.float32(both & 15), -(least * np.float32(both >> 4))
            )


@kernel
def q3_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 110 * block
        scale = to_float(_int16(data, at + 108))
        for part in range(16):
            low = _fields(data, at + 32 + 32 * (part >> 3) + 16 * (part & 1), part & 6, 3)
            codes = _joined(low, _fields(data, at + 16 * (part & 1), part >> 1, 1), 2)
            factor = data[at + 96 + (part & 7)] >> 4 * (part >> 3) & 15
            factor |= (data[at + 104 + (part & 3)] >> 2 * (part >> 2) & 3) << 4
            _put(out, 256 * block + 16 * part, codes, 4, scale * np.float32(factor - 32), _NO_BIAS)


@kernel
def _scale_and_bias(data: Array, at: int, group: int) -> tuple[Any, Any]:
    """Of a Q4_K or Q5_K block, which starts with two float16 and sixteen 6-bit factors."""
    first = np.uint64(at + 4 + (group & 3))
    a, b, c = data[first], data[first + np.uint64(4)], data[first + np.uint64(8)]
    if group < 4:
        factor, least = a & 63, b & 63
    else:
        factor, least = c & 15 | a >> 2 & 48, c >> 4 | b >> 2 & 48
    return to_float(_int16(data, at)) * np.float32(factor), -(to_float(_int16(data, at + 2)) * np.float32(least))


@kernel
def q4_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 144 * block
        for group in range(8):
            scale, bias = _scale_and_bias(data, at, group)
            for half in range(2):
                codes = _fields(data, at + 16 + 32 * (group >> 1) + 16 * half, 4 * (group & 1), 15)
                _put(out, 256 * block + 32 * group + 16 * half, codes, 0, scale, bias)


@kernel
def q5_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 176 * block
        for group in range(8):
            scale, bias = _scale_and_bias(data, at, group)
            for half in range(2):
                low = _fields(data, at + 48 + 32 * (group >> 1) + 16 * half, 4 * (group & 1), 15)
                codes = _joined(low, _fields(data, at + 16 + 16 * half, group, 1), 4)
                _put(out, 256 * block + 32 * group + 16 * half, codes, 0, scale, bias)


@kernel
def q6_k(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 210 * block
        scale = to_float(_int16(data, at + 208))
        for part in range(16):
            low = _fields(data, at + 64 * (part >> 3) + 16 * (part & 3), part & 4, 15)
            codes = _joined(low, _fields(data, at + 128 + 32 * (part >> 3) + 16 * (part & 1), part & 6, 3), 4)
            _put(out, 256 * block + 16 * part, codes, 32, scale * np.float32(np.int8(data[at + 192 + part])), _NO_BIAS)


@kernel
def iq4_xs(data: Array, out: Array) -> None:
    for block in range(out.size // 256):
        at = 136 * block
        scale, high = to_float(_int16(data, at)), _int16(data, at + 2)
        for group in range(8):
            factor = data[at + 4 + (group >> 1)] >> 4 * (group & 1) & 15 | (high >> 2 * group & 3) << 4
            for half in range(2):
                codes = _non_linear(_fields(data, at + 8 + 16 * group, 4 * half, 15))
                _put(out, 256 * block + 32 * group + 16 * half, codes, 0, scale * np.float32(factor - 32), _NO_BIAS)
