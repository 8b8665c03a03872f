"""Displays, the explorer's kernel side, heatmaps and histograms."""

import ml_dtypes
import numpy as np
import torch
from safetensors import safe_open
from safetensors.numpy import save_file

import workbench as wb
from benchmarks.bench_core import CHUNK, peer_table
from benchmarks.harness import Case, command, python
from workbench.analysis.heatmap import Plane
from workbench.views.widgets.heatmap import Heatmap

SCREEN = (360, 640)
LIMIT_MS = 100


def matrix(inputs, dtype):
    """100 million values in one tensor."""

    def write(path):
        shape = inputs.scaled(10_000), 10_000
        values = np.random.default_rng(0).standard_normal(shape, np.float32)
        save_file({"w": values.astype(getattr(ml_dtypes, dtype, dtype), copy=False)}, path)

    return inputs.made(f"matrix-{dtype}.safetensors", write)


def torch_histogram(path):
    with safe_open(path, "pt") as file:
        flat = file.get_tensor("w").reshape(-1)
    low, high = (end.item() for end in torch.aminmax(flat))
    return sum(torch.histc(chunk.float(), 80, low, high).long() for chunk in flat.split(CHUNK)).numpy()


def torch_overview(path, step):
    """The largest magnitude in each cell, a band of rows at a time."""
    with safe_open(path, "pt") as file:
        values = file.get_tensor("w")
    rows = torch.stack([band.abs().amax(0) for band in values.split(step[0])]).float()
    return torch.nn.functional.max_pool1d(rows, step[1], ceil_mode=True).numpy()


def value_cases(path, dtype):
    yield Case(
        f"Histogram, 100M {dtype}",
        lambda: wb.open(path)["w"].histogram()["count"],
        lambda: torch_histogram(path),
        "tuned torch",
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=0.05, atol=50),  # its edges are float32
        [path],
        2,
    )
    array = wb.open(path)["w"].lazy
    step = Plane(array).tile(SCREEN).step
    yield Case(
        f"Heatmap overview, 100M {dtype}",
        lambda: Plane(wb.open(path)["w"].lazy).tile(SCREEN).values,
        lambda: torch_overview(path, step),
        "tuned torch",
        lambda ours, theirs: np.testing.assert_array_equal(abs(ours), theirs),
        [path],
        2,
    )
    widget = Heatmap(array)
    views = {"a half": (5000, 5000), "1000 rows": (1000, 10_000), "1000 columns": (10_000, 1000), "values": (9, 9)}
    for name, (rows, columns) in views.items():
        view = {"version": 0, "at": {}, "cells": SCREEN, "rows": (77, 77 + rows), "columns": (99, 99 + columns)}
        request = {"ask": "tile", "with": view}
        yield Case(
            f"Heatmap zoom to {name}, 100M {dtype}", lambda r=request: widget.answer(r)["data"], limit_ms=LIMIT_MS
        )


def explorer_cases(store):
    """Each run has a new explorer, so nothing is left over from an earlier filter or sort."""
    explorers = []

    def fresh():
        while explorers:
            explorers.pop().close()
        explorers.append(store.explore())

    def change(traits):
        table = explorers[0].table
        for name, value in traits.items():
            setattr(table, name, value)
        return table.answer({"ask": "rows", "with": {"start": len(table.visible) // 2, "count": 200}})["cells"]

    yield Case("Explorer: open, 90,000 tensors", fresh)
    for name, traits in {
        "scroll": {},
        "filter by name": {"filters": {"name": "experts up"}},
        "filter by wildcard": {"filters": {"name": "layers.*.mlp*weight"}},
        "filter by shape": {"filters": {"shape": "(*, 8)"}},
        "sort by name": {"sort": ["name", True]},
        "sort by shape": {"sort": ["shape", True]},
        "choose a branch": {"branch": ["model.layers.*.mlp.experts.*.up_proj.", False]},
    }.items():
        yield Case(f"Explorer: {name}, 90,000 tensors", lambda t=traits: change(t), limit_ms=LIMIT_MS, before=fresh)


def cases(inputs):
    many = inputs.many()

    def peer_overview():
        return peer_table(many).groupby("module")[["params", "bytes"]].sum().to_html()

    yield Case(
        "Open and display, 90,000 tensors", lambda: wb.open(many)._repr_html_(), peer_overview, "safe_open", target=2
    )
    yield Case(
        "workbench show, 90,000 tensors",
        lambda: command("show", many),
        lambda: python(
            "import pandas; from safetensors import safe_open\n"
            f"file = safe_open({str(many)!r}, 'np'); views = {{n: file.get_slice(n) for n in file.keys()}}\n"
            "rows = {n: (tuple(v.get_shape()), v.get_dtype()) for n, v in views.items()}\n"
            "print(pandas.DataFrame.from_dict(rows, 'index').to_string())"
        ),
        "safe_open",
        own_process=True,
    )
    yield from explorer_cases(wb.open(many))
    for dtype in ("bfloat16", "float32"):
        yield from value_cases(matrix(inputs, dtype), dtype)
