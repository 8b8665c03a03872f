import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.formats.suite import NUMPY_DTYPES, FormatSuite, open_damaged

serialization = needs.package("flax.serialization")


class TestFlax(FormatSuite):
    format = "flax"
    dtypes = (*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn")

    def write(self, folder, arrays):
        (folder / "model.msgpack").write_bytes(serialization.msgpack_serialize(dict(arrays), in_place=True))
        return folder / "model.msgpack"

    def test_a_truncated_file_gives_the_arrays_before_the_cut(self, path):
        path.write_bytes(path.read_bytes()[:-200])
        store = open_damaged(path, r"truncated.*Lost: 1 tensor \(layers.2.weight\)")
        np.testing.assert_array_equal(store["layers.10.weight"].numpy(), self.arrays()["layers.10.weight"])

    def test_trailing_bytes_are_named(self, path):
        path.write_bytes(path.read_bytes() + b"xy")
        open_damaged(path, "2 trailing bytes")


class TestChunkedFlax(TestFlax):
    dtypes = ("float32", "bfloat16")
    corruptions = 30

    @pytest.fixture(autouse=True)
    def small_chunks(self, monkeypatch):
        monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 300)


def test_a_tree_with_values_that_are_not_arrays(tmp_path):
    others = {"step": 70_000, "lr": -0.5, "best": np.float32(2), "z": 1 + 2j, "name": "é", "none": None, "n": -3}
    tree = {"params": {"blocks.3": {"kernel": np.eye(3)}}, "layers": [np.ones(2)], **others}
    (tmp_path / "state").write_bytes(serialization.to_bytes(tree))
    store = wb.open(tmp_path / "state")
    assert list(store) == ["layers/0", "params/blocks.3/kernel"]
    assert store.metadata == others


def test_arrays_of_one_length_keep_their_own_shapes_and_dtypes(tmp_path):
    kinds = [((2, 3), "float32"), ((2, 3), "float32"), ((3, 2), "float32"), ((3, 2), "int16"), ((3, 2), "uint8")]
    tree = {f"w{n}": np.arange(n, n + 6, dtype=dtype).reshape(shape) for n, (shape, dtype) in enumerate(kinds * 2)}
    (tmp_path / "model").write_bytes(serialization.msgpack_serialize(tree))
    for name, array in wb.open(tmp_path / "model").to_numpy().items():
        np.testing.assert_array_equal(array, tree.pop(name), strict=True)
    assert not tree
