"""Opening and checking runtime folders, with one fault planted at a time."""

import dataclasses
import json
import random
import re
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests import server
from tests.axera.axmodel_writer import layer_groups, post_groups, write_axmodel, write_hollow_folder
from tests.formats.suite import corrupted
from workbench.axera.layout import EMBEDDINGS_BIN, EMBEDDINGS_NPY, SIDE_FILES, Layout

LAYER, POST = "llama_p8_l1_together.axmodel", "llama_post.axmodel"


@pytest.fixture
def folder(tmp_path):
    return write_hollow_folder(tmp_path / "it's <b>here")


@pytest.fixture
def gemma(tmp_path):
    folder = write_hollow_folder(tmp_path / "gemma", per_layer=4)
    configure(folder, layer_types=["sliding_attention"] * 2 + ["full_attention"], sliding_window=4)
    return folder


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def problems(folder, device=None, **options):
    found = wb.axera.open(folder, **options).check(device).query("severity != 'note'")
    return "\n".join(f"{level} {subject}: {text}" for level, subject, text in found.itertuples(index=False))


def test_a_sound_folder(folder):
    runtime = wb.axera.open(folder)
    assert (runtime.path, runtime.config["axmodel_num"], problems(folder)) == (folder, 3, "")
    table = runtime.table
    assert table["role"].tolist() == ["layer"] * 3 + ["post", "embeddings"]
    assert table["bytes"].to_dict() == {name: (folder / name).stat().st_size for name in table.index}
    assert table.loc[LAYER, ["layer", "hidden_size", "kv_width", "context", "chunk", "prefill"]].tolist() == [
        1,
        16,
        8,
        63,
        8,
        24,
    ]
    assert (runtime.model(1).name, runtime.model("post").name) == (LAYER, POST)
    assert "shapes agree" in runtime._repr_html_()
    assert "<b>here" not in runtime._repr_html_()
    with pytest.raises(FileNotFoundError, match="0, 1, 2"):
        runtime.model(3)


def test_an_error_leaves_out_the_signature_of_a_url(folder):
    with server.serve(folder) as served, pytest.raises(ValueError, match="is not one folder") as caught:
        Layout.find(f"{served.url}/{POST}?signature=secret")
    assert POST in str(caught.value) and "secret" not in str(caught.value)


def test_the_path_is_the_subfolder_with_the_models(tmp_path):
    for name in ("another", "gemma-4-E2B-it_axmodel"):
        write_hollow_folder(tmp_path / name)
    assert wb.axera.open(tmp_path).path == tmp_path / "gemma-4-E2B-it_axmodel"
    assert problems(tmp_path) == ""


def rewrite(name, groups, **model):
    return lambda folder: write_axmodel(folder / name, groups, **model)


def cut(name, count):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-count])


