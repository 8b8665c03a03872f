"""One entry for each family of models. To add a family, add an entry: `family.py` explains the fields.

Layouts are as each model's code in transformers reads them, and GGUF's as llama.cpp's converter writes them.
"""

from collections.abc import Iterable
from dataclasses import replace

from workbench.models.config import Config, text_part
from workbench.models.family import Axera, Conversion, Decoder, Experts, Family, Gguf, Order

CONCATENATED, INTERLEAVED = Order.CONCATENATED, Order.INTERLEAVED

# Groups of modules, by GGUF's names.
_HEAD = frozenset({"output"})
_Q_AND_K = frozenset({"attn_q", "attn_k"})
_MATRICES = _HEAD | _Q_AND_K | {"token_embd", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}
_NORMS = {"attn_norm", "ffn_norm", "output_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm", "post_ffw_norm"}
_DENSE = _MATRICES | _NORMS
_FUSED = _DENSE | {"attn_qkv", "position_embd"}
_SHARED_EXPERT = {"ffn_gate_inp_shexp", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"}
_EXPERTS = _SHARED_EXPERT | {"ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"}
UNCHANGED_IN_EVERY_GGUF = _MATRICES - _Q_AND_K


def _in_block(block: str, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{block}.0.{name}" for name in names)


# Hugging Face's names. A family need not have them all.
_LLAMA_BLOCK = (
    *("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj", "self_attn.qkv_proj"),
    *("self_attn.q_norm", "self_attn.k_norm", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm"),
    *("post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
)
_LLAMA = ("model.embed_tokens", "model.norm", "lm_head", *_in_block("model.layers", _LLAMA_BLOCK))
_PHI3 = ("model.layers.0.mlp.gate_up_proj", *_LLAMA)
_GPT2_BLOCK = ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_GPT2 = ("transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head", *_in_block("transformer.h", _GPT2_BLOCK))
CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")

_GATE_THEN_UP = {"gate_up_proj": CONCATENATED}
_LLAMA_GGUF = Gguf("llama", _DENSE | _EXPERTS, permutes_q_and_k=True, is_fully_known=True)
_MISTRAL_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "max_window_layers": 28}
_GEMMA_DEFAULTS = {"hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": True}
_GEMMA_SIZES = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
_GEMMA3_DEFAULTS = _GEMMA_DEFAULTS | {"rope_theta": 1e6, "sliding_window": 4096}
_GEMMA_DECODER = Decoder(
    norms_q_and_k=True,
    norms_outputs=True,
    scales_embeddings=True,
    activation_key="hidden_activation",
    local_rope_key="rope_local_base_freq",
)

# What llama.cpp computes, as its src/models/ has it.
_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION = ("attn_norm", *_QKV, "attn_output", "ffn_norm")
_QK_NORMS = ("attn_q_norm", "attn_k_norm")
_MLP = ("ffn_gate", "ffn_up", "ffn_down")
_ROUTED_MLP = ("ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_FUSED_BLOCK = ("attn_norm", "attn_qkv", "attn_output", "ffn_norm", "ffn_up", "ffn_down")
_TANH_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_EVERY_ROPE = ("default", "linear", "yarn", "llama3", "longrope")
_NO_BIASES = {"attention_bias": False, "mlp_bias": False}
_MISTRAL = Conversion("MistralForCausalLM", (*_ATTENTION, *_MLP), rope_types=_EVERY_ROPE, has_window=True)
_QWEN = Conversion("Qwen2ForCausalLM", (*_ATTENTION, *_MLP), has_window=True, window_switch="use_sliding_window")
_GEMMA2 = Conversion(
    "Gemma2ForCausalLM",
    (*_ATTENTION, *_MLP, "post_attention_norm", "post_ffw_norm"),
    activation_key="hidden_activation",
    activations=_TANH_GELU,
    assumed=_NO_BIASES,
    rope_types=("default",),
    has_window=True,
    always_has_window=True,
    layers_of_wide_scale=46,
    softcaps=("attn_logit_softcapping", "final_logit_softcapping"),
    always_softcaps=True,
)

# Where several families share a GGUF architecture, a file is taken to be of the first.
FAMILIES = (
    # Llama, and those whose q and k llama.cpp permutes likewise
    Family(
        ("llama",),
        _LLAMA,
        defaults={"max_position_embeddings": 2048},
        gguf=_LLAMA_GGUF,
        conversion=Conversion(
            "LlamaForCausalLM",
            (*_ATTENTION, *_MLP),
            biased_if={"attention_bias": (*_QKV, "attn_output"), "mlp_bias": _MLP},
            rope_types=_EVERY_ROPE,
        ),
        decoder=Decoder(),
    ),
    Family(
        ("mistral",),
        _LLAMA,
        defaults=_MISTRAL_DEFAULTS | {"sliding_window": 4096},
        gguf=_LLAMA_GGUF,
        conversion=_MISTRAL,
    ),
    Family(
        ("mixtral",),
        _LLAMA,
        fused=_GATE_THEN_UP,
        experts=Experts("block_sparse_moe.experts", gate="w1", up="w3", down="w2"),
        defaults=_MISTRAL_DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts_per_tok": 2},
        gguf=_LLAMA_GGUF,
        conversion=replace(_MISTRAL, class_name="MixtralForCausalLM", block=(*_ATTENTION, *_ROUTED_MLP)),
    ),
    Family(("mistral3", "ministral3"), _LLAMA, gguf=Gguf("mistral3", _DENSE, permutes_q_and_k=True)),
    Family(
        ("smollm3",),
        _LLAMA,
        no_rope_period=4,
        defaults={"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True},
        gguf=Gguf("smollm3", _DENSE, permutes_q_and_k=True, is_fully_known=True),
        conversion=replace(_QWEN, class_name="SmolLM3ForCausalLM", assumed=_NO_BIASES),
    ),
    Family(("granite",), _LLAMA, gguf=Gguf("granite", _DENSE, permutes_q_and_k=True, is_fully_known=True)),
    Family(("olmo",), _LLAMA, gguf=Gguf("olmo", _DENSE, permutes_q_and_k=True, is_fully_known=True)),
    Family(("arcee",), _LLAMA, gguf=Gguf("arcee", _DENSE, permutes_q_and_k=True)),
    Family(("deci",), _LLAMA, gguf=Gguf("deci", _DENSE, permutes_q_and_k=True)),
    Family(("minicpm",), _LLAMA, gguf=Gguf("minicpm", _DENSE, permutes_q_and_k=True)),
    Family(("xverse",), _LLAMA, gguf=Gguf("xverse", _DENSE, permutes_q_and_k=True)),
    Family(("chameleon",), _LLAMA, gguf=Gguf("chameleon", _MATRICES, permutes_q_and_k=True)),
    Family(("arctic",), gguf=Gguf("arctic", _MATRICES, permutes_q_and_k=True)),
    Family(("deepseek",), _LLAMA, experts=Experts(), gguf=Gguf("deepseek", _DENSE | _EXPERTS, permutes_q_and_k=True)),
    # The converter cuts their q and k out of a fused tensor
    Family(("baichuan",), _LLAMA, gguf=Gguf("baichuan", _DENSE - _Q_AND_K, permutes_q_and_k=True)),
    Family(("internlm2",), gguf=Gguf("internlm2", _DENSE - _Q_AND_K, permutes_q_and_k=True)),
    # Qwen
    Family(
        ("qwen2",),
        _LLAMA,
        defaults=_QWEN_DEFAULTS,
        gguf=Gguf("qwen2", _DENSE, is_fully_known=True),
        conversion=replace(_QWEN, biased=_QKV, heads_fill_hidden_size=True),
        decoder=Decoder(),
        axera=Axera("Qwen2_5"),
    ),
    Family(
        ("qwen3",),
        _LLAMA,
        defaults=_QWEN_DEFAULTS | {"head_dim": 128},
        gguf=Gguf("qwen3", _DENSE, is_fully_known=True),
        conversion=replace(_QWEN, class_name="Qwen3ForCausalLM", block=(*_QWEN.block, *_QK_NORMS), assumed=_NO_BIASES),
        decoder=Decoder(norms_q_and_k=True),
        axera=Axera("Qwen3"),
    ),
    Family(("qwen2_moe",), _LLAMA, fused=_GATE_THEN_UP, experts=Experts(), gguf=Gguf("qwen2moe", _DENSE | _EXPERTS)),
    Family(
        ("qwen3_moe",),
        _LLAMA,
        fused=_GATE_THEN_UP,
        experts=Experts(),
        defaults={"max_position_embeddings": 32768, "num_experts_per_tok": 8, "norm_topk_prob": False},
        gguf=Gguf("qwen3moe", _DENSE | _EXPERTS),
        conversion=replace(
            _QWEN,
            class_name="Qwen3MoeForCausalLM",
            block=(*_ATTENTION, *_QK_NORMS, *_ROUTED_MLP),
            assumed=_NO_BIASES | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []},
        ),
    ),
    Family(("qwen2_vl_text", "qwen2_vl"), _LLAMA, gguf=Gguf("qwen2vl", _DENSE, tells_model_type=False)),
    Family(("qwen2_5_vl_text", "qwen2_5_vl"), _LLAMA, gguf=Gguf("qwen2vl", _DENSE, tells_model_type=False)),
    Family(("qwen3_vl_text", "qwen3_vl"), _LLAMA, gguf=Gguf("qwen3vl", _DENSE)),
    Family(
        ("qwen3_vl_moe_text", "qwen3_vl_moe"), experts=Experts(stacked_transposed=True), gguf=Gguf("qwen3vlmoe", _DENSE)
    ),
    # The converter regroups their linear attention by head, and offsets most of their norms
    Family(("qwen3_next",), _LLAMA, experts=Experts(), linear_period=4, gguf=Gguf("qwen3next", _MATRICES | _EXPERTS)),
    Family(
        ("qwen3_5_text", "qwen3_5"),
        _LLAMA,
        linear_period=4,
        defaults={"partial_rotary_factor": 0.25, "linear_num_key_heads": 16},
        gguf=Gguf("qwen35", _MATRICES | _EXPERTS),
        decoder=Decoder(norms_q_and_k=True, gates_attention=True, rotates_part_of_head=True, offsets_outer_norms=True),
        axera=Axera("Qwen3"),
    ),
    Family(("qwen3_5_moe_text", "qwen3_5_moe"), _LLAMA, linear_period=4, gguf=Gguf("qwen35moe", _MATRICES | _EXPERTS)),
    # Gemma. llama.cpp always uses the token table of the first two as their head
    Family(("gemma",), _LLAMA, norms_add_one=True, gguf=Gguf("gemma", _DENSE - _HEAD, is_fully_known=True)),
    Family(
        ("gemma2",),
        _LLAMA,
        window_period=2,
        takes_layer_types=True,
        norms_add_one=True,
        defaults=_GEMMA_DEFAULTS
        | _GEMMA_SIZES
        | {"max_position_embeddings": 8192, "sliding_window": 4096}
        | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
        gguf=Gguf("gemma2", _DENSE - _HEAD, is_fully_known=True),
        conversion=_GEMMA2,
    ),
    Family(
        ("gemma3_text", "gemma3"),
        _LLAMA,
        window_period=6,
        takes_layer_types=True,
        norms_add_one=True,
        defaults=_GEMMA3_DEFAULTS | _GEMMA_SIZES | {"max_position_embeddings": 131072, "vocab_size": 262208},
        gguf=Gguf("gemma3", _DENSE, is_fully_known=True),
        conversion=replace(
            _GEMMA2,
            class_name="Gemma3ForCausalLM",
            block=(*_GEMMA2.block, *_QK_NORMS),
            assumed=_NO_BIASES | {"attn_logit_softcapping": None},
            rope_types=("default", "linear"),
            always_has_window=False,
            layers_of_wide_scale=62,
            softcaps=("final_logit_softcapping",),
            always_softcaps=False,
        ),
        decoder=replace(_GEMMA_DECODER, attention_scale_key="query_pre_attn_scalar"),
        axera=Axera("Gemma3"),
    ),
    Family(("gemma3n_text", "gemma3n"), _LLAMA, window_period=5, same_paths_in_mlx=True, gguf=Gguf("gemma3n", _DENSE)),
    Family(
        ("gemma4_text", "gemma4"),
        _LLAMA,
        window_period=6,
        defaults=_GEMMA3_DEFAULTS | {"sliding_window": 512},
        gguf=Gguf("gemma4", _DENSE),
        decoder=replace(
            _GEMMA_DECODER,
            norms_values=True,
            scales_attention=False,
            global_rope={"rope_type": "proportional", "partial_rotary_factor": 0.25},
            ends_with_full_attention=True,
            has_per_layer_inputs=True,
        ),
        axera=Axera("Gemma4", builder="llm_build"),
    ),
    # Phi
    Family(("phi",), gguf=Gguf("phi2", _DENSE)),
    Family(
        ("phi3",),
        _PHI3,
        fused={"qkv_proj": CONCATENATED} | _GATE_THEN_UP,
        defaults={"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5},
        gguf=Gguf("phi3", _FUSED, is_fully_known=True),
        conversion=Conversion(
            "Phi3ForCausalLM",
            _FUSED_BLOCK,
            rope_types=("default", "longrope"),
            rotates_part_of_head=True,
            heads_fill_hidden_size=True,
            has_window=True,
        ),
    ),
    Family(("phi4_multimodal",), fused={"qkv_proj": CONCATENATED}),
    # GPT-2, and those that took its names
    Family(
        ("gpt2",),
        _GPT2,
        fused={"c_attn": CONCATENATED},
        transposed=CONV1D_MODULES,
        defaults={"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": True},
        gguf=Gguf("gpt2", _FUSED, is_fully_known=True),
        conversion=Conversion(
            "GPT2LMHeadModel",
            _FUSED_BLOCK,
            biased=(*_FUSED_BLOCK, "output_norm"),
            activation_key="activation_function",
            activations=("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
            assumed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
            rope_types=(),
            heads_fill_hidden_size=True,
        ),
    ),
    Family(
        ("openai-gpt", "imagegpt", "decision_transformer"), fused={"c_attn": CONCATENATED}, transposed=CONV1D_MODULES
    ),
    Family(("gpt_bigcode",), fused={"c_attn": INTERLEAVED}, gguf=Gguf("starcoder", _FUSED)),
    Family(("starcoder2",), gguf=Gguf("starcoder2", _DENSE)),
    # Others with fused projections
    Family(("gpt_neox",), fused={"query_key_value": INTERLEAVED}, gguf=Gguf("gptneox")),
    Family(("bloom",), fused={"query_key_value": INTERLEAVED}, gguf=Gguf("bloom")),
    Family(("falcon",), fused={"query_key_value": INTERLEAVED}, gguf=Gguf("falcon")),
    Family(("persimmon",), fused={"query_key_value": INTERLEAVED}),
    Family(("mpt",), fused={"Wqkv": CONCATENATED}, gguf=Gguf("mpt")),
    Family(("dbrx",), fused={"Wqkv": CONCATENATED}, gguf=Gguf("dbrx")),
    Family(("modernbert",), fused={"Wqkv": CONCATENATED}, window_period=3),
    Family(("glm",), fused=_GATE_THEN_UP),
    Family(("glm4",), fused=_GATE_THEN_UP, gguf=Gguf("glm4")),
    # Others with experts
    Family(("olmoe",), _LLAMA, fused=_GATE_THEN_UP, experts=Experts(), gguf=Gguf("olmoe", _DENSE | _EXPERTS)),
    Family(("deepseek_v2", "deepseek_v3"), experts=Experts(), gguf=Gguf("deepseek2", tells_model_type=False)),
    Family(
        ("gpt_oss",),
        _LLAMA,
        window_period=2,
        takes_layer_types=True,
        fused={"gate_up_proj": INTERLEAVED},
        experts=Experts(stacked_transposed=True),
        gguf=Gguf("gpt-oss", _MATRICES),
    ),
    Family(
        ("llama4_text", "llama4"),
        no_rope_period=4,
        fused=_GATE_THEN_UP,
        experts=Experts("feed_forward.experts", stacked_transposed=True),
        same_paths_in_mlx=True,
        gguf=Gguf("llama4", _DENSE | _SHARED_EXPERT),
    ),
    # Others with Llama's names
    Family(("olmo2",), _LLAMA, gguf=Gguf("olmo2", _DENSE)),
    Family(("olmo3",), _LLAMA, window_period=4, takes_layer_types=True, gguf=Gguf("olmo2", _DENSE)),
    Family(("exaone4",), window_period=4),
    Family(("seed_oss",), _LLAMA, gguf=Gguf("seed_oss", _DENSE)),
    Family(("cohere",), _LLAMA, gguf=Gguf("command-r", _DENSE)),
    Family(("cohere2",), _LLAMA, window_period=4, takes_layer_types=True, gguf=Gguf("cohere2", _DENSE)),
    # Multilingual models that number their tokens anew
    Family(("xlm-roberta", "xlm-roberta-xl", "camembert"), renumbers_sentencepiece=True),
    Family(("mbart", "m2m_100", "nllb-moe", "marian"), renumbers_sentencepiece=True),
    Family(("xglm",), renumbers_sentencepiece=True),
)
UNKNOWN = Family(())


def by_model_type(model_type: object) -> Family:
    """The entry for a Hugging Face `model_type`, or `UNKNOWN`.

    >>> by_model_type("gpt2").is_transposed("h.0.mlp.c_fc.weight"), by_model_type("novel") is UNKNOWN
    (True, True)
    """
    return next((family for family in FAMILIES if model_type in family.model_types), UNKNOWN)


def by_architecture(architecture: object) -> Family:
    """The entry for a GGUF architecture, or `UNKNOWN`."""
    return next((family for family in FAMILIES if family.gguf and family.gguf.architecture == architecture), UNKNOWN)


def family_of(config: Config) -> Family:
    """The entry for a config. A multimodal model with no entry of its own goes by its language model's."""
    family = by_model_type(config.get("model_type"))
    return by_model_type(text_part(config).get("model_type")) if family is UNKNOWN else family


def may_be_transposed(name: str) -> bool:
    """Whether some family stores this weight or module as (in, out). Others use the same names for plain layers."""
    return any(family.is_transposed(name) for family in FAMILIES if family.transposed)


def gguf_facts(architecture: str | None) -> Gguf:
    """What is known of a GGUF architecture, which may be nothing."""
    return by_architecture(architecture).gguf or Gguf(architecture or "")


def architecture_for(model_type: str) -> str:
    """GGUF's name for a model type. Most that have no entry keep their name."""
    gguf = by_model_type(model_type).gguf
    return gguf.architecture if gguf else model_type


def model_type_for(architecture: str) -> str:
    """The model type for a GGUF architecture, or the architecture's own name where it does not tell.

    >>> model_type_for("gemma3"), architecture_for("mistral")
    ('gemma3_text', 'llama')
    """
    family = by_architecture(architecture)
    return family.model_types[0] if family.gguf and family.gguf.tells_model_type else architecture
