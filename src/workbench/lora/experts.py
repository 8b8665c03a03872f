"""Updates for stacked experts, regrouped as a base has them: in one stack, one for each projection, or one by one.

transformers 5 holds a layer's experts in two parameters, `gate_up_proj` and `down_proj`, and those are what PEFT
adapts. Most checkpoints still store each expert's three matrices apart, and GGUF stores three stacks.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from workbench.core import layout
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.text import shape_text
from workbench.core.tiles import Shape
from workbench.lora.form import Lora, Update
from workbench.models import families
from workbench.models.config import HIDDEN_KEYS, size_of
from workbench.models.experts import (
    DOWN,
    GATE,
    GATE_UP,
    MIXTRAL_PROJECTIONS,
    STACKS,
    UP,
    from_mlx_name,
    usual_projection,
)
from workbench.models.family import Order

_ONE_EXPERT = re.compile(r"(?P<experts>.+\.experts)\.(?P<number>\d+)\.(?P<projection>\w+)\.weight")
_OLD_SPELLING = {new: old for old, new in MIXTRAL_PROJECTIONS.items()}
_READS_STACKS_AS_OUT_BY_IN = (0, 19, 1)  # PEFT took every stack for (experts, in, out) before this version


def is_one_expert(name: str) -> bool:
    return bool(_ONE_EXPERT.fullmatch(name))


def _sibling(name: str, projection: str) -> str:
    return f"{name.rpartition('.')[0]}.{projection}"


def _is_in_by_out(gate_up: Shape | None, down: Shape | None) -> bool | None:
    """How a layer's two stacks lie, if they tell. They cannot both be square, so together they always do."""
    if not gate_up or not down or len(gate_up) != 3 or len(down) != 3:
        return None
    return gate_up[1:] == (down[2], 2 * down[1])


def lies_transposed(name: str, update: Update, listing: Listing) -> bool:
    """Whether a base's stack is (experts, in, out), as gpt-oss's and Llama 4's are."""
    if len(shape := listing[name].shape) == 3 and shape[1] != shape[2]:
        return shape[1:] == update.shape[:0:-1]
    return _is_layer_transposed(name, listing)


def _is_layer_transposed(name: str, listing: Listing) -> bool:
    pair = (_sibling(name, projection) for projection in (GATE_UP, DOWN))
    return bool(_is_in_by_out(*(listing[other].shape if other in listing else None for other in pair)))


def transposed_stacks(listing: Listing) -> set[str]:
    return {name for name in listing.rows if name.endswith((GATE_UP, DOWN)) and _is_layer_transposed(name, listing)}


def upright(lora: Lora, base: Checkpoint | None) -> Lora:
    """The adapter with B·A as (out, in) for every expert. PEFT's is (in, out) for some models and versions."""
    updates = dict(lora.updates)
    for module, update in lora.updates.items():
        if update.is_peft_stack and _is_flipped(lora, module, base):
            a, b = (layout.transpose(factor, (0, 2, 1)) for factor in (update.b, update.a))
            updates[module] = replace(update, a=a, b=b)
    return replace(lora, updates=updates)


def _is_flipped(lora: Lora, module: str, base: Checkpoint | None) -> bool:
    pair = (lora.updates.get(_sibling(module, projection)) for projection in (GATE_UP, DOWN))
    if (flipped := _is_in_by_out(*(update.shape if update else None for update in pair))) is not None:
        return flipped
    config, update = base.config if base else {}, lora.updates[module]
    _, rows, columns = update.shape
    if rows != columns and (hidden := size_of(config, *HIDDEN_KEYS)) in (rows, columns):
        return hidden == (columns if update.parameter == DOWN else rows)
    version = tuple(map(int, re.findall(r"\d{1,9}", str(lora.config.get("peft_version")))[:3]))
    if version >= _READS_STACKS_AS_OUT_BY_IN and not families.family_of(config).stacks_experts_transposed:
        return False
    raise ArgumentError(
        f"{module!r:.300} is the only stack of its layer that is adapted, and nothing shows which axis of its update, "
        f"{shape_text(update.shape)}, is the input. That differs between models and between versions of PEFT. "
        "Merge it with the PEFT that trained it."
    )


def by_projection(lora: Lora, base: Checkpoint | None) -> Lora:
    """An upright adapter with gate and up in stacks of their own. They share A, and each takes half of B."""
    updates = {}
    for module, update in lora.updates.items():
        if update.parameter != GATE_UP:
            updates[module] = update
            continue
        if base and families.family_of(base.config).order_of(module) is Order.INTERLEAVED:
            raise ArgumentError(
                f"{module!r:.300} alternates the rows of gate and up, which are not taken apart here. Merge the "
                "adapter into the Hugging Face model, and convert the result."
            )
        half = update.shape[1] // 2
        for start, projection in ((0, GATE), (half, UP)):
            b = layout.crop_axis(update.b, 1, start, start + half)
            updates[_sibling(module, projection)] = replace(update, b=b, parameter=projection)
    return replace(lora, updates=updates)


def are_apart(names: Collection[str]) -> bool:
    return any(is_one_expert(name) for name in names if ".experts." in name)


def one_by_one(lora: Lora, names: Collection[str]) -> Lora:
    """An adapter whose stacks hold one projection each, with an update for each expert, spelt as in `names`."""
    spellings = {found["projection"] for found in map(_ONE_EXPERT.fullmatch, names) if found}
    updates = {}
    for module, update in lora.updates.items():
        if update.kind != "experts":
            updates[module] = update
            continue
        experts, _, projection = from_mlx_name(module).rpartition(".")
        if projection not in spellings:
            projection = _OLD_SPELLING.get(projection, projection)
        updates |= {f"{experts}.{number}.{projection}": each for number, each in enumerate(update.matrices())}
    return replace(lora, updates=updates)


def stacked(arrays: Mapping[str, LazyArray]) -> dict[str, LazyArray]:
    """A checkpoint's tensors with its experts in stacks, as transformers 5 holds them."""
    result: dict[str, LazyArray] = {}
    layers: dict[str, dict[str, dict[int, LazyArray]]] = {}
    for name, array in arrays.items():
        found = _ONE_EXPERT.fullmatch(name)
        if found and (projection := usual_projection(found["projection"])) in STACKS:
            layers.setdefault(found["experts"], {}).setdefault(projection, {})[int(found["number"])] = array
        else:
            result[name] = array
    for experts, projections in layers.items():
        stacks = {name: layout.stack([each[number] for number in sorted(each)]) for name, each in projections.items()}
        if GATE in stacks and UP in stacks:
            stacks[GATE_UP] = layout.concatenate([stacks.pop(GATE), stacks.pop(UP)], 1)
        result |= {f"{experts}.{projection}": stack for projection, stack in stacks.items()}
    return result
