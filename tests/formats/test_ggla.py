import struct

import numpy as np
import pytest

import workbench as wb
from tests.formats.suite import FormatSuite, open_damaged
from tests.lora.makers import ggla_bytes


class TestGgla(FormatSuite):
    """No library writes GGLA any more, so the files are put together from its layout."""

    format = "ggla"
    dtypes = ("float32", "float16")

    def write(self, folder, arrays):
        (folder / "adapter.bin").write_bytes(ggla_bytes(8, 160, arrays))
        return folder / "adapter.bin"

    def test_the_header_is_metadata(self, path):
        assert wb.open(path).metadata == {"r": 8, "alpha": 160}


@pytest.fixture
def sound():
    return ggla_bytes(2, 4, {"first": np.ones((8, 2), "f4"), "second": np.ones((8, 2), "f4")})


@pytest.mark.parametrize(("end", "cause"), [(-1, "truncated.*second"), (140, "byte 128 is truncated")])
def test_a_cut_file_keeps_what_came_before(tmp_path, sound, end, cause):
    (tmp_path / "cut").write_bytes(sound[:end])
    assert open_damaged(tmp_path / "cut", cause)["first"].numpy().sum() == 16


@pytest.mark.parametrize(("at", "value", "cause"), [(4, 2, "version 2"), (24, 7, "type 7"), (28, -2, "negative")])
def test_nonsense_is_refused(tmp_path, sound, at, value, cause):
    (tmp_path / "bad").write_bytes(sound[:at] + struct.pack("<i", value) + sound[at + 4 :])
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.open(tmp_path / "bad")
