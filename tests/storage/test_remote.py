import json
import os
import pickle
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from huggingface_hub import constants, file_download
from safetensors.numpy import load_file, save, save_file

import workbench as wb
from tests import needs
from tests.server import serve
from workbench.storage import page_cache
from workbench.storage.remote import client, http

ARRAYS = {name: np.random.default_rng(n).standard_normal((700, 1000), np.float32) for n, name in enumerate("ab")}


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "served" / "org" / "model"
    folder.mkdir(parents=True)
    save_file(ARRAYS, folder / "model.safetensors")
    (folder / "config.json").write_text('{"hidden_size": 1000}')
    return folder


@pytest.fixture
def server(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with serve(tmp_path / "served") as server:
        yield server


@pytest.fixture
def url(server):
    return f"{server.url}/org/model/model.safetensors"


@pytest.fixture
def hub(server, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    for module in (constants, file_download):  # before version 1, the second holds a copy
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
    return server


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_listing_reads_the_header_and_a_scan_fetches_once(server, url, folder):
    store = wb.open(url)
    assert store.config == {"hidden_size": 1000}
    assert server.sent < 1 << 20
    pd.testing.assert_frame_equal(store.stats(), wb.open(folder).stats())
    fetched = server.sent
    np.testing.assert_equal(store.to_numpy(), ARRAYS)
    assert server.sent == fetched < 1.2 * (folder / "model.safetensors").stat().st_size
    assert not any("Authorization" in headers for _, headers in server.seen)


def test_a_small_cache_evicts_and_stays_right(url, monkeypatch):
    monkeypatch.setattr(page_cache, "MOST_BYTES", 3 * page_cache.PAGE_BYTES)
    monkeypatch.setattr(page_cache, "_shared", {})
    store = pickle.loads(pickle.dumps(wb.open(url)))
    for key in (np.s_[5], np.s_[...], np.s_[690:], np.s_[::9, 3], np.s_[5]):
        np.testing.assert_array_equal(store["b"][key], ARRAYS["b"][key])


def test_shards_and_folders_over_http(server, folder):
    (folder / "model.safetensors").unlink()
    for name, array in ARRAYS.items():
        save_file({name: array}, folder / f"shard {name}#.safetensors")
    index = {"weight_map": {name: f"shard {name}#.safetensors" for name in ARRAYS}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    for path in ("model.safetensors.index.json", ""):
        np.testing.assert_equal(wb.open(f"{server.url}/org/model/{path}").to_numpy(), ARRAYS)


@pytest.mark.parametrize("faults", [[429, 503], ["drop", "drop"], ["cap"] * 9, ["ignore ranges"]])
def test_a_flaky_server_still_gives_the_right_bytes(server, url, faults):
    server.faults = list(faults)
    store = wb.open(url)
    server.faults = list(faults)
    np.testing.assert_equal(store.to_numpy(), ARRAYS)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(429, "limiting requests"), ("drop", "dropped"), ("shift", "labelled"), (403, "refuses"), (404, "was removed")],
)
def test_a_failing_server_is_a_clear_error(server, url, fault, cause):
    store = wb.open(url + "?signature=secret")
    server.always = fault
    with pytest.raises(wb.WorkbenchError, match=cause) as caught:
        store.stats()
    assert "secret" not in str(caught.value) + store.checkpoint.name


def test_a_large_file_needs_ranges(server, url, monkeypatch):
    monkeypatch.setattr(http, "WHOLE_FILE_BYTES", 1 << 20)
    server.always = "ignore ranges"
    with pytest.raises(wb.WorkbenchError, match="ignores range requests"):
        wb.open(url)


def test_a_changed_etag_says_to_reopen(url, folder):
    store = wb.open(url)
    save_file({name: -array for name, array in ARRAYS.items()}, folder / "model.safetensors")
    with pytest.raises(wb.WorkbenchError, match="Reopen"):
        store["b"].numpy()


def test_absent_empty_and_unreachable(server, folder, closed_port):
    (folder / "empty").touch()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        wb.open(f"{server.url}/nothing.bin")
    with pytest.raises(wb.WorkbenchError, match="is empty"):
        wb.open(f"{server.url}/org/model/empty")
    with pytest.raises(wb.WorkbenchError, match="Cannot reach"):
        wb.open(f"{closed_port}/x.safetensors")


def test_download_keeps_edits_and_serves_later_opens(server, url):
    store = wb.open(url).select("b").download()
    server.sent = 0
    np.testing.assert_equal(store.to_numpy(), {"b": ARRAYS["b"]})
    np.testing.assert_equal(wb.open(url).to_numpy(), ARRAYS)
    assert server.sent < 1 << 20


def test_credentials_never_follow_a_redirect(hub):
    with serve(hub.root) as cdn:
        hub.redirect_to = cdn.url
        store = wb.open("hf://org/model")
        cdn.faults = [403]  # the signed address expires
        np.testing.assert_equal(store.to_numpy(), ARRAYS)
        assert {headers.get("Authorization") for _, headers in hub.seen} == {"Bearer hf_secret"}
        wb.open(f"{hub.url}/org/model/model.safetensors", storage_options={"headers": {"X-Key": "secret"}})
    assert cdn.seen and "secret" not in repr(cdn.seen)
    assert b"hf_secret" not in pickle.dumps(store)


def test_a_mixed_repository(hub, folder):
    (folder / "onnx").mkdir()
    for name in ("pytorch_model.bin", "training_args.bin", "onnx/model.onnx"):
        (folder / name).write_bytes(save({"other": np.ones(1)}))
    store = wb.open("hf://org/model@v1")
    assert list(store) == ["a", "b"] and store.config == {"hidden_size": 1000}
    notes = " ".join(store.check(values=False)["message"])
    assert all(name in notes for name in ("pytorch_model.bin", "training_args.bin", "onnx/"))
    assert not any(path.endswith((".bin", ".onnx")) for path, _ in hub.seen)
    for address in ("hf://org/model/onnx", "hf://org/model/p*.bin", f"{hub.url}/org/model/blob/main/onnx/model.onnx"):
        assert list(wb.open(address)) == ["other"]


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("hf://org/nothing", "does not exist on the Hub"),
        ("hf://org/model@v9", "no branch, tag or commit called 'v9'"),
        ("hf://org/model/model.safetensor", "Did you mean model.safetensors"),
        ("hf://org model", "hf://owner/name"),
        ("hf://org/a--b", "not a Hub address"),
        ("https://hf.co/org/model/discussions/3", "not the page of a repository"),
        ("gpt2", "write hf://gpt2"),
        ("org/model ", r"write hf://org/model\.$"),
        ("hf://org/model\u200b", "not a Hub address"),
        ("hf://gpt2/model.safetensors", "write hf://gpt2@main/model.safetensors"),
        ("hf://org/model:Q4_K_M", r"hf://org/model/\*Q4_K_M\*.gguf"),
        ("hf.co/org/model:Q4_K_M", "ends in a tag"),
    ],
)
def test_absent_on_the_hub(hub, address, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.open(address)


@pytest.mark.parametrize(
    "address",
    [
        "https://hf.co/org/model",
        "hf.co/org/model",
        "huggingface.co/org/model/tree/main",
        "https://www.huggingface.co/org/model#usage",
        "https://huggingface.co/org/model/resolve/main/model.safetensors?download=true",
        " hf://org/model \n",
        "hf://org/model#usage",
        "hf://huggingface.co/org/model",
        " www.huggingface.co/org/model",
        "https://huggingface.co/org/model.git",
        "https://huggingface.co/org/model/commit/v1",
        "hf://first",
        "hf://first@main/model.safetensors",
        "https://huggingface.co/first/blob/main/model.safetensors",
    ],
)
def test_addresses_as_people_paste_them(hub, folder, address):
    shutil.copytree(folder, hub.root / "first")
    np.testing.assert_equal(wb.open(address).to_numpy(), ARRAYS)


def test_the_file_that_the_hub_s_viewer_shows_is_the_one_opened(hub, folder):
    (folder / "other").mkdir()
    save_file({"other": np.ones(1)}, folder / "other" / "model.safetensors")
    assert list(wb.open("https://huggingface.co/org/model?show_file_info=other%2Fmodel.safetensors")) == ["other"]


def test_a_shard_that_only_the_cache_lacks_is_not_blamed_on_the_repository(hub, folder):
    (folder / "model.safetensors").unlink()
    for number, name in enumerate(ARRAYS, 1):
        save_file({name: ARRAYS[name]}, folder / f"model-0000{number}-of-00002.safetensors")
    wb.open("hf://org/model").download()
    next(Path(constants.HF_HUB_CACHE).rglob("model-00002-*")).unlink()
    hub.always = 503
    with pytest.warns(UserWarning, match="missing from the cached copy of hf://org/model"):
        assert list(wb.open("hf://org/model")) == ["a"]


@pytest.mark.parametrize("status", [429, 503])
def test_a_cached_model_opens_at_once_on_a_bad_day(hub, status):
    wb.open("hf://org/model").download()
    hub.always = status
    hub.seen.clear()
    np.testing.assert_equal(wb.open("hf://org/model").to_numpy(), ARRAYS)
    assert len(hub.seen) == 1
    with pytest.raises(wb.WorkbenchError, match=f"Gave up on hf://org/other after 6 tries.*{status}"):
        wb.open("hf://org/other")


@pytest.mark.parametrize("faults", [[429], [None, 429]], ids=["listing", "reading"])
def test_a_rate_limit_is_waited_out(hub, monkeypatch, faults):
    pauses = []
    monkeypatch.setattr(client, "pause", pauses.append)
    hub.faults, hub.error_headers = list(faults), {"RateLimit": '"api";r=0;t=212'}
    assert list(wb.open("hf://org/model")) == sorted(ARRAYS) and max(pauses) == 212
    hub.faults, hub.error_headers = list(faults), {"RateLimit": '"api";r=0;t=3600'}
    with pytest.raises(wb.WorkbenchError, match="asks for a pause of 3,600 s"):
        wb.open("hf://org/model")


def test_a_netrc_entry_does_not_displace_a_token(hub, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    wb.open("hf://org/model").to_numpy()
    assert {headers["Authorization"] for path, headers in hub.seen if "/resolve/" in path} == {"Bearer hf_secret"}


OPEN_OVER_TLS = """
import workbench as wb
try:
    print(len(wb.open("hf://org/model").to_numpy()))
except wb.WorkbenchError as error:
    print(error)
"""


def test_a_private_certificate_authority(folder, tmp_path):
    pytest.importorskip("huggingface_hub", "1.0", "older versions read only REQUESTS_CA_BUNDLE")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([needs.program("openssl"), *request.split(), "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with serve(tmp_path / "served", tls) as server:

        def opened(**settings):
            env = {**os.environ, "HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), **settings}
            return subprocess.check_output([sys.executable, "-c", OPEN_OVER_TLS], env=env, text=True)

        assert "certificate is not trusted" in opened()
        assert opened(SSL_CERT_FILE=str(certificate)) == f"{len(ARRAYS)}\n"


def test_gated(hub):
    hub.faults, hub.always, hub.error_headers = [None], 403, {"X_Error_Code": "GatedRepo"}
    with pytest.raises(PermissionError, match="is gated. Ask for access"):
        wb.open("hf://org/model")


def test_offline_then_cached(hub, monkeypatch, closed_port):
    with monkeypatch.context() as offline, pytest.raises(wb.WorkbenchError, match="offline"):
        offline.setattr(constants, "ENDPOINT", closed_port)
        wb.open("hf://org/model")
    wb.open("hf://org/model").download()
    hub.seen.clear()
    np.testing.assert_equal(wb.open("hf://org/model").to_numpy(), ARRAYS)
    assert [path for path, _ in hub.seen] == ["/api/models/org/model/revision/main"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert wb.open("hf://org/model").config == {"hidden_size": 1000}
    assert len(hub.seen) == 1


def test_a_downloaded_pipeline_is_whole_offline(hub, folder, tmp_path, monkeypatch):
    kept = ["unet/config.json", "scheduler/scheduler_config.json", "tokenizer/spiece.model"]
    for name in (*kept, "logs/notes.txt"):
        (folder / name).parent.mkdir()
        (folder / name).write_text('{"a": 1}')
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "unet" / "diffusion_pytorch_model.safetensors")
    components = {name.partition("/")[0]: ["diffusers", "Part"] for name in kept}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Pipeline", **components}))
    wb.open("hf://org/model").download()
    assert not any("logs" in path for path, _ in hub.seen)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    wb.open("hf://org/model").save(tmp_path / "saved")
    assert [json.loads((tmp_path / "saved" / name).read_text()) for name in kept] == [{"a": 1}] * 3


def test_a_folder_over_http_is_saved_with_its_side_files(server, folder, tmp_path):
    names = ["chat_template.jinja", "merges.txt", "preprocessor_config.json", "special_tokens_map.json", "vocab.txt"]
    for name in names:
        (folder / name).write_text("{}")
    wb.open(f"{server.url}/org/model/").save(tmp_path / "saved")
    assert set(names) <= {path.name for path in (tmp_path / "saved").iterdir()}


def test_a_folder_over_http_is_saved_with_the_code_that_it_names(server, folder, tmp_path):
    code = {
        "modeling_x.py": "from .layers_x import Block\ntry:\n    from .absent import fast\nexcept ImportError: pass",
        "layers_x.py": "from .modeling_x import Model\nfrom .norms_x import (\n    Norm,\n)",
        "norms_x.py": "raise SystemExit",
        "tokenization_x.py": "",
    }
    configs = {
        "config.json": {"auto_map": {"AutoModel": "modeling_x.Model", "AutoConfig": "owner/other--train.Config"}},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_x.Tokenizer", None]}},
    }
    for name, text in (code | {"train.py": ""} | {name: json.dumps(each) for name, each in configs.items()}).items():
        (folder / name).write_text(text)
    wb.open(f"{server.url}/org/model/").save(tmp_path / "saved")
    assert {path.name: path.read_text() for path in (tmp_path / "saved").glob("*.py")} == code


def test_the_real_hub(tmp_path, monkeypatch):
    expected = load_file(needs.hub_model("timm/resnet18.a1_in1k") / "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    store = wb.open("hf://timm/resnet18.a1_in1k")
    assert store.table["shape"].to_dict() == {name: array.shape for name, array in expected.items()}
    np.testing.assert_array_equal(store["fc.weight"][3:9], expected["fc.weight"][3:9])


def test_fsspec_urls(folder, tmp_path):
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/bucket/model", recursive=True)
    try:
        for url in ("memory://bucket/model", "memory://bucket/model/*.safetensors", folder.as_uri()):
            store = wb.open(url)
            np.testing.assert_equal(store.to_numpy(), ARRAYS)
            assert store.config == {"hidden_size": 1000}
        store = wb.open("memory://bucket/model")
        memory.pipe("/bucket/model/model.safetensors", save({"a": ARRAYS["b"], "b": ARRAYS["a"]}))
        with pytest.raises(wb.WorkbenchError, match="Reopen"):
            store["b"].numpy()
        with pytest.raises(FileNotFoundError):
            wb.open("memory://bucket/none.bin")
    finally:
        memory.rm("/bucket", recursive=True)
    with pytest.raises(wb.WorkbenchError, match="Protocol not known"):
        wb.open("nonsense://a/b")


def test_storage_options_reach_fsspec(folder, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", folder)
    np.testing.assert_equal(wb.open("zip://model.safetensors", storage_options={"fo": archive}).to_numpy(), ARRAYS)


def test_slips_in_an_http_address_are_named(server, url):
    for wrong in ("/org/model", "/org/model/*.safetensors"):
        with pytest.raises(FileNotFoundError, match="no globs, and the URL of a folder must end in /"):
            wb.open(server.url + wrong)
    for headers in ("Bearer secret", {"Authorization": "Bearer secret\n"}):
        with pytest.raises(wb.WorkbenchError, match="one line of ASCII") as caught:
            wb.open(url, storage_options={"headers": headers})
        assert "secret" not in str(caught.value)
    server.always = 403
    with pytest.raises(PermissionError, match="needs credentials"):
        wb.open(f"{server.url}/org/model/")
