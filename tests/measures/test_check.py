import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import workbench as wb
from tests import needs
from workbench.cli import main

ONES = np.ones((4, 4), np.float32)


def findings(arrays, **options):
    return wb.open(arrays).check(**options).to_numpy().tolist()


def test_nan_and_inf_get_a_count_and_the_first_position():
    weight = np.ones((2000, 1500), ml_dtypes.bfloat16, order="F")  # several blocks, read in another order
    weight[1999, 0] = weight[7, 1499] = np.nan
    weight[30, 2] = -np.inf
    (severity, subject, nan), (_, _, inf) = findings({"conv2.weight": weight, "fine": ONES})
    assert (severity, subject) == ("error", "conv2.weight")
    assert nan.startswith("2 NaN in 3,000,000 values, the first at (7, 1499)") and "(30, 2)" in inf
    assert findings({"conv2.weight": weight}, values=False) == []


@pytest.mark.parametrize(
    ("name", "array", "severity"),
    [
        ("mlp.weight", 0 * ONES, "warning"),
        ("q.lora_B.weight", 0 * ONES, "note"),
        ("mlp.bias", np.zeros(4), None),
        ("cls_token", np.zeros((1, 1, 4)), None),
        ("ids", np.zeros((4, 4), np.int64), None),
        ("attention_mask", np.triu(-np.inf * ONES), "note"),
        ("h.0.attn.bias", np.triu(-np.inf * ONES), "note"),
        ("h.0.attn.c_attn.bias", np.full(4, np.inf), "error"),
        ("mask_decoder.mlp.weight", np.inf * ONES, "error"),
        ("mask_decoder.mlp.weight", 0 * ONES, "warning"),
        ("callbacks.ModelCheckpoint{'monitor': None}.kth_value", np.array(np.inf), "note"),
        ("logit_scale", np.array(np.inf), "error"),
        ("opt.state.0.sum", 0 * ONES, "note"),
        ("scaled_fp8", np.zeros(0), "note"),
        ("gate_proj.lora_B.default.weight", np.zeros(0), "error"),
    ],
)
def test_what_is_a_fault_and_what_is_not(name, array, severity):
    assert [row[0] for row in findings({name: array, "other": ONES})] == [severity] * bool(severity)


def test_findings_show_their_whole_message_as_text():
    table = wb.open({"<b>": ONES * np.nan}).check()
    for shown in (repr(table), table._repr_html_(), table.query("severity == 'error'")._repr_html_()):
        assert table["message"][0] in shown
    assert "<b>" not in table._repr_html_() and repr(table.iloc[:0]) == "No findings."


def test_zero3_placeholders_are_one_finding():
    ((_, _, message),) = findings({f"layers.{n}.weight": np.zeros(0) for n in range(40)})
    assert "40 parameters" in message and "ZeRO-3" in message


@pytest.mark.parametrize(
    "repo",
    ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google-t5/t5-small", "timm/resnet18.a1_in1k"],
)
def test_healthy_models_have_no_error_or_warning(repo):
    assert wb.open(needs.hub_model(repo)).check().query("severity != 'note'").empty


def test_the_command(tmp_path, capsys):
    save_file({"w": ONES}, tmp_path / "sound")
    save_file({"w\x1b[2J": ONES * np.nan}, tmp_path / "nan")
    (tmp_path / "page").write_text("<html>")
    assert main(["check", str(tmp_path / "sound")]) == 0
    assert capsys.readouterr().out == "0 errors, 0 warnings.\n"
    assert main(["check", str(tmp_path / "nan")]) == 1
    assert "error: w\\x1b[2J\n  16 NaN" in capsys.readouterr().out
    assert main(["check", "--json", str(tmp_path / "page")]) == 1
    assert "web page" in json.loads(capsys.readouterr().out)[0]["message"]
    assert main(["check", "--no-values", str(tmp_path / "nan")]) == 0
    assert "Values were not read" in capsys.readouterr().out
    assert main(["check", str(tmp_path / "absent")]) == 2
    assert "does not exist" in capsys.readouterr().err


@pytest.mark.parametrize(
    "config", [{"model_type": "t5"}, {"model_type": "llama", "auto_map": {"AutoModel": "own.Model"}}]
)
def test_a_model_that_may_be_a_part_gets_no_all_clear(tmp_path, config):
    wb.open({"encoder.final_layer_norm.weight": np.ones(4)}).save(tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config))
    store = wb.open(tmp_path)
    ((severity, _, message),) = store.check(values=False).to_numpy()
    assert severity == "note" and f"Not checked: whether every tensor of this {config['model_type']} model" in message
