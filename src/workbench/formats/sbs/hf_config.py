"""Between Hugging Face's `config.json` and gemma.cpp's config."""

from collections.abc import Mapping
from dataclasses import replace
from math import isqrt
from typing import Annotated, Any, NamedTuple

import msgspec

from workbench.core.checkpoint import Finding
from workbench.core.errors import ArgumentError, FormatError
from workbench.formats.sbs.config import Layer, ModelConfig, Vit
from workbench.formats.sbs.later_hf_config import later_to_hf
from workbench.formats.sbs.models import MODELS, models_with, repeat
from workbench.models import gemma

_Size = Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
_Depth = Annotated[int, msgspec.Meta(gt=0, le=999)]  # gemma.cpp reads no more
_Token = Annotated[int, msgspec.Meta(ge=0, lt=1 << 31)]
_Cap = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Pattern = Annotated[list[str], msgspec.Meta(min_length=1)]

# transformers leaves out of config.json whatever equals its own defaults, so those are repeated here.


class _Text(msgspec.Struct, kw_only=True):
    vocab_size: _Size = 256000
    hidden_size: _Size = 2304
    intermediate_size: _Size = 9216
    num_hidden_layers: _Depth = 26
    num_attention_heads: _Size = 8
    num_key_value_heads: _Size | None = 4
    head_dim: _Size | None = 256
    max_position_embeddings: _Size = 8192
    query_pre_attn_scalar: Annotated[float, msgspec.Meta(gt=0, le=1e9)] | None = None
    sliding_window: _Size | None = None
    sliding_window_pattern: _Size = 2
    layer_types: _Pattern | None = None
    attn_logit_softcapping: _Cap | None = None
    final_logit_softcapping: _Cap | None = None
    eos_token_id: _Token | list[_Token] | None = 1
    rms_norm_eps: float = 1e-6
    hidden_activation: str | None = None
    hidden_act: str | None = None
    use_bidirectional_attention: bool | None = None
    rope_theta: float = 1e4
    rope_local_base_freq: float = 1e4
    partial_rotary_factor: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    # RecurrentGemma's own
    lru_width: _Size | None = None
    attention_window_size: _Size = 2048
    conv1d_width: _Size = 4
    logits_soft_cap: _Cap | None = 30.0
    block_types: _Pattern = msgspec.field(default_factory=lambda: ["recurrent", "recurrent", "attention"])


class _Vision(msgspec.Struct):
    hidden_size: _Size = 768
    intermediate_size: _Size = 3072
    num_hidden_layers: _Depth = 12
    num_attention_heads: _Size = 12
    image_size: _Size = 224
    patch_size: _Size = 16


class _Outer(msgspec.Struct):
    text_config: dict[str, Any] | None = None
    vision_config: _Vision | None = None
    mm_tokens_per_image: _Size = 256
    eos_token_id: _Token | list[_Token] | None = None


# The model whose id and flags serve for sizes that gemma.cpp has no name for, by text model and vision tower.
_TEMPLATES = {
    ("gemma", ""): "Gemma2B",
    ("gemma2", ""): "Gemma2_2B",
    ("gemma3_text", ""): "Gemma3_1B",
    ("recurrent_gemma", ""): "Griffin2B",
    ("gemma", "paligemma"): "PaliGemma_224",
    ("gemma2", "paligemma"): "PaliGemma2_3B_224",
    ("gemma3_text", "gemma3"): "Gemma3_4B",
}


class Translation(NamedTuple):
    config: ModelConfig
    query_scalar: float  # the source's; gemma.cpp can state only two values
    findings: list[Finding]  # settings that gemma.cpp cannot follow


