"""Hugging Face tensors against GGUF's: their names, and what else llama.cpp's converter changes."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar

import numpy as np

from workbench.core import dtypes, layout
from workbench.core.arrays import LazyArray, MappedArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import DType
from workbench.core.errors import ArgumentError
from workbench.core.names import close_matches
from workbench.core.text import shape_text, some
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.models import families
from workbench.models.config import stated_heads

TABLE, HEAD = "token_embd.weight", "output.weight"
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_GGUF_NAME = re.compile(r"((enc|dec)\.)?blk\.\d+\.\w+\.(weight|bias)|(token_embd|output_norm)\.weight")
_Q_OR_K = re.compile(r"blk\.\d+\.attn_([qk])(\.weight|\.bias|\.weight\.lora_?[bB])?")
# Matrices that are added, convolved or route experts, which llama.cpp's own quantiser also passes over.
_NOT_MULTIPLIED = re.compile(
    r"_norm\.|ffn_gate_inp|position_embd|token_types|patch_embd|rel_pos|attn_rel_b|conv|altup|laurel"
    r"|time_mix_(?!(key|value|receptance|gate|output)\.)|channel_mix_lerp"
)


def architecture_of(checkpoint: Checkpoint) -> str | None:
    """GGUF's name for a checkpoint's architecture, from its metadata or its config."""
    return checkpoint.metadata.get("general.architecture") or architecture_for(checkpoint.config)


def architecture_for(config: Mapping[str, Any]) -> str | None:
    """GGUF's name for the `model_type` of a Hugging Face config."""
    model_type = config.get("model_type")
    return families.architecture_for(model_type) if isinstance(model_type, str) else None


def head_counts(checkpoint: Checkpoint) -> tuple[int, int] | None:
    """The numbers of query heads and of key/value heads, from GGUF metadata or a config."""
    key = f"{architecture_of(checkpoint)}.attention.head_count"
    queries = checkpoint.metadata.get(key)
    key_values = checkpoint.metadata.get(f"{key}_kv", queries)
    if str(queries).isdecimal() and str(key_values).isdecimal():  # a safetensors header holds them as text
        return int(str(queries)), int(str(key_values))
    heads = stated_heads(checkpoint.config)
    return (heads.queries, heads.key_values) if heads else None


def has_gguf_names(names: Iterable[str]) -> bool:
    return any(map(_GGUF_NAME.fullmatch, names))


def needs_float32(gguf_name: str, shape: Shape) -> bool:
    """Whether llama.cpp computes with this floating-point tensor only as float32."""
    is_vector = sum(size > 1 for size in shape) < 2
    return is_vector or not gguf_name.endswith(".weight") or bool(_NOT_MULTIPLIED.search(gguf_name))


def is_index_table(gguf_name: str, dtype: DType) -> bool:
    """Whether llama.cpp takes integers in this place. A few models have tables of indices."""
    return not gguf_name.endswith((".weight", ".bias")) or (dtype.name == "int32" and "tid2eid" in gguf_name)


def is_architecture(name: str) -> bool:
    """Whether GGUF has an architecture of this name."""
    import gguf

    return name in gguf.MODEL_ARCH_NAMES.values()


@lru_cache(maxsize=16)
def _first_block_names(architecture: str) -> dict[str, str]:
    """Every known name of a module outside the blocks or in block 0, with its GGUF name."""
    import gguf

    known = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items() if member in gguf.MODEL_TENSORS}
    if architecture not in known:
        close = some(close_matches(str(architecture), list(known))) or "llama, qwen2, gemma3"
        raise ArgumentError(f"GGUF has no architecture called {architecture!r}. It has, for example, {close}.")

    class Unshared(gguf.TensorNameMap):  # the constructor writes one architecture's exceptions into this table
        block_mappings_cfg: ClassVar = dict(gguf.TensorNameMap.block_mappings_cfg)

    return {name: target for name, (_, target) in Unshared(known[architecture], 1).mapping.items()}


def _translated(name: str, table: Mapping[str, str]) -> str | None:
    number = _NUMBER.search(name)
    first = _NUMBER.sub("0", name, count=1)
    module, _, leaf = first.rpartition(".")
    if first in table:
        target = table[first]
    elif leaf in ("weight", "bias") and module in table:
        target = f"{table[module]}.{leaf}"
    else:
        return None
    return _NUMBER.sub(number[0], target, count=1) if number else target


@lru_cache(maxsize=16)
def _hugging_face_names(architecture: str) -> dict[str, str]:
    """Many names lead to one GGUF name. The way back takes the first of the family's own that does."""
    usual = families.by_architecture(architecture).modules
    forward = _first_block_names(architecture) if usual else {}
    return {forward[name]: name for name in reversed(usual) if name in forward}


def from_gguf_name(name: str, architecture: str) -> str | None:
    """The Hugging Face name for a GGUF tensor or module where the family's entry lists its names, or None.

    Where the model's own names are at hand, `gguf_names_of` serves every architecture.

    >>> from_gguf_name("blk.7.ffn_down", "llama")
    'model.layers.7.mlp.down_proj'
    """
    return _translated(name, _hugging_face_names(architecture))


