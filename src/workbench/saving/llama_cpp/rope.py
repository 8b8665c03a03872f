"""Rotary position embeddings and their scaling, as a config states them and as GGUF does."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from workbench.core.types import Array
from workbench.models.family import Family
from workbench.models.layer_settings import FULL, SLIDING
from workbench.saving.llama_cpp.settings import CannotConvertError, Settings

FREQUENCIES, LONG, SHORT = TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_BASE, _SLIDING_BASE, _ROTATED = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
_TYPE, _FACTOR = "rope.scaling.type", "rope.scaling.factor"
_ORIGINAL, _ATTENTION_FACTOR = "rope.scaling.original_context_length", "rope.scaling.attn_factor"
_ORIGINAL_KEY = "original_max_position_embeddings"
_USUAL_BASE = 10000.0
_YARN_ASSUMED = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
_LLAMA3_LOW, _LLAMA3_HIGH = 1.0, 4.0  # the frequency factors of every published Llama 3


class Rope(NamedTuple):
    metadata: dict[str, Any]  # without the architecture in front
    tensors: dict[str, Array]  # what each frequency is divided by
    notes: list[str]


def for_gguf(settings: Settings) -> Rope:
    if not settings.has_rope:
        return Rope({}, {}, [])
    key, parameters, sliding = _stated(settings)
    if all(settings.sliding) and sliding:  # such layers are written as ones with full attention
        parameters = sliding
    kind = _kind(parameters)
    if kind in ("su", "yarn") and "long_factor" in parameters:  # Phi-3's earlier names for it
        kind = "longrope"
    if kind not in settings.conversion.rope_types or _kind(sliding) != "default":
        problem = f"llama.cpp computes only these kinds in this family: {', '.join(settings.conversion.rope_types)}"
        raise settings.refusal(key, settings.config[key], problem, "…")
    base = settings.number("rope_theta", parameters["rope_theta"])
    rotated = _rotated_size(settings, parameters)
    rope = Rope({_BASE: base, _ROTATED: rotated}, {}, [])
    if sliding:
        rope.metadata[_SLIDING_BASE] = settings.number("rope_local_base_freq", sliding["rope_theta"])

    def number(name: str, default: float | None = None) -> float:
        value: Any = default if parameters.get(name) is None else parameters[name]
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise settings.refusal(key, settings.config[key], f"its {name} should be a positive number", "…")
        return float(value)

    if kind == "default":
        return rope
    if kind == "linear":
        rope.metadata.update({_TYPE: kind, _FACTOR: number("factor")})
        return rope
    original = settings.size(_ORIGINAL_KEY, default=int(number(_ORIGINAL_KEY, settings.positions)))
    if kind == "llama3":
        bands = number("low_freq_factor"), number("high_freq_factor")
        rope.tensors[FREQUENCIES] = _llama3_divisors(base, rotated, number("factor"), original, *bands)
        return rope
    factor = number("factor", settings.positions / original)
    if kind == "yarn":
        for name, assumed in _YARN_ASSUMED.items():
            if parameters.get(name) not in (None, assumed):
                raise settings.refusal(key, settings.config[key], f"llama.cpp takes its {name} to be {assumed}", "…")
        usual = _yarn_scale(factor)
        if parameters.get("mscale") and parameters.get("mscale_all_dim"):
            usual = _yarn_scale(factor, number("mscale")) / _yarn_scale(factor, number("mscale_all_dim"))
        # llama.cpp multiplies the key by YaRN's own scale.
        attention = number("attention_factor", usual) / _yarn_scale(factor)
        rope.metadata.update({_TYPE: kind, _FACTOR: factor, _ORIGINAL: original, _ATTENTION_FACTOR: attention})
        return rope

    usual = math.sqrt(1 + math.log(factor) / math.log(max(original, 2))) if factor > 1 else 1.0
    rope.metadata.update({_TYPE: kind, _ORIGINAL: original, _ATTENTION_FACTOR: number("attention_factor", usual)})
    for tensor, name in ((LONG, "long_factor"), (SHORT, "short_factor")):
        values = parameters.get(name)
        if not isinstance(values, list) or len(values) != rotated // 2:
            raise settings.refusal(key, settings.config[key], f"its {name} should list {rotated // 2} numbers", "…")
        rope.tensors[tensor] = np.array([settings.number(key, value) for value in values], np.float32)
    if not np.array_equal(rope.tensors[LONG], rope.tensors[SHORT]):
        rope.notes.append(
            f"llama.cpp takes LongRoPE's long factors when its context (-c) is over {original:,} tokens, and "
            "transformers when the text is."
        )
    return rope


def _kind(parameters: Mapping[str, Any]) -> Any:
    return parameters.get("rope_type", parameters.get("type", "default"))


def _stated(settings: Settings) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The key that holds the parameters, those of the layers with full attention, and those of any that have their own.

    transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters.
    """
    config, decoder = settings.config, settings.family.decoder
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    newer, older = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not isinstance(newer, Mapping) or not isinstance(older, Mapping):
        raise settings.refusal(key, config[key], "should be a mapping", "None")
    outer = {
        "rope_theta": config.get("rope_theta", _USUAL_BASE),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
    }
    if decoder is None or decoder.local_rope_key is None:
        parameters = outer | dict(older or newer)
        if FULL in parameters or SLIDING in parameters:
            raise settings.refusal(key, config[key], "llama.cpp rotates all of this family's layers alike", "…")
        return key, parameters, {}
    local = {"rope_theta": config.get(decoder.local_rope_key, _USUAL_BASE)}
    return key, outer | dict(newer.get(FULL) or {}) | dict(older), local | dict(newer.get(SLIDING) or {})


