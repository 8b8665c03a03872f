"""A stand-in NPU for a real worker: its `axengine`, and a compiler for it.

with wb.axera.connect("local", env=standin.install(tmp_path / "npu")) as device:
    model = device.load(standin.compile_model(store, tmp_path / "runtime"))
"""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np

import workbench as wb
from tests.axera import standin_axengine
from tests.axera.axmodel_writer import layer_groups, post_groups, recurrent_groups, write_axmodel
from workbench.axera import settings
from workbench.axera.cpu import layers
from workbench.axera.cpu.architecture import Architecture
from workbench.axera.layout import EMBEDDINGS_BIN, SIDE_FILES


def install(folder, chip="AX650N", version="0.1.3", cmm_kb=None, cards=None):
    """Write the stand-in into a folder, and give the `env=` with which a worker finds it."""
    (proc := folder / "proc").mkdir(parents=True)
    proc.chmod(0o777)  # the worker writes here, and may be another user's
    (proc / "chip_type").write_text(f"{chip}_CHIP\n")
    (proc / "version").write_text("Ax_Version V3.6.2_20250603154858\n")
    shutil.copy(standin_axengine.__file__, folder / "axengine.py")
    shutil.copy(layers.__file__, folder / "cpu_layers.py")
    (described := folder / f"axengine-{version}.dist-info").mkdir()
    (described / "METADATA").write_text(f"Name: axengine\nVersion: {version}\n")
    env = {"PYTHONPATH": folder, "STANDIN_PROC": proc, "STANDIN_CMM_KB": cmm_kb, "STANDIN_CARDS": cards}
    return {name: str(value) for name, value in env.items() if value} | {"OPENBLAS_NUM_THREADS": "1"}


def write_program(path, kind, groups, tensors=None, header=None, **program):
    """An .axmodel that the stand-in runs. `kind` is "layer", "post", "matmul", "fail" or "crash".

    `header` has other groups for the file to state.
    """
    stored = {name: wb.Tensor(name, array, {}).numpy(raw=True) for name, array in (tensors or {}).items()}
    shapes = {name: (array.dtype.name, array.shape) for name, array in stored.items()}
    text = json.dumps({"kind": kind, "groups": groups, "tensors": shapes, **program}).encode()
    params = b"".join([standin_axengine.MARK, text, b"\0", *(array.tobytes() for array in stored.values())])
    return write_axmodel(Path(path), header or groups, params)


def write_matmul(path, kind="matmul", dtype="float32", heights=(2,), **program):
    """r = x @ y.T and its total, with a shape group for each height of x."""
    groups = [
        ({"x": (dtype, [rows, 3]), "y": (dtype, [4, 3])}, {"r": ("bfloat16", [rows, 4]), "total": ("float32", [1, 1])})
        for rows in heights
    ]
    return write_program(path, kind, groups, **program)


def compile_layers(store, folder, chunk=8, programs=None, backwards=False, recurrent=None, **groups):
    """What Pulsar2 would write. `groups` go to `layer_groups`, and `recurrent` to `recurrent_groups`.

    `programs` adds settings to layers by number.
    """
    model = Architecture(wb.open(store).checkpoint)
    prefix = model.config["model_type"]
    for index, (recipe, tensors) in enumerate(model.layers):
        sizes = {"per_layer": model.per_layer_size, "shared": recipe.shares_cache}
        if recipe.state_shapes:
            shapes = recurrent_groups(model.hidden, recipe.state_shapes, chunk, **recurrent or {})
        else:
            shapes = layer_groups(model.hidden, model.widths[index], chunk, **sizes, **groups)
        shapes = shapes[:: -1 if backwards else 1]
        path = folder / f"{prefix}_p{chunk}_l{index}_together.axmodel"
        write_program(path, "layer", shapes, tensors, **{"recipe": recipe} | (programs or {}).get(index, {}))
    recipe, tensors = model.post
    shapes = post_groups(model.hidden, model.vocabulary)
    write_program(folder / f"{prefix}_post.axmodel", "post", shapes, tensors, recipe=recipe)
    return model


def compile_model(store, folder, **options):
    """A whole runtime folder as the vendor ships one, which has no Hugging Face tokenizer."""
    folder.mkdir(parents=True)
    model = compile_layers(store, folder, **options)
    model.embeddings.values().astype(ml_dtypes.bfloat16).tofile(folder / EMBEDDINGS_BIN)
    for role, array in model.per_layer.items():
        np.save(folder / SIDE_FILES[role][1], array.values().astype(np.float16 if role == "table" else np.float32))
    config = {
        "model_name": model.family.name,
        "axmodel_num": model.count,
        "filename_tokens_embed": EMBEDDINGS_BIN,
        "tokens_embed_num": model.vocabulary,
        "tokens_embed_size": model.hidden,
        "layer_types": settings.layer_types(model.config, model.count),
        "sliding_window": max(model.windows),
        "num_kv_shared_layers": model.config.get("num_kv_shared_layers", 0),
        "hidden_size_per_layer_input": model.per_layer_size,
        "rms_norm_eps": model.eps,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
