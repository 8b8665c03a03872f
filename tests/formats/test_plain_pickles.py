"""Plain pickles and object arrays, against Python's and NumPy's loaders, and files that other libraries wrote."""

import io
import pickle
import random
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from tests import needs
from tests.formats.suite import (
    NUMPY_DTYPES,
    CountingSource,
    FormatSuite,
    assert_same_as_torch,
    open_damaged,
    outcomes_of_corruption,
    writer_to,
)
from workbench.storage.files import File

# Written by Paddle 3.3, JAX 0.10 with Flax, Python 2.7, joblib 1.6 and stable-baselines3 2.9. Each NAME.expected.npz
# has what that library read back. The settings of ppo.zip, which name local paths, were emptied.
# caffe2.pkl is Python 2.7's, laid out as Detectron saves; detectron2.pkl is from detectron2's torchvision converter.
WRITTEN = Path(__file__).with_name("pickles.tar.xz")


def written(folder, name):
    with tarfile.open(WRITTEN) as archive:
        (folder / name).write_bytes(archive.extractfile(name).read())
    return folder / name


def assert_as_its_library_reads(folder, name):
    store = wb.open(written(folder, name))
    with np.load(written(folder, f"{name}.expected.npz")) as expected:
        assert set(store) == set(expected)
        for key, array in expected.items():
            np.testing.assert_array_equal(store[key].numpy(), array, strict=True)
    assert store.check(values=False).query("severity != 'note'").empty
    return store


def dump(folder, value, protocol=4, name="model.pkl"):
    (folder / name).write_bytes(pickle.dumps(value, protocol))
    return folder / name


class TestPickle(FormatSuite):
    format = "pickle"
    dtypes = (*NUMPY_DTYPES, "bfloat16")

    def write(self, folder, arrays):
        return dump(folder, arrays)


class TestObjectArray(FormatSuite):
    format = "npy"
    corruptions = 25

    def write(self, folder, arrays):
        np.save(folder / "model.npy", arrays)
        return folder / "model.npy"


@pytest.mark.parametrize(
    "name",
    [
        *("net.pdparams", "net2.pdparams", "nested.pdparams", "bf16.pdparams", "jax.pkl", "python2.npy"),
        *(f"python2-protocol{protocol}.pkl" for protocol in range(3)),
    ],
)
def test_what_other_libraries_wrote(tmp_path, name):
    assert_as_its_library_reads(tmp_path, name)


@pytest.mark.parametrize("name", ["caffe2.pkl", "detectron2.pkl"])
def test_what_detectron2_reads(tmp_path, name):
    store = assert_as_its_library_reads(tmp_path, name)
    loaded = pickle.loads((tmp_path / name).read_bytes(), encoding="latin1")
    assert store.metadata == {key: value for key, value in loaded.items() if not isinstance(value, dict)}


def test_caffe2_s_momentum_is_no_parameter(tmp_path):
    assert " 152 parameters" in repr(wb.open(written(tmp_path, "caffe2.pkl")))


def test_a_weight_that_is_only_called_momentum_is_a_parameter():
    names = ["memory.gate_w_momentum", "params/cell/beta_s_momentum", "to_momentum.weight", "momentum", "conv1_w"]
    state = ["conv1_w_momentum", "blobs.gpu_0/res2_0_bn_s_momentum", "blobs.gpu_0/res2_1_bn_s_momentum"]
    store = wb.open({name: np.ones(1) for name in names + state})
    assert " 5 parameters, 3 optimiser values" in repr(store)


@pytest.mark.parametrize("protocol", range(6))
def test_values_of_any_length_across_the_readers_window(tmp_path, protocol):
    rng = random.Random(protocol)
    sizes = [rng.choice([0, 1, 255, 511, 512, 4000, 9000]) + rng.randrange(3) for _ in range(40)]
    arrays = {f"a{n}": np.frombuffer(rng.randbytes(size), np.uint8) for n, size in enumerate(sizes)}
    texts = {f"t{n}": "é" * size for n, size in enumerate(sizes)} | {"raw": rng.randbytes(700)}
    items = [*arrays.items(), *texts.items()]
    store = wb.open(dump(tmp_path, dict(rng.sample(items, len(items))), protocol))
    np.testing.assert_equal(store.to_numpy(), arrays)
    assert store.metadata == texts


