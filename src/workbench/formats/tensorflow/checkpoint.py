"""A TensorFlow checkpoint (a "tensor bundle"): an `.index` that says where each tensor lies in the `.data` files."""

from enum import IntEnum
from math import prod

from workbench.core import dtypes, limits
from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.checksums import Checksums
from workbench.core.crcs import CRC32C
from workbench.core.dtypes import DType
from workbench.core.errors import FormatError
from workbench.core.sources import ByteSource, MemorySource
from workbench.core.stored import StoredArray
from workbench.core.text import plural, some
from workbench.core.tiles import Shape
from workbench.formats import protobuf
from workbench.formats.assembling import Placed, assemble
from workbench.formats.protobuf import Fields
from workbench.formats.rows import Lost, Rows
from workbench.formats.tensorflow import names, table
from workbench.storage.files import File


class Header(IntEnum):
    SHARDS, ENDIANNESS = 1, 2


class Entry(IntEnum):
    DTYPE, SHAPE, SHARD, OFFSET, SIZE, CRC, SLICES = range(1, 8)


DTYPE_NAMES = {
    1: "float32",
    2: "float64",
    3: "int32",
    4: "uint8",
    5: "int16",
    6: "int8",
    8: "complex64",
    9: "int64",
    10: "bool",
    14: "bfloat16",
    17: "uint16",
    18: "complex128",
    19: "float16",
    22: "uint32",
    23: "uint64",
    24: "float8_e5m2",
    25: "float8_e4m3fn",
    11: "int8",
    12: "uint8",
    13: "int32",
    15: "int16",
    16: "uint16",  # qint8 and its kin
}
_OTHER_TYPES = {7: "string", 20: "resource", 21: "variant"}
_DIMENSIONS, _DIMENSION_SIZE = 2, 1
_EXTENTS, _EXTENT_START, _EXTENT_LENGTH = 1, 1, 2
_WHOLE_AXIS = -1
_SLICE_KEY = b"\0"  # how the key of one slice of a partitioned variable starts


def recognise(file: File) -> bool:
    size = file.source.size
    return size >= table.FOOTER_BYTES and file.source.read(size - 8, 8) == table.MAGIC


def read(file: File) -> Checkpoint:
    bundle, rows = _Bundle(file), Rows(file)
    keys = {
        key.decode(errors="backslashreplace"): key
        for key in bundle.entries
        if not key.startswith(_SLICE_KEY) and not key.endswith((names.GRAPH_KEY.encode(), b"/OBJECT_CONFIG_JSON"))
    }
    lost: dict[str, list[str]] = {}
    for name, key in zip(names.shown_names(list(keys), bundle.variable_names()), keys.values(), strict=True):
        entry = bundle.entry(key)
        try:
            array = bundle.partitioned(key, entry) if Entry.SLICES in entry else bundle.stored(entry)
        except Lost as why:
            array = UnreadableArray(_shape(entry), _dtype(entry), str(why))
            lost.setdefault(str(why), []).append(name)
        rows.add(name, array, file.name if Entry.SLICES in entry else bundle.shard_name(entry))
    listing, notes = rows.finish()
    errors = [
        Finding("error", file.name, f"Lost: {plural(len(tensors), 'tensor')} ({some(tensors)}), since {why}.")
        for why, tensors in lost.items()
    ]
    renamed = {name: key for name, key in zip(listing.names.tolist(), keys, strict=True) if name != key}
    metadata = {"checkpoint_keys": renamed} if renamed else {}
    return Checkpoint(listing, "tensorflow", metadata, findings=(*errors, *bundle.findings, *notes))


def _dtype(entry: Fields) -> DType:
    number = entry.integer(Entry.DTYPE)
    if number in DTYPE_NAMES:
        return dtypes.TABLE[DTYPE_NAMES[number]]
    name = _OTHER_TYPES.get(number, f"type {number}")
    return dtypes.opaque(name, f"TensorFlow's {name} is not read as numbers")


def _shape(entry: Fields) -> Shape:
    shape = entry.span(Entry.SHAPE)
    if shape is None:
        return ()
    sizes = tuple(axis.fields().integer(_DIMENSION_SIZE) for axis in shape.messages(_DIMENSIONS))
    limits.enforce(len(sizes), limits.RANK, "axes in one tensor", shape.buffer.source.name)
    if min(sizes, default=0) < 0:
        raise shape.damaged("a size is negative")
    return sizes


