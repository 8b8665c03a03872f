"""A real worker over a stand-in NPU, here or behind a real sshd."""

import itertools

import pytest

import workbench as wb
from tests import needs
from tests.axera import random_models


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    from tests.axera.sshd import running

    with running(tmp_path_factory.mktemp("ssh")) as server:
        yield server


@pytest.fixture(scope="session")
def connect_board(sshd, tmp_path_factory):
    """Connects over ssh to a worker on Python 3.10 that has only NumPy, ml_dtypes and the stand-in."""
    from tests.axera import standin

    python = needs.setting("WORKBENCH_WORKER_PYTHON", "a Python 3.10 with only NumPy and ml_dtypes")

    def connect(**options):
        folder = tmp_path_factory.mktemp("board")
        usual = {"python": python, "ssh_options": sshd.options, "folder": folder / "uploads"}
        return wb.axera.connect(sshd.target, env=standin.install(folder / "the npu's $HOME"), **usual | options)

    return connect


@pytest.fixture(scope="session")
def board(connect_board):
    with connect_board() as device:
        yield device


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """By name, each of `random_models.MODELS` in transformers, and the folder that it is saved in."""
    return random_models.save_all(tmp_path_factory.mktemp("models"))


@pytest.fixture
def connect_local(tmp_path):
    """Connects to a worker on this machine. Its options are those of `standin.install`."""
    from tests.axera import standin

    numbers, devices = itertools.count(), []

    def connect(card=None, env=None, **npu):
        found = standin.install(tmp_path / f"npu{next(numbers)}", **npu)
        devices.append(wb.axera.connect("local", card=card, env=found | (env or {}), folder=tmp_path / "uploads"))
        return devices[-1]

    yield connect
    for device in devices:
        device.close()
