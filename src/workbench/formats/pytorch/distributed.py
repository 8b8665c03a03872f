"""`torch.distributed.checkpoint`, as FSDP writes it: `.metadata`, and each rank's chunks in `.distcp` files.

Every chunk is a small PyTorch file of its own, inside a `.distcp`. It is opened when its values are first read.
"""

from collections import defaultdict
from typing import Any, NamedTuple

from workbench.core import limits
from workbench.core.arrays import LazyArray, UnreadableArray, zeros
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.dtypes import DType
from workbench.core.errors import FormatError, NotFoundError, WorkbenchError
from workbench.core.folders import Folder
from workbench.core.parallel import in_parallel
from workbench.core.sources import ByteSource, reading
from workbench.core.stored import StoredArray
from workbench.core.text import plural, shape_text, some
from workbench.core.tiles import Box, Shape
from workbench.core.types import Array
from workbench.formats.assembling import Placed, assemble
from workbench.formats.pickles import parsing
from workbench.formats.pickles.objects import Call, Pickle
from workbench.formats.pytorch import reader as pytorch
from workbench.formats.pytorch.records import attributes
from workbench.formats.pytorch.tensors import MALFORMED, dtype_of, entries, shape_of
from workbench.formats.rows import Lost, Rows
from workbench.storage.files import File
from workbench.storage.parts import Window

_INDEX = ".metadata"


class _Place(NamedTuple):
    file: str
    offset: int
    length: int
    is_transformed: bool


class _SharedHeader:
    """Shared by the chunks of one length, shape and dtype. `head` is the bytes before the values of one of them."""

    head = b""


class _Chunk(LazyArray):
    source: ByteSource
    _stored: LazyArray | None = None

    def __init__(self, source: ByteSource, shape: Shape, dtype: DType, shared: _SharedHeader) -> None:
        self.source, self.shape, self.dtype, self._shared = source, shape, dtype, shared

    def _open(self) -> LazyArray:
        """A chunk that starts as another did has the same pickle and byte order, so it is not parsed again."""
        with reading():
            if (head := self._shared.head) and self.source.head(len(head)) == head:
                return StoredArray(self.source, len(head), self.shape, self.dtype)
            return self._parse()

    def _parse(self) -> LazyArray:
        with reading():
            file = _item(self.source, "chunk")
            found = pytorch.tensors(file)
        if [(array.shape, array.dtype) for array in found] != [(self.shape, self.dtype)]:
            raise FormatError(
                f"{self.source.name} should hold one {self.dtype} tensor of shape {shape_text(self.shape)}, and does "
                f"not. It and {_INDEX} come from different saves: copy the whole folder again."
            )
        array = found[0]
        if type(array) is StoredArray and array.is_plain and array.source is self.source:
            self._shared.head = file.head[: array.offset] if array.offset <= len(file.head) else b""
        return array

    @property
    def may_have_checksum(self) -> bool:
        return True

    def stored_at(self) -> tuple[ByteSource, int] | None:
        self._stored = self._parse()  # only its own zip directory has its CRC
        return self._stored.stored_at()

    def read(self, box: Box) -> Array:
        self._stored = self._stored or self._open()
        return self._stored.read(box)


def _item(source: ByteSource, name: str) -> File:
    file = File(source, name)
    if not pytorch.recognise(file):
        raise FormatError(
            f"{source.name} is not PyTorch data. If it was saved with SerializationFormat.SAFETENSORS, save it in "
            "the default format; otherwise it is damaged, so copy the whole folder again."
        )
    return file


def recognise_folder(folder: Folder) -> bool:
    names = folder.entries()
    if any(name.endswith(".distcp") for name in names):
        return True
    # Its Hugging Face writer leaves an index beside safetensors files, which open by themselves.
    is_alone = _INDEX in names and not any(name.endswith(".safetensors") for name in names)
    return is_alone and b"torch.distributed" in File.inside(folder, _INDEX).head


def read_folder(folder: Folder) -> Checkpoint:
    if folder.find(_INDEX) is None and folder.find(f"__0{_INDEX}"):
        raise FormatError(
            f"{folder.name} was saved with use_collectives=False, so each rank has an index of its own, which is not "
            "supported. Load it with the same ranks, and save it without that option."
        )
    if folder.find(_INDEX) is None:
        raise NotFoundError(
            f"{folder.name} has .distcp files but no {_INDEX}, which names their tensors. Either the save did not "
            "finish, or a copy left hidden files behind: copy the whole folder again."
        )
    index = File.inside(folder, _INDEX)
    source = index.source
    limits.enforce(source.size, limits.PICKLE_BYTES, "bytes", source.name)
    with parsing.without_collection():
        pickle = parsing.parse(source.read(0, source.size), 0, source.name, source.size)
        try:
            return _Reader(folder, index, pickle).checkpoint()
        except WorkbenchError:
            raise
        except MALFORMED as error:
            raise FormatError(
                f"{source.name} is not as torch.distributed.checkpoint writes it: {error!r:.200}. Copy it again."
            ) from None


