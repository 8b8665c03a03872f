"""Checking indices and probabilities before a GPU sees them.

On the CPU, one that is out of range is an ordinary error. On a GPU it trips an assertion in the kernel, after
which the process can use that GPU no more, and the user's weights on it are lost.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from workbench.tracing.inputs import argument, has_values

_LOOK_UP_ROWS = frozenset({"embedding", "embedding_bag"})
_TAKE_LABELS = frozenset({"cross_entropy", "nll_loss"})
_ALONG_AN_AXIS = frozenset(
    {"index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
    | {"gather", "scatter", "scatter_add", "scatter_reduce"}
)
_TAKE_KEYS = frozenset({"getitem", "setitem", "index_put"})
_CHECKED = _LOOK_UP_ROWS | _TAKE_LABELS | _ALONG_AN_AXIS | _TAKE_KEYS | {"one_hot", "binary_cross_entropy"}
_INDEX_DTYPES = (torch.int64, torch.int32)


class Lookup(NamedTuple):
    """Indices into `size` things."""

    ids: Any
    size: int
    counts_back: bool = False  # whether -1 is the last
    ignored: int | None = None

    def outside(self) -> int | None:
        """An index that is out of range, if there is one."""
        if not _is_index(self.ids) or not has_values(self.ids):
            return None
        ids = self.ids if self.ignored is None else self.ids[self.ids != self.ignored]
        allowed = range(-self.size if self.counts_back else 0, self.size)
        lowest_and_highest = torch.stack(ids.aminmax()).tolist() if ids.numel() else []
        return next((index for index in reversed(lowest_and_highest) if index not in allowed), None)


def _is_index(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _INDEX_DTYPES


def _lookups(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Lookup]:
    def given(position: int, name: str, default: Any = None) -> Any:
        return argument(args, kwargs, position, name, default)

    first = given(0, "input")
    if operation in _LOOK_UP_ROWS:
        second = given(1, "weight")
        ids, table = (first, second) if _is_index(first) else (second, first)  # torch.embedding takes the table first
        yield Lookup(ids, len(table))
    elif operation in _TAKE_LABELS:
        yield Lookup(given(1, "target"), first.shape[min(1, first.ndim - 1)], ignored=given(4, "ignore_index", -100))
    elif operation == "one_hot" and (classes := given(1, "num_classes", -1)) > 0:
        yield Lookup(first, classes)
    elif operation in _ALONG_AN_AXIS:
        yield Lookup(given(2, "index"), first.shape[given(1, "dim")], counts_back=operation == "index_fill")
    elif operation in _TAKE_KEYS:
        yield from _in_key(first.shape, given(1, "indices"))


def _in_key(shape: Sequence[int], key: Any) -> Iterator[Lookup]:
    """The index tensors and lists in `x[key]`, each with the length of its axis."""
    parts = [torch.tensor(part, device="cpu") if type(part) is list else part for part in _parts(key)]
    axis = 0
    for part in parts:
        if _is_index(part):
            yield Lookup(part, shape[axis], counts_back=True)
        axis += len(shape) - sum(map(_axes_taken, parts)) if part is Ellipsis else _axes_taken(part)


def _parts(key: Any) -> Sequence[Any]:
    is_several = isinstance(key, tuple) or (type(key) is list and not all(isinstance(part, int) for part in key))
    return key if is_several else (key,)


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis or isinstance(part, bool):
        return 0
    return part.ndim if isinstance(part, torch.Tensor) and not _is_index(part) else 1  # a mask takes its own number


def refuse_outside(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Raise as the CPU would. `operation` is a torch function's name, without underscores at its ends."""
    if operation == "binary_cross_entropy":
        for position, name in enumerate(("input", "target")):
            values = argument(args, kwargs, position, name)
            if isinstance(values, torch.Tensor) and has_values(values) and not ((values >= 0) & (values <= 1)).all():
                raise RuntimeError(f"all elements of {name} should be between 0 and 1")
    try:
        found = list(_lookups(operation, args, kwargs))
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):  # torch has a better message
        return
    for lookup in found:
        if (index := lookup.outside()) is not None:
            raise IndexError(f"index {index} is out of bounds for size {lookup.size}")


class CheckedOnGpus(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, operation = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if operation in _CHECKED:
            with torch._C.DisableTorchFunction():
                first = argument(args, kwargs, 0, "input")
                if isinstance(first, torch.Tensor) and first.is_cuda and has_values(first):
                    refuse_outside(operation, args, kwargs)
        return func(*args, **kwargs)
