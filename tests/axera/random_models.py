"""Small random models of each family, made by transformers, which is then their oracle."""

import numpy as np

from tests import needs

CHUNK, WINDOW, VOCABULARY = 8, 12, 96
SLIDING, FULL = "sliding_attention", "full_attention"
SMALL = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "max_position_embeddings": 64}
GEMMA4 = {"head_dim": 8, "global_head_dim": 16, "sliding_window": WINDOW, "final_logit_softcapping": 30.0}
SCALED = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 16}
MODELS = {
    "llama3": (
        "llama",
        {
            "rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 0.25, "high_freq_factor": 4.0},
            "mlp_bias": True,
        },
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
    "qwen3": (
        "qwen3",
        {"head_dim": 16, "tie_word_embeddings": True, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    ),
    "qwen3.5": (
        "qwen3_5_text",
        {"num_hidden_layers": 4, "head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"rope_parameters": {"rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}},
    ),
    "gemma3": (
        "gemma3_text",
        {"head_dim": 16, "sliding_window": WINDOW, "layer_types": [SLIDING, FULL, SLIDING], "query_pre_attn_scalar": 24}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 6, "layer_types": [SLIDING, SLIDING, FULL] * 2, "num_key_value_heads": 1}
        | {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY},
    ),
    "gemma4-dense": (
        "gemma4_text",
        GEMMA4
        | {"layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
}


def save_all(root):
    """Each small random model, and the folder that it is saved in."""
    torch, transformers = needs.package("torch"), needs.package("transformers")
    made = {}
    for name, (model_type, options) in MODELS.items():
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **SMALL | options)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for key, tensor in model.state_dict().items():  # as made, norms and biases would hide mistakes
            centre = tensor if tensor.ndim == 1 else 0
            if key.endswith("A_log"):  # as made, a state would be forgotten within a token or two
                centre = -3
            spread = 0.05 if "embed_tokens.w" in key and "gemma" in name else 0.2
            # Gemma 4 does not scale its attention scores, and at this size rounding would then decide the result.
            calm = 0.25 if "q_norm" in key and "gemma4" in name else 1
            tensor.copy_((calm * (centre + spread * torch.randn(tensor.shape))).bfloat16())
        model.save_pretrained(folder := root / name)
        made[name] = model, folder
    return made


def logits_of(model, tokens):
    """After each token, from one pass with no cache."""
    torch = needs.package("torch")
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


def prompt_of(length):
    return np.random.default_rng(length).integers(1, VOCABULARY, length).tolist()


def assert_matches(ours, oracle, prompt, new_tokens, error):
    """Logits agree to `error` of their norm, and each token is the oracle's choice or within that of a tie."""
    tokens = ours.generate(prompt, new_tokens, stop=()).tokens
    expected = logits_of(oracle, prompt + tokens[:-1])[len(prompt) - 1 :]
    assert np.linalg.norm(ours.logits(prompt) - expected[0]) < error * np.linalg.norm(expected[0])
    shortfall = expected.max(axis=1) - expected[np.arange(new_tokens), tokens]
    assert (shortfall <= 2 * error * expected.std()).all()
