"""Decoder layers in NumPy, with the inputs and outputs of compiled ones.

This imports only NumPy and keeps to Python 3.10, so that the tests' stand-in NPU can do its arithmetic with it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Weights(Protocol):
    """One layer's tensors, by their names inside it."""

    def __contains__(self, name: str) -> bool: ...

    def vector(self, name: str) -> Array:
        """A tensor that is no matrix."""

    def multiply(self, rows: Array, name: str) -> Array:
        """`rows @ matrix.T`."""


class Recipe(NamedTuple):
    """All that a layer, or the post model, needs besides its weights."""

    eps: float
    norm_offset: float = 0.0  # Gemma 3 stores each norm's weight less one
    logit_cap: float = 0.0
    activation: str = "silu"
    head_size: int = 0
    attention_scale: float = 1.0
    frequencies: Sequence[float] = ()  # of the rotary embedding, one for each pair in a head
    rotary_scale: float = 1.0
    input_scale: float = 1.0  # the embeddings' scale, where the host does not apply it
    norms_outputs: bool = False  # Gemma normalises what attention and the MLP give, too
    norms_values: bool = False
    shares_cache: bool = False
    gates_attention: bool = False
    state_shapes: Sequence[Sequence[int]] = ()  # linear attention: the convolution's past inputs, and the memory


