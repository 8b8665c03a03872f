"""What a plan says and what it saves, on the tiny models that gemma.cpp's own code converted."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.builders.gemma import tokenizer_bytes

Q, DOWN, TABLE = (
    "model.layers.1.self_attn.q_proj.weight",
    "model.layers.0.mlp.down_proj.weight",
    "model.embed_tokens.weight",
)


def sample(name):
    return needs.sample(f"gemma/tiny_gemma{name}")


@pytest.fixture
def config():
    return wb.gemma.config(sample("2_sfp.sbs"))


@pytest.fixture
def weights():
    return wb.open(sample("2_hf.safetensors")).to_numpy()


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.sbs"


@pytest.mark.parametrize("generation", [2, 3])
@pytest.mark.parametrize("source", ["hf.safetensors", "flax.npz"])
def test_the_reference_file_byte_for_byte(out, generation, source):
    reference = sample(f"{generation}_sfp.sbs")
    wb.gemma.plan(sample(f"{generation}_{source}"), reference).save(out, "sfp", tokenizer=False)
    assert out.read_bytes() == reference.read_bytes()


def test_a_process_pool_writes_the_same_bytes(out, config):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        wb.gemma.plan(sample("2_flax.npz"), config).save(out, "sfp", False, executor=pool)
    assert out.read_bytes() == sample("2_sfp.sbs").read_bytes()


def test_a_legacy_file_is_brought_up_to_date(out, config):
    wb.gemma.plan(sample("2_legacy_v1.sbs"), config).save(out, tokenizer=False)
    assert out.read_bytes() == sample("2_sfp.sbs").read_bytes()


def test_gemma3_gets_the_global_timescale_and_an_id_that_follows_it(out):
    old = wb.open(sample("3_sfp.sbs"))
    assert not wb.gemma.config(old).use_global_timescale
    assert wb.gemma.config(wb.gemma.plan(old).save(out, tokenizer=False)).use_global_timescale
    assert (
        wb.gemma.plan(old, wb.gemma.config(old).replace(model_id=18, use_global_timescale=True)).config.model_id == 15
    )


def test_precision_is_kept_unless_asked(out, config, weights):
    def types(source, dtype=None, dialect=None):
        store = wb.gemma.plan(source, config, dialect=dialect).save(out, dtype, False, overwrite=True)
        return [store[name].dtype for name in ("linear_w_0", "c_final_norm")] + [wb.gemma.config(store).weight]

    half = wb.open(sample("2_hf.safetensors"))
    mixed = half.to_numpy(raw=True) | {"model.norm.weight": weights["model.norm.weight"]}
    assert types(half) == types(half, dialect="early") == types(weights, "bf16") == ["bfloat16"] * 3
    assert types(weights) == types(half.cast("float16")) == types(half, np.float32) == ["float32"] * 3
    assert types(mixed) == ["bfloat16", "float32", "bfloat16"]
    assert types(mixed, dialect="early") == ["float32"] * 3
    assert types(weights, "sfp", "early") == ["sfp", "bfloat16", "sfp"]
    assert b"$att_w_1\0" in out.read_bytes() and b"Bc_embedding" in out.read_bytes()
    with pytest.raises(wb.WorkbenchError, match="not in nuq"):
        types(half, "nuq")


def test_the_table_shows_sources_steps_and_shapes(config):
    row = wb.gemma.plan(sample("2_flax.npz"), config).table.loc["qkv_ein_1"]
    assert row["sources"] == ("transformer/layer_1/attn/q_einsum/w", "transformer/layer_1/attn/kv_einsum/w")
    assert row["found"] == row["expected"] == ((4, 64, 32), (2, 2, 64, 32))
    assert (row["steps"], row["shape"]) == ("transpose (0, 2, 1); transpose (1, 0, 3, 2); join", (256, 64))


def test_missing_unused_and_wrong_tensors_are_named(out, config, weights):
    del weights[Q]
    weights[DOWN] = weights[DOWN].T  # as many values as it should have
    weights[TABLE] = np.zeros((72, 64), np.float32)
    weights["model.norm.weight"] = np.zeros(64, np.int8)
    weights["<b>score</b>"] = weights["model.layers.2.input_layernorm.weight"] = np.zeros(64, np.float32)
    plan = wb.gemma.plan(weights, config)
    faults = plan.table.query("status != 'ok'")
    wrong = dict.fromkeys(
        ["c_embedding", "c_final_norm", "linear_w_0", "model.layers.2.input_layernorm.weight"], "wrong"
    )
    assert faults["status"].to_dict() == wrong | {"qkv_ein_1": "missing", "<b>score</b>": "unused"}
    assert "8 rows too many" in faults.loc["c_embedding", "message"]
    assert "(96, 64), expected (64, 96)" in faults.loc["linear_w_0", "message"]
    assert "<b>score" not in plan._repr_html_() and Q in plan._repr_html_() and Q in repr(plan)
    with pytest.raises(wb.WorkbenchError, match=f"{Q} is missing.*{DOWN} has shape"):
        plan.save(out, tokenizer=False)
    assert not plan.ok and not out.exists()


def test_a_missing_flax_tensor_is_named_as_its_neighbours_are(config):
    gone = ["transformer/layer_1/mlp/linear/w", "transformer/final_norm/scale"]
    gone += [f"transformer/layer_{layer}/pre_ffw_norm/scale" for layer in (0, 1)]
    table = wb.gemma.plan(wb.open(sample("2_flax.npz")).drop(gone), config).table
    assert {sources[0] for sources in table.query("status == 'missing'")["sources"]} == set(gone)


def test_two_copies_of_a_flax_model_are_not_chosen_between(config):
    tree = wb.open(sample("2_flax.npz")).to_numpy()
    with pytest.raises(wb.WorkbenchError, match="more than one copy"):
        wb.gemma.plan({"params": tree, "ema": tree}, config)


def test_a_tensor_that_no_gemma_has_must_be_dropped(out, config, weights):
    store = wb.open(weights | {"score.weight": np.ones(3)})
    with pytest.raises(wb.WorkbenchError, match="score.weight.*drop"):
        wb.gemma.plan(store, config).save(out, tokenizer=False)
    assert len(wb.gemma.plan(store.drop("score.weight"), config).save(out, tokenizer=False))


def test_rope_scaling_is_refused_unless_the_config_is_passed(out):
    store = wb.open(sample("2_hf.safetensors"))
    store.config.update(wb.open(sample("2_sfp.sbs")).config, rope_scaling={"rope_type": "linear", "factor": 8.0})
    with pytest.raises(wb.WorkbenchError, match="rotary.*pass config="):
        wb.gemma.plan(store).save(out, tokenizer=False)
    with pytest.warns(wb.WorkbenchWarning, match="rotary"):
        wb.gemma.plan(store, wb.gemma.config(store)).save(out, tokenizer=False)


def test_sizes_that_gemma_cpp_does_not_run_are_refused():
    config = wb.gemma.config("GemmaTiny").replace(ff_hidden_dim=6)
    weights = {entry.key: np.ones(entry.matrix_shape, "f4") for entry in wb.gemma.index(config, layer="all")}
    plan = wb.gemma.plan(weights, config)
    assert not plan.ok and "6 is no multiple of 4" in plan.findings["message"][0]


def test_a_tokenizer_without_the_added_tokens_must_be_named(tmp_path, out, config, monkeypatch):
    monkeypatch.setattr("workbench.gemma.conversion.tokenizer._RELEASED_PIECES", 1)
    (tmp_path / "model.safetensors").write_bytes(sample("2_hf.safetensors").read_bytes())
    (tmp_path / "tokenizer.model").write_bytes(tokenizer_bytes())
    store, table = wb.open(tmp_path / "model.safetensors"), "model.embed_tokens.weight"
    grown = store.replace(table, np.tile(store[table].numpy(), (2, 1)))
    plan = wb.gemma.plan(grown, config.replace(vocab_size=len(grown[table].numpy())))
    with pytest.raises(wb.WorkbenchError, match="added in fine-tuning.*tokenizer="):
        plan.save(out)
    with pytest.warns(wb.WorkbenchWarning, match="added in fine-tuning"):
        plan.save(out, tokenizer=tmp_path)


@pytest.mark.parametrize("dtype", [None, "sfp"])
@pytest.mark.parametrize("stored", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize(("name", "value"), [(Q, np.nan), (DOWN, -np.inf), ("model.norm.weight", np.inf)])
def test_nan_and_inf_are_refused_and_the_old_file_stays(out, config, weights, dtype, stored, name, value):
    weights[name].flat[17] = value
    out.write_bytes(b"old")
    with pytest.raises(wb.WorkbenchError, match=f"{name}' holds (NaN|Inf)"):
        wb.gemma.plan(wb.open(weights).cast(stored).copy(), config).save(out, dtype, False, overwrite=True)
    assert [(path, path.read_bytes()) for path in out.parent.iterdir()] == [(out, b"old")]


def test_an_output_head_must_equal_the_embedding(out, config, weights):
    plan = wb.gemma.plan(weights | {"lm_head.weight": weights[TABLE] * 2}, config)
    with pytest.raises(wb.WorkbenchError, match="'lm_head.weight' differs"):
        plan.save(out, tokenizer=False)
    assert not out.exists()
    weights["lm_head.weight"] = weights.pop(TABLE)
    wb.gemma.plan(weights, config).save(out, "sfp", False)
    assert out.read_bytes() == sample("2_sfp.sbs").read_bytes()


def test_the_tokenizer_is_asked_for_checked_and_carried_on(tmp_path, out, config, weights):
    plan = wb.gemma.plan(weights, config)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "tokenizer.model").write_bytes(tokenizer_bytes())
    refused = {
        None: "tokenizer=False",
        tmp_path / "tokenizer.json": "not a SentencePiece",
        b"": "not a SentencePiece",
        3: "takes",
    }
    for tokenizer, message in refused.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            plan.save(out, tokenizer=tokenizer)
    for tokenizer in (tmp_path, tmp_path / "tokenizer.model", tokenizer_bytes()):
        store = plan.save(out, tokenizer=tokenizer, overwrite=True)
        assert store.metadata["tokenizer"] == tokenizer_bytes()
    (tmp_path / "tokenizer.model").unlink()
    assert wb.gemma.plan(store).save(tmp_path / "again.sbs", "sfp").metadata["tokenizer"] == tokenizer_bytes()
    small = wb.gemma.plan(weights | {TABLE: weights[TABLE][:32]}, config.replace(vocab_size=32))
    with pytest.raises(wb.WorkbenchError, match="64 tokens.*32 rows"):
        small.save(tmp_path / "small.sbs", tokenizer=tokenizer_bytes())


def test_nothing_is_written_over_by_accident(out, config, weights):
    store = wb.gemma.plan(weights, config).save(out, tokenizer=False)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        wb.gemma.plan(weights, config).save(out, tokenizer=False)
    with pytest.raises(FileExistsError, match="being read"):
        wb.gemma.plan(store).save(out, tokenizer=False, overwrite=True)


def test_settings_that_gemma_cpp_cannot_follow_stop_the_conversion(tmp_path, config):
    import json

    settings = dict(wb.open(sample("2_sfp.sbs")).config, rope_theta=5e5)
    (tmp_path / "config.json").write_text(json.dumps(settings))
    (tmp_path / "model.safetensors").write_bytes(sample("2_hf.safetensors").read_bytes())
    with pytest.raises(wb.WorkbenchError, match="rope_theta.*500000"):
        wb.gemma.plan(tmp_path).save(tmp_path / "m.sbs", tokenizer=False)
    findings = wb.gemma.plan(tmp_path, config.replace(final_cap=0.0)).findings
    assert findings["severity"].tolist() == ["warning"] * 2
    assert "final_cap is 0.0, not 30.0" in findings["message"][1]


def test_other_models_and_impossible_requests_are_refused(config, weights):
    for arguments, options, message in (
        (({"conv.weight": np.ones(3)},), {}, "no tensor that is named like a Gemma"),
        ((wb.example(),), {}, "'llama', which cannot be converted"),
        ((weights, config.replace(kv_heads=3)), {}, "kv_heads must divide heads"),
        ((weights, config.replace(model_id=19)), {}, "model id 19"),
        ((weights, config.replace(model_id=1)), {"dialect": "current"}, "v0.1.4"),
        ((weights, config), {"dialect": "legacy"}, "dialect= takes"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.gemma.plan(*arguments, **options)


def test_packed_weights_are_dequantised_first(tmp_path, config, weights):
    functional, torch = needs.package("bitsandbytes.functional"), needs.package("torch")
    packed, state = functional.quantize_4bit(torch.from_numpy(weights[DOWN]), quant_type="nf4")
    tensors = weights | {DOWN: packed} | {f"{DOWN}.{key}": part for key, part in state.as_dict(packed=True).items()}
    with pytest.raises(wb.WorkbenchError, match="Dequantise them first"):
        wb.gemma.plan(tensors, config)
    store = wb.gemma.plan(wb.open(tensors).dequantize(), config).save(tmp_path / "m.sbs", tokenizer=False)
    np.testing.assert_allclose(store["linear_w_0"].numpy(), functional.dequantize_4bit(packed, state), rtol=1e-6)


SETTINGS = {"model_type": "gemma2", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
SETTINGS |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "query_pre_attn_scalar": 128}


def test_a_hugging_face_config_that_is_given_keeps_its_query_scale(out, weights):
    for given in (SETTINGS, wb.gemma.config(SETTINGS).replace(wrapping="pt").without_vit()):
        saved = wb.gemma.plan(weights, given).save(out, tokenizer=False, overwrite=True)
        np.testing.assert_array_equal(saved["qkv_ein_1"][:128], weights[Q] / 2)
    capped = SETTINGS | {"model_type": "gemma3_text", "attn_logit_softcapping": 1.0}
    assert "attn_logit_softcapping" in set(wb.gemma.plan(sample("3_hf.safetensors"), capped).findings["subject"])
    assert wb.gemma.plan(sample("2_flax.npz"), SETTINGS).findings["subject"].tolist() == ["query_pre_attn_scalar"]
    assert "rope_theta" in set(wb.gemma.plan(weights, SETTINGS | {"rope_theta": 5e5}).findings["subject"])


def test_gemma3_27b_by_name_gets_the_query_scale_that_it_was_trained_with():
    assert wb.gemma.plan(sample("3_flax.npz"), "gemma3-27b").config.query_scalar == 5376 // 32


def test_check_finds_all_that_save_would_refuse(out, config, weights):
    assert wb.gemma.plan(weights, config).check(out, "sfp", False).empty and not out.exists()
    out.touch()
    for change, message in (({Q: weights[Q] * np.nan}, "holds NaN"), ({"lm_head.weight": -weights[TABLE]}, "differs")):
        found = wb.gemma.plan(weights | change, config).check(out).set_index("subject")["message"]
        assert "tokenizer=" in found["tokenizer"] and "exists" in found["path"] and message in found["values"]


def test_slips_are_refused_in_words(tmp_path, config, weights):
    with pytest.raises(wb.WorkbenchError, match="names a folder"):
        wb.gemma.plan(weights, config).save(f"{tmp_path}/new/", tokenizer=False)
    assert not list(tmp_path.iterdir())
    gguf = wb.open({"blk.0.attn_q.weight": weights[Q]}).save(tmp_path / "m.gguf")
    with pytest.raises(wb.WorkbenchError, match="adds 1 to Gemma's norms"):
        wb.gemma.plan(gguf)
