"""Reading whole tensors into memory, for NumPy and torch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from workbench.core import tiles
from workbench.core.arrays import LazyArray, MemoryArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import Array
from workbench.core.errors import UnreadableError, require
from workbench.core.listing import Listing, objects
from workbench.core.scan import Job, scan
from workbench.core.sources import MemorySource
from workbench.core.stored import StoredArray
from workbench.core.text import plural, some
from workbench.core.tiles import Box
from workbench.formats.memory import TORCH_FLOAT4

Loaded = TypeVar("Loaded")


def readable(name: str, array: LazyArray) -> LazyArray:
    """`array`, or an error that names the tensor and says why it has no values."""
    if why := array.why_unreadable:
        raise UnreadableError(f"The values of {name!r} cannot be read: {why}.")
    return array


def require_whole(checkpoint: Checkpoint) -> None:
    """Refuse to go on with a store from which a shard is missing, since the result would look complete."""
    if absent := checkpoint.absent:
        raise UnreadableError(
            f"The store lacks {plural(len(absent), 'tensor')} ({some(absent, 3)}): {next(iter(absent.values()))}. "
            'To go on with the others, use store.select("*").'
        )


def _copy_block(job: Job, box: Box) -> bool:
    (array,), (target, widen) = job.arrays, job.context
    target[(*box, ...)] = array.values(box) if widen else array.read(box)
    return True


def _load(arrays: Sequence[LazyArray], widen: bool) -> list[Array]:
    targets = [np.empty(array.shape, array.dtype.value_type if widen else array.dtype.carrier) for array in arrays]
    jobs = [Job((array,), (target, widen)) for array, target in zip(arrays, targets, strict=True)]
    scan(jobs, _copy_block, label="Reading")
    return targets


def to_numpy(arrays: Sequence[LazyArray], raw: bool = False) -> list[Array]:
    loaded = _load(arrays, widen=not raw)
    return [data.view(array.dtype.raw_type) for array, data in zip(arrays, loaded, strict=True)] if raw else loaded


def to_torch(arrays: Sequence[LazyArray]) -> list[Any]:
    torch = require("torch", "to_torch()")

    def convert(array: LazyArray, data: Array) -> Any:
        dtype = array.dtype
        if not dtype.is_coded:
            return torch.from_numpy(data)
        if dtype.torch:
            return torch.from_numpy(data).view(getattr(torch, dtype.name))
        if dtype.block_values == 2 and data.ndim and data.shape[-1] % 2 == 0:
            packed = dtype.to_bytes(data).reshape(*data.shape[:-1], data.shape[-1] // 2)
            return torch.from_numpy(packed).view(getattr(torch, TORCH_FLOAT4))
        return torch.from_numpy(dtype.values(data))

    return list(map(convert, arrays, _load(arrays, widen=False)))


def _load_rows(listing: Listing, load: Callable[[list[LazyArray]], list[Loaded]]) -> list[Loaded]:
    """One result a row; tied rows share theirs."""
    rows = np.flatnonzero(listing.counted).tolist()
    loaded = dict(zip(rows, load([readable(listing.names[row], listing.array(row)) for row in rows]), strict=True))
    tied = {listing.ties[row]: loaded[row] for row in rows}
    return [loaded[row] if row in loaded else tied[listing.ties[row]] for row in range(len(listing))]


def load_all(checkpoint: Checkpoint, load: Callable[[list[LazyArray]], list[Loaded]]) -> dict[str, Loaded]:
    require_whole(checkpoint)
    listing = checkpoint.listing
    return dict(zip(listing.names.tolist(), _load_rows(listing, load), strict=True))


def snapshot(listing: Listing) -> Listing:
    """The same tensors in memory. Quantised blocks stay quantised."""

    def load(arrays: list[LazyArray]) -> list[LazyArray]:
        plain = [array for array in arrays if array.dtype.kind != "block" or not array.dtype.unpack]
        copies = dict(zip(plain, _load(plain, widen=False), strict=True))
        return [MemoryArray(copies[array], array.dtype) if array in copies else _in_memory(array) for array in arrays]

    return replace(listing, places=objects(_load_rows(listing, load)))


def _in_memory(array: LazyArray) -> LazyArray:
    return StoredArray(MemorySource(array.encoded(tiles.whole(array.shape)).tobytes()), 0, array.shape, array.dtype)
