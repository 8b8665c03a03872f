"""HDF5 against h5py, and Keras's layouts against files that Keras 2 and 3 wrote."""

import os
import pickle
import random
import shutil
import struct
import tracemalloc
import zipfile
import zlib

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.formats.suite import NUMPY_DTYPES, CountingSource, FormatSuite, corrupted, open_damaged, use_fully
from tests.formats.tensorflow_files import expected
from workbench.core import limits
from workbench.formats.hdf5 import keras_names, library
from workbench.models.parts import Part, part_of
from workbench.storage.files import File

h5py = needs.package("h5py")


class TestHdf5(FormatSuite):
    format = "hdf5"
    dtypes = NUMPY_DTYPES
    corruptions = 20

    def write(self, folder, arrays):
        with h5py.File(folder / "model.h5", "w") as file:
            for name, array in arrays.items():
                options = {"chunks": (2, 3, 2), "compression": "gzip", "shuffle": True} if array.ndim == 3 else {}
                file.create_dataset(name, data=array, **options)
        return folder / "model.h5"


class TestKeras(TestHdf5):
    format = "keras"
    dtypes = ("float32",)
    corruptions = 10

    def write(self, folder, arrays):
        with zipfile.ZipFile(folder / "model.keras", "w") as archive:
            archive.writestr("config.json", '{"class_name": "Sequential"}')
            archive.write(super().write(folder, arrays), "model.weights.h5")
        return folder / "model.keras"


@pytest.mark.parametrize(
    "file", ["keras2.h5", "keras2_weights.h5", "keras2.keras", "keras3.h5", "keras3.keras", "keras3.weights.h5"]
)
def test_names_and_values_are_those_that_keras_has(written, file):
    store = wb.open(written / file)
    model = [name for name in store if part_of(name, 0) in (Part.WEIGHTS, Part.BUFFERS)]
    found = {f"{name.split('/')[0]}/{name.split('/')[-1]}": store[name].numpy() for name in model}
    assert len(found) == len(model)
    np.testing.assert_equal(found, expected(written, file))
    if "weights" not in file:
        assert store.config["config"]["name"] == "tagger"
        assert "compile_config" not in store.config
    assert store.check().query("severity != 'note'").empty


def test_sharded_weights_open_whole_by_any_name(written):
    shutil.make_archive(written / "packed", "zip", written / "sharded")
    for way in ("sharded", "sharded/model.weights.json", "sharded/model_00001.weights.h5", "sharded/*.h5"):
        store = wb.open(written / way)
        np.testing.assert_equal(store.to_numpy(), expected(written, "sharded"))
        assert store.check(values=False).empty
        assert store.table.loc["tokens/embeddings", "file"] == "model_00000.weights.h5"
    assert set(wb.open(written / "packed.zip")) == {f"model.weights.{name}" for name in store}


def test_a_lost_shard_is_an_error_and_leaves_variables_unnamed(written):
    """With half of its variables, a batch norm's gamma and beta would pass for its moving statistics."""
    (written / "sharded/model_00001.weights.h5").unlink()
    store = open_damaged(written / "sharded", "model_00001.weights.h5.*Lost: variables of")
    assert "norm/vars/0" in store
    with pytest.raises(wb.WorkbenchError):
        store.save(written / "out.safetensors")


def test_a_corrupt_index_of_shards_gives_a_store_or_our_error(written):
    rng, sound = random.Random(0), (path := written / "sharded/model.weights.json").read_bytes()
    for _ in range(20):
        path.write_bytes(corrupted(sound, rng))
        use_fully(path)
    path.write_bytes(sound.replace(b"model_00000", b"../keras3"))
    with pytest.raises(wb.WorkbenchError, match="points outside"):
        wb.open(path)


def test_a_shard_under_two_spellings_is_one_shard(written):
    index = written / "sharded/model.weights.json"
    index.write_text(index.read_text().replace("model_00000", "./model_00000", 1))
    store = wb.open(index)
    assert store.check(values=False).empty
    assert set(store.table["file"]) == {path.name for path in index.parent.glob("*.h5")}


def test_shards_that_hold_the_same_variable_are_an_error(written):
    with h5py.File(written / "sharded/model_00002.weights.h5", "a") as file:
        file["layers/embedding/vars/0"] = np.zeros(3)
    open_damaged(written / "sharded", "More than one shard holds layers/embedding/vars/0")