class _Bundle:
    def __init__(self, file: File) -> None:
        self.file, self.findings = file, list[Finding]()
        self._shards: dict[str, ByteSource | None] = {}
        pairs = table.entries(file.source)
        key, value = next(pairs, (b"?", b""))
        header = self._fields(value)
        if not key and header.span(Header.SHARDS):
            raise FormatError(
                f"{file.source.name} is a TensorFlow checkpoint in the V1 format of 2016, which is not read. With "
                "TensorFlow: wb.open({name: tf.train.load_variable(path, name) for name, _ in "
                "tf.train.list_variables(path)})."
            )
        self.shard_count, self.is_big_endian = header.integer(Header.SHARDS), header.integer(Header.ENDIANNESS) == 1
        if key or self.shard_count < 1:
            raise FormatError(f"{file.source.name} is a LevelDB table, but no TensorFlow checkpoint's index.")
        limits.enforce(self.shard_count, limits.SHARDS, "shards", file.source.name)
        limits.enforce(file.source.size, limits.HEADER_BYTES, "bytes", file.source.name)
        self.entries: dict[bytes, bytes] = {}
        held = 0
        for key, value in pairs:
            self.entries[key], held = value, held + len(key) + len(value)
            limits.enforce(held, limits.HEADER_BYTES, "or more bytes of entries", file.source.name)
            limits.enforce(len(self.entries), limits.TENSORS, "or more tensors", file.source.name)

    def _fields(self, data: bytes) -> Fields:
        return protobuf.message(MemorySource(data, self.file.source.name)).fields()

    def entry(self, key: bytes) -> Fields:
        return self._fields(self.entries[key])

    def shard_name(self, entry: Fields) -> str:
        prefix = self.file.name.removesuffix(".index")
        return f"{prefix}.data-{entry.integer(Entry.SHARD):05}-of-{self.shard_count:05}"

    def _locate(self, entry: Fields) -> tuple[ByteSource, int, int]:
        name, offset, size = self.shard_name(entry), entry.integer(Entry.OFFSET), entry.integer(Entry.SIZE)
        if min(offset, size) < 0 or not 0 <= entry.integer(Entry.SHARD) < self.shard_count:
            raise Lost("the index gives a place that cannot exist; save the checkpoint again")
        if name not in self._shards:
            self._shards[name] = self.file.folder.find(name) if self.file.folder else None
        if (source := self._shards[name]) is None:
            raise Lost(f"{name} is missing; put it beside the index")
        if offset + size > source.size:
            raise Lost(f"{name} is truncated, with only {source.size:,} bytes; download or copy it again")
        return source, offset, size

    def stored(self, entry: Fields) -> LazyArray:
        (source, offset, size), shape, dtype = self._locate(entry), _shape(entry), _dtype(entry)
        if not dtype.why_unreadable and size != dtype.nbytes(prod(shape)):
            raise Lost("the index gives a size that does not fit the shape; save the checkpoint again")
        if size and not dtype.why_unreadable and (crc := entry.span(Entry.CRC)):
            source.checksums = source.checksums or Checksums(CRC32C)
            source.checksums.add(offset, size, table.unmasked(crc.read()))
        return StoredArray(source, offset, shape, dtype, big_endian=self.is_big_endian)

    def partitioned(self, key: bytes, entry: Fields) -> LazyArray:
        shape, parts = _shape(entry), []
        for span in entry.spans(Entry.SLICES):
            sides = [extent.fields() for extent in span.messages(_EXTENTS)]
            extents = [(side.integer(_EXTENT_START), side.integer(_EXTENT_LENGTH, _WHOLE_AXIS)) for side in sides]
            if len(extents) != len(shape) or len(shape) > limits.RANK or _slice_key(key, extents) not in self.entries:
                raise Lost("the index lacks one of its slices; save the checkpoint again")
            part = self.stored(self.entry(_slice_key(key, extents)))
            if len(part.shape) != len(shape) or part.dtype is not _dtype(entry):
                raise Lost("one of its slices has another dtype or rank; save the checkpoint again")
            parts.append(Placed(tuple(start for start, _ in extents), part))
        return assemble(parts, shape)

    def variable_names(self) -> dict[str, str]:
        """The object graph is one string: its length, a checksum of that, and its bytes."""
        if names.GRAPH_KEY.encode() not in self.entries:
            return {}
        try:
            source, offset, size = self._locate(self.entry(names.GRAPH_KEY.encode()))
            limits.enforce(size, limits.HEADER_BYTES, "bytes of object graph", source.name)
            data = source.read(offset, size)
            graph = data[protobuf.varint(data, 0)[1] + 4 :]
            return names.variable_names(protobuf.message(MemorySource(graph, source.name)))
        except (Lost, ValueError, IndexError) as why:
            message = f"The object graph is lost ({why}), so tensors are named by their keys."
            self.findings.append(Finding("warning", self.file.name, message))
            return {}


def _slice_key(key: bytes, extents: list[tuple[int, int]]) -> bytes:
    """The name and each axis's start and length, in TensorFlow's "ordered code", which sorts as they do."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return _SLICE_KEY + key + b"\0\1" + rank + b"".join(_ordered(number) for extent in extents for number in extent)


def _ordered(number: int) -> bytes:
    """Two's complement in as few bytes as will do, with one leading bit flipped for each of them."""
    length = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * length) ^ ((1 << length) - 1) << 7 * length).to_bytes(length, "big")
