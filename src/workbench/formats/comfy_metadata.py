"""ComfyUI's entry in a safetensors file's metadata, which says by name how each layer is quantised."""

import json
from collections.abc import Mapping

from workbench.core.checkpoint import Checkpoint
from workbench.core.folders import json_object

COMFY_KEY = "_quantization_metadata"
NETWORK = "model.diffusion_model."  # the entry may name a layer from inside this


def joined_entry(parts: Mapping[str, Checkpoint]) -> dict[str, str]:
    """The metadata that keeps the layers' settings when each file's names are put after its key."""
    joined = {}
    for start, part in parts.items():
        text = part.metadata.get(COMFY_KEY)
        if not (entry := json_object(text)) and '"layers"' in str(text):
            return {COMFY_KEY: str(text)}  # broken, so dequantize() refuses it as it would in the file alone
        layers = entry.get("layers")
        for layer, settings in layers.items() if isinstance(layers, dict) else ():
            is_inside = f"{NETWORK}{layer}.weight" in part.listing
            joined[start + (NETWORK if is_inside else "") + layer] = settings
    return {COMFY_KEY: json.dumps({"format_version": "1.0", "layers": joined})} if joined else {}
