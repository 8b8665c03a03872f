"""The widgets' kernel side. tests/browser has the other."""

import gc
import re
import threading
import weakref
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from fnmatch import fnmatchcase
from queue import SimpleQueue

import ipywidgets
import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.server import serve
from workbench.core import progress
from workbench.views.widgets import base
from workbench.views.widgets import explorer as explorer_module
from workbench.views.widgets import filters as filters_module
from workbench.views.widgets.explorer import Explorer
from workbench.views.widgets.heatmap import Heatmap
from workbench.views.widgets.table import Table


def ask(widget, what, **details):
    return widget.answer({"id": 1, "ask": what, "with": details})


def whole_tile(heatmap):
    view = {"rows": [0, 10**6], "columns": [0, 10**6], "cells": [600, 600]}
    return ask(heatmap, "tile", version=heatmap._spec["version"], at={}, **view)


def open_widgets():
    module = ipywidgets.widgets.widget
    return set(module._instances if hasattr(module, "_instances") else ipywidgets.Widget.widgets)  # 8, then 7


@pytest.fixture
def explorer():
    widget = wb.example().explore()
    yield widget
    widget.close()


@pytest.mark.parametrize(
    ("filters", "same"),
    [
        ({"name": "MLP up"}, {"pattern": "*.mlp.up_proj.*"}),
        ({"name": "layers.*.k_"}, {"pattern": "*.k_proj.*"}),
        ({"name": "[*"}, {"pattern": []}),
        ({"shape": "352"}, {"shape": 352}),
        ({"shape": "(*, 352)", "dtype": "bfloat16"}, {"pattern": "*.down_proj.*"}),
        ({"dtype": "float32"}, {"pattern": []}),
        ({"name": " ", "shape": ""}, {}),
    ],
)
def test_filters_agree_with_select(explorer, filters, same):
    explorer.table.filters = filters
    assert list(explorer.selection) == list(wb.example().select(**same))


def test_a_bad_shape_is_explained_and_then_forgotten(explorer):
    explorer.table.filters = {"shape": "wide"}
    assert "is not a shape" in explorer.table._shown["error"] and not len(explorer.selection)
    explorer.table.filters = {}
    assert not explorer.table._shown["error"] and len(explorer.selection) == 57


def test_a_misspelt_filter_is_refused_and_not_ignored(explorer):
    with pytest.raises(wb.WorkbenchError, match="no filter called names. Its filters are name, dtype, shape"):
        explorer.table.filters = {"names": "mlp"}


@pytest.mark.parametrize("room", [0, 1 << 20])
def test_words_and_wildcards_agree_with_fnmatch(monkeypatch, room):
    monkeypatch.setattr(filters_module, "_MOST_PADDED_BYTES", room)
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abÉé."), length)) for length in rng.integers(0, 9, 200)]
    mask = filters_module.text_filter("name", pd.Index(texts)).mask
    for typed in ("".join(rng.choice(list("aBé.** "), 5)) for _ in range(60)):
        words = typed.lower().split()
        assert mask(typed).tolist() == [all(fnmatchcase(t.lower(), f"*{w}*") for w in words) for t in texts]


def test_the_tree_filters_and_ticks_win(explorer):
    branches = ask(explorer.table, "branches", path="model.layers.*.")["branches"]
    assert [(branch["label"], branch["count"]) for branch in branches][1::2] == [("mlp", 18), ("self_attn", 24)]
    explorer.table.branch = [branches[1]["path"], False]
    assert list(explorer.selection) == list(wb.example().select("mlp"))
    explorer.table.ticked = [0]
    assert list(explorer.selection) == ["lm_head.weight"]


def test_sorting_is_natural_and_puts_missing_values_last():
    columns = {"shape": [(10, 2), None, (9,)], "size": pd.array([None, 1, 2]), "kind": ["x10", "x9", None]}
    table = Table(pd.DataFrame(columns, pd.Index(["b10", "b9", "a"], name="name")))
    for column, expected in {"name": "a b9 b10", "shape": "a b10 b9", "size": "b9 a b10", "kind": "b9 b10 a"}.items():
        table.sort = [column, False]
        assert " ".join(table.visible) == expected
    table.sort = ["size", True]
    assert ask(table, "rows", start=1, count=9)["cells"] == [("b9", "", "1", "x9"), ("b10", "(10, 2)", "", "x10")]
    table.close()


