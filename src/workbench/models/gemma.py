"""The Gemma models that gemma.cpp runs: its names against transformers', and what their configs leave unsaid."""

import re
from typing import Any

from workbench.models import families

# gemma.cpp's tensors that are transformers' unchanged: their names there, and their shapes in the letters of
# `formats.sbs.index.Scope.sizes`.
# {attention} and {mlp} differ in RecurrentGemma.
COPIED = {
    "enc_norm_bias": ("post_layernorm.bias", "E"),
    "enc_norm_scale": ("post_layernorm.weight", "E"),
    "img_emb_bias": ("embeddings.patch_embedding.bias", "E"),
    "img_pos_emb": ("embeddings.position_embedding.weight", "S E"),
    "attn_out_w": ("self_attn.out_proj.weight", "E NH"),
    "attn_out_b": ("self_attn.out_proj.bias", "E"),
    "linear_0_w": ("mlp.fc1.weight", "F E"),
    "linear_0_b": ("mlp.fc1.bias", "F"),
    "linear_1_w": ("mlp.fc2.weight", "E F"),
    "linear_1_b": ("mlp.fc2.bias", "E"),
    "ln_0_bias": ("layer_norm1.bias", "E"),
    "ln_0_scale": ("layer_norm1.weight", "E"),
    "ln_1_bias": ("layer_norm2.bias", "E"),
    "ln_1_scale": ("layer_norm2.weight", "E"),
    "att_w": ("{attention}.o_proj.weight", "D NH"),
    "attn_ob": ("{attention}.o_proj.bias", "D"),
    "key_norm": ("{attention}.k_norm.weight", "H"),
    "linear_w": ("{mlp}.down_proj.weight", "D F"),
    "ffw_out_b": ("{mlp}.down_proj.bias", "D"),
    "pre_att_ns": ("{first_norm}.weight", "D"),
    "pre_ff_ns": ("{second_norm}.weight", "D"),
    "post_att_ns": ("post_attention_layernorm.weight", "D"),
    "post_ff_ns": ("post_feedforward_layernorm.weight", "D"),
    **{f"gr_lin_{side}_w": (f"temporal_block.linear_{side}.weight", "G G") for side in ("x", "y", "out")},
    **{f"gr_lin_{side}_b": (f"temporal_block.linear_{side}.bias", "G") for side in ("x", "y", "out")},
    "gr_conv_b": ("temporal_block.conv_1d.bias", "G"),
}
# A tensor of the language model.
TEXT = re.compile(
    r"(?P<root>(?:.*\.)?)(?:embed_tokens\.weight$|layers\.(?P<layer>\d{1,9})\."
    r"(?:self_attn\.[qkvo]_|mlp\.(?:gate|up|down)_proj|\w+_layernorm|\w+_pre_norm\.weight|\w+_block\.\w+_proj))"
)
TOWER = re.compile(r".*?vision_tower\.(?:vision_model\.)?")
PROJECTOR = re.compile(r".*?multi_modal_projector\.")
SPARE = re.compile(r"\.(normalizer|embed_scale)$|vision_(tower|model)\.head\.")  # constants, and SigLIP's pooling

TEXT_TYPES = {"paligemma": "gemma", "gemma3": "gemma3_text"}  # the default inside each multimodal type
PADDED_VOCABULARIES = {256128: 256000, 257216: 257152, 262208: 262144}  # rows past these belong to no token


def _family_defaults(model_type: str) -> dict[str, Any]:
    family = families.by_model_type(model_type)
    # A config may state the activation as hidden_act, which a default under the newer key would overrule.
    sizes = {key: value for key, value in family.defaults.items() if key != "hidden_activation"}
    return sizes | {"sliding_window_pattern": family.window_period}


# What transformers assumes where a config is silent. For a size that is not here, it assumes Gemma 2's.
CONFIG_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"hidden_size": 3072, "intermediate_size": 24576, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "num_key_value_heads": 16},
    "gemma2": _family_defaults("gemma2"),
    "gemma3_text": _family_defaults("gemma3_text"),
    "recurrent_gemma": {"hidden_size": 2560, "intermediate_size": 7680, "num_attention_heads": 10}
    | {"num_key_value_heads": None, "head_dim": None},
}
