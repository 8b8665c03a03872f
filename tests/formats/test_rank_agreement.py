"""Ranks that do not belong together, and a rank that is alone."""

import shutil
import zipfile

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.formats.test_ranks import assert_is_no_model, damaged, save_meta, written  # noqa: F401


def change(path, edit):
    torch = needs.package("torch")
    state = torch.load(path, weights_only=False)
    edit(state)
    torch.save(state, path)


def errors(store):
    return store.check().query("severity == 'error'")["subject"].tolist()


def test_metas_ranks_of_two_models(tmp_path):
    (other := tmp_path / "other").mkdir()
    save_meta(other, 2, seed=1)
    save_meta(tmp_path, 2)
    assert not errors(wb.open(tmp_path))
    shutil.copy(other / "consolidated.01.pth", tmp_path)
    store = damaged(tmp_path, "consolidated.00.pth and consolidated.01.pth should hold the same .*norm.weight")
    assert len(errors(store)) == 1
    assert_is_no_model(store, tmp_path / "out")
    assert store.save(tmp_path / "out.safetensors", partial=True)


def test_slices_of_two_sizes(tmp_path):
    save_meta(tmp_path, 2)
    name = "layers.0.feed_forward.w1.weight"
    change(tmp_path / "consolidated.01.pth", lambda state: state.update({name: state[name][:4].clone()}))
    with pytest.raises(wb.WorkbenchError, match=r"an equal slice of .*\(6, 8\).*\(4, 8\)"):
        wb.open(tmp_path)
    assert wb.open(tmp_path, axes={"w1": 0})[name].shape == (10, 8)


def test_repeated_heads_are_compared(tmp_path):
    save_meta(tmp_path, 4, kv_heads=2)
    change(tmp_path / "consolidated.03.pth", lambda state: state["layers.0.attention.wv.weight"].add_(1))
    damaged(tmp_path, "consolidated.02.pth and consolidated.03.pth should hold the same layers.0.attention.wv.weight")


def test_check_compares_what_opening_passed_over(tmp_path):
    for rank in (0, 1):
        table = np.ones((300, 300))
        table[-1, -1] = rank
        tensors = {"w": np.ones(2), "table": table, "norm": np.array([1, np.inf]), "seed": np.array([rank, 7])}
        wb.open(tensors).save(tmp_path / "tp" / f"rank{rank}.safetensors")
    store = wb.open(tmp_path / "tp", axes={"w": 0, "*": None}).drop("norm")
    assert store.check()[["severity", "subject"]].to_numpy().tolist() == [["error", "table"], ["note", "seed"]]
    assert errors(store.rename({"table": "renamed"})) == ["table"]
    assert store.select("w").check().empty
    in_memory = store.copy()
    shutil.rmtree(tmp_path / "tp")
    assert in_memory.check().empty


@pytest.mark.usefixtures("written")
def test_megatrons_ranks_and_stages():
    assert not errors(wb.open("megatron-tp2-pp1"))
    name = "decoder.layers.0.pre_mlp_layernorm.weight"
    change("megatron-tp2-pp2/mp_rank_01_001/model_optim_rng.pt", lambda state: state["model"][name].add_(1))
    damaged("megatron-tp2-pp2", "the same decoder.layers.1.pre_mlp_layernorm.weight")


def test_a_pipelines_tied_table_is_compared(tmp_path):
    torch = needs.package("torch")
    models = [
        {"language_model": {"embedding": {"word_embeddings": {"weight": torch.ones(5, 4)}}}},
        {"word_embeddings_for_head": {"weight": torch.zeros(5, 4)}},
    ]
    for stage, model in enumerate(models):
        (folder := tmp_path / f"mp_rank_00_00{stage}").mkdir()
        torch.save({"model": model}, folder / "model_optim_rng.pt")
    damaged(tmp_path, "mp_rank_00_001/model_optim_rng.pt should hold the same .*word_embeddings.weight")


def test_zero_partitions_of_two_steps(written):  # noqa: F811
    (path,) = written.glob("zero2/*/*rank_1_mp*optim_states.pt")
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, np.float32(3).tobytes() if data == np.float32(2).tobytes() else data)
    with pytest.raises(wb.WorkbenchError, match="step 2.* has 3.* different saves"):
        wb.open("zero2")


@pytest.mark.parametrize(
    ("shapes", "file"),
    [
        ({"layers.0.attention.wq.weight": (4, 8)}, "consolidated.00.pth"),
        ({"tok_embeddings.weight": (16, 4), "norm.weight": (8,)}, "consolidated.00.pth"),
        ({"tok_embeddings.weight": (16, 4), "output.weight": (8, 8)}, "consolidated.00.pth"),
        ({"model.layers.0.attention.wo.weight": (8, 4)}, "consolidated.00.pth"),
        ({"layers.0.attention.wo.weight": (8, 4)}, "consolidated.00.safetensors"),
    ],
)
def test_a_lone_rank_is_known_by_its_shapes(tmp_path, shapes, file):
    saved = wb.open({name: np.ones(shape) for name, shape in shapes.items()}).save(tmp_path / f"part.{file[16:]}")
    path = shutil.move(saved.checkpoint.name, tmp_path / file)
    for source in (path, tmp_path):
        assert_is_no_model(damaged(source, "one of 2 ranks, and its folder lacks consolidated.01"), tmp_path / "out")


def test_a_narrow_token_table_beside_whole_attention_is_no_slice(tmp_path):
    shapes = {"tok_embeddings.weight": (16, 4), "norm.weight": (8,), "layers.0.attention.wo.weight": (8, 8)}
    wb.open({name: np.ones(shape) for name, shape in shapes.items()}).save(tmp_path / "factored.pt")
    assert wb.open(tmp_path / "factored.pt").check().empty


def test_a_later_rank_is_known_by_its_name_and_a_whole_model_passes(tmp_path):
    shapes = {"tok_embeddings.weight": (16, 8), "output.weight": (2, 8), "norm.weight": (8,)}  # a classifier
    store = wb.open({name: np.ones(shape) for name, shape in shapes.items()})
    assert store.save(tmp_path / "a" / "consolidated.00.pth").check().empty
    assert wb.open(tmp_path / "a").check().empty
    path = shutil.move(tmp_path / "a" / "consolidated.00.pth", tmp_path / "consolidated.03.pth")
    assert_is_no_model(wb.open(path), tmp_path / "out")
