"""Writing lazy arrays at given offsets of given files, in bounded memory.

Each task reads its own bytes and writes them in place, so tasks may run in any order, on any machine that sees the
files, and more than once.
"""

import ctypes
import io
import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.core import dtypes, layout, tiles
from workbench.core.arrays import LazyArray, tile_by_strides
from workbench.core.casting.arrays import CastArray
from workbench.core.casting.rounding import convert
from workbench.core.errors import UnreadableError
from workbench.core.listing import Listing, objects
from workbench.core.packs import Pack, Segments, find_packs, join_ranges, scan_packed
from workbench.core.scan import BLOCK_BYTES, REMOTE_BLOCK_BYTES, ExecutorLike, Job, Piece, keep_first, scan_pieces
from workbench.core.sources import unless_stopped
from workbench.core.stored import StoredArray
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.core.verifying import refuse_corrupt

_WRITING_THREADS = 8
# An array that lies in another order is transposed in large tiles, so that both the reads and the writes are long runs.
_TRANSPOSED_BYTES, _TRANSPOSING_THREADS = 80 << 20, 2
_TRANSPOSED_PACKED_VALUES = 1 << 22  # these are held as float32, several times over, while they are encoded
_COMPILED_TRANSPOSE_VALUES = 1 << 16  # below this, NumPy's copy is cheaper than loading a kernel


def create_file(path: Path, size: int, pieces: Iterable[tuple[int, bytes]] = ()) -> None:
    """Make a file of `size` zero bytes, with each of `pieces`, such as a header, at its offset."""
    with open(path, "wb") as file:
        for offset, data in pieces:
            file.seek(offset)
            file.write(data)
        file.truncate(size)
        if sys.platform == "linux":
            # Blocks that are reserved are quicker to fill. This call does nothing where the file system cannot
            # reserve them, whereas os.posix_fallocate would then write to every one.
            ctypes.CDLL(None).fallocate(file.fileno(), 0, ctypes.c_int64(0), ctypes.c_int64(size))


def write_listing(
    listing: Listing,
    paths: Sequence[Path] | Array,
    offsets: Array,
    executor: ExecutorLike = None,
    label: str = "Saving",
) -> None:
    """Write each tensor at its own of `offsets`, in its own of `paths`. Small ones go hundreds at a time."""
    require_writable(listing)
    file_numbers, distinct = pd.factorize(objects(paths, len(listing)))
    files, starts = [os.path.abspath(path) for path in distinct], np.asarray(offsets, np.int64)
    packs, singles = packs_before_casts(listing, np.arange(len(listing)), file_numbers)
    packs = [_with_target(pack, listing, files[file_numbers[pack.rows[0]]], starts) for pack in packs]
    jobs = {row: _array_job(listing.array(row), files[file_numbers[row]], int(starts[row])) for row in singles}
    refuse_corrupt(listing, partial(_write_all, packs, jobs, executor, label), executor)


def unwritable_rows(listing: Listing) -> list[int]:
    """The tensors that have no bytes to give. One that merely has no decoder is copied as it is."""
    return [
        row
        for row in listing.unreadable
        if type(listing.array(row)) is not StoredArray or listing.dtypes[row].kind == "opaque"
    ]


def require_writable(listing: Listing) -> None:
    if rows := unwritable_rows(listing):
        raise UnreadableError(
            f"The values of {listing.names[rows[0]]!r} cannot be read: {listing.unreadable[rows[0]]}. To save the "
            "others, drop() it first."
        )


def packs_before_casts(listing: Listing, rows: Array, groups: Array) -> tuple[list[Pack], list[int]]:
    """`find_packs`, where small stored tensors that are cast alike are packed too, as they are stored."""
    places, offsets, kinds = listing.places.copy(), listing.offsets.copy(), listing.dtypes.copy()
    nbytes, cast_numbers = listing.nbytes.copy(), np.zeros(len(listing), np.int64)  # 0 is for no cast
    casts: dict[tuple[dtypes.DType, bool], int] = {}
    for row, place in enumerate(listing.places.tolist()):
        if type(place) is CastArray and type(base := place.parts[0]) is StoredArray:
            whole_bytes = place.dtype.block_values == 1 or place.dtype.kind == "block"
            if whole_bytes and base.is_plain:
                places[row], offsets[row], kinds[row], nbytes[row] = base.source, base.offset, base.dtype, base.nbytes
                cast_numbers[row] = casts.setdefault((place.dtype, place.clamp), len(casts) + 1)
    before = replace(listing, dtypes=kinds, nbytes=nbytes, places=places, offsets=offsets)
    return find_packs([before], rows, groups * (len(casts) + 1) + cast_numbers)


