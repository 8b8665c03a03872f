import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import workbench as wb
from tests.quantised.test_comfy import ROTATED, int8_layer, marker
from workbench.formats.comfy_metadata import COMFY_KEY

ARRAYS = {
    "half": np.ones((2, 3), "f2"),
    "brain": np.ones((2, 3, 4), ml_dtypes.bfloat16),
    "e4m3": np.array([1.5, -448], ml_dtypes.float8_e4m3fn),
    "e5m2": np.array([1.5, 57344], ml_dtypes.float8_e5m2),
    "fnuz": np.array([2.0**-17, 57344], ml_dtypes.float8_e5m2fnuz),
    "double": np.array([0.5, np.inf]),
    "ids": np.array([0, 2**31 - 1, -(2**31)]),
    "bytes": np.array([255], "u1"),
    "small": np.array([-128], "i1"),
    "mask": np.array([True]),
    "video": np.ones((2, 3, 4, 5, 6), "f4"),
    "scalar": np.array(2, "f4"),
}
UNFIT = {"big_ids": np.array([2**31, 1]), "huge": np.array([1e300]), "six": np.ones((1,) * 6, "f4")}


def test_the_loader_s_view(tmp_path):
    save_file(ARRAYS | UNFIT, path := tmp_path / "a.safetensors")
    preview = wb.open(path).preview(profile="sd.cpp")
    table = preview.table
    assert table["status"].groupby(table["status"]).apply(lambda rows: set(rows.index)).to_dict() == {
        "loaded": {"half", "brain", "e4m3", "e5m2", "small"},
        "converted": {"double", "ids", "video", "scalar"},
        "skipped": {"bytes"},
        "damaged": {"big_ids", "huge"},
        "refused": {"fnuz", "mask", "six"},
    }
    seen = {name: tuple(row) for name, *row in table[["ggml_type", "ne", "bytes"]].itertuples()}
    assert seen["half"] == ("F16", (3, 2), 12) and seen["brain"] == ("BF16", (4, 3, 2), 48)
    assert (
        seen["e4m3"] == ("F8_E4M3", (2,), 2) and seen["double"] == ("F32", (2,), 8) and seen["ids"] == ("I32", (3,), 12)
    )
    assert seen["video"] == ("F32", (6, 5, 4, 6), 2880) and seen["scalar"] == ("F32", (1,), 4)
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    assert table["offset"].to_dict() == {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}
    assert not preview.ok and "refuses the whole file" in preview._repr_html_()


def test_the_profile_writes_only_what_loads_unchanged(tmp_path):
    saved = wb.open(ARRAYS).save(tmp_path / "a.safetensors", profile="sd.cpp")
    written = load_file(tmp_path / "a.safetensors")
    assert {values.dtype.name for values in written.values()} == {"float16", "bfloat16", "float32", "int32"}
    for name, values in ARRAYS.items():
        np.testing.assert_array_equal(written[name].astype("f8"), values.astype("f8"), strict=True)
    assert set(saved.preview(profile="sd.cpp").table.drop(["video", "scalar"])["status"]) == {"loaded"}


@pytest.mark.parametrize("name", [*UNFIT, "complex"])
def test_the_profile_refuses_what_would_not_survive(tmp_path, name):
    store = wb.open({name: UNFIT.get(name, np.ones(1, "c8"))})
    with pytest.raises(wb.WorkbenchError, match=f"'{name}'.*stable-diffusion.cpp"):
        store.save(tmp_path / "a.safetensors", profile="sd.cpp")
    assert not list(tmp_path.iterdir())


def statuses(store):
    return store.preview(profile="sd.cpp").table["status"].to_dict()


