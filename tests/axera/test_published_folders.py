"""Folders laid out as AXERA publishes them give the same logits on the stand-in as the plain layout."""

import json
import shlex

import numpy as np
import pytest

import workbench as wb
from tests.axera import standin
from tests.axera.axmodel_writer import write_hollow_folder
from workbench.axera.device.transfer import DevicePath
from workbench.axera.layer_files import builds_in, numbers_in
from workbench.axera.layout import EMBEDDINGS_BIN, Layout

FIRST = "llama_p8_l0_together.axmodel"
PROMPT = list(range(5, 25))
KINDS = ["sliding_attention", "sliding_attention", "full_attention"]


def update_config(folder, **values):
    config = json.loads((folder / "config.json").read_text()) | values
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def write_beside_tokenizer(folder, name="gemma_4_e2b_it_tokenizer", **values):
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps({"text_config": values}))


def errors(folder):
    return list(wb.axera.open(folder).check().query("severity == 'error'").message)


def logits(device, folder):
    assert errors(folder) == []
    with device.load(folder) as model:
        return model.logits(PROMPT)


def test_the_config_comes_before_the_tokenizer_s_folder(tmp_path):
    folder = write_hollow_folder(tmp_path, per_layer=4)
    write_beside_tokenizer(folder, "a_draft_model", sliding_window=7, layer_types=KINDS[::-1])
    (folder / "a_tokenizer").mkdir()
    (folder / "a_tokenizer" / "config.json").write_text("{")
    assert "no layer_types" in errors(folder)[0]
    assert "is not valid JSON" in wb.axera.open(folder).check().query("severity == 'warning'").message.item()
    write_beside_tokenizer(folder, sliding_window=512, layer_types=KINDS)
    assert (Layout.find(folder).windows(), errors(folder)) == ([512, 512, 0], [])
    update_config(folder, layer_types=KINDS[::-1])
    assert Layout.find(folder).windows() == [0, 512, 512]
    update_config(folder, sliding_window=9)
    assert Layout.find(folder).windows() == [0, 9, 9]


def test_windows_from_the_tokenizer_s_folder_reach_the_npu(tmp_path, connect_local):
    device, folder = connect_local(), standin.compile_model(wb.example(), tmp_path / "model")
    unwindowed = logits(device, folder)
    attention = {"sliding_window": 4, "layer_types": ["sliding_attention"] * Layout.find(folder).layer_count}
    update_config(folder, **attention)
    expected = logits(device, folder)
    assert not np.array_equal(expected, unwindowed)
    update_config(folder, sliding_window=None, layer_types=None)
    write_beside_tokenizer(folder, **attention)
    np.testing.assert_array_equal(logits(device, folder), expected)


@pytest.mark.parametrize("empty", ["", "\n", "{}"])
def test_an_empty_config_gives_way_to_the_tokenizer_s(tmp_path, empty):
    folder = write_hollow_folder(tmp_path, per_layer=4)
    (folder / "config.json").write_text(empty)
    write_beside_tokenizer(folder, "a_tokenizer", hidden_size=64, num_hidden_layers=9)  # a larger model's
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "hidden_size_per_layer_input": 4}
    write_beside_tokenizer(folder, sliding_window=512, layer_types=KINDS, **sizes)
    assert (Layout.find(folder).windows(), errors(folder)) == ([512, 512, 0], [])
    (folder / "gemma4_text_p8_l2_together.axmodel").unlink()
    assert "lacks 1 of 3 layers" in errors(folder)[0]


def test_a_number_of_layers_that_nothing_states_is_not_vouched_for(tmp_path):
    folder = write_hollow_folder(tmp_path)
    assert "layers" not in set(wb.axera.open(folder).check().subject)
    (folder / "config.json").write_text("")
    (folder / "llama_p8_l2_together.axmodel").unlink()
    runtime = wb.axera.open(folder)
    assert "the 2 that are here" in runtime.check().query("severity == 'warning'").message.item()
    assert "Every file is there" not in runtime._repr_html_()
    assert "lacks 1 of 3" in wb.axera.open(folder, {"axmodel_num": 3}).check().message[0]


