"""The quantised layers that stable-diffusion.cpp runs as they are: int8 and FP8 matrices with a scale for each row."""

import json
from typing import NamedTuple

import numpy as np

from workbench.core import dtypes, layout
from workbench.core.arrays import LazyArray, MemoryArray
from workbench.core.errors import WorkbenchError
from workbench.core.listing import Listing
from workbench.models import hints
from workbench.quantised import Packing, comfy
from workbench.quantised.module import ACTIVATION_ENDINGS, Module

FP8_TYPES = (dtypes.TABLE["float8_e4m3fn"], dtypes.TABLE["float8_e5m2"])
INT8 = dtypes.TABLE["int8"]
INT8_SINCE, FP8_SCALES_SINCE = "11 August 2026", "26 August 2026"
_KNOWN_ENDINGS = {"weight", comfy.MARKER, *comfy.SCALES, *ACTIVATION_ENDINGS}


class Verdict(NamedTuple):
    status: str
    note: str


class ScaledLayer(NamedTuple):
    """A quantised module that the loader runs, once `mended` has been written over it."""

    verdict: Verdict  # on its weight, as it is stored now
    mended: dict[str, LazyArray]


def is_marker(name: str) -> bool:
    return name.endswith(f".{comfy.MARKER}")


def marker_fault(listing: Listing, name: str) -> str:
    """Why the loader would refuse a file over this `comfy_quant` tensor, or ""."""
    try:
        settings = comfy.read_settings(listing[name])
    except WorkbenchError as error:
        return str(error)
    weight = name.removesuffix(comfy.MARKER) + "weight"
    if settings.format == comfy.INT8 and weight in listing and listing[weight].dtype is not INT8:
        return f"it says {comfy.INT8}, but the weight is {listing[weight].dtype}"
    return ""


def scaled_layers(listing: Listing, packing: Packing) -> dict[int, ScaledLayer]:
    """By the row of their codes."""
    layers = {}
    for group in packing.found:
        for prefix, row, members in zip(group.prefixes, group.rows.tolist(), group.members.T, strict=True):
            endings = {name.removeprefix(prefix) for name in listing.names[members[members >= 0]]}
            module = Module(group.layout, prefix, listing, packing.settings)
            # Only its linear layers have scales.
            is_linear = len(listing.shapes[row]) == 2 and not hints.is_token_table(module.name)
            if not (prefix and is_linear and endings <= _KNOWN_ENDINGS) or f"{prefix}pre_quant_scale" in listing:
                continue
            if listing.dtypes[row] in FP8_TYPES and (layer := _fp8_layer(module)):
                layers[row] = layer
            elif listing.dtypes[row] is INT8 and group.layout in comfy.LAYOUTS:
                layers[row] = _int8_layer(module)
    return layers


def _fp8_layer(module: Module) -> ScaledLayer | None:
    rows, mended = module.matrix_shape[0], {}
    for ending in comfy.SCALES:
        if (scale := module.get(ending)) is None:
            continue
        if not scale.dtype.is_floating or (scale.size != 1 and scale.shape not in ((rows,), (rows, 1))):
            return None
        if len(scale.shape) > 1:
            mended[module.prefix + ending] = layout.reshape(scale, (-1,))
    note = f"with its scale, by builds from {FP8_SCALES_SINCE} on; earlier ones ignore the scale"
    return ScaledLayer(Verdict("loaded", note), mended)


def _int8_layer(module: Module) -> ScaledLayer:
    (settings, scale), rows = comfy.layer_of(module), module.matrix_shape[0]
    verdict = Verdict("loaded", f"with its scales, by builds from {INT8_SINCE} on")
    mended: dict[str, LazyArray] = {}
    if scale.size != rows or module.get("weight_scale") is None:
        verdict = Verdict("refused", "it expects a weight_scale for each row")
        mended[f"{module.prefix}weight_scale"] = MemoryArray(
            np.broadcast_to(scale.values(), (rows, 1)).astype(np.float32)
        )
    # ComfyUI also looks in the metadata and under "params", and has a default group size. The loader does not.
    is_plainly_stated = settings.group is None or (settings.convrot and settings.convrot_groupsize)
    if module.get(comfy.MARKER) is None or not is_plainly_stated:
        is_misread = settings.group and not (module.get(comfy.MARKER) is not None and settings.convrot)
        verdict = Verdict("damaged" if is_misread else "refused", f"it expects all of its settings in {comfy.MARKER}")
        rotation = {"convrot": True, "convrot_groupsize": settings.group} if settings.group else {}
        text = json.dumps({"format": comfy.INT8, **rotation}).encode()
        mended[module.prefix + comfy.MARKER] = MemoryArray(np.frombuffer(text, np.uint8))
    return ScaledLayer(verdict, mended)
