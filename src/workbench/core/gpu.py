"""Reducing torch tensors on the GPU that holds them, with torch's own operations.

Tensors are cut into blocks, and blocks of one size become the rows of a matrix, so that one launch serves many small
tensors. Nothing waits for a GPU until all its work is launched. Whatever is not settled here is left to the block
scan, which copies it to the host.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, reduce
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from workbench.core import tiles
from workbench.core.arrays import LazyArray
from workbench.core.listing import Listing
from workbench.core.progress import Progress
from workbench.core.types import Array

Partial = TypeVar("Partial")
Tensor = Any  # torch is imported only by the user

WORK_BYTES = 224 << 20  # of a GPU's memory; the rest of a scan's 256 MB is for results
SMALLEST, LARGEST = 1e-100, 1e100  # magnitudes whose squares can be summed in float64
# CUDA can widen these in every torch 2. Asking it for a cast that it lacks would break the user's whole process.
_DTYPES = frozenset(
    {"bfloat16", "float16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"}
    | {"bool", "uint8", "int8", "int16", "int32", "int64"}
)


class Reduction(NamedTuple, Generic[Partial]):
    """One way to measure blocks, which may hold for some values only."""

    # From a matrix for each array of a job, one row a block, to float64 vectors with one entry a block.
    # The matrices may be views of the user's tensors: never write to them.
    launch: Callable[..., Sequence[Tensor]]
    # From one block's entries, after its number of values, to its result. None where they cannot be trusted.
    finish: Callable[..., Partial | None]
    bytes_per_value: int  # the most that `launch` holds at once


class _Block(NamedTuple):
    row: int
    size: int
    views: tuple[Tensor, ...]


@cache
def _has_float64(device: Any) -> bool:
    """Some cards that pose as CUDA, such as Iluvatar's, give zeros for float64 and raise no error."""
    torch = sys.modules["torch"]
    terms = torch.tensor([1, 2.0**-40], dtype=torch.float32, device=device)
    return terms.double().sum().item() == 1 + 2.0**-40


@contextmanager
def unless_full() -> Iterator[None]:
    """Give up on a GPU that training has filled. The block scan needs next to none of its memory."""
    with suppress(sys.modules["torch"].cuda.OutOfMemoryError):
        yield


def tensor_of(array: LazyArray) -> Tensor | None:
    """The array as a torch tensor, if it can be reduced where it lies."""
    tensor = array.gpu_tensor() if array.size and array.dtype.name in _DTYPES else None
    if tensor is not None:
        with unless_full():
            return tensor if _has_float64(tensor.device) else None
    return None


def jobs_on_gpus(listings: Sequence[Listing], rows: Array) -> dict[int, tuple[Tensor, ...]]:
    """Those of `rows` that lie on a GPU in every listing, each with its tensors."""
    if "torch" not in sys.modules:
        return {}
    jobs = {}
    for row in rows[np.all([listing.is_lazy[rows] for listing in listings], axis=0)].tolist():
        tensors = tuple(tensor_of(listing.places[row]) for listing in listings)
        if all(tensor is not None for tensor in tensors):
            jobs[row] = tensors
    return jobs


def reduce_jobs(
    jobs: Mapping[int, tuple[Tensor, ...]],
    reduction: Reduction[Partial],
    merge: Callable[[Partial, Partial], Partial],
    label: str,
) -> dict[int, Partial]:
    """The merged result of each job, less the jobs with a block whose result cannot be trusted."""
    if not jobs:
        return {}
    parts: dict[int, list[Any]] = defaultdict(list)
    with unless_full():
        for block, numbers in _run(jobs, reduction, label):
            parts[block.row].append(reduction.finish(block.size, *numbers))
    return {row: reduce(merge, found) for row, found in parts.items() if None not in found}


def _run(
    jobs: Mapping[int, tuple[Tensor, ...]], reduction: Reduction[Any], label: str
) -> list[tuple[_Block, list[float]]]:
    """Each block with its numbers. A job runs on the device of its first tensor."""
    torch = sys.modules["torch"]
    blocks: dict[Any, list[_Block]] = defaultdict(list)  # by device
    results = defaultdict(list)
    total = sum(tensor.numel() * tensor.element_size() for tensors in jobs.values() for tensor in tensors)
    with Progress(label, total) as progress, torch.autocast("cuda", enabled=False):
        for batch in _batches(jobs, reduction.bytes_per_value):
            device = batch[0].views[0].device
            sides = zip(*(block.views for block in batch), strict=True)
            results[device].append(torch.stack(reduction.launch(*(_matrix(views, device) for views in sides)), dim=1))
            blocks[device] += batch
            progress.advance(len(batch) * batch[0].size * sum(view.element_size() for view in batch[0].views))
    return [pair for device in blocks for pair in zip(blocks[device], torch.cat(results[device]).tolist(), strict=True)]


def _batches(jobs: Mapping[int, tuple[Tensor, ...]], bytes_per_value: int) -> Iterator[list[_Block]]:
    """Blocks with the same size, dtypes and devices, as many at a time as fit in `WORK_BYTES`."""
    alike: dict[tuple[Any, ...], list[_Block]] = defaultdict(list)
    for row, tensors in jobs.items():
        # Each side may be a copy, if it was joined to other blocks, had strides, or came from another GPU.
        most = WORK_BYTES // (bytes_per_value + sum(tensor.element_size() for tensor in tensors))
        kinds = tuple((tensor.dtype, tensor.device) for tensor in tensors)
        for views in _cut(tensors, most):
            size = views[0].numel()
            alike[size, most // size, kinds].append(_Block(row, size, views))
    # The largest come first, so that torch's allocator can reuse their memory for the rest.
    for (_, count, _), blocks in sorted(alike.items(), key=lambda item: -item[0][0] * min(item[0][1], len(item[1]))):
        for start in range(0, len(blocks), count):
            yield blocks[start : start + count]


def _cut(tensors: tuple[Tensor, ...], most_values: int) -> list[tuple[Tensor, ...]]:
    if tensors[0].numel() <= most_values:
        return [tensors]
    shape = tuple(tensors[0].shape)
    tile = tiles.row_major_tile(shape, 1 << most_values.bit_length() - 1)  # a power of two divides into even runs
    return [tuple(tensor[box] for tensor in tensors) for box in tiles.boxes(shape, tile)]


def _matrix(views: Sequence[Tensor], device: Any) -> Tensor:
    """Blocks of one size as the rows of a matrix on `device`."""
    torch, dtype = sys.modules["torch"], views[0].dtype
    rows = [view.reshape(1, -1) for view in views]
    if len(rows) == 1:
        return rows[0].to(device)
    if views[0].element_size() == 1:  # older torch cannot join float8 tensors
        return torch.cat([row.view(torch.uint8) for row in rows]).view(dtype).to(device)
    return torch.cat(rows).to(device)


def widened(matrix: Tensor) -> Tensor:
    """A float64 copy, which may be written to."""
    return matrix.to(sys.modules["torch"].float64, copy=True)


def norms(matrix: Tensor, order: float = 2) -> Tensor:
    return sys.modules["torch"].linalg.vector_norm(matrix, order, dim=1)


def count_true(mask: Tensor) -> Tensor:
    return mask.sum(dim=1, dtype=sys.modules["torch"].float64)


def count_nonzero(matrix: Tensor) -> Tensor:
    """For each row of a float64 matrix. torch's function of this name makes two copies on a GPU, and this none."""
    if matrix.shape[1] == 1:  # torch has a shortcut for the norm of one value, which has not always heeded the order
        return count_true(matrix != 0)
    return norms(matrix, 0)
