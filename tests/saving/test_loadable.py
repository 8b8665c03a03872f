"""An edited model is refused, or loads in transformers with no missing, unexpected or mismatched weight."""

import json
import random
import shutil
import subprocess

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.builders import llama_gguf

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 24}
LLAMA = SIZES | {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODELS = {
    "LlamaForCausalLM": LLAMA | {"tie_word_embeddings": False},
    "Qwen2ForCausalLM": LLAMA | {"tie_word_embeddings": True, "use_sliding_window": True, "max_window_layers": 2},
    "Gemma2ForCausalLM": LLAMA | {"head_dim": 8, "sliding_window": 2},
    "Phi3ForCausalLM": LLAMA,
    "Qwen3MoeForCausalLM": LLAMA
    | {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 12, "mlp_only_layers": [1]},
    "GPT2LMHeadModel": {"vocab_size": 50, "n_embd": 16, "n_layer": 4, "n_head": 4, "n_positions": 20},
    "OPTForCausalLM": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "max_position_embeddings": 20},
    "BertForMaskedLM": SIZES | {"max_position_embeddings": 20},
    "BertForSequenceClassification": SIZES | {"num_labels": 3, "max_position_embeddings": 20},
    "T5ForConditionalGeneration": {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 3},
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The store of a small random model, by its class."""
    transformers, torch = needs.package("transformers"), needs.package("torch")
    root = tmp_path_factory.mktemp("models")

    def opened(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            model_class = getattr(transformers, name)
            model_class(model_class.config_class(**MODELS[name])).save_pretrained(root / name)
        return wb.open(root / name)

    return opened


def load(folder):
    name = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = getattr(needs.package("transformers"), name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def random_edit(store, rng):
    """A method's name and its arguments. About half are edits that people make on purpose."""
    name = rng.choice(list(store))
    module = store.table["module"][name]
    some = rng.choice([name, module])
    shape = store[name].shape
    count = store.table["layer"].max() + 1
    rows = store.config["vocab_size"]
    by_token = [each for each in store if store[each].shape[:1] == (rows,)]
    table = by_token[0] if by_token else name
    layer = store.table[store.table["layer"] == rng.choice([count - 1, rng.randrange(count)])]
    return rng.choice(
        [
            ("rename", {name: f"{name}_old"}),
            ("rename", r"^", rng.choice(["model.", "transformer.", "net."])),
            ("rename", r"^\w+\.(?=\w+\.)", ""),
            ("drop", some),
            ("drop", rng.choice(["lm_head*", "cls.*", "classifier.*", "*pooler*"])),
            ("drop", layer),
            ("select", [each for each in store if rng.random() < 0.98]),
            ("select", [each for each in store if each not in layer.index]),
            ("transpose", some),
            ("reshape", some, rng.choice([(-1,), (2, -1)])),
            ("split", name, [f"{name}_a", f"{name}_b"]),
            ("resize", some, max(1, shape[0] + rng.choice([-2, 4]))),
            ("resize", by_token, rows + rng.choice([-3, 6])),
            ("resize", rng.choice(["classifier.*", "*wpe*", "*position_embeddings*"]), 7),
            ("tie", {rng.choice(["lm_head.weight", "spare.weight"]): table}),
            ("replace", table, lambda old: old + 1),
            ("keep_layers", rng.choices(range(count), k=rng.randint(1, count + 1))),
            ("keep_layers", sorted(rng.sample(range(count), rng.randint(1, count)))),
        ]
    )


@pytest.mark.parametrize("name", MODELS)
def test_random_edits_are_refused_or_load_whole(source, tmp_path, name):
    rng, original, outcomes = random.Random(name), source(name), []
    for trial in range(25):
        store, edits = original, []
        try:
            for _ in range(rng.randint(1, 3)):
                method, *arguments = edit = random_edit(store, rng)
                options = {}
                if method == "keep_layers" and name.startswith("T5"):
                    options = {"stack": rng.choice(["encoder", "decoder"])}
                edits.append(edit)
                store = getattr(store, method)(*arguments, **options)
            saved = store.save(tmp_path / str(trial))
        except wb.WorkbenchError:
            outcomes.append("refused")
            continue
        try:
            load(tmp_path / str(trial))
            assert saved.check(values=False).query("severity != 'note'").empty
        except Exception as error:
            error.add_note(f"After {edits}")
            raise
        outcomes.append("loaded")
    assert set(outcomes) == {"refused", "loaded"}


def logits(model):
    return model(needs.package("torch").arange(3, 11)[None], use_cache=False).logits.detach().numpy()


@pytest.mark.parametrize("name", ["Qwen2ForCausalLM", "Gemma2ForCausalLM", "Qwen3MoeForCausalLM"])
def test_kept_layers_compute_as_they_did(source, tmp_path, name):
    """The oracle is the whole model, in which each layer that is not kept passes its input on."""
    source(name).save(tmp_path / "whole")
    whole = load(tmp_path / "whole")
    whole.model.layers[0].forward = lambda hidden_states, **_: hidden_states
    source(name).keep_layers([1, 2, 3]).save(tmp_path / "kept")
    np.testing.assert_allclose(logits(load(tmp_path / "kept")), logits(whole), atol=1e-6)


def test_an_edited_head_is_untied(source, tmp_path):
    tied = source("Qwen2ForCausalLM").tie({"lm_head.weight": "model.embed_tokens.weight"})
    assert tied.resize(["lm_head.weight", "*embed_tokens*"], 60).config["tie_word_embeddings"]
    untied = tied.replace("lm_head.weight", lambda old: 0 * old)
    assert not untied.save(tmp_path / "model").config["tie_word_embeddings"]
    assert not logits(load(tmp_path / "model")).any()


def test_sizes_follow_over_several_edits_or_are_set_by_hand(source, tmp_path):
    half_done = source("LlamaForCausalLM").resize(["*gate_proj*", "*up_proj*"], 20)
    assert "intermediate_size=24" in half_done.check(values=False)["message"][0]
    fewer_heads = half_done.resize("*down_proj*", 20, axis=1).resize(["*k_proj*", "*v_proj*"], 4)
    with pytest.raises(wb.WorkbenchError, match=r"2 key/value heads.*with_config"):
        fewer_heads.save(tmp_path / "model")
    fewer_heads.with_config(num_key_value_heads=1).save(tmp_path / "model")
    assert load(tmp_path / "model").config.intermediate_size == 20

    source("BertForSequenceClassification").resize("classifier.*", 5).save(tmp_path / "labels")
    assert load(tmp_path / "labels").config.num_labels == 5
    positions = source("OPTForCausalLM").resize("*embed_positions*", 12)  # it has two rows more than it states
    positions.with_config(max_position_embeddings=10).save(tmp_path / "positions")
    load(tmp_path / "positions")


def test_experts_can_be_dropped_with_their_count(source, tmp_path):
    store = source("Qwen3MoeForCausalLM").drop("*.experts.1.*").resize("*.mlp.gate.weight", 1)
    assert not store.preview(tmp_path / "model").ok
    key = next(key for key in ("num_experts", "num_local_experts") if key in store.config)
    store.with_config(**{key: 1}).save(tmp_path / "model")
    load(tmp_path / "model")


@pytest.mark.parametrize("settings", [{"architectures": ["LlamaModel"]}, {"tie_word_embeddings": True}])
def test_a_dropped_head_is_refused_and_both_ways_out_work(source, tmp_path, settings):
    headless = source("LlamaForCausalLM").drop("lm_head.weight")
    with pytest.raises(wb.WorkbenchError, match=f"LlamaForCausalLM.*{next(iter(settings))}"):
        headless.save(tmp_path / "model")
    headless.with_config(**settings).save(tmp_path / "model")
    load(tmp_path / "model")


def test_a_cropped_table_keeps_a_row_for_every_id(source, tmp_path):
    ends = ["*embed_tokens*", "lm_head.weight"]
    with pytest.raises(wb.WorkbenchError, match="tokenizer that would go with it has 512"):
        wb.example().resize(ends, 500).save(tmp_path / "model")
    cropped = source("LlamaForCausalLM").with_config(pad_token_id=49).resize(ends, 40)
    with pytest.raises(wb.WorkbenchError, match="pad_token_id=49"):
        cropped.save(tmp_path / "model")
    cropped.with_config(pad_token_id=None).save(tmp_path / "model")
    load(tmp_path / "model")


def test_a_padding_repair_updates_the_vocabulary(tmp_path):
    repaired = wb.diagnose(wb.example(), wb.example("tiny-llama-added-tokens")).repair(allow=["pad"])
    assert repaired.save(tmp_path / "model").config["vocab_size"] == repaired["lm_head.weight"].shape[0] == 515


@pytest.mark.parametrize(
    "gone", ["*.layers.2.*", "*.layers.5.mlp.*", "*.up_proj.*", "*.q_proj.*", "model.norm.*", "lm_head.*", "*embed*"]
)
def test_a_partial_folder_does_not_pass_for_whole(tmp_path, gone):
    wb.example().drop(gone).save(tmp_path / "part", partial=True)
    reopened = wb.open(tmp_path / "part")
    assert set(reopened.check(values=False)["severity"]) == {"error"}
    with pytest.raises(wb.WorkbenchError, match="partial=True"):
        reopened.save(tmp_path / "again")
    reopened.save(tmp_path / "again", partial=True)


def test_one_shard_does_not_pass_for_whole(tmp_path):
    wb.example().save(tmp_path / "shards", max_shard_size="1MB")
    shards = sorted((tmp_path / "shards").glob("*.safetensors"))
    assert len(shards) > 1
    for number, shard in enumerate(shards):
        (folder := tmp_path / str(number)).mkdir()
        shutil.copy(shard, folder / "model.safetensors")
        shutil.copy(shard.with_name("config.json"), folder)
        assert "error" in set(wb.open(folder).check(values=False)["severity"])
        assert not wb.open(folder).preview(tmp_path / "again").ok


def test_a_stale_config_is_reported_and_can_be_mended(tmp_path):
    stale = wb.example().with_config(vocab_size=400, num_hidden_layers=4).save(tmp_path / "stale", profile="plain")
    messages = " ".join(stale.check(values=False)["message"])
    assert "with_config(vocab_size=512)" in messages and "with_config(num_hidden_layers=6)" in messages
    assert stale.with_config(vocab_size=512, num_hidden_layers=6).save(tmp_path / "mended").check().empty
    assert wb.example().select("*.layers.0.*").check().empty


def test_an_edited_gguf_model_runs_in_llama_cpp(tmp_path):
    store, ends = wb.open(llama_gguf.write_llama(tmp_path / "m.gguf")), ["token_embd.weight", "output.weight"]
    tokens = len(llama_gguf.TOKENS)
    for wrong in (store.resize(ends, tokens - 1), store.resize(ends[0], tokens + 1), store.drop("blk.0.*")):
        assert not wrong.preview(tmp_path / "wrong.gguf").ok
    assert store.drop("blk.1.*").save(tmp_path / "short.gguf").metadata["llama.block_count"] == 1

    edited = store.keep_layers([0, 1, 1]).resize(ends, tokens + 5).with_config(rope_theta=500.0)
    saved = edited.save(tmp_path / "edited.gguf")
    assert (saved.metadata["llama.block_count"], saved.metadata["llama.rope.freq_base"]) == (3, 500)
    assert saved.resize(ends, tokens).metadata["tokenizer.ggml.tokens"] == llama_gguf.TOKENS
    command = [needs.program("llama-debug"), "-m", tmp_path / "edited.gguf", "-p", "the cat", "-t", "1", "--no-warmup"]
    subprocess.run(command, check=True, capture_output=True, cwd=tmp_path)


@pytest.mark.parametrize("stray", ["model.attention_mask", "v_head.summary.weight", "model.layers.1.probe.weight"])
def test_a_stray_tensor_can_be_kept_or_dropped(stray, source, tmp_path):
    added = source("LlamaForCausalLM").replace(stray, np.ones((2, 16), np.float32), add=True)
    published = added.save(tmp_path / "published", profile="plain")
    assert stray in published.cast("float16").save(tmp_path / "kept")
    published.drop(stray).save(tmp_path / "dropped")
    load(tmp_path / "dropped")


def test_one_layer_alone_may_have_fp8_scales(tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    packed = wb.example().cast({name: "float8_e4m3fn"}).replace(f"{name}_scale", np.ones(1, np.float32), add=True)
    published = packed.save(tmp_path / "published", profile="plain")
    assert not (published.check()["severity"] == "error").any()
    assert len(published.save(tmp_path / "copy")) == len(packed)


@pytest.mark.parametrize("target", ["folder", "model.gguf"])
def test_the_refusal_of_a_dropped_middle_layer_gives_the_way_out(target, tmp_path):
    holed = wb.example().drop("layers.2")
    with pytest.raises(wb.WorkbenchError, match=r"keep_layers\(\[0, 1, 3, 4, 5\]\)"):
        holed.save(tmp_path / target)
    assert holed.keep_layers([0, 1, 3, 4, 5]).save(tmp_path / target).config["num_hidden_layers"] == 5


def test_rope_settings_reach_transformers_under_their_older_names(source, tmp_path):
    slower = source("LlamaForCausalLM").with_config(rope_theta=5e5)
    slower.save(tmp_path / "slower")
    assert load(tmp_path / "slower").config.rope_parameters["rope_theta"] == 5e5
    scaled = slower.with_config(rope_scaling={"type": "linear", "factor": 2.0})
    scaled.save(tmp_path / "scaled")
    parameters = load(tmp_path / "scaled").config.rope_parameters
    assert (parameters["rope_theta"], parameters["rope_type"], parameters["factor"]) == (5e5, "linear", 2.0)
    assert scaled.with_config(rope_scaling=None).config == slower.config


def test_a_count_that_was_lowered_by_hand_is_mended_by_keep_layers(source, tmp_path):
    lowered = source("Qwen2ForCausalLM").with_config(num_hidden_layers=3)
    with pytest.raises(wb.WorkbenchError, match=r"keep_layers\(range\(3\)\)"):
        lowered.save(tmp_path / "lowered")
    lowered.keep_layers(range(3)).save(tmp_path / "kept")
    assert len(load(tmp_path / "kept").config.layer_types) == 3


def test_dropped_experts_need_their_numbers_and_their_router_to_follow(source, tmp_path):
    model = source("Qwen3MoeForCausalLM")
    count = {key: 1 for key in ("num_experts", "num_local_experts") if key in model.config}
    second = model.drop("experts.0").with_config(**count)
    with pytest.raises(wb.WorkbenchError, match="Number them from 0"):
        second.save(tmp_path / "pruned")
    renumbered = second.rename({"experts.1": "experts.0"})
    with pytest.raises(wb.WorkbenchError, match="a row for each expert"):
        renumbered.save(tmp_path / "pruned")
    routers = {name: model[name].numpy()[1:] for name in model.select("mlp.gate.weight")}
    renumbered.replace(routers).save(tmp_path / "pruned")
    load(tmp_path / "pruned")
