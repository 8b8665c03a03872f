import json
import pickle
import shutil
import sys

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.formats.suite import FormatSuite, messages, open_damaged
from workbench.formats import orbax, zarr_chunks

ocp = needs.package("orbax.checkpoint")
serialization = needs.package("flax.serialization")
TREE = {"params": {"blocks.3": {"w": np.arange(12.0).reshape(4, 3)}, "layer_0/attn": {"w": np.ones(2)}}}
NAMES = ["params/blocks.3/w", "params/layer_0/attn/w"]


def save(folder, tree, **options):
    chunks = ocp.SaveArgs(chunk_byte_size=256)
    save_args = dict.fromkeys(tree, chunks) if all(isinstance(v, np.ndarray) for v in tree.values()) else None
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / "step", tree, save_args=save_args)
    return folder / "step"


class TestPooled(FormatSuite):
    format = "orbax"
    dtypes = ("float32", "bfloat16", "int32", "bool")
    shapes = {name: shape for name, shape in FormatSuite.shapes.items() if 0 not in shape}  # noqa: RUF012
    options = {}  # noqa: RUF012
    corruptions = 12

    def write(self, folder, arrays):
        return save(folder, arrays, **self.options)

    def corruptible(self, path):
        return [path / "_METADATA", path / "manifest.ocdbt"]


class TestSeparate(TestPooled):
    dtypes = ("float16",)
    options = {"use_ocdbt": False}  # noqa: RUF012

    def corruptible(self, path):
        return [path / "bias" / ".zarray", path / "bias" / "0"]

    def test_a_missing_chunk_is_an_error_not_zeros(self, path):
        (path / "bias" / "0").unlink()
        with pytest.raises(wb.WorkbenchError, match="missing or damaged"):
            wb.open(path)["bias"].numpy()

    def test_a_missing_array_is_named(self, path):
        shutil.rmtree(path / "bias")
        open_damaged(path, "1 array that the folder lacks: bias")

    def test_a_key_cannot_point_outside_the_folder(self, path):
        described = json.loads((path / "_METADATA").read_text())
        described["tree_metadata"]["('bias',)"]["key_metadata"][0]["key"] = "../bias"
        (path / "_METADATA").write_text(json.dumps(described))
        with pytest.raises(wb.WorkbenchError, match="points outside"):
            wb.open(path)


@pytest.fixture
def streamed(monkeypatch):
    """Every chunk counts as large, and tensorstore may read none."""
    needs.package("zstandard")
    monkeypatch.setattr(zarr_chunks, "LARGE_BYTES", 0)
    monkeypatch.delattr(orbax, "_ZarrArray")


@pytest.mark.parametrize("chunk_bytes", [None, 5000])
@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_ocdbt": False}])
def test_large_chunks_are_streamed_in_any_order(tmp_path, streamed, options, chunk_bytes):
    rng = np.random.default_rng(0)
    tree = {"a": rng.random((60, 90), np.float32), "b": rng.random((20, 30, 40)).astype(ml_dtypes.bfloat16)}
    save_args = dict.fromkeys(tree, ocp.SaveArgs(chunk_byte_size=chunk_bytes))
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(tmp_path / "step", tree, save_args=save_args)
    store = pickle.loads(pickle.dumps(wb.open(tmp_path / "step")))
    for name, array in tree.items():
        for _ in range(20):
            box = tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False))) for size in array.shape)
            np.testing.assert_array_equal(store[name][box], array[box])
    assert set(wb.diff(store, tree).table["status"]) == {"same"}


@pytest.mark.parametrize("spoil", [lambda data: data[:-9], lambda data: data[3:], lambda data: data * 2])
def test_a_damaged_large_chunk_is_an_error(tmp_path, streamed, spoil):
    chunk = save(tmp_path, {"p": {"w": np.arange(999.0)}}, use_ocdbt=False) / "p.w" / "0"
    earlier = wb.open(tmp_path / "step")["p/w"]
    assert (earlier[5], earlier[2]) == (5, 2)
    chunk.write_bytes(spoil(chunk.read_bytes()))
    with pytest.raises(wb.WorkbenchError, match="Reopen"):
        earlier[1]
    with pytest.raises(wb.WorkbenchError, match="is damaged"):
        wb.open(tmp_path / "step").stats()


@pytest.mark.parametrize("options", [{}, {"use_zarr3": True}, {"use_zarr3": True, "use_ocdbt": False}])
def test_a_tree_keeps_the_dots_in_its_keys(tmp_path, options):
    store = wb.open(save(tmp_path, TREE | {"step": 3, "note": "text"}, **options))
    assert list(store) == NAMES
    assert store.metadata == {"step": 3, "note": "text"}
    np.testing.assert_array_equal(store[NAMES[0]].numpy(), TREE["params"]["blocks.3"]["w"])


def test_older_layouts_with_no_metadata_file(tmp_path):
    path = save(tmp_path, TREE)
    (path / "_METADATA").unlink()
    assert list(wb.open(path)) == NAMES
    tree = {"params": {"blocks.3": {"w": "PLACEHOLDER://params.blocks.3.w"}}, "count": np.arange(2)}
    (path / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    store = wb.open(path)
    assert (store["count"][1], store[NAMES[0]][3, 2]) == (1, 11)


def test_a_step_of_a_checkpoint_manager(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        items = {"model": ocp.args.StandardSave(TREE), "settings": ocp.args.JsonSave({"a": 1})}
        manager.save(1, args=ocp.args.Composite(**items))
        manager.save(2, args=ocp.args.Composite(**items, ema=ocp.args.StandardSave(TREE)))
    assert list(wb.open(tmp_path / "1")) == NAMES
    assert "no arrays: settings" in messages(wb.open(tmp_path / "1"))
    assert list(wb.open(tmp_path / "2")) == [f"{item}/{name}" for item in ("ema", "model") for name in NAMES]


def test_without_tensorstore_the_error_gives_the_install_line(tmp_path, monkeypatch):
    (tmp_path / "_METADATA").write_text("{}")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(wb.WorkbenchError, match="pip install tensorstore"):
        wb.open(tmp_path)


def test_a_forked_process_is_told_to_spawn(tmp_path, monkeypatch):
    store = wb.open(save(tmp_path, TREE))
    monkeypatch.setattr(orbax, "_first_process", lambda: -1)
    with pytest.raises(wb.WorkbenchError, match="spawn"):
        store[NAMES[0]].numpy()
