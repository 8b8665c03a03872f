"""The loop's rules, prompts, sampling and the chat widget's kernel side, on the example model."""

import json
import threading
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.axera import standin
from tests.axera.axmodel_writer import layer_groups, post_groups, write_hollow_folder
from workbench.axera import language_model
from workbench.axera.generation import Generation, fill
from workbench.axera.prompts import Prompter
from workbench.axera.worker.graphs import Port
from workbench.axera.worker.layers import Step
from workbench.axera.worker.sampling import Sampler
from workbench.storage.local import LocalFolder


@pytest.fixture(scope="module")
def model():
    return wb.axera.reference(wb.example(), chunk=4, context=96)


def test_masks_are_as_the_vendor_s_runtime_builds_them():
    def drawn(step, history, window=0):
        mask = step.mask(Port((1, step.rows, history + step.rows), np.dtype("f4")), window)[0]
        return ["".join({0: "x", -65536: "."}[value] for value in row) for row in mask]

    assert drawn(Step(3, 1, 1), 6) == ["xxx...x"]
    assert drawn(Step(3, 1, 1), 6, window=3) == [".xx...x"]
    assert drawn(Step(0, 2, 3), 0) == ["x..", "xx.", "..."]
    assert drawn(Step(3, 3, 4), 4, window=2) == ["..x.x...", "....xx..", ".....xx.", "........"]


@given(st.lists(st.lists(st.integers(5, 6), min_size=1, max_size=11), min_size=2, max_size=2))
def test_a_result_does_not_depend_on_what_ran_before(model, prompts):
    before, prompt = prompts[0], prompts[0][:9] + prompts[1][:3]
    model.generate(before, 2)
    after = model.generate(prompt, 2, temperature=1, seed=0).tokens
    model.logits([7])
    assert after == model.generate(prompt, 2, temperature=1, seed=0).tokens


def test_whole_chunks_of_the_last_prompt_are_reused(model):
    model.generate(list(range(10, 20)), 1)
    assert len(list(model._start(list(range(10, 23)), 1)[1])) == 3  # two chunks, not four, and one token


def test_seeded_sampling(model):
    def tokens(**options):
        return model.generate([5, 6], 8, stop=(), **options).tokens

    assert tokens(temperature=1, seed=1) == tokens(temperature=1, seed=1) != tokens(temperature=1, seed=2)
    assert (
        tokens() == tokens(top_k=1) == tokens(top_p=1e-9) == tokens(temperature=0, top_k=9) != tokens(top_k=9, seed=0)
    )
    sampler = Sampler(temperature=1, top_k=3, seed=0)
    draws = [sampler(np.log(np.float32([0.1, 0.05, 0.6, 0.25])), []) for _ in range(2000)]
    np.testing.assert_allclose(np.bincount(draws) / 2000, np.array([0.1, 0, 0.6, 0.25]) / 0.95, atol=0.03)
    for options in ({"temperature": -1}, {"top_p": 0}, {"top_k": 1.5}, {"seed": "a"}, {"temperature": np.nan}):
        with pytest.raises(wb.WorkbenchError, match=f"{next(iter(options))} must be"):
            tokens(**options)


def test_stop_tokens(model):
    free = model.generate([5, 6], 6, temperature=1, seed=0)
    assert (free.stop_reason, free.table["id"].tolist()) == ("length", free.tokens)
    assert free.time_to_first_token > 0 and free.tokens_per_second > 0
    stopped = model.generate([5, 6], 6, temperature=1, seed=0, stop=[free.tokens[3]])
    assert (stopped.stop_reason, stopped.tokens) == ("stop", free.tokens[:4])
    assert stopped.text == model.tokenizer.decode(free.tokens[:3], skip_special_tokens=True)
    assert "".join(model.stream([5, 6], 6, temperature=1, seed=0)) == free.text


def test_the_context_limit(model):
    assert len(model.generate([5] * 96, 1).tokens) == 1
    with pytest.raises(wb.axera.ContextError, match="97 tokens, but this model's context holds 96"):
        model.generate([5] * 97)
    with pytest.raises(wb.axera.ContextError, match="context of 96 tokens is full") as caught:
        model.generate([5] * 94, stop=())
    assert len(caught.value.generation.tokens) == 3


