"""Counting for histograms, on flat blocks."""

import numpy as np

from workbench.core.dtypes import Array
from workbench.core.simd import kernel


@kernel
def count_codes(codes: Array, counts: Array) -> None:
    for i in range(codes.size):
        counts[codes[i]] += 1


@kernel
def count_bins(data: Array, edges: Array, counts: Array) -> None:
    """As `numpy.histogram`: a bin holds its left edge, and the last one its right edge too."""
    last = counts.size - 1
    low, high = edges[0], edges[last + 1]
    scale = counts.size / (high / 2 - low / 2)  # halves, since the span of float64 values can overflow
    for i in range(data.size):
        value = np.float64(data[i])
        if low <= value <= high:
            guess = (value / 2 - low / 2) * scale
            at = int(guess) if guess < last else last
            while value < edges[at]:
                at -= 1
            while at < last and value >= edges[at + 1]:
                at += 1
            counts[at] += 1
