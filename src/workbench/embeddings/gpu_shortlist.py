"""The few rows of a table on a GPU that may be nearest to some queries, found where the table lies.

The host then ranks those with its own kernels, so scores and ties come out as they do for a file.
"""

import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.core import gpu
from workbench.core.arrays import LazyArray, MemoryArray
from workbench.core.gpu import Tensor
from workbench.core.progress import Progress
from workbench.core.types import Array

_BYTES_PER_SCORE = 48  # a score, its bounds, and what torch needs to choose among them


class Shortlist(NamedTuple):
    """Rows that include the best `k` for each of some queries."""

    queries: slice
    ids: Array  # ascending
    rows: LazyArray


def shortlists(
    array: LazyArray, table: Tensor, units: Array, lengths: Array, k: int, metric: str
) -> Iterator[Shortlist]:
    """Shortlists of `array`, which is `table` on its GPU, for queries that come at length 1 and with their lengths.

    Where the GPU has no room or too many rows may be among the best, the remaining queries get the whole table.
    """
    rows, width = array.shape
    queries_at_once, done = _work_share() // (_BYTES_PER_SCORE * max(rows, width)), 0
    with gpu.unless_full(), Progress("Searching", len(units), "query") as progress:
        while queries_at_once and done < len(units):
            group = slice(done, done + queries_at_once)
            ids = _candidates(table, units[group], lengths[group], k, metric).nonzero()[:, 0]
            if not 0 < len(ids) * width * table.element_size() <= _work_share():
                break
            # As integers, since NumPy has no bfloat16 and older torch cannot pick float8 rows.
            bits = table.view(getattr(sys.modules["torch"], f"int{8 * table.element_size()}"))
            chosen = bits[ids].cpu().numpy().view(array.dtype.carrier)
            yield Shortlist(group, ids.cpu().numpy(), MemoryArray(chosen, array.dtype))
            done += len(units[group])
            progress.advance(len(units[group]))
    if done < len(units):
        yield Shortlist(slice(done, None), np.arange(rows), array)


def _work_share() -> int:
    """Half of the memory is for the scores, and half for a widened block of the table."""
    return gpu.WORK_BYTES // 2


def _candidates(table: Tensor, units: Array, lengths: Array, k: int, metric: str) -> Tensor:
    """A mask of the rows whose score may reach, for some query, what `k` rows are sure to reach."""
    torch = sys.modules["torch"]
    dots, norms = _dots_and_norms(table, torch.from_numpy(units).to(table.device))
    is_searched = norms > 0  # and so not NaN
    # Where the squares overflowed or lost bits, nothing is sure. NaN bounds leave such a row to the host.
    norms = norms.masked_fill((norms < gpu.SMALLEST) | (norms > gpu.LARGEST), math.nan)
    error = (table.shape[1] + 8) * 2.0**-50  # well over the worst rounding of a float64 sum, here and on the host
    if metric == "cosine":
        scores, slack = dots / norms, error
    elif metric == "dot":
        scores, slack = dots, error * norms
    else:  # minus the squared distance, less the part that is the same for every row
        length = torch.from_numpy(lengths[:, None]).to(table.device)
        scores, slack = 2 * length * dots - norms**2, error * (norms + length) ** 2
    sure = (scores - slack).nan_to_num_(nan=-math.inf, neginf=-math.inf)
    floors = sure.topk(k, dim=1, sorted=False).values.amin(dim=1, keepdim=True)
    return is_searched & ~(scores + slack < floors).all(dim=0)


def _dots_and_norms(table: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """In float64, which neither autocast nor TF32 touches. The products have one row a query."""
    torch = sys.modules["torch"]
    dots, norms = [], []
    for block in table.split(max(1, _work_share() // (8 * table.shape[1]))):
        values = block.double()
        dots.append(units @ values.T)
        norms.append(gpu.norms(values))
        del values  # before the next one is allocated
    return torch.cat(dots, dim=1), torch.cat(norms)
