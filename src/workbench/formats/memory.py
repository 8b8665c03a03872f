"""Arrays, nested mappings of them, and torch modules: live views, with torch never imported here."""

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from workbench.core import dtypes, limits
from workbench.core.arrays import LazyArray, MemoryArray, UnreadableArray, tile_by_strides
from workbench.core.checkpoint import Checkpoint
from workbench.core.dtypes import TORCH_FLOAT4
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.models.containers import WEIGHTS_KEYS

_FLAX_LEAVES = frozenset({"kernel", "embedding"})
# A GPU writes straight into pinned memory, with no staging copy. torch keeps that memory, so it is for a scan's blocks.
_PINNED_BYTES = range(256 << 10, (8 << 20) + 1)


class TorchArray(LazyArray):
    """A live view of a dense torch tensor on any device."""

    def __init__(self, tensor: Any, dtype: dtypes.DType) -> None:
        self.tensor, self.dtype, self.shape = tensor, dtype, tuple(tensor.shape)

    def _detached(self) -> Any:
        tensor = self.tensor.detach()
        if tuple(tensor.shape) != self.shape or str(tensor.dtype) != f"torch.{self.dtype.name}":
            raise ArgumentError("A tensor changed its shape or dtype after it was opened. Reopen it with wb.open().")
        return tensor

    def read(self, box: Box) -> Array:
        torch = sys.modules["torch"]
        block = self._detached()[box].resolve_conj().resolve_neg()
        if self.dtype.is_coded:
            block = block.view(torch.int16 if self.dtype.block_bytes == 2 else torch.uint8)
        if block.is_cuda and block.numel() * block.element_size() in _PINNED_BYTES:
            block = torch.empty_like(block, device="cpu", pin_memory=True).copy_(block)
        values: Array = block.cpu().numpy().view(self.dtype.carrier)
        return values

    def tile(self, values: int) -> Shape:
        return tile_by_strides(self.shape, self.tensor.stride(), values)

    def gpu_tensor(self) -> Any:
        # Not Apple's GPUs, which have no float64 to sum in, and share the host's memory anyway.
        if not self.tensor.is_cuda or self.tensor.is_neg():
            return None
        # FSDP frees a tensor's storage and keeps its shape. A kernel that read it would break the user's process.
        return self._detached() if self.tensor.untyped_storage().nbytes() else None


def _from_torch(tensor: Any) -> LazyArray:
    torch = sys.modules["torch"]
    name = str(tensor.dtype).removeprefix("torch.")
    dtype = dtypes.TABLE.get(name) or dtypes.opaque(name, f"torch.{name} is not supported; dequantize it first")
    if torch.nn.parameter.is_lazy(tensor):
        return UnreadableArray((0,), dtype, "its lazy module has not run yet")
    shape = tuple(tensor.shape)
    if tensor.is_meta:
        return UnreadableArray(shape, dtype, "it is on the meta device, which holds shapes but no values")
    if tensor.layout != torch.strided:
        return UnreadableArray(shape, dtype, "it is sparse; call .to_dense() on it first")
    if hasattr(tensor, "full_tensor"):
        return UnreadableArray(shape, dtype, "it is spread over ranks; gather it with .full_tensor() first")
    if name == TORCH_FLOAT4:
        float4 = dtypes.TABLE["float4_e2m1fn"]
        assert float4.unpack
        codes = float4.unpack(tensor.detach().view(torch.uint8).cpu().numpy().reshape(-1))
        return MemoryArray(codes.reshape(*shape[:-1], 2 * (shape[-1] if shape else 1)), float4)
    return TorchArray(tensor, dtype)


def as_lazy(value: object) -> LazyArray | None:
    """A NumPy, torch, JAX or MLX array, or a `Tensor`, as a lazy array; None for anything else."""
    if isinstance(lazy := getattr(value, "lazy", value), LazyArray):
        return lazy
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        return _from_torch(value)
    if str(getattr(value, "dtype", "")) == "mlx.core.bfloat16":  # its buffer has no NumPy type
        return MemoryArray(np.asarray(value.view(sys.modules["mlx.core"].uint16)), dtypes.BFLOAT16)  # type: ignore[attr-defined]
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return MemoryArray(np.asarray(value))
    return None


def storage_key(array: LazyArray) -> Hashable | None:
    """What two live arrays have in common when they are the same values in the same memory."""
    if not array.size:
        return None
    if isinstance(array, TorchArray):
        tensor = array.tensor
        return str(tensor.device), tensor.data_ptr(), tensor.stride(), array.shape, array.dtype.name
    if isinstance(array, MemoryArray):
        return "cpu", array.data.ctypes.data, array.data.strides, array.shape, array.dtype.name
    return None


def recognise(source: object) -> bool:
    return isinstance(source, Mapping) or _is_module(source) or as_lazy(source) is not None


def _is_module(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _children(value: Any) -> Mapping[Any, Any] | None:
    if _is_module(value):
        state: Mapping[str, Any] = value.state_dict(keep_vars=True)
        return state
    if isinstance(value, list | tuple) and not all(isinstance(item, int | float | str | None) for item in value):
        return dict(enumerate(value))
    return value if isinstance(value, Mapping) else None


def _wraps_weights(source: Any) -> bool:
    """Whether the weights are one entry among others, as in what `torch.load` gives for a training checkpoint."""
    return isinstance(source, Mapping) and any(
        isinstance(value, Mapping) and (key in WEIGHTS_KEYS or hasattr(value, "_metadata"))  # a state dict has one
        for key, value in source.items()
    )


def read(source: Any) -> Checkpoint:
    leaves: list[tuple[tuple[str, ...], Any]] = []

    def walk(value: Any, path: tuple[str, ...]) -> None:
        limits.enforce(len(path), limits.NESTING, "levels of nesting", "The mapping")
        limits.enforce(len(leaves), limits.TENSORS, "entries", "The mapping")
        children = _children(value)
        if children is None:
            leaves.append((path or ("array",), value))
        for key, child in (children or {}).items():
            walk(child, (*path, str(key)))

    walk(source, ())
    is_flax = not _is_module(source) and any(len(path) > 1 and path[-1] in _FLAX_LEAVES for path, _ in leaves)
    arrays: dict[str, LazyArray] = {}
    ties: dict[str, Hashable] = {}
    metadata = {}
    for path, value in leaves:
        name = ("/" if is_flax else ".").join(path)
        if name in arrays or name in metadata:
            raise ArgumentError(f"Two entries are both called {name!r} once nested keys are joined. Rename one.")
        if (array := as_lazy(value)) is None:
            metadata[name] = value
        else:
            arrays[name] = array
            # Meta tensors have no address, but a tied one is the same object.
            ties[name] = ("meta", id(value)) if getattr(value, "is_meta", False) else storage_key(array)

    if metadata and not arrays and not _is_module(source):
        name, value = next(iter(metadata.items()))
        raise ArgumentError(
            f"The mapping holds no array: {name!r}, for one, is a {type(value).__name__}. "
            "Give NumPy or torch arrays. A mapping from name to shape is for wb.diagnose()."
        )
    listing = Listing.of(arrays, ties=ties)
    if not _is_module(source):
        private_keys = frozenset(metadata) if _wraps_weights(source) else None
        return Checkpoint(listing, "memory", metadata, name="arrays in memory", private_keys=private_keys)
    config = getattr(source, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else config  # type: ignore[union-attr]
    settings = dict(settings) if isinstance(settings, Mapping) else {}
    return Checkpoint(listing, "torch module", metadata, settings, name=type(source).__name__)
