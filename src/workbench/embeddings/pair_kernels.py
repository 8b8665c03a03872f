"""Keeping each row's nearest rows, in a list that is sorted by cosine and then by id."""

import numpy as np

from workbench.core.simd import kernel, summing_kernel
from workbench.core.types import Array
from workbench.core.vectors import LANES, broadcast, load, minimum, reduce_max

_Side = tuple[Array, Array, Array, Array, Array, Array]  # values, ids, norms, floors, and the lists' ids and cosines


@summing_kernel
def _dot(values: Array, row: int, others: Array, other: int) -> float:
    total = 0.0
    for i in range(values.shape[1]):
        total += np.float64(values[row, i]) * np.float64(others[other, i])
    return total


@kernel
def _insert(ids: Array, cosines: Array, row: int, neighbour: int, cosine: float) -> None:
    """Put a neighbour into a row's list, if it beats the last."""
    place = length = ids.shape[1]
    while place > 0:
        ahead = cosines[row, place - 1]
        if ahead > cosine or (ahead == cosine and ids[row, place - 1] < neighbour):
            break
        if place < length:
            ids[row, place], cosines[row, place] = ids[row, place - 1], ahead
        place -= 1
    if place < length:
        ids[row, place], cosines[row, place] = neighbour, cosine


@kernel
def merge_lists(ids: Array, cosines: Array, more_ids: Array, more_cosines: Array) -> None:
    for row in range(len(ids)):
        for place in range(ids.shape[1]):
            if more_cosines[row, place] < cosines[row, -1]:
                break
            _insert(ids, cosines, row, more_ids[row, place], more_cosines[row, place])


@kernel
def offer_pairs(rough: Array, down: _Side, across: _Side, error_bound: float, is_mutual: bool) -> None:
    """Offer the pairs of a tile of float32 cosines to the lists of both their rows.

    A row's floor is a cosine that enough others are known to reach. The few pairs that might reach a floor are scored
    again in float64, so the result is that of a float64 search. A mutual search takes a pair only one way round.
    """
    values, ids, norms, floors, near_ids, near_cosines = down
    other_values, other_ids, other_norms, other_floors, other_near_ids, other_near_cosines = across
    for i in range(len(ids)):
        floor, count = floors[i], np.searchsorted(other_ids, ids[i]) if is_mutual else len(other_ids)
        for start in range(0, count, LANES):
            if start + LANES <= count:  # nearly always, a whole vector of pairs falls short
                lowest_floors = minimum(broadcast(floor), load(other_floors, start))
                if reduce_max(load(rough, i * rough.shape[1] + start) - lowest_floors) < -error_bound:
                    continue
            for j in range(start, min(start + LANES, count)):
                if rough[i, j] + error_bound < min(floor, other_floors[j]) or ids[i] == other_ids[j]:
                    continue
                cosine = _dot(values, i, other_values, j) / (norms[i] * other_norms[j])
                if cosine >= floor:
                    _insert(near_ids, near_cosines, i, other_ids[j], cosine)
                    floor = max(floor, near_cosines[i, -1])
                if cosine >= other_floors[j]:
                    _insert(other_near_ids, other_near_cosines, j, ids[i], cosine)
                    other_floors[j] = max(other_floors[j], other_near_cosines[j, -1])
        floors[i] = floor
