"""Lazy arrays of another size than their source: padded, cropped or interpolated. These make up or lose values."""

from functools import cached_property
from math import isqrt

import numpy as np

from workbench.core import dtypes, layout, tiles
from workbench.core.arrays import LazyArray, zeros
from workbench.core.dtypes import Array, DType
from workbench.core.errors import ArgumentError
from workbench.core.tiles import Box

_BLOCK_VALUES = 1 << 20
_CUBIC = -0.75  # the kernel's parameter, as in torch and OpenCV


def resize(array: LazyArray, size: int, axis: int = 0, fill: str = "zero") -> LazyArray:
    """Crop or pad the end of one axis. New entries are zero, or the mean of the old ones along that axis."""
    axis, size = layout.normal_axis(axis, array.shape), layout.whole_number(size, "The size")
    if fill not in ("zero", "mean") or size < 0:
        raise ArgumentError(f'The size must not be negative and fill must be "zero" or "mean", not {size}, {fill!r}.')
    if size <= array.shape[axis]:
        return layout.crop_axis(array, axis, 0, size)
    shape = (*array.shape[:axis], size - array.shape[axis], *array.shape[axis + 1 :])
    padding = zeros(shape, array.dtype) if fill == "zero" else _Mean(array, axis, shape[axis])
    return layout.concatenate([array, padding], axis)


def interpolate(array: LazyArray, size: int, axis: int = 0, grid: bool = True, keep: int = 0) -> LazyArray:
    """Resample one axis, after its first `keep` entries: bicubically as a square grid, or linearly as a line."""
    axis = layout.normal_axis(axis, array.shape)
    size, keep = layout.whole_number(size, "The size"), layout.whole_number(keep, "keep=")
    old, new = array.shape[axis] - keep, size - keep
    if keep < 0 or min(old, new) < 1 or (grid and (isqrt(old) ** 2 != old or isqrt(new) ** 2 != new)):
        kind = "square numbers" if grid else "positive"
        raise ArgumentError(f"With keep={keep}, {old} positions become {new}, and both must be {kind}.")
    resampled = _Resampled(layout.crop_axis(array, axis, keep, keep + old), axis, new, grid)
    return layout.concatenate([layout.crop_axis(array, axis, 0, keep), resampled], axis) if keep else resampled


def _as_carrier(values: Array, dtype: DType) -> Array:
    return values.astype(dtype.raw_type).view(dtype.carrier)


class _AlongAxis(LazyArray):
    def __init__(self, base: LazyArray, axis: int, size: int) -> None:
        self.parts, self.axis, self.dtype = (base,), axis, base.dtype.decoded
        self.shape = (*base.shape[:axis], size, *base.shape[axis + 1 :])
        if self.dtype.kind != "float" or self.dtype.bits < dtypes.FLOAT16.bits or not base.shape[axis]:
            raise ArgumentError(f"New values need floats of 16 bits or more to be made from, not {base.dtype}.")


class _Mean(_AlongAxis):
    @cached_property
    def _mean(self) -> Array:
        base, axis = self.parts[0], self.axis
        total = np.zeros((*self.shape[:axis], 1, *self.shape[axis + 1 :]))
        for box in tiles.boxes(base.shape, base.tile(_BLOCK_VALUES)):
            total[(*box[:axis], slice(None), *box[axis + 1 :])] += base.values(box).sum(axis, np.float64, keepdims=True)
        return _as_carrier(total / base.shape[axis], self.dtype)

    def read(self, box: Box) -> Array:
        return np.broadcast_to(self._mean, self.shape)[box]


class _Resampled(_AlongAxis):
    def __init__(self, base: LazyArray, axis: int, size: int, grid: bool) -> None:
        super().__init__(base, axis, size)
        self.grid = grid

    def read(self, box: Box) -> Array:
        base, axis = self.parts[0], self.axis
        old, new = base.shape[axis], self.shape[axis]
        values = np.moveaxis(base.values((*box[:axis], slice(0, old), *box[axis + 1 :])), axis, 0)
        wanted = np.arange(new)[box[axis]]
        if self.grid:
            old, new = isqrt(old), isqrt(new)
            down, across = _taps(wanted // new, old, new, cubic=True), _taps(wanted % new, old, new, cubic=True)
            taps = [(row * old + column, a * b) for row, a in down for column, b in across]
        else:
            taps = _taps(wanted, old, new, cubic=False)
        total = np.zeros((len(wanted), *values.shape[1:]))
        for positions, weights in taps:
            total += values[positions] * weights.reshape(-1, *[1] * (values.ndim - 1))
        return _as_carrier(np.moveaxis(total, 0, axis), self.dtype)


def _taps(wanted: Array, old: int, new: int, cubic: bool) -> list[tuple[Array, Array]]:
    """For each neighbour of the wanted positions: where it is and how much it counts. Corners are not aligned."""
    centres = (wanted + 0.5) * old / new - 0.5
    taps = []
    for offset in (-1, 0, 1, 2) if cubic else (0, 1):
        positions = np.floor(centres).astype(np.intp) + offset
        x = np.abs(centres - positions)
        near, far = ((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1, _CUBIC * (((x - 5) * x + 8) * x - 4)
        taps.append((positions.clip(0, old - 1), np.where(x <= 1, near, far) if cubic else 1 - x))
    return taps