@pytest.mark.parametrize("protocol", [3, 4, 5])
def test_opening_leaves_the_values_in_the_file(tmp_path, protocol):
    source = CountingSource(dump(tmp_path, {str(n): np.full(250_000, n, "f4") for n in range(4)}, protocol))
    store = wb.open(File(source, "model.pkl"))
    assert source.bytes_read < 40_000
    assert store["3"][-1] == 3


@pytest.mark.parametrize("protocol", [2, 4])
def test_torch_tensors_in_a_plain_pickle(tmp_path, protocol):
    torch = needs.package("torch")

    model = torch.nn.Linear(20, 20)
    state = {"turned": model.weight.data.T, "part": model.bias.data[3:], "half": torch.ones(2, dtype=torch.bfloat16)}
    store = wb.open(dump(tmp_path, {"net": model, **state}, protocol))
    assert_same_as_torch(store, state | model.state_dict(prefix="net."))


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_object_arrays_in_an_npz(tmp_path, save):
    ragged, weight = np.empty((2, 2), object, order="F"), np.arange(600.0)
    for row, column in np.ndindex(2, 2):
        ragged[row, column] = np.arange(2 * row + column + 1)
    save(tmp_path / "a.npz", plain=weight, net={"w": weight, "lr": 0.1}, ragged=ragged, labels=np.array(["a"], object))
    store = wb.open(tmp_path / "a.npz")
    expected = {f"ragged.{row}.{column}": ragged[row, column] for row, column in np.ndindex(2, 2)}
    np.testing.assert_equal(store.to_numpy(), expected | {"plain": weight, "net.w": weight})
    assert store.metadata == {"net.lr": 0.1, "labels": ["a"]}


def test_a_changed_value_in_an_npzs_pickle_fails_its_crc(tmp_path):
    np.savez(path := tmp_path / "a.npz", good=np.ones(2), net={"w": np.frombuffer(b"marked", np.uint8)})
    path.write_bytes(path.read_bytes().replace(b"marked", b"marred"))
    assert list(open_damaged(path, "CRC-32")) == ["good"]


def test_an_npzs_pickle_that_inflates_hugely_is_only_listed(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|O", "fortran_order": False, "shape": ()})
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("bomb.npy", header.getvalue() + b"N" * (24 << 20))
    with pytest.raises(wb.WorkbenchError, match="past the limits"):
        wb.open(tmp_path / "a.npz")["bomb"].numpy()


def test_no_code_runs_and_metadata_stays_behind(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    value = {"w": np.ones(2), "data_dir": "/home/me", "trap": Trap()}
    np.save(tmp_path / "a.npy", value)
    np.savez(tmp_path / "a.npz", net=value)
    np.savez(tmp_path / "b.npz", other=np.ones(2))
    for source in (dump(tmp_path, value), tmp_path / "a.npy", [tmp_path / "b.npz", tmp_path / "a.npz"]):
        store = wb.open(source)
        assert "/home/me" in store.metadata.values()
        store.save(tmp_path / "out.safetensors", overwrite=True)
        assert b"/home/me" not in (tmp_path / "out.safetensors").read_bytes()
    assert not (tmp_path / "ran").exists()


def test_a_second_pickle_is_not_passed_over_in_silence(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"w": np.ones(2)}) * 2)
    with pytest.raises(wb.WorkbenchError):
        open_damaged(tmp_path / "a.pkl", "only the first is listed").save(tmp_path / "out.safetensors")


