import ml_dtypes
import numpy as np
import pytest

from workbench.core.arrays import MemoryArray
from workbench.core.equality import same_values


@pytest.mark.parametrize("shape", [(), (0, 3), (5000,), (3, 2, 5), (700, 1000)])
def test_same_values_agrees_with_numpy(shape):
    a = np.random.default_rng(0).integers(-9, 9, shape).astype(np.float32)
    a.reshape(-1)[1:2] = np.nan
    last = a.copy()
    last.reshape(-1)[-1:] += 1
    for b in (a.copy(), a.astype(ml_dtypes.bfloat16), last, a[None]):
        expected = np.array_equal(a, b.astype(np.float32), equal_nan=True)
        assert same_values(MemoryArray(np.asarray(a)), MemoryArray(np.asarray(b))) == expected