def test_a_column_is_wide_enough_for_its_one_large_number():
    table = Table(pd.DataFrame({"nans": np.where(np.arange(9000) == 4321, 1_234_567, 0)}))
    assert table._spec["columns"][1]["width"] == len("1,234,567")
    table.close()


def test_the_pane_names_a_tensors_shard(tmp_path):
    store = wb.example().save(tmp_path / "model.safetensors", max_shard_size=1_000_000)
    explorer = store.explore()
    explorer.table.picked = 30
    assert store.table["file"].iloc[30] in explorer.pane.html
    explorer.close()


def test_a_pick_shows_the_tensor(explorer):
    explorer.table.picked = 1
    assert explorer.current == "model.embed_tokens.weight" and "vocabulary" in explorer.pane.html
    tile = whole_tile(explorer.pane.heatmap)
    values = np.frombuffer(tile["data"], np.float32).reshape(tile["shape"])
    np.testing.assert_array_equal(values, wb.example()[explorer.current].numpy())


def test_errors_come_back_to_the_widget(tmp_path):
    np.save(tmp_path / "w.npy", np.ones((3, 3)))
    store = wb.open(tmp_path / "w.npy")
    explorer, pane = store.explore(), store["w"].explore()
    (tmp_path / "w.npy").unlink()
    explorer.table.picked = 0
    assert "Reopen it" in explorer.pane.html
    assert "Reopen it" in whole_tile(pane.heatmap)["error"]
    explorer.close(), pane.close()


def test_a_long_read_reports_its_progress_in_the_widget(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    explorer, said, sent = wb.open({"w": np.ones((3000, 2000), np.float32)}).explore(), [], []
    explorer.pane._side.observe(lambda change: said.append(change["new"]), "value")
    monkeypatch.setattr(explorer.pane.heatmap, "send", sent.append)
    explorer.table.picked = 0
    assert re.search(r"Statistics: \d+%", "".join(said)) and "wb-stats" in said[-1]
    assert "data" in whole_tile(explorer.pane.heatmap) and re.fullmatch(r"Heatmap: \d+%", sent[0]["progress"])
    explorer.close()


class Interrupting(Executor):
    is_on = True

    def submit(self, work, *arguments):
        if self.is_on:
            raise KeyboardInterrupt
        future = Future()
        future.set_result(work(*arguments))
        return future


def test_an_interrupt_ends_the_reading_and_offers_it_again():
    before, executor = open_widgets(), Interrupting()
    with pytest.raises(KeyboardInterrupt):
        wb.example()["lm_head.weight"].explore(executor=executor)
    assert open_widgets() == before

    explorer = wb.example().explore(executor=executor)
    pane = explorer.pane
    with pytest.raises(KeyboardInterrupt):
        explorer.table.picked = 0
    assert "Interrupted" in pane.html and "Reading" not in pane.html
    assert "shape" not in pane.heatmap._spec  # or the browser would start the next scan at once
    executor.is_on = False
    pane._button.click()
    assert "wb-stats" in pane.html
    executor.is_on = True
    assert whole_tile(pane.heatmap)["error"] == "Interrupted."
    explorer.close()


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (np.array(2**62 + 1), "4611686018427387905"),
        (np.array(1.234567, "f4"), ">1.234567<"),
        (np.array([3 + 4j, 1]), "by their magnitude"),
    ],
)
def test_the_pane_says_what_its_numbers_are(values, text):
    pane = wb.open({"w": values})["w"].explore()
    assert text in pane.html
    pane.close()


@pytest.mark.parametrize("values", [np.zeros((0, 3)), np.array(1), np.array(["text"]), np.ones((2, 1, 3, 4))], ids=str)
def test_odd_tensors_explore(values):
    pane = wb.open({"w": values})["w"].explore()
    assert "wb-error" not in pane.html
    assert "shape" not in pane.heatmap._spec or "error" not in whole_tile(pane.heatmap)
    pane.close()


