"""Where each attention head lies in a projection's weight or bias."""

from typing import NamedTuple

from workbench.core import limits
from workbench.core.tiles import Shape
from workbench.models import families
from workbench.models.axes import output_axis
from workbench.models.config import Config, Heads, part_for, size_of, stated_heads
from workbench.models.family import Family, Order
from workbench.models.matrices import has_outputs_last
from workbench.models.roles import Role, known_ending, role_of
from workbench.models.spellings import WRAPPERS

PROJECTIONS = ("q", "k", "v", "o")
_PROJECTION_OF = {Role.QUERY: "q", Role.KEY: "k", Role.VALUE: "v", Role.ATTENTION_OUTPUT: "o", Role.QKV: "qkv"}
# Fused modules whose name alone tells the order: llama.cpp's, torch's, timm's and Baichuan's.
_ALWAYS_CONCATENATED = ("attn_qkv", "in_proj", "qkv", "W_pack")


class UnknownLayoutError(Exception):
    """Its message says why the heads cannot be told, and what to do."""


class Head(NamedTuple):
    projection: str  # one of PROJECTIONS
    number: int  # for k and v it counts key/value heads, each of which may serve several query heads


class HeadLayout(NamedTuple):
    """`heads` follow each other along `axis`, and each takes `size` indices."""

    axis: int
    size: int
    heads: list[Head]


def has_heads(name: str, shape: Shape) -> bool:
    """Whether this is part of an attention projection. The output's bias is not, since all heads share it."""
    role = role_of(_unwrapped(name))
    return role in _PROJECTION_OF and len(shape) > (1 if role is Role.ATTENTION_OUTPUT else 0)


def head_layout(name: str, shape: Shape, config: Config) -> HeadLayout:
    """For a tensor that `has_heads`. It raises `UnknownLayoutError` and does not guess.

    >>> head_layout("h.0.attn.c_proj.weight", (8, 8), {"model_type": "gpt2", "n_head": 2, "n_embd": 8})
    HeadLayout(axis=0, size=4, heads=[Head(projection='o', number=0), Head(projection='o', number=1)])
    """
    name = _unwrapped(name)
    known = known_ending(name)
    assert known
    projection, module = _PROJECTION_OF[known[0]], known[1]
    if (own_axis := _own_axis(name, shape, projection)) is not None:
        return HeadLayout(own_axis, 1, _numbered(projection, shape[own_axis]))

    own = part_for(config, name)
    family, stated = families.family_of(own), stated_heads(own)
    if family is families.UNKNOWN:
        family = families.family_of(config)
    if stated is None or max(stated.queries, stated.key_values) > limits.CONFIG_REPEATS:
        raise UnknownLayoutError(
            "the config has no single count of heads. Give it, as in store.with_config(num_attention_heads=12), "
            "with num_key_value_heads if there are fewer of those."
        )
    axis = output_axis(name, shape, family)
    if len(shape) > 2:
        raise UnknownLayoutError(f"it has {len(shape)} axes, where a projection has two. Reshape it to (out, in).")
    if axis is None:
        raise UnknownLayoutError(
            "it is not known which axis holds the outputs. Name the family, as in store.with_config(model_type='gpt2')."
        )
    if projection == "o":  # it takes the heads in
        axis = 1 - axis
    heads = _fused(module, stated, family) if projection == "qkv" else _apart(projection, stated)
    size, left_over = divmod(shape[axis], len(heads))
    if left_over or not size or (stated.size and size not in _head_sizes(own, stated)):
        expected = f"{len(heads)} heads"
        if projection == "qkv":
            expected = f"{stated.queries} query, {stated.key_values} key and {stated.key_values} value heads"
        if stated.size:
            expected += f" of size {stated.size}"
        raise UnknownLayoutError(
            f"axis {axis} has {shape[axis]:,} entries, which are not the config's {expected}. "
            "Correct num_attention_heads, num_key_value_heads or head_dim with store.with_config."
        )
    return HeadLayout(axis, size, heads)


def known_head_layout(name: str, shape: Shape, config: Config) -> HeadLayout | None:
    """For any tensor: its layout, or None where it has no heads or they cannot be told."""
    try:
        return head_layout(name, shape, config) if has_heads(name, shape) else None
    except UnknownLayoutError:
        return None


def _unwrapped(name: str) -> str:
    """Under an adapter, a projection's own weight is q_proj.base_layer.weight."""
    return ".".join(segment for segment in name.split(".") if segment not in WRAPPERS)


def _own_axis(name: str, shape: Shape, projection: str) -> int | None:
    """Flax and Keras give the heads an axis: (in, heads, size) and (heads, size) going in, (heads, size, out) after."""
    if projection != "qkv" and len(shape) == 3 and has_outputs_last(name):
        return 0 if projection == "o" else 1
    return 0 if projection in ("q", "k", "v") and len(shape) == 2 and name.endswith("bias") else None


def _head_sizes(config: Config, stated: Heads) -> set[int | None]:
    """The usual size, that of Gemma 4's global layers, and those of latent attention."""
    latent_query = (size_of(config, "qk_nope_head_dim") or 0) + (size_of(config, "qk_rope_head_dim") or 0)
    return {stated.size, size_of(config, "global_head_dim"), size_of(config, "v_head_dim"), latent_query}


def _numbered(projection: str, stop: int, start: int = 0) -> list[Head]:
    return [Head(projection, number) for number in range(start, stop)]


def _apart(projection: str, stated: Heads) -> list[Head]:
    return _numbered(projection, stated.key_values if projection in ("k", "v") else stated.queries)


def _fused(module: str, stated: Heads, family: Family) -> list[Head]:
    order = family.order_of(module) or (Order.CONCATENATED if module in _ALWAYS_CONCATENATED else None)
    if order is None:
        raise UnknownLayoutError("the order of q, k and v is not known for this model type. Cut it with store.split.")
    if order is Order.CONCATENATED:
        return [head for projection in "qkv" for head in _apart(projection, stated)]
    per_group = stated.queries // stated.key_values
    heads = []
    for group in range(stated.key_values):
        heads += [*_numbered("q", (group + 1) * per_group, group * per_group), Head("k", group), Head("v", group)]
    return heads
