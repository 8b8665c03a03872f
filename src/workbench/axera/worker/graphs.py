"""The one interface of a compiled model, which the CPU's layers have too."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Event = dict[str, Any]
Kind = Literal["argument", "context", "device", "exists", "missing", "protocol"]
MASKED = -65536.0  # what a mask holds where a position is hidden


def last_event(events: Iterable[Event]) -> Event:
    """Run a stream to its end, and give what it said last."""
    return next(iter(deque(events, maxlen=1)), {})


class Refusal(Exception):
    """A request that cannot be met. The host raises the `WorkbenchError` that `kind` stands for."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Port(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Group(NamedTuple):
    """One set of shapes that a model was compiled for."""

    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Graph(Protocol):
    name: str
    groups: list[Group]

    def run(self, feed: Mapping[str, Array], group: int) -> dict[str, Array]: ...


def dtype_named(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)
