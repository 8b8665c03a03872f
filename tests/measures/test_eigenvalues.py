"""Our own eigenvalue kernels, against LAPACK."""

import numpy as np
import pytest

from workbench.measures import eigenvalues

SIDES = [1, 2, 3, 31, 32, 33, 64, 97, 200]


def with_singular_values(rng, values):
    return values[:, None] * np.linalg.qr(rng.standard_normal((len(values),) * 2))[0]


MATRICES = {
    "random": lambda rng, n: rng.standard_normal((2 * n, n)),
    "square": lambda rng, n: rng.standard_normal((n, n)),
    "rank one": lambda rng, n: rng.standard_normal((1, n)),
    "half the rank": lambda rng, n: rng.standard_normal((n // 2 + 1, n)),
    "identity": lambda rng, n: np.eye(n),
    "ones": lambda rng, n: np.ones((n, n)),
    "diagonal": lambda rng, n: np.diag(rng.integers(1, 4, n).astype(float)),
    "one value": lambda rng, n: np.eye(n)[[n // 2]],
    "sparse integers": lambda rng, n: np.vstack([np.eye(n)[:1], rng.random((n, n)) < 2 / n]),
    "differences": lambda rng, n: np.eye(n + 1, n) - np.eye(n + 1, n, -1),
    "rising columns": lambda rng, n: rng.standard_normal((n, n)) * np.logspace(-150, 0, n),
    "falling columns": lambda rng, n: rng.standard_normal((n, n)) * np.logspace(0, -150, n),
    "dead columns": lambda rng, n: rng.standard_normal((n, n)) * (np.arange(n) % 3 == 0),
    "orthogonal": lambda rng, n: with_singular_values(rng, np.ones(n)),
    "clusters": lambda rng, n: with_singular_values(rng, rng.integers(1, 4, n) + 1e-13 * rng.random(n)),
    "geometric": lambda rng, n: with_singular_values(rng, np.logspace(0, -20, n)),
    "huge": lambda rng, n: rng.standard_normal((n, n)) * 1e95,
    "tiny": lambda rng, n: rng.standard_normal((n, n)) * 1e-95,
}


@pytest.mark.parametrize("kind", MATRICES)
def test_they_are_lapacks(kind, monkeypatch):
    eigenvalues.gram_eigenvalues(np.eye(2))  # Numba looks at NumPy's functions when it first compiles
    lapack = np.linalg.eigvalsh
    monkeypatch.delattr(np.linalg, "eigvalsh")  # so that falling back on it would fail
    for seed, side in enumerate(3 * SIDES):
        matrix = MATRICES[kind](np.random.default_rng(seed), side)
        gram = matrix.T @ matrix
        expected = lapack(gram)
        np.testing.assert_allclose(eigenvalues.gram_eigenvalues(gram), expected, rtol=0, atol=5e-14 * expected[-1])
