import ipywidgets
import numpy as np
import pytest
import tqdm.auto
import tqdm.notebook

import workbench as wb
from workbench.core import progress


@pytest.fixture(autouse=True)
def _no_quiet_second(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", -1)


def test_a_listener_takes_the_place_of_the_bar():
    heard = []
    with progress.reported_to(lambda *report: heard.append(report)):
        wb.open({"w": np.ones(6_000_000, np.float32)}).stats()
    label, done, total = heard[0]
    assert (label, total) == ("Statistics", 24_000_000) and done < total


def test_a_notebook_bar_leaves_no_widget_open(monkeypatch):
    made = []
    monkeypatch.setattr(tqdm.auto, "tqdm", tqdm.notebook.tqdm)
    monkeypatch.setattr(ipywidgets.Widget, "_widget_construction_callback", made.append)
    with progress.Progress("Working", 10) as bar:
        bar.advance(1)
    assert len(made) > 3 and [widget for widget in made if widget.comm is not None] == []
