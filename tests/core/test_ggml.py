import subprocess
import sys

import gguf
import numpy as np
import pytest

import workbench as wb
from tests.builders.llama_gguf import finish, quantize, write_llama
from workbench.core import dtypes
from workbench.core.ggml import decoding
from workbench.core.ggml.low_bit import LOW_BIT_TYPES

READABLE = [kind.name for kind in dtypes.ggml_numbers() if kind.kind == "block" and not kind.why_unreadable]
BLOCK_TYPES = [name for name in READABLE if name not in LOW_BIT_TYPES]  # those that the gguf package decodes


def random_blocks(name, rows, blocks):
    """Any bytes are valid blocks, and these reach every bit, as well as subnormal, infinite and NaN scales."""
    kind = gguf.GGMLQuantizationType[name]
    data = np.random.default_rng(0).integers(0, 256, (rows, blocks * gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    with np.errstate(all="ignore"):
        return kind, data, gguf.quants.dequantize(data, kind)


def assert_same_bits(ours, theirs):
    ours, theirs = (np.where(np.isnan(values), np.float32(np.nan), values) for values in (ours, theirs))
    np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32), strict=True)


@pytest.mark.parametrize("name", [name for name in decoding.COMPILED if name in BLOCK_TYPES])
def test_kernels_give_the_bits_of_the_gguf_package(name):
    kind, data, expected = random_blocks(name, 3000, 1)
    assert_same_bits(decoding.decode_compiled(name, data, gguf.GGML_QUANT_SIZES[kind][0]), expected.reshape(-1))


@pytest.mark.parametrize("name", BLOCK_TYPES)
def test_every_block_type_reads_from_a_file(tmp_path, name):
    kind, data, expected = random_blocks(name, 5, 3)
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama")
    writer.add_tensor("w", data, raw_dtype=kind)
    finish(writer)
    tensor = wb.open(tmp_path / "x.gguf")["w"]
    assert_same_bits(tensor.numpy(), expected)
    assert_same_bits(tensor[1:4, 30:70], expected[1:4, 30:70])


@pytest.mark.parametrize(("preset", "types"), [("Q4_K_M", {"Q4_K", "Q6_K"}), ("Q8_0", {"Q8_0"})])
@pytest.mark.parametrize("decoded", [-(1 << 60), 1 << 60], ids=["gguf", "compiled"])
def test_a_model_from_llama_quantize(tmp_path, monkeypatch, preset, types, decoded):
    monkeypatch.setattr(decoding, "_values_decoded", dict.fromkeys(decoding.COMPILED, decoded))
    path = quantize(write_llama(tmp_path / "llama.gguf"), preset)
    store = wb.open(path)
    plain, stats = store.dequantize(), store.stats()
    assert set(store.table["dtype"]) == {"float32", *types}
    assert set(plain.table["dtype"]) == {"float32"}
    assert store.check().empty
    for tensor in gguf.GGUFReader(path).tensors:
        expected = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        assert_same_bits(store[tensor.name].numpy(), expected)
        assert_same_bits(plain[tensor.name].numpy(), expected)
        assert store.table.loc[tensor.name, "bytes"] == tensor.n_bytes
        assert stats.loc[tensor.name, "std"] == pytest.approx(expected.std(dtype=np.float64), rel=1e-6)


def test_listing_and_previews_do_not_import_numba(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama")
    kind, data, _ = random_blocks("Q4_K", 64, 2)
    writer.add_tensor("w", data, raw_dtype=kind)
    finish(writer)
    code = (
        "import sys, workbench as wb; store = wb.open(sys.argv[1]); store.table; "
        "[store['w'][:] for _ in range(200)]; assert not {'numba', 'ml_dtypes'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "x.gguf"], check=True)