def run_script(folder="build", layers=3, hidden=16, name="llama_p8_l%d_together.axmodel"):
    return (
        f'./main_ax650 \\\n--system_prompt "It\'s a helper." \\\n--template_filename_axmodel "{folder}/{name}" \\\n'
        f"--axmodel_num {layers} \\\n--tokens_embed_size {hidden} \\\n--live_print 1\n"
    )


def published(root, files):
    """A repository with an empty config.json, the build in a subfolder, and these other files."""
    folder = write_hollow_folder(root / "build")
    (folder / "config.json").unlink()
    for name, text in ({"config.json": ""} | files).items():
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).write_bytes(text.encode("gbk"))
    return folder


def config_text(layers, **others):
    return json.dumps({"hidden_size": 16, "num_hidden_layers": layers} | others)


SIZES, DEEPER = config_text(3, vocab_size=32, num_attention_heads=4, num_key_value_heads=2), config_text(9)
STATING_THREE = {
    "a script": {"run_ax650.sh": run_script()},
    "Windows line ends": {"run.sh": run_script().replace("\n", "\r\n")},
    "carriage returns alone": {"run.sh": ("# For AX650\n" + run_script()).replace("\n", "\r")},
    "variables": {"run.sh": "A=./build/\nN='3' # all\n" + run_script("${A}", "$N", 0).replace("_num ", "_num=")},
    "a renamed folder": {"run.sh": run_script("as-published")},
    "a comment": {"run.sh": "# " + run_script(layers=9).replace("\\\n", "") + run_script()},
    "two builds": {"run_a.sh": run_script("deep", 9), "run_b.sh": run_script(), "deep/README.md": ""},
    "a script before a config": {"run.sh": run_script(), "config.json": '{"a": 1}', "tokenizer/config.json": DEEPER},
    "the tokenizer's config": {"config.json": '{"model_name": "a"}', "a_tokenizer/config.json": SIZES},
    "the top config": {"config.json": SIZES},
    "a deeper model's tokenizer": {"run.sh": run_script(), "tokenizer/config.json": DEEPER},
    "a shallower model's tokenizer": {"run.sh": run_script(), "tokenizer/config.json": config_text(2)},
    "a wider build of that name": {"run_a.sh": run_script(), "run_b.sh": run_script("/opt/7b/build", 9, 64)},
    "a deeper build of that name": {"run.sh": run_script() + run_script("./3b/build", 9), "3b/build/README.md": ""},
    "defaults": {"run.sh": 'A="${A:-build}"; N=${1:-3}\n' + run_script("$A", "$N")},
    "after a branch": {"run.sh": "if [ -f a ]; then\n  rm a\nfi\nN=3\n" + run_script(layers="$N")},
    "comments in GBK": {"run.sh": "# 运行模型\n" + run_script()},
    "a prompt of two lines": {"run.sh": run_script().replace("--axmodel", '--prompt "The #1;\nif so" --axmodel')},
    "spaces after backslashes": {"run.sh": run_script().replace("\\\n", "\\ \n")},
    "an array": {"run.sh": "OPTIONS=(\n" + run_script().replace("\\\n", "\n") + ")"},
}


@pytest.mark.parametrize("files", STATING_THREE.values(), ids=STATING_THREE)
def test_a_lost_last_layer_is_found_by_the_files_around_the_build(tmp_path, files):
    folder = published(tmp_path / "repository", files)
    for opened in (folder.parent, folder):
        assert set(wb.axera.open(opened).check().severity) == {"note"}
    (folder / "llama_p8_l2_together.axmodel").unlink()
    for opened in (folder.parent, folder):
        assert "lacks 1 of 3 layers: llama_p8_l2_together.axmodel" in errors(opened)[0]
    assert wb.axera.open(folder, {"axmodel_num": 2}).layout.missing_layers == []


