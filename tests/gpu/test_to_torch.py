"""`to_torch(device=)` on a GPU, against `to_torch()`."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests import needs
from workbench.core import torch_loading
from workbench.core.errors import ArgumentError, FormatError, UnreadableError

torch = needs.package("torch")


def assert_same_bits(found, expected, device):
    assert list(found) == list(expected)
    for name, tensor in found.items():
        wanted = expected[name]
        assert (str(tensor.device), tensor.dtype, tensor.shape) == (device, wanted.dtype, wanted.shape), name
        assert torch.equal(*(side.reshape(-1).view(torch.uint8) for side in (tensor.cpu(), wanted))), name


@pytest.fixture
def arrays():
    values = np.random.default_rng(0).normal(size=(96, 64)).astype(np.float32)
    kinds = [np.float16, np.float64, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]
    return {np.dtype(kind).name: values.astype(kind) for kind in kinds} | {
        "w": values,
        "scalar": np.array(2.5, ml_dtypes.bfloat16),
        "empty": np.zeros((0, 3), np.float32),
        "float4": values.astype(ml_dtypes.float4_e2m1fn),
    }


def test_every_kind_of_tensor_arrives_bit_for_bit(card, arrays, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_loading, "BLOCK_BYTES", 250)
    wb.open(arrays).save(tmp_path / "a.safetensors")
    wb.open({"w": arrays["w"]}).cast("Q8_0").save(tmp_path / "a.gguf")
    views = {"reversed": arrays["w"][::-1], "odd float4": arrays["float4"][:, :63], "T": arrays["float4"].T}
    views["read-only"] = np.broadcast_to(np.float32(3), (5, 5))
    for source in (tmp_path / "a.safetensors", tmp_path / "a.gguf", arrays | views):
        store = wb.open(source)
        assert_same_bits(store.to_torch(device="cuda:0"), store.to_torch(), "cuda:0")
    assert_same_bits({"w": store["w"].to_torch("cuda")}, {"w": store["w"].to_torch()}, "cuda:0")


def test_the_host_holds_only_blocks(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(torch_loading, "BLOCK_BYTES", 1 << 17)
    wb.open({"w": np.broadcast_to(np.float32(1), (2048, 2048))}).save(tmp_path / "a.safetensors")
    store = wb.open(tmp_path / "a.safetensors")
    tracemalloc.start()
    with torch.inference_mode():
        tensor = store.to_torch(device="cuda")["w"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < tensor.nbytes / 4 and gpus.largest_upload <= 1 << 17 and gpus.peak == tensor.nbytes
    assert tensor.min().item() == tensor.max().item() == 1


def test_live_tensors_stay_tied_and_never_pass_through_the_host(gpus):
    weight = torch.nn.Parameter(torch.arange(12.0).reshape(3, 4).to("cuda:0"))
    copied = wb.open({"a": weight, "b": weight}).to_torch(device="cuda:1")
    assert gpus.to_host == 0 and copied["a"] is copied["b"] and not copied["a"].requires_grad
    assert_same_bits({"a": copied["a"]}, {"a": weight.detach().cpu()}, "cuda:1")


def test_a_corrupt_or_unreadable_tensor_is_refused(card, tmp_path):
    path, values = tmp_path / "a.npz", np.arange(1000, dtype=np.float32)
    np.savez(path, w=values)
    path.write_bytes(path.read_bytes().replace(values[500:502].tobytes(), bytes(8)))
    with pytest.raises(FormatError, match="corrupt"):
        wb.open(path).to_torch(device="cuda")
    with pytest.raises(UnreadableError, match="'w'.*meta"):
        wb.open({"w": torch.empty(3, device="meta")}).to_torch(device="cuda")


def test_real_devices(arrays):
    store = wb.open(arrays)
    assert_same_bits(store.to_torch(device=torch.device("cpu")), store.to_torch(), "cpu")
    assert all(tensor.is_meta for tensor in store.to_torch(device="meta").values())
    for device in ("gpu", "cuda:99", 1.5):
        with pytest.raises(ArgumentError, match="cannot put tensors on the device"):
            store.to_torch(device=device)
