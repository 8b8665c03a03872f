import numpy as np
import pytest

import workbench as wb
from tests.models.diagnosing import assert_same, causes, partly_repaired, repaired, store
from tests.models.shapes import arrays, llama, renamed

CONFIG = {"num_attention_heads": 4, "hidden_size": 32, "intermediate_size": 88, "num_hidden_layers": 2}


def changed(*parts, shape, layers=(0, 1)):
    return llama() | {f"model.layers.{n}.{part}.weight": shape for n in layers for part in parts}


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
    assert_same(partly_repaired(diagnosis), model)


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
    assert len(page) < 20_000 and "&lt;b&gt;.layers" in page and "<b>.layers" not in page


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wb.diagnose(), "Give a checkpoint"),
        (lambda: wb.diagnose({"w": np.ones(2)}), "no config.json"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"w": (-1,)}), "tuples of sizes"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"w": (2,)}).repair(["guess"]), "pad, crop"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"w": (2,)}).repair(layout="mixed"), "concatenated"),
        (lambda: wb.diagnose({"w": np.ones(2)}, {"model_type": "llama", "num_hidden_layers": 10**9}), "limit"),
        (lambda: wb.diagnose(error="CUDA out of memory"), "names no missing"),
        (lambda: wb.diagnose(error="w.{0...999999999} | MISSING |"), "limit"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call()
