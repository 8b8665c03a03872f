"""`.sbs` files, from gemma.cpp's own writer and from one written here after the format's description."""

import pickle
import random
import struct

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.formats.suite import FormatSuite, corrupted, use_fully

TYPES = {"float32": (1, 4), "bfloat16": (2, 2), "sbs_q4_0": (12, 1), "sbs_mxfp4": (13, 1), "future": (99, 1)}


def container(blobs, version):
    count = len(blobs)
    at = 256 if version == 2 else -(-(16 + 32 * count) // 256) * 256
    start, ranges, body = at, b"", b""
    for data in blobs.values():
        ranges += struct.pack("<QQ", start + len(body), len(data))
        body += data + bytes(-len(data) % 256)
    table = b"".join(key.encode().ljust(16, b"\0") for key in blobs) + ranges
    if version == 1:
        return (struct.pack("<4sIQ", b"SBS\n", count, at + len(body)) + table).ljust(at, b"\0") + body
    tail = table + struct.pack("<4sIQ", b"SBS\n", count, 256 + len(body) + len(table) + 16)
    return struct.pack("<4sIQ", b"SBS\n", 0, 65536).ljust(256, b"\0") + body + tail


def toc_line(key, dtype, shape, scale=1.0):
    name = key.encode() + bytes(-len(key) % 4)
    body = struct.pack("<I", len(name) // 4) + name
    body += struct.pack("<5IfI", *TYPES[dtype], shape[0] * shape[1], *shape, scale, shape[1])
    return struct.pack("<I", len(body) // 4) + body


def write(path, blobs, toc, version=2):
    path.write_bytes(container({**blobs, "config": wb.gemma.config("GemmaTiny").to_bytes(), "toc": toc}, version))
    return path


class TestV2(FormatSuite):
    format = "sbs"
    dtypes = ("float32", "bfloat16")
    version = 2
    shapes = {"layers.10.weight": (6, 40), "layers.2.weight": (12, 5), "bias": (1, 7)}  # noqa: RUF012

    def write(self, folder, arrays):
        toc = b"".join(toc_line(name, array.dtype.name, array.shape) for name, array in arrays.items())
        return write(folder / "m.sbs", {name: array.tobytes() for name, array in arrays.items()}, toc, self.version)


class TestV1(TestV2):
    version = 1


def test_every_encoding_decodes_as_in_gemma_cpp():
    store, expected = wb.open(needs.sample("gemma/codecs.sbs")), np.load(needs.sample("gemma/codecs_expected.npz"))
    sizes = {"f32": 2400, "bf16": 1200, "sfp": 600, "sfp_scaled": 600, "nuq": 348, "i8": 620}
    assert store.table["bytes"].to_dict() == sizes
    assert store.check(values=False).query("severity != 'note'").empty
    for name, tensor in pickle.loads(pickle.dumps(store)).items():
        for key in (np.s_[:], np.s_[2], np.s_[1:6, 50:63], np.s_[5, 99], np.s_[::-2, ::7], np.s_[2:2]):
            np.testing.assert_array_equal(tensor[key], expected[name][key], strict=True)
        assert store.stats().loc[name, "abs_max"] == np.abs(expected[name]).max()


def test_the_config_has_hugging_face_names_and_no_tokenizer_is_none():
    store = wb.open(needs.sample("gemma/tiny_gemma2_sfp.sbs"))
    wanted = {"model_type": "gemma2", "hidden_size": 64, "num_key_value_heads": 2, "head_dim": 32, "sliding_window": 4}
    assert wanted.items() <= store.config.items()
    facts = {"container": "V2", "dialect": "current", "model": "TinyGemma2", "wrapping": "it"}
    assert dict(store.metadata) == facts | {"scales": {"linear_w_1": pytest.approx(4 / 3)}}
    assert store.table.loc["qkv_ein_1", ["shape", "dtype", "layer"]].tolist() == [(256, 64), "sfp", 1]


def test_a_legacy_file_has_the_values_and_scales_of_the_current_one():
    old, new = (wb.open(needs.sample(f"gemma/tiny_gemma2_{name}.sbs")) for name in ("legacy_v1", "sfp"))
    assert (old.metadata["dialect"], list(old)) == ("legacy", list(new))
    for name in new:
        assert old[name].shape == ((1, 8192) if name.startswith("att_ein") else new[name].shape)
        np.testing.assert_array_equal(old[name].numpy().ravel(), new[name].numpy().ravel())
    assert old.check(values=False)["severity"].tolist() == ["note"]


def test_a_legacy_file_of_a_known_model_gets_its_shapes_and_config(tmp_path):
    index = wb.gemma.index("GemmaTiny", layer="all")
    blobs = {f"F{entry.key}": np.ones(entry.shape, np.float32).tobytes() for entry in index}
    (tmp_path / "old.sbs").write_bytes(container(blobs | {"Fscales": np.arange(1, 13, dtype="f4").tobytes()}, 1))
    store = wb.open(tmp_path / "old.sbs")
    assert store.table["shape"].to_dict() == {entry.key: entry.matrix_shape for entry in index}
    assert wb.gemma.config(store).name == "GemmaTiny"
    assert [store[f"{name}_1"][0, 0] for name in ("att_ein", "qkv_ein", "gating_ein", "linear_w")] == [5, 6, 7, 8]


def test_nuq_with_its_tables_first_is_not_misread(tmp_path):
    new = needs.sample("gemma/codecs.sbs").read_bytes()[5632 : 5632 + 288]
    old = new[:16] + new[144:160] + new[16:144] + new[160:]
    (tmp_path / "m.sbs").write_bytes(container({"2new": new, "2old": old}, 1))
    with pytest.warns(wb.WorkbenchWarning, match="old.*February 2025"):
        store = wb.open(tmp_path / "m.sbs")
    expected = np.load(needs.sample("gemma/codecs_expected.npz"))["nuq"]
    np.testing.assert_array_equal(store["new"][0], expected.ravel()[:512])
    with pytest.raises(wb.WorkbenchError, match="February 2025"):
        store["old"].numpy()


def test_a_cut_legacy_file_loses_the_tensors_whose_scales_are_gone(tmp_path):
    (tmp_path / "cut.sbs").write_bytes(needs.sample("gemma/tiny_gemma2_legacy_v1.sbs").read_bytes()[:90000])
    with pytest.warns(wb.WorkbenchWarning, match="truncated"):
        store = wb.open(tmp_path / "cut.sbs")
    assert store["c_embedding"].numpy().shape == (64, 64)
    with pytest.raises(wb.WorkbenchError, match="scales"):
        store["linear_w_0"].numpy()


def test_a_cut_v2_file_says_that_its_directory_is_gone(tmp_path):
    (tmp_path / "cut.sbs").write_bytes(needs.sample("gemma/tiny_gemma2_sfp.sbs").read_bytes()[:90000])
    with pytest.raises(wb.WorkbenchError, match="truncated"):
        wb.open(tmp_path / "cut.sbs")


def test_scales_wrong_sizes_and_unknown_types(tmp_path):
    ones = np.ones(6, np.float32).tobytes()
    toc = toc_line("scaled", "float32", (2, 3), 0.5) + toc_line("short", "float32", (2, 4))
    blobs = {"scaled": ones, "short": ones, "new": b"abc", "notes": b"x"}
    with pytest.warns(wb.WorkbenchWarning, match="short"):
        store = wb.open(write(tmp_path / "m.sbs", blobs, toc + toc_line("new", "future", (2, 3))))
    assert store["scaled"].numpy().tolist() == [[0.5] * 3] * 2
    assert "notes" in " ".join(store.check(values=False)["message"])
    for name, why in (("short", "disagrees"), ("new", "newer gemma.cpp")):
        with pytest.raises(wb.WorkbenchError, match=why):
            store[name].numpy()


@pytest.mark.parametrize(
    ("name", "start", "stop"),
    [("codecs", 6912, 7930), ("codecs", -320, None), ("tiny_gemma2_legacy_v1", 0, 640)],
    ids=["config and toc", "directory", "legacy"],
)
def test_damage_to_the_parsed_parts_gives_a_store_or_our_error(tmp_path, name, start, stop):
    sound, rng = needs.sample(f"gemma/{name}.sbs").read_bytes(), random.Random(0)
    outcomes = set()
    for _ in range(60):
        data = bytearray(sound)
        data[start:stop] = corrupted(sound[start:stop], rng).ljust(len(sound[start:stop]), b"\0")
        (tmp_path / "m.sbs").write_bytes(data)
        outcomes.add(use_fully(tmp_path / "m.sbs"))
    assert outcomes == {True, False}
