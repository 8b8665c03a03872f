"""Heatmap tiles. A cell holds the value of largest magnitude among all that it covers, so nothing can hide.

A float's bits, rotated so that the sign comes last, sort as integers by magnitude, with Inf and then NaN on top.
So the whole reduction is an integer maximum over these *keys*.
"""

import weakref
from collections import deque
from collections.abc import Mapping
from math import prod
from typing import NamedTuple

import numpy as np

from workbench.core import dtypes, layout
from workbench.core.arrays import LazyArray
from workbench.core.dtypes import Array
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.text import shape_text
from workbench.core.tiles import Box, Shape, whole

Pair = tuple[int, int]
_Patches = list[tuple[Pair, Array]]  # grids of keys, each with the position of its first cell

_KEPT_BYTES = 16 << 20  # of the reduction that a plane keeps from its first pass
_MOST_KEPT = 8  # reductions at a time, since a notebook's old widgets live until they are closed
_QUICK_VALUES = 12 << 20  # a view of more values than this is served from the kept reduction
_kept: deque["weakref.ref[Plane]"] = deque()


class ColourScale(NamedTuple):
    """Linear up to the `usual` magnitude, which lies at `knee` along the ramp, then logarithmic up to the `peak`.

    So an outlier is darker than anything else, and yet does not bleach the rest.
    """

    usual: float
    peak: float
    knee: float

    def along(self, values: Array) -> Array:
        """Positions on the ramp, from -1 to 1."""
        usual, peak, knee = self
        sizes = np.abs(values, dtype=np.float64)
        beyond = (np.log(np.maximum(sizes, usual)) - np.log(usual)) / (np.log(peak) - np.log(usual) or 1)
        return np.sign(values) * (knee * (np.minimum(sizes, usual) / usual) + (1 - knee) * beyond)

    @property
    def has_far_outlier(self) -> bool:
        return self.peak > 3 * self.usual


