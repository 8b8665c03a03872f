"""`prepare`, its command under a stand-in `pulsar2`, and the whole way to generated text."""

import json
import os
import shlex
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from multiprocessing import get_context

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import workbench as wb
from tests import needs, server
from tests.axera import standin
from workbench.axera.layout import EMBEDDINGS_BIN, EMBEDDINGS_NPY

TABLE = "model.embed_tokens.weight"
# The flags of both builders, as their own help lists them. What it does is in the file `then.py` beside it.
PULSAR2 = """
import argparse, json, os, pathlib, shutil, sys, time
parser = argparse.ArgumentParser(allow_abbrev=False)
builders = parser.add_subparsers(dest="builder")
for name, own in {"llm_build": ["kv_cache_len"], "llm_build2": ["prefill_step_size", "max_context"]}.items():
    builder = builders.add_parser(name, allow_abbrev=False)
    for flag in ["prefill_len", "parallel", *own]:
        builder.add_argument("--" + flag, type=int)
    for flag in ["input_path", "output_path"]:
        builder.add_argument("--" + flag, type=pathlib.Path)
    builder.add_argument("--hidden_state_type", choices=["fp16", "bf16", "fp32"])
    builder.add_argument("--weight_type", choices=["fp16", "bf16", "fp32", "s8", "s4", "fp8_e5m2", "fp8_e4m3"])
    builder.add_argument("--chip", choices=["AX620E", "AX650", "LAMBERT"])
    if name == "llm_build":
        builder.add_argument("--last_kv_cache_len", type=int, action="append")
given, here = parser.parse_args(), pathlib.Path(__file__).parent
config = json.loads((given.input_path / "config.json").read_text())
print("building", config["model_type"], os.environ.get("FLOAT_MATMUL_USE_CONV_EU"), os.getpid())
exec((here / "then.py").read_text())
"""
BUILD = "[shutil.copy(path, given.output_path) for path in here.glob('*.axmodel')]; print('build llm model done!')"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "-tiny $model's"
    wb.example().save(f"{folder}/")
    (folder / "generation_config.json").write_text('{"eos_token_id": 3}')
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    return folder


