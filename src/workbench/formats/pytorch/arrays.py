"""Finding the bytes of the tensors and NumPy arrays that a pickle records, and giving each a row."""

from typing import Any

from workbench.core.arrays import UnreadableArray
from workbench.core.dtypes import DType
from workbench.core.layout import transpose
from workbench.core.tiles import Shape
from workbench.formats.numpy_header import Header
from workbench.formats.pickles.objects import Call, Persistent, Skipped
from workbench.formats.pytorch.tensors import (
    Locate,
    Place,
    bytes_of,
    inline_storage,
    layout_of,
    sizes_of,
    storage_of,
    view,
)
from workbench.formats.rows import Rows
from workbench.storage.files import File
from workbench.storage.parts import Embedded


class Arrays:
    """Adds to `rows`, for each of a file's pickles in turn. `lost` names the tensors whose bytes are missing."""

    def __init__(self, file: File, rows: Rows) -> None:
        self.file, self.rows = file, rows
        self.lost: list[str] = []

    def start_pickle(self, scope: str, locate: Locate | None, big_endian: bool) -> None:
        """`scope` keeps this pickle's storages apart from those of another that have the same keys."""
        self._scope, self._locate, self._big_endian = scope, locate, big_endian
        self.used_storages: set[str] = set()
        self._places: dict[int, Place] = {}  # by the id of the record of the bytes
        self._inline_storages: dict[int, tuple[Persistent, Place]] = {}

    def add_tensor(self, name: str, args: Any, dtype: DType | None = None, flags: Any = None) -> None:
        """`args` start as those of torch's `_rebuild_tensor`: a storage, an offset, a shape and strides."""
        reference, storage_offset, shape, strides = args[:4]
        place = None
        if type(reference) is Call:
            reference, place = self._inline_storage(reference)
        key, stored_dtype, _, first = storage_of(reference)
        place = place or (self._locate(key) if self._locate else (self.file.source, 0, 0))
        dtype, layout, rows = dtype or stored_dtype, layout_of(sizes_of(shape), sizes_of(strides)), self.rows
        if type(storage_offset) is not int or storage_offset < 0:
            raise ValueError("its offset is not a whole number")
        start = (first + storage_offset) * dtype.block_bytes if layout.span else 0
        self.used_storages.add(key)
        source, offset, present = place
        if start + layout.span * dtype.block_bytes > present:
            why = f"its bytes are missing from {self.file.name}; download or copy the file again"
            rows.add(name, UnreadableArray(layout.shape, dtype, why))
            self.lost.append(name)
            return
        if layout.strides or flags or self._big_endian or dtype.block_values > 1:
            rows.add(name, view(source, offset + start, layout, dtype, self._big_endian, flags))
        else:
            rows.add_stored(name, layout.shape, dtype, source, offset + start)
        if layout.span and not flags:
            rows.tie((self._scope, key, offset + start, layout, dtype))

    def add_numpy(self, name: str, header: Header, data: Any, axes: Shape | None) -> None:
        """An array whose bytes are in the pickle itself. `axes` is their order, where the header cannot state it."""
        if header.dtype.kind == "opaque":
            self.rows.add(name, header.array(self.file.source, 0))
            return
        source, offset, size = self._place(data)
        array = header.array(source, offset)
        if array.nbytes != size:
            raise ValueError("its data does not fill its shape")
        self.rows.add(name, transpose(array, axes) if axes else array)
        if array.nbytes > 8:  # Python shares one object among equal single bytes
            self.rows.tie((source, offset, header, axes))

    def _inline_storage(self, call: Call) -> tuple[Persistent, Place]:
        """`pickle.dump` writes a tensor's storage as the bytes of a small PyTorch file."""
        (data,) = call.args
        if id(data) not in self._inline_storages:
            self._inline_storages[id(data)] = inline_storage(*self._place(data))
        return self._inline_storages[id(data)]

    def _place(self, data: Any) -> Place:
        if type(data) is Skipped:
            return data.source, data.offset, data.size
        if id(data) not in self._places:
            source = Embedded(bytes_of(data), self.file.source)
            self._places[id(data)] = source, 0, source.size
        return self._places[id(data)]
