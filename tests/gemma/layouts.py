"""The same weights in plain NumPy: as Flax holds them, and as gemma.cpp wants them, both from transformers' names."""

import re

import numpy as np

VIT_BLOCK = "img/Transformer/encoderblock_{}/"
NORMS = {
    "input_layernorm": ("pre_attention_norm", "pre_att_ns"),
    "temporal_pre_norm": ("temporal_pre_norm", "pre_att_ns"),
}
NORMS |= {
    "pre_feedforward_layernorm": ("pre_ffw_norm", "pre_ff_ns"),
    "channel_pre_norm": ("channel_pre_norm", "pre_ff_ns"),
}
NORMS |= {"post_feedforward_layernorm": ("post_ffw_norm", "post_ff_ns")}
NORMS |= {"self_attn.q_norm": ("attn/_query_norm", "query_norm"), "self_attn.k_norm": ("attn/_key_norm", "key_norm")}


def under(weights, marker):
    """The weights whose names hold `marker`, by what follows it."""
    return {re.split(marker, name)[-1]: array for name, array in weights.items() if re.search(marker, name)}


def both_layouts(model, triples=False):
    """A flat Flax tree with numbered layers, and the tensors of a `.sbs` file in their full rank."""
    weights = {name: tensor.float().numpy() for name, tensor in model.state_dict().items()}
    text = {name: array for name, array in weights.items() if "vision_tower" not in name}
    config = getattr(model.config, "text_config", model.config)
    table, norm = (
        next(iter(under(text, rf"model\.{end}\.weight").values())) for end in ("embed_tokens", "(?:final_)?norm")
    )
    flax = {"embedder/input_embedding": table, "final_norm/scale": norm}
    sbs = {"c_embedding": table, "c_final_norm": norm}
    griffin = config.model_type == "recurrent_gemma"
    for number in range(config.num_hidden_layers):
        tree, tensors = _layer(under(text, rf"layers\.{number}\."), config, griffin, triples)
        flax |= {(f"blocks.{number}/" if griffin else f"layer_{number}/") + name: array for name, array in tree.items()}
        sbs |= {f"{name}_{number}": array for name, array in tensors.items()}
    if hasattr(model.config, "vision_config"):
        _tower(weights, model.config.vision_config, flax, sbs)
    return flax, sbs


def _layer(w, config, griffin, triples):
    width, heads, kv_heads, size = (
        config.hidden_size,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
    )
    flax, sbs = {}, {}
    second = (
        ("post_attention_norm", "post_att_ns")
        if "pre_feedforward_layernorm.weight" in w
        else ("pre_ffw_norm", "pre_ff_ns")
    )
    for name, (path, key) in (NORMS | {"post_attention_layernorm": second}).items():
        if f"{name}.weight" in w:
            flax[f"{path}/scale"] = sbs[key] = w[f"{name}.weight"]
    mlp, block = (under(w, r"^mlp(?:_block)?\."), under(w, r"^(?:self_attn|temporal_block)\."))
    gating = np.stack([mlp["gate_proj.weight"], mlp["up_proj.weight"]])
    sbs |= {"gating_ein": gating, "linear_w": mlp["down_proj.weight"]}
    if griffin:
        biases = np.stack([mlp["gate_proj.bias"], mlp["up_proj.bias"]])
        flax |= {"mlp_block/ffw_up/w": gating.swapaxes(1, 2), "mlp_block/ffw_up/b": biases[:, None, None]}
        flax |= {
            "mlp_block/ffw_down/kernel": mlp["down_proj.weight"].T,
            "mlp_block/ffw_down/bias": mlp["down_proj.bias"],
        }
        sbs |= {"ffw_gat_b": biases, "ffw_out_b": mlp["down_proj.bias"]}
    else:
        flax |= {"mlp/gating_einsum/w": gating.swapaxes(1, 2), "mlp/linear/w": mlp["down_proj.weight"].T}
    if "q_proj.weight" not in block:
        _recurrent(block, flax, sbs)
        return flax, sbs

    q, k, v = (block[f"{x}_proj.weight"].reshape(-1, size, width) for x in "qkv")
    out = block["o_proj.weight"].reshape(width, heads, size)
    order = (
        [part[n] for n in range(heads) for part in (q, k, v)]
        if triples
        else [*q, *(part[n] for n in range(kv_heads) for part in (k, v))]
    )
    sbs |= {"qkv_ein": np.stack(order), "att_w": out, "att_ein": np.einsum("dnh->ndh", out)}
    if griffin:
        flax |= {f"attention_block/proj_{x}/kernel": block[f"{x}_proj.weight"].T for x in "qkv"}
        flax["attention_block/proj_final/kernel"] = block["o_proj.weight"].T
        flax["attention_block/proj_final/bias"] = sbs["attn_ob"] = block["o_proj.bias"]
        return flax, sbs
    flax["attn/attn_vec_einsum/w"] = np.einsum("dnh->nhd", out)
    if heads == kv_heads:
        flax["attn/qkv_einsum/w"] = np.stack([q, k, v]).swapaxes(2, 3)
    else:
        flax |= {"attn/q_einsum/w": q.swapaxes(1, 2), "attn/kv_einsum/w": np.stack([k, v]).swapaxes(2, 3)}
    return flax, sbs


