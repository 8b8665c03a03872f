"""Getting values out, and checking them."""

import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from safetensors.torch import load_file

import workbench as wb
from benchmarks.bench_core import stats_case
from benchmarks.harness import Case


def loaded_by_torch(path, dtype=None):
    """`load_file` only maps the file, so each tensor is copied, as ours are."""
    return {name: tensor.to(dtype, copy=True) for name, tensor in load_file(path).items()}


def same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert all(
        torch.equal(torch.as_tensor(ours[name]), theirs[name]) for name in list(theirs)[:: 1 + len(theirs) // 20]
    )


def rows_by_torch(path, name, rows):
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)[rows].float().numpy()


def cases(inputs):
    large, many = inputs.gigabyte("bfloat16"), inputs.many()
    for name, path in (("1 GB bfloat16", large), ("90,000 tiny tensors", many)):
        ours, peer = (
            lambda read=read, path=path: read(path) for read in (lambda p: wb.open(p).to_torch(), loaded_by_torch)
        )
        yield Case(f"To torch, {name}", ours, peer, "load_file, copied", same_tensors, [path])
    yield Case(
        "To NumPy as float32, 1 GB bfloat16",
        lambda: wb.open(large).to_numpy(),
        lambda: loaded_by_torch(large, torch.float32),
        "load_file, .float()",
        same_tensors,
        [large],
    )
    name, rows = "model.layers.3.mlp.up_proj.weight", np.random.default_rng(0).integers(0, inputs.scaled(7000), 100)
    yield Case(
        "100 rows of one tensor",
        lambda: wb.open(large)[name][rows],
        lambda: rows_by_torch(large, name, rows),
        "safe_open",
        np.testing.assert_array_equal,
    )
    yield Case(
        "Check, 1 GB bfloat16",
        lambda: wb.open(large).check().empty,
        lambda: all(tensor.isfinite().all() and tensor.any() for tensor in load_file(large).values()),
        "torch isfinite, any",
        np.testing.assert_equal,
        [large],
    )

    def write_one(path):
        save_file({"w": np.concatenate([w for w in inputs.weights("bfloat16", 2).values() if w.ndim == 2])}, path)

    yield stats_case("Statistics, one 1 GB tensor", inputs.made("one.safetensors", write_one), 2)
    yield stats_case("Statistics, 1 GB int8", inputs.gigabyte("int8"), 2)