@pytest.mark.parametrize(
    "script",
    [
        run_script("other", 9, hidden=64),
        run_script("other", 2),
        run_script(layers=9, name="qwen2_p8_l%d_together.axmodel"),
        run_script(layers="$1"),
        run_script(layers=10**12),
        "A=$A$A$A$A\n" * 100 + run_script(layers="$A"),
        run_script("as-published") + run_script("not-downloaded", 9),
        "if [ $1 = small ]; then\nA=build\nN=3\nelse\nA=deep\nN=9\nfi\n" + run_script("$A", "$N"),
        "N=9\ncase $1 in\n  small) N=3 ;;\nesac\n" + run_script(layers="$N"),
    ],
    ids=["wider", "shallower", "another family", "an argument", "absurd", "swelling", "at odds", "if", "case"],
)
def test_a_script_that_is_not_about_the_build_settles_nothing(tmp_path, script):
    folder = published(tmp_path / "repository", {"run.sh": script})
    assert errors(folder.parent) == [] and Layout.find(folder.parent).doubt_about_layers


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": config_text(9, vocab_size=5000)},
        {"config.json": config_text(9, vocab_size=32, num_attention_heads=4, num_key_value_heads=1)},
        {"config.json": config_text(9, patch_size=14)},
        {"config.json": config_text(9, template_filename_axmodel=FIRST.replace("l0", "l%d")), FIRST: ""},
    ],
    ids=["another vocabulary", "another cache", "a vision model", "the build above"],
)
def test_another_model_s_config_in_the_folder_above_settles_nothing(tmp_path, files):
    folder = published(tmp_path / "models", files)
    assert errors(folder) == [] and Layout.find(folder).doubt_about_layers


def test_corrupt_scripts_give_findings_and_no_exception(tmp_path):
    folder, random = published(tmp_path / "repository", {}), np.random.default_rng(0)
    for _ in range(100):
        data = np.frombuffer(STATING_THREE["variables"]["run.sh"].encode(), np.uint8).copy()
        data[random.integers(len(data), size=3)] = random.integers(140, size=3)
        (folder.parent / "run.sh").write_bytes(data.tobytes())
        assert Layout.find(folder).layer_count >= 1


def test_load_refuses_a_lost_last_layer_and_warns_where_it_cannot_know(tmp_path, connect_local):
    device, root = connect_local(), tmp_path / "repository"
    folder = standin.compile_model(wb.example(), root / "build")
    expected, names = logits(device, root), Layout.find(root).layer_names
    (folder / "config.json").write_text("")
    with pytest.warns(UserWarning, match="No config or run script settles how many layers"):
        np.testing.assert_array_equal(logits(device, root), expected)
    (root / "run.sh").write_text(run_script(layers=len(names), hidden=128))
    np.testing.assert_array_equal(logits(device, root), expected)
    (folder / names[len(names) - 1]).unlink()
    for place in (root, folder, DevicePath(str(folder))):
        with pytest.raises(wb.WorkbenchError, match=r"lacks 1 of .*run\.sh"):
            device.load(place)


def test_the_outer_config_decides_whether_the_head_is_tied():
    store = wb.example()
    untied = store.replace({"lm_head.weight": store["model.embed_tokens.weight"]})
    config = {"tie_word_embeddings": True, "text_config": dict(store.config)}
    assert store.config["tie_word_embeddings"] is False
    tied = wb.axera.reference(store.drop("lm_head.weight"), config=config)
    np.testing.assert_array_equal(tied.logits(PROMPT), wb.axera.reference(untied).logits(PROMPT))


def test_spare_rows_and_an_empty_config(tmp_path, connect_local):
    device, root = connect_local(), tmp_path / "repository"
    folder = standin.compile_model(wb.example(), root / "build")
    expected, table = logits(device, root), (folder / EMBEDDINGS_BIN).read_bytes()
    (folder / EMBEDDINGS_BIN).write_bytes(table * 2)  # as large as a model twice as wide has
    assert "same model" in errors(root)[0]
    (folder / EMBEDDINGS_BIN).write_bytes(table + b"\x7f" * (3 * 128 * 2))
    np.testing.assert_array_equal(logits(device, root), expected)
    assert "3 spare rows" in wb.axera.open(root).check().query("severity == 'warning'").message.item()
    (folder / "config.json").unlink()
    (root / "config.json").touch()
    (root / "run.sh").write_text(run_script(layers=wb.example().config["num_hidden_layers"], hidden=128))
    for data in (table + b"\x7f" * (3 * 128 * 2), table):
        (folder / EMBEDDINGS_BIN).write_bytes(data)
        assert wb.axera.open(root).embeddings().shape == (512, 128)
        np.testing.assert_array_equal(logits(device, root), expected)


