import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.measures.reference import assert_rows
from workbench.core.errors import ArgumentError, WorkbenchWarning


def effective_matrix(module, width):
    """(out, in), by running the live module, so that nothing is assumed of how it stores its weight."""
    torch = needs.package("torch")
    with torch.no_grad():
        module = module.double()
        return (module(torch.eye(width).double()) - module(torch.zeros(1, width).double())).T.numpy().round(12)


def assert_heads(table, name, projection, matrix, count):
    found = table.loc[(name, projection)]
    assert found.index.tolist() == list(range(count))
    heads = np.split(matrix, count, axis=1 if projection == "o" else 0)
    np.testing.assert_allclose(found["norm"], [np.linalg.norm(head) for head in heads], rtol=1e-6)
    np.testing.assert_allclose(found["max"], [head.max() for head in heads], rtol=1e-6)


def one_layer(repo, class_name):
    """A Hub model's store and its live first layer."""
    transformers, folder = needs.package("transformers"), needs.hub_model(repo)
    model = getattr(transformers, class_name).from_pretrained(folder, num_hidden_layers=1)
    return wb.open(folder).select("*.0.*").stats(by="head"), model


def test_smollm2_has_grouped_queries():
    table, model = one_layer("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaModel")
    for projection, count in {"q": 9, "k": 3, "v": 3, "o": 9}.items():
        matrix = effective_matrix(getattr(model.layers[0].self_attn, f"{projection}_proj"), 576)
        assert_heads(table, f"model.layers.0.self_attn.{projection}_proj.weight", projection, matrix, count)


def test_gpt2_is_fused_and_transposed():
    table, model = one_layer("openai-community/gpt2", "GPT2Model")
    attention = model.h[0].attn
    for projection, matrix in zip("qkv", np.split(effective_matrix(attention.c_attn, 768), 3), strict=True):
        assert_heads(table, "h.0.attn.c_attn.weight", projection, matrix, 12)
    assert_heads(table, "h.0.attn.c_proj.weight", "o", effective_matrix(attention.c_proj, 768), 12)
    assert_rows(table.loc["h.0.attn.c_attn.bias"], attention.c_attn.bias.detach().numpy().reshape(36, 64))
    assert table.index.unique("name").str.contains("mlp|c_proj.bias").sum() == 0


def test_bert():
    table, model = one_layer("google-bert/bert-base-uncased", "BertModel")
    for projection, path in {"q": "self.query", "k": "self.key", "v": "self.value", "o": "output.dense"}.items():
        matrix = effective_matrix(model.encoder.layer[0].attention.get_submodule(path), 768)
        assert_heads(table, f"bert.encoder.layer.0.attention.{path}.weight", projection, matrix, 12)


def test_falcon_interleaves_by_group():
    """With only the rows that we call value head 1 left, only the query heads that share it give anything."""
    transformers, torch = needs.package("transformers"), needs.package("torch")
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "num_kv_heads": 2, "num_hidden_layers": 1, "vocab_size": 16}
    model = transformers.FalconModel(transformers.FalconConfig(**sizes, new_decoder_architecture=True))
    attention, live_heads = model.h[0].self_attention, []
    attention.dense.register_forward_pre_hook(lambda _, inputs: live_heads.append(inputs[0].view(6, 4).any(dim=1)))
    with torch.no_grad():
        attention.query_key_value.weight[:-4] = 0
        model(torch.tensor([[1]]))
    table = wb.open(model).stats(by="head").loc["h.0.self_attention.query_key_value.weight"]
    assert live_heads[0].tolist() == [False] * 3 + [True] * 3
    assert table.index[table["norm"] > 0].tolist() == [("v", 1)]
    with torch.no_grad():
        attention.query_key_value.weight.copy_(torch.arange(10.0).repeat_interleave(4)[:, None])
    table = wb.open(model).stats(by="head").loc["h.0.self_attention.query_key_value.weight"]
    assert table["mean"].tolist() == [0, 1, 2, 5, 6, 7, 3, 8, 4, 9]


def test_a_gguf_has_the_heads_of_its_source(tmp_path):
    store = wb.example()
    ours = store.select("*.2.*").stats(by="head")
    theirs = store.save(tmp_path / "model.gguf").select("blk.2.*").stats(by="head")
    np.testing.assert_allclose(theirs["norm"].droplevel(0).sort_index(), ours["norm"].droplevel(0).sort_index(), 1e-6)
    assert set(theirs["layer"]) == {2}


