"""The everyday calls on a small model, where fixed costs rule: 272 tensors and 11 MB."""

import ml_dtypes
import numpy as np
import torch
from safetensors.numpy import save_file
from safetensors.torch import load_file

import workbench as wb
from benchmarks import bench_core, bench_diff, bench_embeddings, bench_values
from benchmarks.harness import Case

HIDDEN, INNER, LAYERS, TOKENS = 96, 256, 30, 24_000
SHAPES = {f"self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
SHAPES |= {"mlp.gate_proj": (INNER, HIDDEN), "mlp.up_proj": (INNER, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}
SHAPES |= {"input_layernorm": (HIDDEN,), "post_attention_layernorm": (HIDDEN,)}


def write_model(path, seed):
    shapes = {f"model.layers.{n}.{module}.weight": shape for n in range(LAYERS) for module, shape in SHAPES.items()}
    shapes |= {bench_embeddings.NAME: (TOKENS, HIDDEN), "model.norm.weight": (HIDDEN,)}
    rng = np.random.default_rng(seed)
    save_file({name: rng.normal(0, 0.02, shape).astype(ml_dtypes.bfloat16) for name, shape in shapes.items()}, path)


def cases(inputs):
    path, other = (inputs.made(f"small-{n}.safetensors", lambda path, n=n: write_model(path, n)) for n in (0, 1))
    name = "model.layers.3.mlp.up_proj.weight"
    yield Case(
        "Small: list",
        lambda: wb.open(path).table,
        lambda: bench_core.peer_table(path),
        "safe_open",
        bench_core.same_table,
    )
    yield bench_core.stats_case("Small: statistics", path, 2)
    yield bench_diff.diff_case("Small: diff", path, other, 2)
    yield Case(
        "Small: check",
        lambda: wb.open(path).check().empty,
        lambda: all(tensor.isfinite().all() and tensor.any() for tensor in load_file(path).values()),
        "torch isfinite, any",
        np.testing.assert_equal,
    )
    for job, ours, dtype in (("to torch", wb.Store.to_torch, None), ("to NumPy", wb.Store.to_numpy, torch.float32)):
        yield Case(
            f"Small: {job}",
            lambda ours=ours: ours(wb.open(path)),
            lambda dtype=dtype: bench_values.loaded_by_torch(path, dtype),
            "load_file, copied",
            bench_values.same_tensors,
        )
    yield Case(
        "Small: one tensor",
        lambda: wb.open(path)[name].numpy(),
        lambda: bench_values.rows_by_torch(path, name, ...),
        "safe_open",
        np.testing.assert_array_equal,
    )
    yield Case(
        "Small: neighbours",
        lambda: wb.open(path).embeddings().neighbors(bench_embeddings.QUERY),
        lambda: bench_embeddings.tuned_torch_neighbours(path),
        "tuned torch",
        bench_embeddings.same_ids,
    )
