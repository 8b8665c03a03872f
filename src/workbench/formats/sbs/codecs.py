"""gemma.cpp's types, and its own encodings. A value is its decoded code times its tensor's scale."""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from workbench.core import dtypes, tiles
from workbench.core.arrays import LazyArray
from workbench.core.dtypes import BFLOAT16, FLOAT32, UINT8, DType
from workbench.core.sources import ByteSource, reading
from workbench.core.stored import StoredArray
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array

SFP, NUQ, I8 = (dtypes.TABLE[name] for name in ("sfp", "nuq", "sbs_i8"))
Q4_0, MXFP4 = dtypes.TABLE["sbs_q4_0"], dtypes.TABLE["sbs_mxfp4"]
SFP_LARGEST = np.float32(1.875)
_NUQ_CENTRES, _I8_HEAD = 16, 4  # the bytes before a group's codes
_LOOKUP_KERNEL_VALUES = 1 << 16  # smaller blocks are not worth importing Numba for


class Spelling(NamedTuple):
    number: int  # in the toc and the config
    prefix: str  # before a key, in the older dialects


SPELLINGS = {
    FLOAT32: Spelling(1, "F"),
    BFLOAT16: Spelling(2, "B"),
    SFP: Spelling(3, "$"),
    NUQ: Spelling(4, "2"),
    I8: Spelling(8, "I"),
}
BY_PREFIX = {spelling.prefix: dtype for dtype, spelling in SPELLINGS.items()}
BY_NUMBER = {spelling.number: dtype for dtype, spelling in SPELLINGS.items()} | {12: Q4_0, 13: MXFP4}


