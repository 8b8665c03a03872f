"""Inspecting and preparing AXERA runtime folders, at Gemma 4 E2B's geometry."""

import json

import ml_dtypes
import numpy as np
import onnx
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import workbench as wb
from benchmarks.harness import Case, command
from tests.axera.axmodel_writer import layer_groups, post_groups, write_axmodel
from workbench.axera.layout import EMBEDDINGS_BIN

LAYERS, HIDDEN, TABLE = 35, 1536, "model.embed_tokens.weight"


def write_compiled(folder, blob_bytes):
    folder.mkdir(exist_ok=True)
    groups, blob = layer_groups(HIDDEN, 256, 128, range(0, 1152, 128), (2047,)), bytes(blob_bytes)
    for layer in range(LAYERS):
        write_axmodel(folder / f"llama_p128_l{layer}_together.axmodel", groups, blob)
    write_axmodel(folder / "llama_post.axmodel", post_groups(HIDDEN, 8), blob)
    np.save(folder / "model.embed_tokens.weight.npy", np.zeros((8, HIDDEN), np.float32))


def write_source(folder, rows):
    folder.mkdir(exist_ok=True)
    pool = (np.random.default_rng(0).standard_normal(1_000_003, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    save_file({TABLE: np.resize(pool.view(np.uint16), (rows, HIDDEN)).view(pool.dtype)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": LAYERS}))


def onnx_shapes(path):
    graph = onnx.load_model_from_string(path.read_bytes()).graph
    return [
        tuple(axis.dim_value for axis in value.type.tensor_type.shape.dim) for value in (*graph.input, *graph.output)
    ]


def torch_export(source, target):
    """The least that a script on torch must do; AXERA's own go through float32 as well."""
    with safe_open(source / "model.safetensors", "pt") as file:
        file.get_tensor(TABLE).bfloat16().view(torch.uint16).numpy().tofile(target)


def same_shapes(ours, theirs):
    assert sorted(ours["shape"]) == sorted(theirs)


def cases(inputs):
    compiled = inputs.made("axera-compiled", lambda path: write_compiled(path, inputs.scaled(40_000_000)))
    source = inputs.made("axera-source", lambda path: write_source(path, inputs.scaled(262_144)))
    models, out = sorted(compiled.glob("*.axmodel")), inputs.scratch()
    yield Case(
        "Inspect one layer",
        lambda: wb.axera.open(models[0]).table,
        lambda: onnx_shapes(models[0]),
        "onnx",
        same_shapes,
        target=2,
    )
    yield Case(
        "Check a folder of 35 layers",
        lambda: wb.axera.open(compiled).check(),
        lambda: [onnx_shapes(path) for path in models],
        "onnx, shapes only",
        target=2,
    )
    yield Case("Display the folder", lambda: wb.axera.open(compiled)._repr_html_())
    yield Case("workbench show, one layer", lambda: command("show", models[0]), own_process=True)
    yield Case(
        "Prepare a 262,144 x 1536 table",
        lambda: wb.axera.prepare(source, out, run=False),
        lambda: torch_export(source, out / EMBEDDINGS_BIN),
        "torch",
        reads=[source / "model.safetensors"],
        before=inputs.scratch,
    )