def test_a_large_remote_tensor_is_fetched_only_when_asked(tmp_path, monkeypatch):
    monkeypatch.setattr(explorer_module, "UNASKED_REMOTE_BYTES", 100)
    np.save(tmp_path / "w.npy", np.ones((30, 30)))
    with serve(tmp_path) as server:
        pane = wb.open(f"{server.url}/w.npy")["w"].explore()
        assert "wb-stats" not in pane.html and "shape" not in pane.heatmap._spec
        pane._button.click()
        finish_reading()
        assert "wb-stats" in pane.html
    pane.close()


def finish_reading():
    for thread in threading.enumerate():
        if thread.name == "workbench widget":
            thread.join(60)
            assert not thread.is_alive()


class Held(ThreadPoolExecutor):
    """Its work waits until it is let go."""

    def __init__(self):
        super().__init__(1)
        self.asked, self.go = threading.Event(), threading.Event()

    def submit(self, work, *arguments):
        self.asked.set()
        return super().submit(lambda: self.go.wait(60) and work(*arguments))


@pytest.fixture
def slow(monkeypatch):
    """An explorer, in the middle of reading its first tensor."""
    monkeypatch.setattr(base, "_QUICK_BYTES", 0)
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    with Held() as executor:
        explorer = wb.open({"a": np.full(4, 111.0), "b": np.full(4, 222.0)}).explore(executor=executor)
        explorer.table.picked = 0
        assert executor.asked.wait(60)
        yield explorer, executor
        explorer.close()
        executor.go.set()
        finish_reading()


def test_the_table_answers_during_a_slow_read_and_the_last_click_wins(slow):
    (explorer, executor), said = slow, []
    assert len(ask(explorer.table, "rows", start=0, count=9)["cells"]) == 2
    explorer.pane._side.observe(lambda change: said.append(change["new"]), "value")
    explorer.table.picked = 1
    executor.go.set()
    finish_reading()
    assert ">222<" in said[-1] and ">111<" not in "".join(said)


def test_stop_ends_a_slow_read_and_offers_it_again(slow):
    explorer, executor = slow
    explorer.pane._button.click()
    executor.go.set()
    finish_reading()
    assert "Stopped" in explorer.pane.html and "wb-stats" not in explorer.pane.html
    explorer.pane._button.click()
    finish_reading()
    assert ">111<" in explorer.pane.html


@pytest.mark.parametrize("end", [lambda heatmap: ask(heatmap, "stop"), lambda heatmap: heatmap.show(None)])
def test_a_slow_tile_that_is_no_longer_wanted_ends_with_a_reply(monkeypatch, end):
    monkeypatch.setattr(base, "_QUICK_BYTES", 0)
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)
    with Held() as executor:
        heatmap, replies = Heatmap(wb.open({"w": np.eye(3)})["w"].lazy, executor=executor), SimpleQueue()
        monkeypatch.setattr(heatmap, "send", lambda reply, *_: "progress" in reply or replies.put(reply))
        heatmap._handle_custom_msg({"id": 1, "ask": "peak", "with": {"version": 0, "at": {}}}, [])
        assert executor.asked.wait(60)
        end(heatmap)
        threading.Timer(0.5, executor.go.set).start()
        assert replies.get(timeout=60)["error"].startswith("Stopped")
    heatmap.close()


def test_another_kind_of_pane_is_closed_when_the_next_comes():
    before = open_widgets()
    explorer = Explorer(Table(pd.DataFrame({"a": [1, 2]})), lambda label: ipywidgets.Label(f"row {label}"))
    explorer.table.picked = 0
    first = explorer.children[-1]
    explorer.table.picked = 1
    assert (first.comm, explorer.children[-1].value) == (None, "row 1")
    explorer.close()
    assert open_widgets() == before


def test_closing_leaves_nothing_behind():
    before, values = open_widgets(), np.ones((50, 50))
    alive = weakref.ref(values)
    for _ in range(10):
        explorer = wb.open({"w": values}).explore(stats=True)
        explorer.table.picked = 0
        assert "error" not in whole_tile(explorer.pane.heatmap)
        explorer.close()
    del explorer, values
    gc.collect()
    assert open_widgets() == before and alive() is None


def test_a_column_is_wide_enough_for_the_rows_that_show_first():
    flags = pd.Series("", range(5000))
    flags[5] = "special, untrained"
    table = Table(flags.to_frame("flag"), filters=())
    assert table._spec["columns"][1]["width"] == len(flags[5])
    table.close()
