"""The suite that every format passes. A format's test class inherits it and says how its own library writes."""

import pickle
import random
import re
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests import needs
from workbench.core.sources import FileSource, reading

NUMPY_DTYPES = (
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
FLOAT8_DTYPES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
TORCH_DTYPES = (*NUMPY_DTYPES, "bfloat16", *FLOAT8_DTYPES)
SHAPES = {"layers.10.weight": (6, 40), "layers.2.weight": (3, 4, 5), "bias": (7,), "scalar": (), "empty": (0, 3)}


class CountingSource(FileSource):
    """A local file that counts its reads, and can pose as a remote one."""

    reads = bytes_read = 0

    def __init__(self, path, remote=False):
        super().__init__(path)
        self.remote = remote

    def _fill(self, offset, buffer):
        with reading():
            super()._fill(offset, buffer)
        self.reads, self.bytes_read = self.reads + 1, self.bytes_read + len(buffer)


def messages(store):
    return " ".join(store.check(values=False)["message"])


def open_damaged(path, cause):
    """A store that opens with a warning, and whose findings match `cause`."""
    with pytest.warns(wb.WorkbenchWarning):
        store = wb.open(path)
    assert re.search(cause, messages(store))
    return store


def to_torch(array):
    torch = needs.package("torch")

    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return torch.frombuffer(bytearray(array.tobytes()), dtype=dtype).reshape(array.shape)


def assert_same_as_torch(store, state):
    assert set(store) == set(state)
    for name, tensor in state.items():
        assert store.table.loc[name, "dtype"] == str(tensor.dtype).removeprefix("torch.")
        wide = tensor.float() if store.table.loc[name, "dtype"] == "bfloat16" else tensor
        np.testing.assert_array_equal(store[name].numpy(), wide.numpy(force=True), err_msg=name, strict=True)


def use_fully(path):
    """Open, list, check and read. Any outcome but success or a `WorkbenchError` is a fault."""
    with warnings.catch_warnings(action="ignore", category=wb.WorkbenchWarning):
        try:
            store = wb.open(path)
            repr(store), store._repr_html_() if hasattr(store, "_repr_html_") else None
            store.check(values=False)
            dict(store.metadata)
            for name in store.table.query("params < 1e6").index[:20]:
                store[name].numpy()
        except wb.WorkbenchError:
            return False
    return True


class FormatSuite:
    format = ""
    dtypes = ("float32",)  # the NumPy or ml_dtypes names that `write` can take
    shapes = SHAPES
    corruptions = 60  # of each file

    def write(self, folder: Path, arrays: dict) -> Path:
        """Write `arrays` with the format's own library, and return the file or folder."""
        raise NotImplementedError

    def files(self, path: Path) -> list[Path]:
        """Every file that `write` made."""
        return [path] if path.is_file() else list(filter(Path.is_file, path.rglob("*")))

    def corruptible(self, path: Path) -> list[Path]:
        """The files of `path` that our own code parses."""
        return [path]

    def arrays(self, dtype="float32"):
        import ml_dtypes

        kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
        rng = np.random.default_rng(0)
        low = 1 if kind.kind in "ub" or "e8m0" in dtype else -5
        return {name: np.asarray(rng.uniform(low, 5, shape)).astype(kind) for name, shape in self.shapes.items()}

    @pytest.fixture
    def path(self, tmp_path):
        return self.write(tmp_path, self.arrays())

    def test_every_dtype_lists_and_reads_bit_for_bit(self, tmp_path):
        for dtype in self.dtypes:
            (tmp_path / dtype).mkdir()
            arrays = self.arrays(dtype)
            store = wb.open(self.write(tmp_path / dtype, arrays))
            assert store.format == self.format
            assert store.table["shape"].to_dict() == {name: array.shape for name, array in arrays.items()}
            assert set(store.table["dtype"]) == {dtype}
            assert store.table["bytes"].to_dict() == {name: array.nbytes for name, array in arrays.items()}
            for name, array in arrays.items():
                read = store[name].numpy(raw=True)
                assert (read.dtype, read.shape, read.tobytes()) == (array.dtype, array.shape, array.tobytes())

    def test_indexing_equals_numpy(self, path):
        tensor, array = wb.open(path)["layers.10.weight"], self.arrays()["layers.10.weight"]
        for key in (np.s_[2], np.s_[-1, -2], np.s_[1:5, 3:33], np.s_[::-2, ::7], np.s_[[4, 0, 4]], np.s_[..., 5]):
            np.testing.assert_array_equal(tensor[key], array[key], strict=True)

    def test_statistics_equal_float64(self, path):
        stats = wb.open(path).stats()
        for name, array in self.arrays().items():
            if array.size:
                wide = array.astype(np.float64)
                assert stats.loc[name, ["min", "max"]].tolist() == [wide.min(), wide.max()]
                assert stats.loc[name, "std"] == pytest.approx(wide.std(), rel=1e-6)

    def test_names_come_in_natural_order(self, path):
        expected = [name for name in ("layers.2.weight", "layers.10.weight") if name in self.shapes]
        assert [name for name in wb.open(path).table.index if name in expected] == expected

    def test_a_sound_file_has_no_error_or_warning(self, path):
        assert wb.open(path).check().query("severity != 'note'").empty

    def test_the_suffix_does_not_matter(self, path):
        assert wb.open(path.rename(path.with_name("renamed.dat"))).format == self.format

    def test_a_store_can_be_pickled_for_other_processes(self, path):
        store = pickle.loads(pickle.dumps(wb.open(path)))
        np.testing.assert_array_equal(store["layers.10.weight"].numpy(), self.arrays()["layers.10.weight"])

    def test_a_file_that_changed_is_an_error(self, path):
        store = wb.open(path)
        for file in self.files(path):
            file.write_bytes(file.read_bytes() + b" ")
        with pytest.raises(wb.WorkbenchError, match="Reopen"):
            store["layers.10.weight"].numpy()

    def test_a_cut_or_lost_file_is_never_saved_as_a_whole_model(self, path, tmp_path_factory):
        target, rng, refused = tmp_path_factory.mktemp("saved") / "out.safetensors", random.Random(0), 0
        for file in self.files(path):
            sound = file.read_bytes()
            for size in (None, *(rng.randrange(len(sound) + 1) for _ in range(12 if file == path else 1))):
                file.unlink()
                if size is not None:
                    file.write_bytes(sound[:size])
                try:
                    with warnings.catch_warnings(action="ignore", category=wb.WorkbenchWarning):
                        saved = wb.open(path).save(target, overwrite=True)
                except wb.WorkbenchError:
                    refused += 1
                else:
                    np.testing.assert_equal(saved.to_numpy(), self.arrays(), f"{file.name} at {size} bytes")
                file.write_bytes(sound)
        assert refused

    def test_cut_and_corrupt_files_give_a_store_or_our_error(self, path):
        assert use_fully(path)
        rng, slowest, refused = random.Random(0), 0.0, 0
        tracemalloc.start()
        try:
            for file in self.corruptible(path):
                sound = file.read_bytes()
                for _ in range(self.corruptions):
                    file.write_bytes(corrupted(sound, rng))
                    started = time.thread_time()
                    refused += not use_fully(path)
                    slowest = max(slowest, time.thread_time() - started)
                file.write_bytes(sound)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert refused
        assert peak < 128 << 20
        assert slowest < 20  # a guard against hangs, not a timing


def corrupted(data: bytes, rng: random.Random) -> bytes:
    """`data` cut short, or with a few bytes overwritten, mostly near either end where the headers are."""
    if rng.random() < 0.25:
        return data[: rng.randrange(len(data))]
    changed = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        near = rng.randrange(min(len(data), 600))
        at = rng.choice([near, near, len(data) - 1 - near, rng.randrange(len(data))])
        patch = rng.choice([bytes([rng.randrange(256)]), b"\0", b"9", b"\xff" * 4, b"\xff" * 7 + b"\x7f"])
        changed[at : at + len(patch)] = patch
    return bytes(changed[: len(data)])


def outcomes_of_corruption(sound: bytes, write, count: int = 40, use=use_fully) -> set[bool]:
    """Whether corrupt copies of `sound` could be used. `write` puts one into a checkpoint, and returns its path."""
    assert use(write(sound))
    rng = random.Random(0)
    return {use(write(corrupted(sound, rng))) for _ in range(count)}


def writer_to(path: Path):
    """A `write` for `outcomes_of_corruption`, where the bytes are a whole file."""

    def write(data):
        path.write_bytes(data)
        return path

    return write