def gguf_names_of(names: Iterable[str], architecture: str) -> dict[str, str]:
    """GGUF's name for each of a model's tensors that has one, whatever wraps the model or was stripped from it."""
    table = _first_block_names(architecture)
    claims: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        tails = [name.split(".", depth)[-1] for depth in range(min(name.count("."), 5))]
        # From the likeliest: the name as it is, with a usual prefix put back, and with leading segments taken off.
        for cost, spelling in enumerate([*tails[:1], f"model.{name}", f"transformer.{name}", *tails[1:]]):
            if target := _translated(spelling, table):
                claims.setdefault(target, []).append((cost, name))
                break
    translated = {}
    for target, rivals in claims.items():
        lowest_cost, _ = min(rivals)
        best = [name for cost, name in rivals if cost == lowest_cost]
        if len(best) == 1:
            translated[best[0]] = target
    return translated


def permuted_heads(gguf_name: str, architecture: str, heads: int, kv_heads: int) -> int | None:
    """The number of heads within which GGUF reorders this tensor's rows, or None where it does not."""
    match = _Q_OR_K.fullmatch(gguf_name)
    if not match or not families.gguf_facts(architecture).permutes_q_and_k:
        return None
    return heads if match[1] == "q" else kv_heads


def to_gguf_rows(array: LazyArray, heads: int) -> LazyArray:
    """Hugging Face's q or k rows in GGUF's order: in a head of 8 rows, 0 4 1 5 2 6 3 7."""
    return _HeadsReordered(array, _head_order(array.shape, heads))


def from_gguf_rows(array: LazyArray, heads: int) -> LazyArray:
    """The inverse of `to_gguf_rows`."""
    return _HeadsReordered(array, np.argsort(_head_order(array.shape, heads)))


def _head_order(shape: Shape, heads: int) -> Array:
    if not shape or heads < 1 or not shape[0] or shape[0] % (2 * heads):
        raise ArgumentError(f"The rows of shape {shape_text(shape)} are not {heads} heads of an even size.")
    return np.arange(shape[0] // heads).reshape(2, -1).T.reshape(-1)


class _HeadsReordered(LazyArray):
    """Rows move whole, so quantised blocks stay as they are."""

    def __init__(self, base: LazyArray, order: Array) -> None:
        self.parts, self.order, self.shape = (base,), order, base.shape
        whole_blocks = len(base.shape) > 1 and base.shape[-1] % base.dtype.block_values == 0
        self.dtype = base.dtype if whole_blocks and base.dtype.unpack else base.dtype.decoded

    def _source(self, box: Box) -> tuple[Box, Array]:
        """The box of whole heads around `box`, and which of its rows are wanted."""
        size = len(self.order)
        start, stop = box[0].start // size * size, -(-box[0].stop // size) * size
        heads, inside = np.divmod(np.arange(box[0].start, box[0].stop) - start, size)
        return (slice(start, stop), *box[1:]), heads * size + self.order[inside]

    def read(self, box: Box) -> Array:
        around, rows = self._source(box)
        return self.parts[0].read(around).take(rows, 0)

    def encoded(self, box: Box) -> Array:
        around, rows = self._source(box)
        if self.dtype.kind != "block" or not rows.size:
            return super().encoded(box)
        return self.parts[0].encoded(around).reshape(around[0].stop - around[0].start, -1)[rows].reshape(-1)

    def tile(self, values: int) -> Shape:
        rows, *others = self.parts[0].tile(values)
        return (max(1, rows // len(self.order)) * len(self.order), *others)


def is_transposed(gguf_name: str, architecture: str) -> bool:
    """Whether Hugging Face stores this matrix as (in, out), in a Conv1D. GGUF always has (out, in)."""
    family = families.by_architecture(architecture)
    return bool(family.transposed) and family.is_transposed(from_gguf_name(gguf_name, architecture) or "")


def is_offset(gguf_name: str, architecture: str) -> bool:
    """Whether GGUF stores this tensor with 1 added."""
    return gguf_name.endswith("norm.weight") and families.by_architecture(architecture).norms_add_one


def is_layout_known(gguf_name: str, architecture: str | None) -> bool:
    """Whether `in_other_layout` covers all that the converter does to this tensor or module.

    >>> is_layout_known("blk.3.attn_q.weight", "qwen35"), is_layout_known("blk.0.ssm_out", "qwen35")
    (True, False)
    """
    module = gguf_name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if architecture is None:
        return module in families.UNCHANGED_IN_EVERY_GGUF
    return module in families.gguf_facts(architecture).known_modules


def _added(amount: float, dtype: DType, block: Array) -> Array:
    return dtype.values(block).astype(np.float32) + np.float32(amount)


def in_other_layout(
    array: LazyArray, gguf_name: str, architecture: str, heads: tuple[int, int] | None, to_gguf: bool
) -> LazyArray:
    """One tensor's values as the other side stores them: rows reordered, a Conv1D transposed, or a norm offset."""
    if heads and (count := permuted_heads(gguf_name, architecture, *heads)):
        return (to_gguf_rows if to_gguf else from_gguf_rows)(array, count)
    if is_transposed(gguf_name, architecture):
        return layout.transpose(array)
    if is_offset(gguf_name, architecture):
        return MappedArray(partial(_added, 1 if to_gguf else -1, array.dtype), dtypes.FLOAT32, array)
    return array
