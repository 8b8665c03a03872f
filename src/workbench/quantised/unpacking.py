"""From a quantised checkpoint to a lazy one of ordinary weights."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from workbench.core import dtypes
from workbench.core.arrays import LazyArray
from workbench.core.casting.arrays import cast_array
from workbench.core.checkpoint import Checkpoint
from workbench.core.decoding import Deferred
from workbench.core.errors import ArgumentError, FormatError, WorkbenchError
from workbench.core.layout import transpose
from workbench.core.listing import Listing
from workbench.core.sources import reading
from workbench.core.tiles import Shape
from workbench.formats.comfy_metadata import COMFY_KEY
from workbench.formats.onnx.quantisation import Quantisation
from workbench.models.families import may_be_transposed
from workbench.models.roles import Role, role_of
from workbench.quantised.detection import detect, refusal
from workbench.quantised.module import Module
from workbench.quantised.packing import ModuleGroup, Packing
from workbench.quantised.settings import NEEDS_CONFIG, without_quantisation


def dequantize(checkpoint: Checkpoint, dtype: Any = None) -> Checkpoint:
    """Every floating-point tensor, quantised or not, in `dtype`. The default is float32, and leaves float64 alone."""
    target = dtypes.FLOAT32 if dtype is None else dtypes.get(dtype)
    if target.kind != "float":
        raise ArgumentError(
            f"dequantize() gives floats, such as float32 or bfloat16. For {target}, use cast() on them."
        )
    packing = detect(checkpoint)
    listing = _with_weights(checkpoint.listing, packing) if packing else checkpoint.listing
    kept = (target, dtypes.FLOAT64) if dtype is None else (target,)
    rows = [row for row, kind in enumerate(listing.dtypes.tolist()) if kind.is_floating and kind not in kept]
    casts = {row: cast_array(listing.array(row), target, name=listing.names[row]) for row in rows}
    listing = replace(listing.with_arrays(casts), ties=listing.ties)
    extra = None if isinstance(checkpoint.extra, Quantisation) else checkpoint.extra
    config = without_quantisation(checkpoint.config)
    metadata = checkpoint.metadata
    if COMFY_KEY in metadata:  # ComfyUI would take the weights for codes
        metadata = {key: value for key, value in metadata.items() if key != COMFY_KEY}
    return replace(checkpoint, listing=listing, config=config, metadata=metadata, extra=extra, selected_from=None)


def unpacked(checkpoint: Checkpoint) -> Checkpoint:
    """A checkpoint whose weights go by their ordinary names and shapes: itself, unless it is packed."""
    return dequantize(checkpoint) if detect(checkpoint) else checkpoint


def _with_weights(listing: Listing, packing: Packing) -> Listing:
    if packing.problem:
        raise FormatError(packing.problem)
    names, weights = listing.names.copy(), {}
    with reading():
        for found in packing.found:
            tried = set()
            each = zip(found.prefixes, found.rows.tolist(), found.shapes, _kinds(listing, found), strict=True)
            for prefix, row, shape, kind in each:
                module = Module(found.layout, prefix, listing, packing.settings)
                names[row] = name = module.name
                _check_neighbours(module)
                # Building one module of each kind finds whatever would be refused in the others.
                is_known = found.layout.by_shapes and kind in tried
                weight = Deferred(partial(_weight, module, shape), shape) if is_known else _weight(module, shape)
                weights[row] = transpose(weight) if packing.is_flipped(found.layout, name) else weight
                tried.add(kind)
    decoded = listing.with_arrays(weights)
    for found in packing.found:
        for members in found.members.T if found.layout.keeps_ties else ():
            ties = tuple(row if listing.ties[row] is None else listing.ties[row] for row in members.tolist())
            decoded.ties[members[0]] = None if listing.ties[members[0]] is None else ties  # scales may be one row
    return replace(decoded, names=names).take(np.flatnonzero(~packing.is_auxiliary))


def _kinds(listing: Listing, found: ModuleGroup) -> Iterator[Hashable]:
    """For each module, the shapes and dtypes of its tensors."""
    columns = (listing.shapes, listing.dtypes)
    return zip(
        *(np.where(rows >= 0, column[rows], None) for rows in found.members for column in columns),  # type: ignore[call-overload]
        strict=True,
    )


def _check_neighbours(module: Module) -> None:
    rows, layout = module.listing.rows, module.layout
    if layout.weight != layout.codes and module.name in rows:
        raise FormatError(refusal(module.name, f"the store has both it and its {layout.codes}. Drop one of them"))
    has_no_config = module.settings.model_type is None
    if layout.flips_conv1d and has_no_config and may_be_transposed(module.name) and role_of(module.name) is Role.QKV:
        why = (
            f"GPT-2's matrices are stored transposed, and those of other models with its names are not; {NEEDS_CONFIG}"
        )
        raise FormatError(refusal(module.name, why))
    if module.prefix + "pre_quant_scale" in rows:
        why = "its inputs are rescaled at run time (pre_quant_scale), so it is no ordinary weight"
        raise FormatError(refusal(module.name, why))


def _weight(module: Module, shape: Shape) -> LazyArray:
    try:
        return module.layout.build(module, shape)
    except WorkbenchError as error:
        raise type(error)(refusal(module.name, error)) from None
