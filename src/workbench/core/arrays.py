"""The lazy array, and its simplest kinds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from workbench.core import dtypes, tiles
from workbench.core.dtypes import DType
from workbench.core.errors import UnreadableError
from workbench.core.sources import ByteSource
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array

# Mixed layouts need larger tiles than plain runs do, or each side's runs become too short.
_MIXED_LAYOUT_VALUES = 1 << 21


class LazyArray(ABC):
    """An array that can yield any rectangular block. Instances are immutable and can be pickled."""

    shape: Shape
    dtype: DType
    parts: tuple["LazyArray", ...] = ()  # the arrays that this one is made from
    source: ByteSource | None = None  # the bytes that this one reads itself
    may_refuse = False  # it works out values that may not fit its dtype, and reading them then raises

    @abstractmethod
    def read(self, box: Box) -> Array:
        """A block in `dtype.carrier`, with any strides. It may be a view of a user's array: never write to it."""

    def read_into(self, box: Box, out: Array) -> bool:
        """Read a block straight into `out`, in the carrier. False, with nothing done, where that saves no copy."""
        return False

    def read_rows(self, rows: Array) -> Array | None:
        """The block of ascending places on the first axis, or None where reading boxes does as well."""
        return None

    def read_tiles(self, tile: Shape, start: int, stop: int) -> Iterator[Array]:
        """The blocks of `tiles.boxes(shape, tile, start, stop)`. Each may overwrite the one before."""
        return map(self.read, tiles.boxes(self.shape, tile, start, stop))

    def tile(self, values: int) -> Shape:
        """The shape of a block of about `values` values that is cheap to read."""
        return tiles.row_major_tile(self.shape, values)

    def encoded(self, box: Box) -> Array:
        """A block's row-major, little-endian bytes, as a file holds them. It must not split a quantised block."""
        return self.dtype.to_bytes(self.read(box))

    def values(self, box: Box | None = None) -> Array:
        """A block, or the whole array, as numbers that NumPy computes with correctly."""
        return self.dtype.values(self.read(tiles.whole(self.shape) if box is None else box))

    @property
    def may_have_checksum(self) -> bool:
        """Whether the bytes that this array reads itself may have a CRC in their file. It costs no read."""
        return self.source is not None and self.source.checksums is not None

    def stored_at(self) -> tuple[ByteSource, int] | None:
        """The source and offset at which those bytes start, where they lie in one place."""
        return None

    def gpu_tensor(self) -> Any:
        """The values as a view of a user's torch tensor on a GPU, or None where they are not one."""
        return None

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.dtype.nbytes(self.size))

    @property
    def why_unreadable(self) -> str:
        """Why the values cannot be had, or "" where they can."""
        return self.dtype.why_unreadable or next(filter(None, (part.why_unreadable for part in self.parts)), "")

    @property
    def remote(self) -> bool:
        return any(source.remote for source in self.sources())

    def leaves(self) -> Iterator["LazyArray"]:
        """The arrays at the bottom of this one, which read bytes or memory."""
        if not self.parts:
            yield self
        for part in self.parts:
            yield from part.leaves()

    def sources(self) -> list[ByteSource]:
        return [leaf.source for leaf in self.leaves() if leaf.source is not None]


def shared_tile(arrays: tuple[LazyArray, ...], values: int) -> Shape:
    """A tile that is cheap for several arrays of one shape."""
    return tiles.covering_tile([array.tile(values) for array in arrays], max(values, _MIXED_LAYOUT_VALUES))


def tile_by_strides(shape: Shape, strides: Shape, values: int) -> Shape:
    """The tile that is one run in memory, for any order of axes."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    sides = tiles.row_major_tile(tuple(shape[axis] for axis in order), values)
    return tuple(sides[order.index(axis)] for axis in range(len(shape)))


class MemoryArray(LazyArray):
    """A live view of a NumPy array. With `dtype`, `data` is that dtype's carrier."""

    def __init__(self, data: Array, dtype: DType | None = None) -> None:
        self.data, self.shape = data, data.shape
        self.dtype = dtype or dtypes.from_numpy(data.dtype)

    def read(self, box: Box) -> Array:
        if self.dtype.why_unreadable:
            raise UnreadableError(f"The values cannot be read: {self.dtype.why_unreadable}.")
        block = self.data[box] if box else self.data
        if not block.dtype.isnative:
            block = block.astype(block.dtype.newbyteorder("="))
        return block.view(self.dtype.carrier)

    def tile(self, values: int) -> Shape:
        return tile_by_strides(self.shape, self.data.strides, values)


def zeros(shape: Shape, dtype: DType) -> LazyArray:
    """An array of zeros that takes no memory."""
    return _Zeros(shape, dtype.decoded)


class _Zeros(LazyArray):
    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype

    def read(self, box: Box) -> Array:
        return np.zeros(tiles.extents(box), self.dtype.carrier)


class UnreadableArray(LazyArray):
    """A tensor that is listed but has no values to give: lost, on the meta device, or pickled.

    `why` completes the sentence "The values cannot be read: ...".
    """

    def __init__(self, shape: Shape, dtype: DType, why: str) -> None:
        self.shape, self.dtype, self._why = shape, dtype, why

    @property
    def why_unreadable(self) -> str:
        return self._why

    def read(self, box: Box) -> Array:
        raise UnreadableError(f"The values cannot be read: {self._why}.")

    def encoded(self, box: Box) -> Array:
        return self.read(box)


class MappedArray(LazyArray):
    """An elementwise function of arrays of one shape, from their carrier blocks to `dtype`'s carrier.

    The function must be picklable: a module-level function, or a `functools.partial` of one.
    """

    def __init__(self, function: Callable[..., Array], dtype: DType, *parts: LazyArray) -> None:
        self.function, self.dtype, self.parts, self.shape = function, dtype, parts, parts[0].shape

    def read(self, box: Box) -> Array:
        return np.asarray(self.function(*(part.read(box) for part in self.parts)))

    def tile(self, values: int) -> Shape:
        return shared_tile(self.parts, values)


def readable(name: str, array: LazyArray) -> LazyArray:
    """`array`, or an error that names the tensor and says why it has no values."""
    if why := array.why_unreadable:
        raise UnreadableError(f"The values of {name!r} cannot be read: {why}.")
    return array
