"""Every notebook runs under nbval, and is committed clean."""

import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from tests import needs
from tests.notebooks.refresh import is_passing

NOTEBOOKS = sorted((needs.ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
_MACHINE_PATH = re.compile(r"(?<![\w/.])/(home|Users|root|tmp|opt|work|var)/|[A-Z]:\\\\Users|site-packages")


def require(need):
    """An entry of the notebook's `metadata.workbench.needs`: "hub", or a package."""
    if need == "hub":
        needs.hub()
    else:
        needs.package(need)


@each_notebook
def test_it_runs(path, tmp_path):
    for need in nbformat.read(path, 4).metadata.get("workbench", {}).get("needs", []):
        require(need)
    shutil.copy(path, tmp_path)
    options = ["--nbval-lax", "--nbval-current-env", "-q", "-x", "-p", "nbval.plugin", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("MPLBACKEND", None)
    command = [sys.executable, "-m", "pytest", *options, path.name]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert os.listdir(tmp_path) == [path.name], "a notebook writes only into a temporary folder"


@each_notebook
def test_it_is_committed_with_static_outputs_and_nothing_else(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 600_000
    assert set(notebook.metadata) <= {"kernelspec", "language_info", "workbench"}
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1)), "run tests.notebooks.refresh"
    outputs = [output for cell in code for output in cell.outputs]
    assert outputs
    for output in outputs:
        assert not is_passing(output)
        data = output.get("data", {})
        text = "".join([output.get("text", ""), data.get("text/plain", ""), data.get("text/html", "")])
        assert "<script" not in text
        assert not _MACHINE_PATH.search(text), text[:500]
