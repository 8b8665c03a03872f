"""Write `litert.zip`: blockwise and sparse TFLite models, and the weights that LiteRT's interpreter computes with.

Run it in an environment of its own, with `pip install ai-edge-litert ai-edge-quantizer`:

    python make_litert.py
"""

import io
import zipfile
from importlib.metadata import version
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_quantizer import qtyping, quantizer

TARGET = Path(__file__).resolve().parent / "litert.zip"
rng = np.random.default_rng(0)
files, expected = {}, {}


def model(operator, tensors, inputs, options=None):
    """One operator, whose output is the last tensor. Each is a name, a dtype, a shape, and any values and sparsity."""
    buffers, listed = [schema.BufferT()], []
    for name, dtype, shape, values, sparsity in tensors:
        buffers.append(schema.BufferT(None if values is None else np.frombuffer(values.tobytes(), np.uint8)))
        kind = getattr(schema.TensorType, dtype.upper())
        listed.append(schema.TensorT(list(shape), kind, len(buffers) - 1, name, sparsity=sparsity))
    last, code = len(tensors) - 1, getattr(schema.BuiltinOperator, operator)
    step = schema.OperatorT(0, inputs, [last])
    if options:
        step.builtinOptionsType, step.builtinOptions = schema.BuiltinOptions.FullyConnectedOptions, options
    fed = [index for index in range(last) if tensors[index][3] is None]
    graph = schema.SubGraphT(listed, fed, [last], [step], "main")
    whole = schema.ModelT(3, [schema.OperatorCodeT(min(code, 127), None, 1, code)], [graph], "", buffers)
    builder = flatbuffers.Builder()
    builder.Finish(whole.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def output(data, fed=None, resolver=OpResolverType.AUTO):
    interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    if fed is not None:
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], fed)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def in_blocks(data, operator, block):
    job = quantizer.Quantizer(bytearray(data))
    job.add_dynamic_config(".*", qtyping.TFLOperationName(operator), 4, qtyping.QuantGranularity(f"BLOCKWISE_{block}"))
    return bytes(job.quantize().quantized_model)


def write_blockwise():
    """Looking up every row gives the table, and multiplying the identity gives the matrix."""
    weights = rng.normal(size=(4, 128)).astype(np.float32)
    stored = "w", "float32", weights.shape, weights, None
    tensors = [("ids", "int32", [4], None, None), stored, ("rows", "float32", [4, 128], None, None)]
    files["lookup.tflite"] = data = in_blocks(model("EMBEDDING_LOOKUP", tensors, [0, 1]), "EMBEDDING_LOOKUP", 64)
    expected["lookup.tflite|w"] = output(data, np.arange(4, dtype=np.int32))
    tensors = [("x", "float32", [128, 128], None, None), stored, ("y", "float32", [128, 4], None, None)]
    dense = model("FULLY_CONNECTED", tensors, [0, 1, -1], schema.FullyConnectedOptionsT())
    files["connected.tflite"] = data = in_blocks(dense, "FULLY_CONNECTED", 32)
    expected["connected.tflite|w"] = output(data, np.eye(128, dtype=np.float32)).T


def write_sparse(name, dtype, shape, order, blocks, compressed, index_type):
    """Random places, at the levels in `compressed`. `blocks` maps axes to the sides of a block."""
    sizes = [size // blocks.get(axis, 1) for axis, size in enumerate(shape)] + list(blocks.values())
    vector, kind = getattr(schema, f"{index_type}VectorT"), getattr(schema.SparseIndexVector, f"{index_type}Vector")
    levels, count = [], 1
    for level, axis in enumerate(order):
        if level in compressed:
            kept = rng.random((count, sizes[axis])) < 0.5
            segments, indices = [0, *np.cumsum(kept.sum(1)).tolist()], np.nonzero(kept)[1].tolist()
            levels.append(schema.DimensionMetadataT(1, 0, kind, vector(segments), kind, vector(indices)))
            count = len(indices)
        else:
            levels.append(schema.DimensionMetadataT(0, sizes[axis]))
            count *= sizes[axis]
    sparsity = schema.SparsityParametersT(order, list(blocks) or None, levels)
    values = rng.integers(1, 100, count).astype(dtype)
    data = model("DENSIFY", [("w", dtype, shape, values, sparsity), ("dense", dtype, shape, None, None)], [0])
    files[name], expected[f"{name}|w"] = data, output(data, resolver=OpResolverType.BUILTIN_REF)


if __name__ == "__main__":
    write_blockwise()
    write_sparse("sparse-rows.tflite", "float16", (6, 1, 1, 8), [0, 1, 2, 3], {}, [3], "Uint8")
    write_sparse("sparse-blocks.tflite", "int8", (6, 16), [0, 1, 2, 3], {0: 2, 1: 4}, [1], "Uint16")
    write_sparse("sparse-turned.tflite", "float32", (5, 4, 6), [2, 0, 1, 3], {2: 3}, [1, 2], "Int32")
    np.savez(arrays := io.BytesIO(), **expected)
    versions = "".join(f"{name} {version(name)}\n" for name in ("ai-edge-litert", "ai-edge-quantizer"))
    with zipfile.ZipFile(TARGET, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (files | {"expected.npz": arrays.getvalue(), "versions.txt": versions}).items():
            archive.writestr(f"litert/{name}", data)
