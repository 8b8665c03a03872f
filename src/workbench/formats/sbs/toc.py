"""The `toc` blob: each tensor's key, type, rows, columns and scale."""

from collections.abc import Iterable
from typing import NamedTuple

from workbench.core import dtypes
from workbench.core.dtypes import DType
from workbench.formats.sbs import codecs, fields


class Matrix(NamedTuple):
    key: str
    dtype: DType
    rows: int
    cols: int
    scale: float = 1.0


def read_toc(reader: fields.Reader) -> list[Matrix]:
    matrices = []
    while reader:
        record = reader.record()
        key, number, item_bytes, _, rows, cols = record.text(), *(record.word() for _ in range(5))
        if not key:
            raise reader.fault("a tensor has no name")
        why = f"type {number} is not one of f32, bf16, SFP, NUQ, I8, Q4_0 and MXFP4; it may come from a newer gemma.cpp"
        dtype = codecs.BY_NUMBER.get(number) or dtypes.opaque(f"sbs_type_{number}", why, min(item_bytes, 16))
        matrices.append(Matrix(key, dtype, rows, cols, record.real(1.0)))
    return matrices


def write_toc(matrices: Iterable[Matrix]) -> bytes:
    """For the types that have a whole number of bytes a value."""
    return b"".join(
        fields.record(
            fields.text(key),
            fields.words(codecs.SPELLINGS[dtype].number, dtype.block_bytes, rows * cols, rows, cols),
            fields.real(scale),
            fields.words(cols),
        )
        for key, dtype, rows, cols, scale in matrices
    )
