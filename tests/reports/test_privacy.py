import base64
import hashlib
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from safetensors.numpy import save_file

import workbench as wb
from tests.reports.reading import saved
from workbench.reports.privacy import Redactor

TOKEN = "hf_" + "a1B2" * 9
WEIGHTS = {"w": np.eye(3, dtype=np.float32)}


@pytest.mark.parametrize(
    ("text", "public"),
    [
        ("from /data/ada/a.pt to /mnt/x/b.pt.", "from a.pt to b.pt."),
        ("open('/scratch/ada/lr=1,bs=2/run/')", "open('run')"),
        ("dir=/home/ada, or (/Users/ada/m.gguf)", "dir=~, or (m.gguf)"),
        ("~/runs/a ../up/b ./c/d file:///srv/ada/e", "a b d e"),
        (r"C:\Users\Ada King\runs\m.pt to D:/ada/n.pt or \\nas\ada\o.pt", "m.pt to n.pt or o.pt"),
        (r"'C:\\Users\\ada\\m.pt'", "'m.pt'"),
        (f"/c/hub/models--org--name/snapshots/{40 * 'a'}/model.safetensors", "org/name/model.safetensors"),
        ("https://ada:pw@example.org/a/b.gguf?sig=1", "https://example.org/a/b.gguf"),
        ("q/k/v, 1/2, a / b, hf://org/name, params/*/kernel/x, and/or", None),
        (r"../ ./ /*/ \\n\\n '(.\d+\.x)' '\\.bias\\.x'", None),
    ],
)
def test_paths_keep_only_their_last_part(text, public):
    assert Redactor().text(text) == (public or text)


@pytest.mark.parametrize("is_relative", [False, True])
def test_no_folder_or_credential_is_in_the_file(tmp_path, monkeypatch, is_relative):
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / "the hush project" / "hush, hush"
    metadata = {"hub_token": "hush", "command": f"train --out /gpfs/hush/run {TOKEN}"}
    paths = [folder / run / "model.safetensors" for run in ("step-1", "step-2")]
    for scale, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        save_file({"w": WEIGHTS["w"] * scale}, path, metadata)
    a, b = (str(path.relative_to(tmp_path) if is_relative else path) for path in paths)
    trainer = wb.open({"model": WEIGHTS, "optimizer": {"state": {}}, "args": {"entity": "hush"}})
    settings = pd.Series({"wandb_api_key": "hush", "out": str(paths[0]), "note": "x" * 185 + f" {TOKEN} " + "x" * 400})
    columns = pd.DataFrame({"password": ["hush"], "/opt/hush/column": [1], "token": ["Paris"]})
    results = wb.open(a), wb.diff(a, b), wb.diagnose(a, b), wb.history([a, b]), wb.merge([a, b]), trainer
    report = wb.report(f"On {a}", *results, settings, columns)
    page = saved(report, tmp_path)
    shown = page.everything + report._repr_html_() + repr(report)
    assert not re.findall(f"(?:hush|a1B2a1B2|{tmp_path.name}).{{0,60}}", shown)
    assert "from step-1/model.safetensors to step-2/model.safetensors" in page.text and "Paris" in page.everything


def test_a_figure_is_drawn_without_its_paths_and_left_as_it_was(tmp_path):
    def figure(folder):
        axes = Figure(figsize=(2, 1)).subplots()
        axes.barh([f"{folder}run"], [1], label=f"{folder}loss")
        axes.set_title(f"{folder}model")
        axes.legend()
        return axes

    private = figure("/home/ada/x/")
    assert saved(wb.report(private), tmp_path).source == saved(wb.report(figure("")), tmp_path).source
    assert private.get_title() == "/home/ada/x/model" and private.get_yticklabels()[0].get_text() == "/home/ada/x/run"


def test_names_that_look_like_paths_stay(tmp_path):
    store = wb.open({"/encoder/layer.0/Add_output_0": WEIGHTS["w"]})
    for item in (store, store.table, wb.diagnose(store, WEIGHTS)):
        assert "/encoder/layer.0/Add_output_0" in [row["name"] for row in saved(wb.report(item), tmp_path).rows()]


