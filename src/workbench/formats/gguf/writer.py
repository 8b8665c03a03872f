"""Writing GGUF. Metadata that came from a GGUF file keeps its types and its bytes."""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.core import dtypes
from workbench.core.arrays import LazyArray
from workbench.core.dtypes import DType
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.text import some
from workbench.formats.gguf.header import MAGIC
from workbench.formats.gguf.metadata import ARRAY, STRING, TYPE_NAMES, Field, Metadata
from workbench.formats.gguf.reader import DEFAULT_ALIGNMENT
from workbench.formats.writing import Layout, Writer, own_metadata, starts_of, to_json

_VERSION = 3
_LONGEST_NAME, _MOST_AXES = 63, 4  # ggml's limits; the format itself has none
_ALIGNMENT, _FILE_TYPE = "general.alignment", "general.file_type"


def number_field(value: float, kind: str) -> Field:
    """A metadata value of one of `TYPE_NAMES`, such as "uint32"."""
    return Field(TYPE_NAMES.index(kind), np.array(value, np.dtype(kind).newbyteorder("<")).tobytes())


def field_of(value: Any) -> Field:
    """Any value as metadata: a number or a string as itself, and the rest as JSON."""
    if isinstance(value, bool | float) or (isinstance(value, int) and -(1 << 63) <= value < 1 << 63):
        return number_field(value, np.asarray(value).dtype.name)
    return Field(STRING, _string(value if isinstance(value, str) else to_json(value)))


