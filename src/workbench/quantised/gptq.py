"""GPTQ and AWQ, which share their names. GPTQ packs each output's inputs together, and AWQ each input's outputs."""

from functools import partial

from workbench.core.arrays import LazyArray, MappedArray
from workbench.core.dtypes import UINT8
from workbench.core.errors import FormatError
from workbench.core.layout import transpose
from workbench.core.text import shape_text
from workbench.core.tiles import Shape
from workbench.core.types import Array
from workbench.quantised.arrays import BitFields, Scaled
from workbench.quantised.module import Layout, Module
from workbench.quantised.settings import NEEDS_CONFIG, Options, block_of, method_of

_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # a word's nibbles hold columns 0 2 4 6 1 3 5 7


def _measure(module: Module) -> tuple[str, int, Shape]:
    """The method, the bits and the true shape."""
    codes, zeros, scales = module.matrix_shape, module.marker.shape, module["scales"].shape
    if len(codes) == len(zeros) == len(scales) == 2:
        code_rows, code_columns = codes
        zero_groups, words_of_zeros = zeros
        groups, outputs = scales
        # Both methods pack a group's zero points, one for each output, into 32-bit words.
        bits = 32 * words_of_zeros // outputs if outputs and zero_groups == groups else 0
        if code_columns == outputs and bits in (2, 3, 4, 8):
            return "gptq", bits, (outputs, code_rows * 32 // bits)
        if 8 * code_columns == outputs and bits == 4:
            return "awq", bits, (outputs, code_rows)
    raise FormatError(
        f"qweight {shape_text(codes)}, qzeros {shape_text(zeros)} and scales {shape_text(scales)} are laid out "
        "neither as GPTQ nor as AWQ's GEMM version"
    )


def _describe(module: Module) -> tuple[str, Shape]:
    method, bits, shape = _measure(module)
    return f"{method.upper()} {bits}-bit", shape


def _variant(method: str, options: Options) -> str:
    """Variants have equal shapes, but order their bits or offset their zero points differently."""
    if method_of(options) != method:
        named = f"the config names {method_of(options)!r}" if options else f"no config confirms it; {NEEDS_CONFIG}"
        raise FormatError(f"its shapes are those of {method.upper()}, but {named}")
    stated = options.get("checkpoint_format") or options.get("format") or options.get("version")
    known = ("gptq", "gptq_v2") if method == "gptq" else ("gemm",)
    variant = "marlin" if options.get("is_marlin_format") else str(stated or known[0]).lower()
    if variant not in known:
        raise FormatError(f"its {method.upper()} format is {variant!r}, and only {' and '.join(known)} can be decoded")
    return variant


def _build(module: Module, shape: Shape) -> LazyArray:
    method, bits, _ = _measure(module)
    options = module.options or module.settings.from_side_file
    variant, scale = _variant(method, options), transpose(module["scales"])
    zero: LazyArray = BitFields(module.marker, bits, shape[0], _AWQ_ORDER if method == "awq" else range(8))
    if method == "awq":
        codes = transpose(BitFields(module.codes, bits, order=_AWQ_ORDER))
    else:
        codes = BitFields(transpose(module.codes), bits)
    if variant == "gptq":
        zero = MappedArray(partial(_plus_one, bits), UINT8, zero)
    shuffled = options.get("desc_act") and scale.shape[1] > 1
    groups = module["g_idx"] if shuffled else module.get("g_idx")
    block = block_of(shape, scale.shape, options) if groups is None else (1, 1)
    return Scaled(codes, scale, block, zero=transpose(zero), groups=groups)


def _plus_one(bits: int, zeros: Array) -> Array:
    """GPTQ's first format stores each zero point minus one, wrapping round at 0."""
    return (zeros + 1) & ((1 << bits) - 1)


LAYOUTS = (
    Layout("GPTQ or AWQ", "qzeros", "qweight", ("int32",), _describe, _build, ("scales", "g_idx"), flips_conv1d=True),
)
