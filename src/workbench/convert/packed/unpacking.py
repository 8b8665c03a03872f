"""From a quantised checkpoint to a lazy one of ordinary weights."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.convert.casting import cast_array
from workbench.convert.packed.detection import Packing, detect, refusal
from workbench.convert.packed.module import Module
from workbench.convert.packed.settings import without_quantisation
from workbench.core import dtypes
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, FormatError, WorkbenchError
from workbench.core.layout import transpose
from workbench.core.listing import Listing
from workbench.core.sources import reading


def dequantize(checkpoint: Checkpoint, dtype: Any = None) -> Checkpoint:
    """Every floating-point tensor, quantised or not, in `dtype`. The default is float32, and leaves float64 alone."""
    target = dtypes.FLOAT32 if dtype is None else dtypes.get(dtype)
    if target.kind != "float":
        raise ArgumentError(
            f"dequantize() gives floats, such as float32 or bfloat16. For {target}, use cast() on them."
        )
    packing = detect(checkpoint)
    listing = _unpacked(checkpoint.listing, packing) if packing else checkpoint.listing
    kept = (target, dtypes.FLOAT64) if dtype is None else (target,)
    rows = [row for row, kind in enumerate(listing.dtypes.tolist()) if kind.is_floating and kind not in kept]
    casts = {row: cast_array(listing.array(row), target, name=listing.names[row]) for row in rows}
    listing = replace(listing.with_arrays(casts), ties=listing.ties)
    return replace(checkpoint, listing=listing, config=without_quantisation(checkpoint.config))


def _unpacked(listing: Listing, packing: Packing) -> Listing:
    if packing.problem:
        raise FormatError(packing.problem)
    names, weights = listing.names.copy(), {}
    with reading():
        for layout, prefixes, rows, shapes in packing.found:
            for prefix, row, shape in zip(prefixes, rows.tolist(), shapes, strict=True):
                module = Module(layout, prefix, listing, packing.settings)
                names[row], weights[row] = module.name, _weight(module, shape, packing)
    return replace(listing.with_arrays(weights), names=names).take(np.flatnonzero(~packing.spent))


def _weight(module: Module, shape: tuple[int, ...], packing: Packing) -> LazyArray:
    try:
        if module.layout.weight != module.layout.codes and module.name in module.listing:
            raise FormatError(f"the store has both it and its {module.layout.codes}. Drop one of them")
        if module.prefix + "pre_quant_scale" in module.listing:
            raise FormatError("its inputs are rescaled at run time (pre_quant_scale), so it is no ordinary weight")
        weight = module.layout.build(module, shape)
    except WorkbenchError as error:
        raise type(error)(refusal(module.name, error)) from None
    return transpose(weight) if packing.is_flipped(module.layout, module.name) else weight
