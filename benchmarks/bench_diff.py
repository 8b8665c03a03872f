"""Comparing two checkpoints, and following a run."""

import math

import numpy as np
import pandas as pd
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import workbench as wb
from benchmarks.bench_core import CHUNK, tuned_torch_stats
from benchmarks.harness import Case, command, python


def tuned_torch_diff(path_a, path_b):
    rows, buffer_a, buffer_b = {}, torch.empty(CHUNK), torch.empty(CHUNK)
    with safe_open(path_a, "pt") as file_a, safe_open(path_b, "pt") as file_b:
        for name in file_a.keys():  # noqa: SIM118
            widest = aa = bb = ab = gaps = 0.0
            chunks = (file.get_tensor(name).reshape(-1).split(CHUNK) for file in (file_a, file_b))
            for chunk_a, chunk_b in zip(*chunks, strict=True):
                a, b = buffer_a[: len(chunk_a)].copy_(chunk_a), buffer_b[: len(chunk_b)].copy_(chunk_b)
                aa, bb, ab = aa + torch.dot(a, a).item(), bb + torch.dot(b, b).item(), ab + torch.dot(a, b).item()
                low, high = torch.aminmax(b.sub_(a))
                widest, gaps = max(widest, -low.item(), high.item()), gaps + torch.dot(b, b).item()
            rows[name] = widest, math.sqrt(gaps / aa), ab / math.sqrt(aa * bb)
    return pd.DataFrame.from_dict(rows, "index", columns=["max_abs", "rel_l2", "cosine"])


def same_measures(ours, theirs):
    np.testing.assert_allclose(ours.loc[theirs.index, theirs.columns], theirs, rtol=1e-3, atol=1e-4)


def diff_case(name, a, b, target):
    return Case(
        name, lambda: wb.diff(a, b).table, lambda: tuned_torch_diff(a, b), "tuned torch", same_measures, [a, b], target
    )


def cases(inputs):
    def write_tuned(path):
        rng = np.random.default_rng(5)
        weights = inputs.weights("bfloat16")
        save_file(
            {n: (w + rng.standard_normal(w.shape, np.float32) * 1e-3).astype(w.dtype) for n, w in weights.items()}, path
        )

    base, tuned = inputs.gigabyte("bfloat16"), inputs.made("bfloat16-tuned.safetensors", write_tuned)
    yield diff_case("Diff, 2 x 1 GB bfloat16", base, tuned, 2.5)
    yield diff_case("Diff, 90,000 tiny tensors", inputs.many(), inputs.many(seed=1), 2)
    yield Case(
        "Diff, 2 x 1 GB bfloat16, command line",
        lambda: command("diff", base, tuned),
        lambda: python(f"from benchmarks.bench_diff import tuned_torch_diff as f; f({str(base)!r}, {str(tuned)!r})"),
        "tuned torch, as a script",
        own_process=True,
    )
    steps = {0: base, 1: tuned, 2: base}
    yield Case(
        "History, 3 x 1 GB bfloat16",
        lambda: wb.history(steps).table,
        lambda: [*map(tuned_torch_stats, steps.values()), tuned_torch_diff(base, tuned), tuned_torch_diff(tuned, base)],
        "tuned torch",
        reads=list(steps.values()),
        target=2,
    )