def test_a_shard_s_name_that_is_no_text_can_be_shown(written):
    index = written / "sharded/model.weights.json"
    index.write_text(index.read_text().replace("model_00002", r"\ud800\u001b"))
    assert rb"\ud800\x1b.weights.h5" in open_damaged(index, "Lost").check()._repr_html_().encode()


def test_the_bfloat16_of_keras_3(written):
    half = wb.open(written / "bfloat16.weights.h5")
    assert set(half.table["dtype"]) == {"bfloat16"}
    np.testing.assert_equal({name: half[name].numpy() for name in half}, expected(written, "bfloat16.weights.h5"))


def test_keras_2_names_stay_apart():
    paths = ["conv1/conv/conv1/conv/kernel:0", "dense_1/dense_1_W", "a/x/kernel:0", "b/b/w:0", "b/model/b/w:0"]
    assert keras_names.of_keras_2(paths) == ["conv1/conv/kernel", "dense_1/dense_1_W", "a/x/kernel", *paths[3:]]


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_every_layout_reads_as_h5py_reads_it(tmp_path, version):
    array, path = np.random.default_rng(0).normal(size=(9, 11)).astype("f4") * 99, tmp_path / "data.h5"
    with h5py.File(path, "w", libver=version, userblock_size=512) as file:
        file["plain"], file["big"] = array, array.astype(">f8")
        file.create_dataset("checked", data=array.astype(">i2"), chunks=(3, 5), compression="gzip", fletcher32=True)
        file.create_dataset("lzf", data=array, chunks=(4, 4), compression="lzf", shuffle=True)
        file.create_dataset("rounded", data=array, chunks=(4, 4), scaleoffset=2, compression="gzip")
        file.create_dataset("many", data=array, chunks=(1, 1))
        file.create_dataset("partly", (9, 11), "f4", chunks=(2, 2), fillvalue=7)[3:5, 4] = 1
        file.create_dataset("unwritten", (9, 11), ">i4", fillvalue=3)
        options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        options.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=array, dcpl=options)
        file["twin"], file["alias"], file["text"] = file["plain"], h5py.SoftLink("/plain"), "words"
        file.create_group("group")["loop"] = file
        file["group"].attrs.update(rate=0.5, labels=["a", "é"])
    store = pickle.loads(pickle.dumps(wb.open(path)))
    assert dict(store.metadata) == {"group/rate": 0.5, "group/labels": ["a", "é"]}
    assert len(store) == 11
    assert store.table.loc["text", "dtype"] == "string"
    with h5py.File(path) as file:
        for name in set(store) - {"text"}:
            np.testing.assert_array_equal(store[name].numpy(), file[name][()], name)
            np.testing.assert_array_equal(store[name][2:7, 3:10], file[name][2:7, 3:10], name)


def test_other_files_are_never_followed(tmp_path):
    other, raw = tmp_path / "other.h5", tmp_path / "raw.bin"
    raw.write_bytes(bytes(range(4)))
    with h5py.File(other, "w") as file:
        file["w"] = np.ones(4)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["own"], file["link"] = np.ones(2), h5py.ExternalLink(other, "/")
        file["through"] = h5py.SoftLink("/link/w")
        file.create_dataset("external", (4,), "u1", external=[(raw, 0, 4)])
        layout = h5py.VirtualLayout((4,), "f8")
        layout[:] = h5py.VirtualSource(other, "w", (4,))
        file.create_virtual_dataset("virtual", layout)
    store = open_damaged(tmp_path / "model.h5", "Links to other files are not followed")
    assert store.table["shape"].to_dict() == {"external": (4,), "own": (2,), "virtual": (4,)}
    for name in ("external", "virtual"):
        with pytest.raises(wb.WorkbenchError, match="other files"):
            store[name].numpy()


