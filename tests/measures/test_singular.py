"""Singular values and vectors from Gram matrices, against NumPy's SVD in float64."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from threadpoolctl import threadpool_info

from workbench.core.arrays import MemoryArray
from workbench.measures import singular


def matrices():
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (1, 9), (9, 1), (40, 40), (90, 17), (17, 90)]:
        plain = rng.normal(size=shape)
        left, _, right = np.linalg.svd(plain, full_matrices=False)
        yield from (plain, plain.astype(ml_dtypes.bfloat16), (plain * 9).astype(np.int8), np.zeros(shape))
        yield from (plain * 1e-200, plain * 1e200, np.outer(plain[:, 0], plain[0]))
        yield left * np.logspace(0, -14, min(shape)) @ right


@pytest.fixture(autouse=True)
def small_bands(monkeypatch):
    monkeypatch.setattr(singular, "_BAND_VALUES", 100)


def test_values_and_truncations_equal_an_svd():
    for matrix in matrices():
        left, values, right = np.linalg.svd(matrix.astype(np.float64), full_matrices=False)
        unit = values[0] or 1
        np.testing.assert_allclose(singular.singular_values(MemoryArray(matrix)) / unit, values / unit, atol=1e-12)
        for rank in (1, 5, 200):
            found = singular.truncate(MemoryArray(matrix), rank)
            nearest = left[:, :rank] * values[:rank] @ right[:rank]
            np.testing.assert_allclose(found.left * found.values @ found.right / unit, nearest / unit, atol=1e-7)
            norms = [np.linalg.norm(values / unit), np.linalg.norm(values[rank:] / unit)]
            np.testing.assert_allclose([found.norm / unit, found.error / unit], norms, atol=1e-7)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_shows(bad):
    matrix = np.ones((80, 3))
    matrix[1, 1] = bad
    assert np.isnan(singular.singular_values(MemoryArray(matrix))).all()
    assert not np.isfinite(singular.truncate(MemoryArray(matrix), 2).norm)


def test_a_scan_keeps_the_order_and_gives_blas_its_threads_back():
    arrays, before = [MemoryArray(np.eye(3) * size) for size in range(5)], threadpool_info()
    with ThreadPoolExecutor(2) as pool:
        for executor in (None, pool):
            found = singular.scan_matrices(arrays, singular.singular_values, executor, "Spectra")
            assert [values[0] for values in found] == list(range(5))
    assert threadpool_info() == before


def test_a_singular_matrix_near_the_largest_float():
    values = singular.singular_values(MemoryArray(np.full((30, 30), 1e308)))
    assert values[0] == np.inf  # 3e309
    assert np.isfinite(values[1:]).all()
    assert singular.singular_values(MemoryArray(np.full((4, 4), 4e307)))[0] == pytest.approx(1.6e308)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_zeros_have_no_minus_sign(zero):
    matrix = MemoryArray(np.full((30, 30), zero))
    assert str(singular.singular_values(matrix)[0]) == str(singular.truncate(matrix, 1).norm) == "0.0"