def test_flax_gives_heads_an_axis():
    kernel = np.random.default_rng(0).standard_normal((6, 3, 2))
    store = wb.open({"attn/query/kernel": kernel, "attn/query/bias": kernel[0], "attn/out/kernel": kernel.T})
    expected = [*kernel.T, *kernel[0], *kernel.swapaxes(0, 1)]
    assert_rows(store.stats(by="head"), expected)


def test_heads_are_never_guessed():
    store = wb.open({"h.0.attn.q_proj.weight": np.ones((8, 8)), "h.0.attn.k_proj.weight": np.ones((4, 8))})
    with pytest.raises(ArgumentError, match=r"with_config\(num_attention_heads"):
        store.stats(by="head")
    with pytest.warns(WorkbenchWarning, match="k_proj.*4 entries, which are not the config's 2 heads of size 4"):
        assert len(store.with_config(num_attention_heads=2, hidden_size=8).stats(by="head")) == 2
    assert len(store.with_config(num_attention_heads=2, num_key_value_heads=1).stats(by="head")) == 3
    for name, message in {"attn.c_attn.weight": "which axis", "attn.query_key_value.weight": "order of q"}.items():
        with pytest.raises(ArgumentError, match=message):
            wb.open({name: np.ones((12, 4))}).with_config(n_head=2).stats(by="head")


def test_experts_apart_and_stacked():
    stack = np.random.default_rng(1).standard_normal((11, 4, 6), np.float32)
    stack[3, 0, 0], stack[4] = np.nan, 0
    apart = {f"layers.{layer}.mlp.experts.{n}.w1.weight": stack[n] for layer in (0, 1) for n in range(11)}
    others = {"layers.0.mlp.shared_experts.w1.weight": stack[0], "layers.0.mlp.gate.weight": stack[:, 0]}
    stacks = {"blk.0.ffn_up_exps.weight": stack, "layers.2.mlp.experts.down_proj_bias": stack[:, 0]}
    table = wb.open(apart | others | stacks).stats(by="expert")
    assert_rows(table, [*stack, *stack, *stack, *stack[:, 0]])
    assert table.index.get_level_values("expert").tolist() == 4 * list(range(11))
    assert table.loc[("layers.1.mlp.experts.10.w1.weight", 10), "layer"] == 1


@pytest.mark.parametrize(("by", "message"), [("head", "q_proj"), ("expert", "ffn_up_exps"), (0, r"stats\(by=axis\)")])
def test_nothing_to_group_by(by, message):
    with pytest.raises(ArgumentError, match=message):
        wb.open({"w": np.ones((2, 2))}).stats(by=by)


def test_projections_under_an_adapter_keep_their_heads():
    store = wb.example().select("*.0.self_attn.*")
    wrapped = store.rename({name: name.replace(".weight", ".base_layer.weight") for name in list(store)[1:]})
    np.testing.assert_array_equal(wrapped.stats(by="head")["norm"], store.stats(by="head")["norm"])


@pytest.mark.parametrize(("by", "module"), [("head", "self_attn.q_proj"), ("expert", "mlp.experts.0.up_proj")])
def test_codes_are_not_measured_without_their_scales(by, module):
    codes, scales = np.ones((4, 8), ml_dtypes.float8_e4m3fn), np.arange(1, 5, dtype=np.float32)[:, None]
    arrays = {f"layers.0.{module}.weight": codes, f"layers.0.{module}.weight_scale": scales}
    store = wb.open(arrays).with_config(num_attention_heads=2)
    with pytest.raises(ArgumentError, match=rf'dequantize\(\).stats\(by="{by}"\)'):
        store.stats(by=by)
    assert store.dequantize().stats(by=by)["max"].iloc[-1] == 4


def test_heads_of_biases_alone_come_with_a_warning():
    arrays = {"layer.0.attention.self.query.bias": np.ones(4), "onnx::MatMul_787": np.ones((4, 4))}
    store = wb.open(arrays).with_config(num_attention_heads=2)
    with pytest.warns(WorkbenchWarning, match="Only biases"):
        assert len(store.stats(by="head")) == 2


def test_a_fused_projection_that_does_not_fit_is_told_the_configs_own_counts():
    store = wb.open({"attn.qkv.weight": np.ones((10, 8))}).with_config(num_attention_heads=2, hidden_size=8)
    with pytest.raises(ArgumentError, match="2 query, 2 key and 2 value heads of size 4"):
        store.stats(by="head")