class Tile(NamedTuple):
    """Cell (i, j) covers `step` rows and columns from `origin + (i, j) * step`."""

    values: Array
    origin: Pair
    step: Pair

    def colour_scale(self) -> ColourScale:
        sizes = np.abs(self.values[np.isfinite(self.values)])
        sizes = sizes[sizes > 0]
        peak = float(sizes.max()) if sizes.size else 1.0
        usual = float(np.quantile(sizes[:: sizes.size // 20_000 | 1], 0.98, method="lower")) if sizes.size else 1.0
        return ColourScale(usual, peak, 0.55) if usual < peak / 1.5 else ColourScale(peak, peak, 0.8)


def shown_axes(shape: Shape) -> tuple[int, ...]:
    """The axes that a heatmap draws: the two longest, in their own order."""
    return tuple(sorted(sorted(range(len(shape)), key=shape.__getitem__)[-2:]))


class Plane:
    """An array seen as rows and columns. Other axes are held at a position by `at`, or else reduced as well."""

    def __init__(self, array: LazyArray, at: Mapping[int, int] = {}, executor: ExecutorLike = None) -> None:
        if not array.size:
            raise ArgumentError(f"Shape {shape_text(array.shape)} has no values to draw.")
        self._rank, self._at, self._executor = len(array.shape), dict(at), executor
        if self._rank < 2:
            array = layout.reshape(array, (1, array.size))
        self._axes = shown_axes(array.shape)
        self.shape: Pair = array.shape[self._axes[0]], array.shape[self._axes[1]]
        for axis, position in at.items():
            if axis in self._axes or not 0 <= axis < self._rank or not 0 <= position < array.shape[axis]:
                raise ArgumentError(f"Shape {shape_text(array.shape)} has no slice {position} on a spare axis {axis}.")
            array = layout.crop_axis(array, axis, position, position + 1)
        self._array = array
        self._kept: Array | None = None
        self._kept_step = _steps_within(self.shape, _KEPT_BYTES // _float_type(array.dtype).block_bytes)

    def tile(self, most: Pair, rows: Pair | None = None, columns: Pair | None = None) -> Tile:
        """A range of rows and columns, by default all, in at most about `most` cells down and across."""
        spans = [_clipped(span or (0, size), size) for span, size in zip((rows, columns), self.shape, strict=True)]
        steps = [_power_of_two((stop - start) / cells) for (start, stop), cells in zip(spans, most, strict=True)]
        values = prod(stop - start for start, stop in spans) * self._array.size // prod(self.shape)
        from_kept = values > _QUICK_VALUES or all(map(int.__ge__, steps, self._kept_step))
        if from_kept:
            steps = list(map(max, steps, self._kept_step))
        spans = [(start - start % step, stop + -stop % step) for (start, stop), step in zip(spans, steps, strict=True)]
        if from_kept:
            keys = self._reduction()
            for axis, ((start, stop), step, kept) in enumerate(zip(spans, steps, self._kept_step, strict=True)):
                keys = _pooled(keys[(*[slice(None)] * axis, slice(start // kept, stop // kept))], axis, 0, step // kept)
        else:
            keys = self._reduce(self._cropped(*spans), (steps[0], steps[1]))
        return Tile(_values(keys, self._array.dtype), (spans[0][0], spans[1][0]), (steps[0], steps[1]))

    def peak(self) -> tuple[Shape, float]:
        """The full index of a NaN, or else of an Inf, or else of the largest magnitude; and that value."""
        corner = [cell * step for cell, step in zip(_argmax(self._reduction()), self._kept_step, strict=True)]
        cell = self._cropped(*((start, start + step) for start, step in zip(corner, self._kept_step, strict=True)))
        place = [start + inside for start, inside in zip(corner, _argmax(self._reduce(cell, (1, 1))), strict=True)]
        fibre = self._cropped(*((start, start + 1) for start in place))
        keys = _keys(_bits(fibre.read(whole(fibre.shape)), fibre.dtype))
        index = dict(enumerate(_argmax(keys))) | self._at | dict(zip(self._axes, place, strict=True))
        value = _values(keys.max().reshape(1), fibre.dtype).item()
        return tuple(index.values())[len(index) - self._rank :], value

    def _cropped(self, *spans: Pair) -> LazyArray:
        sides = dict(zip(self._axes, spans, strict=True))
        return layout.crop(self._array, [slice(*sides.get(axis, [None])) for axis in range(len(self._array.shape))])

    def _reduction(self) -> Array:
        keys = self._kept
        if keys is None:
            keys = self._kept = self._reduce(self._array, self._kept_step)
            _kept.append(weakref.ref(self))
            if len(_kept) > _MOST_KEPT and (oldest := _kept.popleft()()):
                oldest._kept = None
        return keys

    def _reduce(self, array: LazyArray, step: Pair) -> Array:
        (patches,) = scan([Job((array,), (self._axes, step))], _patch, _join, executor=self._executor, label="Heatmap")
        assert patches
        cells = [-(-array.shape[axis] // size) for axis, size in zip(self._axes, step, strict=True)]
        grid = np.zeros(cells, patches[0][1].dtype)
        for (row, column), keys in patches:
            part = grid[row : row + keys.shape[0], column : column + keys.shape[1]]
            np.maximum(part, keys, out=part)
        return grid


def _clipped(span: Pair, size: int) -> Pair:
    start = min(max(int(span[0]), 0), size - 1)
    return start, min(max(int(span[1]), start + 1), size)


def _power_of_two(least: float) -> int:
    return 1 << (int(np.ceil(least)) - 1).bit_length()


def _steps_within(shape: Pair, cells: int) -> Pair:
    """The finest steps that leave at most `cells` cells, the longer side giving way first."""
    down = across = 1
    while (rows := -(-shape[0] // down)) * (columns := -(-shape[1] // across)) > cells:
        down, across = (2 * down, across) if rows >= columns else (down, 2 * across)
    return down, across


def _argmax(keys: Array) -> list[int]:
    return [int(position) for position in np.unravel_index(keys.argmax(), keys.shape)]


def _float_type(dtype: dtypes.DType) -> dtypes.DType:
    """The float type whose bits make a dtype's keys, which is the one that `kernel_input` gives."""
    if dtype in (dtypes.BFLOAT16, dtypes.FLOAT16):
        return dtype
    return dtypes.FLOAT32 if dtype.carrier == np.float32 or dtype.carrier.itemsize <= 2 else dtypes.FLOAT64


def _bits(block: Array, dtype: dtypes.DType) -> Array:
    if _float_type(dtype) is not dtype.decoded:
        from workbench.core.simd import kernel_input

        block = kernel_input(block, dtype)
    return block.view(f"u{block.itemsize}")


def _keys(bits: Array) -> Array:
    keys = bits << 1
    keys |= bits >> 8 * bits.itemsize - 1
    return keys


def _values(keys: Array, dtype: dtypes.DType) -> Array:
    kind = _float_type(dtype)
    values = kind.values((keys >> 1 | keys << 8 * keys.itemsize - 1).view(kind.carrier))
    return np.ascontiguousarray(values, np.promote_types(values.dtype, np.float32))


def _pooled(keys: Array, axis: int, start: int, step: int) -> Array:
    """The maximum over cells of `step` along an axis, for keys that begin at position `start`.

    Halving again and again keeps NumPy in long, vectorised loops, which a reduction over a short axis does not.
    """
    keys = keys.swapaxes(0, axis)
    while step > 1 and len(keys) > 1:
        alone = start % 2
        pairs = (len(keys) - alone) // 2
        halved = np.empty_like(keys[: (len(keys) + alone + 1) // 2])
        halved[0], halved[-1] = keys[0], keys[-1]  # either end may have no partner
        end = alone + 2 * pairs
        np.maximum(keys[alone:end:2], keys[alone + 1 : end : 2], out=halved[alone : alone + pairs])
        keys, start, step = halved, start // 2, step // 2
    return keys.swapaxes(0, axis)


def _patch(job: Job, box: Box) -> _Patches:
    (array,), (axes, step) = job.arrays, job.context
    bits, (row, column) = _bits(array.read(box), array.dtype), (box[axis].start for axis in axes)
    if bits.ndim == 2 and step[0] > 1 and bits.flags.carray:
        from workbench.analysis.heatmap_kernels import pool_row_keys

        keys = np.zeros((-(-(row % step[0] + len(bits)) // step[0]), bits.shape[1]), bits.dtype)
        pool_row_keys(bits, row % step[0], step[0], keys)
    else:
        spare = tuple(axis for axis in range(bits.ndim) if axis not in axes)
        keys = _pooled(_keys(bits).max(spare) if spare else _keys(bits), 0, row, step[0])
    return [((row // step[0], column // step[1]), _pooled(keys, 1, column, step[1]))]


def _join(patches: _Patches, more: _Patches) -> _Patches:
    """Patches on the same cells become one, or a stack of many slices would keep a grid for each."""
    joined: dict[tuple[Pair, Shape], Array] = {}
    for corner, keys in patches + more:
        earlier = joined.get((corner, keys.shape))
        joined[corner, keys.shape] = keys if earlier is None else np.maximum(earlier, keys)
    return [(corner, keys) for (corner, _), keys in joined.items()]
