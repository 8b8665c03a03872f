"""The check that guards a GPU refuses just the indices and probabilities that torch refuses on the CPU."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import needs

torch = needs.package("torch")

from tests.tracing.models import INDEXING  # noqa: E402
from workbench.tracing.ranges import refuse_outside  # noqa: E402


class Checking(torch.overrides.TorchFunctionMode):
    has_refused = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        try:
            refuse_outside(func.__name__.strip("_"), args, kwargs or {})
        except (IndexError, RuntimeError):
            self.has_refused = True
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", INDEXING)
@given(ids=st.lists(st.integers(-7, 7) | st.just(-100), min_size=2, max_size=2))
def test_it_refuses_what_the_cpu_refuses(name, ids):
    x, ids, checking = torch.ones(2, 3, 5), torch.tensor(ids), Checking()
    try:
        with checking:
            INDEXING[name](x, ids)
    except (IndexError, RuntimeError):
        assert checking.has_refused
    else:
        assert not checking.has_refused


@pytest.mark.parametrize(
    "operation, args",
    [
        ("gather", (torch.ones(3), 4, torch.tensor([9]))),
        ("getitem", (torch.ones(3), (0, torch.tensor([9])))),
        ("getitem", (torch.ones(3), ["a"])),
        ("getitem", (torch.ones(3), [None, [None]])),
        ("getitem", (torch.ones(3), torch.zeros(0, dtype=torch.long))),
        ("cross_entropy", (torch.ones(2, 3), torch.full((2, 3), 9.0))),
        ("embedding", (torch.ones(2), torch.ones(2, 3))),
    ],
)
def test_other_arguments_are_left_to_torch(operation, args):
    assert refuse_outside(operation, args, {}) is None
