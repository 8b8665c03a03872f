"""The CPU reference's weights: which of them stay in memory, and products with them."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np

from workbench.axera.cpu.architecture import Tensors
from workbench.core import tiles
from workbench.core.arrays import LazyArray, MappedArray, MemoryArray
from workbench.core.casting.arrays import cast_array
from workbench.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from workbench.core.scan import Job, scan
from workbench.core.threads import Threads
from workbench.core.tiles import Box
from workbench.core.types import Array

_BLOCK_VALUES = 1 << 21
_ALIGNMENT = 64
_KERNEL_VALUES = 1 << 16  # a smaller matrix is not worth importing Numba for


def _as_float32(dtype: DType, block: Array) -> Array:
    return dtype.values(block).astype(np.float32, copy=False)


def _as_used(array: LazyArray) -> LazyArray:
    """A large 16-bit matrix as it is, since each token has to fetch all of it from memory; any other in float32."""
    is_large = len(array.shape) == 2 and array.size >= _KERNEL_VALUES
    if array.dtype is FLOAT32 or (is_large and array.dtype in (BFLOAT16, FLOAT16)):
        return array
    return MappedArray(partial(_as_float32, array.dtype), FLOAT32, array)


def held(layers: Sequence[Tensors], room: float) -> list[Tensors]:
    """The same tensors, with every vector and the first `room` bytes of matrices read into memory.

    Every token uses every weight, so evicting would gain nothing.
    """
    used = [{name: _as_used(array) for name, array in layer.items()} for layer in layers]
    kept = []
    for layer in used:
        for name, array in layer.items():
            if array.nbytes <= room or len(array.shape) != 2:
                kept.append((layer, name, array))
                room -= array.nbytes
    # One large buffer gets huge pages, which are quicker both to fill and to read.
    starts = np.cumsum([0, *(array.nbytes + -array.nbytes % _ALIGNMENT for _, _, array in kept)])
    buffer, jobs = np.empty(starts[-1], np.uint8), []
    for (layer, name, array), start in zip(kept, starts, strict=False):
        values: Array = np.ndarray(array.shape, array.dtype.carrier, buffer, start)
        layer[name] = MemoryArray(values, array.dtype)
        jobs.append(Job((array,), values))
    scan(jobs, _read_block, label="Reading")
    return used


def _read_block(job: Job, box: Box) -> bool:
    if not job.arrays[0].read_into(box, target := job.context[box]):
        target[...] = job.arrays[0].read(box)
    return True


class LayerWeights:
    """One of the results of `held`, as `cpu_layers.Weights`."""

    def __init__(self, tensors: Tensors, threads: Threads) -> None:
        self._tensors, self._threads = tensors, threads
        self._vectors = {name: array.values() for name, array in tensors.items() if len(array.shape) != 2}
        self._boxes = {
            name: list(tiles.boxes(array.shape, (max(_BLOCK_VALUES // array.shape[1], 1), array.shape[1])))
            for name, array in tensors.items()
            if name not in self._vectors
        }

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def vector(self, name: str) -> Array:
        return self._vectors[name]

    def multiply(self, rows: Array, name: str) -> Array:
        matrix, boxes = self._tensors[name], self._boxes[name]
        if len(rows) == 1 and matrix.dtype is not FLOAT32:
            return self._times_vector(matrix, boxes, rows[0])[None]
        wide = cast_array(matrix, FLOAT32)
        return np.concatenate([rows @ wide.read(box).T for box in boxes], axis=1)

    def _times_vector(self, matrix: LazyArray, boxes: list[Box], vector: Array) -> Array:
        from workbench.axera.cpu.kernels import matrix_times_vector
        from workbench.core.kernel_input import kernel_input

        out = np.empty(matrix.shape[0], np.float32)

        def fill(box: Box, _stop: threading.Event) -> None:
            matrix_times_vector(kernel_input(matrix.read(box), matrix.dtype), vector, out[box[0]])

        shared = [self._threads.submit(partial(fill, box)) for box in boxes[1:]]
        fill(boxes[0], threading.Event())
        for outcome in shared:
            self._threads.help_until(outcome)
            if error := outcome.get():
                raise error
        return out
