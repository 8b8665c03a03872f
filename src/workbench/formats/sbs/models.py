"""The models that can be written for gemma.cpp, with the configs that it has for them."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle, islice
from typing import TypeVar

from workbench.core.errors import UnknownNameError
from workbench.formats.sbs.config import TEXT_ONLY_IDS, Layer, ModelConfig, Vit

Item = TypeVar("Item")
Sizes = tuple[int, int, int, int, int]  # model_dim, ff_hidden_dim, heads, kv_heads, qkv_dim


def repeat(pattern: Iterable[Item], count: int) -> tuple[Item, ...]:
    return tuple(islice(cycle(pattern), count))


def _gemma(name: str, model_id: int, count: int, sizes: Sizes, seq_len: int = 4096) -> ModelConfig:
    return ModelConfig(name, model_id, sizes[0], 256000, seq_len, (Layer(*sizes),) * count, (seq_len,) * count)


def _gemma2(name: str, model_id: int, count: int, sizes: Sizes) -> ModelConfig:
    layers = (Layer(*sizes, optimized_gating=False, post_norm=True),) * count
    plain = ModelConfig(name, model_id, sizes[0], 256000, 8192, layers, repeat((4096, 8192), count))
    return replace(plain, att_cap=50.0, final_cap=30.0, secondary_eos_id=107)


def _gemma3(name: str, model_id: int, count: int, sizes: Sizes, window: int, vit: Vit) -> ModelConfig:
    layers = (Layer(*sizes, post_norm=True, use_qk_norm=True),) * count
    windows = repeat((*[window] * 5, 32768), count)
    plain = ModelConfig(name, model_id, sizes[0], 262144, 32768, layers, windows, vit, "vlm")
    return replace(plain, secondary_eos_id=106, use_global_timescale=True)


def _griffin() -> ModelConfig:
    attention = Layer(
        model_dim=2560,
        ff_hidden_dim=7680,
        heads=10,
        kv_heads=1,
        qkv_dim=256,
        conv1d_width=4,
        ff_biases=True,
        softmax_attn_output_biases=True,
        optimized_gating=False,
        half_rope=True,
    )
    recurrent = replace(attention, griffin_dim=2560)
    layers = repeat((recurrent, recurrent, attention), 26)
    return ModelConfig("Griffin2B", 5, 2560, 256000, 2048, layers, (2048,) * 26, use_local_attention=True)


def _siglip(image_size: int, pool_dim: int = 1) -> Vit:
    layers = (Layer(model_dim=1152, ff_hidden_dim=4304, heads=16, kv_heads=16, qkv_dim=72, ff_biases=True),) * 27
    return Vit(1152, (image_size // 14) ** 2, 14, image_size, layers, pool_dim)


def _paligemmas(name: str, first_id: int, text: ModelConfig) -> list[ModelConfig]:
    layers = tuple(replace(layer, optimized_gating=False) for layer in text.layers)
    base = replace(text, layers=layers, vocab_size=257152, wrapping="paligemma")
    sizes = enumerate((224, 448), first_id)
    return [replace(base, name=f"{name}_{size}", model_id=model_id, vit=_siglip(size)) for model_id, size in sizes]


_GEMMA_2B = _gemma("Gemma2B", 1, 18, (2048, 16384, 8, 1, 256))
_GEMMA2_2B = _gemma2("Gemma2_2B", 7, 26, (2304, 9216, 8, 4, 256))
_GEMMA2_9B = _gemma2("Gemma2_9B", 3, 42, (3584, 14336, 16, 8, 256))

MODELS = {
    config.name: config
    for config in (
        _GEMMA_2B,
        _gemma("Gemma7B", 2, 28, (3072, 24576, 16, 16, 256)),
        _GEMMA2_9B,
        replace(_gemma2("Gemma2_27B", 4, 46, (4608, 36864, 32, 16, 128)), query_scale=1),
        _griffin(),
        replace(_gemma("GemmaTiny", 6, 3, (128, 256, 4, 1, 16), 32), vocab_size=64, final_cap=30.0),
        _GEMMA2_2B,
        *_paligemmas("PaliGemma", 8, _GEMMA_2B),
        *_paligemmas("PaliGemma2_3B", 10, _GEMMA2_2B),
        *_paligemmas("PaliGemma2_10B", 12, _GEMMA2_9B),
        _gemma3("Gemma3_4B", 14, 34, (2560, 10240, 8, 4, 256), 1024, _siglip(896, 4)),
        _gemma3("Gemma3_1B", 15, 26, (1152, 6912, 4, 1, 256), 512, Vit()),
        _gemma3("Gemma3_12B", 16, 48, (3840, 15360, 16, 8, 256), 1024, _siglip(896, 4)),
        _gemma3("Gemma3_27B", 17, 62, (5376, 21504, 32, 16, 128), 1024, _siglip(896, 4)),
        replace(_gemma3("Gemma3_270M", 18, 18, (640, 2048, 4, 1, 256), 512, Vit()), wrapping="it"),
    )
}
MODELS |= {
    text.name: text for text in (model.without_vit() for model in MODELS.values() if model.model_id in TEXT_ONLY_IDS)
}


def _squeezed(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


# gemma.cpp's own short names, and the Hub's where they differ by more than punctuation.
_ALIASES = {
    **{_squeezed(name): name for name in MODELS},
    "2b": "Gemma2B",
    "7b": "Gemma7B",
    "gemma1.12b": "Gemma2B",
    "gemma1.17b": "Gemma7B",
    "9b": "Gemma2_9B",
    "27b": "Gemma2_27B",
    "tiny": "GemmaTiny",
    "gr2b": "Griffin2B",
    "recurrentgemma2b": "Griffin2B",
    "paligemma3b224": "PaliGemma_224",
    "paligemma3b448": "PaliGemma_448",
}
_OPTION = re.compile(r"-(it|pt|mix|f32|bf16|sfp|nuq|i8)(?=-|$)")
_WEIGHTS = {"f32": "float32", "bf16": "bfloat16", "sfp": "sfp", "nuq": "nuq", "i8": "sbs_i8"}


def find_model(name: str) -> ModelConfig | None:
    """The config for "Gemma2_2B", "gemma2-2b", "google/gemma-2-2b-it" or a specifier such as "9b-sfp-pt"."""
    text = name.strip().lower().removeprefix("google/")
    found = _ALIASES.get(_squeezed(_OPTION.sub("", text)))
    if found is None:
        return None
    config = MODELS[found]
    for option in _OPTION.findall(text):
        if option in _WEIGHTS:
            config = replace(config, weight=_WEIGHTS[option])
        elif option in ("it", "pt") and not config.vit.layers:  # the other wrappings are what enables images
            config = replace(config, wrapping=option)
    return config


def named_model(name: str) -> ModelConfig:
    if config := find_model(name):
        return config
    raise UnknownNameError(f"No Gemma model is called {name!r:.200}, and it is no path. Use {', '.join(MODELS)}.")


def as_trained(config: ModelConfig) -> ModelConfig:
    """gemma.cpp's own config for Gemma 3 27B has another query scale than the model was trained with."""
    return replace(config, query_scale=1) if config.name in ("Gemma3_27B", "Gemma3_27B_LM") else config


def models_with(model_dim: int, layers: int, patches: int) -> list[ModelConfig]:
    """The known models of this width, depth and number of image patches."""
    alike = [config for config in MODELS.values() if (config.model_dim, len(config.layers)) == (model_dim, layers)]
    return [config for config in alike if config.vit.seq_len == patches]
