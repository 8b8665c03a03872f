"""Each family's entry, against the gguf package and the family's own code in transformers."""

from collections import Counter

import gguf
import numpy as np
import pytest

import workbench as wb
from tests import needs
from workbench.models import families, gguf_names
from workbench.models.axes import axis_labels
from workbench.models.config import stated_heads
from workbench.models.families import FAMILIES
from workbench.models.family import Family, Gguf, Order
from workbench.models.roles import Role, role_of

TINY = {
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "num_hidden_layers": 1,
    "intermediate_size": 24,
    "moe_intermediate_size": 12,
    "vocab_size": 50,
    "max_position_embeddings": 20,
    "num_local_experts": 3,
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny(model_type, **settings):
    transformers = needs.package("transformers")
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"needs a transformers that has {model_type}")
    config_class = transformers.CONFIG_MAPPING[model_type]
    usual = config_class()
    sizes = {key: size for key, size in TINY.items() if usual.attribute_map.get(key, key) in vars(usual)}
    return transformers.AutoModel.from_config(config_class(**sizes | settings), attn_implementation="eager").eval()


def test_a_model_type_has_one_entry():
    assert max(Counter(model_type for family in FAMILIES for model_type in family.model_types).values()) == 1


def test_entries_have_ggufs_own_names():
    modules = {name.rpartition(".")[2] for name in gguf.TENSOR_NAMES.values()}
    for family in FAMILIES:
        if family.gguf:
            assert family.gguf.architecture in gguf.MODEL_ARCH_NAMES.values()
            assert family.gguf.known_modules <= modules
            first = families.by_architecture(family.gguf.architecture)  # a file cannot tell the two apart
            assert (first.gguf, first.norms_add_one) == (family.gguf, family.norms_add_one)


@pytest.mark.parametrize("model_type", [None, 3, ["llama"], {}, "", "Llama"])
def test_an_odd_model_type_has_no_family(model_type):
    assert families.family_of({"model_type": model_type}) is families.UNKNOWN


def test_a_multimodal_model_goes_by_its_language_model():
    assert families.family_of({"model_type": "llava", "text_config": {"model_type": "qwen2"}}).name == "qwen2"


def test_one_entry_teaches_a_family_to_lora(monkeypatch, tmp_path):
    factors = {"A": np.eye(2, 8, dtype="f4"), "B": np.arange(16, dtype="f4").reshape(8, 2)}
    adapter = wb.lora.open({f"model.layers.0.self_attn.q_proj.lora_{key}.weight": f for key, f in factors.items()}, 1)
    config = {"model_type": "novel", "num_attention_heads": 2}
    with pytest.raises(wb.WorkbenchError, match="novel"):
        adapter.save(tmp_path / "a.gguf", base=config)
    entry = Family(("novel",), gguf=Gguf("orion", frozenset({"attn_q"}), permutes_q_and_k=True))
    monkeypatch.setattr(families, "FAMILIES", (*FAMILIES, entry))
    saved = adapter.save(tmp_path / "a.gguf", base=config)
    assert saved.store.config["model_type"] == "novel"
    assert saved.store["blk.0.attn_q.weight.lora_b"].numpy()[:, 0].tolist() == [0, 4, 2, 6, 8, 12, 10, 14]


def test_defaults_are_those_of_transformers():
    transformers = needs.package("transformers")
    for family in FAMILIES:
        if family.defaults and family.model_types[0] in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.for_model(family.model_types[0])
            rope = getattr(config, "rope_parameters", {})
            config.rope_theta = rope.get("full_attention", rope).get("rope_theta")
            config.partial_rotary_factor = rope.get("partial_rotary_factor")
            assert {key: getattr(config, key) for key in family.defaults} == family.defaults


