"""TFLite's sparse tensors, read as the dense ones that they stand for.

The axes are walked in a stated order, and after them those of a block, if there are blocks. Each step is a "level". It
either keeps every index, or lists the kept indices under each place of the level before, as a CSR matrix does.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np

from workbench.core import dtypes, limits, tiles
from workbench.core.arrays import LazyArray
from workbench.core.errors import FormatError
from workbench.core.stored import StoredArray
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.formats.tensorflow.flatbuffer import Pages, Table, Vector, lazy

_DENSE = 0
_INDEX_TYPES = {1: "<i4", 2: "<u2", 3: "u1"}  # by their number in the union SparseIndexVector
_SEGMENTS_SLOT, _INDICES_SLOT = 10, 14  # in a DimensionMetadata


class _Level(NamedTuple):
    size: int
    stride: int  # in the dense tensor
    segments: LazyArray | None = None  # where each earlier place's indices start
    indices: LazyArray | None = None


def sparse_array(pages: Pages, sparsity: Any, stored: StoredArray, shape: Shape) -> LazyArray | None:
    """`stored` is the kept values, flat. None where the levels do not fit them and the shape. No index is read yet."""
    rank, where = len(shape), pages.source.name
    limits.enforce(prod(shape), limits.BROADCAST_VALUES, "values in one sparse tensor", where)
    lengths = sparsity.TraversalOrderLength(), sparsity.DimMetadataLength(), rank + sparsity.BlockMapLength()
    if len(set(lengths)) > 1 or lengths[0] > 2 * rank or not rank or 0 in shape:
        return None
    order = sparsity.TraversalOrderAsNumpy().read(pages)
    blocked = sparsity.BlockMapAsNumpy().read(pages) if order[rank:] else []
    described = [lazy(sparsity.DimMetadata(level)) for level in range(len(order))]
    if [*sorted(order[:rank]), *order[rank:]] != list(range(len(order))):
        return None
    if blocked != [axis for axis in range(rank) if axis in blocked]:
        return None
    sides = {axis: level.DenseSize() for axis, level in zip(blocked, described[rank:], strict=True)}
    if any(side < 1 or shape[axis] % side for axis, side in sides.items()):
        return None

    strides = [prod(shape[axis + 1 :]) for axis in range(rank)]
    levels = [_Level(shape[axis] // sides.get(axis, 1), strides[axis] * sides.get(axis, 1)) for axis in order[:rank]]
    levels += [_Level(side, strides[axis]) for axis, side in sides.items()]
    places = 1
    for number, level in enumerate(described):
        if level.Format() == _DENSE:
            if level.DenseSize() != levels[number].size:
                return None
            places *= levels[number].size
            continue
        segments = _indices(pages, level._tab.child(_SEGMENTS_SLOT), level.ArraySegmentsType())
        indices = _indices(pages, level._tab.child(_INDICES_SLOT), level.ArrayIndicesType())
        if segments is None or indices is None or segments.size != places + 1:
            return None
        levels[number], places = levels[number]._replace(segments=segments, indices=indices), indices.size
    return _Sparse(stored, levels, shape, order[0]) if places == stored.size else None


def _indices(pages: Pages, table: Table | None, kind: int) -> LazyArray | None:
    if table is None or kind not in _INDEX_TYPES or not (field := table.Offset(4)):
        return None
    vector = Vector(table.Vector(field), table.VectorLen(field), np.dtype(_INDEX_TYPES[kind]))
    pages.source._check_range(vector.offset, vector.nbytes)
    return StoredArray(pages.source, vector.offset, (vector.length,), dtypes.from_numpy(vector.kind))


class _Sparse(LazyArray):
    """A run of the first level's indices owns one run of the kept values, so it is read in slabs along `axis`."""

    def __init__(self, stored: LazyArray, levels: list[_Level], shape: Shape, axis: int) -> None:
        self.parts, self.levels, self.shape, self.dtype, self.axis = (stored,), levels, shape, stored.dtype, axis
        self.step = shape[axis] // levels[0].size  # the side of a block

    def tile(self, values: int) -> Shape:
        steps = max(1, values * self.levels[0].size // self.size)
        return tuple(min(size, steps * self.step) if at == self.axis else size for at, size in enumerate(self.shape))

    def read(self, box: Box) -> Array:
        block, slab = np.zeros(tiles.extents(box), self.dtype.carrier), box[self.axis]
        flat, run = self._places(slab.start // self.step, -(-slab.stop // self.step))
        values, inside = self.parts[0].read((run,)), np.zeros_like(flat)
        for axis, side in enumerate(box):
            index = flat // prod(self.shape[axis + 1 :]) % self.shape[axis] - side.start
            kept = (index >= 0) & (index < block.shape[axis])
            flat, values, inside = flat[kept], values[kept], (inside * block.shape[axis] + index)[kept]
        block.reshape(-1)[inside] = values
        return block

    def _places(self, first: int, last: int) -> tuple[Array, slice]:
        """For these indices of the first level: the row-major place of each kept value, and their run in the file."""
        flat, start, stop = np.zeros(1, np.int64), 0, 1
        for number, (size, stride, segments, indices) in enumerate(self.levels):
            if segments is None or indices is None:
                flat = (flat[:, None] + stride * np.arange(size if flat.size else 0)).reshape(-1)
                start, stop = start * size, stop * size
            else:
                starts = segments.values((slice(start, stop + 1),)).astype(np.int64)
                self._require(starts[0] == 0 or start > 0)
                self._require(starts[-1] == indices.size or stop < segments.size - 1)
                self._require((np.diff(starts, prepend=0, append=indices.size) >= 0).all())
                start, stop = int(starts[0]), int(starts[-1])
                kept = indices.values((slice(start, stop),)).astype(np.int64)
                self._require(((kept >= 0) & (kept < size)).all())
                flat = np.repeat(flat, np.diff(starts)) + stride * kept
            if number == 0:
                wanted = np.flatnonzero((flat >= first * stride) & (flat < last * stride))
                start, stop = (int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else (0, 0)
                flat = flat[start:stop]
        return flat, slice(start, stop)

    def _require(self, is_sound: Any) -> None:
        if not is_sound:
            raise FormatError(
                f"{self.sources()[0].name} is damaged: the indices of a sparse tensor do not fit its shape. "
                "Convert or download the model again."
            )