class _PackTarget(NamedTuple):
    """Where each tensor of a pack is written, and the cast that they all go through first."""

    path: str
    offsets: Array
    nbytes: Array
    cast: CastArray | None  # that of the first tensor
    names: Array  # for a cast's error; empty with no cast


def _with_target(pack: Pack, listing: Listing, path: str, offsets: Array) -> Pack:
    """The pack in the order in which its tensors are written, with its `_PackTarget` as context."""
    order = np.argsort(offsets[pack.rows], kind="stable")
    rows, (source,) = pack.rows[order], pack.segments
    place = listing.places[rows[0]]
    cast = place if isinstance(place, CastArray) else None
    target = _PackTarget(path, offsets[rows], listing.nbytes[rows], cast, listing.names[rows if cast else rows[:0]])
    return Pack(rows, (Segments(source.array, source.starts[order], source.stops[order]),), target)


def _write_pack(pack: Pack) -> None:
    (source,), target = pack.segments, pack.context
    array = source.array
    apart_in_target = target.offsets[1:] != (target.offsets + target.nbytes)[:-1]
    apart_in_source = source.starts[1:] != source.stops[:-1]
    starts = np.cumsum(target.nbytes) - target.nbytes  # in `data`, once the tensors are joined
    if target.cast is not None:
        data = _cast_joined(source, target.cast, target.names)
    elif (apart_in_source & ~apart_in_target).any():
        stored = array.encoded(tiles.whole(array.shape))
        data = join_ranges(stored, array.dtype.nbytes(source.starts), array.dtype.nbytes(source.stops))
    else:  # joining the tensors would save no write
        data, starts = array.encoded(tiles.whole(array.shape)), array.dtype.nbytes(source.starts)
    first = np.flatnonzero(np.concatenate([[True], apart_in_target]))
    lengths = np.add.reduceat(target.nbytes, first)
    with _existing(target.path) as file:
        _write_runs(file, data, target.offsets[first].tolist(), starts[first].tolist(), lengths.tolist())


def _cast_joined(source: Segments, cast: CastArray, names: Array) -> Array:
    """The bytes of the tensors after the cast, end to end."""
    block = source.read_joined()
    converted = convert(block, source.array.dtype, cast.dtype)
    if (position := cast.first_refused(block, converted)) is not None:
        name = names[np.searchsorted(np.cumsum(source.stops - source.starts), position, "right")]
        raise CastArray(source.array, cast.dtype, cast.clamp, name).refusal(block[position : position + 1])
    return converted.data.view(np.uint8)


class _ArrayTarget(NamedTuple):
    """Where one array is written. `strip` is set where a tile is put together from strips in the source's order."""

    path: str
    offset: int
    strip: Shape | None = None


def _write_piece(piece: Piece) -> None:
    (array,), target = piece.job.arrays, piece.job.context
    dtype = array.dtype
    with _existing(target.path) as file:
        for box in unless_stopped(piece.boxes()):
            if target.strip is None:
                data = array.encoded(box)
            else:
                data = dtype.to_bytes(_read_row_major(array, box, target.strip))
            starts, length = tiles.run_starts(box, array.shape)
            nbytes = dtype.nbytes(length)
            offsets = [target.offset + dtype.nbytes(start) for start in starts]
            _write_runs(file, data, offsets, range(0, data.size, nbytes), [nbytes] * len(offsets))
            del data  # a tile may be large, so it goes before the next is made


