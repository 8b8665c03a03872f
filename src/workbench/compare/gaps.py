"""How far apart some values are, in a form that can be merged with that of other values."""

import math
from typing import NamedTuple

import numpy as np


class Gaps(NamedTuple):
    """How far some values b are from their partners a."""

    differing: float  # a count; NaN for tensors that were not compared
    max_abs: float
    norm_a: float
    norm_b: float
    norm_gap: float  # of b - a
    cosine: float


GAPS = np.dtype(list(Gaps.__annotations__.items()))  # the same fields, for arrays that kernels fill


class Tolerance(NamedTuple):
    """Two values count as equal when |b - a| <= atol + rtol * |a|."""

    atol: float = 0.0
    rtol: float = 0.0


def merge_gaps(first: Gaps, second: Gaps) -> Gaps:
    """The gaps of two sets of values together. Kernels compile it too."""
    norm_a, norm_b = math.hypot(first.norm_a, second.norm_a), math.hypot(first.norm_b, second.norm_b)
    cosine = 0.0
    if norm_a and norm_b:
        for part in (first, second):
            cosine += part.cosine * (part.norm_a / norm_a) * (part.norm_b / norm_b)
    differing, max_abs = first.differing + second.differing, max(first.max_abs, second.max_abs)
    return Gaps(differing, max_abs, norm_a, norm_b, math.hypot(first.norm_gap, second.norm_gap), cosine)
