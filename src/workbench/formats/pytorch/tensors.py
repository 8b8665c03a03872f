"""The recorded calls that stand for tensors and NumPy arrays in a PyTorch pickle, as lazy arrays.

Arguments come from the file and may be anything: a wrong one raises one of `MALFORMED`.
"""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from workbench.core import dtypes, limits, tiles
from workbench.core.arrays import LazyArray, MappedArray, UnreadableArray
from workbench.core.dtypes import TORCH_FLOAT4, DType
from workbench.core.sources import ByteSource
from workbench.core.stored import StoredArray
from workbench.core.tiles import Shape
from workbench.formats.numpy_header import Header, is_shape
from workbench.formats.pickles.objects import Call, Global, OldText, Pairs, Persistent, Pickle
from workbench.formats.pickles.parsing import parse_lazily

MALFORMED = (TypeError, ValueError, IndexError, AttributeError, KeyError)
Place = tuple[ByteSource, int, int]  # a source, an offset, and how many bytes are there
Locate = Callable[[str], Place]  # where a storage's bytes are, given its key

# By dtype, the name of its storage class, less "Storage".
STORAGE_CLASSES = {
    "float64": "Double",
    "float32": "Float",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "int64": "Long",
    "int32": "Int",
    "int16": "Short",
    "int8": "Char",
    "uint8": "Byte",
    "bool": "Bool",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}
_STORAGE_DTYPES = {storage: dtype for dtype, storage in STORAGE_CLASSES.items()}
_STORAGE_DTYPES |= {"Untyped": "uint8", "QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32"}
LEGACY_PICKLES = 5  # the magic number, a version, facts about the machine, the object, and the storages' keys
_ONLY_INT = frozenset({int})
_LONGEST_KEY = 256


class Layout(NamedTuple):
    shape: Shape
    strides: Shape | None  # None for row-major
    span: int  # values of storage from the first to the last that it touches


@lru_cache(maxsize=256)
def _named_dtype(path: str) -> DType:
    name = path.rpartition(".")[2]
    name = _STORAGE_DTYPES.get(name.removesuffix("Storage"), name)
    if name == TORCH_FLOAT4:
        return dtypes.TABLE["float4_e2m1fn"]
    known = dtypes.TABLE.get(name)
    return known if known and known.torch else dtypes.opaque(name[:40], f"{path[:80]} is not a supported dtype")


def dtype_of(value: Any) -> DType:
    """The dtype that a torch dtype or storage class stands for."""
    return _named_dtype(value.path)


def storage_of(reference: Persistent) -> tuple[str, DType, int, int]:
    """A storage's key, dtype and count of values, and where in it an old kind of view begins."""
    fields = reference.id
    tag, kind, key, _, count = fields[:5]
    first = fields[5][1] if len(fields) > 5 and fields[5] is not None else 0
    if tag != "storage" or not isinstance(key, (str, int)) or type(count) is not int or type(first) is not int:
        raise TypeError("its storage is not described by a type, a key and a size")
    if count < 0 or first < 0:
        raise ValueError("its storage has a negative size")
    return str(key)[:_LONGEST_KEY], _named_dtype(kind.path), count, first


def storages(pickle: Pickle) -> dict[str, int]:
    """The size in bytes of each storage that a pickle refers to, by key."""
    sizes = {}
    for reference in pickle.references:
        try:
            key, dtype, count, _ = storage_of(reference)
        except MALFORMED:  # old files refer to the source code of modules in the same way
            continue
        sizes[key] = count * dtype.block_bytes
    return sizes


def inline_storage(source: ByteSource, start: int, size: int) -> tuple[Persistent, Place]:
    """The one storage of the legacy PyTorch file in these bytes, and where its values are."""
    end, roots = start + size, []
    for _ in range(LEGACY_PICKLES):
        pickle = parse_lazily(source, start, end, source.name)
        roots.append(pickle.root)
        start = pickle.end
    *_, reference, _ = roots
    start = min(start + 8, end)  # past the count of values
    return reference, (source, start, end - start)


