"""Reading whole tensors into memory, for NumPy and torch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any, TypeVar

import numpy as np

from workbench.core import tiles
from workbench.core.arrays import LazyArray, MemoryArray
from workbench.core.casting.arrays import CastArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.decoding import as_decoded
from workbench.core.dtypes import TORCH_FLOAT4, DType
from workbench.core.errors import UnreadableError, require
from workbench.core.listing import Listing, objects
from workbench.core.packs import Pack, find_packs, scan_packed
from workbench.core.scan import Job, block_by_block, scan
from workbench.core.sources import MemorySource, aligned_empty
from workbench.core.stored import StoredArray
from workbench.core.text import plural, some
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.core.verifying import refuse_corrupt

Loaded = TypeVar("Loaded")
_HUGE_PAGE = 2 << 20
_DECODED_AT_ONCE = 1 << 22  # values that are decoded in place need not fit a cache, and each block has a fixed cost


def require_whole(checkpoint: Checkpoint) -> None:
    """Refuse to go on with a store from which a shard is missing, since the result would look complete."""
    if absent := checkpoint.absent:
        raise UnreadableError(
            f"The store lacks {plural(len(absent), 'tensor')} ({some(absent, 3)}): {next(iter(absent.values()))}. "
            'To go on with the others, use store.select("*").'
        )


def _copy_job(array: LazyArray, widen: bool) -> Job:
    """A job whose context is the new array that it fills."""
    out = _allocate(array.shape, array.dtype.value_type if widen else array.dtype.carrier)
    is_cast = isinstance(array, CastArray) and array.dtype.kind != "block"
    return Job(
        (array,), out, array.tile(_DECODED_AT_ONCE) if as_decoded(array.parts[0] if is_cast else array) else None
    )


def _allocate(shape: Shape, kind: np.dtype[Any]) -> Array:
    """`np.empty`, but a large array starts on a huge page: the small pages before one are slow to come by."""
    if prod(shape) * kind.itemsize < 4 * _HUGE_PAGE:
        return np.empty(shape, kind)
    return aligned_empty(shape, kind, _HUGE_PAGE)


def _copy_block(job: Job, box: Box) -> bool:
    array, target = job.arrays[0], job.context[(*box, ...)]
    if target.dtype != array.dtype.carrier:
        array.dtype.values(array.read(box), out=target)
    elif not array.read_into(box, target):
        target[...] = array.read(box)
    return True


def load(array: LazyArray, widen: bool) -> Array:
    """A new array of every value: as numbers, or else in the dtype's carrier."""
    job = _copy_job(array, widen)
    scan([job], _copy_block, label="Reading")
    return job.context


def _load_pack(widen: bool, pack: Pack) -> list[Array]:
    """A new array for each tensor. The pack's context is their shapes."""
    (segments,) = pack.segments
    flat, dtype = segments.read(), segments.array.dtype
    copy = dtype.values if widen and dtype.is_coded else np.ndarray.copy
    ranges = zip(segments.starts.tolist(), segments.stops.tolist(), pack.context, strict=True)
    return [copy(flat[start:stop].reshape(shape)) for start, stop, shape in ranges]


def _load_rows(listing: Listing, rows: Array, widen: bool) -> dict[int, Array]:
    if listing.unreadable and (lost := np.intersect1d(list(listing.unreadable), rows).tolist()):
        raise UnreadableError(
            f"The values of {listing.names[lost[0]]!r} cannot be read: {listing.unreadable[lost[0]]}. To load the "
            "others, drop() it first."
        )
    packs, singles = find_packs([listing], rows)
    packs = [pack._replace(context=listing.shapes[pack.rows]) for pack in packs]
    jobs = {row: _copy_job(listing.array(row), widen) for row in singles}
    loaded: dict[int, Array] = {}
    for found, arrays in scan_packed(
        packs, partial(_load_pack, widen), jobs, block_by_block(_copy_block), label="Reading"
    ):
        loaded.update(zip(found.tolist(), arrays, strict=True))
    return loaded | {row: job.context for row, job in jobs.items()}  # these jobs filled their arrays in place


def _load_verified(listing: Listing, wanted: Array, widen: bool) -> dict[int, Array]:
    """Once values are in memory, nothing can tell any more that their file was corrupt."""
    return refuse_corrupt(listing, partial(_load_rows, listing, np.flatnonzero(wanted), widen), verb="loaded")


def with_ties(listing: Listing, loaded: dict[int, Loaded]) -> list[Loaded]:
    """One result a row, from those of the counted rows; tied rows share theirs."""
    tied = {listing.ties[row]: result for row, result in loaded.items()}
    return [loaded[row] if row in loaded else tied[listing.ties[row]] for row in range(len(listing))]


def load_all(checkpoint: Checkpoint, widen: bool, convert: Callable[[DType, Array], Loaded]) -> dict[str, Loaded]:
    require_whole(checkpoint)
    listing = checkpoint.listing
    loaded = _load_verified(listing, listing.counted, widen)
    converted = {row: convert(listing.dtypes[row], data) for row, data in loaded.items()}
    return dict(zip(listing.names.tolist(), with_ties(listing, converted), strict=True))


def as_numpy(dtype: DType, data: Array) -> Array:
    """Numbers stay as they are, and a carrier of bit patterns takes its ml_dtypes type."""
    return data.view(dtype.raw_type) if dtype.is_coded and data.dtype == dtype.carrier else data


def torch_converter() -> Callable[[DType, Array], Any]:
    return partial(_as_torch, require("torch", "to_torch()"))


def torch_holds_pairs(dtype: DType, shape: Shape) -> bool:
    """Whether torch takes such a tensor as two 4-bit floats a byte, with half as long a last axis."""
    return dtype.is_coded and dtype.block_values == 2 and bool(shape) and shape[-1] % 2 == 0


def _as_torch(torch: Any, dtype: DType, data: Array) -> Any:
    if not dtype.is_coded:
        return torch.from_numpy(data)
    if dtype.torch:
        return torch.from_numpy(data).view(getattr(torch, dtype.name))
    if torch_holds_pairs(dtype, data.shape):
        packed = dtype.to_bytes(data).reshape(*data.shape[:-1], data.shape[-1] // 2)
        return torch.from_numpy(packed).view(getattr(torch, TORCH_FLOAT4))
    return torch.from_numpy(dtype.values(data))


def snapshot(listing: Listing) -> Listing:
    """The same tensors in memory. Quantised blocks stay quantised."""
    in_blocks = np.array([dtype.kind == "block" and bool(dtype.unpack) for dtype in listing.dtypes], bool)
    loaded = _load_verified(listing, listing.counted & ~in_blocks, widen=False)
    arrays: dict[int, LazyArray] = {row: MemoryArray(data, listing.dtypes[row]) for row, data in loaded.items()}
    for row in np.flatnonzero(listing.counted & in_blocks).tolist():
        array = listing.array(row)
        data = array.encoded(tiles.whole(array.shape)).tobytes()
        arrays[row] = StoredArray(MemorySource(data), 0, array.shape, array.dtype)
    return replace(listing, places=objects(with_ties(listing, arrays)))