def from_hf(settings: Mapping[str, Any]) -> Translation:
    try:
        outer_type = str(settings.get("model_type"))
        tower = outer_type if outer_type in gemma.TEXT_TYPES else ""
        outer = msgspec.convert(dict(settings) if tower else {}, _Outer)
        stated = outer.text_config or {} if tower else dict(settings)
        kind = str(stated.get("model_type", gemma.TEXT_TYPES.get(tower)))
        if (kind, tower) not in _TEMPLATES:
            raise ArgumentError(
                f"The config's model_type is {kind!r:.60}, which cannot be converted for gemma.cpp here. "
                f"Expected one of {', '.join([*gemma.CONFIG_DEFAULTS, *gemma.TEXT_TYPES])}."
            )
        text = msgspec.convert(gemma.CONFIG_DEFAULTS[kind] | stated, _Text)
    except msgspec.ValidationError as error:
        raise FormatError(f"The model's config.json has a bad value: {error}. Mend it, or pass config=.") from None

    template = MODELS[_TEMPLATES[kind, tower]]
    vit = _vit(outer, tower) if tower else Vit()
    known = models_with(text.hidden_size, text.num_hidden_layers, vit.seq_len)
    base = next((model for model in known if model.family == template.family), None)
    base = base or replace(template, name=f"{template.family}_custom".capitalize())
    config = _with_text(replace(base, vit=vit) if tower else base.without_vit(), text)
    stops = outer.eos_token_id or text.eos_token_id or 1
    stops = [stops] if isinstance(stops, int) else stops
    if len(stops) > 1:
        second = stops[1]
    elif stops[0] == 1:
        second = config.secondary_eos_id
    else:
        second = 1  # <eos>, which always ends a reply
    config = replace(config, eos_id=stops[0], secondary_eos_id=second)
    return Translation(config, text.query_pre_attn_scalar or config.query_scalar, _unsupported(text, config))


