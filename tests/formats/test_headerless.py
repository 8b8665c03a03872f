import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.formats.suite import TORCH_DTYPES


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    path = tmp_path_factory.mktemp("raw") / "model.embed.bin"
    np.arange(24, dtype="<f4").tofile(path)
    return path


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_every_dtype_reads_what_numpy_wrote(tmp_path, dtype):
    array = np.arange(1, 13).reshape(3, 4).astype(getattr(ml_dtypes, dtype, dtype))
    array.tofile(tmp_path / "w.bin")
    store = wb.open(tmp_path / "w.bin", dtype=dtype, shape=(3, 4))
    read = store["w"].numpy(raw=True)
    assert (store.format, read.dtype, read.shape, read.tobytes()) == (
        "headerless",
        array.dtype,
        (3, 4),
        array.tobytes(),
    )


def test_quantised_blocks_decode_as_gguf_decodes_them(tmp_path):
    import gguf

    blocks = gguf.quants.quantize(np.random.default_rng(0).normal(size=(3, 64)), gguf.GGMLQuantizationType.Q8_0)
    blocks.tofile(tmp_path / "w.bin")
    read = wb.open(tmp_path / "w.bin", dtype="Q8_0", shape=(-1, 64))["w"].numpy()
    np.testing.assert_array_equal(read, gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))


@pytest.mark.parametrize("shape", [None, 24, -1, [4, 6], (2, -1, 3)])
def test_ways_to_give_the_shape(raw, shape):
    expected = np.fromfile(raw, "<f4").reshape(-1 if shape is None else shape)
    np.testing.assert_array_equal(wb.open(raw, dtype=np.float32, shape=shape)["model.embed"].numpy(), expected)


@given(st.lists(st.integers(-2, 13), max_size=4))
def test_a_shape_is_accepted_exactly_when_numpy_accepts_it(raw, shape):
    try:
        expected = np.empty(24).reshape(shape).shape if -2 not in shape else None
    except ValueError:
        expected = None
    try:
        found = wb.open(raw, dtype="float32", shape=shape)["model.embed"].shape
    except wb.WorkbenchError:
        found = None
    assert found == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float32", "shape": (5, 5)}, r"96 bytes, but shape \(5, 5\) in float32 needs 100"),
        ({"dtype": "float32", "shape": (-1, 5)}, "does not divide by 20 .*16 are left over"),
        ({"dtype": "float32", "shape": (-1, -1)}, "one -1"),
        ({"dtype": "float32", "shape": (4.5, 6)}, "whole numbers"),
        ({"dtype": "float32", "shape": "4x6"}, "whole numbers"),
        ({"dtype": "float33"}, "Unknown dtype"),
        ({"dtype": ">f4"}, "Unknown dtype"),
        ({"dtype": np.dtype(">f4")}, "little-endian"),
        ({"dtype": "sfp"}, "scale"),
        ({"shape": (4, 6)}, "needs dtype="),
        ({}, "give dtype= and shape="),
    ],
)
def test_a_wrong_description_is_explained(raw, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.open(raw, **options)


def test_a_header_or_a_pointer_is_not_read_as_values(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(4, np.uint8))
    with pytest.raises(wb.WorkbenchError, match="has a npy header"):
        wb.open(tmp_path / "a.npy", dtype="uint8")
    (tmp_path / "b.bin").write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(wb.WorkbenchError, match="Git LFS pointer"):
        wb.open(tmp_path / "b.bin", dtype="uint8")