class _Reader:
    def __init__(self, folder: Folder, index: File, pickle: Pickle) -> None:
        self.index, self.rows, self.steps_left = index, Rows(index), 4 * pickle.steps
        root = self._fields(pickle.root)
        self.items = self._fields(root["state_dict_metadata"])
        self.places: dict[tuple[str, Shape], _Place] = {}
        for key, value in entries(root["storage_data"]):
            item, info = self._fields(key), self._fields(value)
            place = _Place(info["relative_path"], info["offset"], info["length"], "transform_descriptors" in info)
            types = [type(field) for field in (item["fqn"], place.file, place.offset, place.length)]
            if types != [str, str, int, int] or min(place.offset, place.length) < 0:
                raise TypeError("a chunk's place is not a file, an offset and a length")
            self.places[item["fqn"], shape_of(item.get("offset") or ())] = place
        names = sorted({place.file for place in self.places.values()})
        limits.enforce(len(names), limits.SHARDS, "shards", folder.name)
        self.sources = dict(zip(names, in_parallel(folder.find, names, folder.remote), strict=True))
        self.lost: dict[str, list[str]] = {}
        self.shared: dict[tuple[int, Shape, DType], _SharedHeader] = defaultdict(_SharedHeader)

    def _count_work(self, steps: int) -> None:
        """Parts of a pickle can be shared, so work is not bounded by its size unless it is counted."""
        self.steps_left -= steps + 1
        if self.steps_left < 0:
            raise ValueError("its entries repeat one another")

    def _fields(self, value: Any) -> dict[str, Any]:
        fields = {key: item for key, item in attributes(value).items() if item is not None}
        self._count_work(len(value.state or value.pairs or ()) if type(value) is Call else len(value))
        return fields

    def checkpoint(self) -> Checkpoint:
        others = []
        for name, item in self.items.items():
            if item.path.endswith(".TensorStorageMetadata"):
                self._add_tensor(name, self._fields(item))
            else:
                others.append(name)
        metadata: dict[str, Any] = {}
        absent = {}  # such an entry may have held tensors
        remote = self.index.source.remote
        for name, part in zip(others, in_parallel(self._read_other, others, remote), strict=True):
            if isinstance(part, Exception):
                self.lost.setdefault(str(part).removesuffix("."), []).append(name)
                absent[name] = str(part).removesuffix(".")
                continue
            metadata.update(part.metadata)
            for row, inner in enumerate(part.listing.names):
                self.rows.add(inner, part.listing.array(row))
        listing, findings = self.rows.finish()
        for why, names in self.lost.items():
            message = f"Lost: {plural(len(names), 'entry', 'entries')} ({some(names)}), since {why}."
            findings.append(Finding("error", names[0], message))
        return Checkpoint(listing, "torch distributed", metadata, findings=tuple(findings), absent=absent)

    def _read_other(self, name: str) -> Checkpoint | Exception:
        try:
            with reading():
                return pytorch.read(_item(self._window(name, ()), name), name)
        except (Lost, FormatError) as error:
            return error

    def _window(self, name: str, corner: Shape) -> ByteSource:
        place = self.places.get((name, corner))
        if place is None:
            raise Lost(f"{_INDEX} does not say where a chunk is; save the checkpoint again")
        source = self.sources[place.file]
        if source is None:
            raise Lost(f"{place.file} is missing; copy the files of every rank into the folder")
        if place.is_transformed:
            raise Lost("it was saved through a stream extension, such as compression; save it without one")
        if place.offset + place.length > source.size:
            raise Lost(f"{place.file} is truncated; copy it again")
        return Window(source, place.offset, place.length, f"{source.name} (bytes from {place.offset:,})")

    def _add_tensor(self, name: str, fields: dict[str, Any]) -> None:
        properties = fields["properties"]
        state = properties.state
        dtype = dtype_of(state[0] if type(state) is tuple else self._fields(properties)["dtype"])
        shape, chunks, files = shape_of(fields["size"]), [], set()
        try:
            if dtype.block_values > 1:
                raise Lost(f"{dtype} chunks are packed; gather the checkpoint with PyTorch first")
            for chunk in map(self._fields, fields["chunks"]):
                corner, sizes = shape_of(chunk["offsets"]), shape_of(chunk["sizes"])
                if not len(corner) == len(sizes) == len(shape):
                    raise ValueError(f"a chunk of {name:.200} has the wrong number of axes")
                if 0 not in sizes:
                    window = self._window(name, corner)
                    chunks.append(Placed(corner, _Chunk(window, sizes, dtype, self.shared[window.size, sizes, dtype])))
                    files.add(self.places[name, corner].file)
            array = zeros(shape, dtype) if 0 in shape else assemble(chunks, shape)
        except Lost as error:
            array = UnreadableArray(shape, dtype, str(error))
            self.lost.setdefault(str(error), []).append(name)
        self.rows.add(name, array, files.pop() if len(files) == 1 else "*.distcp")
