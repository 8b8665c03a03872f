"""Running a user's model, and leaving it as it was found."""

import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import cache, lru_cache, partial
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from workbench.tracing.inputs import has_values, tensors_in
from workbench.tracing.ranges import CheckedOnGpus

_IN_PLACE_OPERATORS = frozenset(
    f"__{name}__"
    for name in "setitem iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift irshift".split()  # noqa: SIM905
)


@contextmanager
def left_as_found(*models: Any) -> Iterator[None]:
    """Whatever happens inside, these are put back: the models' weights, buffers, gradients, hooks, mode and other
    attributes, and the random state of torch, NumPy and Python. Compiled models run eagerly, so that hooks fire.

    A matrix is copied only when a torch call is about to write to it, so a large model costs no memory. A write that
    goes round torch's Python functions, as through a NumPy view, is undone only in vectors and scalars.
    """
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    attributes = _Attributes(modules)
    tensors = attributes.tensors
    states = [_TensorState.of(tensor) for tensor in tensors.values() if not torch.nn.parameter.is_lazy(tensor)]
    values = _SavedValues([state.data for state in states if has_values(state.data)])
    with ExitStack() as stack:
        stack.enter_context(_same_random_state({state.data.device for state in states}))
        stack.callback(_restore, attributes, states, values)
        if "torch._dynamo" in sys.modules:  # it is slow to import, and nothing is compiled without it
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if torch.cuda.is_initialized():
            stack.enter_context(CheckedOnGpus())
        stack.enter_context(values)
        yield


def own_tensors(module: Any) -> dict[str, Any]:
    """A module's parameters, buffers and plain tensor attributes, without those of its children."""
    held = (*module._parameters.items(), *module._buffers.items(), *vars(module).items())
    return {name: value for name, value in held if isinstance(value, torch.Tensor)}


@contextmanager
def _same_random_state(devices: set[Any]) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
    try:
        with torch.random.fork_rng(accelerators, device_type=accelerators[0].type if accelerators else "cpu"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Attributes:
    """The modules' attributes: the contents of their dicts, lists and sets, which hold tensors and hooks among much
    else, and the states of their own random generators."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self.tensors: dict[int, Any] = {}  # by id
        self._empty: list[Any] = []  # most are, since a module has a dozen dicts for hooks
        self._contents: dict[int, tuple[Any, Any]] = {}  # each container with a shallow copy, by id
        self._resets: list[Callable[[], Any]] = []
        waiting = [vars(module) for module in modules]
        while waiting:
            container = waiting.pop()
            if id(container) in self._contents:
                continue
            is_dict = isinstance(container, dict)
            self._contents[id(container)] = container, dict(container) if is_dict else list(container)
            for value in container.values() if is_dict else container:
                cls: type = type(value)
                kind = _kind_of(cls)
                if kind is _Kind.CONTAINER:
                    (waiting if value else self._empty).append(value)
                elif kind is _Kind.TENSOR:
                    self.tensors[id(value)] = value
                elif kind is _Kind.GENERATOR:
                    self._resets.append(_reset_of(value))

    def restore(self) -> None:
        for reset in self._resets:
            reset()
        for container in filter(None, self._empty):
            container.clear()
        for container, items in self._contents.values():
            if isinstance(container, dict):
                if not _holds_exactly(container, items):
                    container.clear()
                    for key, value in items.items():
                        container[key] = value
            elif not _are_identical(container, items):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)


class _Kind(Enum):
    CONTAINER, TENSOR, GENERATOR, OTHER = range(4)


@lru_cache(maxsize=1024)  # isinstance is slow for tensors, and a model has tens of thousands of attributes
def _kind_of(cls: type) -> _Kind:
    if issubclass(cls, dict | list | set | deque | tuple):
        return _Kind.CONTAINER
    if issubclass(cls, torch.Tensor):
        return _Kind.TENSOR
    if cls in (torch.Generator, random.Random, np.random.RandomState, np.random.Generator):
        return _Kind.GENERATOR
    return _Kind.OTHER


def _reset_of(generator: Any) -> Callable[[], Any]:
    """What puts a random generator back to its present state."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    return partial(generator.set_state, generator.get_state())


def _holds_exactly(container: dict[Any, Any], items: dict[Any, Any]) -> bool:
    return _are_identical(container, items) and _are_identical(container.values(), items.values())


def _are_identical(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


class _TensorState(NamedTuple):
    tensor: Any
    data: Any  # the same memory, whatever is later assigned to tensor.data
    grad: Any
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Any) -> "_TensorState":
        return cls(tensor, tensor.data, tensor.grad if tensor.is_leaf else None, tensor.requires_grad)

    def restore(self) -> None:
        tensor = self.tensor
        if has_values(self.data) and (tensor.data_ptr(), tensor.shape) != (self.data.data_ptr(), self.data.shape):
            tensor.data = self.data
        if tensor.is_leaf and tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if tensor.is_leaf and tensor.grad is not self.grad:
            tensor.grad = self.grad


class _SavedValues(TorchFunctionMode):
    """Copies of the tensors that a run may have written to."""

    def __init__(self, tensors: Sequence[Any]) -> None:
        super().__init__()
        self._copies: list[tuple[Any, Any]] = []
        self._not_copied: dict[int, list[Any]] = {}  # by the address of their storage
        for tensor in tensors:
            if tensor.ndim < 2:  # running statistics are updated inside calls that do not look like writes
                self._copies.append((tensor, tensor.clone()))
            else:
                self._not_copied.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if is_in_place(name) or kwargs.get("inplace"):
            self._copy(args[0] if args else kwargs)
        elif "out" in kwargs:
            self._copy(kwargs["out"])
        elif kwargs.get("max_norm") is not None:  # an embedding rescales the rows that it looks up
            self._copy(args)
        return func(*args, **kwargs)

    def _copy(self, written: Any) -> None:
        for _, target in tensors_in(written):
            if has_values(target):
                for tensor in self._not_copied.pop(target.untyped_storage().data_ptr(), ()):
                    self._copies.append((tensor, tensor.clone()))

    def restore(self) -> None:
        with torch.inference_mode():  # where any tensor may be written to
            for tensor, saved in reversed(self._copies):
                if not torch.equal(tensor, saved):
                    # An expanded tensor refuses a write, so take one entry of each axis that repeats.
                    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
                    tensor[distinct].copy_(saved[distinct])


@cache
def is_in_place(name: str) -> bool:
    """Whether the torch function of this name writes to its first argument."""
    name = name.partition(".")[0]  # torch.ops names its overloads: add_.Tensor
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__") and name != "requires_grad_")


def _restore(attributes: _Attributes, states: Sequence[_TensorState], values: _SavedValues) -> None:
    values.restore()
    for state in states:
        state.restore()
    attributes.restore()