@pytest.fixture
def pulsar2(tmp_path, monkeypatch, source):
    """Puts the stand-in on PATH, given the code that it ends with."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "pulsar2").write_text(f"#!{sys.executable} -S\n{PULSAR2}")
    (folder / "pulsar2").chmod(0o755)
    standin.compile_layers(source, folder, chunk=128, histories=(0,), contexts=(255,))
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return (folder / "then.py").write_text


def flags(prepared):
    words = shlex.split(prepared.command)
    return {flag: value for flag, value in pairwise(words) if flag.startswith("--")}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_what_is_written(source, tmp_path):
    prepared = wb.axera.prepare(source, tmp_path / "out", run=False)
    written, original = contents(tmp_path / "out"), contents(source)
    assert (
        written[EMBEDDINGS_BIN] == load_file(source / "model.safetensors")[TABLE].astype(ml_dtypes.bfloat16).tobytes()
    )
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert written[name] == original[name]
    required = {"model_name": source.name, "tokenizer_type": "", "url_tokenizer_model": "tokenizer.txt"}
    required |= {"template_filename_axmodel": "llama_p128_l%d_together.axmodel", "axmodel_num": 6}
    required |= {"filename_post_axmodel": "llama_post.axmodel", "filename_tokens_embed": EMBEDDINGS_BIN}
    required |= {"tokens_embed_num": 512, "tokens_embed_size": 128}
    assert required.items() <= json.loads(written["config.json"]).items()
    assert (flags(prepared)["--input_path"], flags(prepared)["--output_path"]) == (str(source), str(tmp_path / "out"))
    assert "tokenizer.txt" in prepared.notes[0]
    assert "llm_build2" in prepared._repr_html_()
    assert prepared.embeddings().token(prepared.embeddings().id(" cat")) == "␣cat"


def test_float32_is_rounded_to_the_nearest_in_other_processes(tmp_path):
    table = np.random.default_rng(0).normal(size=(50, 8)).astype("f4")
    config = {"model_type": "minicpm", "num_hidden_layers": 1}
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        wb.axera.prepare({TABLE: table}, tmp_path, config=config, run=False, executor=pool)
    assert (tmp_path / EMBEDDINGS_BIN).read_bytes() == table.astype(ml_dtypes.bfloat16).tobytes()


def test_the_commands_are_those_of_axera_s_recipes(source, tmp_path):
    def command(**options):
        prepared = wb.axera.prepare(source, tmp_path, run=False, overwrite=True, **options)
        words = shlex.split(prepared.command)
        at = words.index("--input_path")
        return " ".join(words[:at] + words[at + 4 :]).replace(" --hidden_state_type bf16 --weight_type s8", "")

    assert command(context=1023, prefill=512, parallel=8) == (
        "FLOAT_MATMUL_USE_CONV_EU=1 pulsar2 llm_build2 --prefill_len 512 --prefill_step_size 128 --max_context 1024 "
        "--chip AX650 --parallel 8"
    )
    ladder = " ".join(f"--last_kv_cache_len {rows}" for rows in (128, 256, 384, 512, 640, 768, 896, 1024))
    assert command(builder="llm_build", chip="ax630c") == (
        f"pulsar2 llm_build --prefill_len 128 --kv_cache_len 2047 {ladder} --chip AX620E --parallel 1"
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"chip": "AX9"}, {"weights": "s3"}, {"builder": "build"}, {"context": 0}, {"chunk": 1.5}, {"prefill": 100}),
        *({"prefill": 4096}, {"config": {}}, {"config": {"model_type": "../x", "num_hidden_layers": 1}}),
        {"config": {"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 64}},
        {"run": True, "pulsar2": "no-such-pulsar2"},
    ],
)
def test_a_refusal_writes_nothing(source, tmp_path, options):
    with pytest.raises(wb.WorkbenchError):
        wb.axera.prepare(source, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_model_s_own_config_is_never_replaced(source, tmp_path):
    twin, before = shutil.copytree(source, tmp_path / "twin"), contents(source)
    (tmp_path / "link").symlink_to(source)
    in_memory = wb.open(source).copy()
    for store, target in ((source, source), (source, tmp_path / "link"), (source, twin), (in_memory, source)):
        with pytest.raises(FileExistsError, match="never replaced"):
            wb.axera.prepare(store, target, overwrite=True, run=False)
    assert contents(source) == contents(twin) == before


def test_earlier_files_go_only_with_overwrite(source, tmp_path):
    np.save(tmp_path / EMBEDDINGS_NPY, np.zeros((512, 128), "f4"))  # it would be read in place of the new table
    with pytest.raises(FileExistsError, match="overwrite=True"):
        wb.axera.prepare(source, tmp_path, run=False)
    assert list(contents(tmp_path)) == [EMBEDDINGS_NPY]
    assert wb.axera.prepare(source, tmp_path, run=False, overwrite=True).embeddings()[7].any()


def test_the_compiler_is_given_the_store_as_it_was_edited(source, tmp_path):
    name = "model.layers.2.mlp.up_proj.weight"
    store = wb.open(source)
    edited = store.replace({name: store["model.layers.3.mlp.up_proj.weight"]})
    given = flags(wb.axera.prepare(edited, tmp_path, run=False))["--input_path"]
    assert given == str(tmp_path / "huggingface")
    assert wb.diff(store, given).table.query("status != 'same'").index.tolist() == [name]


def test_a_remote_model_is_saved_for_the_compiler(source, tmp_path):
    with server.serve(source) as running:
        prepared = wb.axera.prepare(f"{running.url}/model.safetensors", tmp_path, run=False)
    assert set(wb.diff(source, flags(prepared)["--input_path"]).table["status"]) == {"same"}
    np.testing.assert_array_equal(prepared.embeddings()[" cat"], wb.open(source).embeddings()[" cat"])


def test_a_gemma_4_with_other_towers(tmp_path):
    shapes = {"embed_tokens": (9, 8), "embed_tokens_per_layer": (9, 24), "per_layer_model_projection": (24, 8)}
    shapes["per_layer_projection_norm"] = (4,)
    tensors = {f"model.language_model.{name}.weight": np.ones(shape, "f4") for name, shape in shapes.items()}
    config = {"model_type": "gemma4", "text_config": {"model_type": "gemma4_text", "num_hidden_layers": 6}}
    written = wb.axera.prepare(tensors, tmp_path, config=config, run=False).config
    assert written["filename_post_axmodel"] == "gemma4_text_post.axmodel"
    assert written["layer_types"] == ["sliding_attention"] * 5 + ["full_attention"]
    assert (written["sliding_window"], written["hidden_size_per_layer_input"]) == (512, 4)
    assert json.loads((tmp_path / "huggingface" / "config.json").read_text()) == config


@pytest.mark.parametrize("builder", ["llm_build", "llm_build2"])
def test_pulsar2_runs_where_it_is_installed(source, tmp_path, pulsar2, capsys, builder):
    pulsar2(BUILD)
    prepared = wb.axera.prepare(source, tmp_path / "-out $(x)", builder=builder)
    assert capsys.readouterr().out.startswith("building llama 1 ")
    assert prepared.check().empty
    assert "shapes agree" in prepared._repr_html_()
    pulsar2("")
    with pytest.raises(wb.axera.CompileError, match="an earlier run left"):
        prepared.compile()


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("sys.exit('model_type error llama')", r"(?s)status 1\..*model_type error llama"),
        ("os.kill(os.getpid(), 9)", "32 GB"),
        ("", "not complete. None of the 6 layers"),
    ],
)
def test_a_failed_build_is_an_error(source, tmp_path, pulsar2, code, expected):
    pulsar2(code)
    with pytest.raises(wb.axera.CompileError, match=expected):
        wb.axera.prepare(source, tmp_path / "out")


def test_output_is_live_and_an_interrupt_ends_the_compiler(source, tmp_path, pulsar2, monkeypatch):
    class Interrupted:
        def write(self, text):
            raise KeyboardInterrupt(text)

    pulsar2("time.sleep(60)")
    prepared = wb.axera.prepare(source, tmp_path / "out", run=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", Interrupted())
        with pytest.raises(KeyboardInterrupt, match="building llama") as caught:
            prepared.compile()
    with pytest.raises(ProcessLookupError):
        os.kill(int(str(caught.value).split()[-1]), 0)


def run_both(source, folder, device, prompt):
    prepared = wb.axera.prepare(source, folder, chunk=8, context=63, prefill=24, run=False)
    standin.compile_layers(flags(prepared)["--input_path"], folder)
    runtime = wb.axera.open(folder)
    assert runtime.check(device).query("subject != 'tokenizer'").empty
    models = device.load(runtime), wb.axera.reference(source, chunk=8, context=63, dtype="bfloat16")
    return prepared, *(model.generate(prompt, max_new_tokens=12) for model in models)


def test_a_llama_from_checkpoint_to_text(source, tmp_path, connect_local):
    _, on_npu, on_cpu = run_both(source, tmp_path / "out", connect_local(), "the cat and the dog")
    assert on_npu.text
    assert (on_npu.tokens, on_npu.text) == (on_cpu.tokens, on_cpu.text)


def test_gemma_4_from_checkpoint_to_tokens(tmp_path, connect_local):
    torch, transformers = needs.package("torch"), needs.package("transformers")
    from tests.axera.random_models import MODELS, SMALL

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("gemma4_text", **SMALL | MODELS["gemma4"][1])
    config.tie_word_embeddings = False  # or a random model only repeats its last token
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(tmp_path / "source")
    prepared, on_npu, on_cpu = run_both(tmp_path / "source", tmp_path / "out", connect_local(), list(range(3, 22)))
    assert on_npu.tokens == on_cpu.tokens
    assert len(set(on_npu.tokens)) > 3
    assert " llm_build " in prepared.command

    state = model.model.state_dict()
    assert (tmp_path / "out" / EMBEDDINGS_BIN).read_bytes() == state["embed_tokens.weight"].view(
        torch.uint8
    ).numpy().tobytes()
    sides = {"embed_tokens_per_layer": "f2", "per_layer_model_projection": "f4", "per_layer_projection_norm": "f4"}
    for name, dtype in sides.items():
        expected = state[f"{name}.weight"].float().numpy().astype(dtype)
        np.testing.assert_array_equal(np.load(tmp_path / "out" / f"{name}.weight.npy"), expected, strict=True)
    assert prepared.embeddings("per_layer").shape == (96, 24)
