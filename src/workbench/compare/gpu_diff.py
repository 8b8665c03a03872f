"""How far apart torch tensors are, on the GPU that holds them."""

import math
import sys
from functools import partial

from workbench.compare.gaps import Gaps, Tolerance, merge_gaps
from workbench.core import gpu
from workbench.core.dtypes import BFLOAT16, EXACT_IN_FLOAT64, FLOAT16, FLOAT32
from workbench.core.gpu import Reduction, Tensor
from workbench.core.listing import Listing
from workbench.core.types import Array

_USUAL_DTYPES = frozenset({BFLOAT16, FLOAT16, FLOAT32})
_LONGEST_RUN, _SHORTEST_RUN = 256, 8  # values that are summed in float32
_SMALLEST_NORM = 1e-12  # below it, float32 squares lose bits
_MOST_IMBALANCE = 3  # between the two sides' norms


def gpu_gaps(a: Listing, b: Listing, rows: Array, tolerance: Tolerance) -> dict[int, Gaps]:
    """The gaps of those of `rows` that lie on GPUs on both sides and can be settled there."""
    jobs = gpu.jobs_on_gpus([a, b], rows)
    usual = {row: job for row, job in jobs.items() if {a.dtypes[row], b.dtypes[row]} <= _USUAL_DTYPES}
    quick = Reduction(_launch_usual, _finish_usual, 8)
    found = {} if any(tolerance) else gpu.reduce_jobs(usual, quick, merge_gaps, "Comparing")
    left = {row: job for row, job in jobs.items() if row not in found}
    careful = Reduction(partial(_launch_any, tolerance), _finish_any, 28)
    for row, gaps in gpu.reduce_jobs(left, careful, merge_gaps, "Comparing").items():
        has_wide_integers = a.dtypes[row].is_wide_integer or b.dtypes[row].is_wide_integer
        if not has_wide_integers or max(gaps.norm_a, gaps.norm_b) < EXACT_IN_FLOAT64:
            found[row] = gaps
    return found


def _launch_usual(a: Tensor, b: Tensor) -> list[Tensor]:
    """Only the gaps are widened to float64, which halves the memory that is read and written."""
    torch = sys.modules["torch"]
    norm_a, norm_b = _norms_by_runs(a), _norms_by_runs(b)
    # b + a * -1. The float64 factor makes the one kernel widen both sides as it reads them.
    gaps = torch.addcmul(b, a, a.new_full((1, 1), -1, dtype=torch.float64))
    low, high = torch.aminmax(gaps, dim=1)
    return [gpu.count_nonzero(gaps), low, high, norm_a, norm_b, gpu.norms(gaps)]


def _norms_by_runs(matrix: Tensor) -> Tensor:
    """Short runs are summed in float32, which a GPU does with no copy, and the runs in float64."""
    torch = sys.modules["torch"]
    run = math.gcd(matrix.shape[1], _LONGEST_RUN)
    if run >= _SHORTEST_RUN:
        matrix = torch.linalg.vector_norm(matrix.reshape(len(matrix), -1, run), dim=2, dtype=torch.float32)
    return gpu.norms(gpu.widened(matrix))


def _finish_usual(
    size: int, differing: float, low: float, high: float, norm_a: float, norm_b: float, norm_gap: float
) -> Gaps | None:
    # The dot product follows from the three norms, as long as one side does not dwarf the other.
    is_balanced = norm_a < _MOST_IMBALANCE * norm_b and norm_b < _MOST_IMBALANCE * norm_a  # never with NaN or Inf
    if not (is_balanced and norm_a > _SMALLEST_NORM):
        return None
    cosine = (norm_a**2 + norm_b**2 - norm_gap**2) / (2 * norm_a * norm_b)
    return Gaps(differing, max(abs(low), abs(high)), norm_a, norm_b, norm_gap, cosine)


def _launch_any(tolerance: Tolerance, a: Tensor, b: Tensor) -> list[Tensor]:
    """Any values and tolerances, in float64, by the rules of `kernels.careful_diff`."""
    x, y = gpu.widened(a), gpu.widened(b)
    skipped = ~(x.isfinite() & y.isfinite())
    infinite_gaps = gpu.count_true(skipped & (x != y) & ~(x.isnan() & y.isnan()))
    x.masked_fill_(skipped, 0)
    y.masked_fill_(skipped, 0)
    sides = [gpu.norms(x), gpu.norms(y), (x * y).sum(dim=1), gpu.norms(x, math.inf), gpu.norms(y, math.inf)]
    gaps = y.sub_(x).abs_()
    allowed = x.abs_().mul_(tolerance.rtol).add_(tolerance.atol)
    return [gpu.count_true(gaps > allowed), infinite_gaps, gaps.amax(dim=1), gpu.norms(gaps), *sides]


def _finish_any(
    size: int,
    differing: float,
    infinite_gaps: float,
    widest: float,
    norm_gap: float,
    norm_a: float,
    norm_b: float,
    dot: float,
    largest_a: float,
    largest_b: float,
) -> Gaps | None:
    if not all(top == 0 or gpu.SMALLEST < top < gpu.LARGEST for top in (widest, largest_a, largest_b)):
        return None
    if infinite_gaps:
        widest = norm_gap = math.inf
    cosine = dot / norm_a / norm_b if norm_a and norm_b else 0.0
    return Gaps(differing + infinite_gaps, widest, norm_a, norm_b, norm_gap, cosine)
