"""Statistics of torch tensors, on the GPU that holds them. Everything is summed in float64."""

import math
import sys

from workbench.core import gpu
from workbench.core.dtypes import EXACT_IN_FLOAT64
from workbench.core.gpu import Reduction, Tensor
from workbench.core.listing import Listing
from workbench.core.types import Array
from workbench.measures.moments import Moments, merge_moments

_LEAST_SPREAD = 1e-8  # as a share of the largest magnitude; below it, rounding of the mean shows in `std`


def gpu_moments(listing: Listing, rows: Array) -> dict[int, Moments]:
    """The moments of those of `rows` that lie on a GPU and can be settled there."""
    jobs = gpu.jobs_on_gpus([listing], rows)
    found: dict[int, Moments] = {}
    for reduction in (Reduction(_launch_finite, _finish_finite, 8), Reduction(_launch_any, _finish_any, 20)):
        left = {row: job for row, job in jobs.items() if row not in found}
        found |= gpu.reduce_jobs(left, reduction, merge_moments, "Statistics")
    return {
        row: moments
        for row, moments in found.items()
        if not listing.dtypes[row].is_wide_integer or max(-moments.min, moments.max) < EXACT_IN_FLOAT64
    }


def _launch_finite(matrix: Tensor) -> list[Tensor]:
    """The usual case, in four passes."""
    torch = sys.modules["torch"]
    values = gpu.widened(matrix)
    low, high = torch.aminmax(values, dim=1)
    variance, mean = torch.var_mean(values, dim=1, correction=0)
    return [mean, variance, low, high, gpu.count_nonzero(values)]


def _finish_finite(size: int, mean: float, variance: float, low: float, high: float, nonzero: float) -> Moments | None:
    if not (math.isfinite(low) and math.isfinite(high)):
        return None
    return _if_accurate(Moments(size, mean, math.sqrt(abs(variance)), low, high, size - int(nonzero), 0, 0))


def _launch_any(matrix: Tensor) -> list[Tensor]:
    """NaN and Inf are counted, and then overwritten with whatever leaves the next reduction unchanged."""
    values = gpu.widened(matrix)
    nonzero, nans, skipped = gpu.count_nonzero(values), gpu.count_true(values.isnan()), ~values.isfinite()
    finite = values.shape[1] - gpu.count_true(skipped)
    low = values.masked_fill_(skipped, math.inf).amin(dim=1)
    high = values.masked_fill_(skipped, -math.inf).amax(dim=1)
    mean = values.masked_fill_(skipped, 0).sum(dim=1) / finite
    spread = gpu.norms(values.sub_(mean[:, None]).masked_fill_(skipped, 0))
    return [finite, mean, spread, low, high, nonzero, nans]


def _finish_any(
    size: int, finite: float, mean: float, spread: float, low: float, high: float, nonzero: float, nans: float
) -> Moments | None:
    std = spread / math.sqrt(finite or 1)
    return _if_accurate(
        Moments(int(finite), mean, std, low, high, size - int(nonzero), int(nans), int(size - finite - nans))
    )


def _if_accurate(moments: Moments) -> Moments | None:
    if moments.min >= moments.max:  # one value throughout, or no finite one
        return moments._replace(mean=moments.min, std=0.0)
    magnitude = max(-moments.min, moments.max)
    return moments if gpu.SMALLEST < magnitude < gpu.LARGEST and moments.std > _LEAST_SPREAD * magnitude else None
