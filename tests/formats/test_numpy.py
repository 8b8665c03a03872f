import pickle
import zipfile
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.formats.suite import NUMPY_DTYPES, CountingSource, FormatSuite, messages, open_damaged
from workbench.formats import files
from workbench.storage import parts
from workbench.storage.files import File


class TestNpz(FormatSuite):
    format = "npz"
    dtypes = (*NUMPY_DTYPES, "bfloat16", "float8_e5m2")
    save = staticmethod(np.savez)

    def write(self, folder, arrays):
        self.save(folder / "model.npz", **arrays)
        return folder / "model.npz"

    def test_a_truncated_archive_gives_the_members_before_the_cut(self, path):
        with zipfile.ZipFile(path) as archive:
            cut = archive.getinfo("bias.npy").header_offset - 10
        path.write_bytes(path.read_bytes()[:cut])
        store = open_damaged(path, r"truncated.*Lost: 1 tensor \(layers.2.weight\)")
        np.testing.assert_array_equal(store["layers.10.weight"].numpy(), self.arrays()["layers.10.weight"])
        with pytest.raises(wb.WorkbenchError, match="truncated"):
            store["layers.2.weight"].numpy()

    def test_a_remote_archive_reads_the_same(self, path):
        listing = files.read_file(File(CountingSource(path, remote=True), path.name)).listing
        for name, array in self.arrays().items():
            np.testing.assert_array_equal(pickle.loads(pickle.dumps(listing[name])).values(), array)

    @pytest.mark.parametrize("order", "CF")
    @pytest.mark.parametrize("descr", ["<f4", ">f4", ">i2", ">c16", ">f2"])
    def test_either_order_and_endianness(self, tmp_path, order, descr):
        array = np.arange(60).reshape(3, 4, 5).astype(descr, order=order)
        store = wb.open(self.write(tmp_path, {"a": array}))
        np.testing.assert_array_equal(store["a"].numpy(), array)
        np.testing.assert_array_equal(store["a"][1:, ::2, 3], array[1:, ::2, 3])


class TestDeflatedNpz(TestNpz):
    dtypes = ("float32", "bfloat16")
    save = staticmethod(np.savez_compressed)


class TestNpy(FormatSuite):
    format = "npy"
    dtypes = (*NUMPY_DTYPES, "bfloat16")
    shapes = {"layers.10.weight": (6, 40)}  # noqa: RUF012

    def write(self, folder, arrays):
        ((name, array),) = arrays.items()
        np.save(folder / f"{name}.npy", array)
        return folder / f"{name}.npy"

    @pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
    def test_every_version(self, tmp_path, version):
        array = np.asfortranarray(np.arange(6.0).reshape(2, 3))
        with open(tmp_path / "a.npy", "wb") as file:
            np.lib.format.write_array(file, array, version)
        np.testing.assert_array_equal(wb.open(tmp_path / "a.npy")["a"].numpy(), array)

    def test_truncation_and_trailing_bytes_are_named(self, path):
        sound = path.read_bytes()
        path.write_bytes(sound[:-8])
        open_damaged(path, "truncated.* 8 bytes")
        path.write_bytes(sound + sound)
        open_damaged(path, "trailing bytes")
        path.write_bytes(sound[:40])
        with pytest.raises(wb.WorkbenchError, match="truncated inside its .npy header"):
            wb.open(path)


def test_two_byte_void_opens_as_bfloat16_and_says_so(tmp_path):
    np.save(tmp_path / "w.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    assert np.load(tmp_path / "w.npy").dtype.kind == "V"
    store = wb.open(tmp_path / "w.npy")
    assert store["w"].numpy().tolist() == [1.5, -2]
    assert "Read as bfloat16: w. The file says only two-byte void" in messages(store)


def test_arrays_without_numbers_are_listed_and_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    arrays = {
        "text": np.array(["a", "bc"]),
        "records": np.zeros(3, "i4,f4"),
        "fp8": np.ones(4, ml_dtypes.float8_e4m3fn),
    }
    np.savez(tmp_path / "a.npz", good=np.ones(2), objects=np.array([Trap(), None]), **arrays)
    store = wb.open(tmp_path / "a.npz")
    assert store["good"].numpy().tolist() == [1, 1]
    for name, array in arrays.items():
        assert store[name].shape == array.shape
        with pytest.raises(wb.WorkbenchError, match="cannot be read"):
            store[name].numpy()
    assert not (tmp_path / "ran").exists()


def test_other_members_are_reported_and_an_empty_archive_opens(tmp_path):
    np.savez(tmp_path / "a.npz")
    assert len(wb.open(tmp_path / "a.npz")) == 0
    np.savez(tmp_path / "a.npz", a=np.ones(2))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("notes.txt", "hello")
    assert "not arrays: notes.txt" in messages(wb.open(tmp_path / "a.npz"))


class TestLargeDeflatedMember:
    array = np.random.default_rng(0).integers(0, 50, (256, 4096), np.uint8)

    @pytest.fixture
    def opened(self, tmp_path, monkeypatch):
        monkeypatch.setattr(parts, "_LEAST_SPACING", 1 << 14)
        monkeypatch.setattr(parts, "_READ_BYTES", 1 << 12)
        np.savez_compressed(tmp_path / "a.npz", a=self.array)
        source = CountingSource(tmp_path / "a.npz")
        return source, files.read_file(File(source, "a.npz")).listing["a"]

    @pytest.mark.parametrize(("step", "passes"), [(1, 2), (-1, 8)])
    def test_reading_row_by_row_is_not_quadratic(self, opened, step, passes):
        source, lazy = opened
        for row in range(256)[::step]:
            np.testing.assert_array_equal(lazy.read((slice(row, row + 1), slice(0, 4096)))[0], self.array[row])
        assert source.bytes_read < passes * source.size
        assert lazy.sources()[0].sequential
        assert lazy.sources()[0].origin is source

    def test_threads_share_one_member(self, opened):
        rows = np.random.default_rng(1).permutation(256).tolist()
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(lambda row: opened[1].read((slice(row, row + 1), slice(0, 4096)))[0], rows))
        np.testing.assert_array_equal(found, self.array[rows])

    def test_a_flipped_bit_is_an_error_not_a_wrong_value(self, tmp_path):
        np.savez_compressed(tmp_path / "a.npz", a=self.array)
        data = bytearray((tmp_path / "a.npz").read_bytes())
        data[len(data) // 2] ^= 1
        (tmp_path / "a.npz").write_bytes(data)
        with pytest.raises(wb.WorkbenchError, match="compressed data .* is damaged"):
            wb.open(tmp_path / "a.npz")["a"].numpy()


@pytest.mark.parametrize(("comment", "metadata"), [(b'{"step": "3"}', {"step": "3"}), (b"hi", {"comment": "hi"})])
def test_the_comment_of_the_archive_is_its_metadata(tmp_path, comment, metadata):
    np.savez(tmp_path / "a.npz", a=np.ones(2))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.comment = comment
    assert wb.open(tmp_path / "a.npz").metadata == metadata


def test_loading_all_says_how_to_get_past_an_array_of_text(tmp_path):
    np.savez(tmp_path / "model.npz", w=np.ones(2), activations=["relu"])
    store = wb.open(tmp_path / "model.npz")
    with pytest.raises(wb.WorkbenchError, match=r"'activations'.*drop\(\) it"):
        store.to_numpy()
    assert list(store.drop("activations").to_numpy()) == ["w"]
