"""Watching a forward pass for each use of a weight."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import isclose, prod
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from workbench.tracing.guard import is_in_place
from workbench.tracing.inputs import argument, tensors_in
from workbench.tracing.porting.notes import Note, notes_on, soft_cap
from workbench.tracing.porting.uses import (
    PRODUCTS,
    Attention,
    Kind,
    Role,
    Use,
    block_of,
    interpret,
    is_vector,
    member,
)

_READS_ONLY_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_ROTATIONS = frozenset({"neg", "sub", "view_as_complex", "complex"})
_LAYERS = frozenset({"linear", "layer_norm", "rms_norm"})
_RECENT_GROUPS = 8

# Called before each use, with the activation. It may give the weights other values, and then returns True.
Listener = Callable[[Use, Any], bool]


class _Derived(NamedTuple):
    """A tensor that was made from weights alone, such as `weight.T` or `1 + weight`, and how to make it again."""

    tensor: Any  # held, so that its id stays its own
    origins: Mapping[str, Any]
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    position: int  # among the call's results


class _Group(NamedTuple):
    signature: tuple[Any, ...]
    total: float
    uses: list[Use]


class Watcher(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Any], listener: Listener | None = None) -> None:
        super().__init__()
        self.uses: list[Use] = []
        self.notes: list[Note] = []  # since the last use
        self.blind_attention: Use | None = None  # the use before an attention in which q and k had no effect
        self.reworked: set[str] = set()  # the weights of which the model takes views or copies
        self._listener = listener
        self._weights = {id(tensor): {name: tensor} for name, tensor in weights.items()}
        self._derived: dict[int, _Derived] = {}
        self._latest: list[Note] = []  # on the last operation
        self._groups: list[_Group] = []  # since the last attention
        self._last_result: Any = None  # of the last use, to which a bias may yet be added
        self._has_refilled = self._rotates = self._awaits_values = False
        self._head_size = 0  # of the last product of two activations

    def _origins(self, value: Any) -> Mapping[str, Any]:
        if derived := self._derived.get(id(value)):
            return derived.origins
        return self._weights.get(id(value), {})

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, operation = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if operation == "multi_head_attention_forward":
            with self:
                return _opened(func)(*args, **kwargs)
        tensors = _tensors(args[:1] if operation in _READS_ONLY_FIRST else [*args, *kwargs.values()])
        held = [tensor for tensor in tensors if self._origins(tensor)]
        if not held or operation.startswith("new_") or operation.endswith("_like"):
            self._observe(operation, args, kwargs, tensors)
            return func(*args, **kwargs)
        if len(held) == len(tensors) > 1 and operation in _LAYERS:
            # A learned query goes through a layer as any activation does.
            return self._use(func, operation, (self._use(torch.clone, "clone", args[:1], {}), *args[1:]), kwargs)
        if len(held) == len(tensors):
            return self._derive(func, args, kwargs, held)
        if is_in_place(func.__name__) and id(args[0]) in self._derived:
            return self._use_in_place(func, operation, args, kwargs)
        return self._use(func, operation, args, kwargs)

    def _derive(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], held: Sequence[Any]) -> Any:
        result = func(*args, **kwargs)
        origins = {name: whole for tensor in held for name, whole in self._origins(tensor).items()}
        for position, (_, tensor) in enumerate(tensors_in(result)):
            if not self._origins(tensor):
                self.reworked.update(origins)
                self._derived[id(tensor)] = _Derived(tensor, origins, func, args, kwargs, position)
        return result

    def _current(self, value: Any) -> Any:
        """An argument, made again from the values that its weights have now."""
        if type(value) in (tuple, list):
            return type(value)(map(self._current, value))
        if type(value) is dict:
            return {key: self._current(item) for key, item in value.items()}
        if not self._has_refilled or not (derived := self._derived.get(id(value))):
            return value
        result = derived.function(*self._current(derived.args), **self._current(derived.kwargs))
        tensor = list(tensors_in(result))[derived.position][1]
        if not self._origins(tensor):
            self._derived[id(tensor)] = derived._replace(tensor=tensor)
        return tensor

    def _use(self, func: Any, operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with torch._C.DisableTorchFunction():
            args, kwargs = self._current((args, kwargs))
            tensors = _tensors([*args, *kwargs.values()])
            if not self._joins_last_use(operation, tensors):
                use, values = interpret(operation, args, kwargs, tensors, self._origins)
                own_notes = [] if use.kind is Kind.OTHER else list(notes_on(operation, args, kwargs))
                # A norm's settings shape what its weight acts on, and a convolution's shape the next input.
                is_norm = use.kind is Kind.NORM
                use.notes, self.notes = (self.notes + own_notes, []) if is_norm else (self.notes, own_notes)
                if use.kind is Kind.MATRIX:
                    self._find_siblings(use, values)
                self.uses.append(use)
                if self._listener and self._listener(use, values):
                    self._has_refilled = True
                    args, kwargs = self._current((args, kwargs))
        self._last_result = func(*args, **kwargs)
        return self._last_result

    def _use_in_place(self, func: Any, operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """As in `x = table[:n].clone(); x += y`, where the caller goes on with the tensor that it holds."""
        written, results = args[0], []

        def on_a_copy(first: Any, *others: Any, **keywords: Any) -> None:
            results.append(func(written.copy_(first), *others, **keywords))

        self._use(on_a_copy, operation, args, kwargs)
        del self._derived[id(written)]
        return results[0]

    def _joins_last_use(self, operation: str, tensors: Sequence[Any]) -> bool:
        """Take the `+ b` of `x @ w + b` as the bias that a fused call would have been given."""
        others = [tensor for tensor in tensors if tensor is not self._last_result]
        if operation not in ("add", "radd", "iadd") or len(others) != 1 or not is_vector(others[0], self._origins):
            return False
        last, bias = self.uses[-1], others[0]
        if last.matrix and not last.bias and bias.numel() == last.shape[0]:
            last.bias = block_of(bias, (bias.numel(),), self._origins)
            return last.bias is not None
        if last.kind is Kind.NORM and [each.role for each in last.members] == [Role.SCALE]:
            last.members.append(member(bias, Role.BIAS, self._origins))
            return True
        return False

    def _find_siblings(self, use: Use, values: Any) -> None:
        extremes = [end.item() for end in values.aminmax()] if values.numel() and not values.is_complex() else []
        signature = (prod(use.shape[1:]), values.numel(), *extremes)
        total = torch.linalg.vector_norm(values).item()
        same = (group for group in self._groups[-_RECENT_GROUPS:] if group.signature == signature)
        group = next((group for group in same if isclose(group.total, total, rel_tol=1e-6)), None)
        if group is None:
            self._groups.append(group := _Group(signature, total, []))
            self._rotates, self._head_size = False, 0
        group.uses.append(use)
        use.siblings = group.uses

    def _observe(self, operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Any]) -> None:
        """An operation on activations."""
        if not tensors:
            return
        if operation != "get":  # reading a shape or a dtype computes nothing
            self._latest = [*soft_cap(operation, self._latest), *notes_on(operation, args or tensors, kwargs)]
            self.notes += self._latest
        if operation in _ROTATIONS:
            self._rotates = True
        elif operation == "scaled_dot_product_attention":
            self._attend(tensors[0].shape[-1], _has_one_row(argument(args, kwargs, 2, "value")))
        elif operation in PRODUCTS:
            if self._awaits_values and operation != "einsum" and _has_one_row(tensors[-1]):
                self.blind_attention = self.blind_attention or self.uses[-1]
            self._awaits_values = False
            self._head_size = tensors[1 if operation == "baddbmm" else 0].shape[-1]
        elif operation == "softmax" and self._head_size and self.uses:
            axis = argument(args, kwargs, 1, "dim")
            self._attend(self._head_size, tensors[0].shape[-1 if axis is None else axis] == 1)
            self._awaits_values = True

    def _attend(self, head_size: int, is_blind: bool) -> None:
        if self._groups:
            first = self._groups[-1].uses[0]
            for use in reversed(self.uses):
                use.attention = Attention(head_size, self._rotates)
                if use is first:
                    break
            if is_blind:
                self.blind_attention = self.blind_attention or first
        self._groups, self._head_size = [], 0


def _tensors(values: Sequence[Any]) -> list[Any]:
    """The tensors among a call's arguments. It is quicker than `tensors_in`, and runs for every call."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (tuple, list):
            found += [item for item in value if isinstance(item, torch.Tensor)]
    return found


def _has_one_row(values: Any) -> bool:
    """Whether attention has nothing to choose between, since every position offers the same values."""
    return values.ndim > 1 and bool(torch.allclose(values, values[..., :1, :], rtol=1e-4, atol=1e-6))


@cache
def _opened(function: Any) -> Any:
    """A copy of one of torch's Python functions that shows a mode the calls inside it, and not itself as one call."""
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
