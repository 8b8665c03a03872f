"""Pickles that would run code, or exhaust time or memory, in Python's own unpickler."""

import pickle
import sys
import tracemalloc
import zipfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.formats.suite import messages, use_fully
from workbench.formats.pickles import parsing
from workbench.formats.pickles.objects import Pairs


def archive(folder, data):
    with zipfile.ZipFile(folder / "a.pt", "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr("a/data.pkl", data)
    return folder / "a.pt"


@pytest.mark.parametrize("protocol", range(6))
def test_a_function_outside_the_allow_list_is_not_called(tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return exec, (f"open({str(tmp_path / 'ran')!r}, 'w').close()",)

    store = wb.open(archive(tmp_path, pickle.dumps({"step": 3, "trap": Trap()}, protocol)))
    assert not (tmp_path / "ran").exists()
    assert store.metadata["step"] == 3
    assert ".exec" in store.metadata["trap"]
    assert ".exec. None was imported or called" in messages(store)


def test_a_module_that_the_pickle_names_is_not_imported(tmp_path, monkeypatch):
    (tmp_path / "planted_module.py").write_text("thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    assert wb.open(archive(tmp_path, b"cplanted_module\nthing\n.")).metadata == {"a": "planted_module.thing"}
    assert "planted_module" not in sys.modules


DOUBLED = b")" + b"2\x86" * 80  # a tuple of itself twice, 80 times over
BOMBS = {
    "huge memo index": b"Nr\xff\xff\xff\x7f.",
    "huge bytes": b"\x8e" + (1 << 40).to_bytes(8, "little") + b".",
    "huge bytearray": b"\x96" + (1 << 33).to_bytes(8, "little") + b".",
    "huge text": b"X\xff\xff\xff\xff.",
    "huge integer": b"}\x8b\x00\x00\x01\x00" + b"\x7f" * (1 << 16) + b"Ns.",
    "cycle": b"]q\x00h\x00a.",
    "deep nesting": b")" + b"\x85" * 50_000 + b".",
    "deep key": b"})" + b"\x85" * 50_000 + b"Ns.",
    "exponential sharing": DOUBLED + b".",
    "exponential key": b"}" + DOUBLED + b"Ns.",
    "exponential set": b"\x8f(" + DOUBLED + b"\x90.",
    "exponential shape": b"ctorch._utils\n_rebuild_tensor_v2\n((Vstorage\nctorch\nFloatStorage\nV0\nNK\x01tQK\x00"
    + DOUBLED
    + b"2tR.",
    "long shared names": b"X\x00\x00\x01\x00" + b"k" * (1 << 16) + b"q\x00" + b"}h\x00" * 90 + b"N" + b"s" * 90 + b".",
    "build on an allowed function": b"ctorch._utils\n_rebuild_tensor_v2\n}V__defaults__\nNsb.",
    "build on an allowed object": b"ccollections\nOrderedDict\n)R}Vitems\ncos\ngetcwd\nsb.",
    "call of a call": b"cbuiltins\ngetattr\n)R)R)R.",
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_or_harmless(tmp_path, name):
    use_fully(archive(tmp_path, b"N."))  # so that imports are not counted
    tracemalloc.start()
    try:
        use_fully(archive(tmp_path, BOMBS[name]))
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_small_file_cannot_inflate_into_endless_work(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="steps"):
        wb.open(archive(tmp_path, b"N" * 20_000_000))


def rebuilt(value):
    if type(value) is Pairs:
        return dict(zip(value[::2], map(rebuilt, value[1::2]), strict=True))
    return type(value)(map(rebuilt, value)) if isinstance(value, list | tuple) else value


TEXT = st.sampled_from(["", "a", "two\nlines", "back\\slash", "é\0😀", "x" * 300])
PLAIN_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(TEXT | st.integers(), inner),
    max_leaves=6,
)


@given(PLAIN_VALUES, st.integers(0, 5))
def test_plain_data_equals_what_python_pickled(value, protocol):
    data = pickle.dumps(value, protocol)
    parsed = parsing.parse(data, 0, "test", len(data))
    assert (repr(rebuilt(parsed.root)), parsed.end) == (repr(value), len(data))
