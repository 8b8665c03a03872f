"""TensorFlow checkpoints and SavedModels, against files that TensorFlow wrote."""

import random

import numpy as np
import pytest
from huggingface_hub import constants

import workbench as wb
from tests import needs
from tests.formats.suite import (
    NUMPY_DTYPES,
    FormatSuite,
    corrupted,
    open_damaged,
    outcomes_of_corruption,
    use_fully,
    writer_to,
)
from tests.formats.tensorflow_files import bundle, expected, index_file
from tests.server import serve
from workbench.formats.tensorflow.names import shown_names
from workbench.models.parts import Part, part_of

DATA = "model.data-00000-of-00001"


def write_bundle(folder, block, data, compression=0):
    (folder / "model.index").write_bytes(index_file(block, compression))
    (folder / DATA).write_bytes(data)
    return folder


def weights(store):
    return {name for name, shape in store.table["shape"].items() if part_of(name, len(shape)) is Part.WEIGHTS}


class TestTensorflow(FormatSuite):
    format = "tensorflow"
    dtypes = (*NUMPY_DTYPES, "bfloat16")
    corruptions = 20

    def write(self, folder, arrays):
        (folder / "run").mkdir()
        return write_bundle(folder / "run", *bundle(arrays))

    def corruptible(self, path):
        return [path / "model.index"]


@pytest.mark.parametrize(
    "prefix",
    ["graph/model.ckpt", "run/ckpt-1", "slots/ckpt-2", "saved2/variables/variables", "saved3/variables/variables"],
)
def test_values_are_those_that_tensorflow_reads(written, prefix):
    store = wb.open(written / prefix)
    keys = store.metadata.get("checkpoint_keys", {})
    found = {keys.get(name, name): array for name, array in store.to_numpy().items()}  # this verifies the CRCs
    assert found.keys() == expected(written, prefix).keys()
    for key, array in expected(written, prefix).items():
        np.testing.assert_array_equal(found[key], array, strict=True)
    assert store.check(values=False).empty


@pytest.mark.parametrize("folder", ["run", "slots", "saved2"])
def test_keras_variables_have_their_own_names_and_slots_count_apart(written, folder):
    assert weights(wb.open(written / folder)) == {"head/kernel", "head/bias"}


@pytest.mark.parametrize("optimiser", ["model/optimizer", "opt"])
def test_keras_3_s_weights_are_not_the_state_of_the_optimiser_that_leads_to_them(optimiser):
    """The keys are as TensorFlow 2.22 writes them. It takes the shortest path to each variable."""
    paths = ["_trainable_variables/0", "_trainable_variables/1", "_variables/2", "_iterations"]
    keys = [f"{optimiser}/{path}/.ATTRIBUTES/VARIABLE_VALUE" for path in paths]
    own = ["small/head/kernel", "class_token", "adam/small_head_kernel_momentum", "adam/iteration"]
    names = shown_names(keys, dict(zip(keys, own, strict=True)))
    assert names[0] == "small/head/kernel"
    assert [part_of(name, 2) for name in names] == [Part.WEIGHTS] * 2 + [Part.OPTIMISER] * 2


def test_the_slots_of_tensorflow_1_count_apart(written):
    store = wb.open(written / "graph")
    assert set(store) - weights(store) == {"dense/kernel/Adam", "dense/kernel/Adam_1", "beta1_power", "beta2_power"}


def test_every_way_to_name_a_checkpoint(written):
    kernel = wb.open(written / "run/ckpt-2")["head/kernel"].numpy()
    for way in ("run", "run/ckpt-2.index", "run/ckpt-2.data-00000-of-00001", "run/ckpt-2*"):
        np.testing.assert_array_equal(wb.open(written / way)["head/kernel"].numpy(), kernel)
    for way in ("saved2", "saved2/saved_model.pb"):
        assert wb.open(written / way).config["config"]["name"] == "small"
    assert "ckpt-1.index" in wb.open(written / "run").check()["message"].item()
    assert list(wb.history(written / "run").steps) == [1, 2]
    with pytest.raises(FileNotFoundError, match="ckpt-3 does not exist"):
        wb.open(written / "run/ckpt-3")


def test_a_prefix_does_wherever_a_checkpoint_is_expected(written):
    first, second = written / "run/ckpt-1", written / "run/ckpt-2"
    assert wb.diagnose(first, second).fits
    assert list(wb.history([first, second]).steps) == [1, 2]
    assert list(wb.open([first])) == list(wb.open(first))