def test_one_script_may_run_and_nothing_may_be_fetched(tmp_path):
    name = '</script><script>alert(1)</script><img src=x onerror=alert(1)>"<!--'
    store = wb.open({name: WEIGHTS["w"]})
    frame = pd.DataFrame({name: [name]}, pd.Index([name], name=name))
    page = saved(wb.report(name, name, store, store[name], wb.diff(store, store * 2), frame), tmp_path)
    assert [each["type"] for tag, each in page.elements if tag == "script" and "id" not in each] == ["module"]
    assert not [each for _, each in page.elements if {"src", "href", "onerror"} & set(each)]
    assert all("<img" not in pane.get("head", "") + pane.get("side", "") for pane in page.data.values())
    (policy,) = (each["content"] for _, each in page.elements if "http-equiv" in each)
    script = re.search(r'<script type="module">(.*?)</script>', page.source, re.DOTALL)[1]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert policy.startswith(f"default-src 'none'; script-src 'sha256-{digest}';")


def test_a_name_that_a_diagnosis_breaks_into_segments_is_cleaned_too(tmp_path):
    names = ["/home/ada/hush/a.weight", "https://ada:hush@example.org/b.weight", "/encoder/layer.0/w"]
    page = saved(wb.report(wb.diagnose(dict.fromkeys(names, np.ones(2)), WEIGHTS)), tmp_path)
    cells = re.findall(r'wb-segments">(.+?)</span>', page.source.replace('wb-segments"></span>', ""))
    shown = {cell.replace("<i></i>", "") for cell in cells}
    assert shown == {"a.weight", "https://example.org/b.weight", "/encoder/layer.0/w", "w"}


def blocks(prefix, separator, layers=3, width=4):
    names = (f"layers.{layer}.{module}.weight" for layer in range(layers) for module in ("q", "up"))
    return {prefix + name.replace(".", separator): np.ones((width, 4)) for name in names}


@pytest.mark.parametrize(
    "folder",
    [
        "/home/ada/hush/",
        "/Users/hush_7/v1.2/x/",
        "~/hush/3/",
        "https://ada:hush@example.org/a/",
        "C:\\hush.d\\x\\",
        None,
    ],
)
def test_no_piece_of_a_name_that_is_a_path_is_quoted(tmp_path, folder):
    folder = folder or f"{tmp_path.as_posix()}/hush/"
    one, plain = np.ones(2), blocks("", ".")
    pairs = [
        ({f"{folder}w": one}, {"a.w": one}),
        (blocks(folder, "."), blocks("model.", ".")),
        (blocks(folder, "/"), blocks("", "/")),
        (blocks(folder, "/"), blocks("/home/bo/other/", "/")),
        (blocks(folder, "/"), blocks(folder, "/", layers=2, width=6)),
        (plain | {f"{folder}w": one}, plain | {"x.b": np.ones(3)}),
        (plain | blocks(folder, "."), plain),
    ]
    for a, b in [*pairs, *((b, a) for a, b in pairs[:3])]:
        shapes = {name: array.shape for name, array in b.items()}
        report = wb.report(wb.diagnose(a, shapes), values=False)
        assert not re.findall(".{0,40}hush.{0,20}", saved(report, tmp_path).everything + repr(report))
    for a, b in (pairs[2], pairs[2][::-1], pairs[3]):
        report = wb.report(wb.diff(a, b), values=False)
        assert not re.findall(".{0,40}hush.{0,20}", saved(report, tmp_path).everything)


def test_hiding_a_names_folders_leaves_the_rest_of_the_sentence(tmp_path):
    diagnosis = wb.diagnose(blocks("/home/ada/model/", "."), blocks("", "."))
    assert (
        "The checkpoint's names start with '…', and the model's do not." in saved(wb.report(diagnosis), tmp_path).text
    )
