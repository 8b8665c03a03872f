import warnings

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.builders.diagnosing import assert_same, causes, partly_repaired, repaired, store
from tests.builders.shapes import arrays, llama, renamed

CONFIG = {"num_attention_heads": 4, "hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 2}


def changed(*parts, shape, layers=(0, 1), base=None):
    return (llama() if base is None else base) | {
        f"model.layers.{n}.{part}.weight": shape for n in layers for part in parts
    }


def fused(shapes):
    model = store(shapes).concat([f"*.{part}_proj.weight" for part in "qkv"], "*.qkv_proj.weight")
    return dict(model.table["shape"])


@pytest.mark.parametrize(
    ("found", "answer"),
    [
        (llama(), set()),
        (llama(layers=4), {("number of layers", "fix_config")}),
        (llama(layers=1), {("number of layers", "fix_config")}),
        (dict(list(llama().items())[:10]) | {"lm_head.weight": (100, 32)}, {("number of layers", "data_missing")}),
        (llama(hidden=64), {("hidden width", "fix_config")}),
        (llama(mlp=64), {("MLP width", "fix_config")}),
        (llama(head_size=16), {("attention heads or head size", "fix_config")}),
        (
            llama(hidden=48, mlp=64, vocab=103),
            {(c, "fix_config") for c in ("hidden width", "MLP width", "vocabulary grown")},
        ),
        (llama(heads=2, kv_heads=1, head_size=8, mlp=44), {("tensor-parallel slice", "data_missing")}),
        ({n: (-(-s[0] // 3), *s[1:]) for n, s in llama().items()}, {("FSDP slice", "data_missing")}),
        (fused(llama(kv_heads=1)), {("fused q/k/v", "convert"), ("key/value heads", "fix_config")}),
        (
            fused(llama(heads=2, kv_heads=1, head_size=8, mlp=44)),
            {("fused q/k/v", "convert"), ("tensor-parallel slice", "data_missing")},
        ),
        (renamed(llama(mlp=64), ("", "net.")), {("prefix", "convert"), ("MLP width", "fix_config")}),
        (llama() | {f"model.layers.{n}.self_attn.q_proj.bias": (32,) for n in (0, 1)}, {("biases", "fix_config")}),
        (llama() | {"score.weight": (2, 32)}, {("unused head", "convert")}),
        (renamed(llama(), ("gate_proj", "w1"), ("up_proj", "w3")), {("perhaps renamed", "unknown")}),
        (
            renamed(llama(), ("input_layernorm", "self_attn.q_norm")) | changed("post_mlp_norm", shape=(32,), base={}),
            {("perhaps renamed", "unknown"), ("not in the model", "unknown")},
        ),
        # No config value touches only these.
        (changed("self_attn.k_proj", shape=(8, 32)), {("unknown", "unknown")}),
        (changed("self_attn.k_proj", "self_attn.v_proj", shape=(8, 32), layers=[1]), {("unknown", "unknown")}),
        (changed("mlp.up_proj", shape=(50, 32)), {("unknown", "unknown")}),
        (changed("mlp.up_proj", shape=(44, 64)), {("unknown", "unknown")}),
        (llama() | {"model.norm.weight": (31,)}, {("unknown", "unknown")}),
        (llama() | {"lm_head.weight": (90, 32)}, {("unknown", "unknown")}),
        ({"conv.weight": (3, 3)}, {("unknown", "unknown")}),
    ],
)
def test_causes(found, answer):
    diagnosis = wb.diagnose(store(found), store(llama(), **CONFIG))
    assert causes(diagnosis) == answer
    assert len(diagnosis._repr_html_()) < 100_000


def test_a_training_checkpoint_is_unpacked():
    model = arrays(llama())
    found = {"state_dict": model, "ema": arrays(llama(), 1), "optimizer": {"state": {"0": np.ones(3)}}, "epoch": 3}
    diagnosis = wb.diagnose(found, llama())
    assert causes(diagnosis) == {("nested", "convert"), ("second copy", "harmless"), ("training state", "harmless")}
    assert_same(repaired(diagnosis, found), model)


def test_a_sequential_is_renumbered():
    model = arrays({"net.0.weight": (8, 4), "net.1.weight": (6, 8), "net.2.weight": (2, 6)})
    found = renamed(model, ("net.2", "net.4"), ("net.1", "net.2"))
    assert_same(repaired(wb.diagnose(found, model), found), model)


def test_a_flax_tree_is_converted_with_its_square_kernels():
    model = arrays({"conv.weight": (8, 3, 3, 3), "layers.0.dense.weight": (8, 8), "layers.0.norm.weight": (8,)})
    conv, dense, norm = model.values()
    layer = {"dense": {"kernel": dense.T}, "norm": {"scale": norm}}
    found = {"params": {"conv": {"kernel": conv.transpose(2, 3, 1, 0)}, "layers_0": layer}}
    assert_same(repaired(wb.diagnose(found, model), found), model)


def test_square_matrices_are_left_open_when_the_evidence_is_mixed():
    model = arrays(llama())
    turned = ("k_proj", "up_proj", "gate_proj", "down_proj")
    found = {name: values.T if name.split(".")[-2] in turned else values for name, values in model.items()}
    diagnosis = wb.diagnose(found, model)
    assert causes(diagnosis) == {("transposed", "convert"), ("perhaps transposed", "unknown")}
    assert_same(diagnosis.repair("keep_square"), model)


@pytest.mark.parametrize("reverse", [False, True])
def test_experts_are_stacked_and_fused_in_a_few_lines(reverse):
    sizes = {"gate_proj": (6, 4), "up_proj": (6, 4), "down_proj": (4, 6)}
    apart = arrays({f"layers.{n}.experts.{e}.{p}.weight": sizes[p] for n in (0, 1) for e in range(12) for p in sizes})
    together = {}
    for n in (0, 1):
        gate, up, down = (np.stack([apart[f"layers.{n}.experts.{e}.{p}.weight"] for e in range(12)]) for p in sizes)
        together |= {f"layers.{n}.experts.gate_up_proj": np.hstack([gate, up]), f"layers.{n}.experts.down_proj": down}
    found, model = (together, apart) if reverse else (apart, together)
    diagnosis = wb.diagnose(found, model)
    assert causes(diagnosis) == {("stacked experts", "convert"), ("fused gate/up", "convert")}
    assert_same(repaired(diagnosis, found, layout="concatenated"), model)
    assert diagnosis.code(layout="concatenated").count("\n") < 12


def test_a_missing_shard_is_lost_data(tmp_path):
    wb.open(arrays(llama())).save(tmp_path / "m" / "model.safetensors", max_shard_size=40_000)
    next((tmp_path / "m").glob("model-00002-*")).unlink()
    with pytest.warns(wb.WorkbenchWarning):
        assert causes(wb.diagnose(tmp_path / "m", llama())) == {("lost values", "data_missing")}


def test_many_tensors_make_few_causes_and_a_small_display():
    model = {
        f"layers.{n}.experts.{e}.{p}.weight": (2, 3) for n in range(10) for e in range(100) for p in ("up", "down")
    }
    diagnosis = wb.diagnose({f"<b>.{name}": np.ones((3, 2)) for name in model}, model)
    assert set(diagnosis.table["cause"]) == {"prefix + transposed"}
    page = diagnosis._repr_html_()
    assert len(page) < 20_000 and "&lt;b&gt;.<i></i>layers" in page and "<b>." not in page


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.diagnose(), "Give a checkpoint"),
        (lambda: wb.diagnose({"w": np.ones(2)}), "no config of its own"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"w": (-1,)}), "tuples of sizes"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"w": (2,)}).repair(["guess"]), "pad, crop"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"w": (2,)}).repair(layout="mixed"), "concatenated"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"model_type": "llama", "num_hidden_layers": 10**9}), "limit"),
        (lambda: wb.diagnose(error=" \n"), "is empty"),
        (lambda: wb.diagnose(error="w.{0...999999999} | MISSING |"), "limit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()


def test_a_packed_checkpoint_is_dequantised_with_its_scales():
    codes, scales = np.arange(8, dtype=np.int8).reshape(2, 4), np.array([[0.5], [2]], np.float32)
    found = {"module.fc.weight": codes, "module.fc.weight_scale": scales}
    assert len(partly_repaired(wb.diagnose(found, {"fc.weight": (2, 4)}))) == 2  # several schemes look like this
    found = {"module.fc.weight": codes.astype(ml_dtypes.float8_e4m3fn), "module.fc.weight_scale": scales}
    diagnosis = wb.diagnose(found, {"fc.weight": (2, 4)})
    assert causes(diagnosis) == {("packed quantisation", "fix_config"), ("prefix", "convert")}
    assert_same(repaired(diagnosis, found), {"fc.weight": codes * scales})
    assert causes(wb.diagnose(found, found)) == set()
    assert causes(wb.diagnose({"module.fc.weight": codes * scales}, found)) == {("packed quantisation", "fix_config")}


def test_layers_are_stacked_for_a_model_that_scans_them():
    found = arrays({f"layers.{n}.{part}": (4, 2) for n in range(11) for part in ("a.weight", "b.weight")})
    model = {f"layers.{p}": np.stack([found[f"layers.{n}.{p}"] for n in range(11)]) for p in ("a.weight", "b.weight")}
    assert_same(repaired(wb.diagnose(found, model), found), model)


def test_torchs_own_attention_has_a_known_layout():
    model = arrays(
        {f"attn.{p}_proj.{leaf}": shape for p in "qkv" for leaf, shape in (("weight", (4, 4)), ("bias", (4,)))}
    )
    found = {
        f"attn.in_proj_{leaf}": np.concatenate([model[f"attn.{p}_proj.{leaf}"] for p in "qkv"])
        for leaf in ("weight", "bias")
    }
    assert_same(repaired(wb.diagnose(found, model), found), model)
    assert_same(repaired(wb.diagnose(model, found), model), found)


def test_metas_names_come_with_another_row_order():
    model = arrays({"model.layers.0.self_attn.q_proj.weight": (8, 3), "model.embed_tokens.weight": (5, 3)})
    query, table = model.values()
    found = {"layers.0.attention.wq.weight": query[[0, 2, 1, 3, 4, 6, 5, 7]], "tok_embeddings.weight": table}
    assert_same(repaired(wb.diagnose(found, store(model, num_attention_heads=2)), found), model)
    assert set(partly_repaired(wb.diagnose(found, model))) == set(found)


def test_gemmas_norms_lose_the_one_that_gguf_added():
    found = store({"blk.0.attn_norm.weight": np.full(4, 1.5, np.float32)}, model_type="gemma2")
    model = {"model.layers.0.input_layernorm.weight": np.full(4, 0.5, np.float32)}
    assert_same(repaired(wb.diagnose(found, model), found), model)


@given(st.data())
def test_whatever_is_wrong_every_misfit_is_listed_and_the_repair_runs(data):
    model = llama(layers=1)
    names = st.sampled_from(
        [*model, "x.weight", "model.layers.1.mlp.up_proj.weight", "model.layers.mlp.up_proj.weight"]
    )
    shapes = st.lists(st.sampled_from([0, 1, 2, 16, 32, 88]), max_size=3).map(tuple)
    found = model | data.draw(st.dictionaries(names, shapes, max_size=5))
    found = {name: np.zeros(shape) for name, shape in found.items() if data.draw(st.integers(0, 9))}
    diagnosis = wb.diagnose(found, model)
    assert {name for name, values in found.items() if values.shape != model.get(name)} <= set(diagnosis.table.index)
    assert repr(diagnosis) and diagnosis._repr_html_()
    with warnings.catch_warnings(action="ignore"):
        fixed = diagnosis.repair()
    if diagnosis.unrepaired().empty:
        assert dict(fixed.table["shape"]) == model


def test_a_star_in_a_name_is_no_layer_number():
    assert causes(wb.diagnose({"a*.x.w": (2,)}, {"b.y.bias": (3,)})) == {("unknown", "unknown")}


def test_a_module_that_moved_by_a_stage_is_renumbered():
    def stages(first):
        blocks = {f"layers.{n}.blocks.0.weight": (4 << n, 4 << n) for n in range(3)}
        return blocks | {f"layers.{n + first}.downsample.weight": (8 << n, 4 << n) for n in range(2)}

    model = arrays(stages(1))
    found = renamed(model, ("1.downsample", "0.downsample"), ("2.downsample", "1.downsample"), ("", "module."))
    assert_same(repaired(wb.diagnose(found, model), found), model)


def test_graph_constants_are_dropped_and_not_renamed():
    model = arrays({"fc.weight": (2, 3), "fc.bias": (2,)})
    constants = {"/fc/Constant_output_0": np.ones(1), "/Constant_1_output_0": np.ones(2)}
    diagnosis = wb.diagnose(model | constants, model)
    assert causes(diagnosis) == {("graph constant", "harmless")}
    assert_same(diagnosis.repair(), model)
    folded = constants | {"fc.bias": model["fc.bias"], "onnx::MatMul_12": model["fc.weight"].T}
    assert causes(wb.diagnose(folded, model)) == {("graph constant", "harmless"), ("unnamed by export", "unknown")}


def test_a_renaming_that_pairs_nothing_is_no_cause():
    diagnosis = wb.diagnose({"a.weight": (2, 3), "odd/thing": (7,)}, {"a.weight": (2, 3), "b.weight": (4, 4)})
    assert causes(diagnosis) == {("unknown", "unknown")} and diagnosis.code() == "fixed = store"


def test_an_index_from_another_save_is_named_with_the_set_that_is_there(tmp_path):
    weights = wb.open(arrays(llama()))
    weights.save(tmp_path / "old" / "model.safetensors", max_shard_size=40_000)
    weights.save(tmp_path / "new" / "model.safetensors", max_shard_size=80_000)
    index = "model.safetensors.index.json"
    (tmp_path / "new" / index).write_bytes((tmp_path / "old" / index).read_bytes())
    with pytest.raises(wb.WorkbenchError, match=r"index\.json is stale.*all of model-\*-of-00002\.safetensors"):
        wb.open(tmp_path / "new")
    assert wb.diagnose(tmp_path / "new" / "model-*-of-00002.safetensors", llama()).fits
    shard = next((tmp_path / "old").glob("model-00001-*"))
    shard.rename(tmp_path / "new" / shard.name)
    with pytest.warns(wb.WorkbenchWarning):
        assert causes(wb.diagnose(tmp_path / "new", llama())) == {("stale index", "convert")}


def test_an_optimiser_s_slots_in_the_model_are_no_new_head():
    weights = {"body/kernel": np.ones((3, 4), np.float32), "head/kernel": np.ones((4, 2), np.float32)}
    whole = weights | {f"optimizer/Adam/m/{name}": array for name, array in weights.items()}
    assert causes(wb.diagnose(weights, whole)) == {("no optimiser state", "data_missing")}
