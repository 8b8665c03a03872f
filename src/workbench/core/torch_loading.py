"""Loading tensors on to a torch device a block at a time, so that the host never holds a whole one."""

import threading
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from workbench.core import loading, tiles
from workbench.core.arrays import LazyArray, readable
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, require
from workbench.core.gpu import Tensor
from workbench.core.listing import Listing
from workbench.core.packs import Pack, find_packs, scan_packed
from workbench.core.scan import BLOCK_BYTES, Job, block_by_block, block_tile
from workbench.core.tiles import Box
from workbench.core.types import Array
from workbench.core.verifying import refuse_corrupt

_LIVE_VALUES = 1 << 23  # copied from GPU to GPU at once; for a view with strides, torch may make a temporary copy
_one_copy_at_a_time = threading.Lock()  # threads read side by side, but not every device can be used by two at once


def state_dict(checkpoint: Checkpoint, device: Any) -> dict[str, Tensor]:
    if _is_host(device):
        return loading.load_all(checkpoint, False, loading.torch_converter())
    loading.require_whole(checkpoint)
    listing = checkpoint.listing
    loaded = refuse_corrupt(listing, partial(_load_counted, listing, device), verb="loaded")
    return dict(zip(listing.names.tolist(), loading.with_ties(listing, loaded), strict=True))


def tensor(array: LazyArray, device: Any) -> Tensor:
    if _is_host(device):
        return loading.torch_converter()(array.dtype, loading.load(array, widen=False))
    return _load_counted(Listing.of({"": array}), device)[0]


def _torch() -> ModuleType:
    return require("torch", "to_torch()")


def _is_host(device: Any) -> bool:
    if device is None:
        return True
    torch = _torch()
    try:
        return torch.empty(0, device=device).device.type == "cpu"
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # it depends on the kind of device
        reason = str(error).strip().partition("\n")[0]
        raise ArgumentError(f"torch cannot put tensors on the device {device!r:.60}: {reason}") from error


def _load_counted(listing: Listing, device: Any) -> dict[int, Tensor]:
    """A new tensor for each row that is not tied to an earlier one. All are allocated before anything is read."""
    torch = _torch()
    rows = np.flatnonzero(listing.counted)
    arrays = {row: readable(listing.names[row], listing.array(row)) for row in rows.tolist()}
    targets = {row: _allocate(array, device) for row, array in arrays.items()}
    packs, singles = find_packs([listing], rows)
    packs = [pack._replace(context=[targets[row] for row in pack.rows.tolist()]) for pack in packs]
    jobs = {}
    for row in singles:
        array = arrays[row]
        if not array.size:
            continue
        if (live := array.gpu_tensor()) is not None:
            for box in tiles.boxes(array.shape, array.tile(_LIVE_VALUES)):
                targets[row][box].copy_(live[box])
        else:
            tile = block_tile((array,), BLOCK_BYTES)
            jobs[row] = Job((array,), targets[row], tiles.in_whole_blocks(tile, 2) if _in_pairs(array) else tile)
    if torch.device(device).type == "cuda":
        # The scan's threads use the default stream, and the caller's may still be using memory that it has freed.
        torch.cuda.synchronize(device)
    scan_packed(packs, _fill_pack, jobs, block_by_block(_fill_block), label="Reading")
    return targets


def _in_pairs(array: LazyArray) -> bool:
    return loading.torch_holds_pairs(array.dtype, array.shape)


def _allocate(array: LazyArray, device: Any) -> Tensor:
    torch, shape = _torch(), array.shape
    sample = np.zeros(2 if _in_pairs(array) else 1, array.dtype.carrier)
    if _in_pairs(array):
        shape = (*shape[:-1], shape[-1] // 2)
    return torch.empty(shape, dtype=loading.torch_converter()(array.dtype, sample).dtype, device=device)


def _fill_pack(pack: Pack) -> bool:
    (segments,) = pack.segments
    flat = segments.read()
    for start, stop, target in zip(segments.starts.tolist(), segments.stops.tolist(), pack.context, strict=True):
        _copy(_on_host(segments.array, flat[start:stop].reshape(target.shape)), target)
    return True


def _fill_block(job: Job, box: Box) -> bool:
    (array,), target = job.arrays, job.context
    block = _on_host(array, array.read(box))
    if _in_pairs(array):
        box = (*box[:-1], slice(box[-1].start // 2, box[-1].stop // 2))
    _copy(block, target, box)
    return True


def _on_host(array: LazyArray, block: Array) -> Tensor:
    block = np.array(block, order="C")  # torch takes no reversed or read-only array
    if array.dtype.block_values == 2 and not _in_pairs(array):  # although this block alone might pair up
        return _torch().from_numpy(array.dtype.values(block))
    return loading.torch_converter()(array.dtype, block)


def _copy(block: Tensor, target: Tensor, box: Box = ()) -> None:
    # Inference mode belongs to a thread, and a target that was made in it cannot be written outside it.
    with _one_copy_at_a_time, _torch().inference_mode():
        target[box].copy_(block)
