"""What one torch call does with a model's weights."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from workbench.core.tiles import Shape
from workbench.tracing.fingerprints import Fingerprint, fingerprint
from workbench.tracing.inputs import argument
from workbench.tracing.porting.notes import Note

PRODUCTS = frozenset({"matmul", "rmatmul", "mm", "bmm", "baddbmm", "einsum"})


class Kind(Enum):
    MATRIX = auto()  # a linear layer or a convolution
    NORM = auto()  # vectors that scale and shift the input
    OTHER = auto()  # tables and tokens, which implementations add up in different orders


class Role(Enum):
    SCALE = auto()
    BIAS = auto()
    MEAN = auto()
    VARIANCE = auto()
    OTHER = auto()


class Block(NamedTuple):
    """A run of one tensor's values: all of them, one expert of a stack, or the q rows of a fused matrix."""

    name: str
    start: int
    shape: Shape  # as it lies in memory

    @property
    def stop(self) -> int:
        return self.start + prod(self.shape)


class Matrix(NamedTuple):
    block: Block
    is_transposed: bool  # stored as (inputs, outputs)

    @property
    def shape(self) -> Shape:
        """With the outputs first."""
        return self.block.shape[::-1] if self.is_transposed else self.block.shape


class Member(NamedTuple):
    name: str
    role: Role
    offset: float = 0.0  # what the model adds to it first, as a norm that stores its weight minus one does


class Attention(NamedTuple):
    head_size: int
    rotates: bool  # RoPE may have been applied


@dataclass(eq=False)
class Use:
    kind: Kind
    members: list[Member] = field(default_factory=list)  # none in a matrix's use
    matrix: Matrix | None = None
    bias: Block | None = None  # the matrix's
    input: Fingerprint | None = None
    top: float = 0.0  # the last value of the input's profile, which rules most partners out at a glance
    notes: list[Note] = field(default_factory=list)  # on what has happened since the use before
    siblings: list["Use"] = field(default_factory=list)  # the matrices that take this input, as q, k and v do
    attention: Attention | None = None  # that this leads straight into

    def measure(self, values: Any) -> None:
        self.input = fingerprint(values.detach().resolve_conj().cpu().numpy())
        self.top = float(self.input.profile[-1]) if self.input.profile.size else 0.0

    @property
    def blocks(self) -> list[Block]:
        return [block for block in (self.matrix.block, self.bias) if block] if self.matrix else []

    @property
    def names(self) -> list[str]:
        return [block.name for block in self.blocks] or [member.name for member in self.members]

    @property
    def module(self) -> str:
        return self.names[0].rpartition(".")[0] or self.names[0]

    @property
    def shape(self) -> Shape:
        assert self.matrix
        return self.matrix.shape


# For a tensor that was made from weights alone, those weights by name; nothing for an activation.
Origins = Callable[[Any], Mapping[str, Any]]


def interpret(
    operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Any], origins: Origins
) -> tuple[Use, Any]:
    """The use, and the activation that it acts on. That is the same however a norm or a linear layer is written."""
    activations = [tensor for tensor in tensors if not origins(tensor)]
    values = max(activations or tensors, key=lambda tensor: (tensor.is_floating_point(), tensor.numel()))
    if operands := _matrix_operands(operation, args, kwargs, origins):
        matrix, bias = _as_matrix(operands, origins), operands.bias
        block = None if bias is None else block_of(bias, (bias.numel(),), origins)
        if matrix and (block or bias is None):
            return Use(Kind.MATRIX, matrix=matrix, bias=block), values
    elif roles := _norm_operands(operation, args, kwargs, tensors, origins):
        members = [member(tensor, role, origins) for tensor, role in roles if origins(tensor)]
        if len(members) == sum(len(origins(tensor)) for tensor in tensors):
            return Use(Kind.NORM, members), _normalised(operation, args, kwargs, values)
    names = dict.fromkeys(name for tensor in tensors for name in origins(tensor))
    return Use(Kind.OTHER, [Member(name, Role.OTHER) for name in names]), values


class _Operands(NamedTuple):
    weight: Any
    has_outputs_last: bool
    bias: Any = None


def _einsum_weight(equation: str, operands: Sequence[Any], origins: Origins) -> _Operands | None:
    """Of two operands, the first that is a matrix of the model's, if exactly one of its axes is summed over."""
    subscripts, result = equation.replace(" ", "").split("->")
    for letters, operand in zip(subscripts.split(","), operands, strict=True):
        if len(operands) == 2 and origins(operand) and operand.ndim == len(letters) == 2:
            is_first_kept, is_last_kept = (letter in result for letter in letters)
            return _Operands(operand, has_outputs_last=is_last_kept) if is_first_kept != is_last_kept else None
    return None


