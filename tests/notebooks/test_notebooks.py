"""Every notebook runs under nbval, and is committed clean."""

import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest

from tests.notebooks import lessons
from tests.notebooks.refresh import is_passing

each_notebook = pytest.mark.parametrize("path", lessons.PATHS, ids=lambda path: path.stem)
_MACHINE_PATH = re.compile(r"(?<![\w/.])/(home|Users|root|tmp|opt|work|var)/|[A-Z]:\\\\Users|site-packages")
_TOUR, *_OTHERS = lessons.PATHS


@pytest.mark.parametrize(
    "path", [_TOUR, *(pytest.param(path, marks=pytest.mark.lessons) for path in _OTHERS)], ids=lambda path: path.stem
)
def test_it_runs(path, tmp_path):
    lessons.require(path)
    shutil.copy(path, tmp_path)
    options = ["--nbval-lax", "--nbval-current-env", "-q", "-x", "-p", "nbval.plugin", "-p", "no:cacheprovider"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment.pop("MPLBACKEND", None)
    command = [sys.executable, "-m", "pytest", *options, path.name]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert set(os.listdir(tmp_path)) <= {path.name, lessons.folder_of(path)}
    shutil.rmtree(tmp_path)  # up to 330 MB


@each_notebook
def test_it_is_committed_with_static_outputs_and_nothing_else(path):
    notebook = nbformat.read(path, 4)
    nbformat.validate(notebook)
    assert path.stat().st_size < 600_000
    assert set(notebook.metadata) <= {"kernelspec", "language_info", "workbench"}
    code = lessons.code_cells(notebook)
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1)), "run tests.notebooks.refresh"
    outputs = [output for cell in code for output in cell.outputs]
    assert outputs
    for output in outputs:
        assert not is_passing(output)
        assert output.output_type != "error" and output.get("name") != "stderr"
        data = output.get("data", {})
        text = "".join([output.get("text", ""), data.get("text/plain", ""), data.get("text/html", "")])
        assert "<script" not in text
        assert not _MACHINE_PATH.search(text), text[:500]


def test_the_tour_leads_to_every_lesson_and_no_link_leaves_the_folder():
    """`workbench lab` copies only the notebooks, so a link to the manual would be dead there."""
    links = {}
    for path in lessons.PATHS:
        text = "\n".join(cell.source for cell in lessons.read(path).cells if cell.cell_type == "markdown")
        links[path.name] = set(re.findall(r"\]\((?!https://)([^)]+)\)", text))
    tour, *others = links
    assert links[tour] == set(others)
    assert set().union(*links.values()) <= set(links)
