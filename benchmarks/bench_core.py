"""Listing, statistics and start-up, on safetensors."""

import math
import re
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from safetensors import safe_open

import workbench as wb
from benchmarks.harness import Case, python

CHUNK = 1_000_000


def table_of(path, tensors):
    """Every listing peer's table, from a name, a shape, a dtype and the bytes a value takes for each tensor."""
    rows, file = [], path.name
    for name, shape, dtype, width in tensors:
        parts = re.split(r"(\d+)", name)
        shape, numbers = tuple(shape), [int(part) for part in parts[1::2]]
        params, module = math.prod(shape), "*".join(parts[::2])
        parts[1::2] = numbers
        rows.append((parts, name, shape, dtype, params, width * params, file, numbers[0] if numbers else None, module))
    rows.sort(key=lambda row: row[0])
    columns = ["name", "shape", "dtype", "params", "bytes", "file", "layer", "module"]
    return pd.DataFrame([row[1:] for row in rows], columns=columns).set_index("name")


def peer_table(path):
    """Of a bfloat16 file."""
    with safe_open(path, "pt") as file:
        views = ((name, file.get_slice(name)) for name in file.keys())  # noqa: SIM118
        return table_of(path, ((name, view.get_shape(), view.get_dtype(), 2) for name, view in views))


def same_table(ours, theirs):
    assert ours.index.equals(theirs.index)
    assert all(ours[column].tolist() == theirs[column].tolist() for column in ("shape", "params", "bytes", "module"))
    assert ours["layer"].equals(theirs["layer"].astype("Int64"))


def tuned_torch_stats(path, names=None):
    rows, buffer = {}, torch.empty(CHUNK)
    with safe_open(path, "pt") as file:
        for name in names or file.keys():
            flat = file.get_tensor(name).reshape(-1)
            low, high, total, squares, nonzero = math.inf, -math.inf, 0.0, 0.0, 0
            for chunk in flat.split(CHUNK):
                values = chunk if chunk.dtype == torch.float32 else buffer[: len(chunk)].copy_(chunk)
                least, most = torch.aminmax(values)
                low, high = min(low, least.item()), max(high, most.item())
                total += values.sum().item()
                squares += torch.dot(values, values).item()
                nonzero += torch.count_nonzero(values).item()
            rows[name] = low, high, total / len(flat), math.sqrt(squares), len(flat) - nonzero
    return pd.DataFrame.from_dict(rows, "index", columns=["min", "max", "mean", "norm", "zeros"])


def usual_torch_stats(path):
    rows = {}
    with safe_open(path, "pt") as file:
        for name in file.keys():  # noqa: SIM118
            values = file.get_tensor(name).float()
            found = values.min(), values.max(), values.mean(), values.norm(), (values == 0).sum()
            rows[name] = [value.item() for value in found]
    return pd.DataFrame.from_dict(rows, "index", columns=["min", "max", "mean", "norm", "zeros"])


def same_stats(ours, theirs):
    np.testing.assert_allclose(ours.loc[theirs.index, theirs.columns], theirs, rtol=5e-3, atol=1e-4)


def stats_case(name, path, target, peer=tuned_torch_stats, peer_name="tuned torch"):
    return Case(name, lambda: wb.open(path).stats(), lambda: peer(path), peer_name, same_stats, [path], target)


def cases(inputs):
    many = inputs.many()
    yield Case(
        "List safetensors, 90,000 tensors",
        lambda: wb.open(many).table,
        lambda: peer_table(many),
        "safe_open",
        same_table,
        target=3,
    )
    for dtype, target in (("bfloat16", 3), ("float32", 2), ("float16", 2), ("float8_e4m3fn", 2)):
        yield stats_case(f"Statistics, 1 GB {dtype}", inputs.gigabyte(dtype), target)
    path = inputs.gigabyte("bfloat16")
    yield stats_case("Statistics, 1 GB bfloat16, the usual code", path, None, usual_torch_stats, "torch")
    yield stats_case("Statistics, 90,000 tiny tensors", many, 2)

    opening = f"import workbench as wb; store = wb.open({str(path)!r})"
    yield Case(
        "New process: import, open and list",
        lambda: python(f"{opening}; store.table"),
        lambda: python("import pandas"),
        "import pandas",
        target=1 / 1.5,
        own_process=True,
    )
    yield from first_statistics(opening)


def first_statistics(opening):
    """Whole processes are timed, so each limit is the allowance on top of a process that only opens."""
    started = time.perf_counter()
    python(opening)
    base = 1000 * (time.perf_counter() - started)

    def with_empty_cache():
        with tempfile.TemporaryDirectory() as cache:
            python(f"{opening}; store.stats()", NUMBA_CACHE_DIR=cache)

    for name, run, allowance in (
        ("New process: first statistics", lambda: python(f"{opening}; store.stats()"), 1000),
        ("New process: first statistics, empty Numba cache", with_empty_cache, 3000),
    ):
        yield Case(name, run, limit_ms=round(base + allowance, -1), own_process=True)
