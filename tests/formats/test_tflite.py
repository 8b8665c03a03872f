"""TFLite, against files that TensorFlow's converter wrote and its interpreter read."""

import random

import numpy as np
import pytest

import workbench as wb
from tests.formats.suite import NUMPY_DTYPES, SHAPES, CountingSource, FormatSuite, corrupted, open_damaged, use_fully
from tests.formats.tensorflow_files import expected, tflite_model
from workbench.storage.files import File


def write(folder, *tensors, tail=b""):
    (path := folder / "model.tflite").write_bytes(tflite_model(tensors) + tail)
    return path


def plain(name, array, **more):
    return {"name": name, "data": array.tobytes(), "dtype": array.dtype.name, "shape": array.shape, **more}


class TestTflite(FormatSuite):
    format = "tflite"
    dtypes = (*NUMPY_DTYPES, "bfloat16")
    shapes = {name: shape for name, shape in SHAPES.items() if name != "empty"}  # noqa: RUF012
    corruptions = 20

    def write(self, folder, arrays):
        return write(folder, *(plain(name, array) for name, array in arrays.items()))


@pytest.mark.parametrize("kind", ["float32", "float16", "dynamic", "int8"])
def test_values_are_those_that_the_interpreter_reads(written, kind):
    store, stored = wb.open(written / f"{kind}.tflite"), expected(written, f"{kind}.tflite")
    for name, array in stored.items():
        np.testing.assert_array_equal(store[name].numpy(), array, strict=True)
    weights = store.dequantize()
    assert set(weights) == set(stored)
    assert list(store.metadata["inputs"].values()) == ["float32 [1, 4, 4, 2]"]
    if kind in ("dynamic", "int8"):
        assert "TFLite int8" in repr(store)
        for name, array in expected(written, f"{kind}.tflite dequantised").items():
            np.testing.assert_array_equal(weights[name].numpy(), array, strict=True)


def test_zero_points_nibbles_and_repeated_names(tmp_path):
    first = plain("w", np.uint8([[0, 10], [20, 255]]), scale=[0.5, 2], zero_point=[10, 20], axis=1)
    second = {"name": "w", "data": b"\x8f\x07", "dtype": "int4", "shape": (3,), "scale": [0.25]}
    weights = wb.open(write(tmp_path, first, second)).dequantize().to_numpy()
    np.testing.assert_equal(weights, {"w": [[-5, -20], [5, 470]], "w#2": [-0.25, -2, 1.75]})


def test_a_shared_buffer_counts_once_where_the_scales_agree_too(tmp_path):
    first = plain("a", np.int8([[1, 2, 3]]), scale=[0.5], zero_point=[-1])
    others = first | {"name": "b", "data": None}, first | {"name": "c", "data": None, "zero_point": [-2]}
    store = wb.open(write(tmp_path, first, *others))
    weights = store.dequantize()
    np.testing.assert_equal(weights.to_numpy(), {"a": [[1, 1.5, 2]], "b": [[1, 1.5, 2]], "c": [[1.5, 2, 2.5]]})
    assert " 6 parameters" in repr(store)
    assert " 6 parameters" in repr(weights)


def test_the_newer_types_of_litert(tmp_path):
    nibbles = {"name": "uint4", "data": b"\x8f", "dtype": 20, "shape": (2,), "scale": [2], "zero_point": [8]}
    floats = {"name": "float8", "data": b"\x38\x40", "dtype": 21, "shape": (2,)}
    weights = wb.open(write(tmp_path, nibbles, floats)).dequantize()
    np.testing.assert_equal(weights.to_numpy(), {"uint4": [14, 0], "float8": [1, 2]})
    with pytest.raises(wb.WorkbenchError, match="only integer codes"):
        wb.open(write(tmp_path, floats | {"scale": [3]})).dequantize()


def test_what_is_not_read_is_listed_with_a_way_out(written, tmp_path):
    external = write(tmp_path, {"name": "w", "data": b"", "dtype": "float32", "shape": (16, 16), "external": 1})
    for path, way_out in ((written / "sparse.tflite", "EXPERIMENTAL_SPARSITY"), (external, "external buffer")):
        store = wb.open(path)
        assert store.table["shape"].tolist() == [(16, 16)]
        with pytest.raises(wb.WorkbenchError, match=way_out):
            store.to_numpy()


def test_codes_never_pass_for_weights(tmp_path):
    store = wb.open(write(tmp_path, plain("w", np.int8([[1, 2]]), scale=[0.5])))
    with pytest.raises(wb.WorkbenchError, match="selected without"):
        store.select("w").dequantize()
    with pytest.raises(wb.WorkbenchError, match="only its TFLite file"):
        wb.open(store.to_numpy()).dequantize()
    for odd, cause in (({"scale": [], "details": 2}, "blockwise"), ({"scale": [1, 2, 3]}, "do not fit")):
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.open(write(tmp_path, plain("w", np.int8([[1, 2]]), **odd))).dequantize()


def test_values_after_the_flatbuffer(tmp_path):
    array = np.float32([1, 2, 3])
    start = len(tflite_model([plain("w", array, offset=2)]))
    path = write(tmp_path, plain("w", array, offset=start), tail=array.tobytes())
    assert wb.open(path)["w"].numpy().tolist() == [1, 2, 3]
    open_damaged(write(tmp_path, plain("w", array, offset=start), tail=b"\0"), "truncated")


def test_opening_skips_the_values(tmp_path):
    source = CountingSource(write(tmp_path, *(plain(name, np.ones(1 << 18, "f4")) for name in "abc")))
    assert len(wb.open(File(source, "model.tflite"))) == 3
    assert source.bytes_read < 100_000


def test_a_corrupt_quantised_model_gives_a_store_or_our_error(written):
    rng, path = random.Random(0), written / "int8.tflite"
    sound, refused = path.read_bytes(), 0
    for _ in range(30):
        path.write_bytes(corrupted(sound, rng))
        refused += not use_fully(path)
    assert refused
