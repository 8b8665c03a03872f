"""ComfyUI's quantised layers. Each has settings in JSON: in a `comfy_quant` tensor, or in the file's metadata."""

from functools import cache, reduce
from math import isqrt
from typing import NamedTuple

import msgspec
import numpy as np

from workbench.core import dtypes, tiles
from workbench.core.arrays import LazyArray, MemoryArray
from workbench.core.errors import FormatError
from workbench.core.text import shape_text
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.quantised.arrays import Scaled
from workbench.quantised.fp8 import FP8, on_grid
from workbench.quantised.module import ACTIVATION_ENDINGS, Layout, Module

MARKER, INT8 = "comfy_quant", "int8_tensorwise"
SCALES = ("weight_scale", "scale_weight")
LONGEST_SETTINGS = 1 << 16  # in bytes
_CODES_BY_FORMAT = {INT8: "int8", "float8_e4m3fn": "float8_e4m3fn", "float8_e5m2": "float8_e5m2"}
_GROUP_SIZES = tuple(4**power for power in range(1, 9))  # up to here, a rotation of int8 is exact in float32
_DEFAULT_GROUP = 256
_HADAMARD_4 = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]], np.float32)


class _Rotation(msgspec.Struct):
    convrot: bool | None = None
    convrot_groupsize: int | None = None


class LayerSettings(_Rotation):
    format: str = ""
    params: _Rotation | None = None  # ComfyUI also looks for the rotation in here

    @property
    def group(self) -> int | None:
        """How many neighbouring inputs are rotated together; None where the weight is not rotated."""
        inner = self.params or _Rotation()
        if not (inner.convrot if self.convrot is None else self.convrot):
            return None
        return next(
            size for size in (self.convrot_groupsize, inner.convrot_groupsize, _DEFAULT_GROUP) if size is not None
        )


class Layer(NamedTuple):
    """A layer that can be decoded."""

    settings: LayerSettings
    scale: LazyArray  # one number, or a column of one for each row


def read_settings(stored: LazyArray) -> LayerSettings:
    """What a `comfy_quant` tensor says."""
    if stored.dtype is not dtypes.UINT8 or stored.nbytes > LONGEST_SETTINGS:
        raise FormatError(
            f"its {MARKER} should be a short text in uint8, but is {stored.size:,} values of {stored.dtype}"
        )
    return _parsed(stored.encoded(tiles.whole(stored.shape)).tobytes())


def _parsed(text: bytes) -> LayerSettings:
    try:
        return msgspec.json.decode(text, type=LayerSettings)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise FormatError(f"its settings are not the JSON that ComfyUI writes ({error})") from None


def layer_of(module: Module) -> Layer:
    stored, codes, shape = module.get(MARKER), module.codes, module.matrix_shape
    settings = _parsed(module.settings.comfy_layer(module.prefix)) if stored is None else read_settings(stored)
    if settings.format not in _CODES_BY_FORMAT:
        raise FormatError(
            f"it is in ComfyUI's format {settings.format!r:.60}, and of those only {', '.join(_CODES_BY_FORMAT)} "
            "can be decoded. Dequantise it with comfy-kitchen"
        )
    if codes.dtype.name != _CODES_BY_FORMAT[settings.format]:
        raise FormatError(f"its settings say {settings.format}, but it is stored as {codes.dtype}")
    group = settings.group
    if group is not None and (settings.format != INT8 or group not in _GROUP_SIZES or shape[-1] % group):
        raise FormatError(
            f"its inputs are rotated in groups of {group:,}. That needs int8, and a power of four that divides the "
            f"{shape[-1]:,} inputs"
        )
    scale = next((found for found in map(module.get, SCALES) if found is not None), None)
    if scale is None:
        scale = module[SCALES[0]] if settings.format == INT8 else MemoryArray(np.ones((), np.float32))
    scale = on_grid(scale, shape)
    is_by_row = all(side in (1, size) for side, size in zip(scale.shape, (*shape[:-1], 1), strict=False))
    if len(scale.shape) != len(shape) or not is_by_row or not scale.dtype.is_floating:
        raise FormatError(
            f"it needs one floating-point scale, or one for each row, but has {scale.dtype} of shape "
            f"{shape_text(scale.shape)}"
        )
    return Layer(settings, scale)


def _describe(module: Module) -> tuple[str, Shape]:
    settings = layer_of(module).settings
    if settings.group:
        return "ComfyUI int8 ConvRot", module.matrix_shape
    return f"ComfyUI {'int8' if settings.format == INT8 else 'FP8'}", module.matrix_shape


def _build(module: Module, shape: Shape) -> LazyArray:
    settings, scale = layer_of(module)
    if settings.group:
        return _Unrotated(module.codes, scale, settings.group)
    return Scaled(module.codes, scale, tuple(size // side for size, side in zip(shape, scale.shape, strict=True)))


@cache
def _hadamard(size: int) -> Array:
    """ConvRot's matrix of ones and minus ones. Divided by the root of its size, it is its own inverse."""
    return reduce(np.kron, [_HADAMARD_4] * (size.bit_length() // 2), np.ones((1, 1), np.float32))


class _Unrotated(LazyArray):
    """A weight whose codes were rotated, `group` inputs at a time, before they were rounded."""

    dtype = dtypes.FLOAT32

    def __init__(self, codes: LazyArray, scale: LazyArray, group: int) -> None:
        self.parts, self.shape, self.group = (codes, scale), codes.shape, group

    def read(self, box: Box) -> Array:
        (codes, scale), group, (*rows, side) = self.parts, self.group, box
        if 0 in tiles.extents(box):
            return np.empty(tiles.extents(box), np.float32)
        start, stop = side.start // group * group, -(-side.stop // group) * group
        block = codes.read((*rows, slice(start, stop))).astype(np.float32, order="C")
        # The matrix is a Kronecker product, so two small products do the work of a large one.
        inner = min(group, 16)
        turned = _hadamard(group // inner) @ (block.reshape(-1, inner) @ _hadamard(inner)).reshape(
            -1, group // inner, inner
        )
        scale_box = tuple(slice(0, 1) if size == 1 else part for part, size in zip(box, scale.shape, strict=True))
        with np.errstate(all="ignore"):
            factors = scale.values(scale_box).astype(np.float32) / isqrt(group)
            return turned.reshape(block.shape)[..., side.start - start : side.stop - start] * factors


_CODES = ("int8", "uint8", *FP8)
_OTHERS = (*SCALES, "weight_scale_2", *ACTIVATION_ENDINGS)
LAYOUTS = (
    Layout("ComfyUI", MARKER, "weight", _CODES, _describe, _build, _OTHERS, by_shapes=False),
    Layout(
        "ComfyUI", SCALES[0], "weight", _CODES, _describe, _build, _OTHERS[1:], by_shapes=False, in_comfy_metadata=True
    ),
)
