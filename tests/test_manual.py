"""The README and docs/: blocks marked `python` run as they stand, and links lead somewhere.

A block that needs the reader's own files or hardware is marked `py`, and only has to parse.
"""

import re

import numpy as np
import pytest

import workbench as wb
from tests import api_reference, needs

PAGES = [needs.ROOT / "README.md", *sorted((needs.ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"wb": wb, "np": np}
    assert text.startswith("# ")
    for kind, code in re.findall(r"^```(python|py)\n(.*?)^```", text, re.M | re.S):
        program = compile(code, page.name, "exec")
        if kind == "python":
            if "hf://" in code:
                needs.hub()
            if re.search(r"import torch|\.to_torch\(", code):
                needs.package("torch")
            exec(program, names)


@each_page
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page(), "run python -m tests.api_reference"
