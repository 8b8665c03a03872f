"""TFLite, against files that TensorFlow's converter wrote and its interpreter read."""

import random
import warnings
from contextlib import suppress

import numpy as np
import pytest

import workbench as wb
from tests.formats.suite import NUMPY_DTYPES, SHAPES, CountingSource, FormatSuite, corrupted, open_damaged, use_fully
from tests.formats.tensorflow_files import expected, tflite_model
from tests.formats.test_archives import WEIGHTS, pack
from workbench.core import tiles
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


def test_an_external_buffer_is_listed_with_a_way_out(tmp_path):
    store = wb.open(write(tmp_path, {"name": "w", "data": b"", "dtype": "float32", "shape": (16, 16), "external": 1}))
    assert store.table["shape"].tolist() == [(16, 16)]
    with pytest.raises(wb.WorkbenchError, match="external buffer"):
        store.to_numpy()


@pytest.mark.parametrize("name", ["lookup.tflite", "connected.tflite"])
def test_blockwise_weights_are_those_that_litert_computes_with(written, name):
    store, matrix = wb.open(written / "litert" / name), expected(written / "litert", name)["w"]
    assert "TFLite int4" in repr(store) and " 512 parameters" in repr(store)
    weights = store.dequantize()
    assert list(weights) == ["w"]
    # The product quantises its inputs too, which rounds in float32.
    np.testing.assert_allclose(weights["w"].numpy(), matrix, rtol=0 if name == "lookup.tflite" else 1e-6)
    np.testing.assert_array_equal(weights["w"][1:3, 31:97], weights["w"].numpy()[1:3, 31:97])
    with pytest.raises(wb.WorkbenchError, match="selected without"):
        store.select("w").dequantize()
    with pytest.raises(wb.WorkbenchError, match="only its TFLite file"):
        wb.open(store.to_numpy()).dequantize()
    with pytest.raises(wb.WorkbenchError, match=r"has no int4.*Call dequantize\(\) first"):
        store.save(written / "codes.safetensors")


CODES, SCALES = np.int8([[1, 2, 3, 4], [5, 6, 7, 8]]), np.float16([[1, 10], [-1, 0.5]])


def test_blockwise_scales_come_before_or_after_and_keep_shared_codes_apart(tmp_path):
    first = plain("a", CODES, blocks=(0, -1, 2))
    same, other = first | {"name": "b", "data": None}, first | {"name": "c", "data": None, "blocks": (4, -1, 2)}
    weights = wb.open(write(tmp_path, plain("s", SCALES), first, same, other, plain("t", -SCALES))).dequantize()
    matrix = np.float32([[1, 2, 30, 40], [-5, -6, 3.5, 4]])
    np.testing.assert_equal(weights.to_numpy(), {"a": matrix, "b": matrix, "c": -matrix})
    assert " 16 parameters" in repr(weights)


def test_an_unset_index_of_zero_points_is_none_unless_the_first_tensor_could_be_them(tmp_path):
    rest = plain("w", CODES, blocks=(2, 0, 2)), plain("s", SCALES)
    assert wb.open(write(tmp_path, plain("bias", np.ones(2, "f4")), *rest)).dequantize()["w"][1, 3] == 4
    with pytest.raises(wb.WorkbenchError, match="zero points"):
        wb.open(write(tmp_path, plain("z", np.ones((2, 2), "i1")), *rest)).dequantize()


@pytest.mark.parametrize(
    ("blocks", "cause"),
    [
        ((1, 1, 2), "zero points"),
        ((1, -1, 2, 2, 1), "block_shape"),
        ((1, -1, 0), "no block size"),
        ((1, -1, 3000), "do not fit"),
        ((0, -1, 2), "not stored in the file"),
        *(((index, -1, 2), "no scales") for index in (-1, 9)),
    ],
)
def test_other_blockwise_forms_are_refused(tmp_path, blocks, cause):
    store = wb.open(write(tmp_path, plain("w", CODES, blocks=blocks), plain("s", SCALES)))
    with pytest.raises(wb.WorkbenchError, match=cause):
        store.dequantize()


@pytest.mark.parametrize("name", ["sparse-rows.tflite", "sparse-blocks.tflite", "sparse-turned.tflite"])
def test_sparse_tensors_are_what_litert_makes_dense(written, name):
    tensor, dense = wb.open(written / "litert" / name)["w"], expected(written / "litert", name)["w"]
    np.testing.assert_array_equal(tensor.numpy(), dense, strict=True)
    np.testing.assert_array_equal(tensor[1:4, ..., 3:6], dense[1:4, ..., 3:6])
    assert tensor.stats()["max"] == dense.max()
    for tile in (tensor.lazy.tile(1), (1,) * dense.ndim):
        for box in tiles.boxes(dense.shape, tile):
            np.testing.assert_array_equal(tensor.lazy.values(box), dense[box])
    assert np.prod(tensor.lazy.tile(1)) < dense.size


def test_the_converter_s_sparse_identity_and_a_stray_index(written):
    path = written / "sparse.tflite"
    np.testing.assert_array_equal(*wb.open(path).dequantize().to_numpy().values(), np.eye(16))
    sound, columns = path.read_bytes(), b"\x10\0\0\0" + bytes(range(16))
    assert sound.count(columns) == 1
    path.write_bytes(sound.replace(columns, columns[:-1] + b"\x10"))
    with pytest.raises(wb.WorkbenchError, match="indices of a sparse tensor"):
        wb.open(path).to_numpy()
    path.write_bytes(sound.replace(columns, b"\x0f" + columns[1:]))
    with pytest.raises(wb.WorkbenchError, match="EXPERIMENTAL_SPARSITY"):
        wb.open(path).to_numpy()


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_models_in_an_archive_are_dequantised(written, kind):
    paths = {"a": written / "int8.tflite", "b": written / "dynamic.tflite", "c": written / "litert/lookup.tflite"}
    members = {f"{prefix}.tflite": path.read_bytes() for prefix, path in paths.items()}
    store = wb.open(pack(written / "bundle.task", kind, {"first.safetensors": WEIGHTS} | members))
    alone = {
        f"{prefix}.{name}": array
        for prefix, path in paths.items()
        for name, array in wb.open(path).dequantize().to_numpy().items()
    }
    np.testing.assert_equal(store.dequantize().to_numpy(), alone | {"first.w": np.arange(3.0)})
    assert list(store.select("c.*").dequantize()) == ["c.w"]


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


@pytest.mark.parametrize("name", ["int8", "litert/lookup", "litert/sparse-blocks", "litert/sparse-turned"])
def test_a_corrupt_quantised_or_sparse_model_gives_a_store_or_our_error(written, name):
    rng, path = random.Random(0), written / f"{name}.tflite"
    sound, refused = path.read_bytes(), 0
    for _ in range(30):
        path.write_bytes(corrupted(sound, rng))
        refused += not use_fully(path)
        with suppress(wb.WorkbenchError), warnings.catch_warnings(action="ignore"):
            weights = wb.open(path).dequantize()
            for tensor in weights.table.query("params < 1e6").index[:3]:
                weights[tensor].numpy()
    assert refused
