"""What gemma.cpp gained after 2025. The files are laid out here from its source, since no such build was at hand."""

import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.formats.suite import outcomes_of_corruption, writer_to
from tests.formats.test_sbs import container, toc_line
from workbench.formats.sbs.hf_config import to_hf

LOCAL, GLOBAL = 8, 64


def record(*fields):
    """Floats are float32, integers one word each, and bytes go in as they are."""
    parts = (
        item if isinstance(item, bytes) else struct.pack("<f" if type(item) is float else "<i", item) for item in fields
    )
    body = b"".join(parts)
    return struct.pack("<I", len(body) // 4) + body


def layer(head_dim=16, mlp=48, kind=0, later=(1, 4, 2, 8, -1)):
    """Gemma 4's: a norm on the values, 2 of 4 experts, 8 values of embedding for the layer, and its own keys."""
    deepseek = (0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 0.0, 1.0, 0, 0)
    return record(32, 0, mlp, 4, 2, head_dim, 0, 0, 0, 1, 1, kind, 0, 8, 1, *later, *deepseek)


def config_blob(model_id, layers, tower=(), rope_theta=1e4, ple_dim=8):
    windows = [LOCAL, *[GLOBAL] * (len(layers) - 1)]
    vit = record(32, 90, 0, 16, 896, len(tower), *tower, 3)
    head = (1, record(b"Next"), model_id, 0, 1, len(layers), 32, 64, GLOBAL, 0, 0.0, 0.0, 0, 0, 2)
    tail = (1, 1.0, ple_dim, 0, rope_theta, 0.0, 0, 1.0, 32.0, 1.0, 20, 1e-6, 0, 0, 0)
    return record(*head, len(layers), *layers, len(windows), *windows, 1, vit, 1, 1, 106, 0, *tail)


def opened(path, config, tensors):
    toc = b"".join(toc_line(name, dtype, shape, scale) for name, (dtype, shape, scale, _) in tensors.items())
    path.write_bytes(container({name: spec[-1] for name, spec in tensors.items()} | {"config": config, "toc": toc}, 2))
    return wb.open(path)


def plain(*names):
    return {name: ("float32", (64, 32), 1.0, np.full((64, 32), 0.5, "<f4").tobytes()) for name in names}


@pytest.fixture
def gemma4(tmp_path):
    layers = [layer(), layer(head_dim=32), layer(head_dim=32, mlp=96, later=(1, 4, 2, 8, 1))]
    experts = [f"linear_w_{number}_{expert}" for number in range(3) for expert in range(4)]
    dense = [f"{name}_{number}" for name in ("linear_w", "ple_gate", "moe_router", "qkv_ein") for number in range(3)]
    tensors = plain("c_embedding", "ple_embeddings", *dense, *experts)
    return opened(tmp_path / "m.sbs", config_blob(24, layers, [layer(kind=3)]), tensors)


def test_gemma_4_opens_with_its_config(gemma4):
    expected = {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "sliding_window": LOCAL,
        "head_dim": 16,
        "global_head_dim": 32,
        "query_pre_attn_scalar": 1,
        "hidden_size_per_layer_input": 8,
        "num_kv_shared_layers": 1,
        "use_double_wide_mlp": True,
        "num_experts": 4,
        "top_k_experts": 2,
    }
    assert gemma4.config["model_type"] == "gemma4" and gemma4.config["vision_config"]["patch_size"] == 16
    assert expected.items() <= gemma4.config["text_config"].items()
    assert set(gemma4.check()["severity"]) == {"note"} and set(gemma4.stats()["mean"]) == {0.5}
    assert gemma4.table.loc[["ple_gate_2", "linear_w_1_3"], "layer"].tolist() == [2, 1]
    assert "gemma4" in gemma4._repr_html_()


def test_gemma_4_is_compared_by_its_own_names_and_not_converted(gemma4):
    assert wb.diff(gemma4.to_numpy(), gemma4).same
    for call in (wb.gemma.plan, wb.gemma.config, wb.gemma.index, lambda store: wb.gemma.plan(store, "Gemma3_1B")):
        with pytest.raises(wb.WorkbenchError, match="gained after 2025"):
            call(gemma4)


@pytest.mark.parametrize(
    ("model_id", "model_type", "tied"), [(27, "qwen3", False), (29, "qwen3", True), (77, "Next", True)]
)
def test_other_models(tmp_path, model_id, model_type, tied):
    store = opened(tmp_path / "m.sbs", config_blob(model_id, [layer()]), plain("c_embedding"))
    assert (store.config["model_type"], store.config["tie_word_embeddings"]) == (model_type, tied)


def test_a_later_setting_of_gemma_3_is_not_dropped(tmp_path):
    blob = config_blob(15, [layer(later=(0, 0, 0, 0, -1))], rope_theta=5e4, ple_dim=0)
    with pytest.raises(wb.WorkbenchError, match="gained after 2025"):
        wb.gemma.plan(opened(tmp_path / "m.sbs", blob, plain("c_embedding")))


@pytest.mark.parametrize("name", ["Q4_0", "MXFP4"])
def test_four_bit_blocks_are_ggml_s_but_for_their_scale(tmp_path, name):
    kind = gguf.GGMLQuantizationType[name]
    blocks = gguf.quants.quantize(np.random.default_rng(0).normal(size=(7, 32)), kind)
    if name == "Q4_0":
        scales = blocks[:, :2].copy().view("<f2").astype(ml_dtypes.bfloat16)
        blocks[:, :2] = scales.astype("<f2").view("u1")
    expected = gguf.quants.dequantize(blocks, kind).reshape(-1)[:200].reshape(5, 40) * 3
    if name == "Q4_0":
        blocks[:, :2] = scales.view("u1")
    tensors = {"w": (f"sbs_{name.lower()}", (5, 40), 3.0, blocks.tobytes())}  # blocks run across rows
    store = opened(tmp_path / "m.sbs", config_blob(24, [layer()]), tensors)
    assert store.table.loc["w", "bytes"] == blocks.size
    np.testing.assert_array_equal(store["w"].numpy(), expected)
    np.testing.assert_array_equal(store["w"][1:4, 20:39], expected[1:4, 20:39])


@pytest.mark.parametrize("part", ["config", "toc"])
def test_a_corrupt_config_or_toc_gives_a_store_or_our_error(tmp_path, part):
    rng, write = np.random.default_rng(0), writer_to(tmp_path / "m.sbs")
    blobs = {
        "q": rng.bytes(7 * 18),
        "m": rng.bytes(7 * 17),
        "config": config_blob(24, [layer(), layer(head_dim=32)], [layer(kind=3)]),
        "toc": toc_line("q", "sbs_q4_0", (5, 40), 3.0) + toc_line("m", "sbs_mxfp4", (5, 40)),
    }
    outcomes = outcomes_of_corruption(blobs[part], lambda data: write(container(blobs | {part: data}, 2)))
    assert outcomes == ({True} if part == "config" else {True, False})  # the values need no config


@pytest.mark.parametrize(("size", "model_id"), [("4B", 20), ("12B", 21), ("27B", 22)])
def test_text_only_gemma_3_has_ids_of_its_own(size, model_id):
    text = wb.gemma.config(f"Gemma3_{size}").without_vit()
    assert (text.name, text.model_id, text.use_global_timescale) == (f"Gemma3_{size}_LM", model_id, True)
    assert text == wb.gemma.config(f"gemma3-{size.lower()}-lm") == wb.gemma.config(to_hf(text))


@pytest.mark.parametrize(("dialect", "model_id"), [(None, 20), ("current", 14), ("early", 14)])
def test_a_named_dialect_gets_an_id_that_its_loaders_know(tmp_path, dialect, model_id):
    sizes = {"num_layers": 1, "model_dim": 8, "ff_hidden_dim": 8, "qkv_dim": 4, "vocab_size": 8, "wrapping": "pt"}
    config = wb.gemma.config("Gemma3_4B_LM").replace(**sizes)
    weights = {entry.key: np.ones(entry.matrix_shape, np.float32) for entry in wb.gemma.index(config, layer="all")}
    plan = wb.gemma.plan(weights, config, dialect=dialect)
    notes = " ".join(plan.findings["message"])
    assert ("aborts" in notes, "chat turns" in notes) == (dialect is None, dialect == "current")
    saved = plan.save(tmp_path / "m.sbs", tokenizer=False)
    assert wb.gemma.config(saved).model_id == model_id == wb.gemma.plan(saved).config.model_id
