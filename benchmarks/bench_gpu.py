"""Tensors that are on a GPU already, against plain torch there."""

from functools import wraps

import pandas as pd
import torch
from safetensors.torch import load_file

import workbench as wb
from benchmarks import tuned_torch
from benchmarks.bench_embeddings import NEIGHBOURS, QUERY, same_ids
from benchmarks.harness import CannotRun, Case, Verdict
from benchmarks.inputs import TOKEN_TABLE
from benchmarks.targets import bounded_memory, faster

DEVICE = "cuda"
_MOST_EXTRA_MB = 256


def needs_cuda(make_case):
    @wraps(make_case)
    def checked(inputs):
        if not torch.cuda.is_available():
            raise CannotRun("it needs a CUDA device")
        return make_case(inputs)

    return checked


def bounded_gpu_memory(case, times):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    case.ours()
    extra = (torch.cuda.max_memory_allocated() - before) / 2**20
    return Verdict(f"GPU memory {extra:,.0f} MB of {_MOST_EXTRA_MB}", extra <= _MOST_EXTRA_MB)


def model(inputs, seed=0):
    """4.1 GB of bfloat16, shaped like a Llama's layers."""
    width, wide = 2048, inputs.scaled(8192)
    shapes = {f"self_attn.{name}_proj": (inputs.scaled(width), width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (wide, width), "mlp.up_proj": (wide, width), "mlp.down_proj": (width, wide)}
    shapes |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    named = {f"model.layers.{layer}.{name}.weight": shape for layer in range(30) for name, shape in shapes.items()}
    named[TOKEN_TABLE] = inputs.scaled(16_384), width
    torch.manual_seed(seed)
    return {name: torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for name, shape in named.items()}


def table_of(rows, columns):
    """The peer waits for the GPU once, here."""
    numbers = torch.stack([torch.stack(row) for row in rows.values()]).tolist()
    return pd.DataFrame(numbers, list(rows), columns)


def plain_stats(tensors):
    rows = {}
    for name, tensor in tensors.items():
        values = tensor.float()
        std, mean = torch.std_mean(values, correction=0)
        counts = [mask.sum().float() for mask in (values == 0, values.isnan(), values.isinf())]
        rows[name] = [*torch.aminmax(values), mean, std, values.norm(), *counts]
    return table_of(rows, ["min", "max", "mean", "std", "norm", "zeros", "nans", "infs"])


def plain_diff(base, tuned):
    rows = {}
    for name in base:
        a, b = base[name].float().ravel(), tuned[name].float().ravel()
        gap, norm_a = b - a, a.norm()
        rows[name] = [gap.abs().max(), gap.norm() / norm_a, a @ b / norm_a / b.norm()]
    return table_of(rows, ["max_abs", "rel_l2", "cosine"])


def plain_neighbours(table):
    rows = table.float()
    return (rows @ rows[QUERY] / rows.norm(dim=1)).topk(NEIGHBOURS + 1).indices[1:].tolist()


@needs_cuda
def time_stats(inputs):
    tensors = model(inputs)
    return Case(
        "Statistics, 4.1 GB bfloat16 on a GPU",
        ours=lambda: wb.open(tensors).stats(),
        peer=lambda: plain_stats(tensors),
        peer_name="plain torch",
        agree=tuned_torch.same_measures,
        targets=[faster(1), bounded_gpu_memory],
    )


@needs_cuda
def time_diff(inputs):
    base = model(inputs)
    tuned = {name: base[name] + 0.05 * change for name, change in model(inputs, seed=1).items()}
    return Case(
        "Diff, 2 x 4.1 GB bfloat16 on a GPU",
        ours=lambda: wb.diff(base, tuned).table,
        peer=lambda: plain_diff(base, tuned),
        peer_name="plain torch",
        agree=tuned_torch.same_measures,
        targets=[faster(1), bounded_gpu_memory],
    )


@needs_cuda
def time_neighbours(inputs):
    tensors = load_file(inputs.token_table(), DEVICE)
    return Case(
        "Neighbours, 262,144 x 1536 bfloat16 on a GPU",
        ours=lambda: wb.open(tensors).embeddings().neighbors(QUERY),
        peer=lambda: plain_neighbours(tensors[TOKEN_TABLE]),
        peer_name="plain torch",
        agree=same_ids,
        targets=[faster(1), bounded_gpu_memory],
    )


@needs_cuda
def time_load(inputs):
    path = inputs.gigabyte("bfloat16")
    return Case(
        "To a GPU, 1 GB bfloat16",
        ours=lambda: wb.open(path).to_torch(device=DEVICE),
        peer=lambda: load_file(path, DEVICE),
        peer_name="load_file",
        targets=[faster(1), bounded_memory],
        reads=[path],
    )
