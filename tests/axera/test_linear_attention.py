"""Qwen3.5, whose layers carry a state that cannot be cut back. `test_against_transformers` has its plain runs."""

import json

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.axera import standin
from tests.axera.axmodel_writer import recurrent_groups, write_axmodel, write_hollow_folder
from tests.axera.random_models import CHUNK, assert_matches, logits_of, prompt_of
from workbench.axera.cpu.layers import Block

STATES = [1, 3, 40], [1, 2, 4, 6]


@pytest.fixture
def qwen(saved):
    return saved["qwen3.5"]


def run(model, prompt, new_tokens=3):
    """The new tokens, and how much of the prompt had been read after the first step."""
    events = list(model.runner.stream("generate", prompt=prompt, max_new_tokens=new_tokens, stop=[], sampling={}))
    return [event["token"] for event in events if "token" in event], events[0]["read"]


def assert_greedy(oracle, prompt, tokens):
    assert tokens == logits_of(oracle, prompt + tokens[:-1])[len(prompt) - 1 :].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    "build",
    [
        {"recurrent": {"prefills": 1, "dtype": "float32"}},
        {"recurrent": {"placeholder": True}, "backwards": True},
        {"recurrent": {"prefills": 1, "placeholder": True}},
        {"recurrent": {"prefills": 3}, "programs": {n: {"stateless_groups": [1], "suffixed": True} for n in range(3)}},
        {"recurrent": {"prefills": 0, "bare": True}, "histories": ()},
    ],
    ids=["one prefill group", "placeholders", "only a first chunk", "a first group that ignores state", "decode only"],
)
def test_each_kind_of_build_gives_transformers_logits(qwen, board, build, tmp_path):
    oracle, folder = qwen
    runtime = standin.compile_model(folder, tmp_path / "runtime", **build)
    assert set(wb.axera.open(runtime).check()["severity"]) == {"note"}
    with board.load(runtime) as ours:
        for length in (2, 18, 29):
            assert_matches(ours, oracle, prompt_of(length), 4, 0.03)


def test_a_prompt_resumes_only_where_a_state_was_kept(qwen):
    oracle, folder = qwen
    ours, first, other = wb.axera.reference(folder, chunk=CHUNK), prompt_of(29), prompt_of(20)
    for shared, resumed in [(29, 24), (24, 24), (23, 16), (16, 16), (15, 0), (0, 0)]:
        run(ours, first, 5)
        prompt = first[:shared] + other
        tokens, read = run(ours, prompt)
        assert read == resumed + CHUNK
        assert_greedy(oracle, prompt, tokens)


