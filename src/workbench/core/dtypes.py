"""The one table of dtypes: size, spelling in each format, and how each decodes.

Blocks travel between layers in their dtype's *carrier*, always a plain NumPy type: the type itself where NumPy
has it, the bit patterns (one unsigned integer a value) for bfloat16 and smaller floats, and decoded float32 for
quantised blocks. So moving values never rounds them, and ml_dtypes is imported only where it is needed.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache, partial
from typing import Any, Literal

import numpy as np

from workbench.core.errors import ArgumentError, UnreadableError
from workbench.core.types import Array

Kind = Literal["float", "int", "bool", "complex", "block", "opaque"]
EXACT_IN_FLOAT64 = 2**53  # larger integers may be rounded


@dataclass(frozen=True, eq=False)
class DType:
    """One element type. `block_values` values fill `block_bytes` bytes."""

    name: str
    kind: Kind
    block_bytes: int
    carrier_name: str
    block_values: int = 1
    safetensors: str | None = None
    gguf: str | None = None
    onnx: int | None = None
    torch: bool = False  # torch has a dtype of this name
    unpack: Callable[[Array], Array] | None = field(default=None, repr=False)  # flat bytes to flat carrier
    why_unreadable: str = ""

    def __reduce__(self) -> tuple[Any, ...]:
        if self.kind == "opaque":
            return opaque, (self.name, self.why_unreadable, self.block_bytes)
        return get, (self.name,)

    def __str__(self) -> str:
        return self.name

    @cached_property
    def carrier(self) -> np.dtype[Any]:
        return np.dtype(self.carrier_name)

    @property
    def bits(self) -> float:
        return 8 * self.block_bytes / self.block_values

    @property
    def is_floating(self) -> bool:
        return self.kind in ("float", "block")

    @cached_property
    def is_wide_integer(self) -> bool:
        """Whether it has integers that float64 would round."""
        return self.kind == "int" and self.block_bytes == 8

    @cached_property
    def is_coded(self) -> bool:
        """Whether the carrier holds bit patterns of a float type that NumPy lacks."""
        return self.kind == "float" and self.carrier.kind == "u"

    @property
    def decoded(self) -> "DType":
        """The dtype of a tensor whose values were rearranged, which breaks up quantised blocks."""
        return FLOAT32 if self.kind == "block" else self

    @property
    def value_type(self) -> np.dtype[Any]:
        """The NumPy type that `values` returns."""
        return np.dtype(np.float32) if self.is_coded else self.carrier

    @property
    def raw_type(self) -> np.dtype[Any]:
        """The ml_dtypes or NumPy type that the carrier can be viewed as."""
        if not self.is_coded:
            return self.carrier
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, self.name))

    @cached_property
    def code_values(self) -> Array:
        """The float32 value of each bit pattern, for a type of at most 16 bits."""
        codes = np.arange(1 << 8 * self.carrier.itemsize, dtype=f"u{self.carrier.itemsize}")
        if self is BFLOAT16:
            return self.values(codes)
        if self.name in _SMALL_FLOATS:
            return _small_float_values(*_SMALL_FLOATS[self.name])
        return codes.view(self.raw_type).astype(np.float32)

    def nbytes(self, count: Any) -> Any:
        """Bytes that `count` values fill; `count` is an integer or an array of them."""
        return -(-count // self.block_values) * self.block_bytes

    def values(self, block: Array, out: Array | None = None) -> Array:
        """A carrier block as numbers: floats that NumPy lacks are widened to float32, exactly, into `out`."""
        if not self.is_coded:
            return block
        if self is BFLOAT16:
            bits = None if out is None else out.view(np.uint32)
            return np.asarray(np.left_shift(block, 16, bits, dtype=np.uint32)).view(np.float32)
        return np.asarray(self.code_values.take(block, out=out, mode="wrap"))

    def to_bytes(self, block: Array) -> Array:
        """A carrier block as its flat, row-major, little-endian bytes."""
        if self.kind == "block":
            raise UnreadableError(f"These {self.name} values exist only decoded. Cast them to float32 first.")
        flat = np.ascontiguousarray(block).reshape(-1).view(np.uint8)
        if self.block_values == 2:
            flat = np.pad(flat, (0, flat.size % 2))
            return flat[0::2] & 15 | flat[1::2] << 4
        return flat


# Mantissa bits, exponent bias and the magnitudes that are not finite, for the types that large checkpoints use:
# importing ml_dtypes for them would double the time to a first result.
_SMALL_FLOATS = {"float8_e4m3fn": (3, 7, [np.nan]), "float8_e5m2": (2, 15, [np.inf, np.nan, np.nan, np.nan])}


def _small_float_values(mantissa_bits: int, bias: int, not_finite: list[float]) -> Array:
    exponent, mantissa = np.divmod(np.arange(128 - len(not_finite)), 1 << mantissa_bits)
    finite = np.ldexp((exponent > 0) + mantissa / (1 << mantissa_bits), np.maximum(exponent, 1) - bias)
    magnitudes = np.append(finite, not_finite).astype(np.float32)
    return np.concatenate([magnitudes, -magnitudes])


def _unpack_nibbles(data: Array) -> Array:
    """Two values a byte, the low nibble first."""
    return np.stack([data & 15, data >> 4], axis=-1).reshape(-1)


def _unpack_signed_nibbles(data: Array) -> Array:
    return (_unpack_nibbles(data) << 4).view(np.int8) >> 4


def _plain(name: str, kind: Kind, safetensors: str | None, onnx: int | None, gguf: str | None = None) -> DType:
    return DType(name, kind, np.dtype(name).itemsize, name, 1, safetensors, gguf, onnx, torch=True)


def _float8(name: str, safetensors: str | None, onnx: int | None) -> DType:
    return DType(name, "float", 1, "uint8", 1, safetensors, None, onnx, torch=safetensors is not None)


def _float6(name: str, safetensors: str) -> DType:
    why = "safetensors packs four 6-bit values into three bytes, and does not say in which bit order"
    return DType(name, "float", 3, "uint8", 4, safetensors, why_unreadable=why)


TABLE: dict[str, DType] = {
    dtype.name: dtype
    for dtype in (
        _plain("bool", "bool", "BOOL", 9),
        _plain("uint8", "int", "U8", 2),
        _plain("int8", "int", "I8", 3, "I8"),
        _plain("uint16", "int", "U16", 4),
        _plain("int16", "int", "I16", 5, "I16"),
        _plain("uint32", "int", "U32", 12),
        _plain("int32", "int", "I32", 6, "I32"),
        _plain("uint64", "int", "U64", 13),
        _plain("int64", "int", "I64", 7, "I64"),
        _plain("float16", "float", "F16", 10, "F16"),
        _plain("float32", "float", "F32", 1, "F32"),
        _plain("float64", "float", "F64", 11, "F64"),
        _plain("complex64", "complex", "C64", 14),
        _plain("complex128", "complex", None, 15),
        DType("bfloat16", "float", 2, "uint16", 1, "BF16", "BF16", 16, torch=True),
        _float8("float8_e4m3fn", "F8_E4M3", 17),
        _float8("float8_e4m3fnuz", "F8_E4M3FNUZ", 18),
        _float8("float8_e5m2", "F8_E5M2", 19),
        _float8("float8_e5m2fnuz", "F8_E5M2FNUZ", 20),
        _float8("float8_e8m0fnu", "F8_E8M0", 24),
        _float8("float8_e4m3", None, None),
        _float8("float8_e3m4", None, None),
        _float8("float8_e4m3b11fnuz", None, None),
        DType("float4_e2m1fn", "float", 1, "uint8", 2, "F4", None, 23, unpack=_unpack_nibbles),
        DType("uint4", "int", 1, "uint8", 2, onnx=21, unpack=_unpack_nibbles),
        DType("int4", "int", 1, "int8", 2, onnx=22, unpack=_unpack_signed_nibbles),
        _float6("float6_e2m3fn", "F6_E2M3"),
        _float6("float6_e3m2fn", "F6_E3M2"),
        # gemma.cpp's encodings. Each tensor has a scale of its own, so the .sbs reader decodes them.
        DType("sfp", "block", 1, "float32"),
        DType("nuq", "block", 144, "float32", 256),
        DType("sbs_i8", "block", 132, "float32", 128),
        DType("sbs_q4_0", "block", 18, "float32", 32),
        DType("sbs_mxfp4", "block", 17, "float32", 32),
    )
}
BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = (TABLE[name] for name in ("bfloat16", "float16", "float32", "float64"))
UINT8 = TABLE["uint8"]

BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in TABLE.values() if dtype.safetensors}
BY_ONNX = {dtype.onnx: dtype for dtype in TABLE.values() if dtype.onnx}
_ALIASES = {
    **{spelling.lower(): dtype for spelling, dtype in BY_SAFETENSORS.items()},
    "fp16": FLOAT16,
    "half": FLOAT16,
    "fp32": FLOAT32,
    "float": FLOAT32,
    "fp64": FLOAT64,
    "double": FLOAT64,
}


# Most builds of llama.cpp do not know this type. So float8_e4m3fn has no `gguf` name, and is only copied between GGUFs.
_GGML_FP8 = 43


def _unpack_ggml(name: str, values: int, size: int, data: Array) -> Array:
    from workbench.core.ggml import decoding

    return decoding.decode(name, data.reshape(-1, size), values)


def _ggml_block(name: str, values: int, size: int, why_unreadable: str = "") -> DType:
    unpack = partial(_unpack_ggml, name, values, size)
    return DType(name, "block", size, "float32", values, gguf=name, unpack=unpack, why_unreadable=why_unreadable)


@cache
def ggml_numbers() -> dict[DType, int]:
    """Every ggml type, with its number in a GGUF file. The gguf package is slow to import, so this is on demand."""
    import gguf

    from workbench.core.ggml.codecs import can_decode
    from workbench.core.ggml.low_bit import LOW_BIT_TYPES

    plain = {dtype.gguf: dtype for dtype in TABLE.values()}
    numbers = {TABLE["float8_e4m3fn"]: _GGML_FP8}
    for name, own in LOW_BIT_TYPES.items():
        numbers[_ggml_block(name, own.block_values, own.block_bytes)] = own.number
    for kind, (values, size) in gguf.GGML_QUANT_SIZES.items():
        if kind not in numbers.values():
            why = "" if can_decode(kind.name) else f"the gguf package has no decoder for {kind.name}"
            numbers[plain.get(kind.name) or _ggml_block(kind.name, values, size, why)] = int(kind)
    return numbers


def opaque(name: str, why: str, itemsize: int = 0) -> DType:
    """A type that can be listed but not read, such as strings or pickled objects."""
    return _opaque(name, why, itemsize)


@lru_cache(maxsize=256)
def _opaque(name: str, why: str, itemsize: int) -> DType:
    return DType(name, "opaque", itemsize, "uint8", why_unreadable=why)


def get(spec: object) -> DType:
    """The dtype for a name ("bfloat16", "bf16", "Q4_K") or for a NumPy, ml_dtypes or torch type."""
    if isinstance(spec, DType):
        return spec
    if isinstance(spec, type) and spec.__subclasses__() and spec.__module__ == "numpy":  # such as np.floating
        name = spec.__name__
    else:
        name = np.dtype(spec).name if isinstance(spec, type | np.dtype) else str(spec).removeprefix("torch.")
    if name.strip() in ("f4", "i8", "u8"):
        raise ArgumentError(
            f"Dtype {name!r} is ambiguous: {np.dtype(name.strip())} to NumPy, and {_ALIASES[name.strip()]} "
            "to safetensors. Write one of those."
        )
    key = name.strip().lower()
    found = TABLE.get(key) or _ALIASES.get(key)
    found = found or next((dtype for dtype in ggml_numbers() if dtype.name.lower() == key), None)
    if found is None and key in ("fp8", "f8", "float8"):
        raise ArgumentError(f"There are several kinds of {name}. Use float8_e4m3fn, the usual one, or float8_e5m2.")
    if found is None and re.fullmatch(r"i?q\d_(k_)?(m|s|l|xl)", key):
        raise ArgumentError(
            f"{name} is a mix of types that llama-quantize makes, not a dtype. Save a GGUF model with "
            f'quantize="{name}" (--quantize), or use a dtype such as Q8_0.'
        )
    if found is None:
        raise ArgumentError(f"Unknown dtype {name!r}. Use one of {', '.join(TABLE)}, or a GGUF type such as Q8_0.")
    return found


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    """The dtype of a NumPy array, whatever its byte order; one that holds no numbers is opaque."""
    return TABLE.get(dtype.name) or opaque(dtype.name, f"{dtype} is not a tensor dtype", dtype.itemsize)


TORCH_FLOAT4 = "float4_e2m1fn_x2"  # torch counts bytes where the file counts values