def test_comfy_int8_is_loaded_and_written_as_it_is(tmp_path):
    tensors = int8_layer(ROTATED) | {"b.weight": np.ones((2, 2), "f2"), "b.comfy_quant": marker({})}
    store = wb.open(tensors)
    assert set(statuses(store).values()) == {"loaded"}
    table = store.preview(profile="sd.cpp").table
    assert table.loc["a.weight", "ggml_type"] == "I8" and table.loc["a.comfy_quant", "bytes"] == 0
    store.save(tmp_path / "a.safetensors", profile="sd.cpp")
    for name, values in load_file(tmp_path / "a.safetensors").items():
        np.testing.assert_array_equal(values, tensors[name], strict=True)


@pytest.mark.parametrize(
    ("settings", "in_metadata", "scale", "status"),
    [
        (ROTATED, True, (6, 1), "damaged"),
        ({"format": "int8_tensorwise", "params": {"convrot": True}}, False, (6, 1), "damaged"),
        ({"format": "int8_tensorwise", "convrot": True}, False, (6, 1), "refused"),
        ({"format": "int8_tensorwise"}, False, (), "refused"),
    ],
)
def test_what_only_comfyui_understands_is_spelt_out(tmp_path, settings, in_metadata, scale, status):
    tensors, metadata = int8_layer(settings, scale), None
    if in_metadata:
        del tensors["a.comfy_quant"]
        metadata = {COMFY_KEY: json.dumps({"layers": {"a": settings}})}
    save_file(tensors, tmp_path / "comfy.safetensors", metadata)
    store = wb.open(tmp_path / "comfy.safetensors")
    assert statuses(store)["a.weight"] == status
    saved = store.save(tmp_path / "a.safetensors", profile="sd.cpp")
    assert set(statuses(saved).values()) == {"loaded"} and saved["a.weight_scale"].shape == (6, 1)
    assert json.loads(saved["a.comfy_quant"].numpy().tobytes()) == (ROTATED if scale else settings)
    assert wb.diff(store.dequantize(), saved.dequantize()).same


@pytest.mark.parametrize(("ending", "shape"), [("weight_scale", ()), ("scale_weight", ()), ("weight_scale", (4, 1))])
def test_fp8_with_row_scales_needs_a_new_build(tmp_path, ending, shape):
    store = wb.open({"a.weight": np.ones((4, 4), ml_dtypes.float8_e4m3fn), f"a.{ending}": np.full(shape, 0.5, "f4")})
    assert statuses(store)["a.weight"] == "loaded"
    with pytest.warns(wb.WorkbenchWarning, match="from 26 August 2026 on"):
        saved = store.save(tmp_path / "a.safetensors", profile="sd.cpp")
    assert saved.table.loc["a.weight", "dtype"] == "float8_e4m3fn" and saved.dequantize()["a.weight"][0, 0] == 0.5


FP8 = np.ones((4, 4), ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("tensors", "status"),
    [
        ({"a.weight": FP8, "a.weight_scale": np.full((2, 2), 0.5, "f4")}, "damaged"),
        ({"a.weight": FP8, "a.weight_scale_inv": np.array(0.5, "f4")}, "damaged"),
        ({name.replace("a.", "embed_tokens."): array for name, array in int8_layer(ROTATED).items()}, "refused"),
    ],
)
def test_other_codes_are_not_passed_off_as_weights(tmp_path, tensors, status):
    store, name = wb.open(tensors), next(iter(tensors))
    assert statuses(store)[name] == status
    with pytest.raises(wb.WorkbenchError, match="dequantize"):
        store.save(tmp_path / "a.safetensors", profile="sd.cpp")
    assert list(store.dequantize("float16").save(tmp_path / "a.safetensors", profile="sd.cpp")) == [name]


@pytest.mark.parametrize("settings", [marker(ROTATED), marker(ROTATED).astype("i4"), np.ones(3, "u1")])
def test_settings_that_the_loader_refuses(tmp_path, settings):
    store = wb.open({"a.weight": np.ones((2, 256), "f2"), "a.comfy_quant": settings})
    assert statuses(store)["a.comfy_quant"] == "refused"
    with pytest.raises(wb.WorkbenchError, match=r"would refuse the file over 'a\.comfy_quant'"):
        store.save(tmp_path / "a.safetensors", profile="sd.cpp")
