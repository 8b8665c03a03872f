"""An adapter's table. Sizes and singular values come from the factors' r x r Gram matrices, never from ΔW."""

from collections.abc import Iterator, Sequence
from operator import iadd

import numpy as np
import pandas as pd

from workbench.core import layout
from workbench.core.arrays import zeros
from workbench.core.dtypes import Array
from workbench.core.listing import Listing, objects
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.tiles import Box
from workbench.lora.form import Lora, Update

_BLOCK_VALUES = 1 << 19
_GRAM_VALUES = 1 << 21  # held at once, for each of the two factors


def listing_of(lora: Lora) -> Listing:
    """One row a module, with the shape of its update."""
    return Listing.of({module: zeros(update.shape, update.b.dtype) for module, update in lora.updates.items()})


def outline(lora: Lora, more: dict[str, Array] | None = None) -> pd.DataFrame:
    """What the headers say, and `more` columns in the adapter's own order."""
    updates = list(lora.updates.values())
    columns = {
        "shape": objects((update.shape for update in updates), len(updates)),
        "rank": np.array([update.rank for update in updates]),
        "scale": np.array([update.scale for update in updates], np.float64),
        **(more or {}),
        "kind": objects(update.kind + " (DoRA)" * bool(update.magnitude) for update in updates),
        "dtype": objects(update.b.dtype.name for update in updates),
        "params": np.array([sum(array.size for array in update.arrays) for update in updates]),
    }
    return listing_of(lora).frame(columns).rename(columns={"module": "group"}).rename_axis("module")


def table(lora: Lora, executor: ExecutorLike) -> pd.DataFrame:
    updates = list(lora.updates.values())
    matrices = [update.matrices() for update in updates]
    each = _singular_values([matrix for group in matrices for matrix in group], executor)
    # Experts count as one block-diagonal matrix.
    spectra = [np.sort(np.concatenate([next(each) for _ in group]))[::-1] for group in matrices]
    with np.errstate(all="ignore"):
        norms = np.array([np.linalg.norm(values) for values in spectra])
        largest = np.array([values[0] for values in spectra])
        stable = np.where(largest == 0, 0, (norms / largest) ** 2)
    columns = {"norm": norms, "spectral_norm": largest, "stable_rank": stable}
    return outline(lora, columns | {"singular_values": objects(spectra, len(spectra))})


def _singular_values(updates: Sequence[Update], executor: ExecutorLike) -> Iterator[Array]:
    batches = np.cumsum([update.rank**2 for update in updates]) // _GRAM_VALUES
    for rows in np.split(np.arange(len(updates)), np.flatnonzero(np.diff(batches)) + 1):
        batch = [updates[row] for row in rows]
        factors = [factor for update in batch for factor in (update.a, layout.transpose(update.b))]
        jobs = [Job((factor,), tile=(factor.shape[0], _BLOCK_VALUES // factor.shape[0])) for factor in factors]
        grams = scan(jobs, _gram, iadd, executor=executor, label="Measuring updates", most_threads=8)
        ranks = np.array([update.rank for update in batch])
        spectra: dict[int, Array] = {}
        for rank in np.unique(ranks):
            members = np.flatnonzero(ranks == rank).tolist()
            of_a, of_b = (np.array([grams[2 * member + side] for member in members]) for side in (0, 1))
            spectra.update(zip(members, _of_products(of_a, of_b), strict=True))
        for member, update in enumerate(batch):
            yield spectra[member][: min(update.shape)] * (1 if update.scale is None else abs(update.scale))


def _of_products(of_a: Array, of_b: Array) -> Array:
    """The singular values of each B·A, from stacks of the two Gram matrices; NaN where those are not finite."""
    sound = np.isfinite(of_a).all(axis=(1, 2)) & np.isfinite(of_b).all(axis=(1, 2))
    spectra = np.full(of_a.shape[:2], np.nan)
    spectra[sound] = np.linalg.svd(_roots(of_b[sound]).mT @ _roots(of_a[sound]), compute_uv=False)
    return spectra


def _gram(job: Job, box: Box) -> Array:
    block = job.arrays[0].values(box).astype(np.float64)
    with np.errstate(all="ignore"):
        return np.asarray(block @ block.T)


def _roots(grams: Array) -> Array:
    """For each Gram matrix, R with R·Rᵀ equal to it."""
    try:
        return np.linalg.cholesky(grams)
    except np.linalg.LinAlgError:  # one is singular, as for an untrained B
        values, vectors = np.linalg.eigh(grams)
        return vectors * np.sqrt(values.clip(min=0))[:, None]
