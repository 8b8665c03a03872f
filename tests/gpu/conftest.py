import pytest

from tests import needs
from workbench.core import gpu


@pytest.fixture
def gpus(monkeypatch):
    """Two pretended GPUs, with so little room to work in that small tensors are cut into blocks."""
    torch = needs.package("torch")
    from tests.gpu.pretend import Gpus

    monkeypatch.setattr(gpu, "WORK_BYTES", 1 << 20)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: None)
    with Gpus() as pretended:
        gpu._has_float64.cache_clear()
        assert all(gpu._has_float64(torch.device("cuda", number)) for number in range(2))  # asked only once
        pretended.reset()
        yield pretended
    gpu._has_float64.cache_clear()
