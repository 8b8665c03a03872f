import zipfile
from pathlib import Path

import pytest


@pytest.fixture
def written(tmp_path):
    """A folder with all that written/make_tensorflow.py made, and in `litert` what make_litert.py did."""
    for name in ("tensorflow.zip", "litert.zip"):
        with zipfile.ZipFile(Path(__file__).parent / "written" / name) as archive:
            archive.extractall(tmp_path / "written")
    return tmp_path / "written"
