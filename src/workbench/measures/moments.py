"""The statistics of some values, in a form that can be merged with those of other values."""

import math
from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """All but the last two fields are of the finite values alone."""

    finite: int
    mean: float
    std: float
    min: float  # an exact int for 64-bit integers that float64 would round
    max: float
    zeros: int
    nans: int
    infs: int


MOMENTS = np.dtype(list(Moments.__annotations__.items()))  # the same fields, for arrays that kernels fill


def merge_moments(a: Moments, b: Moments) -> Moments:
    """The moments of two sets of values together; kernels compile it too. Nothing is squared, so nothing overflows."""
    zeros, nans, infs = a.zeros + b.zeros, a.nans + b.nans, a.infs + b.infs
    if not (a.finite and b.finite):
        kept = a if a.finite else b
        return Moments(kept.finite, kept.mean, kept.std, kept.min, kept.max, zeros, nans, infs)
    finite = a.finite + b.finite
    share_a, share_b = a.finite / finite, b.finite / finite
    half_gap = b.mean / 2 - a.mean / 2  # the whole gap could overflow
    mean = a.mean + half_gap * share_b + half_gap * share_b
    root_a, root_b = math.sqrt(share_a), math.sqrt(share_b)
    std = math.hypot(math.hypot(a.std * root_a, b.std * root_b), half_gap * (2 * root_a * root_b))
    return Moments(finite, mean, std, min(a.min, b.min), max(a.max, b.max), zeros, nans, infs)
