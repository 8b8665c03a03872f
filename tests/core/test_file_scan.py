"""Kernels that read for themselves: tensors of every size around a block's, in several files and dtypes."""

import os

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import workbench as wb
from workbench.compare import distances
from workbench.core import file_scan, scan
from workbench.measures import stats

pytestmark = pytest.mark.skipif(not hasattr(os, "pread"), reason="Windows has only the plain loop")
KINDS = [np.float32, np.float16, ml_dtypes.bfloat16]


@pytest.fixture(autouse=True)
def small_cuts(monkeypatch):
    """So that a few kilobytes are cut into many blocks, calls and tasks."""
    monkeypatch.setattr(file_scan, "LARGEST_PACKED", 0)
    monkeypatch.setattr(file_scan, "_BUFFER_BYTES", 1024)
    monkeypatch.setattr(file_scan, "_CALL_SECONDS", 0)
    monkeypatch.setattr(file_scan, "_FEWEST_BLOCKS", 3)
    monkeypatch.setattr(scan, "_SMALLEST_TASK", 8000)
    monkeypatch.setattr(scan, "_JOB_BYTES", 0)


def fail(*_):
    raise AssertionError("this was left to the plain loop")


def random_pair(seed):
    rng = np.random.default_rng(seed)
    sizes = [*rng.integers(1, 20_000, 12), 1, 127, 128, 129, 256, 512, 513]
    a = {f"t{n}": rng.normal(rng.normal(), 1, size).astype(KINDS[n % 3]) for n, size in enumerate(sizes)}
    b = {name: (x.astype(float) * rng.normal(1, 0.1, x.size)).astype(x.dtype) for name, x in a.items()}
    return a, b


def in_shards(folder, arrays, count):
    folder.mkdir()
    for shard in range(count):
        save_file(dict(list(arrays.items())[shard::count]), folder / f"model-{shard + 1:05}-of-{count:05}.safetensors")
    return wb.open(folder)


def assert_agrees_with_numpy(table, changes, a, b):
    for name in a:
        x, y = a[name].astype(float), b[name].astype(float)
        finite = x[np.isfinite(x)]
        row, change = table.loc[name], changes.loc[name]
        assert (row["min"], row["max"], row["nans"]) == (finite.min(), finite.max(), np.isnan(x).sum())
        assert row["mean"] == pytest.approx(finite.mean(), abs=1e-6 * abs(finite).max())
        assert row["std"] == pytest.approx(finite.std(), rel=1e-6)
        assert change["differing"] == (x != y).sum()
        if finite.size == x.size:
            assert change["max_abs"] == abs(y - x).max()
            assert change["rel_l2"] == pytest.approx(np.linalg.norm(y - x) / np.linalg.norm(x), rel=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_statistics_and_gaps_are_numpys(tmp_path, monkeypatch, seed):
    for module, plain_loop in [(stats, "moments"), (distances, "gaps")]:
        monkeypatch.setattr(module, f"_piece_{plain_loop}", fail)
        monkeypatch.setattr(module, f"_pack_{plain_loop}", fail)
    a, b = random_pair(seed)
    # More files than a thread keeps open, and cut differently on the two sides.
    first, second = in_shards(tmp_path / "a", a, 1 + seed), in_shards(tmp_path / "b", b, 7)
    assert_agrees_with_numpy(first.stats(), wb.diff(first, second).table, a, b)


def test_a_tensor_that_a_kernel_gives_up_on_is_done_by_the_plain_loop(tmp_path):
    a, b = random_pair(0)
    a["t0"][-1] = a["t4"][0] = np.nan
    first, second = in_shards(tmp_path / "a", a, 1), in_shards(tmp_path / "b", b, 1)
    assert_agrees_with_numpy(first.stats(), wb.diff(first, second).table, a, b)
