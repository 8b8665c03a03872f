"""The block types of one and two bits a value, which the gguf package does not decode.

A block is a float16 scale, then the codes, low bits first. A value is the scale times its code's level.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from workbench.core.types import Array

_SCALE_BYTES = 2


class LowBitType(NamedTuple):
    number: int  # in a GGUF file
    block_values: int
    levels: tuple[int, ...]  # by code

    @property
    def bits(self) -> int:
        return (len(self.levels) - 1).bit_length()

    @property
    def block_bytes(self) -> int:
        return _SCALE_BYTES + self.block_values * self.bits // 8

    def decode(self, blocks: Array) -> Array:
        """Flat float32 values, from a row of bytes for each block."""
        scales = np.ascontiguousarray(blocks[:, :_SCALE_BYTES]).view("<f2").astype(np.float32)
        levels = levels_by_byte(self).take(blocks[:, _SCALE_BYTES:], axis=0).reshape(len(blocks), self.block_values)
        with np.errstate(invalid="ignore"):  # a damaged file may have an infinite scale
            return (levels * scales).reshape(-1)


LOW_BIT_TYPES = {
    "Q1_0": LowBitType(41, 128, (-1, 1)),
    "Q2_0": LowBitType(42, 64, (-1, 0, 1, 2)),
    # PrismML's fork of llama.cpp, for which the ternary Bonsai models were published, had that number first.
    "Q2_0_G128": LowBitType(42, 128, (-1, 0, 1, 2)),
}


@cache
def levels_by_byte(kind: LowBitType) -> Array:
    """A row of int8 levels for each of the 256 bytes."""
    codes = np.arange(256)[:, None] >> np.arange(0, 8, kind.bits) & len(kind.levels) - 1
    return np.array(kind.levels, np.int8)[codes]
