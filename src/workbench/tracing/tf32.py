"""Whether a GPU computes float32 in TF32, which has only float16's digits. cuDNN's layers do so by default.

torch has an older and a newer set of switches, and the older refuse to be read once the newer were used.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from workbench.tracing.precision import TF32

_CUDNN_LAYERS = {  # by the name of the operation
    **{f"conv{kind}{axes}d": "conv" for kind in ("", "_transpose") for axes in (1, 2, 3)},
    **dict.fromkeys(["lstm", "gru", "rnn_tanh", "rnn_relu"], "rnn"),
}


class _Switch(NamedTuple):
    is_on: bool
    turn_off: Callable[[], None]
    turn_on: Callable[[], None]


def _attribute(owner: Any, name: str, on: object, off: object) -> _Switch:
    return _Switch(getattr(owner, name) == on, partial(setattr, owner, name, off), partial(setattr, owner, name, on))


def _products() -> _Switch:
    try:
        level, set_level = torch.get_float32_matmul_precision(), torch.set_float32_matmul_precision
    except RuntimeError:
        return _attribute(torch.backends.cuda.matmul, "fp32_precision", TF32, "ieee")
    return _Switch(level != "highest", partial(set_level, "highest"), partial(set_level, level))


def _cudnn(layers: str) -> _Switch:
    try:
        return _attribute(torch.backends.cudnn, "allow_tf32", True, False)
    except RuntimeError:
        return _attribute(getattr(torch.backends.cudnn, layers), "fp32_precision", TF32, "ieee")


def may_be_used(operation: str, device: Any) -> bool:
    """Where products may use it, any operation is taken to hold one."""
    layers = _CUDNN_LAYERS.get(operation)
    return (_products().is_on or (layers is not None and _cudnn(layers).is_on)) and _is_supported(device)


@cache
def _is_supported(device: Any) -> bool:
    return bool(torch.cuda.get_device_capability(device) >= (8, 0))


@contextmanager
def turned_off() -> Iterator[None]:
    with ExitStack() as stack:
        for switch in (_products(), _cudnn("conv"), _cudnn("rnn")):
            if switch.is_on:
                switch.turn_off()
                stack.callback(switch.turn_on)
        yield
