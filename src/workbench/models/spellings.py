"""The words that different code uses for one thing, and the words that rule each other out."""

from workbench.models import roles
from workbench.models.roles import Role

# Segments that a wrapper adds and that hold no meaning of their own, each with what adds it.
WRAPPERS = {
    "module": "DataParallel, DistributedDataParallel or DeepSpeed",
    "_orig_mod": "torch.compile",
    "_fsdp_wrapped_module": "FSDP",
    "_fpw_module": "FSDP",
    "_checkpoint_wrapped_module": "activation checkpointing",
    "_forward_module": "Lightning",
    "base_layer": "PEFT",
    "original_module": "PEFT",
}
# torch's name for each last segment that Flax, Keras or TensorFlow spell otherwise.
TORCH_LEAVES = {
    **dict.fromkeys(("kernel", "embedding", "scale", "gamma"), "weight"),
    "beta": "bias",
    **dict.fromkeys(("mean", "moving_mean"), "running_mean"),
    **dict.fromkeys(("var", "moving_variance"), "running_var"),
}

Meanings = dict[str, set[str]]  # each meaning, with the words that say it


def _one_word_names(role: Role) -> set[str]:
    return {name for name in roles.NAMES[role] if name.isalpha() and name.islower()}


# Two modules that differ within one of these groups are never the same module.
EXCLUSIVE_MEANINGS: tuple[Meanings, ...] = (
    {
        "q": _one_word_names(Role.QUERY),
        "k": _one_word_names(Role.KEY),
        "v": _one_word_names(Role.VALUE),
        "o": {"o", "out", "output", "wo"},
        "fused": {*_one_word_names(Role.QKV), "kv"},
    },
    {"gate": {"gate"}, "up": {"up"}, "down": {"down"}},
    {"encoder": {"encoder", "enc"}, "decoder": {"decoder", "dec"}},
    {"text": {"text", "txt", "language"}, "vision": {"vision", "visual", "image", "img"}, "audio": {"audio"}},
    {"self": {"self"}, "cross": {"cross", "crossattention"}},
    {"mean": {"mu", "mean"}, "spread": {"logvar", "sigma", "std", "var"}},
    {"generator": {"generator"}, "discriminator": {"discriminator"}},
    {"actor": {"actor", "policy"}, "critic": {"critic"}},
)
# Together these say where a norm sits in its block. Llama's input_layernorm is before attention.
BEFORE_OR_AFTER: Meanings = {"pre": {"pre", "input"}, "post": {"post"}}
SUBLAYERS: Meanings = {
    "attention": {"attn", "attention", "att", "input"},
    "mlp": {"mlp", "ffn", "ffw", "ff", "feedforward"},
}
# Names whose words do not say what they are. GPT-NeoX's query_key_value has its rows in another order than these.
IDIOMS = {"c_attn": "qkv", "W_pack": "qkv", "in_proj": "qkv", "embed_out": "lm_head"}
SYNONYMS = (
    {"head", "classifier", "fc", "output", "score", "logits"},
    {*roles.VAGUE_TOKEN_TABLES, "embd", "wte"},
    {"norm", "ln", "layernorm", "rmsnorm"},
    {"attn", "attention", "att"},
    {"mlp", "ffn", "ff", "feedforward", "feed"},
)
# Two names that share only these have nothing in common.
FILLER_WORDS = frozenset({"proj", "layer", "linear", "lin", "to", "w", "c", "model"})
