"""What the operations between two uses of weights say about an architecture."""

from collections.abc import Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import torch

from workbench.tracing.inputs import argument


class Topic(StrEnum):
    EPSILON = "epsilon"
    LIMIT = "clamp"
    ACTIVATION = "activation"
    SCALE = "scale"
    SETTING = "setting"


class Note(NamedTuple):
    topic: Topic
    text: str


_ACTIVATIONS = frozenset(
    {"relu", "relu6", "leaky_relu", "gelu", "silu", "elu", "selu", "celu", "mish", "hardswish", "hardsigmoid"}
    | {"softplus", "tanh", "sigmoid", "erf", "hardtanh"}
)
_EPSILON_AT = {"layer_norm": 4, "rms_norm": 3, "group_norm": 4, "batch_norm": 7, "instance_norm": 7}
_LARGEST_EPSILON = 2e-3
_CONVOLUTION = ("stride", "padding", "dilation", "groups")


def _numbers(values: Sequence[Any]) -> list[float]:
    """Plain numbers, and scalars that are held as tensors."""
    scalars = [value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value for value in values]
    return [value for value in scalars if type(value) in (int, float)]


def _is_activation(value: Any) -> bool:
    """Not a range of positions or of frequencies, which every implementation works out in its own way."""
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim > 1


def _setting(name: str, value: Any) -> Note:
    if isinstance(value, tuple | list) and len(set(value)) == 1:
        value = value[0]
    return Note(Topic.SETTING, f"{name}={value}")


def notes_on(operation: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Note]:
    """`operation` is a torch function's name without underscores around it."""
    if operation in _EPSILON_AT:
        epsilon = argument(args, kwargs, _EPSILON_AT[operation], "eps", 1e-5)
        if operation == "layer_norm" or operation == "rms_norm":
            yield Note(Topic.SETTING, operation)
        if isinstance(epsilon, float) or (epsilon is None and (epsilon := torch.finfo(args[0].dtype).eps)):
            yield Note(Topic.EPSILON, f"{epsilon:.4g}")
    elif operation in ("add", "radd", "iadd"):
        yield from (Note(Topic.EPSILON, f"{n:.4g}") for n in _numbers(args) if 0 < n <= _LARGEST_EPSILON)
    elif operation in ("mul", "rmul", "imul") and _is_activation(args[0]):
        yield from (Note(Topic.SCALE, f"{n:.4g}") for n in _numbers(args) if isinstance(n, float) and n != 1)
    elif operation in ("div", "truediv", "itruediv") and _is_activation(args[0]):
        yield from (Note(Topic.SCALE, f"{1 / n:.4g}") for n in _numbers(args[1:]) if n not in (0, 1))
    elif operation in ("clamp", "clip", "clamp_max", "clamp_min", "hardtanh") and args[0].is_floating_point():
        bounds = _numbers([*args[1:], *kwargs.values()])
        if operation == "hardtanh":
            yield Note(Topic.ACTIVATION, "relu6" if bounds == [0, 6] else operation)
        # Small bounds show in any pass, and huge ones only keep float16 finite.
        yield from (Note(Topic.LIMIT, f"{n:.4g}") for n in bounds if 3 < abs(n) < 1e4)
    elif operation in _ACTIVATIONS:
        if operation == "gelu" and kwargs.get("approximate") == "tanh":
            operation = "gelu (tanh approximation)"
        elif operation == "leaky_relu":
            operation = f"leaky_relu ({argument(args, kwargs, 1, 'negative_slope', 0.01):g})"
        elif operation in ("relu6", "hardswish", "hardsigmoid"):
            yield Note(Topic.LIMIT, "6")
        yield Note(Topic.ACTIVATION, operation)
    elif operation == "scaled_dot_product_attention":
        yield from _on_attention(args, kwargs)
    elif operation in ("conv1d", "conv2d", "conv3d"):
        for at, name in enumerate(_CONVOLUTION):
            yield _setting(name, argument(args, kwargs, 3 + at, name, 0 if name == "padding" else 1))
    elif "pool" in operation:
        yield Note(Topic.SETTING, operation)


def _on_attention(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Iterator[Note]:
    head_size = argument(args, kwargs, 0, "query").shape[-1]
    yield Note(Topic.SCALE, f"{kwargs.get('scale') or head_size**-0.5:.4g}")
    yield _setting("head size", head_size)
    if argument(args, kwargs, 5, "is_causal") or argument(args, kwargs, 3, "attn_mask") is not None:
        yield Note(Topic.SETTING, "an attention mask")


def soft_cap(operation: str, before: Sequence[Note]) -> list[Note]:
    """The limit in `limit * tanh(x / limit)`, given the notes on the operation before this one."""
    limits = [1 / float(scale) for scale in about(Topic.SCALE, before) if 0 < float(scale) < 0.3]
    return [Note(Topic.LIMIT, f"{limit:.3g} (soft)") for limit in limits if operation == "tanh"]


def about(topic: Topic, notes: Sequence[Note]) -> list[str]:
    return list(dict.fromkeys(note.text for note in notes if note.topic is topic))


def contradict(source: Sequence[Note], target: Sequence[Note]) -> bool:
    """Whether the two differ in a way that values may not show: an epsilon, or ReLU6 where nothing exceeds 6."""
    ours, theirs = set(about(Topic.EPSILON, source)), set(about(Topic.EPSILON, target))
    activations = sorted(about(Topic.ACTIVATION, notes) for notes in (source, target))
    return not (ours <= theirs or theirs <= ours) or activations == [["relu"], ["relu6"]]
