import json
import os

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests import needs
from workbench.cli import main


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(
        {"a.weight": np.ones((2, 32), "f4"), "a.norm": np.ones(2, "f4"), "mask": np.full(2, 1e30, "f4")}, "in.sft"
    )


def convert(capsys, words):
    status = main(["convert", *words.split()])
    captured = capsys.readouterr()
    return status, captured.out + captured.err


def test_a_dry_run_fails_where_the_save_would(capsys):
    status, text = convert(capsys, "in.sft out.safetensors --dtype float16 --dry-run")
    assert status == 1 and "2 values in 1 tensor (mask) would overflow" in text
    status, text = convert(capsys, "in.sft --dtype float16 --overflow clamp --dry-run --json")
    assert status == 0 and [row["overflows"] for row in json.loads(text)["table"]] == [0, 0, 2]
    status, text = convert(capsys, "in.sft out.safetensors --dtype float16")
    assert status == 2 and "'mask' holds 1e+30" in text
    assert os.listdir() == ["in.sft"]


def test_dtypes_by_pattern_and_overwriting(capsys):
    words = "in.sft out.safetensors --dtype float16 --dtype *.norm=keep --dtype mask=float64"
    assert convert(capsys, words) == (0, "Wrote out.safetensors: 3 tensors, 152 B.\n")
    found = {name: values.dtype.name for name, values in load_file("out.safetensors").items()}
    assert found == {"a.weight": "float16", "a.norm": "float32", "mask": "float64"}
    assert convert(capsys, words)[0] == 2
    status, text = convert(capsys, "in.sft out.safetensors --select a --max-shard-size 10 --overwrite --json")
    assert status == 0 and len(json.loads(text)["files"]) == 2 and not os.path.exists("out.safetensors")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in.sft", "Give a target"),
        ("in.sft in.sft --overwrite", "being read"),
        ("in.sft out.npz --select b", "matches no tensor"),
        ("in.sft out.npz --dtype f16 --dtype f32", "PATTERN=DTYPE"),
        ("in.sft out.npz --dtype *=f16 --dtype f32", "PATTERN=DTYPE"),
        ("in.sft out.npz --overflow clamp", "--overflow cannot be used"),
        ("in.sft out.npz --tokenizer t.model", "--tokenizer cannot be used"),
        ("in.sft out.sbs --profile sd.cpp", "--profile cannot be used"),
    ],
)
def test_refusals(capsys, words, message):
    status, text = convert(capsys, words)
    assert status == 2 and message in text and os.listdir() == ["in.sft"]


def test_a_folder_may_be_called_like_a_format(capsys):
    assert convert(capsys, "in.sft sbs")[0] == 0 and os.listdir("sbs") == ["model.safetensors"]


def test_a_gemma_target_goes_through_its_plan(capsys):
    sample = needs.sample("gemma/tiny_gemma2_sfp.sbs")
    os.symlink(sample, "gemma.sbs")
    status, text = convert(capsys, "gemma.sbs out.sbs --dry-run")
    assert status == 1 and "--no-tokenizer" in text
    status, text = convert(capsys, "gemma.sbs out.sbs --dry-run --no-tokenizer --json")
    assert status == 0 and json.loads(text)["table"] and not os.path.exists("out.sbs")
    status, text = convert(capsys, "gemma.sbs out.sbs --dtype bfloat16 --no-tokenizer --json")
    assert status == 0 and json.loads(text)["format"] == "sbs"
