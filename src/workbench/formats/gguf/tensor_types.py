"""Which dtype a tensor's type number stands for.

Forks of llama.cpp number their own types on from ggml's last, and ggml later gives those numbers to other types. The
room that the file leaves for a tensor tells them apart.
"""

from collections.abc import Sequence
from math import prod

from workbench.core import dtypes
from workbench.core.dtypes import DType
from workbench.formats.gguf.header import Entry

_FIRST_SHARED_NUMBER = 40


def dtypes_of(entries: Sequence[Entry], data_bytes: int, alignment: int) -> list[DType]:
    """One for each entry. They are in the order of their offsets."""
    by_number = {
        number: _dtype_of(number, entries, data_bytes, alignment) for number in {entry.type for entry in entries}
    }
    return [by_number[entry.type] for entry in entries]


def _dtype_of(number: int, entries: Sequence[Entry], data_bytes: int, alignment: int) -> DType:
    known = [dtype for dtype, its_number in dtypes.ggml_numbers().items() if its_number == number]
    if not known:
        return dtypes.opaque(f"ggml type {number}", f"no tensor type with the number {number} is known")
    if number < _FIRST_SHARED_NUMBER:
        return known[0]
    ends = [*(entry.offset for entry in entries[1:]), data_bytes]
    mine = [(entry, end) for entry, end in zip(entries, ends, strict=True) if entry.type == number]
    for dtype in known:
        if all(_fills(dtype, entry, end, alignment) for entry, end in mine):
            return dtype
    # The file may be cut short or damaged. Then its last tensor says nothing, and most of the others still fit.
    inner = [(entry, end) for entry, end in mine if entry is not entries[-1]]
    fitting = {
        dtype: sum(end - entry.offset for entry, end in inner if _fills(dtype, entry, end, alignment))
        for dtype in known
    }
    best = max(known, key=fitting.__getitem__)
    if 2 * fitting[best] >= sum(end - entry.offset for entry, end in inner):
        return best
    return dtypes.opaque(f"ggml type {number}", f"its size in the file is not that of ggml's type {number}, {known[0]}")


def _fills(dtype: DType, entry: Entry, end: int, alignment: int) -> bool:
    return bool(0 <= end - entry.offset - dtype.nbytes(prod(entry.shape)) < alignment)