def _matrix_operands(
    operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], origins: Origins
) -> _Operands | None:
    """The weight and bias of an operation that multiplies by a matrix; None for any other."""
    if operation in ("linear", "conv1d", "conv2d", "conv3d"):
        weight, bias = argument(args, kwargs, 1, "weight"), argument(args, kwargs, 2, "bias")
        return _Operands(weight, has_outputs_last=False, bias=bias)
    if operation == "addmm" and len(args) == 3:
        bias, _, weight = args
        if bias.ndim == 1:
            return _Operands(weight, has_outputs_last=True, bias=bias)
    if operation == "einsum" and isinstance(args[0], str) and "->" in args[0]:
        equation, *operands = args
        is_one_list = isinstance(operands[0], tuple | list)  # torch takes them either way
        return _einsum_weight(equation, operands[0] if is_one_list else operands, origins)
    if operation in PRODUCTS and len(args) == 2:
        left, right = args[::-1] if operation == "rmatmul" else args
        if origins(right) and right.ndim == 2:
            return _Operands(right, has_outputs_last=True)
        if origins(left) and left.ndim == 2:
            return _Operands(left, has_outputs_last=False)
    return None


def _as_matrix(operands: _Operands, origins: Origins) -> Matrix | None:
    weight = operands.weight
    if weight.ndim < 2:
        return None
    is_turned = weight.ndim == 2 and not weight.is_contiguous()  # as in x @ weight.T
    block = block_of(weight, tuple(weight.shape[::-1] if is_turned else weight.shape), origins)
    return block and Matrix(block, is_turned != operands.has_outputs_last)


def block_of(tensor: Any, shape: Shape, origins: Origins) -> Block | None:
    if len(origins(tensor)) != 1:
        return None
    ((name, whole),) = origins(tensor).items()
    if tensor.numel() == whole.numel():
        return Block(name, 0, shape)
    start, width = tensor.storage_offset() - whole.storage_offset(), prod(shape[1:])
    is_view = tensor.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()
    is_dense = tensor.is_contiguous() or (tensor.ndim == 2 and tensor.T.is_contiguous())
    is_whole_rows = is_dense and start % width == whole.numel() % width == 0
    return Block(name, start, shape) if is_view and is_whole_rows else None


def _norm_operands(
    operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], tensors: Sequence[Any], origins: Origins
) -> list[tuple[Any, Role]]:
    if operation in ("layer_norm", "rms_norm", "group_norm"):
        places = [(2, "weight", Role.SCALE), (3, "bias", Role.BIAS)]
    elif operation in ("batch_norm", "instance_norm"):
        places = [(3, "weight", Role.SCALE), (4, "bias", Role.BIAS)]
        places += [(1, "running_mean", Role.MEAN), (2, "running_var", Role.VARIANCE)]
    elif operation in ("mul", "rmul", "imul"):
        return [(tensor, Role.SCALE) for tensor in tensors if is_vector(tensor, origins)]
    else:
        return []
    return [(argument(args, kwargs, position, name), role) for position, name, role in places]


def is_vector(tensor: Any, origins: Origins) -> bool:
    """Whether it is made from one weight, which has one axis to speak of."""
    return [whole.squeeze().ndim for whole in origins(tensor).values()] == [1]


def member(tensor: Any, role: Role, origins: Origins) -> Member:
    name, whole = next(iter(origins(tensor).items()))
    if tensor is whole or tensor.numel() != whole.numel():
        return Member(name, role)
    shift = tensor.flatten() - whole.flatten()
    return Member(name, role, round(shift.mean().item(), 4) if shift.max() - shift.min() < 1e-5 else 0.0)


def _normalised(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any], values: Any) -> Any:
    """What a norm's weight multiplies, which is all that a norm written by hand shows."""
    if operation == "layer_norm" or operation == "group_norm":
        size = argument(args, kwargs, 1, "normalized_shape" if operation == "layer_norm" else "num_groups")
        return getattr(functional, operation)(values, size, eps=argument(args, kwargs, 4, "eps", 1e-5))
    if operation == "rms_norm":
        shape = argument(args, kwargs, 1, "normalized_shape")
        return torch.rms_norm(values, shape, eps=argument(args, kwargs, 3, "eps"))
    return values
