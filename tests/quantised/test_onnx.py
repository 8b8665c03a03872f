"""Quantised ONNX models, against onnx's reference operators and against the float model."""

import zipfile

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from onnx.numpy_helper import from_array
from onnx.reference import ReferenceEvaluator

import workbench as wb
from tests import needs
from tests.quantised.checks import assert_dequantises
from tests.quantised.test_packed import pack

RNG = np.random.default_rng(0)


def codes(shape, dtype="int8", low=0):
    return RNG.integers(low, 8, shape).astype(dtype)


def scales(shape=()):
    return np.asarray(RNG.uniform(0.5, 2, shape), np.float32)


def opened(tmp_path, nodes, tensors):
    ends = [[make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    graph = make_graph(nodes, "g", *ends, [from_array(np.asarray(array), name) for name, array in tensors.items()])
    model = make_model(graph, opset_imports=[make_opsetid("", 23)])
    onnx.save(model, tmp_path / "m.onnx")
    return wb.open(tmp_path / "m.onnx"), lambda x=None: ReferenceEvaluator(model).run(None, {"x": x})[0]


def node(operator, inputs, outputs="y", **attributes):
    return make_node(operator, inputs.split(","), outputs.split(","), **attributes)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32", "int4", "uint4", "float8_e4m3fn"])
@pytest.mark.parametrize(
    ("grid", "attributes"),
    [
        ((), {}),
        ((6,), {}),
        ((6,), {"axis": 0}),
        ((5,), {"axis": -1}),
        ((6, 2, 5), {"axis": 1, "block_size": 4}),
        ((6, 6, 3), {"axis": 2, "block_size": 2}),
    ],
)
def test_dequantize_linear(tmp_path, dtype, grid, attributes):
    kind = getattr(ml_dtypes, dtype, dtype)
    tensors = {"w_quantized": codes((6, 6, 5), kind), "s": scales(grid)}
    if dtype not in ("int32", "float8_e4m3fn"):
        tensors["z"] = codes(grid, kind)
    store, run = opened(tmp_path, [node("DequantizeLinear", ",".join(tensors), **attributes)], tensors)
    assert_dequantises(store, f"ONNX {dtype}", {"w": run()})


def dynamic(operator="MatMulInteger"):
    return [
        node("DynamicQuantizeLinear", "x", "xq,xs,xz"),
        node(operator, "xq,w,xz,z", "product"),
        node("Cast", "product", "floats", to=onnx.TensorProto.FLOAT),
        node("Mul", "xs,s", "both"),
        node("Mul", "floats,both"),
    ]


@pytest.mark.parametrize("grid", [(), (4,)])
def test_dynamic_matmul(tmp_path, grid):
    store, run = opened(tmp_path, dynamic(), {"w": codes((4, 4), low=-8), "s": scales(grid), "z": codes(grid)})
    assert_dequantises(store, "ONNX int8", {"w": run(np.eye(4, dtype="f4"))}, rtol=1e-6)


def test_a_table_that_is_gathered_first(tmp_path):
    nodes = [node("Gather", "w,x", "rows"), node("DequantizeLinear", "rows,s,z")]
    store, run = opened(tmp_path, nodes, {"w": codes((5, 4), "u1"), "s": scales(), "z": codes((), "u1")})
    assert_dequantises(store, "ONNX uint8", {"w": run(np.arange(5))})


def test_qlinear_conv_with_its_bias(tmp_path):
    ends = {"xs": np.float32(0.5), "xz": np.uint8(0), "ys": np.float32(0.25), "yz": np.uint8(100)}
    tensors = {"w": codes((3, 3, 1, 1)), "s": np.float32([0.5, 1, 2]), "z": codes(3), "b": codes(3, "i4")}
    store, run = opened(tmp_path, [node("QLinearConv", "x,xs,xz,w,s,z,ys,yz,b")], tensors | ends)
    weights = store.dequantize().to_numpy()
    assert set(weights) == {"w", "b"}
    outputs = (run(np.eye(3, dtype="u1").reshape(3, 3, 1, 1))[..., 0, 0] - 100.0) * 0.25
    np.testing.assert_array_equal(outputs, 0.5 * weights["w"][..., 0, 0].T + weights["b"])


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zero_points", [False, True])
def test_matmul_n_bits(tmp_path, bits, has_zero_points):
    values, zeros, scale = RNG.integers(0, 1 << bits, (5, 48)), RNG.integers(0, 1 << bits, (5, 3)), scales((5, 3))
    tensors = {"w_Q4": pack(values, bits).view("u1").reshape(5, 3, -1), "w_scales": scale.ravel()}
    if has_zero_points:
        tensors["z"] = pack(zeros, bits).view("u1")[:, : -(-3 * bits // 8)].ravel()
    else:
        zeros[:] = 1 << bits - 1
    nodes = [node("MatMulNBits", ",".join(["x", *tensors]), K=40, N=5, bits=bits, block_size=16)]
    weight = (values - zeros.repeat(16, 1)).astype("f4") * scale.repeat(16, 1)
    assert_dequantises(opened(tmp_path, nodes, tensors)[0], f"ONNX {bits}-bit", {"w": weight[:, :40].T})


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("MatMulInteger", "x,w")], "not its own"),
        ([node("DequantizeLinear", "w,x")], "at run time"),
        ([node("Transpose", "w", "t"), node("DequantizeLinear", "t,s")], "do not fit"),
        ([node("DequantizeLinear", "w,s", "a", axis=0), node("DequantizeLinear", "w,s")], "not all in one way"),
        ([node("GatherBlockQuantized", "w,x,s")], "GatherBlockQuantized"),
        ([node("DynamicQuantizeLSTM", "x,w,w")], "DynamicQuantizeLSTM"),
        ([node("MatMulBnb4", "x,flat,s")], "MatMulBnb4"),
        ([node("Cast", "w", "f", to=1), node("Mul", "f,s")], "Cast"),
    ],
)
def test_other_forms_are_refused(tmp_path, nodes, message):
    store, _ = opened(tmp_path, nodes, {"w": codes((4, 4), "u1"), "flat": codes(8, "u1"), "s": scales(4)})
    with pytest.raises(wb.WorkbenchError, match=f"cannot be dequantised.*{message}"):
        store.dequantize()


