"""Files that change under a scan, interrupts, threads, and what is left behind."""

import gc
import inspect
import itertools
import operator
import os
import signal
import sys
import threading
import time
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import psutil
import pytest
from safetensors.numpy import save_file

import workbench as wb
from tests.server import serve
from workbench.core import file_scan, scan, sources
from workbench.core.arrays import MemoryArray

ARRAYS = {
    name: np.random.default_rng(seed).standard_normal((3000, 1024), np.float32)
    for seed, name in enumerate(["model.embed_tokens.weight", "model.layers.0.w", "model.layers.1.w"])
}
TABLE = next(iter(ARRAYS))

LONG_CALLS = {
    "stats": lambda store, out: store.stats(),
    "check": lambda store, out: store.check(),
    "to_numpy": lambda store, out: store.to_numpy(),
    "copy": lambda store, out: store.copy(),
    "histogram": lambda store, out: store[TABLE].histogram(),
    "heatmap": lambda store, out: store[TABLE].plot(),
    "diff": lambda store, out: wb.diff(store, ARRAYS),
    "history": lambda store, out: wb.history([store, store]),
    "neighbors": lambda store, out: store.embeddings().neighbors(5),
    "embedding table": lambda store, out: store.embeddings().table,
    "preview": lambda store, out: store.cast("float16").preview(out / "x.safetensors"),
    "save": lambda store, out: store.cast("float16").save(out / "x.safetensors"),
    "save shards": lambda store, out: store.save(out / "shards", max_shard_size="13MB"),
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "out").mkdir()
    save_file(ARRAYS, tmp_path / "weights.safetensors")
    return tmp_path / "weights.safetensors"


def open_files():
    gc.collect()
    return {file.path for file in psutil.Process().open_files() if "weights" in file.path or ".workbench" in file.path}


@contextmanager
def nothing_left_behind():
    earlier = set(threading.enumerate())  # such as those of the AXERA tests' board, which stays connected
    yield
    deadline = time.monotonic() + 10  # a thread that was starting at an interrupt ends a moment later
    while left := [thread for thread in set(threading.enumerate()) - earlier if thread.name.startswith("workbench")]:
        assert time.monotonic() < deadline, left
        time.sleep(0.01)
    assert not open_files()


def in_mid_scan(monkeypatch, action):
    """Do something once, just before the third large read, or the third call of a kernel that reads for itself."""
    read, scan_piece, countdown = sources._read_at, file_scan._scan_piece, iter(range(2, -(10**6), -1))

    def read_and_act(file, buffer, offset):
        if len(buffer) > 100_000 and next(countdown) == 0:
            action()
        return read(file, buffer, offset)

    def scan_and_act(kernel, record, piece):
        return scan_piece(lambda *given: (next(countdown) == 0 and action(), kernel(*given)), record, piece)

    monkeypatch.setattr(sources, "_read_at", read_and_act)
    monkeypatch.setattr(file_scan, "_scan_piece", scan_and_act)


def overwrite(path):
    with open(path, "r+b") as file:
        file.seek(4096)
        file.write(bytes(30_000_000))


@pytest.mark.parametrize("call", LONG_CALLS)
@pytest.mark.parametrize("harm", [overwrite, lambda path: os.truncate(path, 5000)], ids=["overwrite", "truncate"])
def test_a_file_that_changes_in_mid_scan_is_an_error(path, monkeypatch, call, harm):
    store = wb.open(path)
    in_mid_scan(monkeypatch, lambda: harm(path))
    with nothing_left_behind(), pytest.raises(wb.WorkbenchError, match="Reopen"):
        LONG_CALLS[call](store, path.parent / "out")
    assert not list((path.parent / "out").iterdir())


