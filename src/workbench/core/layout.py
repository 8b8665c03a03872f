"""Lazy arrays that rearrange others: transposes, crops, reshapes and joins. No value is rounded."""

import operator
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from workbench.core import tiles
from workbench.core.arrays import LazyArray
from workbench.core.errors import ArgumentError
from workbench.core.stored import StoredArray
from workbench.core.text import shape_text, some
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array

_RESHAPE_SLACK = 1 << 16  # values that a reshape may read beyond twice what it needs


def whole_number(value: Any, what: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentError(f"{what} must be a whole number, not {value!r:.60}.") from None


def normal_axis(axis: int, shape: Shape) -> int:
    if not -len(shape) <= whole_number(axis, "An axis") < len(shape):
        raise ArgumentError(f"Shape {shape_text(shape)} has no axis {axis}.")
    return axis % len(shape)


def resolve_shape(shape: Sequence[int], count: int) -> Shape:
    """`shape` with its one `-1` worked out so that it holds `count` values."""
    sizes = [whole_number(size, "A size") for size in shape]
    known = prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known > 0:
        sizes[sizes.index(-1)] = count // known
    if prod(sizes) != count or min(sizes, default=0) < 0:
        raise ArgumentError(f"{count:,} values do not fill shape {shape_text(shape)}.")
    return tuple(sizes)


def transpose(array: LazyArray, axes: Sequence[int] | None = None) -> LazyArray:
    """Reorder the axes as `numpy.transpose` does."""
    plain = tuple(range(len(array.shape)))
    if not isinstance(axes, Iterable | None):
        raise ArgumentError(f"axes= takes the order of all the axes, such as {plain[::-1]}, not {axes!r:.60}.")
    order = plain[::-1] if axes is None else tuple(normal_axis(axis, array.shape) for axis in axes)
    if tuple(sorted(order)) != plain:
        raise ArgumentError(f"{order} is not an order of the axes of shape {shape_text(array.shape)}.")
    if isinstance(array, _Transposed):
        return transpose(array.parts[0], [array.axes[axis] for axis in order])
    return array if order == plain else _Transposed(array, order)


def crop(array: LazyArray, box: Sequence[slice]) -> LazyArray:
    """The part under slices with no step; axes without a slice stay whole."""
    sides = [*box, *[slice(None)] * (len(array.shape) - len(box))]
    ranges = [range(size)[side] for side, size in zip(sides, array.shape, strict=True)]
    exact = tuple(slice(part.start, part.start + len(part)) for part in ranges)
    return array if exact == tiles.whole(array.shape) else _Cropped(array, exact)


def crop_axis(array: LazyArray, axis: int, start: int, stop: int) -> LazyArray:
    return crop(array, [*[slice(None)] * normal_axis(axis, array.shape), slice(start, stop)])


def reshape(array: LazyArray, shape: Sequence[int]) -> LazyArray:
    """The same values in row-major order under another shape, which may have one `-1`."""
    sizes = resolve_shape(shape, array.size)
    if sizes == array.shape:
        return array
    if isinstance(array, _Reshaped):
        return reshape(array.parts[0], sizes)
    if type(array) is StoredArray and array.row_major and sizes and sizes[-1] % array.dtype.block_values == 0:
        return StoredArray(array.source, array.offset, sizes, array.dtype, None, array.big_endian)
    return _Reshaped(array, sizes)


def concatenate(arrays: Sequence[LazyArray], axis: int = 0) -> LazyArray:
    """Join arrays of one dtype along an existing axis."""
    if not arrays:
        raise ArgumentError("There is nothing to join.")
    axis = normal_axis(axis, arrays[0].shape)
    if len({(len(array.shape), array.shape[:axis], array.shape[axis + 1 :]) for array in arrays}) > 1:
        raise ArgumentError(f"Shapes {some(array.shape for array in arrays)} differ beside axis {axis}.")
    if len(kinds := {array.dtype.decoded.name for array in arrays}) > 1:
        raise ArgumentError(f"Dtypes {some(sorted(kinds))} cannot be joined. Cast them to one dtype first.")
    return arrays[0] if len(arrays) == 1 else _Joined(tuple(arrays), axis)


def stack(arrays: Sequence[LazyArray], axis: int = 0) -> LazyArray:
    """Join arrays of one shape along a new axis."""
    at = normal_axis(axis, (*arrays[0].shape, len(arrays))) if arrays else 0
    return concatenate([reshape(array, (*array.shape[:at], 1, *array.shape[at:])) for array in arrays], at)


class _Transposed(LazyArray):
    def __init__(self, base: LazyArray, axes: Shape) -> None:
        self.parts, self.axes, self.dtype = (base,), axes, base.dtype.decoded
        self.shape = tuple(base.shape[axis] for axis in axes)

    def read(self, box: Box) -> Array:
        return self.parts[0].read(tuple(box[self.axes.index(axis)] for axis in range(len(box)))).transpose(self.axes)

    def tile(self, values: int) -> Shape:
        sides = self.parts[0].tile(values)
        return tuple(sides[axis] for axis in self.axes)

    def gpu_tensor(self) -> Any:
        tensor = self.parts[0].gpu_tensor()
        return None if tensor is None else tensor.permute(self.axes)


class _Cropped(LazyArray):
    def __init__(self, base: LazyArray, box: Box) -> None:
        self.parts, self.box, self.dtype, self.shape = (base,), box, base.dtype.decoded, tiles.extents(box)

    def read(self, box: Box) -> Array:
        return self.parts[0].read(tiles.within(self.box, box))

    def tile(self, values: int) -> Shape:
        return _clipped(self.parts[0].tile(values), self.shape)

    def gpu_tensor(self) -> Any:
        tensor = self.parts[0].gpu_tensor()
        return None if tensor is None else tensor[self.box]


def _clipped(tile: Shape, shape: Shape) -> Shape:
    return tuple(max(1, min(side, size)) for side, size in zip(tile, shape, strict=True))


class _Joined(LazyArray):
    def __init__(self, parts: tuple[LazyArray, ...], axis: int) -> None:
        self.parts, self.axis, self.dtype = parts, axis, parts[0].dtype.decoded
        self.starts = [0, *accumulate(part.shape[axis] for part in parts)]
        self.shape = (*parts[0].shape[:axis], self.starts[-1], *parts[0].shape[axis + 1 :])

    def read(self, box: Box) -> Array:
        axis, side = self.axis, box[self.axis]
        if 0 in tiles.extents(box):
            return np.empty(tiles.extents(box), self.dtype.carrier)
        blocks = []
        for number in range(bisect_right(self.starts, side.start) - 1, bisect_right(self.starts, side.stop - 1)):
            start, stop = self.starts[number : number + 2]
            inside = slice(max(side.start, start) - start, min(side.stop, stop) - start)
            blocks.append(self.parts[number].read((*box[:axis], inside, *box[axis + 1 :])))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis)

    def tile(self, values: int) -> Shape:
        largest = max(self.parts, key=lambda part: part.size)
        sides = list(largest.tile(values))
        if sides[self.axis] >= largest.shape[self.axis]:  # take several small parts at once
            sides[self.axis] *= max(1, values // prod(sides))
        return _clipped(tuple(sides), self.shape)


class _Reshaped(LazyArray):
    """Axes fall into groups that hold the same values on both sides; each group is handled as one flat axis."""

    def __init__(self, base: LazyArray, shape: Shape) -> None:
        self.parts, self.shape, self.dtype = (base,), shape, base.dtype.decoded
        self.groups = _axis_groups(shape, base.shape)

    def read(self, box: Box) -> Array:
        base, sizes = self.parts[0], tiles.extents(box)
        if 0 in sizes:
            return np.empty(sizes, self.dtype.carrier)
        covers = [_cover(box[new], self.shape[new], base.shape[old]) for new, old in self.groups]
        counts = [prod(tiles.extents(cover)) for cover in covers]
        if prod(counts) > 2 * prod(sizes) + _RESHAPE_SLACK:
            return self._read_halves(box, counts)
        block = base.read(tuple(side for cover in covers for side in cover)).reshape(counts)
        for axis, ((new, old), cover) in enumerate(zip(self.groups, covers, strict=True)):
            starts, length = tiles.run_starts(box[new], self.shape[new])
            origin = tiles.flat_start(cover, base.shape[old])
            if len(starts) == 1:
                block = block[(*[slice(None)] * axis, slice(starts[0] - origin, starts[0] - origin + length))]
            else:
                block = block.take(np.add.outer(np.array(starts) - origin, np.arange(length)).reshape(-1), axis)
        return block.reshape(sizes)

    def _read_halves(self, box: Box, counts: list[int]) -> Array:
        sizes = tiles.extents(box)
        waste = [count / prod(sizes[new]) for count, (new, _) in zip(counts, self.groups, strict=True)]
        worst = self.groups[waste.index(max(waste))][0]
        axis = next(axis for axis in range(worst.start, worst.stop) if sizes[axis] > 1)
        middle = box[axis].start + sizes[axis] // 2
        halves = slice(box[axis].start, middle), slice(middle, box[axis].stop)
        return np.concatenate([self.read((*box[:axis], half, *box[axis + 1 :])) for half in halves], axis)

    def tile(self, values: int) -> Shape:
        sides = self.parts[0].tile(values)
        return tuple(n for new, old in self.groups for n in tiles.row_major_tile(self.shape[new], prod(sides[old])))


def _axis_groups(new: Shape, old: Shape) -> list[tuple[slice, slice]]:
    """Pair off runs of axes with equal products."""
    new_ends = {count: end for end, count in enumerate(accumulate(new, int.__mul__, initial=1))}
    old_ends = {count: end for end, count in enumerate(accumulate(old, int.__mul__, initial=1))}
    cuts = sorted((new_ends[count], old_ends[count]) for count in new_ends.keys() & old_ends.keys())
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in zip([(0, 0), *cuts], cuts, strict=False)]


def _cover(box: Box, shape: Shape, other: Shape) -> Box:
    """The smallest single run, as a box in `other`, that holds every value of `box` in `shape`."""
    first = tiles.flat_start(box, shape)
    last = tiles.flat_start(tuple(slice(side.stop - 1, side.stop) for side in box), shape)
    cover, spread = [], False
    for size, stride in zip(other, tiles.row_major_strides(other), strict=True):
        low, high = first // stride % size, last // stride % size
        cover.append(slice(0, size) if spread else slice(low, high + 1))
        spread = spread or low != high
    return tuple(cover)