def _recurrent(w, flax, sbs):
    tree = {
        "conv_1d/w": w["conv_1d.weight"][:, 0].T,
        "conv_1d/b": w["conv_1d.bias"],
        "rg_lru/a_param": w["rg_lru.recurrent_param"],
    }
    for side in ("x", "y", "out"):
        matrix, bias = w[f"linear_{side}.weight"], w[f"linear_{side}.bias"]
        tree |= {f"linear_{side}/kernel": matrix.T, f"linear_{side}/bias": bias}
        sbs |= {f"gr_lin_{side}_w": matrix, f"gr_lin_{side}_b": bias}
    for leaf in ("weight", "bias"):
        gates = w[f"rg_lru.input_gate_{leaf}"], w[f"rg_lru.recurrent_gate_{leaf}"]
        tree |= {f"rg_lru/input_gate/{leaf[0]}": gates[0], f"rg_lru/a_gate/{leaf[0]}": gates[1]}
        sbs[f"gr_gate_{leaf[0]}"] = np.concatenate(gates).swapaxes(1, -1)
    decay = -8 * np.log1p(np.exp(tree["rg_lru/a_param"].astype(np.float64)))
    sbs |= {"gr_conv_w": tree["conv_1d/w"], "gr_conv_b": tree["conv_1d/b"], "gr_a": decay.astype(np.float32)}
    flax |= {f"recurrent_block/{name}": array for name, array in tree.items()}


def _tower(weights, config, flax, sbs):
    w, head = under(weights, r"vision_tower\.(?:vision_model\.)?"), under(weights, r"projector\.")
    width, heads = config.hidden_size, config.num_attention_heads

    def put(path, key, array, as_flax=None):
        flax[path], sbs[key] = array if as_flax is None else as_flax, array

    patches, positions = w["embeddings.patch_embedding.weight"], w["embeddings.position_embedding.weight"]
    put("img/embedding/kernel", "img_emb_kernel", np.einsum("ecyx->eyxc", patches), np.einsum("ecyx->yxce", patches))
    put("img/embedding/bias", "img_emb_bias", w["embeddings.patch_embedding.bias"])
    put("img/pos_embedding", "img_pos_emb", positions, positions[None])
    put("img/Transformer/encoder_norm/scale", "enc_norm_scale", w["post_layernorm.weight"])
    put("img/Transformer/encoder_norm/bias", "enc_norm_bias", w["post_layernorm.bias"])
    if "linear.weight" in head:
        put("img/head/kernel", "img_head_kernel", head["linear.weight"], head["linear.weight"].T)
        put("img/head/bias", "img_head_bias", head["linear.bias"])
    else:
        projection = head["mm_input_projection_weight"]
        put("embedder/mm_input_projection/w", "img_head_kernel", projection.T, projection)
        put("embedder/mm_soft_embedding_norm/scale", "mm_embed_norm", head["mm_soft_emb_norm.weight"])
        sbs["img_head_bias"] = np.zeros(projection.shape[1], np.float32)
    for n in range(config.num_hidden_layers):
        block, at = under(w, rf"layers\.{n}\."), VIT_BLOCK.format(n)
        attention = f"{at}MultiHeadDotProductAttention_0/"
        kernels = [block[f"self_attn.{x}_proj.weight"].reshape(heads, -1, width) for x in "qkv"]
        biases = [block[f"self_attn.{x}_proj.bias"].reshape(heads, -1) for x in "qkv"]
        sbs |= {f"qkv_ein_w_{n}": np.stack(kernels, 1), f"qkv_ein_b_{n}": np.stack(biases, 1)}
        for name, kernel, bias in zip(("query", "key", "value"), kernels, biases, strict=True):
            flax |= {f"{attention}{name}/kernel": np.einsum("nhe->enh", kernel), f"{attention}{name}/bias": bias}
        out = block["self_attn.out_proj.weight"]
        put(f"{attention}out/kernel", f"attn_out_w_{n}", out, out.T.reshape(heads, -1, width))
        put(f"{attention}out/bias", f"attn_out_b_{n}", block["self_attn.out_proj.bias"])
        for i in (0, 1):
            dense = block[f"mlp.fc{i + 1}.weight"]
            put(f"{at}MlpBlock_0/Dense_{i}/kernel", f"linear_{i}_w_{n}", dense, dense.T)
            put(f"{at}MlpBlock_0/Dense_{i}/bias", f"linear_{i}_b_{n}", block[f"mlp.fc{i + 1}.bias"])
            put(f"{at}LayerNorm_{i}/scale", f"ln_{i}_scale_{n}", block[f"layer_norm{i + 1}.weight"])
            put(f"{at}LayerNorm_{i}/bias", f"ln_{i}_bias_{n}", block[f"layer_norm{i + 1}.bias"])


def stacked(flax, pattern, stack_name, stacks=1):
    """The tree with the layers that `pattern` numbers stacked along a leading axis, dealt into `stacks` stacks."""
    groups, rest = {}, {}
    for name, array in flax.items():
        if found := re.match(pattern, name):
            groups.setdefault(stack_name.format(int(found[1]) % stacks) + name[found.end() :], []).append(array)
        else:
            rest[name] = array
    return rest | {name: np.stack(arrays) for name, arrays in groups.items()}


def nested(flax):
    tree = {}
    for path, array in flax.items():
        *branches, leaf = path.split("/")
        node = tree
        for branch in branches:
            node = node.setdefault(branch, {})
        node[leaf] = np.ascontiguousarray(array)
    return tree
