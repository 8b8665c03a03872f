"""The numbers that this package's calls take, and the range of each."""

import math
from numbers import Integral, Real
from typing import Any

from workbench.core.errors import ArgumentError

# A type, the least and greatest value, and the same in words.
_Range = tuple[Any, float, float, str]
_COUNT: _Range = Integral, 1, 2**31, "a whole number from 1 up"
_WHOLE: _Range = Integral, 0, math.inf, "a whole number from 0 up"
_AMOUNT: _Range = Real, 0, math.inf, "a number from 0 up"
_RANGES: dict[str, _Range] = {
    **dict.fromkeys(("max_new_tokens", "context", "chunk", "prefill", "parallel", "runs"), _COUNT),
    **dict.fromkeys(("top_k", "seed", "new_tokens", "card", "warmup"), _WHOLE),
    **dict.fromkeys(("tolerance", "memory"), _AMOUNT),
    "group": (Integral, -math.inf, math.inf, "a whole number"),  # the worker knows which a model has
    "temperature": (Real, 0, 1e30, "a number from 0 up"),
    "top_p": (Real, math.ulp(0), 1, "above 0 and at most 1"),
    "repetition_penalty": (Real, 1e-6, 1e6, "a number above 0"),
    "timeout": (Real, math.ulp(0), math.inf, "a number of seconds above 0"),
}


def checked(name: str, value: Any) -> Any:
    """The value as a plain int or float, which JSON can carry."""
    kind, least, greatest, words = _RANGES[name]
    if not isinstance(value, kind) or not least <= value <= greatest:
        raise ArgumentError(f"{name} must be {words}, not {value!r:.60}.")
    return int(value) if kind is Integral else float(value)


def optional(name: str, value: Any) -> Any:
    return None if value is None else checked(name, value)