def _array_job(array: LazyArray, path: str, offset: int) -> Job:
    """The job that writes one array, with a tile that is cheap both to read and to write."""
    unit = array.dtype.block_values
    if type(array) is StoredArray and array.is_plain:
        data = StoredArray(array.source, array.offset, (array.nbytes,), dtypes.UINT8)
        return Job((data,), _ArrayTarget(path, offset), (_block_bytes(array),))
    if unit > 1 and (not array.shape or array.shape[-1] % unit):  # bytes run across rows
        array = layout.reshape(array, (-1,))
    if array.size * max(2, array.dtype.carrier.itemsize) <= BLOCK_BYTES // 16:
        return Job((array,), _ArrayTarget(path, offset), tuple(max(1, size) for size in array.shape))
    itemsize = max(2, *(part.dtype.carrier.itemsize for part in (array, *array.leaves())))
    tile = array.tile(_block_bytes(array) // itemsize)
    if tile == tiles.row_major_tile(array.shape, prod(tile)) and prod(tile) < array.size:
        return Job((array,), _ArrayTarget(path, offset), tiles.in_whole_blocks(tile, unit))
    return _transposing_job(array, path, offset, tile)


def _transposing_job(array: LazyArray, path: str, offset: int, tile: Shape) -> Job:
    """The same for an array whose cheapest `tile` is not a run of the target's row-major order."""
    shape, unit = array.shape, array.dtype.block_values
    most = _TRANSPOSED_PACKED_VALUES if unit > 1 else _TRANSPOSED_BYTES // array.dtype.carrier.itemsize
    large = array.tile(most)
    # Remote and deflated reads must stay long and in order, and some arrays can only be worked out whole.
    if prod(large) < array.size and not any(source.sequential or source.remote for source in array.sources()):
        large = tiles.covering_tile([large, tiles.row_major_tile(shape, most)], most)
        across = -(-shape[-1] // max(large[-1], most // prod(large[:-1])))  # writes cost more than reads
        large = (*large[:-1], -(-shape[-1] // across))  # equal tiles are seldom a power of two wide, which is slow
    if unit > 1:
        return Job((array,), _ArrayTarget(path, offset), tiles.in_whole_blocks(large, unit))
    steps = tuple(-(-size // side) for size, side in zip(shape, tile, strict=True))  # least along the source's runs
    return Job((array,), _ArrayTarget(path, offset, tile_by_strides(large, steps, prod(tile))), large)


def _block_bytes(array: LazyArray) -> int:
    return REMOTE_BLOCK_BYTES if array.remote else BLOCK_BYTES


def _read_row_major(array: LazyArray, box: Box, strip: Shape) -> Array:
    """A block in row-major order, read a cache-sized strip at a time."""
    sizes = tiles.extents(box)
    if tiles.count_boxes(sizes, strip) == 1 and (block := array.read(box)).flags.c_contiguous:
        return block
    out = np.empty(sizes, array.dtype.carrier)
    for part in tiles.boxes(sizes, strip):
        if tiles.extents(part) != sizes:
            block = array.read(tiles.within(box, part))
        _copy_into(out, part, block)
    return out


def _copy_into(out: Array, box: Box, block: Array) -> None:
    is_transposed = block.ndim >= 2 and block.strides[-2] == block.itemsize
    if not is_transposed or block.itemsize > 8 or prod(block.shape[-2:]) < _COMPILED_TRANSPOSE_VALUES:
        out[box] = block
        return
    from workbench.core.casting.kernels import transpose_into

    bits = f"u{block.itemsize}"  # one compiled kernel serves every dtype of a size
    for index in np.ndindex(block.shape[:-2]):
        rows = np.require(block[index].T, requirements=["C", "A", "W"])
        transpose_into(rows.view(bits), out[box[:-2]][index].view(bits), box[-2].start, box[-1].start)


def _write_all(packs: list[Pack], jobs: dict[int, Job], executor: ExecutorLike, label: str) -> None:
    """Jobs with large tiles go last, on fewer threads, to bound memory."""
    large = [job for job in jobs.values() if _has_large_tiles(job)]
    usual = {row: job for row, job in jobs.items() if not _has_large_tiles(job)}
    scan_packed(packs, _write_pack, usual, _write_piece, executor=executor, label=label, most_threads=_WRITING_THREADS)
    if large:
        scan_pieces(large, _write_piece, keep_first, executor=executor, label=label, most_threads=_TRANSPOSING_THREADS)


def _has_large_tiles(job: Job) -> bool:
    return prod(job.tile or ()) * job.arrays[0].dtype.carrier.itemsize > 4 * BLOCK_BYTES


def _existing(path: str) -> io.FileIO:
    """The file is not created, so a late task leaves nothing."""
    return io.FileIO(path, "r+")


def _write_runs(
    file: io.FileIO, data: Array, offsets: Sequence[int], starts: Sequence[int], lengths: Sequence[int]
) -> None:
    """Write each run of `data` at its offset."""
    view = data.data
    for offset, start, length in zip(offsets, starts, lengths, strict=True):
        stop = start + length
        while start < stop:
            count = _write_at(file, view[start:stop], offset)
            start, offset = start + count, offset + count


def _write_at(file: io.FileIO, data: memoryview, offset: int) -> int:
    if hasattr(os, "pwrite"):
        return os.pwrite(file.fileno(), data, offset)
    file.seek(offset)
    return file.write(data)
