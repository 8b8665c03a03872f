"""A language model's hyper-parameters, as transformers understands its config and as GGUF states them."""

import math
from collections.abc import Mapping
from typing import Any

from workbench.core import limits
from workbench.core.errors import ArgumentError
from workbench.core.text import some
from workbench.models import families
from workbench.models.config import (
    EXPERTS_KEYS,
    HEADS_KEYS,
    HIDDEN_KEYS,
    LAYERS_KEYS,
    POSITIONS_KEYS,
    TIE_KEY,
    Config,
    stated_tie,
    text_part,
)
from workbench.models.family import Family
from workbench.models.gguf_keys import GPT2_KEYS, SETTINGS
from workbench.models.layer_settings import FULL, SLIDING, implied_sliding_layers, periodic

_WINDOW_PATTERN = "attention.sliding_window_pattern"
_LARGEST_SIZE = (1 << 31) - 1
# transformers reads these for any family, and llama.cpp does not.
_ALWAYS_ASSUMED = {"is_causal": True, "use_bidirectional_attention": False, "per_layer_config": {}}


class CannotConvertError(ArgumentError):
    """The other side would not compute the same. Callers add what was being converted."""


def convertible_families() -> str:
    return ", ".join(family.name for family in families.FAMILIES if family.conversion)