def model_field(key: str, value: Any, earlier: Field | None) -> Field:
    """A value for a model's metadata. llama.cpp aborts on a key of another type than it expects, so a key keeps the
    type that it had, and a new one gets the 32-bit type that llama.cpp's own keys have."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if earlier is not None and (earlier.value is value or earlier.value == value):
        return earlier
    if key == _ALIGNMENT:
        raise ArgumentError(f"metadata= cannot change {_ALIGNMENT}. Leave that key out.")
    is_array = isinstance(value, list | tuple)
    items = list(value) if is_array else [value]
    if earlier is None:
        kind = _usual_type(items, is_array)
        if kind is None:
            return field_of(value)
    else:
        kind = TYPE_NAMES[earlier.type if earlier.item_type is None else earlier.item_type]
        if is_array != (earlier.type == ARRAY) or not _all_fit(items, kind):
            expected = f"a list of {kind}" if earlier.type == ARRAY else kind
            raise ArgumentError(f"The GGUF key {key} holds {expected}, so metadata= cannot set it to {value!r:.60}.")
    if kind == "string":
        data = b"".join(map(_string, items))
    else:
        data = np.array(items, np.dtype(kind).newbyteorder("<")).tobytes()
    number = TYPE_NAMES.index(kind)
    return Field(ARRAY, struct.pack("<IQ", number, len(items)) + data) if is_array else Field(number, data)


def _usual_type(items: list[Any], is_array: bool) -> str | None:
    integers = ("int32", "int64") if is_array else ("uint32", "int32", "int64")
    return next((kind for kind in ("string", "bool", *integers, "float32") if _all_fit(items, kind)), None)


def _all_fit(items: list[Any], kind: str) -> bool:
    if kind in ("string", "bool"):
        return all(isinstance(item, str if kind == "string" else bool) for item in items)
    if kind.startswith("float"):
        largest = float(np.finfo(kind).max)
        return all(type(item) in (int, float) and not largest < abs(item) < np.inf for item in items)
    if kind == "array":
        return False
    limits = np.iinfo(kind)
    return all(type(item) is int and limits.min <= item <= limits.max for item in items)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def lay_out_gguf(listing: Listing, fields: Mapping[str, Field]) -> Layout:
    """One file with exactly these tensors and this metadata."""
    alignment = fields[_ALIGNMENT].value if _ALIGNMENT in fields else DEFAULT_ALIGNMENT
    numbers = dtypes.ggml_numbers()
    padded = listing.nbytes + -listing.nbytes % alignment
    starts = starts_of(padded)
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(listing), len(fields))]
    for key, field in fields.items():
        parts += [_string(key), struct.pack("<I", field.type), field.little_endian().data]
    for name, shape, dtype, start in zip(listing.names, listing.shapes, listing.dtypes, starts.tolist(), strict=True):
        parts += [_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], numbers[dtype], start)]
    head = b"".join(parts)
    data_start = len(head) + -len(head) % alignment
    return Layout(data_start + int(padded.sum()), [(0, head)], listing, starts + data_start)


class GgufWriter(Writer):
    can_shard = True

    def can_name(self, dtype: DType) -> bool:
        if dtype.gguf is not None:
            return True
        # The program that the opened file is for knows its types, though other builds of llama.cpp may not.
        opened = self.checkpoint.opened if self.checkpoint.format == "gguf" else None
        return opened is not None and dtype in dtypes.ggml_numbers() and dtype in set(opened.dtypes)

    def lay_out(self, shards: Sequence[Listing]) -> list[Layout]:
        fields = self._fields()
        if len(shards) == 1:
            return [lay_out_gguf(shards[0], fields)]
        shared = {key: field for key, field in fields.items() if key == _ALIGNMENT}
        totals = {
            "split.count": number_field(len(shards), "uint16"),
            "split.tensors.count": number_field(sum(map(len, shards)), "int32"),
        }
        return [
            lay_out_gguf(shard, {**(shared if n else fields), "split.no": number_field(n, "uint16"), **totals})
            for n, shard in enumerate(shards)
        ]

    def _fields(self) -> dict[str, Field]:
        if isinstance(extra := self.checkpoint.extra, Metadata):
            fields = dict(extra.fields)
        else:
            stated = own_metadata(self.checkpoint).items()
            fields = {key: field_of(value) for key, value in stated if key != _ALIGNMENT}
        return {key: field for key, field in fields.items() if not key.startswith("split.")} | self._type_fields()

    def _type_fields(self) -> dict[str, Field]:
        """What a model's metadata says about its dtypes, made true after a cast."""
        import gguf

        listing, stated = self.checkpoint.listing, self.checkpoint.extra
        if not isinstance(stated, Metadata) or not len(listing):
            return {}
        fields = {}
        if any(dtype.kind == "block" for dtype in set(listing.dtypes)) and "general.quantization_version" not in stated:
            fields["general.quantization_version"] = number_field(gguf.GGML_QUANT_VERSION, "uint32")
        kinds = sorted(set(listing.dtypes), key=lambda dtype: dtype.name)
        main = max(kinds, key=lambda dtype: listing.params[listing.dtypes == dtype].sum()).gguf
        file_type = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}.get(str(main), f"MOSTLY_{main}")
        was_edited = any(isinstance(place, LazyArray) and place.parts for place in listing.places)
        if (was_edited or self.checkpoint.format != "gguf") and file_type in gguf.LlamaFileType.__members__:
            fields[_FILE_TYPE] = number_field(int(gguf.LlamaFileType[file_type]), "uint32")
        return fields

    def notes(self) -> list[str]:
        listing, notes = self.checkpoint.listing, []
        if not isinstance(self.checkpoint.extra, Metadata):
            notes.append(
                "This is a plain container of tensors, which llama.cpp cannot run. For a model that runs, open a "
                "language model's folder, with its config and tokenizer, and save it with no profile."
            )
        pairs = zip(listing.names, listing.shapes, strict=True)
        if odd := [name for name, shape in pairs if len(name.encode()) > _LONGEST_NAME or len(shape) > _MOST_AXES]:
            notes.append(
                f"ggml's own reader refuses names of more than {_LONGEST_NAME} bytes and tensors of more than "
                f"{_MOST_AXES} axes: {some(odd, 3)}."
            )
        return notes
