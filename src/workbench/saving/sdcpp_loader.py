"""How stable-diffusion.cpp's loader sees a safetensors file, and what it would refuse, skip or damage."""

from typing import Any

import numpy as np
import pandas as pd

from workbench.core import dtypes
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import DType
from workbench.core.listing import objects
from workbench.core.scan import ExecutorLike
from workbench.core.sources import ByteSource
from workbench.core.text import plural
from workbench.core.tiles import Shape
from workbench.edits.recasting import cast_rows
from workbench.models.description import frame
from workbench.quantised import detect
from workbench.saving import sdcpp
from workbench.saving.cast_losses import cast_losses
from workbench.saving.sdcpp_scales import INT8, Verdict, is_marker, marker_fault, scaled_layers

STATUSES = ("refused", "damaged", "skipped", "converted", "loaded")  # the worst first


def loader_table(checkpoint: Checkpoint, executor: ExecutorLike = None) -> pd.DataFrame:
    """One row a tensor. `offset` counts from the start of its file, and is missing for one that no file holds."""
    listing = checkpoint.listing
    verdicts = {key: _verdict(*key) for key in set(zip(listing.dtypes, listing.shapes, strict=True))}
    by_row = [verdicts[key] for key in zip(listing.dtypes, listing.shapes, strict=True)]
    for row, verdict in _quantised_verdicts(checkpoint).items():
        if by_row[row].status != "refused":
            by_row[row] = verdict
    status = objects((verdict.status for verdict in by_row), len(listing))
    note = objects((verdict.note for verdict in by_row), len(listing))
    for row, why in listing.unreadable.items():
        if status[row] not in ("refused", "skipped"):
            status[row], note[row] = "refused", f"its values cannot be read: {why}"
    loads = (status != "refused") & (listing.dtypes != dtypes.UINT8)
    in_memory = objects(sdcpp.LOADED_AS.get(dtype, dtype) for dtype in listing.dtypes)

    narrowed = loads & np.array([dtype.bits == 64 for dtype in listing.dtypes], bool)
    lost = cast_losses(cast_rows(listing, np.where(narrowed, in_memory, listing.dtypes)), ~narrowed, executor)
    for row in np.flatnonzero(lost.overflows).tolist():
        fate = "wrap around" if in_memory[row] is sdcpp.INT32 else "become Inf"
        status[row] = "damaged"
        note[row] = f"{plural(lost.overflows[row], 'value')} past the range of {in_memory[row].gguf} would {fate}"

    def where_loaded(values: Any) -> Any:
        return np.where(loads, objects(values, len(listing)), None)  # type: ignore[call-overload]

    in_file = np.array([isinstance(place, ByteSource) for place in listing.places], bool)
    sizes = np.array([dtype.block_bytes for dtype in in_memory], np.int64) * listing.params
    return frame(
        listing,
        {
            "dtype": listing.dtype_names,
            "ggml_type": where_loaded(dtype.gguf or dtype.safetensors for dtype in in_memory),
            "ne": where_loaded(map(sdcpp.ggml_shape, listing.shapes)),
            "offset": pd.arrays.IntegerArray(listing.offsets, ~in_file | (checkpoint.format != "safetensors")),
            "bytes": sizes * loads,
            "status": status,
            "note": note,
        },
    )


def _quantised_verdicts(checkpoint: Checkpoint) -> dict[int, Verdict]:
    """By row, for the tensors whose fate depends on their neighbours."""
    listing, verdicts = checkpoint.listing, {}
    for row, (name, dtype) in enumerate(zip(listing.names, listing.dtypes, strict=True)):
        if is_marker(name):
            fault = marker_fault(listing, name)
            verdicts[row] = Verdict("refused", fault) if fault else Verdict("loaded", "as the settings of its layer")
        elif dtype is INT8 and name.endswith(".weight"):
            verdicts[row] = Verdict("refused", "an I8 weight must be a linear layer's, in ComfyUI's int8_tensorwise")
    if packing := detect(checkpoint):
        for row in (module.rows[0] for module in packing.members):
            if listing.dtypes[row] is not dtypes.UINT8:
                verdicts.setdefault(row, Verdict("damaged", f"it does not decode these codes ({packing.scheme})"))
        verdicts |= {row: layer.verdict for row, layer in scaled_layers(listing, packing).items()}
    return verdicts


def _verdict(dtype: DType, shape: Shape) -> Verdict:
    loaded = sdcpp.LOADED_AS.get(dtype)
    if dtype is dtypes.UINT8:
        return Verdict("skipped", "U8 is passed over without a message")
    if loaded is None:
        return Verdict("refused", f"{dtype.safetensors or dtype} is unknown to it")
    if len(shape) > sdcpp.MOST_AXES:
        return Verdict("refused", f"it has {len(shape)} axes, and at most {sdcpp.MOST_AXES} are taken")
    changes = []
    if loaded is not dtype:
        changes.append(f"narrowed to {loaded.gguf}")
    if len(shape) == sdcpp.MOST_AXES:
        changes.append("its first two axes are folded into one")
    if not shape:
        changes.append("a scalar becomes one element")
    return Verdict("converted" if changes else "loaded", "; ".join(changes))
