"""ComfyUI's quantised layers."""

import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import workbench as wb
from tests.formats.suite import outcomes_of_corruption
from tests.quantised.checks import assert_dequantises, saved
from workbench.formats.comfy_metadata import COMFY_KEY

ROTATED = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}


def marker(settings):
    return np.frombuffer(json.dumps(settings).encode(), np.uint8)


def int8_layer(settings, scale=(6, 1)):
    rng = np.random.default_rng(0)
    return {
        "a.weight": rng.integers(-127, 128, (6, 512), np.int8),
        "a.weight_scale": rng.uniform(0.01, 0.02, scale).astype(np.float32),
        "a.comfy_quant": marker(settings),
    }


def with_metadata(folder, tensors, layers):
    return with_entry(folder, tensors, json.dumps({"layers": layers}))


def with_entry(folder, tensors, text):
    tensors = {name: array for name, array in tensors.items() if not name.endswith("comfy_quant")}
    save_file(tensors, folder / "comfy.safetensors", {COMFY_KEY: text, "note": "kept"})
    return wb.open(folder / "comfy.safetensors")


def test_the_rotation_is_comfy_kitchen_s():
    """The expected values are from its dequantize_int8_convrot_weight, in version 0.2.45."""
    tensors = {"a.weight": np.int8([np.arange(16) ** 2 - 100]), "a.weight_scale": np.float32([[2]])}
    store = wb.open(tensors | {"a.comfy_quant": marker(ROTATED | {"convrot_groupsize": 16})})
    expected = [-268, -258, -252, -250, -108, -82, -60, -42, -12, 30, 68, 102, 20, 78, 132, 182]
    assert store.dequantize()["a.weight"].numpy().tolist() == [expected]


@pytest.mark.parametrize("group", [4, 16, 64, 256])
def test_rotated_int8(tmp_path, group):
    tensors = int8_layer(ROTATED | {"convrot_groupsize": group})
    rotation = np.ones((1, 1))
    while len(rotation) < group:
        rotation = np.kron(rotation, 0.5 - np.eye(4)[::-1])
    rotated = tensors["a.weight"] * tensors["a.weight_scale"].astype(np.float64)
    expected = (rotated.reshape(-1, group) @ rotation).reshape(6, 512).astype(np.float32)
    assert_dequantises(saved(tmp_path, tensors), "ComfyUI int8 ConvRot", {"a.weight": expected})


@pytest.mark.parametrize("scale", [(), (6, 1)])
def test_plain_int8(tmp_path, scale):
    tensors = int8_layer({"format": "int8_tensorwise"}, scale)
    expected = tensors["a.weight"] * tensors["a.weight_scale"]
    assert_dequantises(saved(tmp_path, tensors), "ComfyUI int8", {"a.weight": expected})


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_settings_in_the_metadata(tmp_path, prefix):
    tensors = int8_layer(ROTATED)
    store = with_metadata(tmp_path, {prefix + name: array for name, array in tensors.items()}, {"a": ROTATED})
    expected = wb.open(tensors).dequantize()["a.weight"].numpy()
    assert_dequantises(store, "ComfyUI int8 ConvRot", {f"{prefix}a.weight": expected})
    assert dict(store.dequantize().save(tmp_path / "plain.safetensors").metadata).keys() - {"format"} == {"note"}
    with pytest.raises(wb.WorkbenchError, match="Cannot rename"):  # the metadata would no longer name the layer
        store.rename(lambda name: name.replace("a.", "b."))
    with pytest.raises(wb.WorkbenchError, match=f"{COMFY_KEY}"):
        store.save(tmp_path / "state.pt")
    assert wb.diff(store.save(tmp_path / "bare.safetensors", metadata=False).dequantize(), store.dequantize()).same


def test_fp8_leaves_no_settings_behind(tmp_path):
    codes = np.linspace(-4, 4, 32).astype(ml_dtypes.float8_e4m3fn).reshape(4, 8)
    tensors = {"a.weight": codes, "a.weight_scale": np.float32(0.5), "a.input_scale": np.float32(3)}
    store = saved(
        tmp_path,
        {name: np.asarray(array) for name, array in tensors.items()}
        | {"a.comfy_quant": marker({"format": "float8_e4m3fn"})},
    )
    assert_dequantises(store, "ComfyUI FP8", {"a.weight": codes.astype(np.float32) / 2})


