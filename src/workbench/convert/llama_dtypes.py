"""The tensors that llama.cpp cannot compute with in a narrow dtype."""

import re

from workbench.convert.casting import CastArray, cast_array
from workbench.core import dtypes
from workbench.core.checkpoint import Checkpoint
from workbench.core.listing import Listing
from workbench.formats.gguf_metadata import Metadata

# Matrices that are added, convolved or route experts, which llama.cpp's own quantiser also passes over.
_NOT_MULTIPLIED = re.compile(
    r"_norm\.|ffn_gate_inp|position_embd|token_types|patch_embd|rel_pos|attn_rel_b|conv|altup|laurel"
    r"|time_mix_(?!(key|value|receptance|gate|output)\.)|channel_mix_lerp"
)


def runnable_listing(checkpoint: Checkpoint) -> tuple[Listing, list[str]]:
    """A GGUF model's tensors with the casts undone that would stop it from running, and the names of those."""
    listing, metadata = checkpoint.listing, checkpoint.extra
    if not isinstance(metadata, Metadata) or not any(key.endswith(".block_count") for key in metadata):
        return listing, []
    restored = {}
    for row, (name, shape) in enumerate(zip(listing.names, listing.shapes, strict=True)):
        is_vector = sum(size > 1 for size in shape) < 2
        if is_vector or not name.endswith(".weight") or _NOT_MULTIPLIED.search(name):
            array = listing.array(row)
            while isinstance(array, CastArray) and array.dtype is not dtypes.FLOAT32:
                array = array.parts[0]
            if array.dtype.is_floating and (array.parts or array.source is None):  # edited, so never seen to run
                array = cast_array(array, dtypes.FLOAT32, name=name)
            if array.dtype is not listing.dtypes[row]:
                restored[row] = array
    return listing.with_arrays(restored), [listing.names[row] for row in restored]
