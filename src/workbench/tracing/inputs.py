"""What a model is called with, and the tensors inside whatever it takes or returns."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from workbench.core.errors import ArgumentError

Keys = tuple[str, ...]  # the way to a tensor inside nested tuples, mappings and dataclasses
_DEEPEST = 8  # levels of nesting; it also ends a container that holds itself


class Arguments(NamedTuple):
    """Call a model with `model(*arguments.positional, **arguments.keywords)`."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    def copy(self) -> "Arguments":
        """Arguments for one run. A model may write to its input, or add to a key/value cache that it is given."""
        copies: dict[int, Any] = {}
        return Arguments(_copied(self.positional, copies), _copied(self.keywords, copies))


def as_arguments(inputs: Any) -> Arguments:
    """A tuple is the arguments, a mapping (such as a tokenizer's result) the keywords, and all else one argument."""
    if isinstance(inputs, np.ndarray):
        raise ArgumentError("A torch model takes tensors, and this input is a NumPy array. Use torch.from_numpy().")
    if isinstance(inputs, Mapping):
        if odd := [key for key in inputs if not isinstance(key, str)]:
            raise ArgumentError(
                f"A mapping of inputs gives keywords, and {odd[0]!r:.60} is not a string. "
                "To pass the mapping as one argument, put it in a tuple: (inputs,)."
            )
        return Arguments((), dict(inputs))
    return Arguments(inputs if type(inputs) is tuple else (inputs,), {})


def _copied(value: Any, copies: dict[int, Any]) -> Any:
    """One tensor that is given twice stays one tensor, since attention modules test `query is key`."""
    if isinstance(value, torch.Tensor):
        if id(value) not in copies:
            copies[id(value)] = value.detach().clone()
        return copies[id(value)]
    if type(value) in (tuple, list):
        return type(value)(_copied(item, copies) for item in value)
    if type(value) is dict:
        return {key: _copied(item, copies) for key, item in value.items()}
    if isinstance(value, torch.nn.Module):
        return value
    try:
        with _CopyWithoutGraph():
            return copy.deepcopy(value)
    except (TypeError, RuntimeError, copy.Error):  # it holds a lock or a file
        return value


class _CopyWithoutGraph(TorchFunctionMode):
    """`deepcopy` refuses a tensor that has a graph, as those in a cache from an ordinary call have."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], position: int, name: str, default: Any = None) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def tensors_in(value: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Each tensor in a value, with the keys that lead to it. Other objects, such as caches, are not looked into."""
    if isinstance(value, torch.Tensor):
        yield keys, value
    elif len(keys) < _DEEPEST:
        for key, item in _items(value):
            yield from tensors_in(item, (*keys, str(key)))


def _items(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return ()


def has_values(tensor: Any) -> bool:
    """Whether a tensor is a plain block of numbers in memory, which can be copied and computed with."""
    return not (
        torch.nn.parameter.is_lazy(tensor)
        or tensor.is_meta
        or tensor.is_nested
        or tensor.is_quantized
        or tensor.layout != torch.strided
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or hasattr(tensor, "__tensor_flatten__")  # a wrapper around other tensors, such as a DTensor
    )
