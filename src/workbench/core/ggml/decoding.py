"""Decoding of ggml's quantised blocks: by our kernels where they repay their start, or else with NumPy."""

from importlib import import_module

import numpy as np

from workbench.core.ggml.codecs import decode_blocks
from workbench.core.ggml.low_bit import LOW_BIT_TYPES
from workbench.core.types import Array

_GRID_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
COMPILED = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
    *_GRID_TYPES,
    *LOW_BIT_TYPES,
)
# The gguf package decodes this many values in a few hundredths of a second; importing Numba takes over ten times that.
_VALUES_BEFORE_COMPILING = 1 << 22
_PREVIEW_VALUES = 1 << 16  # reads this small never start the compiler
_values_decoded = dict.fromkeys(COMPILED, 0)


def decode(name: str, blocks: Array, values: int) -> Array:
    """Flat float32, from a row of bytes for each block of so many values. Both ways give the same bits."""
    if name in _values_decoded:
        if len(blocks) * values > _PREVIEW_VALUES:
            _values_decoded[name] += len(blocks) * values
        if _values_decoded[name] > _VALUES_BEFORE_COMPILING:
            return decode_compiled(name, blocks, values)
    if name in LOW_BIT_TYPES:
        return LOW_BIT_TYPES[name].decode(blocks)
    return decode_blocks(name, blocks)


def decode_compiled(name: str, blocks: Array, block_values: int) -> Array:
    kernels = import_module("workbench.core.ggml." + ("grid_kernels" if name in _GRID_TYPES else "kernels"))
    out = np.empty(len(blocks) * block_values, np.float32)
    getattr(kernels, name.lower())(np.require(blocks, requirements=["C", "W"]).reshape(-1), out)
    return out
