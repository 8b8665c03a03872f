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
    rooms = {entry: end - entry.offset for entry, end in zip(entries, ends, strict=True) if entry.type == number}

    def bytes_filled_by(dtype: DType) -> int:
        return sum(room for entry, room in rooms.items() if 0 <= room - dtype.nbytes(prod(entry.shape)) < alignment)

    if len(rooms) > 1:
        rooms.pop(entries[-1], None)  # the file may be cut short
    best = max(known, key=bytes_filled_by)
    # Most must fit, not all, so that one bad offset does not lose every tensor.
    if 2 * bytes_filled_by(best) >= sum(rooms.values()) or list(rooms) == [entries[-1]]:
        return best
    return dtypes.opaque(f"ggml type {number}", f"its size in the file is not that of ggml's type {number}, {known[0]}")
