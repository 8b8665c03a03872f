"""torch's switches for TF32, which can be set and read with no GPU."""

import pytest

from tests import needs

torch = needs.package("torch")

from workbench.tracing import tf32  # noqa: E402

matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
# Each way to set them, and the operations that may then use TF32.
SETTINGS = {
    "default": (lambda: None, {"conv2d", "conv_transpose1d", "lstm"}),
    "medium": (lambda: torch.set_float32_matmul_precision("medium"), {"linear", "conv2d", "conv_transpose1d", "lstm"}),
    "older, off": (lambda: setattr(cudnn, "allow_tf32", False), set()),
    "newer, on": (lambda: setattr(matmul, "fp32_precision", "tf32"), {"linear", "conv2d", "conv_transpose1d", "lstm"}),
    "newer, off": (lambda: setattr(cudnn.conv, "fp32_precision", "ieee"), {"lstm"}),
}


@pytest.fixture(autouse=True)
def ampere(monkeypatch):
    monkeypatch.setattr(tf32, "_is_supported", lambda device: True)
    yield
    torch.set_float32_matmul_precision("highest")
    cudnn.allow_tf32 = True


def using_tf32():
    return {name for name in ("linear", "conv2d", "conv_transpose1d", "lstm") if tf32.may_be_used(name, "cuda")}


def switches():
    return [owner.fp32_precision == "tf32" for owner in (matmul, cudnn.conv, cudnn.rnn)]


@pytest.mark.parametrize("name", SETTINGS)
def test_it_is_seen_turned_off_and_put_back(name):
    apply, expected = SETTINGS[name]
    apply()
    before = switches()
    assert using_tf32() == expected
    with pytest.raises(KeyboardInterrupt), tf32.turned_off():
        assert not using_tf32() and not any(switches())
        raise KeyboardInterrupt
    assert using_tf32() == expected and switches() == before