@pytest.mark.skipif(os.name == "nt", reason="Windows does not delete an open file")
def test_a_file_deleted_in_mid_scan_is_an_error(path, monkeypatch):
    store = wb.open(path)
    in_mid_scan(monkeypatch, path.unlink)
    with nothing_left_behind(), pytest.raises(wb.WorkbenchError, match="deleted or moved.*Reopen"):
        store.stats()


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize("call", LONG_CALLS)
def test_every_long_call_stops_on_an_interrupt(path, monkeypatch, call):
    store, main = wb.open(path), threading.main_thread().ident
    in_mid_scan(monkeypatch, lambda: signal.pthread_kill(main, signal.SIGINT))
    with nothing_left_behind(), pytest.raises(KeyboardInterrupt):
        LONG_CALLS[call](store, path.parent / "out")
    assert not list((path.parent / "out").iterdir())
    assert store.stats()["max"].tolist() == [array.max() for array in ARRAYS.values()]


def interrupted_everywhere(call):
    """Interrupt `call` at each place in turn where Python looks for signals. Tracebacks are kept, as by a notebook."""

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            # Python's own Thread.start cannot be made safe, and an exception in a WeakSet's callback is only printed.
            callers = (caller.f_code.co_name for caller, _ in traceback.walk_stack(frame))
            if {"start", "_remove"}.isdisjoint(callers) and next(left) == 0:
                raise KeyboardInterrupt

    for places in itertools.count():
        left = itertools.count(places, -1)
        try:
            gc.disable()  # or the finalisers of other tests' garbage would be interrupted
            sys.setprofile(interrupt)
            call()
            sys.setprofile(None)
        except KeyboardInterrupt as error:
            yield error
        else:
            assert places > 20
            return
        finally:
            gc.enable()


def test_no_interrupt_leaves_a_thread_waiting(monkeypatch):
    monkeypatch.setattr(scan, "usable_cores", lambda: 3)
    jobs = [scan.Job((MemoryArray(np.empty(1 << 20, np.float32)),))] * 2
    with nothing_left_behind():
        kept = list(interrupted_everywhere(lambda: scan.scan(jobs, lambda job, box: 1, operator.add)))
    assert kept and scan.scan(jobs, lambda job, box: 1, operator.add) == [2, 2]


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # a file that was being opened or closed just then
def test_no_interrupt_hides_a_later_change_to_the_file(tmp_path):
    path = tmp_path / "values.bin"
    path.write_bytes(bytes(8))
    source, stamp = sources.FileSource(path), path.stat().st_mtime_ns
    for _error in interrupted_everywhere(lambda: source.read_runs([0, 4], 2)):
        os.utime(path, ns=(0, 0))
        with pytest.raises(wb.WorkbenchError, match="Reopen"):
            source.read(0, 2)
        os.utime(path, ns=(0, stamp))


@pytest.mark.parametrize("remote", [False, True])
def test_one_store_serves_several_threads(path, remote):
    expected = wb.open(path).stats()

    def work(number):
        np.testing.assert_array_equal(store[TABLE][number::300, 5:900], ARRAYS[TABLE][number::300, 5:900])
        pd.testing.assert_frame_equal(store.select("*").stats(), expected, rtol=1e-6)
        return store.table.shape

    with serve(path.parent) as server, nothing_left_behind(), ThreadPoolExecutor(6) as pool:
        store = wb.open(f"{server.url}/{path.name}" if remote else path)
        assert set(pool.map(work, range(12))) == {(3, 7)}


def test_a_thousand_stores_hold_no_file_and_are_freed(path):
    wb.open(path)[TABLE][0]
    with nothing_left_behind():
        stores = [wb.open(path) for _ in range(1000)]
        assert {float(store[TABLE][7, 7]) for store in stores} == {float(ARRAYS[TABLE][7, 7])}
    tracemalloc.start()
    for _ in range(200):
        wb.open(path)[TABLE][0]
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 100_000


def test_a_scan_of_one_huge_tensor_stays_within_the_memory_bound(tmp_path):
    with open(tmp_path / "weights.bin", "wb") as file:
        file.truncate(1 << 30)
    store = wb.open(tmp_path / "weights.bin", dtype="bfloat16", shape=(-1, 4096))
    store["weights"][0]
    tracemalloc.start()
    zeros = store.stats()["zeros"].item()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert zeros == 1 << 29 and peak < 256e6
