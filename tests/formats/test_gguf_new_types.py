"""The ggml types that the gguf package does not decode, and the numbers that forks of llama.cpp share with ggml."""

import ctypes
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.builders import llama_cpp
from tests.builders.llama_gguf import quantize, write_llama
from tests.core.test_ggml import assert_same_bits
from tests.formats.suite import outcomes_of_corruption, writer_to
from tests.formats.test_gguf import crafted
from workbench.core.ggml import decoding
from workbench.core.ggml.low_bit import LOW_BIT_TYPES

# A block with the scale -0.5, and what ggml's dequantize_row_q2_0 gave for it, in units of 0.5.
Q2_BLOCK = bytes([0x00, 0xB8, *range(0xE0, 0xF0)])
Q2_VALUES = [
    *(1, 1, -1, -2, 0, 1, -1, -2, -1, 1, -1, -2, -2, 1, -1, -2),
    *(1, 0, -1, -2, 0, 0, -1, -2, -1, 0, -1, -2, -2, 0, -1, -2),
    *(1, -1, -1, -2, 0, -1, -1, -2, -1, -1, -1, -2, -2, -1, -1, -2),
    *(1, -2, -1, -2, 0, -2, -1, -2, -1, -2, -1, -2, -2, -2, -1, -2),
]
Q2_ROWS = np.tile(np.float32(Q2_VALUES) / 2, (64, 2))
FP8_ROWS = np.linspace(-448, 448, 64 * 128).astype(ml_dtypes.float8_e4m3fn).reshape(64, 128)
STORED = {
    "Q2_0": (42, Q2_BLOCK * 128, Q2_ROWS),
    "Q2_0_G128": (42, (Q2_BLOCK + Q2_BLOCK[2:]) * 64, Q2_ROWS),
    "float8_e4m3fn": (43, FP8_ROWS.tobytes(), FP8_ROWS.astype("f4")),
}


def two_tensors(path, number, data):
    path.write_bytes(crafted([("a", [128, 64], number, 0), ("b", [128, 64], number, len(data))], data * 2))
    return path


def random_blocks(name):
    return np.random.default_rng(0).integers(0, 256, (3000, LOW_BIT_TYPES[name].block_bytes), np.uint8)


@pytest.mark.parametrize("name", LOW_BIT_TYPES)
def test_both_decoders_give_the_same_bits(name):
    kind, blocks = LOW_BIT_TYPES[name], random_blocks(name)
    assert_same_bits(decoding.decode_compiled(name, blocks, kind.block_values), kind.decode(blocks))
    assert kind.decode(blocks[:0]).size == 0


def test_q1_0_has_the_bits_of_ggml_s_own_decoder():
    libraries = list((Path(needs.program("llama-quantize")).resolve().parents[1] / "lib").glob("libggml-base.*"))
    if not libraries:
        pytest.skip("needs llama.cpp's shared libraries")
    blocks, expected = random_blocks("Q1_0"), np.empty(3000 * 128, np.float32)
    ctypes.CDLL(libraries[0]).dequantize_row_q1_0(blocks.ctypes, expected.ctypes, ctypes.c_int64(expected.size))
    assert_same_bits(LOW_BIT_TYPES["Q1_0"].decode(blocks), expected)


def test_a_q1_0_model_is_compared_and_copied(tmp_path):
    path = quantize(write_llama(tmp_path / "llama.gguf"), "Q1_0")
    store, plain, name = wb.open(path), wb.open(tmp_path / "llama.gguf"), "blk.0.attn_q.weight"
    assert store.table.loc[name, "dtype"] == "Q1_0" and store.check().empty
    blocks = plain[name].numpy().reshape(-1, 128)
    expected = np.sign(blocks) * np.abs(blocks).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(store[name].numpy().reshape(-1, 128), expected, rtol=1e-3)
    error = np.linalg.norm(expected - blocks) / np.linalg.norm(blocks)
    assert wb.diff(plain, store).table.loc[name, "rel_l2"] == pytest.approx(error, rel=1e-3)
    store.save(tmp_path / "copy.gguf")
    ours, theirs = (llama_cpp.last_logits(each, "the cat")[1] for each in (tmp_path / "copy.gguf", path))
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("dtype", STORED)
def test_values_statistics_and_copies(tmp_path, dtype):
    number, data, expected = STORED[dtype]
    store = wb.open(two_tensors(tmp_path / "x.gguf", number, data))
    assert set(store.table["dtype"]) == {dtype} and store.check().empty
    np.testing.assert_array_equal(store["b"].numpy(), expected)
    np.testing.assert_array_equal(store["a"][3:9, 50:70], expected[3:9, 50:70])
    assert store.stats().loc["a", "std"] == pytest.approx(expected.std(dtype="f8"))
    assert wb.diff(store, {"a": expected, "b": expected}).table["rel_l2"].tolist() == [0, 0]
    assert store["a"].plot().axes
    copy = store.drop("a").save(tmp_path / "copy.gguf")
    assert copy.table["dtype"].tolist() == [dtype] and (tmp_path / "copy.gguf").read_bytes().endswith(data)


@pytest.mark.parametrize("dtype", STORED)
def test_a_file_that_is_cut_short_keeps_its_type(tmp_path, dtype):
    number, data, expected = STORED[dtype]
    path = two_tensors(tmp_path / "x.gguf", number, data)
    path.write_bytes(path.read_bytes()[:-128])  # as much as Q2_0 has over Q2_0_G128
    with pytest.warns(wb.WorkbenchWarning, match="truncated"):
        np.testing.assert_array_equal(wb.open(path)["a"].numpy(), expected)


@pytest.mark.parametrize(
    ("number", "block_values", "block_bytes"), [(40, 32, 6), (41, 32, 14), (42, 64, 30), (43, 32, 33)]
)
def test_a_fork_s_type_is_not_read_as_ggml_s(tmp_path, number, block_values, block_bytes):
    path = two_tensors(tmp_path / "x.gguf", number, bytes(64 * 128 // block_values * block_bytes))
    with pytest.warns(wb.WorkbenchWarning, match=f"ggml type {number}.*a fork"):
        store = wb.open(path)
    with pytest.raises(wb.WorkbenchError, match="its size in the file is not that of"):
        store["a"].numpy()


@pytest.mark.parametrize(("number", "size"), [(41, 288), (42, 544), (42, 576), (43, 2048)])
def test_a_corrupt_header_gives_a_store_or_our_error(tmp_path, number, size):
    header = crafted([("a", [128, 16], number, 0), ("b", [128, 16], number, size)])
    values, write = np.random.default_rng(0).bytes(2 * size), writer_to(tmp_path / "x.gguf")
    assert outcomes_of_corruption(header, lambda data: write(data + values), 25) == {True, False}


def test_float8_from_elsewhere_is_not_written_as_a_type_that_few_builds_know(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="float8_e4m3fn"):
        wb.open({"w": FP8_ROWS}).save(tmp_path / "x.gguf")