class Settings:
    """A config with transformers' defaults filled in. It refuses what llama.cpp would compute differently."""

    def __init__(self, config: Config) -> None:
        self.family = family = families.family_of(config)
        if family.conversion is None or family.gguf is None:
            raise CannotConvertError(
                f"its model type is {config.get('model_type')!r:.60}, and the types that are converted are "
                f"{convertible_families()}. llama.cpp's convert_hf_to_gguf.py knows others."
            )
        self.conversion, self.gguf = family.conversion, family.gguf
        self.config = {**family.defaults, **(text_part(config) or config)}
        self.hidden, self.heads = self.size(*HIDDEN_KEYS), self.size(*HEADS_KEYS)
        self.layers, self.vocabulary = self.size(*LAYERS_KEYS), self.size("vocab_size")
        limits.enforce(self.layers, limits.CONFIG_REPEATS, "layers", "The config")
        self.kv_heads = self.size("num_key_value_heads", default=self.heads)
        self.head_size = self.size("head_dim", default=self.hidden // self.heads)
        self.positions = self.size(*POSITIONS_KEYS)
        self.has_rope = bool(self.conversion.rope_types)
        self.mlp = self.size("intermediate_size") if self.has_rope else self.size("n_inner", default=4 * self.hidden)
        self.experts = self.size(*EXPERTS_KEYS) if family.experts else 0
        limits.enforce(self.experts, limits.CONFIG_REPEATS, "experts", "The config")
        self.expert_width = self.size("moe_intermediate_size", default=self.mlp)
        stated = stated_tie(config)
        self.is_tied = bool(family.defaults.get(TIE_KEY)) if stated is None else stated
        self.sliding = self._sliding_layers()
        self.window = self.size("sliding_window") if any(self.sliding) else 0
        self._check_assumptions()
        self._check_heads()

    def size(self, *keys: str, default: int | None = None) -> int:
        key = next((key for key in keys if self.config.get(key) is not None), keys[0])
        value = default if self.config.get(key) is None else self.config[key]
        if type(value) is not int or not 0 < value <= _LARGEST_SIZE:
            raise self.refusal(key, value, "should be a positive whole number", "…")
        return value

    def number(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < 1e38:
            raise self.refusal(key, value, "should be a positive number", "…")
        return float(value)

    def refusal(self, key: str, value: Any, problem: str, instead: str) -> CannotConvertError:
        """`instead` is Python for a value that would convert."""
        return CannotConvertError(
            f"its config's {key} is {value!r:.80}, and {problem}. If the config is what should change, use "
            f"with_config({key}={instead})."
        )

    @property
    def keeps_window(self) -> bool:
        """Whether llama.cpp slides the window. It aborts unless there are layers both with and without one."""
        return bool(self.family.window_period) and any(self.sliding) and not all(self.sliding)

    @property
    def context(self) -> int:
        """Where llama.cpp has no sliding window, it computes the same for as many tokens as the window holds."""
        if self.window and not self.keeps_window:
            return min(self.window, self.positions)
        return self.positions

    def _sliding_layers(self) -> list[bool]:
        config, conversion = self.config, self.conversion
        is_on = conversion.window_switch is None or config.get(conversion.window_switch)
        if not conversion.has_window or not is_on or config.get("sliding_window") is None:
            return [False] * self.layers
        if (kinds := config.get("layer_types")) is not None:
            is_sound = isinstance(kinds, list | tuple) and all(kind in (SLIDING, FULL) for kind in kinds)
            if not is_sound or len(kinds) != self.layers:
                raise self.refusal("layer_types", kinds, f"should be {SLIDING} or {FULL} for each layer", "[…]")
            return [kind == SLIDING for kind in kinds]
        self.size("sliding_window_pattern", default=1)  # refuses one that is not a period
        return implied_sliding_layers(config, self.layers)

    def _check_assumptions(self) -> None:
        config, conversion = self.config, self.conversion
        for key, assumed in {**_ALWAYS_ASSUMED, **conversion.assumed}.items():
            if config.get(key) is not None and config[key] != assumed:
                raise self.refusal(key, config[key], f"llama.cpp computes as if it were {assumed!r}", repr(assumed))
        key, usual = conversion.activation_key, conversion.activations[0]
        if config.get(key) not in (None, *conversion.activations):
            raise self.refusal(key, config[key], f"llama.cpp applies {usual} in this family", repr(usual))
        if every := self.family.no_rope_period:
            interval = self.size("no_rope_layer_interval", default=every)
            uses_rope = config.get("no_rope_layers") or periodic(interval, self.layers)
            if not isinstance(uses_rope, list) or uses_rope[: self.layers] != periodic(every, self.layers):
                problem = f"llama.cpp leaves RoPE out of every {every}th layer, and no other"
                raise self.refusal("no_rope_layers", uses_rope, problem, "[…]")

    def _check_heads(self) -> None:
        if self.heads % self.kv_heads:
            raise self.refusal("num_key_value_heads", self.kv_heads, f"should divide {self.heads} heads", "…")
        if self.conversion.heads_fill_hidden_size and self.heads * self.head_size != self.hidden:
            problem = f"llama.cpp needs this family's {self.heads} heads to add up to the hidden size, {self.hidden}"
            raise self.refusal("head_dim", self.head_size, problem, "…")
        if self.conversion.layers_of_wide_scale is not None:
            key, used = "query_pre_attn_scalar", _attention_scalar(self.family, self.config)
            if not math.isclose(self.number(key, self.config[key]), used):
                raise self.refusal(key, self.config[key], f"llama.cpp takes {used} for a model of this size", str(used))

    def metadata(self) -> dict[str, Any]:
        """GGUF's keys, less the architecture in front of each. Those of RoPE are in `rope.py`."""
        config = self.config
        stated: dict[str, Any] = {
            "num_hidden_layers": self.layers,
            "max_position_embeddings": self.context,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocabulary,
        }
        if self.has_rope:
            stated["rms_norm_eps"] = self.number("rms_norm_eps", config.get("rms_norm_eps", 1e-6))
        else:
            stated["layer_norm_eps"] = self.number("layer_norm_epsilon", config["layer_norm_epsilon"])
        if self.experts:
            stated |= {"num_local_experts": self.experts, "moe_intermediate_size": self.expert_width}
            stated["num_experts_per_tok"] = used = self.size("num_experts_per_tok")
            if used > self.experts:
                raise self.refusal("num_experts_per_tok", used, f"there are only {self.experts} experts", "…")
        for key in self.conversion.softcaps:
            if config.get(key) is not None or self.conversion.always_softcaps:
                stated[key] = self.number(key, config.get(key))
        metadata = {SETTINGS[key]: value for key, value in stated.items()}
        return metadata | {"attention.value_length": self.head_size} | self._window_metadata()

    def _window_metadata(self) -> dict[str, Any]:
        size = {SETTINGS["sliding_window"]: self.window} if self.window else {}
        if not self.family.window_period:
            # llama.cpp passes over these. They are for the way back.
            return size | ({_WINDOW_PATTERN: self.sliding} if self.window and not all(self.sliding) else {})
        if not self.keeps_window and not self.conversion.always_has_window:
            return {}
        if not self.keeps_window:
            if self.layers < self.family.window_period:
                raise CannotConvertError(f"llama.cpp needs at least {self.family.window_period} of its layers.")
            return {SETTINGS["sliding_window"]: self.context}  # which hides nothing
        periods = (self.family.window_period, *range(2, self.layers + 1))
        period = next((period for period in periods if periodic(period, self.layers) == self.sliding), None)
        if period is None:
            full = [layer for layer, slides in enumerate(self.sliding) if not slides]
            raise CannotConvertError(
                f"its layers with full attention ({some(full, 8)}) do not come at an even interval, which llama.cpp "
                f"needs. Keep layers in whole runs of {self.family.window_period}."
            )
        return size | {_WINDOW_PATTERN: period}


def _attention_scalar(family: Family, config: Config) -> int:
    """The number whose inverse square root scales Gemma's attention in llama.cpp, which reads no key for it."""
    assert family.conversion
    if config["num_hidden_layers"] == family.conversion.layers_of_wide_scale:
        return int(config["hidden_size"] // config["num_attention_heads"])
    return int(config["head_dim"])


def family_for(architecture: str, stated: Config) -> Family:
    """Llama, Mistral and Mixtral share an architecture. The first that has room for the settings is taken."""
    for family in families.FAMILIES:
        if not family.conversion or not family.gguf or family.gguf.architecture != architecture:
            continue
        fits_window = family.conversion.has_window or not stated.get("sliding_window")
        if fits_window and bool(family.experts) == bool(stated.get("num_local_experts")):
            return family
    raise CannotConvertError(
        f"its architecture is {architecture!r:.60}, and the families that are converted are {convertible_families()}."
    )


def hugging_face_config(family: Family, stated: Config, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """A config that computes what llama.cpp does, apart from RoPE and biases.

    `stated` is the store's config, and `metadata` has the architecture's own keys, without its name.
    """
    conversion = family.conversion
    assert conversion
    sizes = {key: value for key, value in stated.items() if key in SETTINGS and key != "rope_theta"}
    for key in ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim"):
        if type(sizes.get(key)) is not int or not sizes[key] > 0:
            raise CannotConvertError(f"its {SETTINGS[key]} is {sizes.get(key)!r:.60}, and should be one number.")
    limits.enforce(sizes["num_hidden_layers"], limits.CONFIG_REPEATS, "layers", "The metadata")
    config = {"architectures": [conversion.class_name], "model_type": family.model_types[0], **conversion.assumed}
    config[conversion.activation_key] = conversion.activations[0]
    if not conversion.rope_types:
        return config | {own: sizes.get(usual) for own, usual in GPT2_KEYS.items()}
    config |= sizes | {key: sizes.get(key, family.defaults.get(key)) for key in conversion.softcaps}
    if family.experts and "num_experts_per_tok" in sizes:
        config["num_experts"] = sizes["num_local_experts"]  # transformers 4 reads this name for Qwen
    if conversion.layers_of_wide_scale is not None:
        config["query_pre_attn_scalar"] = _attention_scalar(family, sizes)
    return config | _window_config(family, sizes, metadata.get(_WINDOW_PATTERN))


def _window_config(family: Family, sizes: Config, pattern: Any) -> dict[str, Any]:
    conversion, layers = family.conversion, sizes["num_hidden_layers"]
    assert conversion
    if not conversion.has_window:
        return {}
    window = sizes.get("sliding_window") or None
    config: dict[str, Any] = {"sliding_window": window}
    if family.window_period:
        period = pattern if type(pattern) is int else family.window_period
        sliding = periodic(period if window or conversion.always_has_window else 1, layers)
        config["sliding_window"] = window or family.defaults["sliding_window"]
    else:
        sliding = pattern[:layers] if isinstance(pattern, list) else [bool(window)] * layers
    if conversion.window_switch:
        config[conversion.window_switch] = bool(window)
    if family.window_period or (conversion.window_switch and window):
        config["layer_types"] = [SLIDING if slides else FULL for slides in sliding]
    return config