def sizes_of(value: Any) -> Shape:
    """A tuple or a `torch.Size`, checked."""
    if type(value) is not tuple:
        value = value.args[0] if type(value) is Call else value
        value = tuple(value[: limits.RANK + 1])
    if len(value) > limits.RANK or not _ONLY_INT.issuperset(map(type, value)):
        raise ValueError(f"sizes must be at most {limits.RANK} whole numbers")
    return value  # type: ignore[no-any-return]


def shape_of(value: Any) -> Shape:
    return _in_range(sizes_of(value))


@lru_cache(maxsize=4096)
def _in_range(shape: Shape) -> Shape:
    if not is_shape(shape):
        raise ValueError("a size or stride is negative or too large")
    return shape


@lru_cache(maxsize=4096)
def layout_of(shape: Shape, strides: Shape) -> Layout:
    steps = list(zip(shape_of(shape), shape_of(strides), tiles.row_major_strides(shape), strict=True))
    if 0 in shape:
        return Layout(shape, None, 0)
    span = 1 + sum((size - 1) * stride for size, stride, _ in steps)
    if all(size == 1 or stride == plain for size, stride, plain in steps):
        return Layout(shape, None, span)
    return Layout(shape, tuple(stride if size > 1 else 0 for size, stride, _ in steps), span)


def view(source: ByteSource, offset: int, layout: Layout, dtype: DType, big_endian: bool, flags: Any) -> LazyArray:
    """A tensor that is not plainly row-major. `flags` is torch's record of a pending conjugation or negation."""
    shape, strides, span = layout
    if prod(shape) > max(span, limits.BROADCAST_VALUES):
        return UnreadableArray(shape, dtype, f"it repeats {span:,} stored values to make {prod(shape):,}")
    if dtype.block_values > 1:  # torch counts bytes where we count values
        shape = (*shape[:-1], dtype.block_values * (shape[-1] if shape else 1))
        if strides:
            return UnreadableArray(shape, dtype, "it is a strided view of packed values; save it contiguous")
    array: LazyArray = StoredArray(source, offset, shape, dtype, strides, big_endian)
    for flag, function in (("conj", np.conjugate), ("neg", np.negative)):
        if type(flags) is Pairs and any(key == flag and on is True for key, on in entries(flags[:4])):
            if dtype.is_coded or dtype.kind == "bool":
                return UnreadableArray(shape, dtype, "it is a lazily negated view; save it after resolve_neg()")
            array = MappedArray(function, dtype, array)
    return array


def entries(pairs: list[Any]) -> "zip[tuple[Any, Any]]":
    flat = iter(pairs)
    return zip(flat, flat, strict=True)


def bytes_of(value: Any) -> bytes:
    """Bytes, however the pickle protocol had to spell them."""
    if type(value) is Call and value.path in ("_codecs.encode", "builtins.bytes", "__builtin__.bytes"):
        return value.args[0].encode("latin-1") if value.args else b""  # type: ignore[no-any-return]
    if type(value) is OldText:
        return value.encode(value.encoding)
    if type(value) is not bytes:
        raise TypeError("its data is not bytes")
    return value


def numpy_header(shape: Any, dtype: Any, fortran: bool) -> Header:
    """`dtype` is a recorded call of `numpy.dtype`, on a code such as "f4" or on a class of ml_dtypes."""
    if dtype.path.endswith("stringdtype_kwargs"):
        return Header(shape_of(shape), "string", fortran)
    code = dtype.args[0]
    code = code.path.rpartition(".")[2] if type(code) is Global else code
    if not isinstance(code, str):
        raise TypeError("its dtype has no name")
    return Header(shape_of(shape), (">" if dtype.state[1] == ">" else "<") + code[:40], fortran)
