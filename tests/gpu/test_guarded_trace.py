"""A trace stops a value that is out of range before the GPU's kernel, whose assertion would end all work there."""

import traceback

import pytest

import workbench as wb
from tests import needs

torch = needs.package("torch")

from tests.tracing.models import INDEXING, Wired  # noqa: E402
from workbench.tracing import ranges, tf32  # noqa: E402


@pytest.fixture(autouse=True)
def cuda_is_in_use(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(tf32, "_is_supported", lambda device: True)


def traced(name, ids):
    model = Wired(lambda _, x, ids: INDEXING[name](x, ids))
    return wb.trace(model, (torch.ones(2, 3, 5).to("cuda"), torch.tensor(ids).to("cuda")))


@pytest.mark.parametrize("name", INDEXING)
def test_no_kernel_is_reached_and_the_gpu_goes_on(card, name):
    with pytest.warns(wb.WorkbenchWarning, match="index 9 is out of bounds|between 0 and 1"):
        error = traced(name, [0, 9]).error
    assert traceback.extract_tb(error.__traceback__)[-1].filename == ranges.__file__
    assert traced(name, [0, 1]).error is None


@pytest.mark.parametrize(
    "name, words",
    [("embedding", "asked for row 9"), ("embedding, table first", "asked for row 9"), ("nll_loss", "the label 9")],
)
def test_the_mistake_is_explained_as_on_the_cpu(card, name, words):
    with pytest.warns(wb.WorkbenchWarning, match=words):
        traced(name, [0, 9])