@pytest.mark.parametrize("chunk", [1, CHUNK])
def test_no_answer_depends_on_what_ran_before(qwen, chunk):
    oracle, folder = qwen
    ours, rng, prompt = wb.axera.reference(folder, chunk=chunk, context=80), np.random.default_rng(0), prompt_of(40)
    for _ in range(12):
        prompt = prompt[: rng.integers(len(prompt) // 2, 60)] + prompt_of(int(rng.integers(1, 15)))
        if rng.random() < 0.3:
            ours.logits(prompt[::-1])
        assert_greedy(oracle, prompt, run(ours, prompt)[0])


@pytest.mark.parametrize("calls", [1, 2, 4, 6, 10])  # within the first chunk, a later one, and the answer
def test_an_interrupt_between_two_layers_spoils_nothing(qwen, monkeypatch, calls):
    oracle, folder = qwen
    ours, prompt = wb.axera.reference(folder, chunk=CHUNK), prompt_of(29)
    run(ours, prompt[:20])
    real, left = Block.layer, iter(range(calls))

    def interrupted(block, feed):
        if next(left, None) is None:
            raise KeyboardInterrupt
        return real(block, feed)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Block, "layer", interrupted)
        ours.generate(prompt, 5, stop=())
    assert_greedy(oracle, prompt, run(ours, prompt)[0])


def test_a_second_turn_after_a_stopped_answer_on_the_device(qwen, board, tmp_path):
    runtime, first = standin.compile_model(qwen[1], tmp_path / "runtime"), prompt_of(19)
    with board.load(runtime) as used, board.load(runtime) as fresh:
        events = used.runner.stream("generate", prompt=first, max_new_tokens=40, stop=[], sampling={})
        answer = [event["token"] for _, event in zip(range(6), events, strict=False) if "token" in event]
        events.close()
        second = first + answer + prompt_of(7)
        tokens, read = run(used, second, 12)
        assert (tokens, read) == (run(fresh, second, 12)[0], 3 * CHUNK)


def test_the_comparison_finds_a_bad_linear_layer(qwen, board, tmp_path):
    folder, prompt = qwen[1], prompt_of(13)
    ours = wb.axera.reference(folder, chunk=CHUNK)
    assert wb.axera.compare(ours, ours, prompt).table["accumulated"].max() == 0  # each piece is run twice
    name = "model.layers.1.linear_attn.A_log"
    assert wb.axera.compare(ours, damaged(folder, name), prompt).first_bad == "layer 1"
    with board.load(standin.compile_model(folder, tmp_path / "runtime", programs={2: {"ignores_mask": True}})) as bad:
        assert "layer 2: it is off by" in (verdict := wb.axera.compare(ours, bad, prompt).verdict)
        assert "in decode only" in verdict


def damaged(folder, name):
    store = wb.open(folder)
    return wb.axera.reference(store.to_numpy() | {name: np.full(store[name].shape, np.nan)}, config=store.config)


def test_a_checkpoint_laid_out_as_qwen_publishes_it(qwen, board, tmp_path):
    """With a vision tower, a head for drafting, and transformers' defaults for all that the config can leave out."""
    transformers, (small, _) = needs.package("transformers"), qwen
    text = small.config.to_dict()
    text = {key: value for key, value in text.items() if key not in ("layer_types", "partial_rotary_factor")}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 1, 0]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model(
        "qwen3_5", text_config=json.loads(json.dumps(text)), vision_config=vision
    )
    oracle = transformers.AutoModelForImageTextToText.from_config(config).eval()
    oracle.model.language_model.load_state_dict(small.model.state_dict())
    oracle.lm_head.load_state_dict(small.lm_head.state_dict())
    tensors = oracle.state_dict() | {"mtp.layers.0.input_layernorm.weight": np.ones(32, np.float32)}
    folder = tmp_path / "published"
    wb.open(tensors).save(f"{folder}/", profile="plain")
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"text_config": text}))

    assert_matches(wb.axera.reference(folder, chunk=CHUNK), oracle, prompt_of(21), 3, 1e-4)
    prepared = wb.axera.prepare(folder, tmp_path / "runtime", chunk=CHUNK, context=63, prefill=24, run=False)
    assert prepared.config["template_filename_axmodel"] == "qwen3_5_text_p8_l%d_together.axmodel"
    assert prepared.config["layer_types"] == config.text_config.layer_types
    assert prepared.config["full_attention_interval"] == 4
    standin.compile_layers(folder, tmp_path / "runtime")
    with board.load(prepared) as ours:
        assert_matches(ours, oracle, prompt_of(21), 3, 0.03)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"linear_num_key_heads": 4}, "does not fit the config's 4 key heads of 8"),
        ({"layer_types": ["linear_attention"] * 4}, "needs 'model.layers.3.linear_attn.A_log'"),
        ({"layer_types": ["full_attention"] * 4}, "needs 'model.layers.0.self_attn.q_proj.weight'"),
        ({"model_type": "qwen3"}, "linear_attention layers, which no qwen3 has"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(qwen, changes, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.axera.reference(qwen[1], config=wb.open(qwen[1]).config | changes)


def hollow(folder, odd=None, **config):
    """Three linear-attention layers and one with a KV cache. `odd` has the first one's groups."""
    write_hollow_folder(folder, layers=4)
    for layer in range(3):
        groups = odd if odd and not layer else recurrent_groups(16, STATES)
        write_axmodel(folder / f"llama_p8_l{layer}_together.axmodel", groups)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return wb.axera.open(folder)


def problems(runtime):
    return [f"{row.severity}: {row.message}" for row in runtime.check().itertuples() if row.severity != "note"]


def test_a_sound_folder_shows_its_states(tmp_path):
    runtime = hollow(tmp_path, full_attention_interval=4)
    assert problems(runtime) == []
    assert runtime.table["state_bytes"].dropna().tolist() == [2 * (120 + 48)] * 3
    assert "context 63" in repr(runtime) and "state of 336 B" in runtime._repr_html_()


def changed(group, side, name, spec):
    groups = recurrent_groups(16, STATES)
    groups[group][side][name] = spec
    return [tuple({key: port for key, port in ports.items() if port} for ports in each) for each in groups]


@pytest.mark.parametrize(
    ("odd", "interval", "message"),
    [
        (None, None, "warning: Some layers have linear attention"),
        (None, 2, "error: By the config, layer 1 is full_attention, but it has a linear-attention state"),
        (None, 5, "error: By the config, layer 3 is linear_attention, but it has a KV cache"),
        (recurrent_groups(16, ([1, 3, 41], STATES[1])), 4, "error: The state's size is 342"),
        (recurrent_groups(16, STATES, chunk=4), 4, "error: The chunk is 4"),
        (recurrent_groups(24, STATES), 4, "error: The hidden size is 24"),
        (changed(1, 0, "mask", None), 4, "padding would enter its state"),
        (changed(2, 1, "V_cache_out", ("float32", STATES[1])), 4, "of another size or dtype than its state"),
        (changed(1, 1, "K_cache_out", ("bfloat16", [1, 8, 40])), 4, "of another size or dtype than its state"),
        (changed(0, 0, "scale", ("bfloat16", [1])), 4, "but a linear-attention layer takes"),
    ],
)
def test_check_finds_what_does_not_fit(tmp_path, odd, interval, message):
    (found,) = problems(hollow(tmp_path, odd, full_attention_interval=interval))
    assert message in found
