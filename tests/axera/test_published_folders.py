"""Folders laid out as AXERA publishes them give the same logits on the stand-in as the plain layout."""

import json
import shlex

import numpy as np
import pytest

import workbench as wb
from tests.axera import standin
from tests.axera.axmodel_writer import write_hollow_folder
from workbench.axera.layer_files import builds_in, numbers_in
from workbench.axera.layout import EMBEDDINGS_BIN, Layout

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
    assert "the 2 that are here" in wb.axera.open(folder).check().query("subject == 'layers'").message.item()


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