def test_a_mask_is_no_weight(tmp_path):
    nodes = [node("Slice", "mask,x,x", "part"), node("Cast", "part", to=onnx.TensorProto.BOOL)]
    store, _ = opened(tmp_path, nodes, {"mask": np.ones((4, 4), "u1")})
    assert store.dequantize().transpose("mask")["mask"].dtype == "uint8"


def test_a_model_in_an_archive_keeps_its_graph(tmp_path):
    tensors = {"w_quantized": codes((6, 5)), "s": scales((5,)), "z": codes((5,))}
    _, run = opened(tmp_path, [node("DequantizeLinear", ",".join(tensors))], tensors)
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.write(tmp_path / "m.onnx", "net.onnx")
    np.testing.assert_equal(wb.open(tmp_path / "m.zip").dequantize().to_numpy(), {"net.w": run()})
    wb.open({"a.weight": np.ones((1, 2), ml_dtypes.float8_e4m3fn), "a.weight_scale": np.array(2, "f4")}).save(
        tmp_path / "b.safetensors"
    )
    with zipfile.ZipFile(tmp_path / "m.zip", "a") as archive:
        archive.write(tmp_path / "b.safetensors", "fp8.safetensors")
    store = wb.open(tmp_path / "m.zip")
    np.testing.assert_equal(store.dequantize().to_numpy(), {"net.w": run(), "fp8.a.weight": [[2, 2]]})
    with pytest.raises(wb.WorkbenchError, match=r"edit the weights that it gives\.$"):  # no new prefix would do
        store.rename(lambda name: f"model.{name}")


def test_codes_stay_with_their_graph(tmp_path):
    tensors = {"w_quantized": codes((4, 4)), "w_scale": scales(4), "other": scales((2, 3))}
    store, run = opened(tmp_path, [node("DequantizeLinear", "w_quantized,w_scale")], tensors)
    for lost in (
        lambda: store.transpose("w_quantized"),
        lambda: store.rename({"w_*": "v_*"}),
        lambda: store.drop("w_scale"),
        store.select("w_quantized").dequantize,
        store.save(tmp_path / "codes.safetensors").dequantize,
    ):
        with pytest.raises(wb.WorkbenchError, match=r"dequantize\(\)"):
            lost()
    np.testing.assert_array_equal(store.rename({"other": "o"}).dequantize().transpose("w")["w"].numpy(), run().T)


def test_minilm_comes_within_half_a_step_of_its_float_model():
    folder = needs.hub_model("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", "onnx/model_quantized.onnx") / "onnx"
    store, original = wb.open(folder / "model_quantized.onnx"), wb.open(folder / "model.onnx")
    weights = store.dequantize()
    names = [name.removesuffix("_quantized") for name in store.select("*_quantized")]
    assert len(names) == 39 and set(weights) == set(original)
    for name in names:
        error = abs(weights[name].numpy() - original[name].numpy())
        assert (error <= 0.501 * store[f"{name}_scale"].numpy()).all(), name