def _sigmoid(values: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(0.5 * values)  # unlike exp, tanh cannot overflow


def _silu(values: Array) -> Array:
    half = 0.5 * values
    return half * (1 + np.tanh(half))


def _gelu_tanh(values: Array) -> Array:
    return 0.5 * values * (1 + np.tanh((2 / np.pi) ** 0.5 * (values + 0.044715 * values * values * values)))


ACTIVATIONS = {"silu": _silu, "swish": _silu, "gelu_pytorch_tanh": _gelu_tanh, "gelu_new": _gelu_tanh}


def _unit_length(heads: Array) -> Array:
    return heads / np.sqrt((heads * heads).sum(-1, keepdims=True) + 1e-6)


def _delta_rule(
    memory: Array, queries: Array, keys: Array, values: Array, log_decay: Array, rate: Array
) -> tuple[Array, Array]:
    """What each query reads, and the memory after the last token. Axes are head, token and channel.

    For each token in turn, the memory decays, and then what it recalls for the key moves towards the value by `rate`.
    A token's correction depends linearly on the earlier ones, so one triangular system gives them all.
    """
    total = np.cumsum(log_decay, axis=1, dtype=np.float64)
    from_start = np.exp(total).astype(np.float32)
    between = np.tril(np.exp(np.minimum(total - total.swapaxes(1, 2), 0))).astype(np.float32)
    corrections = rate * (values - from_start * (keys @ memory))
    if (count := keys.shape[1]) > 1:
        overlaps = np.tril(rate * between * (keys @ keys.swapaxes(1, 2)), -1)
        corrections = np.linalg.solve(np.eye(count, dtype=np.float32) + overlaps, corrections)
    read = from_start * (queries @ memory) + (between * (queries @ keys.swapaxes(1, 2))) @ corrections
    return read, from_start[:, -1:] * memory + (between[:, -1:] * keys.swapaxes(1, 2)) @ corrections


class Block:
    """A recipe with its weights. Both methods take and give named arrays, and compute in float32."""

    def __init__(self, recipe: Recipe, weights: Weights) -> None:
        self._recipe, self._weights = recipe, weights
        self._frequencies = np.array(recipe.frequencies, np.float32)

    def post(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        logits = self._linear(self._norm(feed["input"][0].astype(np.float32), "norm"), "lm_head")
        cap = self._recipe.logit_cap
        return {"output": (cap * np.tanh(logits / cap) if cap else logits)[None]}

    def layer(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        recipe, activation = self._recipe, ACTIVATIONS[self._recipe.activation]
        hidden = feed["input"][0].astype(np.float32) * recipe.input_scale
        attention = self._linear_attention if recipe.state_shapes else self._attention
        attended, keys, values = attention(self._norm(hidden, "input_layernorm"), feed)
        hidden += self._norm(attended, "post_attention_layernorm") if recipe.norms_outputs else attended

        normed = self._norm(hidden, "pre_feedforward_layernorm" if recipe.norms_outputs else "post_attention_layernorm")
        gated = activation(self._linear(normed, "mlp.gate_proj")) * self._linear(normed, "mlp.up_proj")
        mixed = self._linear(gated, "mlp.down_proj")
        hidden += self._norm(mixed, "post_feedforward_layernorm") if recipe.norms_outputs else mixed

        if "per_layer_input" in feed:
            gate = activation(self._linear(hidden, "per_layer_input_gate"))
            mixed = self._linear(gate * feed["per_layer_input"][0].astype(np.float32), "per_layer_projection")
            hidden += self._norm(mixed, "post_per_layer_input_norm")
        if "layer_scalar" in self._weights:
            hidden *= self._weights.vector("layer_scalar")
        return {"K_cache_out": keys[None], "V_cache_out": values[None], "output": hidden[None]}

    def _linear(self, rows: Array, module: str) -> Array:
        product = self._weights.multiply(rows, f"{module}.weight")
        return product + self._weights.vector(f"{module}.bias") if f"{module}.bias" in self._weights else product

    def _norm(self, values: Array, module: str | None) -> Array:
        normed = values / np.sqrt((values * values).sum(-1, keepdims=True) / values.shape[-1] + self._recipe.eps)
        return normed * (self._weights.vector(f"{module}.weight") + self._recipe.norm_offset) if module else normed

    def _heads(self, rows: Array) -> Array:
        return rows.reshape(len(rows), rows.shape[-1] // self._recipe.head_size, self._recipe.head_size)

    def _rotated(self, heads: Array, turns: tuple[Array, Array], norm: str) -> Array:
        heads = self._norm(heads, norm) if f"{norm}.weight" in self._weights else heads
        (cos, sin), half = turns, len(self._frequencies)
        first, second, unturned = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, unturned], axis=-1)

    def _linear_attention(self, normed: Array, feed: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        """Qwen3.5's gated delta rule, and its two states after the last row. No row may be padding."""
        count, vector = len(normed), self._weights.vector
        past, memory = (feed[name][0].astype(np.float32, copy=False) for name in ("K_cache", "V_cache"))
        heads, key_size, value_size = memory.shape

        def by_head(rows: Array, size: int) -> Array:
            return rows.reshape(count, -1, size).swapaxes(0, 1)

        inputs = np.concatenate([past, self._linear(normed, "linear_attn.in_proj_qkv")])
        taps = np.ascontiguousarray(vector("linear_attn.conv1d.weight")[:, 0].T)
        convolved: Any = sum(tap * inputs[shift : shift + count] for shift, tap in enumerate(taps))
        mixed = ACTIVATIONS[self._recipe.activation](convolved)
        width = (mixed.shape[-1] - heads * value_size) // 2
        queries, keys = (
            _unit_length(by_head(rows, key_size)).repeat(heads * key_size // width, axis=0)
            for rows in (mixed[:, :width], mixed[:, width : 2 * width])
        )
        values = by_head(mixed[:, 2 * width :], value_size)
        step = np.logaddexp(0, self._linear(normed, "linear_attn.in_proj_a") + vector("linear_attn.dt_bias"))
        log_decay = by_head(-np.exp(vector("linear_attn.A_log")) * step, 1)
        rate = by_head(_sigmoid(self._linear(normed, "linear_attn.in_proj_b")), 1)
        read, memory = _delta_rule(memory, queries * key_size**-0.5, keys, values, log_decay, rate)

        read = (self._norm(read, None) * vector("linear_attn.norm.weight")).swapaxes(0, 1).reshape(count, -1)
        gated = read * _silu(self._linear(normed, "linear_attn.in_proj_z"))
        return self._linear(gated, "linear_attn.out_proj"), inputs[count:].copy(), memory

    def _attention(self, normed: Array, feed: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        recipe, count = self._recipe, len(normed)
        angles = feed["indices"][0].astype(np.float32)[:, None, None] * self._frequencies
        turns = np.cos(angles) * recipe.rotary_scale, np.sin(angles) * recipe.rotary_scale
        mask = feed["mask"][0].astype(np.float32, copy=False)
        queries = self._heads(self._linear(normed, "self_attn.q_proj"))
        if recipe.gates_attention:
            queries, gates = queries[:, 0::2], queries[:, 1::2]
        queries = self._rotated(queries, turns, "self_attn.q_norm")
        keys, values = (feed[name][0].astype(np.float32, copy=False) for name in ("K_cache", "V_cache"))
        if not recipe.shares_cache:
            new_keys = new_values = self._heads(self._linear(normed, "self_attn.k_proj"))
            if "self_attn.v_proj.weight" in self._weights:  # the larger Gemma 4 models use one projection for both
                new_values = self._heads(self._linear(normed, "self_attn.v_proj"))
            new_keys = self._rotated(new_keys, turns, "self_attn.k_norm").reshape(count, -1)
            new_values = (self._norm(new_values, None) if recipe.norms_values else new_values).reshape(count, -1)
            has_history = mask.shape[-1] > count  # otherwise the caches are placeholders
            keys = np.concatenate([keys, new_keys]) if has_history else new_keys
            values = np.concatenate([values, new_values]) if has_history else new_values

        # Axes: key and value head, query head within it, token, and then position or channel.
        all_keys, all_values = (self._heads(rows).transpose(1, 0, 2)[:, None] for rows in (keys, values))
        grouped = queries.reshape(count, len(all_keys), -1, recipe.head_size).transpose(1, 2, 0, 3)
        scores = grouped @ all_keys.swapaxes(-1, -2) * recipe.attention_scale + mask
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = (weights / weights.sum(axis=-1, keepdims=True) @ all_values).transpose(2, 0, 1, 3)
        if recipe.gates_attention:
            attended = attended.reshape(gates.shape) * _sigmoid(gates)
        return self._linear(attended.reshape(count, -1), "self_attn.o_proj"), keys[-count:], values[-count:]
