"""Watching the operations of a pass, to know where each tensor came from and which operation raised."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from workbench.core.tiles import Shape
from workbench.tracing import tf32
from workbench.tracing.guard import is_in_place
from workbench.tracing.inputs import has_values
from workbench.tracing.precision import TF32, coarser

_MOST_SOURCES = 32  # the latest ones; a long loop that adds into one tensor would otherwise gather them all
_ENDS_A_MASK = frozenset({"softmax", "exp", "sigmoid", "scaled_dot_product_attention", "multi_head_attention_forward"})


@dataclass(slots=True)
class Origin:
    """How a tensor came to be. It holds no values."""

    shape: Shape
    operation: str = ""  # that made it
    operands: Sequence["Origin"] = ()
    label: str = ""  # where it has a name: "`pool2`", "the input"
    is_held: bool = False  # a parameter or a buffer
    sources: tuple[int, ...] = ()  # the nearest recorded outputs that it was computed from
    is_masked: bool = False  # it may hold a -Inf that was put there on purpose


class Raised(NamedTuple):
    """An operation that raised, with what it was given."""

    error: Exception
    operation: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class Origins(TorchFunctionMode):
    """While it is entered, every tensor that a torch function returns gets an `Origin`."""

    def __init__(self) -> None:
        super().__init__()
        self.raised: Raised | None = None  # the last one, since a model may catch an error and go on
        self.precision = ""
        self.has_dropout = False
        self._dtypes: set[Any] = set()
        self._known: dict[int, tuple[weakref.ref[Any], Origin]] = {}

    def of(self, tensor: Any) -> Origin:
        known = self._known.get(id(tensor))
        return known[1] if known and known[0]() is tensor else Origin(shape_of(tensor))

    def set(self, tensor: Any, origin: Origin) -> None:
        self._known[id(tensor)] = weakref.ref(tensor), origin

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.raised = Raised(error, _name_of(func), args, kwargs)
            raise
        if isinstance(result, torch.Tensor):
            self._note(_name_of(func), args, kwargs, (result,))
        elif type(result) is not torch.Size and isinstance(result, tuple | list):
            self._note(_name_of(func), args, kwargs, result)
        elif result is None and _name_of(func) == "__setitem__":
            self._note("__setitem__", args, kwargs, args[:1])
        return result

    def _note(self, operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], results: Sequence[Any]) -> None:
        if not results or not isinstance(results[0], torch.Tensor):
            return
        if args and results[0] is args[0] and not (is_in_place(operation) or kwargs.get("inplace")):
            return  # it had nothing to do, like contiguous() on a contiguous tensor
        with torch._C.DisableTorchFunction():
            operands, is_masked = [], False
            for value in flattened(args, kwargs):
                if isinstance(value, torch.Tensor):
                    operands.append(self.of(value))
                    is_masked |= operands[-1].is_masked
                elif isinstance(value, float) and value == -inf:
                    is_masked = True
            sources = _joined([operand.sources for operand in operands if operand.sources])
            is_masked &= operation not in _ENDS_A_MASK
            is_masked |= operation in ("log", "log_") and is_bare_mask(results[0])  # as in scores + allowed.log()
            self.has_dropout |= "dropout" in operation and bool(kwargs.get("training") and kwargs.get("p"))
            for result in results:
                if isinstance(result, torch.Tensor):
                    self.set(result, Origin(shape_of(result), operation, operands, "", False, sources, is_masked))
                    self.note_precision(result, operation)

    def note_precision(self, tensor: Any, operation: str = "") -> None:
        if tensor.dtype not in self._dtypes:
            self._dtypes.add(tensor.dtype)
            self.precision = coarser(self.precision, dtype_name(tensor))
        if tensor.is_cuda and tensor.dtype == torch.float32 and tf32.may_be_used(operation, tensor.device):
            self.precision = coarser(self.precision, TF32)


def is_bare_mask(tensor: Any) -> bool:
    """Whether a tensor has zeros, and otherwise only -Inf."""
    return has_values(tensor) and bool((tensor == 0).any() and ((tensor == 0) | (tensor == -inf)).all())


def flattened(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Any]:
    """An operation's arguments, with lists such as that of `cat` opened."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, tuple | list):
            yield from value
        else:
            yield value


def shape_of(tensor: Any) -> Shape:
    return () if tensor.is_nested or torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _name_of(func: Any) -> str:
    name: str = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name  # a property, such as .T


def _joined(groups: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    if len(groups) < 2:
        return groups[0] if groups else ()
    return tuple(sorted({source for group in groups for source in group})[-_MOST_SOURCES:])
