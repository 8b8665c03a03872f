"""Decoding of ggml's quantised blocks."""

import gguf

from workbench.core.dtypes import Array


def decode(name: str, data: Array) -> Array:
    """Flat float32 values of whole blocks of the type called `name`."""
    kind = gguf.GGMLQuantizationType[name]
    return gguf.quants.dequantize(data.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1]), kind).reshape(-1)
