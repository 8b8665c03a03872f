"""The lazy arrays that every packed scheme is made of: bit fields, and codes times their group's scale."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from math import prod
from typing import NamedTuple

import numpy as np

from workbench.core import dtypes, layout, tiles
from workbench.core.arrays import LazyArray, MappedArray, MemoryArray
from workbench.core.decoding import Decoded
from workbench.core.dtypes import FLOAT32, UINT8, DType
from workbench.core.errors import FormatError
from workbench.core.sources import reading
from workbench.core.text import shape_text
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.quantised import kernels

E2M1 = MemoryArray(np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32))
_UINT8_VALUES = np.arange(256, dtype=np.float32)
_INT8_VALUES = np.arange(256, dtype=np.uint8).view(np.int8).astype(np.float32)
_NO_TABLE = np.empty(0, np.float32)
_LARGE_BLOCK, _LEAST_WIDTH = 1 << 14, 512
# Scans get larger blocks than they ask for. With their usual size, finding the scales would outweigh decoding.
_USUAL_SCAN_VALUES, _PREFERRED_SCAN_VALUES = 1 << 19, 3 << 19


class BitFields(LazyArray):
    """`count` unsigned fields of `bits` bits from each row's bytes, low bits first.

    `order` gives, for each of eight values in a row, which of their eight fields holds it, where `bits` is under 8.
    """

    dtype = UINT8

    def __init__(self, packed: LazyArray, bits: int, count: int | None = None, order: Sequence[int] = range(8)) -> None:
        room = int(packed.shape[-1] * packed.dtype.bits) // bits if packed.shape and 1 <= bits <= 8 else -1
        count = room if count is None else count
        if packed.dtype.block_values != 1 or not 0 <= count <= room:
            raise FormatError(f"{packed.dtype} of shape {shape_text(packed.shape)} does not hold its {bits}-bit values")
        self.parts, self.bits, self.order, self.shape = (packed,), bits, tuple(order), (*packed.shape[:-1], count)

    def read(self, box: Box) -> Array:
        sizes = tiles.extents(box)
        if 0 in sizes:
            return np.empty(sizes, np.uint8)
        data, skipped = self.packed_rows(box), box[-1].start % 8
        codes = data if self.bits == 8 else self._spread(data)
        return codes[:, skipped : skipped + sizes[-1]].reshape(sizes)

    def packed_rows(self, box: Box) -> Array:
        """A matrix of the bytes that hold a block, widened to whole eights of fields, which fill `bits` bytes each."""
        packed, bits = self.parts[0], self.bits
        item, first, last = packed.dtype.block_bytes, box[-1].start // 8, -(-box[-1].stop // 8)
        items = slice(first * bits // item, min(-(-last * bits // item), packed.shape[-1]))
        block = _row_major(packed.read((*box[:-1], items)))
        data = block.view(np.uint8).reshape(prod(block.shape[:-1]), -1)
        return data[:, first * bits % item :][:, : (last - first) * bits]

    def _spread(self, data: Array) -> Array:
        """A byte for each field of `packed_rows`. The bytes of a row's last fields may be missing."""
        bits, count = self.bits, -(-data.shape[1] // self.bits)
        if bits.bit_count() == 1 and data.shape[1] == count * bits:
            words = data.view(f"<u{bits}").astype(np.uint64)
        else:
            padded = np.empty((len(data), count * bits + 8), np.uint8)  # each word is loaded as eight bytes
            padded[:, : data.shape[1]] = data
            words = np.ndarray((len(data), count), "<u8", padded, 0, (padded.shape[1], bits)).copy()
        shifts, mask = np.array(self.order, np.uint64) * np.uint64(bits), np.uint64((1 << bits) - 1)
        kernels.call(kernels.spread_fields, 8 * words.size, words.reshape(-1), shifts, mask)
        return words.view(np.uint8)

    def tile(self, values: int) -> Shape:
        each = max(1, int(self.parts[0].dtype.bits) // self.bits)
        *sides, width = self.parts[0].tile(max(1, values // each))
        return (*sides, max(1, self.shape[-1]) if width >= self.parts[0].shape[-1] else width * each)


class _Runs(NamedTuple):
    """The runs of a block's columns that share a scale."""

    edges: Array  # counted from the block's first column
    groups: slice  # the columns of the scales that they need
    columns: Array  # each run's own among those
    aligned_to_eight: bool  # every edge is a multiple of eight, so a run is whole words of 4-bit codes

    @classmethod
    def of(cls, edges: Array, groups: Array) -> "_Runs":
        span = slice(int(groups.min()), int(groups.max()) + 1)
        return cls(edges.astype(np.uint64), span, (groups - span.start).astype(np.uint64), not (edges & 7).any())


@lru_cache(maxsize=8)
def _even_runs(start: int, stop: int, width: int) -> _Runs:
    groups = np.arange(start // width, -(-stop // width))
    return _Runs.of(np.append(np.maximum(groups * width, start), stop) - start, groups)


class Scaled(Decoded):
    """`(code - zero) * scale + bias` in float32, with one scale for each block of shape `block`.

    Codes are of any one-byte dtype, and mean their own value or their entry in `table`. `zero` and `bias` are numbers,
    or arrays shaped like `scale`. `groups` names the scale's column for each column, where they are not in order.
    """

    def __init__(
        self,
        codes: LazyArray,
        scale: LazyArray,
        block: Shape,
        *,
        zero: LazyArray | float = 0.0,
        bias: LazyArray | float = -0.0,  # the one number whose addition changes no other
        table: LazyArray | None = None,
        groups: LazyArray | None = None,
    ) -> None:
        self.codes, self.block, self.table, self.groups, self.shape = codes, block, table, groups, codes.shape
        self.terms = zero, scale, bias
        self.parts = tuple(part for part in (codes, *self.terms, table, groups) if isinstance(part, LazyArray))
        if len(self.shape) != len(block) or codes.dtype.bits != 8:
            raise FormatError(f"{codes.dtype} of shape {shape_text(self.shape)} is not an array of codes")
        grid = tuple(-(-size // side) for size, side in zip(self.shape, block, strict=True))
        if groups is not None:
            grid = (*grid[:-1], *scale.shape[-1:])
            expect_shape(groups, self.shape[-1:], "the group index")
        for term, what in zip(self.terms, ("the zero points", "the scales", "the biases"), strict=True):
            if isinstance(term, LazyArray):
                expect_shape(term, grid, what)

    def tile(self, values: int) -> Shape:
        if values >= _USUAL_SCAN_VALUES:
            values = max(values, _PREFERRED_SCAN_VALUES)
        sides, width = self.codes.tile(values), min(self.shape[-1], _LEAST_WIDTH, values)
        if len(sides) != 2 or sides[1] >= width or any(source.remote or source.sequential for source in self.sources()):
            return sides
        # Transposed codes would give a few columns at a time, and each row's scales would be fetched for too little.
        return max(1, min(self.shape[0], values // width)), width

    def decoder(self, box: Box) -> Callable[[slice, Array], None]:
        codes, side, sizes = self.codes, box[-1], tiles.extents(box)
        with reading():
            runs = (
                _even_runs(side.start, side.stop, self.block[-1])
                if self.groups is None
                else self._runs_from_group_index(side)
            )
            table, (terms, rows) = self._table, self._terms(box, runs.groups)
            in_words = runs.aligned_to_eight and side.start % 8 == 0 and prod(sizes) > kernels.FEW_VALUES
            if in_words and isinstance(codes, BitFields) and codes.bits == 4:
                from workbench.quantised.nibble_kernel import scale_nibbles

                loop = partial(scale_nibbles, 4 * np.array(codes.order, np.int32))
                data, table = _row_major(codes.packed_rows(box)), table if table.size else _UINT8_VALUES
            else:
                loop = partial(kernels.call, kernels.scale_codes, prod(sizes))
                data = _row_major(codes.read(box)).view(np.uint8).reshape(-1, sizes[-1])
        return lambda part, out: loop(data[part], table, terms, rows[part], runs.edges, runs.columns, out)

    def _terms(self, box: Box, groups: slice) -> tuple[Array, Array]:
        """A block's zeros, scales and biases as three matrices, and their row for each of the block's rows."""
        rows, grid = np.zeros(1, np.intp), []
        for side, size in zip(box[:-1], self.block, strict=False):
            first, last = side.start // size, -(-side.stop // size)
            rows = np.add.outer(rows * (last - first), np.arange(side.start, side.stop) // size - first).reshape(-1)
            grid.append(slice(first, last))
        grid.append(groups)
        terms = np.empty((3, *tiles.extents(tuple(grid))), np.float32)
        with np.errstate(all="ignore"):  # a damaged float64 may hold any bits
            for place, term in enumerate(self.terms):
                terms[place] = term.values(tuple(grid)) if isinstance(term, LazyArray) else term
        return terms.reshape(3, -1, terms.shape[-1]), rows.astype(np.uint64)

    def _runs_from_group_index(self, side: slice) -> _Runs:
        assert self.groups
        each, count = self.groups.values((side,)).astype(np.int64), self.terms[1].shape[-1]
        if each.min() < 0 or each.max() >= count:
            raise FormatError(
                f"A group index (g_idx) runs from {each.min()} to {each.max()}, but its weight has {count:,} groups. "
                "The checkpoint is damaged: download or quantise it again."
            )
        starts = np.flatnonzero(np.diff(each, prepend=-1))
        if 8 * starts.size > each.size:  # shuffled; a run for each column has the faster loop
            starts = np.arange(each.size)
        return _Runs.of(np.append(starts, each.size), each[starts])

    @cached_property
    def _table(self) -> Array:
        kind = self.codes.dtype
        if self.table is not None:
            values = self.table.values().reshape(-1)[:256]
        elif kind is UINT8:
            return _NO_TABLE
        else:
            values = kind.code_values if kind.is_coded else _INT8_VALUES
        table = np.full(256, np.nan, np.float32)  # the loop does not check its indices
        table[: values.size] = values
        return table


def _row_major(block: Array) -> Array:
    """A block as the loops need it. GPTQ and AWQ are stored transposed, and NumPy is slow to turn large blocks."""
    if block.ndim != 2 or block.flags.c_contiguous or not block.T.flags.carray or block.size < _LARGE_BLOCK:
        return np.require(block, requirements=["C", "W"])
    from workbench.core.casting.kernels import transpose_into

    out, bits = np.empty(block.shape, block.dtype), f"u{block.itemsize}"
    transpose_into(block.T.view(bits), out.view(bits), 0, 0)
    return out


def along_rows(shape: Shape, group: int) -> Shape:
    """The block of `group` values in one row."""
    return (*[1] * (len(shape) - 1), group)


def expect_shape(array: LazyArray, shape: Shape, what: str) -> None:
    if array.shape != shape:
        raise FormatError(f"shape {shape_text(shape)} is needed for {what}, but {shape_text(array.shape)} is stored")


def read_as(array: LazyArray, dtype: str) -> LazyArray:
    """Bytes as the codes of a one-byte float type."""
    return MappedArray(np.asarray, dtypes.TABLE[dtype], array)


def as_scale(array: LazyArray) -> LazyArray:
    """A scale stored as a byte is an exponent, meaning 2 ** (byte - 127)."""
    return read_as(array, "float8_e8m0fnu") if array.dtype is UINT8 else array


def rescaled(scale: LazyArray, operation: np.ufunc, factor: LazyArray) -> LazyArray:
    """Scales multiplied or divided by a factor: one for the whole tensor, or one for each index of its first axes."""
    sides = () if factor.size == 1 else factor.shape
    expect_shape(factor, scale.shape[: len(sides)] if sides else factor.shape, "the global scale")
    spread = _Repeated(layout.reshape(factor, (*sides, *[1] * (len(scale.shape) - len(sides)))), scale.shape)
    return MappedArray(partial(_in_float32, operation, scale.dtype, factor.dtype), FLOAT32, scale, spread)


def _in_float32(operation: np.ufunc, left: DType, right: DType, a: Array, b: Array) -> Array:
    with np.errstate(all="ignore"):
        return operation(left.values(a).astype(np.float32), right.values(b).astype(np.float32))


class _Repeated(LazyArray):
    """An array whose axes of size 1 stand for any index. Its blocks keep those axes short, for NumPy to broadcast."""

    def __init__(self, base: LazyArray, shape: Shape) -> None:
        self.parts, self.shape, self.dtype = (base,), shape, base.dtype

    def read(self, box: Box) -> Array:
        base = self.parts[0]
        return base.read(tuple(slice(0, 1) if size == 1 else side for side, size in zip(box, base.shape, strict=True)))