def zipped(folder):
    with zipfile.ZipFile(folder / "m.zip", "w") as archive:
        for name in ("first", "second"):
            archive.write(folder / "comfy.safetensors", f"{name}.safetensors")
    return wb.open(folder / "m.zip")


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_settings_in_the_metadata_of_an_archive_s_members(tmp_path, prefix):
    tensors = int8_layer(ROTATED)
    with_metadata(tmp_path, {prefix + name: array for name, array in tensors.items()}, {"a": ROTATED})
    weight = wb.open(tensors).dequantize()["a.weight"].numpy()
    expected = {f"{name}.{prefix}a.weight": weight for name in ("first", "second")}
    for store in (archive := zipped(tmp_path), archive.save(tmp_path / "out.safetensors")):
        np.testing.assert_equal(store.dequantize().to_numpy(), expected)


def test_nvfp4_is_not_taken_for_model_optimizer_s(tmp_path):
    """The tensors have the same names and shapes, but ComfyUI's nibbles and scales are in another order."""
    tensors = {
        "a.weight": np.ones((128, 32), np.uint8),
        "a.weight_scale": np.ones((128, 4), ml_dtypes.float8_e4m3fn),
        "a.weight_scale_2": np.ones((), np.float32),
        "a.comfy_quant": marker({"format": "nvfp4"}),
    }
    for store in (wb.open(tensors), with_metadata(tmp_path, tensors, {"a": {"format": "nvfp4"}}), zipped(tmp_path)):
        with pytest.raises(wb.WorkbenchError, match="ComfyUI's format 'nvfp4'"):
            store.dequantize()
    for store in (with_entry(tmp_path, tensors, '{"layers": {"a": {"format": "nvf'), zipped(tmp_path)):
        with pytest.raises(wb.WorkbenchError, match=f"{COMFY_KEY} in the metadata, are not valid JSON"):
            store.dequantize()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"a.comfy_quant": marker(ROTATED | {"convrot_groupsize": 128})}, "a power of four"),
        ({"a.comfy_quant": marker(ROTATED | {"convrot_groupsize": 1024})}, "divides the 512 inputs"),
        ({"a.comfy_quant": marker(ROTATED | {"convrot_groupsize": 0})}, "groups of 0"),
        ({"a.comfy_quant": marker(ROTATED)[:-3]}, "not the JSON"),
        ({"a.comfy_quant": marker({"format": "float8_e5m2"})}, "stored as int8"),
        ({"a.weight_scale": np.ones((6, 2), np.float32)}, "one for each row"),
        ({"a.weight_scale": np.ones((6, 1), np.complex64)}, "is complex64"),
        ({"a.weight_scale": None}, "weight_scale' is missing"),
    ],
)
def test_what_is_refused(change, message):
    tensors = {name: array for name, array in (int8_layer(ROTATED) | change).items() if array is not None}
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.open(tensors).dequantize()


def dequantises(store):
    try:
        return bool(store.dequantize().to_numpy())
    except wb.WorkbenchError:
        return False


def test_corrupt_settings_give_weights_or_our_error(tmp_path):
    tensors = int8_layer(ROTATED)

    def in_a_tensor(data):
        return wb.open(tensors | {"a.comfy_quant": np.frombuffer(data, np.uint8)})

    def in_the_metadata(data):
        return with_entry(tmp_path, tensors, data.decode(errors="replace"))

    def in_an_archive(data):
        in_the_metadata(data)
        return zipped(tmp_path)

    entry = {"layers": {"a": ROTATED}}
    for settings, write in ((ROTATED, in_a_tensor), (entry, in_the_metadata), (entry, in_an_archive)):
        assert outcomes_of_corruption(json.dumps(settings).encode(), write, use=dequantises) == {True, False}


def test_odd_scales_of_fp8_without_settings():
    codes = {"a.weight": np.ones((1, 2), ml_dtypes.float8_e4m3fn)}
    huge = wb.open(codes | {"a.weight_scale": np.array(1e300)}).dequantize()
    assert huge["a.weight"].numpy().tolist() == [[np.inf, np.inf]]
    with pytest.raises(wb.WorkbenchError, match="is complex64"):
        wb.open(codes | {"a.weight_scale": np.array(1j, np.complex64)}).dequantize()
