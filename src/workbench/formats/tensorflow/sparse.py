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
    return _Sparse(stored, levels, shape) if places == stored.size else None


def _indices(pages: Pages, table: Table | None, kind: int) -> LazyArray | None:
    if table is None or kind not in _INDEX_TYPES or not (field := table.Offset(4)):
        return None
    vector = Vector(table.Vector(field), table.VectorLen(field), np.dtype(_INDEX_TYPES[kind]))
    pages.source._check_range(vector.offset, vector.nbytes)
    return StoredArray(pages.source, vector.offset, (vector.length,), dtypes.from_numpy(vector.kind))


class _Sparse(LazyArray):
    def __init__(self, stored: LazyArray, levels: list[_Level], shape: Shape) -> None:
        self.parts, self.levels, self.shape, self.dtype = (stored,), levels, shape, stored.dtype

    def tile(self, values: int) -> Shape:
        return tiles.row_major_tile(self.shape, max(values, self.parts[0].size))  # each read walks all kept values

    def read(self, box: Box) -> Array:
        block = np.zeros(tiles.extents(box), self.dtype.carrier)
        flat, stored = self._places(), self.parts[0]
        values, inside = stored.read(tiles.whole(stored.shape)), np.zeros_like(flat)
        for axis, side in enumerate(box):
            index = flat // prod(self.shape[axis + 1 :]) % self.shape[axis] - side.start
            kept = (index >= 0) & (index < block.shape[axis])
            flat, values, inside = flat[kept], values[kept], (inside * block.shape[axis] + index)[kept]
        block.reshape(-1)[inside] = values
        return block

    def _places(self) -> Array:
        """The row-major place of each kept value in the dense tensor."""
        flat = np.zeros(1, np.int64)
        for size, stride, segments, indices in self.levels:
            if segments is None or indices is None:
                flat = (flat[:, None] + stride * np.arange(size if flat.size else 0)).reshape(-1)
                continue
            starts, kept = segments.values().astype(np.int64), indices.values().astype(np.int64)
            counts = np.diff(starts)
            if starts[0] or starts[-1] != kept.size or (counts < 0).any() or ((kept < 0) | (kept >= size)).any():
                raise FormatError(
                    f"{self.sources()[0].name} is damaged: the indices of a sparse tensor do not fit its shape. "
                    "Convert or download the model again."
                )
            flat = np.repeat(flat, counts) + stride * kept
        return flat
