"""Statistics, diff and neighbours of tensors on a GPU, against float64 NumPy and the host's kernels."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests import needs
from tests.measures.reference import assert_rows
from workbench.core import gpu
from workbench.core.errors import ArgumentError

torch = needs.package("torch")

FLOATS = ["bfloat16", "float16", "float32", "float64"]
OTHERS = ["float8_e4m3fn", "float8_e5m2", "bool", "uint8", "int8", "int16", "int32", "int64"]
LEFT_TO_HOST = ["float8_e4m3fnuz", "float8_e8m0fnu", "uint16", "uint64", "complex64"]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def moved(tensors, device="cuda"):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


@contextmanager
def autocast_everywhere():
    with torch.autocast("cpu", torch.bfloat16), torch.autocast("cuda", enabled=torch.cuda.is_available()):
        yield


def values_of(tensor):
    return (tensor if tensor.is_complex() else tensor.double()).numpy()


def awkward(dtype, seed=0):
    """Tensors that a GPU can settle itself."""
    spoilt = noise(300, 500, seed=seed)
    spoilt[0, :3] = torch.tensor([np.nan, np.inf, -np.inf])
    spoilt[280, seed] = np.nan
    tensors = {
        "blocks": noise(700, 512, seed=seed) * 20,
        "odd": noise(3, 77, 5, seed=seed) * 20,
        "sparse": noise(64, 64, seed=seed).relu() * 9,
        "large mean": 100 + noise(512, 300, seed=seed),
        "constant": torch.full((400, 512), 1.1 + seed),
        "zero": torch.zeros(256) * -1,
        "scalar": torch.tensor(-3.0 - seed),
        "zero scalar": torch.tensor(0.0),
        "empty": torch.zeros(0, 4),
        **{f"small {number}": noise(32, seed=seed + number) * 5 for number in range(4)},
    }
    if dtype.is_floating_point:
        tensors |= {"spoilt": spoilt, "all NaN": torch.full((9,), np.nan), "all Inf": torch.full((9,), np.inf)}
    if dtype in (torch.bfloat16, torch.float32):
        sizes = {"huge": 5e37, "tiny": 1e-25, "subnormal": 1e-39}
        tensors |= {name: noise(1024, seed=seed) * size for name, size in sizes.items()}
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def extreme(seed=0):
    """Tensors that float64 sums cannot settle."""
    return {
        "huge": noise(999, seed=seed) * 1e300,
        "tiny": noise(999, seed=seed) * 1e-300,
        "close": 1 + noise(999, seed=seed) * 1e-9,
        "integers": torch.tensor([2**62 + 1 + seed, -(2**62) - 3, 5]),
        "one integer": torch.tensor([2**62 + 1 + seed]),
    }


def assert_like_host(found, expected):
    sums = [name for name in ("mean", "std", "norm", "rel_l2", "cosine") if name in expected]
    found = found.loc[expected.index]
    pd.testing.assert_frame_equal(found.drop(columns=sums), expected.drop(columns=sums), check_exact=True)
    for name in sums:
        slack = 1e-6 * np.nan_to_num({"mean": expected.get("std"), "cosine": 1}.get(name, 0))
        assert np.isclose(found[name], expected[name], 1e-6, slack, equal_nan=True).all(), name


@pytest.mark.parametrize("name", FLOATS + OTHERS)
def test_statistics_agree_with_numpy_and_stay_on_the_gpu(card, name):
    tensors = awkward(getattr(torch, name))
    store = wb.open(moved(tensors))
    card.reset()
    assert_rows(store.stats().loc[list(tensors)], [values_of(tensor) for tensor in tensors.values()])
    card.assert_cost(to_host=3000, waits=2)


@pytest.mark.parametrize("tolerance", [{}, {"atol": 0.5, "rtol": 0.25}])
@pytest.mark.parametrize(
    "names", [*((name, name) for name in FLOATS + OTHERS), ("float32", "bfloat16"), ("int8", "float16")]
)
def test_diff_agrees_with_the_host_and_stays_on_the_gpu(card, names, tolerance):
    a, b = (awkward(getattr(torch, name), seed) for seed, name in enumerate(names))
    b = {name: b[name] for name in a if name in b}
    a |= {"same": a["blocks"], "was zero": a["zero"]}
    b |= {"same": a["blocks"].clone(), "was zero": torch.ones(256)}
    sides = moved(a), moved(b)
    card.reset()
    assert_like_host(wb.diff(*sides, **tolerance).table, wb.diff(a, b, **tolerance).table)
    card.assert_cost(to_host=8000, waits=2)


@pytest.mark.parametrize("name", FLOATS)
def test_diff_agrees_with_numpy(card, name):
    a = noise(700, 512).to(getattr(torch, name))
    b = (a + 0.02 * noise(700, 512, seed=1)).to(a.dtype)
    a[5, 5], b[5, 5] = 3, 1e-7  # the widest gap, which float32 would round
    row = wb.diff(moved({"w": a}), moved({"w": b})).table.loc["w"]
    x, y, norm = values_of(a).ravel(), values_of(b).ravel(), np.linalg.norm
    assert (row["differing"], row["max_abs"]) == ((x != y).sum(), abs(y - x).max())
    assert row["rel_l2"] == pytest.approx(norm(y - x) / norm(x), rel=1e-6)
    assert 1 - row["cosine"] == pytest.approx(1 - x @ y / norm(x) / norm(y), rel=1e-6)


def test_what_a_gpu_cannot_settle_is_left_to_the_host(card):
    a, b = (
        extreme(seed) | {name: (noise(99, seed=seed).abs() * 9).to(getattr(torch, name)) for name in LEFT_TO_HOST}
        for seed in range(2)
    )
    pd.testing.assert_frame_equal(wb.open(moved(a)).stats(), wb.open(a).stats(), check_exact=True)
    assert_like_host(wb.diff(moved(a), moved(b)).table, wb.diff(a, b).table)


def test_views_and_lazy_transposes_are_reduced_in_place(card):
    def views(matrix):
        lazy = wb.open({"w": matrix}).transpose("w")["w"]
        expanded = matrix[0, :1].expand(200_000)
        return {"T": matrix.T, "steps": matrix[::2, 1::3], "column": matrix[:, 7], "expanded": expanded, "lazy": lazy}

    a, b = noise(600, 400).float(), noise(600, 400, seed=1).float()
    sides = views(a.to("cuda")), views(b.to("cuda"))
    card.reset()
    assert_like_host(wb.open(sides[0]).stats(), wb.open(views(a)).stats())
    assert_like_host(wb.diff(*sides).table, wb.diff(views(a), views(b)).table)
    card.assert_cost(to_host=3000)


def test_many_tensors_share_their_launches_and_one_wait(gpus):
    a, b = (moved({str(n): row for n, row in enumerate(noise(300, 256, seed=seed).bfloat16())}) for seed in range(2))
    gpus.reset()
    wb.open(a).stats()
    assert gpus.launches <= 8 and gpus.waits == 1
    gpus.reset()
    wb.diff(a, b)
    assert gpus.launches <= 15 and gpus.waits == 1


def test_a_model_spread_over_devices_against_its_file_and_another_layout(gpus, tmp_path):
    a, b = ({f"w{n}": noise(500, 300, seed=seed + n).float() for n in range(6)} for seed in (0, 10))
    devices = ["cuda:0", "cuda:1", "cpu"]
    spread_a = {name: tensor.to(devices[n % 3]) for n, (name, tensor) in enumerate(a.items())}
    spread_b = {name: tensor.to(devices[n // 2]) for n, (name, tensor) in enumerate(b.items())}
    wb.open(a).save(tmp_path / "a.safetensors")
    gpus.reset()
    with ThreadPoolExecutor(2) as executor:
        assert_like_host(wb.open(spread_a).stats(executor=executor), wb.open(a).stats())
    assert gpus.waits == 2
    expected = wb.diff(a, b).table
    assert_like_host(wb.diff(spread_a, spread_b).table, expected)
    assert_like_host(wb.diff(tmp_path / "a.safetensors", spread_b).table, expected)


@pytest.mark.parametrize("name", ["float32", "float64"])
def test_parameters_are_left_as_found_whatever_the_settings(card, name):
    table = noise(400, 64).to(getattr(torch, name))
    table[3, 3] = np.nan
    on_host = {"wte.weight": table, "lm_head.weight": table}
    weight = torch.nn.Parameter(table.to("cuda"))
    model, other = dict.fromkeys(on_host, weight), dict.fromkeys(on_host, table + 1)
    live_other = moved(other)
    with autocast_everywhere(), torch.device("meta"):  # a tensor made with no device would be lost
        stats, changes = wb.open(model).stats(), wb.diff(model, live_other).table
        nearest = wb.open(model).embeddings().neighbors(7)
    assert_like_host(stats, wb.open(on_host).stats())
    assert_like_host(changes, wb.diff(on_host, other).table)
    assert nearest.equals(wb.open(on_host).embeddings().neighbors(7))
    np.testing.assert_array_equal(weight.detach().cpu().numpy(), table.numpy())
    assert weight.requires_grad and weight.grad is None and weight._version == 0


@pytest.mark.parametrize("fault", ["full", "no float64"])
def test_a_gpu_that_cannot_do_the_work_leaves_it_to_the_host(gpus, fault):
    a, b = ({"w": noise(500, 64, seed=seed).float()} for seed in range(2))
    live_a, live_b = moved(a), moved(b)
    if fault == "full":
        gpus.capacity = gpus.held
    else:
        gpus.has_float64 = False
    gpu._has_float64.cache_clear()
    for _ in range(2):  # full at the first look, and then only in the midst of the work
        assert wb.open(live_a).stats().equals(wb.open(a).stats())
        assert wb.diff(live_a, live_b).table.equals(wb.diff(a, b).table)
        assert wb.open(live_a).embeddings().neighbors(3).equals(wb.open(a).embeddings().neighbors(3))
        gpus.capacity += 10_000


def test_a_tensor_that_was_resized_after_opening_is_an_error(card):
    tensor = torch.ones(4, 4).to("cuda")
    store = wb.open({"w": tensor})
    tensor.unsqueeze_(0)
    with pytest.raises(ArgumentError, match="Reopen"):
        store.stats()


def test_no_kernel_reads_a_tensor_whose_storage_was_freed(card):
    tensor = torch.ones(4, 4).to("cuda")
    store = wb.open({"w": tensor})
    tensor.untyped_storage().resize_(0)
    assert gpu.tensor_of(store["w"].lazy) is None


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize("name", [*FLOATS, "float8_e5m2", "int8"])
def test_neighbours_are_those_of_the_host_and_few_rows_travel(card, name, metric):
    table = noise(3000, 64) * 9
    table[100:3000:100] = table[7]  # ties, across blocks
    table[11] = 0
    if name != "int8":
        table[12, 0], table[13, 0] = np.nan, np.inf
    if name == "float64":
        table[14], table[15], table[16] = table[8] * 1e120, table[8] * 1e-120, table[8] * 1e200
    table = table.to(getattr(torch, name))
    live, queries = wb.open({"w": table.to("cuda")}).embeddings(), [7, 8, 9, 10, 2999]
    card.reset()
    found = live.neighbors(queries, k=12, metric=metric)
    card.assert_cost(to_host=table.nbytes / 10)
    assert found.equals(wb.open({"w": table}).embeddings().neighbors(queries, k=12, metric=metric))


def test_neighbours_agree_with_numpy(card):
    table = noise(3000, 64).bfloat16()
    units = values_of(table) / np.linalg.norm(values_of(table), axis=1, keepdims=True)
    found = wb.open({"w": table.to("cuda")}).embeddings().neighbors(5)
    assert found["id"].tolist() == np.argsort(-units @ units[5])[1:11].tolist()
    np.testing.assert_allclose(found["similarity"], units[found["id"]] @ units[5], rtol=1e-12)


@pytest.mark.parametrize(
    "table",
    [
        torch.ones(3000, 64),
        torch.zeros(9, 64),
        torch.eye(64) * (torch.arange(64) < 3),
        noise(3000, 64),
        noise(20_000, 64),
    ],
    ids=["all alike", "all zero", "few rows count", "most rows are asked for", "too tall"],
)
def test_neighbours_with_no_short_list(card, table):
    query = noise(64).numpy()
    found, expected = (wb.open({"w": side}).embeddings().neighbors(query, k=2500) for side in (table.to("cuda"), table))
    assert found.equals(expected)
