"""Zip and tar archives that hold checkpoints, and Ollama's manifests."""

import gzip
import hashlib
import io
import json
import pickle
import subprocess
import sys
import tarfile
import warnings
import zipfile
import zlib

import numpy as np
import pytest
import safetensors.numpy

import workbench as wb
from tests import needs
from tests.formats import test_gguf
from tests.formats.suite import CountingSource, FormatSuite, assert_same_as_torch, messages, open_damaged, to_torch
from tests.formats.test_plain_pickles import assert_as_its_library_reads
from workbench.storage import parts
from workbench.storage.files import File

WEIGHTS = safetensors.numpy.save({"w": np.arange(3.0)})
LAYERS = {
    "layers.10.weight": (6, 40),
    "layers.2.weight": (3, 4, 5),
    "layers.empty": (0, 3),
}  # as a member called "layers" gives
KINDS = ["zip", "deflated", "tar", "tar.gz"]


def pack(path, kind, members):
    if kind in ("zip", "deflated"):
        with zipfile.ZipFile(path, "w", zipfile.ZIP_STORED if kind == "zip" else zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data, archive.compression)
        return path
    with tarfile.open(path, "w:gz" if kind == "tar.gz" else "w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return path


def torch_bytes(value):
    torch = needs.package("torch")

    torch.save(value, data := io.BytesIO())
    return data.getvalue()


class TestZip(FormatSuite):
    format = "archive"
    kind = "zip"
    shapes = LAYERS
    corruptions = 25

    def write(self, folder, arrays):
        state = {name.removeprefix("layers."): to_torch(array) for name, array in arrays.items()}
        return pack(folder / "model.nemo", self.kind, {"./config.yaml": b"a: 1", "./layers.ckpt": torch_bytes(state)})


class TestTar(TestZip):
    kind = "tar"


class TestGzipTar(TestZip):
    kind = "tar.gz"


class TestOllama(FormatSuite):
    format = "gguf"
    shapes = test_gguf.TestGguf.shapes
    corruptions = 25

    def write(self, folder, arrays, kinds=("model",)):
        (folder / "blobs").mkdir()
        blob = test_gguf.TestGguf().write(folder / "blobs", arrays)
        digest = hashlib.sha256(blob.read_bytes()).hexdigest()
        blob.rename(blob.with_name(f"sha256-{digest}"))
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"} for kind in kinds]
        manifest = folder / "manifests/registry.ollama.ai/library/tiny/latest"
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return manifest

    def files(self, path):
        return [path, *(path.parents[4] / "blobs").iterdir()]

    def test_its_folder_opens_and_names_the_projector(self, tmp_path):
        manifest = self.write(tmp_path, self.arrays(), ("template", "model", "projector"))
        assert "the manifest's projector" in messages(wb.open(manifest.parent))

    def test_through_symbolic_links(self, tmp_path):
        (models := tmp_path / "home" / "models").mkdir(parents=True)
        manifest = self.write(models, self.arrays())
        names = list(wb.open(manifest))
        links = {"file": manifest, "again": "file", "tag": manifest.parent, "library": manifest.parents[1]}
        for name, target in (links | {"relative": manifest.relative_to(tmp_path)}).items():
            (tmp_path / name).symlink_to(target)
        ways = ["file", "again", "relative", "tag", "tag/latest", "library/tiny/latest", manifest]
        assert all(list(wb.open(tmp_path / way)) == names for way in ways)
        (models / "manifests").rename(tmp_path / "another-disk")  # now the end of the links has no blobs beside it
        (models / "manifests").symlink_to(tmp_path / "another-disk")
        assert all(list(wb.open(tmp_path / way)) == names for way in ways)

    def test_what_cannot_be_followed(self, path, tmp_path):
        sound = path.read_text()
        for text, cause in [
            (sound.replace("sha256:", "sha256:../"), "no SHA-256 digest"),
            (sound.replace("image.model", "image.tensor"), "no GGUF model"),
        ]:
            path.write_text(text)
            with pytest.raises(wb.WorkbenchError, match=cause):
                wb.open(path)
        (moved := path.parent.parent / "moved").write_text(sound)
        with pytest.raises(FileNotFoundError, match="blobs/sha256-"):
            wb.open(moved)


def test_what_stable_baselines3_wrote(tmp_path):
    store = assert_as_its_library_reads(tmp_path, "ppo.zip")
    assert store.metadata["policy.optimizer.param_groups.0.lr"] == 3e-4
    assert store.table.loc["policy.action_net.bias", "file"] == "ppo.zip/policy.pth"
    assert not store.save(tmp_path / "out.safetensors").metadata.keys() - {"format"}


@pytest.mark.parametrize("kind", KINDS)
def test_each_member_has_a_prefix(tmp_path, kind):
    members = {
        "run/actor.safetensors": WEIGHTS,
        "run/old/critic.pkl": pickle.dumps({"w": np.ones(200)}),
        "run/big-00001-of-00002.safetensors": WEIGHTS,
        "run/big-00002-of-00002.safetensors": safetensors.numpy.save({"v": np.ones(1)}),
        "run/notes.txt": b"hello",
    }
    store = wb.open(pack(tmp_path / "a", kind, members))
    expected = {"actor.w": np.arange(3.0), "old.critic.w": np.ones(200), "big.w": np.arange(3.0), "big.v": np.ones(1)}
    np.testing.assert_equal(store.to_numpy(), expected)
    assert "no tensors: run/notes.txt." in messages(store)
    alike = pack(tmp_path / "b", kind, {"a.safetensors": WEIGHTS, "a.sft": WEIGHTS})
    assert set(wb.open(alike)) == {"a.safetensors.w", "a.sft.w"}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_in_a_tar(tmp_path):
    torch = needs.package("torch")
    from torch.distributed import checkpoint

    checkpoint.save({"w": torch.arange(6.0)}, checkpoint_id=tmp_path / "saved", no_dist=True)
    members = {f"./model_weights/{path.name}": path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    store = wb.open(pack(tmp_path / "a.nemo", "tar", members))
    assert_same_as_torch(store, {"model_weights.w": torch.arange(6.0)})


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_opening_leaves_the_values_in_the_archive(tmp_path, kind):
    source = CountingSource(
        pack(tmp_path / "a", kind, {"m.safetensors": safetensors.numpy.save({"w": np.ones(10**6)})})
    )
    assert list(wb.open(File(source, "a"))) == ["m.w"]
    assert source.bytes_read < 300_000


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_members_that_could_pass_for_the_whole(tmp_path, kind):
    """A tar's first member starts where HDF5 may, and a zip with an array in it may be an .npz."""
    with needs.package("h5py").File(hdf5 := io.BytesIO(), "w") as file:
        file["w"] = np.ones(2)
    np.save(array := io.BytesIO(), np.ones(3))
    store = wb.open(pack(tmp_path / "a", kind, {"net.h5": hdf5.getvalue(), "mean.npy": array.getvalue()}))
    np.testing.assert_equal(store.to_numpy(), {"net.w": np.ones(2), "mean": np.ones(3)})


def test_a_changed_value_fails_the_zips_crc(tmp_path):
    path = pack(tmp_path / "a.zip", "zip", {"m.safetensors": WEIGHTS})
    path.write_bytes(path.read_bytes().replace(np.float64(2).tobytes(), np.float64(5).tobytes()))
    with pytest.raises(wb.WorkbenchError, match="CRC"):
        wb.open(path).to_numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_a_member_that_does_not_open_is_an_error(tmp_path, kind):
    path = pack(tmp_path / "a", kind, {"a.safetensors": WEIGHTS, "b.safetensors": WEIGHTS[:20]})
    with pytest.raises(wb.WorkbenchError):
        open_damaged(path, "b.safetensors in .* is truncated").save(tmp_path / "out.safetensors")


def test_nothing_outside_is_reached(tmp_path):
    (tmp_path / "outside.safetensors").write_bytes(WEIGHTS)
    members = {"in.safetensors": WEIGHTS, "../up.safetensors": WEIGHTS, "/root.safetensors": WEIGHTS}
    with tarfile.open(pack(tmp_path / "a.tar", "tar", members), "a") as archive:
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE):
            link = tarfile.TarInfo(f"link{kind.decode()}.safetensors")
            link.type, link.linkname = kind, str(tmp_path / "outside.safetensors")
            archive.addfile(link)
    for path in (tmp_path / "a.tar", pack(tmp_path / "a.zip", "zip", members)):
        assert list(open_damaged(path, "Not followed")) == ["in.w"]


def test_a_member_cannot_refer_to_a_file_outside(tmp_path):
    onnx = needs.package("onnx")
    (secret := tmp_path / "secret.bin").write_bytes(bytes(4))
    for location in ("secret.bin", "../secret.bin", str(secret)):
        tensor = onnx.TensorProto(name="w", dims=[1], data_type=1, data_location=onnx.TensorProto.EXTERNAL)
        tensor.external_data.add(key="location", value=location)
        model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], [tensor]))
        path = pack(tmp_path / "a.zip", "zip", {"m.onnx": model.SerializeToString()})
        with pytest.raises(wb.WorkbenchError, match=r"secret\.bin"), warnings.catch_warnings(action="ignore"):
            wb.open(path).to_numpy()


