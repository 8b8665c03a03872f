"""Stacked experts, as in GGUF or a live transformers model, regrouped as another checkpoint has them."""

import re
from typing import NamedTuple

from workbench.core import layout
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.models import families
from workbench.models.experts import GGUF_STACK, usual_projection
from workbench.models.gguf_names import architecture_of

_EXPERT = re.compile(
    r"(?<![^.])layers\.(?P<layer>\d+)\.\w+\.experts\.(?:(?P<expert>\d+)\.)?"
    r"(?P<projection>w[123]|(?:gate|up|down|gate_up)_proj)(?:\.weight)?$"
)


class _Stack(NamedTuple):
    source: str  # the tensor that holds it, perhaps with another projection
    array: LazyArray


Stacks = dict[tuple[str, str], _Stack]  # by layer and projection


def _projections(module: str) -> list[str]:
    """Which of gate, up and down a module holds."""
    return usual_projection(module).removesuffix("_proj").split("_")


def _stacks_transposed(checkpoint: Checkpoint) -> bool:
    known = families.family_of(checkpoint.config), families.by_architecture(architecture_of(checkpoint))
    return any(family.stacks_experts_transposed for family in known)


def _stacks(listing: Listing) -> Stacks:
    stacks: Stacks = {}
    for name, shape in zip(listing.names.tolist(), listing.shapes.tolist(), strict=True):
        match = len(shape) == 3 and (GGUF_STACK.fullmatch(name) or _EXPERT.search(name))
        if match and not match.groupdict().get("expert"):
            array, projections = listing[name], _projections(match["projection"])
            rows = array.shape[1] // len(projections)
            for number, projection in enumerate(projections):
                if (match["layer"], projection) in stacks:
                    return {}  # two lists of layers, which the numbers do not tell apart
                part = layout.crop_axis(array, 1, number * rows, (number + 1) * rows)
                stacks[match["layer"], projection] = _Stack(name, part)
    return stacks


def _part(stacks: list[LazyArray], expert: str | None) -> LazyArray | None:
    try:
        whole = layout.concatenate(stacks, 1)
    except ArgumentError:  # gate and up have different dtypes or shapes
        return None
    if expert is None:
        return whole
    number = int(expert)
    if number >= whole.shape[0]:
        return None
    return layout.reshape(layout.crop_axis(whole, 0, number, number + 1), whole.shape[1:])


def experts_like(stacked: Checkpoint, other: Checkpoint) -> Listing | None:
    """`stacked`'s tensors, with its experts as `other` names and groups them. None where that changes nothing."""
    listing, made = stacked.listing, dict[tuple[str, ...], dict[str, LazyArray]]()
    if _stacks_transposed(stacked) or _stacks_transposed(other) or not (stacks := _stacks(listing)):
        return None
    for name in other.listing.names.tolist():
        match = _EXPERT.search(name)
        if not match or name in listing or not (match["expert"] or stacked.format == "gguf"):
            continue
        projections = _projections(match["projection"])
        parts = [stacks[key] for projection in projections if (key := (match["layer"], projection)) in stacks]
        if len(parts) == len(projections) and (array := _part([part.array for part in parts], match["expert"])):
            made.setdefault(tuple(part.source for part in parts), {})[name] = array
    # A stack stays as it is unless every value in it has a partner.
    taken = {
        source: arrays
        for sources, arrays in made.items()
        if sum(array.size for array in arrays.values()) == sum(listing[source].size for source in sources)
        for source in sources
    }
    if not taken:
        return None
    groups = (taken.get(name) or {name: listing[name]} for name in listing.names.tolist())
    return Listing.of({name: array for group in groups for name, array in group.items()})