def _rotated_size(settings: Settings, parameters: Mapping[str, Any]) -> int:
    key = "partial_rotary_factor"
    share = settings.number(key, parameters.get(key) or 1)
    if share > 1 or (share < 1 and not settings.conversion.rotates_part_of_head):
        raise settings.refusal(key, share, "llama.cpp rotates the whole of each head in this family", "1.0")
    if (size := int(settings.head_size * share)) % 2:
        raise CannotConvertError(f"RoPE rotates pairs of values, and each of its heads has {size} to rotate.")
    return size


def _yarn_scale(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(factor) if factor > 1 else 1.0


def _llama3_divisors(base: float, size: int, factor: float, original: int, low: float, high: float) -> Array:
    """Slow rotations are slowed by `factor`, fast ones are kept, and those between are blended."""
    turns = original / (2 * np.pi * base ** (np.arange(0, size, 2) / size))  # within the original context
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return np.asarray(1 / (kept + (1 - kept) / factor), np.float32)


def for_config(
    family: Family, config: Mapping[str, Any], metadata: Mapping[str, Any], tensors: Mapping[str, Array]
) -> dict[str, Any]:
    """The entries that RoPE adds to `config`, in the spelling that transformers 4 and 5 both read."""
    conversion = family.conversion
    if conversion is None or not conversion.rope_types:
        return {}
    base, positions = metadata.get(_BASE, _USUAL_BASE), config.get("max_position_embeddings")
    entries = {"rope_theta": base}
    if "linear" in conversion.rope_types and family.window_period:
        entries["rope_local_base_freq"] = metadata.get(_SLIDING_BASE, _USUAL_BASE)
    if (rotated := metadata.get(_ROTATED, config["head_dim"])) != config["head_dim"]:
        entries["partial_rotary_factor"] = rotated / config["head_dim"]

    kind = metadata.get(_TYPE, "linear")
    factor = metadata.get(_FACTOR) or metadata.get("rope.scale_linear") or 1.0
    original, attention = metadata.get(_ORIGINAL, positions), metadata.get(_ATTENTION_FACTOR, 1.0)
    is_scaled = factor != 1 and kind != "none"
    scaling: dict[str, Any] | None = None
    if tensors and is_scaled:
        raise CannotConvertError("it scales RoPE both by a factor and by a tensor, which no config can state.")
    if FREQUENCIES in tensors:
        scaling = _from_divisors(tensors[FREQUENCIES], base, positions)
    elif LONG in tensors and SHORT in tensors:
        scaling = _longrope(tensors[LONG], tensors[SHORT], original, positions, attention)
        entries[_ORIGINAL_KEY] = original
    elif kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, _ORIGINAL_KEY: original}
        if not math.isclose(attention, 1, rel_tol=1e-6):
            scaling["attention_factor"] = attention * _yarn_scale(factor)
    elif is_scaled:
        scaling = {"rope_type": "linear", "factor": factor}
    return entries | {"rope_scaling": scaling}


def _from_divisors(divisors: Array, base: float, positions: Any) -> dict[str, Any]:
    """GGUF keeps only the result of Llama 3's formula. Where the usual settings do not give it, LongRoPE states it."""
    factor = float(divisors.max())
    for original in (1 << power for power in range(4, 21)):
        usual = _llama3_divisors(base, 2 * len(divisors), factor, original, _LLAMA3_LOW, _LLAMA3_HIGH)
        if np.allclose(usual, divisors, rtol=1e-5, atol=0):
            bands = {"low_freq_factor": _LLAMA3_LOW, "high_freq_factor": _LLAMA3_HIGH}
            return {"rope_type": "llama3", "factor": factor, **bands, _ORIGINAL_KEY: original}
    return _longrope(divisors, divisors, positions, positions, 1.0)


def _longrope(long: Array, short: Array, original: int, positions: Any, attention: float) -> dict[str, Any]:
    factors = {"long_factor": long.tolist(), "short_factor": short.tolist(), "factor": positions / original}
    return {"rope_type": "longrope", **factors, "attention_factor": attention, _ORIGINAL_KEY: original}
