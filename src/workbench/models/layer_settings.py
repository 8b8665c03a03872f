"""The settings that depend on a layer's number, and what they become when layers are taken out or reordered.

Keys are Hugging Face's, or GGUF's without the architecture's name.
"""

import re
from collections.abc import Sequence
from typing import Any

from workbench.core.errors import ArgumentError
from workbench.models.config import HEADS_KEYS, KV_HEADS_KEYS, MLP_KEYS, Config, size_of
from workbench.models.families import by_model_type, family_of

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# One entry a layer, where they are as long as the stack.
_PER_LAYER = re.compile(r"layer|block|_pattern$|head_count|feed_forward_length|ffn_multipliers|swiglu|xielu")
_PER_LAYER_SIZES = (*MLP_KEYS, *HEADS_KEYS, *KV_HEADS_KEYS, "num_query_heads", "attention_window", "moe_topk")
# The numbers of the layers that are of some kind.
_LAYER_NUMBERS = (
    *("mlp_only_layers", "cross_attention_layers", "full_attn_idxs", "attn_layer_indices", "attn_layer_idx"),
    *("moe_layers", "hybrid_layer_ids", "full_attention_layers", "fullatt_block_indexes", "global_attn_indexes"),
)
# The layers below this number are of one kind, and the rest of another.
_BOUNDARIES = (
    *("first_k_dense_replace", "num_dense_layers", "n_dense_first_layers", "moe_layer_start_index"),
    *("max_window_layers", "leading_dense_block_count"),
)
# Every so many layers, one is of another kind. Each with the list that overrules it.
_PERIODS = {
    **dict.fromkeys(("sliding_window_pattern", "_sliding_window_pattern", "full_attention_interval"), "layer_types"),
    "global_attn_every_n_layers": "layer_types",
    "no_rope_layer_interval": "no_rope_layers",
    "interleave_moe_layer_step": "moe_layers",
    **dict.fromkeys(("decoder_sparse_step", "moe_layer_freq", "moe_layer_interval", "moe_every_n_layers"), ""),
    **dict.fromkeys(("attn_layer_period", "expert_layer_period", "attention.sliding_window_pattern"), ""),
}
# With these, layers read other layers' keys or a slice of one shared table, or are scaled by the depth.
_BINDS_ALL_LAYERS = (
    *("num_kv_shared_layers", "hidden_size_per_layer_input", "scale_depth", "attention.shared_kv_layers"),
    *("embedding_length_per_layer_input", "num_mem_blocks"),
)
_QWEN_FULL_LAYERS = 28  # the default of max_window_layers
_SCALES_BY_NUMBER = ("scale_attn_by_inverse_layer_idx", "lambda_std_dev")  # GPT-2's option, and DiffLlama


def periodic(period: int, count: int) -> list[bool]:
    """False for the last layer of each run of `period`. With 0 there are no runs."""
    return [not period or (layer + 1) % period != 0 for layer in range(count)]


def implied_sliding_layers(config: Config, count: int) -> list[bool]:
    """Which layers have the window, in a model that uses one and whose config has no `layer_types`."""
    family = family_of(config)
    if usual := family.window_period:
        return periodic(size_of(config, "sliding_window_pattern", "_sliding_window_pattern") or usual, count)
    has_boundary = family.conversion is None or "max_window_layers" in family.defaults
    first = config.get("max_window_layers", _QWEN_FULL_LAYERS) if has_boundary else 0
    return [not isinstance(first, int) or layer >= first for layer in range(count)]


def for_kept_layers(settings: Config, count: int, kept: Sequence[int], lists_types: bool = True) -> dict[str, Any]:
    """The settings that must change, other than the count, if `kept` of `count` layers are numbered from 0.

    Raises where no config can describe the result. `lists_types` says that the loader would read `layer_types`.

    >>> for_kept_layers({"layer_types": ["a", "b", "c"], "first_k_dense_replace": 2}, 3, [0, 2])
    {'layer_types': ['a', 'c'], 'first_k_dense_replace': 1}
    """
    if list(kept) == list(range(count)):
        return {}
    changes: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _LAYER_NUMBERS and isinstance(value, list | tuple):
            changes[key] = [new for new, old in enumerate(kept) if old in value]
        elif _is_per_layer(key, value, count):
            entries = [value[old] for old in kept]
            changes[key] = "".join(entries) if isinstance(value, str) else entries
        elif key in _BOUNDARIES and type(value) is int:
            changes[key] = _moved_boundary(settings, key, kept)
        elif key in _BINDS_ALL_LAYERS and value:
            raise ArgumentError(f"With {key}={value}, each layer depends on the others, so none can be taken out.")
        elif key in _SCALES_BY_NUMBER and value:
            _require_period(key, count, kept)
        elif key in _PERIODS and type(value) is int and value > 1 and not _is_listed(settings, key, lists_types):
            _require_period(key, value, kept)
    if "attention_types" in settings and "attention_layers" in changes:  # GPT-Neo works the second out from the first
        changes["attention_types"] = [[changes["attention_layers"], 1]]
    return changes | _unstated_pattern(settings, kept, lists_types)


def _is_per_layer(key: str, value: object, count: int) -> bool:
    if isinstance(value, str):
        return key == "hybrid_override_pattern" and len(value) == count
    is_named = key in _PER_LAYER_SIZES or bool(_PER_LAYER.search(key))
    return is_named and isinstance(value, list | tuple) and len(value) == count


def _is_listed(settings: Config, period_key: str, lists_types: bool) -> bool:
    """Whether a list overrules the period, or can be written to."""
    overruling = _PERIODS[period_key]
    can_list = (
        lists_types and overruling == "layer_types" and by_model_type(settings.get("model_type")).takes_layer_types
    )
    return can_list or bool(settings.get(overruling))


def _moved_boundary(settings: Config, key: str, kept: Sequence[int]) -> int:
    is_below = [old < settings[key] for old in kept]
    is_unused = key == "max_window_layers" and (settings.get("layer_types") or not settings.get("use_sliding_window"))
    if is_below != sorted(is_below, reverse=True) and not is_unused:
        raise ArgumentError(
            f"With {key}={settings[key]}, the layers below {settings[key]} are of another kind than the rest, and "
            "must stay in front of them."
        )
    return sum(is_below)


def _require_period(cause: str, period: int, kept: Sequence[int]) -> None:
    for new, old in enumerate(kept):
        if (old - new) % period:
            raise ArgumentError(
                f"Layer {old} would become layer {new}, but a layer's number decides how it computes ({cause}), and "
                f"no setting can say otherwise. Take layers off the end, or in runs of {period}."
            )


def _unstated_pattern(settings: Config, kept: Sequence[int], lists_types: bool) -> dict[str, Any]:
    model_type = str(settings.get("model_type"))
    family = by_model_type(model_type)
    usual = family.window_period or family.linear_period or family.no_rope_period
    is_stated = any(settings.get(key) for key in ("layer_types", "no_rope_layers", "attention.sliding_window_pattern"))
    if not usual or is_stated:
        return {}
    period = size_of(settings, "sliding_window_pattern", "full_attention_interval") or usual
    if lists_types and family.takes_layer_types:
        return {"layer_types": [SLIDING if (old + 1) % period else FULL for old in kept]}
    _require_period(f"{model_type} repeats a pattern of {period} layers", period, kept)
    return {}