SOUND = layer_groups(16, 8)
FAULTS = {
    "a missing layer": (lambda folder: (folder / LAYER).unlink(), f"error layers: .*lacks 1 of 3 layers: {LAYER}"),
    "a missing last layer": (lambda folder: configure(folder, axmodel_num=4), "error layers: .*l3_together"),
    "a layer too many": (lambda folder: configure(folder, axmodel_num=2), "error .*l2_together.* would be left out"),
    "no post model": (lambda folder: (folder / POST).unlink(), f"error post model: .*Checked: .*{POST}"),
    "no embeddings": (lambda folder: (folder / EMBEDDINGS_BIN).unlink(), rf"error .*\.npy, .*{EMBEDDINGS_BIN}"),
    "cut embeddings": (cut(EMBEDDINGS_BIN, 2), "error embeddings: .*1,022 bytes"),
    "a cut layer": (cut(LAYER, 30), f"error {LAYER}: .*truncated"),
    "an empty layer": (lambda folder: (folder / LAYER).write_bytes(b""), f"error {LAYER}: "),
    "hidden size": (
        rewrite(LAYER, layer_groups(24, 8)),
        f"error {LAYER}: The hidden size is 24 .* 16 in 2 other files",
    ),
    "cache width": (rewrite(LAYER, layer_groups(16, 4)), f"error {LAYER}: The KV cache's width is 4"),
    "context": (rewrite(LAYER, layer_groups(16, 8, contexts=(31,))), rf"error {LAYER}: .* is 31\+1.*but 63\+1"),
    "no layer at all": (rewrite(LAYER, post_groups(16, 32)), f"error {LAYER}: .*a layer takes"),
    "post's input": (rewrite(POST, post_groups(24, 32)), f"error hidden size: .*16 in the layers, 24 in {POST}"),
    "post's output": (rewrite(POST, post_groups(16, 40)), f"error vocabulary: .*32 in the config, 40 in {POST}"),
    "top k": (rewrite(POST, [(post_groups(16, 32)[0][0], {"indices": ("uint32", [1, 5])})]), "error .*--post_topk"),
    "vocabulary": (lambda folder: configure(folder, tokens_embed_num=33), r"error embeddings: .*\(33, 16\).*\n.*33 in"),
    "heads": (lambda folder: configure(folder, num_key_value_heads=2, head_dim=8), "error config: .*16 wide"),
    "no number": (lambda folder: configure(folder, tokens_embed_size="wide"), "error .*should be a whole number"),
    "chips": (rewrite(LAYER, SOUND, chip="AX620E"), f"error {LAYER}: The chip is AX620E .*but AX650"),
    "compilers": (rewrite(POST, post_groups(16, 32), compiler="6.0"), f"warning {POST}: .* is 6.0 .*but 5.1"),
    "template": (lambda folder: configure(folder, template_filename_axmodel="x_%d"), "warning config: .*x_%d"),
    "Fortran order": (
        lambda folder: np.save(folder / EMBEDDINGS_NPY, np.zeros((16, 32), "f4").T),
        "error embeddings: .*C order",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_found_and_nothing_else(folder, fault):
    plant, expected = FAULTS[fault]
    runtime = wb.axera.open(folder)
    plant(folder)
    assert re.fullmatch(f"{expected}.*", problems(runtime))
    assert "shapes agree" not in runtime._repr_html_()


def test_embeddings_of_another_model_show_without_a_config(folder):
    (folder / "config.json").unlink()
    np.save(folder / EMBEDDINGS_NPY, np.zeros((32, 24), "f4"))
    assert "24 in the embeddings, 16 in the layers" in problems(folder)
    assert f"warning {EMBEDDINGS_BIN}: It has 1,024 bytes" in problems(folder)


def test_gemma_4_needs_its_side_files_and_settings(gemma):
    write_axmodel(gemma / "gemma4_text_p8_l2_together.axmodel", layer_groups(16, 16, per_layer=4))
    assert problems(gemma) == ""  # its full layers have a wider cache
    config = wb.axera.open(gemma).config
    assert "no hidden_size_per_layer_input" in problems(gemma, config=config | {"hidden_size_per_layer_input": 0})
    assert re.match("error config: .*no layer_types", problems(gemma, config=config | {"layer_types": None}))
    assert "should be a list" in problems(gemma, config=config | {"layer_types": 5})
    assert "should be a number" in problems(gemma, config=config | {"rms_norm_eps": "small"})
    shared = {"layer_types": ["full_attention", *["sliding_attention"] * 2], "num_kv_shared_layers": 1}
    assert "l2_together.axmodel has K_cache" in problems(gemma, config=config | shared)
    for _, name in SIDE_FILES.values():
        (gemma / name).unlink()
        assert name in problems(gemma)


def test_a_lost_last_layer_shows_in_the_side_files_where_the_config_has_no_count(gemma):
    (gemma / "gemma4_text_p8_l2_together.axmodel").unlink()
    found = problems(gemma, config={"hidden_size": 16, "hidden_size_per_layer_input": 4})
    assert "lacks 1 of 3 layers" in found and "embed_tokens_per_layer.weight.npy; if" in found


def test_a_model_on_a_server(folder):
    with server.serve(folder) as running:
        model = wb.axera.open(f"{running.url}/{LAYER}")
    assert model.table.equals(wb.axera.open(folder / LAYER).table)
    assert model.path == f"{running.url}/{LAYER}"


def test_embeddings_open_where_nothing_is_compiled(tmp_path):
    table = np.random.default_rng(0).normal(size=(10, 6)).astype(ml_dtypes.bfloat16)
    table.tofile(tmp_path / EMBEDDINGS_BIN)
    runtime = wb.axera.open(tmp_path, SimpleNamespace(text_config=SimpleNamespace(hidden_size=6, vocab_size=None)))
    assert runtime.path == tmp_path
    assert runtime.check()["subject"].tolist() == ["layers", "post model"]
    embeddings = runtime.embeddings(tokenizer=list("abcdefghij"))
    np.testing.assert_array_equal(embeddings["c"], table[2].astype("f4"))
    assert len(embeddings.neighbors("c", k=3)) == 3
    with pytest.raises(wb.WorkbenchError, match="hidden_size"):
        wb.axera.open(tmp_path).embeddings()


def test_a_per_layer_table_of_full_size_opens(tmp_path):
    shape, row = (262_144, 35 * 256), np.arange(35 * 256).astype("<f2")
    with (tmp_path / SIDE_FILES["table"][1]).open("wb") as file:  # all but its last row is a hole
        np.lib.format.write_array_header_1_0(file, {"descr": "<f2", "fortran_order": False, "shape": shape})
        file.seek((shape[0] - 1) * row.nbytes, 1)
        file.write(row.tobytes())
    config = {"text_config": {"hidden_size_per_layer_input": 256, "num_hidden_layers": 35, "vocab_size": shape[0]}}
    embeddings = wb.axera.open(tmp_path, config).embeddings("per_layer")
    assert embeddings.shape == shape
    np.testing.assert_array_equal(embeddings[shape[0] - 1], row)
    assert "262,144" in embeddings._repr_html_()


def test_against_a_device(folder, connect_local):
    device = connect_local()
    assert problems(folder, device) == ""
    found = problems(folder, connect_local(chip="AX630C", cmm_kb=10))
    assert re.fullmatch("error chip: The device is an AX630C.*compiled for AX650.*\nerror CMM: .*10.2 kB.*", found)
    assert problems(folder / POST, dataclasses.replace(device.info, cmm_free_bytes=1 << 20)).startswith("warning CMM")
    assert problems(folder, dataclasses.replace(device.info, disk_free_bytes=0)) == ""  # nothing is copied
    with pytest.raises(wb.WorkbenchError, match="connect"):
        problems(folder, "local")


def test_files_that_were_uploaded_need_no_more_disk(gemma, board, monkeypatch):
    full = dataclasses.replace(board.info, disk_free_bytes=100)
    monkeypatch.setattr(type(board), "info", full)
    assert problems(gemma, board).startswith("error disk: The upload needs")
    board.upload(gemma)
    assert problems(gemma, board) == ""
    with open(gemma / EMBEDDINGS_BIN, "ab") as file:  # the old copy stays until the new one is whole
        file.write(bytes(32))
    assert board.upload_bytes(gemma) == (gemma / EMBEDDINGS_BIN).stat().st_size
    assert "AXCL cards" in problems(gemma, dataclasses.replace(full, card=0))


def test_a_corrupt_layer_never_breaks_the_check(tmp_path):
    folder, rng = write_hollow_folder(tmp_path, layers=2), random.Random(1)
    sound, runtime, found = (folder / LAYER).read_bytes(), wb.axera.open(folder), 0
    for _ in range(30):
        (folder / LAYER).write_bytes(corrupted(sound, rng))
        found += "error" in set(runtime.check()["severity"])
    assert found > 10