def packed_bytes(dtype: DType, count: int) -> int:
    """The size of `count` values. The last group of NUQ or I8 may be short."""
    groups = -(-count // dtype.block_values)
    if dtype is NUQ:
        return _NUQ_CENTRES * groups + -(-count // 2)
    return _I8_HEAD * groups + count if dtype is I8 else groups * dtype.block_bytes


def packed_count(dtype: DType, size: int) -> int:
    """The most values that `size` bytes hold."""
    groups, rest = divmod(size, dtype.block_bytes)
    last = 2 * (rest - _NUQ_CENTRES) if dtype is NUQ else rest - _I8_HEAD
    return groups * dtype.block_values + max(0, last)


@cache
def sfp_values() -> Array:
    """What each byte stands for: two mantissa bits below 2^-7, three from there on."""
    code = np.arange(128)
    small = np.ldexp(1 + (code & 3) / 4, (code >> 2) - 23)
    large = np.ldexp(1 + (code & 7) / 8, (code >> 3) - 15)
    magnitudes = np.where(code < 64, small, large) * (code > 0)
    return np.concatenate([magnitudes, -magnitudes]).astype(np.float32)


@cache
def _sfp_codes() -> Array:
    """The byte for each pattern of a float32's top 16 bits. gemma.cpp drops the last of them before it rounds."""
    levels = sfp_values()[:128].astype(np.float64)
    middles = (levels[:-1] + levels[1:]) / 2
    middles[0] = 1.875 * 2.0**-24
    finite = np.minimum(np.arange(1 << 15) & ~1, 0x7F7F).astype(np.uint16)
    magnitudes = BFLOAT16.values(finite)
    below, above = (np.searchsorted(middles, magnitudes, side) for side in ("left", "right"))
    codes = np.where((below % 2 == 0) & (below > 0), below, above)  # ties go to the even code, but not to zero
    return np.concatenate([codes, np.where(codes, codes | 0x80, 0)]).astype(np.uint8)


def sfp_scale(largest: float) -> float:
    """The scale of a tensor whose largest magnitude is `largest`."""
    return max(float(np.float32(largest) / SFP_LARGEST), 1.0)


def _look_up(table: Array, codes: Array) -> Array:
    if codes.size < _LOOKUP_KERNEL_VALUES:
        return table[codes]
    from workbench.core.kernel_input import look_up

    # A transposed block stays so, since turning it is the writer's job, and quicker once it is bytes.
    dense = codes if codes.flags.forc and codes.flags.behaved else codes.copy("K")
    out = np.empty_like(dense, table.dtype)
    look_up(table, dense.ravel("K"), out.ravel("K"))
    return out


def _top_bits(values: Array, scale: float) -> Array:
    values = values.astype(np.float32, copy=False)
    if scale != 1:
        values = values * np.float32(1 / scale)  # the table clamps what rounding leaves above the range
    return np.right_shift(values.view(np.uint32), 16, out=np.empty_like(values, np.uint16), casting="unsafe")


@lru_cache(maxsize=64)
def _codes_by_pattern(dtype: DType, scale: float) -> Array:
    with np.errstate(invalid="ignore"):
        return _sfp_codes()[_top_bits(dtype.code_values, scale)]


def encode_sfp(dtype: DType, scale: float, block: Array) -> Array:
    """The SFP bytes of a carrier block of finite values."""
    if dtype.kind == "float" and block.itemsize <= 2:
        return _look_up(_codes_by_pattern(dtype, scale), block.view(f"u{block.itemsize}"))
    return _look_up(_sfp_codes(), _top_bits(block, scale))


def _decode_nuq(groups: Array) -> Array:
    centres, codes = sfp_values()[groups[:, :_NUQ_CENTRES]], groups[:, _NUQ_CENTRES:]
    indices = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(groups), -1)
    return np.take_along_axis(centres, indices, axis=1)


def _decode_i8(groups: Array) -> Array:
    head = BFLOAT16.values(np.ascontiguousarray(groups[:, :_I8_HEAD]).view("<u2"))
    return (groups[:, _I8_HEAD:].view(np.int8) - head[:, 1:]) * head[:, :1]


def _halves(codes: Array) -> Array:
    """A block's first 16 values are in the low nibbles, and the rest in the high ones."""
    return np.concatenate([codes & 15, codes >> 4], axis=1)


def _decode_q4_0(groups: Array) -> Array:
    """As ggml's, but the scale is bfloat16."""
    scales = BFLOAT16.values(np.ascontiguousarray(groups[:, :2]).view("<u2"))
    return (_halves(groups[:, 2:]).view(np.int8) - 8) * scales


def _decode_mxfp4(groups: Array) -> Array:
    """gemma.cpp takes the lowest and the highest exponent for a scale of zero."""
    exponents = groups[:, :1].astype(np.uint32)
    scales = (exponents % 255 << 23).view(np.float32)
    return dtypes.TABLE["float4_e2m1fn"].values(_halves(groups[:, 1:])) * scales


_DECODERS = {NUQ: _decode_nuq, I8: _decode_i8, Q4_0: _decode_q4_0, MXFP4: _decode_mxfp4}


class EncodedArray(LazyArray):
    """A tensor that needs decoding or scaling. Groups run over the flat tensor, across its rows."""

    source: ByteSource

    def __init__(self, source: ByteSource, offset: int, shape: Shape, stored: DType, scale: float) -> None:
        self.source, self.offset, self.shape, self.stored, self.scale = source, offset, shape, stored, scale
        self.dtype = stored if stored.kind == "block" else FLOAT32  # scaled bfloat16 is no longer bfloat16

    @property
    def nbytes(self) -> int:
        return packed_bytes(self.stored, self.size)

    def read(self, box: Box) -> Array:
        sizes, scale = tiles.extents(box), np.float32(self.scale)
        if 0 in sizes:
            return np.empty(sizes, np.float32)
        with np.errstate(over="ignore", invalid="ignore"), reading():  # a damaged file may hold any bits
            if self.stored is SFP:
                return _look_up(sfp_values() * scale, self._plain(UINT8, box))
            if self.stored.kind == "float":
                return self.stored.values(self._plain(self.stored, box)) * scale
            starts, length = tiles.run_starts(box, self.shape)
            return np.concatenate([self._run(start, start + length) for start in starts]).reshape(sizes) * scale

    def _plain(self, dtype: DType, box: Box) -> Array:
        return StoredArray(self.source, self.offset, self.shape, dtype).read(box)

    def _run(self, start: int, stop: int) -> Array:
        unit, width = self.stored.block_values, self.stored.block_bytes
        first, last = start // unit, -(-stop // unit)
        data = self.source.read_array(self.offset + first * width, min(last * width, self.nbytes) - first * width)
        if data.size % width:
            data = np.pad(data, (0, -data.size % width))
        values = _DECODERS[self.stored](data.reshape(-1, width))
        return values.reshape(-1)[start - first * unit : stop - first * unit]


def tensor_array(source: ByteSource, offset: int, shape: Shape, stored: DType, scale: float) -> LazyArray:
    if stored.kind != "block" and (scale == 1 or stored.kind == "opaque"):
        return StoredArray(source, offset, shape, stored)
    return EncodedArray(source, offset, shape, stored, scale)
