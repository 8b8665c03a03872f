"""stable-diffusion.cpp's safetensors loader, as of late August 2026: what it takes, and how to give it that."""

import numpy as np

from workbench.core import dtypes
from workbench.core.casting.arrays import CastArray, overflowing, value_text
from workbench.core.casting.rounding import value_range
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing, objects
from workbench.core.scan import ExecutorLike
from workbench.core.text import shape_text, some
from workbench.core.tiles import Shape
from workbench.core.types import Array
from workbench.edits.recasting import cast_rows
from workbench.quantised import detect
from workbench.saving.sdcpp_scales import (
    FP8_SCALES_SINCE,
    FP8_TYPES,
    INT8,
    ScaledLayer,
    is_marker,
    marker_fault,
    scaled_layers,
)

PROFILE = "sd.cpp"
MOST_AXES = 5
INT32 = dtypes.TABLE["int32"]
# The dtype in memory for each that the loader knows. It skips uint8, and refuses a file with any other.
LOADED_AS = {
    **{dtype: dtype for dtype in (FLOAT16, BFLOAT16, FLOAT32, INT32, INT8, *FP8_TYPES)},
    dtypes.FLOAT64: FLOAT32,
    dtypes.TABLE["int64"]: INT32,
}


def ggml_shape(shape: Shape) -> Shape:
    """`ne`: the sizes, fastest axis first, with five axes folded into four and a scalar as one element."""
    folded = (shape[0] * shape[1], *shape[2:]) if len(shape) == MOST_AXES else shape
    return folded[::-1] or (1,)


def saved_as(dtype: DType) -> DType | None:
    """What the profile writes for `dtype`, or None where nothing would do. Every build loads these."""
    if dtype in LOADED_AS and dtype not in (INT8, *FP8_TYPES):
        return LOADED_AS[dtype]
    if dtype.kind in ("int", "bool"):
        return INT32
    if not dtype.is_floating or dtype.why_unreadable:
        return None
    return FLOAT16 if _largest(dtype.decoded) <= _largest(FLOAT16) else FLOAT32


def _largest(dtype: DType) -> float:
    _, largest = value_range(dtype)
    return largest


def loadable_listing(checkpoint: Checkpoint, executor: ExecutorLike = None) -> tuple[Listing, list[str]]:
    """The tensors as the loader takes them unchanged, and warnings of the builds that would not."""
    listing, layers = checkpoint.listing, _runnable_layers(checkpoint)
    if mended := {name: array for layer in layers.values() for name, array in layer.mended.items()}:
        added = Listing.of({name: array for name, array in mended.items() if name not in listing})
        listing = listing.with_arrays({listing.rows[name]: array for name, array in mended.items() if name in listing})
        listing = Listing.join([listing, added])
    choices = {dtype: saved_as(dtype) for dtype in set(listing.dtypes)}
    targets = objects(map(choices.get, listing.dtypes), len(listing))
    for row, (name, shape, dtype) in enumerate(zip(listing.names, listing.shapes, listing.dtypes, strict=True)):
        if is_marker(name) and (fault := marker_fault(listing, name)):
            raise ArgumentError(f"stable-diffusion.cpp would refuse the file over {name!r}: {fault}. Drop that tensor.")
        if is_marker(name) or row in layers:
            targets[row] = dtype
        elif choices[dtype] is None or len(shape) > MOST_AXES:
            raise ArgumentError(
                f"{name!r} is {dtype} of shape {shape_text(shape)}, and stable-diffusion.cpp takes only real numbers "
                f"on at most {MOST_AXES} axes. Reshape it, or drop it."
            )
    warnings = []
    if any(listing.dtypes[row] in FP8_TYPES for row in layers):
        warnings.append(
            f"The file needs a stable-diffusion.cpp from {FP8_SCALES_SINCE} on. Earlier builds ignore the scales of "
            'its FP8 weights without a message; for those, use dequantize("float16") first.'
        )
    return _cast_without_overflow(listing, targets, executor), warnings


def _runnable_layers(checkpoint: Checkpoint) -> dict[int, ScaledLayer]:
    if (packing := detect(checkpoint)) is None:
        return {}
    listing = checkpoint.listing
    layers = scaled_layers(listing, packing)
    others = [listing.names[module.rows[0]] for module in packing.members if module.rows[0] not in layers]
    if packing.problem or others:
        raise ArgumentError(
            f"The checkpoint is quantised ({packing.scheme}), and stable-diffusion.cpp applies only the scales of "
            "linear layers in ComfyUI's int8, or in FP8 with a scale for the tensor or for each row. "
            + (packing.problem or f'It would not decode {some(others, 2)}. Use dequantize("float16") first.')
        )
    return layers


def _cast_without_overflow(listing: Listing, targets: Array, executor: ExecutorLike) -> Listing:
    cast = cast_rows(listing, targets)
    casts: list[CastArray] = cast.places[np.flatnonzero(cast.dtypes != listing.dtypes)].tolist()
    if failed := [array for array, overflows in zip(casts, overflowing(casts, executor), strict=True) if overflows]:
        target = failed[0].dtype
        raise ArgumentError(
            f"Values in {some(repr(array.name) for array in failed)} do not fit {target} (at most "
            f"{value_text(_largest(target))} in size), which is the widest that stable-diffusion.cpp has. "
            f'Drop such tensors, or use cast({{{failed[0].name!r}: "{target}"}}, overflow="clamp").'
        )
    return cast
