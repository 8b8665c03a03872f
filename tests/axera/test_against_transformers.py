"""The CPU reference, and the worker over ssh, against transformers."""

import json
import shutil

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.axera import standin
from tests.axera.random_models import CHUNK, MODELS, WINDOW, assert_matches, logits_of, prompt_of

torch, transformers = needs.package("torch"), needs.package("transformers")

# Around the chunk, the window and the last prefill group, after which a prompt is read one token at a time.
LENGTHS = (1, 5, CHUNK, CHUNK + 1, WINDOW - 1, WINDOW, WINDOW + 1, 2 * CHUNK, 3 * CHUNK, 29)


@pytest.mark.parametrize("name", MODELS)
def test_reference(saved, name):
    oracle, folder = saved[name]
    ours = wb.axera.reference(folder, chunk=CHUNK, context=48)
    for length in LENGTHS:
        assert_matches(ours, oracle, prompt_of(length), 6, 1e-4)


@pytest.mark.parametrize(("dtype", "memory"), [("bfloat16", 2e9), ("bfloat16", 9000), ("float16", 2e9)])
def test_products_straight_from_16_bit_weights(saved, monkeypatch, dtype, memory):
    monkeypatch.setattr("workbench.axera.cpu.weights._KERNEL_VALUES", 1000)
    monkeypatch.setattr("workbench.axera.cpu.weights._BLOCK_VALUES", 31 * 32)  # blocks of 31, 17, 3 and 1 rows
    oracle, folder = saved["qwen3"]
    ours = wb.axera.reference(wb.open(folder).cast(dtype), chunk=CHUNK, context=48, memory=memory)
    assert_matches(ours, oracle, prompt_of(CHUNK + 1), 4, 1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_worker(saved, board, name, tmp_path):
    oracle, folder = saved[name]
    with board.load(standin.compile_model(folder, tmp_path / "runtime")) as ours:
        for length in LENGTHS:
            assert_matches(ours, oracle, prompt_of(length), 6, 0.06)
        # Unlike a token, this sees every layer of every decode step.
        comparison = wb.axera.compare(folder, ours, prompt_of(CHUNK + 1), new_tokens=8)
        assert comparison.table[["prefill", "decode"]].max(axis=None) < 0.03


@pytest.mark.parametrize("name", ["qwen2", "qwen3.5", "gemma3", "gemma4"])
def test_a_folder_that_prepare_wrote(saved, board, name, tmp_path):
    oracle, folder = saved[name]
    prepared = wb.axera.prepare(folder, tmp_path / "runtime", chunk=CHUNK, context=63, prefill=24, run=False)
    standin.compile_layers(folder, tmp_path / "runtime")
    assert "error" not in prepared.check(board)["severity"].tolist()
    with board.load(prepared) as ours:
        assert_matches(ours, oracle, prompt_of(21), 4, 0.06)


@pytest.mark.parametrize(
    "build",
    [
        {"histories": (16, 0, 40), "contexts": (15, 63, 31), "backwards": True},
        {"histories": ()},
        {"histories": (8,), "planes": 3},
        {"programs": {layer: {"suffixed": True} for layer in range(6)}},
    ],
    ids=["a ladder in any order", "no prefill group", "three planes of positions", "suffixed names"],
)
def test_groups_are_read_from_shapes(saved, board, build, tmp_path):
    oracle, folder = saved["gemma4"]
    with board.load(standin.compile_model(folder, tmp_path / "runtime", **build)) as ours:
        for length in (5, 13, 29):
            assert_matches(ours, oracle, prompt_of(length), 5, 0.06)


def test_gemma_3_as_its_multimodal_checkpoints_have_it(saved):
    oracle, folder = saved["gemma3"]
    store = wb.open(folder)
    text = {"model_type": "gemma3_text", "num_hidden_layers": 3, "sliding_window": WINDOW, "sliding_window_pattern": 2}
    text |= {"query_pre_attn_scalar": 24, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    arrays = {f"language_model.{name}": tensor.numpy() for name, tensor in store.items()}
    arrays["vision_tower.embeddings.position_embedding.weight"] = np.ones((200, 32))
    ours = wb.axera.reference(arrays, config={"model_type": "gemma3", "text_config": text}, memory=0)
    assert_matches(ours, oracle, prompt_of(20), 3, 1e-4)


def test_sampling_weights_are_transformers(saved):
    from workbench.axera.worker.sampling import Sampler

    logits = np.random.default_rng(0).normal(0, 3, 5000).astype(np.float32)
    for temperature, top_k, top_p in ((0.7, 20, None), (1.3, None, 0.9), (0.8, 200, 0.5), (1.0, None, None)):
        scores = torch.tensor(logits[None]) / temperature
        scores = transformers.TopKLogitsWarper(top_k)(None, scores) if top_k else scores
        scores = transformers.TopPLogitsWarper(top_p)(None, scores) if top_p else scores
        tokens, weights = Sampler(temperature, top_k, top_p).weights(logits, logits.argmax())
        ours = np.bincount(tokens, weights / weights.sum(), len(logits))
        np.testing.assert_allclose(ours, scores.softmax(-1)[0], rtol=1e-4, atol=1e-12)
    oracle, folder = saved["qwen3"]
    options = {"max_new_tokens": 8, "repetition_penalty": 1.8}
    expected = oracle.generate(torch.tensor([prompt_of(5)]), do_sample=False, **options)[0, 5:].tolist()
    assert wb.axera.reference(folder).generate(prompt_of(5), **options).tokens == expected


def test_smollm2_answers_on_the_cpu_and_over_ssh(board, tmp_path):
    folder = needs.hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = "What is the capital of France?"
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]

    with wb.axera.reference(folder, chunk=32) as cpu:
        answer, logits = cpu.generate(question, 12), cpu.logits(question)
    assert answer.prompt_tokens == prompt
    assert (answer.text, answer.stop_reason) == ("The capital of France is Paris.", "stop")
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = logits_of(oracle, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
    np.testing.assert_allclose(logits, expected[0], atol=1e-3)
    assert answer.tokens == expected.argmax(axis=1).tolist()
    del oracle

    runtime = standin.compile_model(folder, tmp_path / "runtime", chunk=32, histories=(0, 32), contexts=(127,))
    assert "eos_token_id" not in json.loads((runtime / "config.json").read_text())
    with board.load(runtime, tokenizer=folder) as model:
        assert board.info.python.startswith("3.10.")
        assert model.generate(question, 12).tokens == answer.tokens
    shutil.rmtree(board.upload(runtime))
    shutil.rmtree(runtime)
