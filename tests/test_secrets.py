"""A URL's password and signature reach no message, display or printout, since those are saved and shared."""

import pickle
import traceback
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from safetensors.numpy import save_file

import workbench as wb
from tests.server import serve
from workbench.cli import main
from workbench.core.errors import warn
from workbench.core.text import public_message, public_url, some

SECRET = "s3" + "cr3t"  # in two parts, since tracebacks quote this file


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for name, value in (("best", 1.0), ("last", 2.0)):
        save_file({"w": np.full((2, 2), value)}, root / f"{name}.safetensors")
    (root / "junk.bin").write_bytes(bytes(range(255, 0, -1)))
    with serve(root) as server:
        host = server.url.removeprefix("http://")
        yield lambda name: f"http://me:{SECRET}@{host}/{name}?signature={SECRET}"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("HTTPS://token@host/my model.gguf?sig=a/b@c", "HTTPS://host/my model.gguf"),
        ("https:/me:pass@host/a?sig=1", "https:/host/a"),
        ("s3://key:a/b?c@bucket/a@2.bin", "s3://bucket/a@2.bin"),
        ("ftp://me:p@ss@host:21/a", "ftp://host:21/a"),
        ("zip://a.bin::https://me:pass@host/a.zip?sig=1", "zip://a.bin::https://host/a.zip"),
        *((same, same) for same in ("hf://org/model@v1/step-?", "http://host:80/a@b", "ssh://root@board", "C:/a@b")),
    ],
)
def test_what_is_left_of_a_url(given, shown):
    assert public_url(given) == shown
    if " " not in given:
        assert public_message(f"Is it {given!r}?") == f"Is it {shown!r}?"


@pytest.mark.parametrize("login", ["me:ZZZZ", "ZZZZ", "me:99ZZ", "me:ZZ/ZZ", "me:ZZ@ZZ", "me:ZZ'ZZ!Z"])
@pytest.mark.parametrize("form", [str, Path, lambda url: [url], "zip://a.bin::{}".format])
def test_a_quote_that_is_cut_anywhere(login, form):
    quote = repr(form(f"https://{login}@host:80/a.bin?sig=ZZ"))
    for width in range(len(quote)):
        shown = public_message(f"Give a number, not {quote[:width]}. Try again.")
        assert "Z" not in shown and "9" not in shown and shown.endswith(". Try again.")


def test_a_name_made_of_urls_is_cut_short():
    assert public_message(f"No tensor {'http:/' * 200_000} here.") == f"No tensor {'http:/' * 16}… here."


def test_a_cut_quote_keeps_what_is_no_secret():
    for message in ("Not 'https://host:80/a.b.", "Not 'https://host'.", "Not 'hf://org/my model', or \"s3://bucket\"."):
        assert public_message(message) == message
    assert some([f"https://me:{SECRET * 50}@host/{'a' * 150}"]).startswith("https://host/a")


CALLS = {
    "open": wb.open,
    "open a Path": lambda url: wb.open(Path(url)),
    "open a mixed list": lambda url: wb.open([url, 1]),
    "history": wb.history,
    "diagnose": lambda url: wb.diagnose(wb.example(), url),
    "tokenizer": lambda url: wb.example().embeddings(tokenizer=url),
    "select": lambda url: wb.example().select([url.partition("?")[0]]),
    "preview": lambda url: wb.example().preview(url),
    "lora": lambda url: wb.lora.open(url),
    "gemma": lambda url: wb.gemma.config(url),
    "axera": lambda url: wb.axera.open(url),
    "axera config": lambda url: wb.axera.reference(wb.example(), config=url),
}


@pytest.mark.parametrize("name", ["junk.bin", "absent.json"])
@pytest.mark.parametrize("call", CALLS)
def test_errors(signed, call, name):
    with pytest.raises(wb.WorkbenchError) as caught:
        CALLS[call](signed(name))
    error = caught.value
    assert SECRET not in "".join(traceback.format_exception(error)) + repr(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)


def test_warnings(signed):
    with pytest.warns(wb.WorkbenchWarning) as caught:
        warn(f"{signed('a')} has \x1b[2J\nin it.")
    assert str(caught[0].message).endswith("/a has \\x1b[2J\nin it.") and SECRET not in str(caught[0].message)


def test_shards_that_differ_only_in_their_query_are_both_read(tmp_path):
    for name in "ab":
        save_file({name: np.ones(1)}, tmp_path / name)
    with serve(tmp_path) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.server.urlsplit", lambda path: urlsplit("/" + path.partition("=")[2]))
        assert list(wb.open([f"{server.url}/download?file={name}" for name in "ab"])) == ["a", "b"]


def test_displays(signed):
    best, last = signed("best.safetensors"), signed("last.safetensors")
    run = wb.history([best + "9", last + "1"])
    assert run.table["step"].tolist() == [0, 1]  # and not the signatures' digits
    for shown in (wb.open(best), wb.diff(best, last), wb.diagnose(best, last), run):
        assert SECRET not in repr(shown) + shown._repr_html_() + shown.table.to_csv()


@pytest.mark.parametrize(
    "command",
    [
        *("check junk.bin", "check --json junk.bin", "show best.safetensors", "show --json best.safetensors"),
        *("diff --all best.safetensors last.safetensors", "diagnose best.safetensors last.safetensors"),
        *("check best.safetensors last.safetensors", "best.safetensors"),
    ],
)
def test_commands(signed, capsys, command):
    try:
        main([signed(word) if "." in word else word for word in command.split()])
    except SystemExit as stop:
        assert stop.code == 2
    printed = "".join(capsys.readouterr())
    assert printed and SECRET not in printed
