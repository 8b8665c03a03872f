"""The few rows of a table on a GPU that may be nearest to some queries, found where the table lies.

The host then ranks those with its own kernels, so scores and ties come out as they do for a file.
"""

import math
import sys
from typing import NamedTuple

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


def shortlists(array: LazyArray, units: Array, lengths: Array, k: int, metric: str) -> list[Shortlist] | None:
    """Shortlists that cover the queries, which come at length 1 and with their own lengths.

    None where the whole table must be scanned: it is not on a GPU, or too many of its rows may be among the best.
    """
    table = gpu.tensor_of(array)
    queries_at_once = min(_work_share() // (_BYTES_PER_SCORE * array.shape[0]), _work_share() // (32 * array.shape[1]))
    if table is None or not queries_at_once:
        return None
    torch = sys.modules["torch"]
    found, bytes_left = [], _work_share()
    with gpu.unless_full(), Progress("Searching", len(units), "query") as progress:
        for start in range(0, len(units), queries_at_once):
            group = slice(start, start + queries_at_once)
            asked = (torch.from_numpy(part[group]).to(table.device) for part in (units, lengths))
            ids = _candidates(table, *asked, k, metric).nonzero()[:, 0]
            bytes_left -= len(ids) * array.shape[1] * table.element_size()
            if bytes_left < 0 or not len(ids):
                return None
            # As bytes, since NumPy has no bfloat16 and older torch cannot pick float8 rows.
            bits = table.view(getattr(torch, f"int{8 * table.element_size()}"))
            rows = bits[ids].cpu().numpy().view(array.dtype.carrier)
            found.append(Shortlist(group, ids.cpu().numpy(), MemoryArray(rows, array.dtype)))
            progress.advance(len(units[group]))
        return found
    return None


def _work_share() -> int:
    """Half of the memory is for the scores, and half for a widened block of the table."""
    return gpu.WORK_BYTES // 2


def _candidates(table: Tensor, units: Tensor, lengths: Tensor, k: int, metric: str) -> Tensor:
    """A mask of the rows whose score may reach, for some query, what `k` rows are sure to reach."""
    dots, norms = _dots_and_norms(table, units)
    is_searched = norms > 0  # and so not NaN
    # Where the squares overflowed or lost bits, nothing is sure. NaN bounds leave such a row to the host.
    norms = norms.masked_fill((norms < gpu.SMALLEST) | (norms > gpu.LARGEST), math.nan)
    error = (table.shape[1] + 8) * 2.0**-50  # well over the worst rounding of a float64 sum, here and on the host
    if metric == "cosine":
        scores, slack = dots / norms, error
    elif metric == "dot":
        scores, slack = dots, error * norms
    else:  # minus the squared distance, less the part that is the same for every row
        scores, slack = 2 * lengths[:, None] * dots - norms**2, error * (norms + lengths[:, None]) ** 2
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
