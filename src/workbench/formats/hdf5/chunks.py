"""Datasets that are stored in chunks, which may be compressed.

h5py says where the chunks lie. The usual filters are undone here: HDF5 lets a deflated chunk grow without bound, and
the one worker process would keep a scan to one thread. Any other filter is left to h5py.
"""

from itertools import product
from math import prod

import numpy as np
from zlib_ng import zlib_ng

from workbench.core import tiles
from workbench.core.arrays import LazyArray
from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource, reading, unless_stopped
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.formats.hdf5.library import ask
from workbench.formats.hdf5.records import DEFLATE, FLETCHER32, OWN_FILTERS, SHUFFLE, ChunkIndex, Dataset

_FILTER_OVERHEAD = 1 << 12  # bytes that an earlier filter may have added to a chunk
_WORDS_AT_ONCE = 1 << 20


class ChunkedArray(LazyArray):
    source: ByteSource

    def __init__(self, source: ByteSource, dataset: Dataset) -> None:
        self.source, self.dataset, self.shape, self.dtype = source, dataset, dataset.shape, dataset.dtype
        self._stored_type = self.dtype.carrier.newbyteorder(">" if dataset.is_big_endian else "<")
        self._index = dataset.chunks

    def tile(self, values: int) -> Shape:
        chunk = self.dataset.chunk
        grid = tuple(-(-size // side) for size, side in zip(self.shape, chunk, strict=True))
        counts = tiles.row_major_tile(grid, max(1, values // prod(chunk)))
        return tuple(min(count * side, size) for count, side, size in zip(counts, chunk, self.shape, strict=True))

    def read(self, box: Box) -> Array:
        block = self._read_here(box) if set(self.dataset.filters) <= set(OWN_FILTERS) else self._read_in_worker(box)
        return block.astype(block.dtype.newbyteorder("="), copy=False).view(self.dtype.carrier)

    def _read_in_worker(self, box: Box) -> Array:
        size = self.dtype.nbytes(prod(self.dataset.chunk) + prod(tiles.extents(box)))
        block: Array = ask(self.source, "values", self.dataset.path, box, decoded_bytes=size)
        return block

    def _read_here(self, box: Box) -> Array:
        block, chunk = np.empty(tiles.extents(box), self._stored_type), self.dataset.chunk
        sides = zip(box, chunk, strict=True)
        starts = [range(wanted.start - wanted.start % side, wanted.stop, side) for wanted, side in sides]
        with reading():
            for corner in unless_stopped(product(*starts)) if block.size else ():
                part = tuple(
                    slice(max(start, wanted.start), min(start + side, wanted.stop))
                    for start, side, wanted in zip(corner, chunk, box, strict=True)
                )
                block[_from_corner(part, tuple(wanted.start for wanted in box))] = self._read_part(corner, part)
        return block

    def _chunks(self) -> ChunkIndex:
        if self._index is None:
            self._index = ask(self.source, "chunks", self.dataset.path)
        return self._index

    def _read_part(self, corner: Shape, part: Box) -> Array:
        """The part of one chunk that lies in a box of the whole array."""
        dataset = self.dataset
        if (chunk := self._chunks().get(corner)) is None:
            return np.frombuffer(dataset.fill, self._stored_type)
        size, item = prod(dataset.chunk) * self._stored_type.itemsize, self._stored_type.itemsize
        data = self.source.read(chunk.offset, chunk.size)
        for number, kind in reversed(list(enumerate(dataset.filters))):
            if chunk.skipped_filters >> number & 1:
                continue
            if kind == DEFLATE:
                data = self._inflated(data, size + _FILTER_OVERHEAD)
            elif kind == FLETCHER32:
                data = self._verified(data)
            elif kind == SHUFFLE:
                whole = len(data) - len(data) % item
                data = np.frombuffer(data, np.uint8, whole).reshape(item, -1).T.tobytes() + data[whole:]
        if len(data) != size:
            raise self._damaged(f"it holds {len(data):,} bytes, and its shape needs {size:,}")
        return np.frombuffer(data, self._stored_type).reshape(dataset.chunk)[_from_corner(part, corner)]

    def _inflated(self, data: bytes, most: int) -> bytes:
        inflater = zlib_ng.decompressobj()
        try:
            inflated: bytes = inflater.decompress(data, most)
        except zlib_ng.error as error:  # type: ignore[misc]
            raise self._damaged(str(error)) from None
        if not inflater.eof:
            raise self._damaged("it holds more than its shape needs" if len(inflated) == most else "it ends early")
        return inflated

    def _verified(self, data: bytes) -> bytes:
        data, recorded = data[:-4], int.from_bytes(data[-4:], "little")
        words = np.frombuffer(data + bytes(len(data) % 2), ">u2")
        total = total_of_totals = 0
        for start in range(0, words.size, _WORDS_AT_ONCE):
            running = words[start : start + _WORDS_AT_ONCE].cumsum(dtype=np.uint64)
            total_of_totals += total * running.size + int(running.sum())
            total += int(running[-1])
        if (total - (recorded & 0xFFFF)) % 0xFFFF or (total_of_totals - (recorded >> 16)) % 0xFFFF:
            raise self._damaged("its Fletcher-32 checksum is wrong")
        return data

    def _damaged(self, why: str) -> FormatError:
        name = self.dataset.path.decode(errors="replace")
        return FormatError(f"A chunk of {name!r:.200} in {self.source.name} is damaged ({why}). Copy the file again.")


def _from_corner(box: Box, corner: Shape) -> Box:
    return tuple(slice(side.start - start, side.stop - start) for side, start in zip(box, corner, strict=True))
