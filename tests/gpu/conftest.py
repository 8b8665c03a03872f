import pytest

from tests import needs
from workbench.core import gpu

LITTLE_ROOM = 1 << 20  # to work in, so that small tensors are cut into blocks


@pytest.fixture
def gpus(monkeypatch):
    """Two pretended GPUs."""
    torch = needs.package("torch")
    from tests.gpu.pretend import Gpus

    monkeypatch.setattr(gpu, "WORK_BYTES", LITTLE_ROOM)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    with Gpus() as pretended:
        gpu._has_float64.cache_clear()
        assert all(gpu._has_float64(torch.device("cuda", number)) for number in range(2))  # asked only once
        pretended.reset()
        yield pretended
    gpu._has_float64.cache_clear()


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.cuda)])
def card(request, monkeypatch):
    """One GPU: a pretended one, and with `-m cuda` a real one."""
    if request.param == "pretended":
        return request.getfixturevalue("gpus")
    from tests.gpu.real import Card

    monkeypatch.setattr(gpu, "WORK_BYTES", LITTLE_ROOM)
    return Card(monkeypatch)
