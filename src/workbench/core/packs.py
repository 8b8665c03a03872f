"""Scanning many small tensors at a time.

A job costs as much to start as a small tensor does to scan. So small tensors that lie close together in a file form
a *pack*, which takes one read and one kernel call.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core import tiles
from workbench.core.listing import Listing, group_rows
from workbench.core.scan import BLOCK_BYTES, MOST_THREADS, ExecutorLike, Job, Piece, keep_first, scan_pieces
from workbench.core.stored import StoredArray
from workbench.core.types import Array

LARGEST_PACKED = BLOCK_BYTES // 4  # bytes of one tensor
_WIDEST_GAP = 256 << 10  # bytes between the tensors of a pack; past this, reading them costs more than another job
_NO_PACK = -1


class Segments(NamedTuple):
    """Tensors as ranges of one flat array, which also covers whatever lies between them in the file."""

    array: StoredArray
    starts: Array
    stops: Array

    def read(self) -> Array:
        """The whole flat array, gaps included."""
        return self.array.read(tiles.whole(self.array.shape))

    def read_joined(self) -> Array:
        """The tensors' values end to end, with no gaps."""
        return join_ranges(self.read(), self.starts, self.stops)


class Pack(NamedTuple):
    """Rows of listings that are scanned in step. `context` is anything picklable that the kernel needs."""

    rows: Array
    segments: tuple[Segments, ...]  # one for each listing
    context: Any = None


def find_packs(listings: Sequence[Listing], rows: Array, groups: Array | None = None) -> tuple[list[Pack], list[int]]:
    """Split `rows` into packs, and the rows that need a job of their own.

    A pack's tensors lie together in every one of the listings, and have the same number in the column `groups`.
    """
    if not len(rows):
        return [], []
    groups = np.zeros(len(rows), np.int64) if groups is None else groups[rows]
    numbers = np.array([_pack_numbers(listing, rows, groups) for listing in listings])
    is_packed = (numbers != _NO_PACK).all(axis=0)
    packed, numbers = rows[is_packed], numbers[:, is_packed]
    order = np.lexsort((listings[0].offsets[packed], *numbers))
    cuts = np.flatnonzero(np.diff(numbers[:, order]).any(axis=0)) + 1
    packs = [
        Pack(members, tuple(_segments(listing, members) for listing in listings))
        for members in np.split(packed[order], cuts)
        if members.size
    ]
    return packs, rows[~is_packed].tolist()


def scan_packed(
    packs: Sequence[Pack],
    pack_kernel: Callable[[Pack], Any],
    jobs: Mapping[int, Job],
    piece_kernel: Callable[[Piece], Any],
    merge: Callable[[Any, Any], Any] = keep_first,
    *,
    executor: ExecutorLike = None,
    label: str = "Scanning",
    most_threads: int = MOST_THREADS,
) -> list[tuple[Array, Any]]:
    """One scan of the packs, and of the other rows' `jobs`, which go as in `scan_pieces`.

    It gives pairs: some rows, and a sequence with a result for each. `pack_kernel` returns such a sequence for its
    pack. Tensors with no values are left out.
    """
    pack_jobs = [Job((pack.segments[0].array,), pack, pack.segments[0].array.shape) for pack in packs]
    kernel = partial(_run_kernel, pack_kernel, piece_kernel)
    results = scan_pieces(
        [*pack_jobs, *jobs.values()], kernel, merge, executor=executor, label=label, most_threads=most_threads
    )
    found = [(pack.rows, result) for pack, result in zip(packs, results, strict=False)]
    singles = {row: result for row, result in zip(jobs, results[len(packs) :], strict=True) if result is not None}
    if singles:
        found.append((np.array(list(singles)), list(singles.values())))
    return found


def join_ranges(data: Array, starts: Array, stops: Array) -> Array:
    """Ranges of a flat array, end to end. Ranges that touch are copied as one."""
    first = np.flatnonzero(np.concatenate([[True], starts[1:] != stops[:-1]]))
    last = np.append(first[1:], len(starts)) - 1
    runs = [data[start:stop] for start, stop in zip(starts[first].tolist(), stops[last].tolist(), strict=True)]
    return runs[0] if len(runs) == 1 else np.concatenate(runs)


def _run_kernel(pack_kernel: Callable[[Pack], Any], piece_kernel: Callable[[Piece], Any], piece: Piece) -> Any:
    context = piece.job.context
    return pack_kernel(context) if isinstance(context, Pack) else piece_kernel(piece)


def _pack_numbers(listing: Listing, rows: Array, groups: Array) -> Array:
    """For each of `rows`, a number that it shares with the tensors of its dtype and group that lie near it."""
    numbers = np.full(len(rows), _NO_PACK)
    is_small = ~listing.is_lazy[rows] & (listing.nbytes[rows] <= LARGEST_PACKED) & (listing.params[rows] > 0)
    small = np.flatnonzero(is_small)
    for dtype, same_dtype in group_rows(listing.dtypes[rows[small]]):
        if dtype.kind != "block" and dtype.block_values > 1:  # a tensor may end in mid-byte
            continue
        positions = small[same_dtype]
        chosen = rows[positions]
        offsets, files = listing.offsets[chosen], pd.factorize(listing.places[chosen])[0]
        keys = np.array([offsets % dtype.block_bytes, offsets // BLOCK_BYTES, files, groups[positions]])
        order = np.lexsort((offsets, *keys))
        gaps = np.diff(offsets[order]) - listing.nbytes[chosen[order[:-1]]]
        starts_pack = (gaps > _WIDEST_GAP) | np.diff(keys[:, order]).any(axis=0)
        numbers[positions[order]] = numbers.max() + np.cumsum(np.concatenate([[True], starts_pack]))
    return numbers


def _segments(listing: Listing, rows: Array) -> Segments:
    dtype, offsets = listing.dtypes[rows[0]], listing.offsets[rows]
    first = int(offsets.min())
    starts = (offsets - first) // dtype.block_bytes * dtype.block_values
    stops = starts + listing.params[rows]
    return Segments(StoredArray(listing.places[rows[0]], first, (int(stops.max()),), dtype), starts, stops)