def test_bombs_and_wrong_checksums_are_refused_in_little_memory(tmp_path):
    with h5py.File(tmp_path / "bomb.h5", "w") as file:
        inflating = file.create_dataset("inflating", (4,), "f4", chunks=(4,), compression="gzip")
        inflating.id.write_direct_chunk((0,), zlib.compress(bytes(32 << 20), 9))  # old HDF5 takes up to 64 kB
        file.create_dataset("hollow", (1 << 40,), "f4", chunks=(4,))[0] = 1
        file.create_dataset("checked", (1,), "f4", fletcher32=True).id.write_direct_chunk((0,), b"12345678")
    store = open_damaged(tmp_path / "bomb.h5", "claims")
    tracemalloc.start()
    try:
        for name, cause in (("inflating", "more than its shape"), ("hollow", "claims"), ("checked", "Fletcher")):
            with pytest.raises(wb.WorkbenchError, match=cause):
                store[name][:1]
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    with zipfile.ZipFile(tmp_path / "bomb.keras", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("config.json", bytes(65 << 20))
        archive.write(tmp_path / "bomb.h5", "model.weights.h5")
    with pytest.raises(wb.WorkbenchError, match="the limit is"):
        wb.open(tmp_path / "bomb.keras")


def test_opening_skips_the_values_and_a_cut_file_keeps_the_rest(tmp_path):
    path = TestHdf5().write(tmp_path, {name: np.ones(1 << 18, "f4") for name in "abc"})
    source = CountingSource(path)
    assert len(wb.open(File(source, path.name))) == 3
    assert source.bytes_read < 100_000
    path.write_bytes(path.read_bytes()[:-5000])
    store = open_damaged(path, "truncated")
    assert store["a"].numpy().all()
    with pytest.raises(wb.WorkbenchError, match="truncated"):
        store["c"].numpy()


def test_a_cut_keras_file_s_sizes_are_told_truly(written):
    for name in ("keras2_weights.h5", "keras3.keras"):
        data = (written / name).read_bytes()
        (written / name).write_bytes(data[: 2 * len(data) // 3])
    with pytest.raises(wb.WorkbenchError, match="truncated: it has 16,512 of 24,768 bytes"):
        wb.open(written / "keras2_weights.h5")
    open_damaged(written / "keras3.keras", r"In its model\.weights\.h5: The file is truncated")


def test_a_flipped_bit_in_an_archive_is_found(tmp_path):
    path = TestKeras().write(tmp_path, {"w": np.frombuffer(b"weights!", "f4")})
    path.write_bytes(path.read_bytes().replace(b"weights!", b"weights?"))
    with pytest.raises(wb.WorkbenchError, match="CRC-32"):
        wb.open(path).to_numpy()


def test_files_that_bring_the_c_library_down_are_refused(written, monkeypatch):
    """In this process, HDF5 2.0 would crash on the first, loop for ever on the second, and clear 4 GB for the third."""
    sound = (path := written / "bfloat16.weights.h5").read_bytes()
    heap = sound.index(b"GCOL")
    unknown_kind_of_string = sound.replace(b"\x19\x01\x01\0\x10", b"\x19\x0f\x01\0\x10")
    empty_heap_object = sound[: heap + 16] + bytes(16) + sound[heap + 32 :]
    endless_string = sound.replace(struct.pack("<IQ", len("bfloat16"), heap), struct.pack("<IQ", 2**32 - 1, heap))
    for number, data in enumerate((unknown_kind_of_string, empty_heap_object, endless_string)):
        (damaged := written / f"{number}.h5").write_bytes(data)
        with monkeypatch.context() as patch:
            if data is empty_heap_object:
                patch.setattr(limits, "HDF5_STALL_SECONDS", 0.3)
            with pytest.raises(wb.WorkbenchError, match="damaged"):
                wb.open(damaged)
    assert len(wb.open(path)) == 2


def test_the_worker_is_replaced_after_an_interrupt_or_its_death(tmp_path):
    class Interrupting(CountingSource):
        def _fill(self, offset, buffer):
            if offset > 4096:
                raise KeyboardInterrupt
            super()._fill(offset, buffer)

    path = TestHdf5().write(tmp_path, {f"w{number}": np.ones(9999) for number in range(20)})
    with pytest.raises(KeyboardInterrupt):
        library.ask(Interrupting(path), "contents")
    assert len(wb.open(path)) == 20
    library._worker(os.getpid())._process.kill()
    assert len(wb.open(path)) == 20


def test_a_worker_that_cannot_start_does_not_blame_the_file(written, monkeypatch):
    library._worker(os.getpid()).stop()
    (written / "h5py.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(written)
    with pytest.raises(OSError, match="did not start"):
        wb.open(written / "keras2.h5")


def test_keras_names_are_not_saved_as_a_folder_for_transformers(tmp_path):
    TestHdf5().write(tmp_path, {"transformer/wte/weight": np.ones((10, 8), "f4")})
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 8, "vocab_size": 10}')
    with pytest.raises(wb.WorkbenchError, match="plain"):
        wb.open(tmp_path).save(tmp_path / "out")