def test_bad_prompts(model):
    for prompt, message in (
        ([], "no tokens"),
        ([512], "outside"),
        ([-1], "outside"),
        (None, "A prompt"),
        (b"hi", "A prompt"),
        ({5, 6}, "A prompt"),
        (["a"], "A prompt"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            model.generate(prompt)
    with pytest.raises(wb.WorkbenchError, match="logits .* hold nan.*compare"):
        wb.axera.reference(wb.example("tiny-llama-nan")).generate([5])


def test_no_option_is_silently_dropped(model):
    for prompt, options, message in (
        ("hi", {"system": "s", "template": False}, "need the chat template"),
        ([5], {"system": "s"}, "need the chat template"),
        ([{"role": "user", "content": "hi"}], {"template": False}, "need the chat template"),
        ("hi", {"template": "chatml"}, "template is True"),
        ("hi", {"stop": [2.5]}, "stop takes"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            model.generate(prompt, 1, **options)
    assert model.generate([5], 2, stop=np.int64(model.generate([5], 1).tokens[0])).stop_reason == "stop"


def test_numbers_of_the_wrong_kind_are_refused(model):
    for call, options in (
        (partial(wb.axera.reference, wb.example()), {"context": 1e3, "chunk": 0, "memory": "2GB"}),
        (partial(wb.axera.compare, model, model, [5]), {"new_tokens": 1.5, "tolerance": -1}),
        (wb.axera.connect, {"timeout": None, "card": "0"}),
    ):
        for name, value in options.items():
            with pytest.raises(wb.WorkbenchError, match=f"^{name} must be"):
                call(**{name: value})


def test_progress_counts_the_prompt_and_then_the_answer(model, monkeypatch):
    counts = []
    model.logits([7])
    monkeypatch.setattr(language_model.Progress, "advance", lambda self, count: counts.append(count))
    model.generate(list(range(10, 20)), 3, stop=())
    assert counts == [4, 4, 2, 1, 1, 1]


def test_a_bare_tokenizer_does_not_turn_a_question_into_plain_text(model, tmp_path):
    prompter = Prompter.find(LocalFolder(tmp_path), {"tokenizer_type": "Qwen3"}, model.tokenizer)
    with pytest.raises(wb.WorkbenchError, match="without its tokenizer_config.json"):
        prompter.encode("hi")
    assert prompter.encode("hi", template=False) == model.tokenizer.encode("hi")


def test_two_streams_cannot_share_the_caches(model):
    _, first = model._start([5, 6], 9, stop=())
    next(first)
    model.generate([7], 1)
    with pytest.raises(wb.WorkbenchError, match="another prompt"):
        list(first)


def test_a_character_split_over_tokens_arrives_whole(model):
    generation = Generation([], "CPU", model.tokenizer)
    events = [{"token": token, "seconds": 1.0} for token in model.tokenizer.encode("北<b>\x1b")]
    pieces = [piece for _, piece in fill(generation, events)]
    assert pieces[:3] == ["", "", "北"]
    assert "北&lt;b&gt;\\x1b" in generation._repr_html_() and "\x1b" not in repr(generation)


def test_chat_templates(model, tmp_path):
    def prompter(**config):
        return Prompter.find(LocalFolder(tmp_path), config, model.tokenizer)

    def text(prompt, config={}, **options):  # noqa: B006
        return model.tokenizer.decode(prompter(**config).encode(prompt, **options))

    assert text("hi") == "hi"
    with pytest.raises(wb.WorkbenchError, match="no chat template"):
        text([{"role": "user", "content": "hi"}])
    end = model.tokenizer.piece(2)
    described = {"eos_token": {"content": end}, "chat_template": [{"name": "default", "template": "old"}]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(described))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    assert text("hi") == "old" and prompter(eos_token_id=9).stop == {2, 7, 8, 9}
    template = "{% for m in messages %}\r\n{% generation %}{{ m.content|tojson }}{% endgeneration %}{% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template + "{{ eos_token }}{{ extra }}", encoding="utf-8-sig")
    assert text("<é>", {"system_prompt": "s"}, template={"extra": 1}) == f'"s""<é>"{end}1'
    assert text("hi", template=False) == "hi"
    for template in ("{{ raise_exception('no') }}", "{{ messages.__class__.__mro__ }}", "{% if %}"):
        (tmp_path / "chat_template.jinja").write_text(template)
        with pytest.raises(wb.WorkbenchError, match="chat template failed"):
            text("hi")


def test_what_the_reference_cannot_run_is_refused():
    store = wb.example()
    for broken, config, message in (
        (store, {"model_type": "gpt2"}, "'gpt2'.*llama, qwen2"),
        (store, {"num_hidden_layers": 5}, "states 5 layers"),
        (store, {"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        (store.drop("lm_head.weight"), {}, "lm_head.weight"),
        (store.drop("model.layers.2.mlp.up_proj.weight"), {}, "layers.2.mlp.up_proj.weight.*lacks it"),
        (wb.example("tiny-llama-transposed"), {}, "of shape"),
        (store.replace("model.layers.0.mlp.up_proj.lora_A.weight", np.ones((2, 2)), add=True), {}, "lora_A"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.axera.reference(broken, config={**store.config, **config})


def test_a_folder_that_does_not_fit_together_is_refused(board, tmp_path):
    folder = standin.compile_model(wb.example(), tmp_path / "runtime")
    with pytest.raises(wb.WorkbenchError, match="tokenizer="):
        board.load(folder).generate("hi")
    with pytest.raises(wb.WorkbenchError, match="has 3 layers.*l3_together.* would be left out"):
        board.load(folder, config={"axmodel_num": 3, "hidden_size": 128})
    for mistake, message in ((wb.example(), "not a Store"), (board.path(tmp_path / "absent"), "has no folder")):
        with pytest.raises(wb.WorkbenchError, match=message):
            board.load(mistake)
    with pytest.raises(wb.WorkbenchError, match="device.load"):
        wb.axera.compare(wb.example(), wb.axera.open(folder), "hi")
    standin.write_program(folder / "llama_p8_l1_together.axmodel", "layer", layer_groups(128, 64, per_layer=4))
    with pytest.raises(wb.WorkbenchError, match="l1_together.axmodel takes .*per_layer_input"):
        board.load(folder)
    standin.write_program(folder / "llama_p8_l1_together.axmodel", "layer", layer_groups(128, 64, shared=True))
    with pytest.raises(wb.WorkbenchError, match=r"l1_together.axmodel has K_cache \(1, 64, 64\)"):
        board.load(folder)
    standin.write_program(folder / "llama_p8_l1_together.axmodel", "layer", layer_groups(128, 64))
    standin.write_program(folder / "llama_post.axmodel", "post", post_groups(128, 500))
    with pytest.raises(wb.WorkbenchError, match="llama_post.axmodel has .*500.*512"):
        board.load(folder)


def test_a_gemma_needs_its_windows(board, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="no layer_types.*config="):
        board.load(write_hollow_folder(tmp_path, per_layer=4))


def test_chat_drops_old_turns_when_the_context_is_full(model):
    chat = model.chat(max_new_tokens=8, temperature=1, seed=0, stop=())
    for _ in range(6):
        chat.ask("the cat")
    turns = chat.answer({"ask": "state"})["turns"]
    assert not any(turn["failure"] for turn in turns) and len(chat.messages) == 12
    assert not turns[0]["note"] and "no longer sees the" in turns[-1]["note"]
    prompt, dropped = chat.generations[-1].prompt_tokens, chat._turns[-1].dropped
    assert prompt == model.prompter.encode(chat.messages[2 * dropped : -1])
    assert len(prompt) + 8 <= model.context < len(model.prompter.encode(chat.messages[2 * dropped - 2 : -1])) + 8


def test_chat_keeps_the_conversation_and_stops(model, monkeypatch):
    chat = model.chat(max_new_tokens=3, temperature=1, seed=0)
    chat.ask("the cat")
    chat.ask("a dog")
    assert [message["role"] for message in chat.messages] == ["user", "assistant"] * 2
    assert chat.generations[1].prompt_tokens == model.prompter.encode(chat.messages[:3])

    released = threading.Event()
    monkeypatch.setattr(language_model, "fill", lambda *args: released.wait() and fill(*args))
    chat.answer({"ask": "send", "with": {"text": "more"}})
    assert "still answering" in chat.answer({"ask": "send", "with": {"text": "again"}})["error"]
    chat.answer({"ask": "stop"})
    released.set()
    chat._thread.join()
    assert chat.generations[-1].stop_reason == "cancelled"
    assert chat.answer({"ask": "state"})["turns"][-1]["summary"] == "Stopped."

    chat.clear()
    chat.ask("cat " * 200)
    assert "context holds 96" in chat.answer({"ask": "state"})["turns"][0]["failure"]
    with pytest.raises(wb.WorkbenchError, match="no option 'temprature'"):
        model.chat(temprature=1)