def test_decode_only_and_padded_names(tmp_path, connect_local):
    device, folder = connect_local(), standin.compile_model(wb.example(), tmp_path / "all" / "build", histories=())
    expected = logits(device, folder)
    reference = wb.axera.reference(wb.example()).logits(PROMPT)
    assert np.linalg.norm(expected - reference) < 0.05 * np.linalg.norm(reference)
    for template, is_stated in [("llama_l%d.axmodel", False), ("llama_l%02d.axmodel", False), ("%02d.axmodel", True)]:
        for number, name in Layout.find(folder).layer_names.items():
            (folder / name).rename(folder / (template % number))
        update_config(folder, template_filename_axmodel=template if is_stated else None)
        np.testing.assert_array_equal(logits(device, folder if is_stated else folder.parent), expected)


def test_a_decode_only_folder_is_mended(tmp_path):
    folder = standin.compile_model(wb.example(), tmp_path / "build", histories=())
    for number, name in Layout.find(folder).layer_names.items():
        (folder / name).rename(folder / f"llama_l{number}.axmodel")
    (folder / "config.json").unlink()
    wb.axera.open(folder).mend(wb.example())
    assert wb.axera.open(folder).config["template_filename_axmodel"] == "llama_l%d.axmodel"


def test_which_names_make_a_build():
    padded = [f"a_l{number:02}.axmodel" for number in range(12)]
    assert builds_in([*padded, "clip_vit_l14.axmodel"]) == {"a_l%02d.axmodel": 12}
    assert builds_in([*padded, "a_p8_l0_together.axmodel"]) == {"a_p8_l%d_together.axmodel": 1}
    assert numbers_in(padded, "a_l%02d.axmodel") == list(range(12))
    assert numbers_in(padded, "a_l%d.axmodel") == [10, 11]


def test_internvl_s_language_model_is_prepared(tmp_path):
    store = wb.example()
    tensors = {f"language_model.{name}": store[name].numpy() for name in store.table.index}
    tensors["vision_model.embeddings.position_embedding"] = np.ones((1, 5, 8), np.float32)
    config = {"model_type": "internvl_chat", "llm_config": dict(store.config)}
    prepared = wb.axera.prepare(tensors, tmp_path / "out", config=config, run=False)
    plain = wb.axera.prepare(store, tmp_path / "plain", run=False)
    for key in ("axmodel_num", "tokens_embed_num", "tokens_embed_size", "template_filename_axmodel"):
        assert prepared.config[key] == plain.config[key]
    assert (prepared.path / EMBEDDINGS_BIN).read_bytes() == (plain.path / EMBEDDINGS_BIN).read_bytes()
    assert "llm_config" in json.loads((prepared.path / "huggingface" / "config.json").read_text())


def test_model_type_and_the_older_builder(tmp_path):
    usual = wb.axera.prepare(wb.example(), tmp_path / "usual", run=False)
    assert "--model_type" not in usual.command and 'builder="llm_build"' in repr(usual)
    named = wb.axera.prepare(wb.example(), tmp_path / "named", model_type="omni_text", builder="llm_build", run=False)
    words = shlex.split(named.command)
    assert words[words.index("--model_type") + 1] == "omni_text" and "only llm_build" not in repr(named)
    assert named.config["template_filename_axmodel"] == "omni_text_p128_l%d_together.axmodel"
    for wrong in ("", "--chip", "../a", 3):
        with pytest.raises(wb.WorkbenchError, match="model_type= takes"):
            wb.axera.prepare(wb.example(), tmp_path / "wrong", model_type=wrong, run=False)