def zeros_zip(name, megabytes, header=b""):
    """Deflated blocks that end in a full flush can be repeated, so this takes no time."""
    packer = zlib.compressobj(9, wbits=-15)
    start, block = (packer.compress(data) + packer.flush(zlib.Z_FULL_FLUSH) for data in (header, bytes(1 << 20)))
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("config.json", "{}")
        archive.writestr(name, start + block * megabytes + packer.flush())
        member = archive.getinfo(name)
        member.compress_type, member.file_size = zipfile.ZIP_DEFLATED, len(header) + (megabytes << 20)
    return data.getvalue()


OPEN_UNDER_A_CAP = """
import resource, sys, workbench as wb
wb.open(sys.argv[1])  # a sound one, so that imports are not counted
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))  # a guard against hangs, not a timing
for path in sys.argv[2:]:
    try:
        print(wb.open(path))
    except wb.WorkbenchError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to a cap on memory")
def test_bombs_are_refused_under_a_cap_on_memory(tmp_path):
    np.save(objects := io.BytesIO(), {})
    member, long_name = tarfile.TarInfo("a.pt"), tarfile.TarInfo("a")
    member.size = long_name.size = 2 << 30
    long_name.type = tarfile.GNUTYPE_LONGNAME
    shared_header = tarfile.TarInfo.create_pax_global_header({str(number): "" for number in range(7000)})
    with zipfile.ZipFile(io.BytesIO(tar_in_zip := zeros_zip("a", 2048, member.tobuf()))) as archive:
        deflated_tar = tar_in_zip[archive.getinfo("a").header_offset + 31 :]
    bombs = [
        (zeros_zip("a.pt", 2048), "unpacks to"),
        (zeros_zip("no suffix", 2048), "unpacks to"),
        (zeros_zip("model.weights.h5", 2048), "unpacks to"),
        (zeros_zip("a.npy", 2048, objects.getvalue()[:128]), "1 tensor"),  # it lists only
        (pack(tmp_path / "nested", "deflated", {"a.pt": zeros_zip("a/data.pkl", 2048)}).read_bytes(), "unpacks to"),
        (gzip.compress(b"")[:10] + deflated_tar, "unpacks to"),
        (long_name.tobuf() + bytes(1024), "header at byte 0 is damaged"),
        (shared_header + tarfile.TarInfo("a.txt").tobuf() * 2000 + bytes(1024), "no checkpoint"),
    ]
    paths = [pack(tmp_path / "sound", "tar.gz", {"a.safetensors": WEIGHTS})]
    for number, (data, _) in enumerate(bombs):
        paths.append(tmp_path / str(number))
        paths[-1].write_bytes(data)
    printed = subprocess.check_output([sys.executable, "-c", OPEN_UNDER_A_CAP, *paths], text=True)
    for line, (_, cause) in zip(printed.splitlines(), bombs, strict=True):
        assert cause in line


def test_a_gzip_tar_is_inflated_once(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_LEAST_SPACING", 1 << 12)  # as if the file were large
    arrays = {name: np.random.default_rng(0).random(150_000) for name in "ab"}
    members = {f"{name}.safetensors": safetensors.numpy.save({"w": array}) for name, array in arrays.items()}
    source = CountingSource(pack(tmp_path / "a", "tar.gz", members))
    store = wb.open(File(source, "a"))
    assert source.bytes_read < 1.3 * source.size
    np.testing.assert_equal(store.to_numpy(), {f"{name}.w": array for name, array in arrays.items()})


def test_a_gzip_file_of_several_streams_is_not_called_damaged(tmp_path):
    data = pack(tmp_path / "a", "tar", {"a.safetensors": WEIGHTS}).read_bytes()
    (tmp_path / "a").write_bytes(gzip.compress(data[:600]) + gzip.compress(data[600:]))
    with pytest.raises(wb.WorkbenchError, match="gunzip"):
        wb.open(tmp_path / "a")


def test_an_archive_beside_other_weights_is_not_the_folders_checkpoint(tmp_path):
    pack(tmp_path / "backup.zip", "zip", {"m.safetensors": WEIGHTS})
    assert list(wb.open(tmp_path)) == ["m.w"]
    (tmp_path / "best.safetensors").write_bytes(WEIGHTS)
    assert list(wb.open(tmp_path)) == ["w"]
