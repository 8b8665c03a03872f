"""The config of a model that is read but not written, under Hugging Face's key names."""

from typing import Any

from workbench.formats.sbs.config import ModelConfig
from workbench.formats.sbs.later import LATER_MODELS

_OWN_HEAD = (25, 27, 28)  # the model ids for which gemma.cpp reads a head beside the token table


def later_to_hf(config: ModelConfig, common: dict[str, Any]) -> dict[str, Any]:
    """`common` has the keys that every model gets."""
    model_type, first, vit = LATER_MODELS.get(config.model_id), config.layers[0], config.vit
    text = common | {"model_type": model_type or config.name, "tie_word_embeddings": config.model_id not in _OWN_HEAD}
    if model_type != "gemma4_text":
        return text
    is_global = [window == config.max_seq_len for window in config.windows]
    text |= {
        "hidden_size_per_layer_input": config.later.ple_dim,
        "num_kv_shared_layers": sum(layer.later.shares_kv for layer in config.layers),
        "use_double_wide_mlp": config.layers[-1].ff_hidden_dim == 2 * first.ff_hidden_dim,
        "enable_moe_block": first.later.experts > 0,
    }
    if any(is_global):
        full = config.layers[is_global.index(True)]
        text |= {"global_head_dim": full.qkv_dim, "num_global_key_value_heads": full.kv_heads}
    if first.later.experts:
        text |= {"num_experts": first.later.experts, "top_k_experts": first.later.experts_per_token}
    if not vit.layers:
        return text
    block = vit.layers[0]
    vision = {
        "hidden_size": vit.model_dim,
        "intermediate_size": block.ff_hidden_dim,
        "num_hidden_layers": len(vit.layers),
        "num_attention_heads": block.heads,
        "head_dim": block.qkv_dim,
        "patch_size": vit.patch_width,
        "pooling_kernel_size": vit.pool_dim,
    }
    return text | {"model_type": "gemma4", "vision_config": vision, "text_config": text}