def test_a_pickle_is_a_folders_checkpoint_only_where_nothing_else_is(tmp_path):
    dump(tmp_path, {"mean": np.ones(2)}, name="stats.pkl")
    assert list(wb.open(tmp_path)) == ["mean"]
    dump(tmp_path, {"paddle": np.ones(2)}, name="best.pdparams")
    assert list(wb.open(tmp_path)) == ["paddle"]
    np.savez(tmp_path / "best.npz", w=np.ones(2))
    assert list(wb.open(tmp_path)) == ["w"]


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_modules_plain_attributes_reach_the_metadata(tmp_path, monkeypatch, wrapped):
    torch = needs.package("torch")

    detector = type("Detector", (torch.nn.Module,), {"__module__": __name__})
    monkeypatch.setitem(globals(), "Detector", detector)  # where pickle looks for it
    model = detector()
    model.head, model.stride = torch.nn.Linear(2, 2), torch.ones(3)
    model.names, model.yaml = {0: "person", 1: "bicycle"}, {"nc": 2, "backbone": [[-1, 1, "Conv", (3, 2)]]}
    saved = torch.nn.DataParallel(model) if wrapped else model
    torch.save({"model": saved}, tmp_path / "best.pt")
    store, prefix = wb.open(tmp_path / "best.pt"), "model.module." if wrapped else "model."
    assert_same_as_torch(store, saved.state_dict(prefix="model."))
    own = {key.removeprefix(prefix): value for key, value in store.metadata.items() if key.startswith(prefix)}
    assert own == {"names": model.names, "yaml": model.yaml}
    assert "bicycle" in store.save(tmp_path / "a.safetensors", metadata=True).metadata[f"{prefix}names"]
    assert not store.save(tmp_path / "b.safetensors").metadata.keys() - {"format"}


def test_the_slices_of_a_large_paddle_array_are_rejoined(tmp_path):
    array = np.arange(600, dtype="f4").reshape(20, 30)
    slices = {f"fc.weight@@.{number}": array.ravel()[250 * number :][:250] for number in range(3)}
    record = {"OriginShape": array.shape, "slices": list(slices)}
    state = {"fc.bias": array[0], **slices, "UnpackBigParamInfor@@": {"fc.weight": record}}
    store = wb.open(dump(tmp_path, state, 3))
    np.testing.assert_equal(store.to_numpy(), {"fc.bias": array[0], "fc.weight": array})
    assert not store.metadata
    del state["fc.weight@@.1"]
    with pytest.raises(wb.WorkbenchError, match="do not make up its shape"):
        wb.open(dump(tmp_path, state, 3))


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("order", "CF")
def test_a_masked_array_gives_its_values_and_its_mask(tmp_path, protocol, order):
    values = np.asarray(np.arange(600.0).reshape(20, 30), order=order)
    masked = np.ma.array(values, mask=values % 7 == 0)
    (tmp_path / "m.pkl").write_bytes(pickle.dumps({"w": masked}, protocol))
    store = wb.open(tmp_path / "m.pkl")
    np.testing.assert_equal(store.to_numpy(), {"w": masked.data, "w.mask": masked.mask})
    assert store.table["dtype"].tolist() == ["float64", "bool"] and store.check().empty


def sliced_by_paddle(shape):
    slices = {"w@@.0": np.ones(4, "f4"), "w@@.1": np.ones(2, "f4")}
    return {**slices, "UnpackBigParamInfor@@": {"w": {"OriginShape": shape, "slices": list(slices)}}}


@pytest.mark.parametrize(
    "state", [{"w": np.ma.array([[1.0, 2.0]], mask=[[0, 1]])}, sliced_by_paddle((2, 3))], ids=["masked", "sliced"]
)
def test_corrupt_masks_and_slices_give_a_store_or_our_error(tmp_path, state):
    assert outcomes_of_corruption(pickle.dumps(state, 3), writer_to(tmp_path / "m.pkl"), 100) == {True, False}


def test_paddle_s_axes_are_counted_before_they_are_multiplied(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"model\.pkl has 1,000 axes"):
        wb.open(dump(tmp_path, sliced_by_paddle((1 << 62,) * 1000), 3))
