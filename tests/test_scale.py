"""A 690 GB checkpoint, and scans on a cluster."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
from safetensors.numpy import load_file, save_file

import workbench as wb
from tests import needs
from tests.builders.deepseek import SHARDS, write_deepseek
from tests.server import serve
from workbench.core.sources import FileSource


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    if sys.platform == "win32":
        pytest.skip("needs sparse files")
    folder = write_deepseek(tmp_path_factory.mktemp("deepseek"))
    yield folder
    for file in folder.iterdir():
        file.unlink()


@contextmanager
def few_open_files():
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 40, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_it_opens_displays_and_explores_with_few_open_files(deepseek):
    with few_open_files():
        store = wb.open(deepseek)
        page, explorer = store._repr_html_(), store.explore()
        scales = store.select("*.experts.7.up_proj.weight_scale_inv").stats()
    assert len(store) > 90_000 and store.table["file"].nunique() == SHARDS
    assert 680e9 < store.table["bytes"].sum() < 695e9
    assert len(page.encode()) < 100_000 and "FP8" in page
    assert len(store.summary()) < 100 and len(explorer.selection) == len(store)
    assert scales["zeros"].tolist() == [16 * 56] * 59
    (finding,) = store.check(values=False).itertuples()
    assert finding.severity == "note" and finding.message.startswith("Not checked: whether every tensor")
    explorer.close()


def test_a_remote_listing_fetches_little_beyond_the_headers(deepseek):
    with serve(deepseek) as server:
        table = wb.open(server.url + "/").table
    pd.testing.assert_frame_equal(table, wb.open(deepseek).table)
    assert len(server.seen) < 2 * SHARDS and server.sent < SHARDS * 300_000


class DiesOnce(FileSource):
    """Kills the first worker that reads the middle of the file."""

    def _fill(self, offset, buffer):
        marker = Path(f"{self.path}.died")
        if offset > self.size // 2 and not marker.exists():
            marker.touch()
            os._exit(1)
        super()._fill(offset, buffer)


@pytest.fixture(scope="module")
def client():
    distributed = needs.package("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("pair"), np.random.default_rng(0)
    arrays = {f"layers.{n}.w": rng.standard_normal((1500 if n < 4 else 2, 1024), np.float32) for n in range(200)}
    save_file(arrays, folder / "a")
    arrays["layers.2.w"][1400, 3] = np.nan
    save_file(arrays | {"layers.1.w": arrays["layers.1.w"] * 2}, folder / "b")
    return wb.open(folder / "a"), wb.open(folder / "b")


def test_a_cluster_gives_the_same_results(client, pair, tmp_path, monkeypatch):
    a, b = pair
    expected = b.stats(), b.check(), wb.diff(a, b).table
    with monkeypatch.context() as patch:
        patch.setattr(FileSource, "_fill", lambda *_: pytest.fail("the client read a tensor itself"))
        patch.setattr(FileSource, "_open", lambda *_: pytest.fail("the client opened a file for a kernel"))
        found = b.stats(executor=client), b.check(executor=client), wb.diff(a, b, executor=client).table
    for ours, theirs in zip(found, expected, strict=True):
        pd.testing.assert_frame_equal(ours, theirs, check_exact=True)

    a.cast("float16").save(tmp_path / "out", max_shard_size="4MB", executor=client)
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 3
    saved = {name: array for shard in shards for name, array in shard.items()}
    np.testing.assert_equal(saved, {name: array.astype(np.float16) for name, array in a.to_numpy().items()})


def test_a_worker_killed_in_mid_scan_changes_nothing(client, pair):
    store = wb.open(pair[0].checkpoint.name)
    (source,) = store.checkpoint.listing.sources()
    source.__class__ = type("ReadByPython", (FileSource,), {})  # as DiesOnce is, and so in the same blocks
    expected = store.stats()
    source.__class__ = DiesOnce
    pd.testing.assert_frame_equal(store.stats(executor=client), expected, check_exact=True)
    assert Path(f"{source.path}.died").exists()


def test_a_worker_killed_in_mid_save_changes_nothing(client, pair, tmp_path):
    shutil.copy(pair[0].checkpoint.name, tmp_path / "a")
    store = wb.open(tmp_path / "a").transpose("layers.3.w").cast("float16")
    store.save(tmp_path / "out", max_shard_size="4MB")
    expected = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    (source,) = store.checkpoint.listing.sources()
    source.__class__ = DiesOnce
    store.save(tmp_path / "out", max_shard_size="4MB", overwrite=True, executor=client)
    assert (tmp_path / "a.died").exists()
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == expected


def test_an_error_on_a_worker_comes_back_as_it_is(client, tmp_path):
    save_file({"w": np.ones(9)}, tmp_path / "x")
    store = wb.open(tmp_path / "x")
    (tmp_path / "x").unlink()
    with pytest.raises(wb.WorkbenchError, match="deleted or moved"):
        store.stats(executor=client)