def test_periods_are_those_of_transformers():
    transformers = needs.package("transformers")
    for family in FAMILIES:
        period = family.window_period or family.linear_period or family.no_rope_period
        if period and family.model_types[0] in transformers.CONFIG_MAPPING:
            config = transformers.AutoConfig.for_model(family.model_types[0], num_hidden_layers=60)
            usual = "sliding_attention" if family.window_period else "linear_attention"
            found = config.no_rope_layers if family.no_rope_period else [kind == usual for kind in config.layer_types]
            odd = 0 if family.name == "modernbert" else period - 1
            assert list(map(bool, found)) == [layer % period != odd for layer in range(60)], family.name


def value_rows(order, heads):
    group = heads.queries // heads.key_values
    if order is Order.CONCATENATED:
        parts = ["q"] * heads.queries + ["k"] * heads.key_values + ["v"] * heads.key_values
    else:
        parts = (["q"] * group + ["k", "v"]) * heads.key_values
    return np.repeat(np.array(parts) == "v", heads.size)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {}) for name in ("gpt2", "openai-gpt", "imagegpt", "phi3", "gpt_neox", "bloom", "persimmon", "mpt")),
        ("modernbert", {}),
        ("gpt_bigcode", {"multi_query": True}),
        ("gpt_bigcode", {"multi_query": False}),
        ("falcon", {"multi_query": True}),
        ("falcon", {"multi_query": False}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    ],
)
def test_fused_and_transposed_layouts_are_as_the_model_reads_them(model_type, settings):
    """With the rows that we take for v set to 1 for any input, every head must give 1."""
    torch, model = needs.package("torch"), tiny(model_type, **settings)
    config, family = model.config.to_dict(), families.by_model_type(model_type)
    modules = dict(model.named_modules())
    for name, module in modules.items():
        assert family.is_transposed(name) == (type(module).__name__ == "Conv1D"), name
    fused, output = (
        next(name for name in modules if role_of(name) is role) for role in (Role.QKV, Role.ATTENTION_OUTPUT)
    )
    is_value = torch.tensor(value_rows(family.order_of(fused), stated_heads(config)))
    seen = []
    modules[fused].register_forward_hook(lambda module, inputs, result: torch.where(is_value, 1, result))
    modules[output].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    model(input_ids=torch.tensor([[3, 4, 5]]))
    torch.testing.assert_close(seen[0], torch.ones_like(seen[0]))
    labels = axis_labels(f"{output}.weight", (32, 32), config)
    assert labels == (["4 heads × 8", "hidden"] if family.transposed else ["hidden", "4 heads × 8"])


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "gpt_oss", "llama4_text"])
def test_experts_are_named_as_transformers_saves_them(model_type, tmp_path):
    settings = {"intermediate_size_mlp": 24} if model_type == "llama4_text" else {}
    if model_type == "qwen2_moe":
        settings = {"shared_expert_intermediate_size": 8}
    tiny(model_type, **settings).save_pretrained(tmp_path)
    store, experts = wb.open(tmp_path), families.by_model_type(model_type).experts
    shapes = {name.partition(f"layers.0.{experts.path}.")[2]: store[name].shape for name in store.table.index}
    width = store.config.get("moe_intermediate_size", 24)
    if experts.stacked_transposed:
        assert shapes[experts.down] == (3, width, 32)
    else:
        found = [shapes[f"2.{module}.weight"] for module in (experts.gate, experts.up, experts.down)]
        assert found == [(width, 32), (width, 32), (32, width)]


@pytest.mark.parametrize(
    "model_type", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt2"]
)
def test_a_dense_models_names_go_to_gguf_and_back(model_type):
    model, architecture = tiny(model_type), families.architecture_for(model_type)
    names = [f"{model.base_model_prefix}.{name}" for name in model.state_dict()]
    there = gguf_names.gguf_names_of(names, architecture)
    assert [gguf_names.from_gguf_name(there[name], architecture) for name in names] == names
    assert all(gguf_names.is_layout_known(name, architecture) for name in there.values())
