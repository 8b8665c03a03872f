"""Sound files of kinds that are not read are named, with a way out, and are never called damaged."""

import lzma
import random
import re
import struct
import zipfile

import pytest

import workbench as wb
from tests.formats import test_plain_pickles
from tests.formats.suite import corrupted, use_fully


def assert_named(path, expected):
    with pytest.raises(wb.WorkbenchError, match=expected) as raised:
        wb.open(path)
    assert not re.search("cut short|truncated|damaged|download", str(raised.value), re.I)


def assert_corrupt_copies_are_refused(path):
    sound, rng = path.read_bytes(), random.Random(0)
    for _ in range(20):
        path.write_bytes(corrupted(sound, rng))
        assert not use_fully(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"\x1c\0\0\0ET12eh00" + bytes(99), "ExecuTorch"),
        (b"\x44\0\0\0FT01FH01" + bytes(99), "ExecuTorch"),
        (b"\x08\x04\x12\x85\x01\x0a\x10\x0a\x05image" + bytes(199), "Core ML"),
        (struct.pack("<II56xI", 3, 2, 0xDEADBEEF) + bytes(99), "Core ML"),
    ],
    ids=["pte", "ptd", "mlmodel", "weight.bin"],
)
def test_by_its_first_bytes(tmp_path, content, expected):
    (tmp_path / "model").write_bytes(content)
    assert_named(tmp_path / "model", expected)
    assert_corrupt_copies_are_refused(tmp_path / "model")


@pytest.mark.parametrize("name", ["plain.joblib", "zlib.joblib"])
def test_joblib(tmp_path, name):
    assert_named(test_plain_pickles.written(tmp_path, name), "joblib.load")
    assert_corrupt_copies_are_refused(tmp_path / name)


def test_joblib_s_lzma(tmp_path):
    (tmp_path / "model.pkl").write_bytes(lzma.compress(b"\x80\x04", lzma.FORMAT_ALONE, preset=3))
    assert_named(tmp_path / "model.pkl", "LZMA.*joblib.load")


@pytest.mark.parametrize(
    ("member", "expected"),
    [
        ("model/archive_format", "torch.export.load"),
        ("serialized_exported_program.json", "torch.export.load"),
        ("a.mlpackage/Data/com.apple.CoreML/model.mlmodel", "Core ML"),
        ("cat.png", "no checkpoint.*cat.png"),
    ],
)
def test_a_zip_by_its_members(tmp_path, member, expected):
    with zipfile.ZipFile(tmp_path / "model", "w") as archive:
        archive.writestr(member, "pt2")
    assert_named(tmp_path / "model", expected)
    assert_corrupt_copies_are_refused(tmp_path / "model")


@pytest.mark.parametrize("names", [("Manifest.json", "Data/com.apple.CoreML/model.mlmodel"), ("coremldata.bin",)])
def test_a_core_ml_folder(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"\x01")
    assert_named(tmp_path, "Core ML")


@pytest.mark.parametrize(("name", "way_out"), [("frozen.pb", "tf.make_ndarray"), ("v1.ckpt", "tf.train.load_variable")])
def test_tensorflows_older_files(written, name, way_out):
    assert_named(written / name, way_out)
