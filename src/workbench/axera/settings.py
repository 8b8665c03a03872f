"""A model's configuration as one flat mapping, and what the generation loop needs from it.

The runtime's `config.json` and Hugging Face's have different names for some things; both are understood.
"""

import os
from collections.abc import Mapping
from typing import Any

from workbench.core import limits
from workbench.core.errors import ArgumentError, FormatError, NotFoundError
from workbench.core.text import some
from workbench.formats.opening import config_of
from workbench.models import config as model_keys
from workbench.models.config import INTERNVL_TEXT_KEY, TEXT_KEY, Config
from workbench.models.families import family_of
from workbench.models.family import Decoder
from workbench.models.layer_settings import FULL, LINEAR, SLIDING, implied_sliding_layers, periodic

HIDDEN_KEYS = ("tokens_embed_size", model_keys.HIDDEN_KEYS[0])
VOCABULARY_KEYS = ("tokens_embed_num", model_keys.VOCABULARY_KEYS[0])
LAYER_KEYS = ("axmodel_num", model_keys.LAYERS_KEYS[0])
# Only the outer config lists the end of a turn, and transformers ties the head by it.
_OUTER_KEYS = ("eos_token_id", model_keys.TIE_KEY)


def whole_config(config: Any) -> dict[str, Any]:
    """A path, a URL, a mapping or an object as a dict."""
    if not isinstance(config, str | os.PathLike):
        return _as_dict(config)
    if (found := config_of(config)) is None:
        raise NotFoundError(f"{os.fspath(config)} is no config. Give a JSON file, or a folder with a config.json.")
    return found


def flat_config(config: Any) -> dict[str, Any]:
    """`whole_config`, with the keys of its `text_config` or `llm_config` brought to the top."""
    outer = whole_config(config)
    inner = _as_dict(outer.pop(TEXT_KEY, None) or outer.pop(INTERNVL_TEXT_KEY, None) or {})
    flat = outer | {key: value for key, value in inner.items() if value is not None}
    return flat | {key: outer[key] for key in _OUTER_KEYS if outer.get(key) is not None}


def _as_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, Mapping):
        return dict(config)
    if hasattr(config, "to_dict"):
        return dict(config.to_dict())
    if isinstance(config, str | bytes | int | float | list):
        raise ArgumentError(f"A config is a path, a mapping or an object with attributes, not {config!r:.60}.")
    values = {name: getattr(config, name, None) for name in dir(config) if not name.startswith("_")}
    return {name: value for name, value in values.items() if not callable(value)}


def positive(config: Config, *keys: str) -> int | None:
    """The first of the keys that holds a positive whole number. Absent, null and the rest count as not given."""
    for key in keys:
        value = config.get(key)
        try:
            number = float(value or 0)
        except (TypeError, ValueError):
            number = float("nan")
        if not number.is_integer():
            raise FormatError(f"The config's {key} should be a whole number, but is {value!r:.60}.")
        if number > 0:
            return int(number)
    return None


def layer_count(config: Config) -> int | None:
    count = positive(config, *LAYER_KEYS)
    limits.enforce(count or 0, limits.CONFIG_REPEATS, "layers", "The config")
    return count


def norm_eps(config: Config) -> float:
    try:
        return float(config.get("rms_norm_eps") or 1e-6)
    except (TypeError, ValueError):
        raise FormatError(
            f"The config's rms_norm_eps should be a number, but is {config['rms_norm_eps']!r:.60}."
        ) from None


def decoder_of(config: Config) -> Decoder:
    """How the model's blocks compute; as Llama's do where that is not known."""
    return family_of(config).decoder or Decoder()


def sliding_window(config: Config) -> int:
    return positive(config, "sliding_window") or family_of(config).defaults.get("sliding_window", 0)


def layer_types(config: Config, count: int) -> list[str]:
    """Each layer's kind of attention, with the defaults that transformers gives a config that lists none."""
    if not isinstance(stated := config.get("layer_types") or (), list | tuple):
        raise FormatError(f"The config's layer_types should be a list, but is {stated!r:.60}.")
    kinds, family = list(stated), family_of(config)
    if not kinds and (period := positive(config, "full_attention_interval") or family.linear_period):
        kinds = [LINEAR if is_linear else FULL for is_linear in periodic(period, count)]
    elif not kinds and (family.window_period or config.get("use_sliding_window")):
        kinds = [SLIDING if slides else FULL for slides in implied_sliding_layers(config, count)]
    elif not kinds:
        kinds = [FULL] * count
    if others := sorted(set(map(str, kinds)) - {FULL, SLIDING, LINEAR}):
        raise ArgumentError(f"This model has {some(others)} layers. Only {FULL}, {SLIDING} and {LINEAR} can be run.")
    if len(kinds) != count:
        raise FormatError(f"The config's layer_types has {len(kinds)} entries, but the model has {count} layers.")
    if decoder_of(config).ends_with_full_attention:
        kinds[-1] = FULL
    return kinds


def windows(config: Config, count: int) -> list[int]:
    """How many positions each layer sees, its own included; 0 for all of them."""
    kinds, window = layer_types(config, count), sliding_window(config)
    if SLIDING in kinds and not window:
        raise FormatError(f"The config has {SLIDING} layers but no sliding_window. Copy it from the model's config.")
    return [window if kind == SLIDING else 0 for kind in kinds]


def cache_owners(config: Config, count: int) -> list[int]:
    """The layer whose keys and values each layer reads: itself, or the last unshared layer of its kind."""
    kinds = layer_types(config, count)
    unshared = max(count - (positive(config, "num_kv_shared_layers") or 0), 0)
    last = {kind: layer for layer, kind in enumerate(kinds[:unshared])}
    if orphans := set(kinds) - set(last):
        raise FormatError(f"The config's num_kv_shared_layers leaves no {some(sorted(orphans))} layer to share from.")
    return [layer if layer < unshared else last[kind] for layer, kind in enumerate(kinds)]