@pytest.mark.parametrize(
    "line",
    [
        r'model_checkpoint_path: "/runs/\303\251-1"',
        'model_checkpoint_path: "é-1"',
        r'model_checkpoint_path: "C:\\2024\\\303\251-1"',
        "# model_checkpoint_path: \"ckpt-2\"\n  model_checkpoint_path: 'é-1'",
    ],
)
def test_the_checkpoint_file_names_the_latest(written, line):
    run = written / "run"
    for path in run.glob("ckpt-1.*"):
        path.rename(run / path.name.replace("ckpt", "é"))
    (run / "checkpoint").write_text(line, encoding="utf-8")
    assert wb.diff(run, run / "é-1").same and wb.diff(run / "checkpoint", run / "é-1").same
    (run / "é-1.index").unlink()
    with pytest.raises(wb.WorkbenchError, match=r"é-1\.index is not in that folder"):
        wb.open(run / "checkpoint")


def test_a_corrupt_checkpoint_file_gives_a_store_or_our_error(written):
    sound, write = rb'model_checkpoint_path: "/runs/\303\251/ckpt-1"', writer_to(written / "run/checkpoint")
    assert outcomes_of_corruption(sound, write) == {True, False}
    assert outcomes_of_corruption(sound, lambda data: write(data).parent) == {True, False}
    assert not use_fully(write(b"\n" * 2_000_000).parent)  # a search that starts again at each line takes an hour


def test_corrupt_keras_metadata_does_not_cost_the_variables(written):
    path = written / "saved2/keras_metadata.pb"
    assert outcomes_of_corruption(path.read_bytes(), lambda data: writer_to(path)(data).parent, 20) == {True}


def test_missing_files_are_named(written):
    (written / "run/ckpt-2.index").unlink()
    with pytest.raises(FileNotFoundError, match="ckpt-2.index"):
        wb.open(written / "run/ckpt-2.data-00000-of-00001")
    (written / "run/ckpt-1.data-00000-of-00001").unlink()
    open_damaged(written / "run/ckpt-1", "ckpt-1.data-00000-of-00001 is missing")
    (written / "saved2/variables/variables.index").unlink()
    with pytest.raises(FileNotFoundError, match="SavedModel without"):
        wb.open(written / "saved2")


def test_snappy_blocks_are_read_and_a_bomb_is_refused(tmp_path):
    block, data = bundle({"w": np.arange(3.0)})
    packed = bytes(needs.package("cramjam").snappy.compress_raw(block))
    assert wb.open(write_bundle(tmp_path, packed, data, compression=1))["w"].numpy().tolist() == [0, 1, 2]
    with pytest.raises(wb.WorkbenchError, match="claims to hold"):
        wb.open(write_bundle(tmp_path, b"\xff\xff\xff\xff\x0f" + packed[1:], data, compression=1))


def test_corruption_behind_sound_checksums_gives_a_store_or_our_error(written):
    rng, index = random.Random(0), written / "graph/model.ckpt.index"
    sound = index.read_bytes()
    ends = (end for end in range(len(sound)) if index_file(sound[:end])[: end + 5] == sound[: end + 5])
    block, refused = sound[: next(ends)], 0
    for _ in range(40):
        index.write_bytes(index_file(corrupted(block, rng)))
        refused += not use_fully(index)
    assert refused
    data = written / "slots/ckpt-2.data-00000-of-00001"  # it holds the object graph
    sound = data.read_bytes()
    for _ in range(15):
        data.write_bytes(corrupted(sound, rng))
        use_fully(data)


def test_keras_and_tensorflow_files_over_http_and_on_dask(written, tmp_path, monkeypatch):
    distributed, _, _ = map(needs.package, ("distributed", "h5py", "tflite"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with serve(written) as server, distributed.Client(processes=False, n_workers=1, **loopback) as client:
        for name in ("keras2.h5", "keras3.keras", "graph/model.ckpt", "saved2/saved_model.pb", "int8.tflite"):
            remote, local = (wb.open(place).dequantize() for place in (f"{server.url}/{name}", written / name))
            assert remote.stats(executor=client).equals(local.stats())


def test_a_flipped_bit_is_found_in_a_tensor_of_many_blocks(tmp_path):
    block, data = bundle({"large": np.arange(3_000_001, dtype="f4"), "small": np.ones(3)})
    assert wb.open(write_bundle(tmp_path, block, data)).check().query("severity == 'error'").empty
    store = wb.open(write_bundle(tmp_path, block, data[:8] + b"\1" + data[9:]))
    assert store.check().query("severity == 'error'")["subject"].tolist() == ["large"]
    with pytest.raises(wb.WorkbenchError, match="CRC-32C"):
        store.to_numpy()
