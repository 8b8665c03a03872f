import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from workbench.cli import main


@pytest.fixture
def show(tmp_path, capsys):
    tensors = {f"h.{n}.w": np.full((2, 3), n, np.float32) for n in (10, 2)} | {"bell\x07": np.array([np.nan])}
    save_file(tensors, tmp_path / "m.safetensors")

    def run(*options):
        assert main(["show", str(tmp_path / "m.safetensors"), *options]) == 0
        return capsys.readouterr().out

    return run


def test_it_lists_in_natural_order_with_totals(show):
    lines = show().splitlines()
    assert [line.split()[0] for line in lines[:4]] == ["name", "bell\\x07", "h.2.w", "h.10.w"]
    assert lines[-1].endswith("3 tensors, 13 parameters, 56 B in all")


def test_filters_statistics_and_json(show):
    rows = json.loads(show("h.*", "--shape", "(*, 3)", "--stats", "--json"))
    assert [(row["name"], row["shape"], row["max"]) for row in rows] == [("h.2.w", [2, 3], 2), ("h.10.w", [2, 3], 10)]
    assert json.loads(show("--dtype", "f64", "--stats", "--json"))[0]["mean"] is None


def test_the_summary_folds_layers(show):
    assert show("--summary").splitlines()[2].split()[:2] == ["h.*.w", "2"]


@pytest.mark.parametrize("option", [(), ("--summary",), ("--stats",)])
def test_a_filter_may_leave_nothing(show, option):
    assert "0 tensors" in show("absent", *option)


def test_an_absent_file_is_an_error(tmp_path, capsys):
    assert main(["show", str(tmp_path / "absent")]) == 2
    assert "does not exist" in capsys.readouterr().err
