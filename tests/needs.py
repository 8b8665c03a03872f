"""Heavy things that some tests need. Each call gives the thing, or skips the test with the reason."""

import os
import shutil
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = Path(os.environ.get("WORKBENCH_SAMPLES", ROOT.parent / "shared" / "samples"))
NO_SAMPLES = "needs the public sample files (set WORKBENCH_SAMPLES)"


def package(name):
    return pytest.importorskip(name, reason=f"needs the {name} package")


def cuda():
    if not package("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


def sample(relative=""):
    if not SAMPLES.is_dir():
        pytest.skip(NO_SAMPLES)
    return SAMPLES / relative


def program(*names):
    """The first of the programs that is on PATH."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or pytest.skip(f"needs {names[0]} on PATH")


def setting(variable, what):
    return os.environ.get(variable) or pytest.skip(f"needs {what} (set {variable})")


@cache
def _hub_problem():
    import requests
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    try:
        requests.head(f"{constants.ENDPOINT}/openai-community/gpt2/resolve/main/config.json", timeout=20)
    except requests.RequestException as error:
        return type(error).__name__
    return None


def hub():
    if problem := _hub_problem():
        pytest.skip(f"needs the Hugging Face Hub ({problem})")


@cache
def hub_model(repo, *patterns):
    """A local folder with a Hub model's safetensors weights, config and tokenizer."""
    hub()
    from huggingface_hub import snapshot_download

    wanted = list(patterns) or ["model.safetensors", "*config.json", "tokenizer*", "vocab.*", "merges.txt", "*.model"]
    return Path(snapshot_download(repo, allow_patterns=wanted, ignore_patterns=[] if patterns else ["*/*"]))
