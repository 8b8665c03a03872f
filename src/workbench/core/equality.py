"""Whether two arrays hold the same values."""

import operator

import numpy as np

from workbench.core.arrays import LazyArray
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.tiles import Box

_GLANCE = 4096  # values


def same_values(a: LazyArray, b: LazyArray, executor: ExecutorLike = None) -> bool:
    """Whether the shapes and all values are equal, in whatever dtypes. NaN equals NaN."""
    if a.shape != b.shape or not a.size:
        return a.shape == b.shape
    job = Job((a, b))
    # Separate tensors nearly always differ in their first row, which spares the scan.
    start = (*(slice(0, 1) for _ in a.shape[:-1]), *(slice(0, min(size, _GLANCE)) for size in a.shape[-1:]))
    return _same_block(job, start) and all(
        scan([job], _same_block, operator.and_, executor=executor, label="Comparing")
    )


def _same_block(job: Job, box: Box) -> bool:
    first, second = job.arrays
    a, b = first.read(box), second.read(box)
    if first.dtype is second.dtype and np.array_equal(a, b):
        return True
    return np.array_equal(first.dtype.values(a), second.dtype.values(b), equal_nan=True)