def _vit(outer: _Outer, tower: str) -> Vit:
    vision = outer.vision_config or _Vision()
    width, heads, side = vision.hidden_size, vision.num_attention_heads, vision.image_size // vision.patch_size
    layers = (Layer(width, vision.intermediate_size, heads, heads, width // heads, ff_biases=True),)
    pool = side // isqrt(outer.mm_tokens_per_image) if tower == "gemma3" else 1
    return Vit(width, side**2, vision.patch_size, vision.image_size, layers * vision.num_hidden_layers, pool)


def _with_text(base: ModelConfig, text: _Text) -> ModelConfig:
    width, heads, count = text.hidden_size, text.num_attention_heads, text.num_hidden_layers
    layer = replace(base.layers[0], model_dim=width, ff_hidden_dim=text.intermediate_size, heads=heads)
    layer = replace(layer, kv_heads=text.num_key_value_heads or heads, qkv_dim=text.head_dim or width // heads)
    # gemma.cpp multiplies four rows at a time.
    vocab_size = gemma.PADDED_VOCABULARIES.get(text.vocab_size, text.vocab_size + -text.vocab_size % 4)
    config = replace(base, model_dim=width, vocab_size=vocab_size)
    if base.family == "griffin":
        layer = replace(layer, ff_hidden_dim=text.intermediate_size // 2, conv1d_width=text.conv1d_width)
        widths = [(text.lru_width or width) if block == "recurrent" else 0 for block in text.block_types]
        layers = repeat([replace(layer, griffin_dim=size) for size in widths], count)
        window, cap = text.attention_window_size, text.logits_soft_cap or 0.0
        return replace(config, layers=layers, max_seq_len=window, windows=(window,) * count, final_cap=cap)

    length = text.max_position_embeddings
    local = (layer.post_norm and text.sliding_window) or length
    if local == length and base.use_global_timescale:
        local += 1  # a window of exactly max_seq_len would mark the layer as global
    every = [(number + 1) % text.sliding_window_pattern > 0 for number in range(count)]
    sliding = [kind == "sliding_attention" for kind in text.layer_types] if text.layer_types else every
    return replace(
        config,
        layers=(layer,) * count,
        max_seq_len=length,
        windows=repeat([local if slides else length for slides in sliding], count),
        att_cap=text.attn_logit_softcapping or 0.0,
        final_cap=text.final_logit_softcapping or 0.0,
        query_scale=int(layer.qkv_dim != text.query_pre_attn_scalar == width // heads),
    )


def _unsupported(text: _Text, config: ModelConfig) -> list[Finding]:
    rope = text.rope_parameters or {}
    nested = {kind: value for kind, value in rope.items() if isinstance(value, dict)}
    full = {**nested.get("full_attention", rope), **(text.rope_scaling or {})}
    local_base = nested.get("sliding_attention", {}).get("rope_theta", text.rope_local_base_freq)
    activation = text.hidden_activation or text.hidden_act or "gelu"
    rotated = 0.5 if config.layers[0].half_rope else 1.0
    fixed = {
        "partial_rotary_factor": (full.get("partial_rotary_factor", text.partial_rotary_factor) or rotated, rotated),
        "rope_theta": (full.get("rope_theta", text.rope_theta), 1e6 if config.use_global_timescale else 1e4),
        "rope_local_base_freq": (local_base, 1e4),
        "hidden_activation": ("gelu" if activation in ("gelu_pytorch_tanh", "gelu_new") else activation, "gelu"),
        "rms_norm_eps": (text.rms_norm_eps, 1e-6),
        "use_bidirectional_attention": (bool(text.use_bidirectional_attention) and not config.vit.layers, False),
    }
    advice = "so it would compute another model. To convert all the same, pass config=wb.gemma.config(store)."
    findings = [
        Finding("error", key, f"The config says {found!r:.60}, but gemma.cpp always uses {wanted!r}, {advice}")
        for key, (found, wanted) in fixed.items()
        if found != wanted
    ]
    if config.family == "gemma3" and config.att_cap:
        message = (
            "gemma.cpp applies this cap, but transformers ignores it in Gemma 3. If the model was trained with "
            "transformers, pass config=wb.gemma.config(store).replace(att_cap=0)."
        )
        findings.append(Finding("error", "attn_logit_softcapping", message))
    if (scaling := full.get("rope_type", full.get("type", "default"))) != "default":
        message = (
            f"The model stretches its rotary positions ({scaling!s:.40}). A .sbs file cannot say so, and gemma.cpp "
            "runs Google's own Gemma 3 files without it too. Its logits will differ from transformers'."
        )
        findings.append(Finding("warning", "rope_scaling", message))
    return findings


def to_hf(config: ModelConfig) -> dict[str, Any]:
    """The config under Hugging Face's key names, as far as they exist."""
    layer, vit = config.layers[0], config.vit
    matching = (types for types, name in _TEMPLATES.items() if MODELS[name].family == config.family)
    text_type, outer_type = next(matching, ("", ""))
    local = [window for window in config.windows if window != config.max_seq_len]
    text: dict[str, Any] = {
        "model_type": text_type or config.name,
        "vocab_size": config.vocab_size,
        "hidden_size": config.model_dim,
        "intermediate_size": layer.ff_hidden_dim,
        "num_hidden_layers": len(config.layers),
        "num_attention_heads": layer.heads,
        "num_key_value_heads": layer.kv_heads,
        "head_dim": layer.qkv_dim,
        "max_position_embeddings": config.max_seq_len,
        "query_pre_attn_scalar": config.query_scalar,
        "attn_logit_softcapping": config.att_cap or None,
        "final_logit_softcapping": config.final_cap or None,
        "eos_token_id": list(dict.fromkeys([config.eos_id, config.secondary_eos_id])),
        "tie_word_embeddings": True,
    }
    if config.family == "griffin":
        text |= {
            "intermediate_size": 2 * layer.ff_hidden_dim,
            "lru_width": max(block.griffin_dim for block in config.layers) or None,
            "conv1d_width": layer.conv1d_width,
            "attention_window_size": config.windows[0],
            "logits_soft_cap": config.final_cap or None,
            "block_types": ["recurrent" if block.griffin_dim else "attention" for block in config.layers],
        }
    elif layer.post_norm:
        types = ["full_attention" if size == config.max_seq_len else "sliding_attention" for size in config.windows]
        text |= {"sliding_window": min(local, default=None), "layer_types": types}
    if config.family is None:
        return later_to_hf(config, text)
    if not vit.layers:
        return text
    block = vit.layers[0]
    vision = _Vision(vit.model_dim, block.ff_hidden_dim, len(vit.layers), block.heads, vit.image_size, vit.patch_width)
    tokens = {"mm_tokens_per_image": vit.seq_len // max(1, vit.pool_dim) ** 2} if config.family == "gemma3" else {}
    tower = {"model_type": outer_type or config.family, "vision_config": msgspec.structs.asdict(vision)}
    return text | tower | tokens | {"text_config": text}
