"""All that is asked of h5py. This runs in the worker process only."""

import importlib
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import prod
from typing import Any, NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5l, h5o, h5s, h5t, h5z

from workbench.core import dtypes, limits
from workbench.core.dtypes import DType
from workbench.core.errors import WorkbenchError
from workbench.formats.hdf5.records import KERAS_2_MARK, OWN_FILTERS, Chunk, ChunkIndex, Contents, Dataset

_ELSEWHERE = "its values lie in other files, which are not followed; copy them into one file with h5py"
_LARGEST_COMPACT = 1 << 16
_MOST_ATTRIBUTE_VALUES = 4096
_FEW_CHUNKS = 64  # listing these at once costs one small read, and saves a question for each dataset
_BFLOAT16_FIELDS = (15, 7, 8, 0, 7)  # where the sign is; where the exponent is and its width; the same of the mantissa


class Opened(NamedTuple):
    file: Any  # an `h5py.File`
    name: str
    note_progress: Callable[[], None]


def contents(opened: Opened) -> Contents:
    return _Walk(opened).run()


def chunks(opened: Opened, path: bytes) -> ChunkIndex:
    return _chunk_index(opened.file[path].id, opened)


def values(opened: Opened, path: bytes, box: tuple[slice, ...]) -> Any:
    _load_plugins()
    return opened.file[path][box]


def _chunk_index(item: Any, opened: Opened) -> ChunkIndex:
    index = {}

    def add(found: Any) -> None:
        opened.note_progress()
        index[found.chunk_offset] = Chunk(found.byte_offset, found.size, found.filter_mask)

    item.chunk_iter(add)
    return index


def _load_plugins() -> None:
    with suppress(ImportError):
        importlib.import_module("hdf5plugin")


def _text(name: bytes) -> str:
    return name.decode(errors="backslashreplace")


class _Walk:
    """Follows hard links only: a soft link may lead through an external one."""

    def __init__(self, opened: Opened) -> None:
        self.opened, self.found = opened, Contents()
        self._seen: dict[int, Dataset | None] = {}  # by address

    def run(self) -> Contents:
        root = self.opened.file["/"].id
        self._seen[h5o.get_info(root).addr] = None
        self._visit(root, b"", 0)
        return self.found

    def _visit(self, group: Any, prefix: bytes, depth: int) -> None:
        found = self.found
        limits.enforce(depth, limits.NESTING, "or more levels of groups", self.opened.name)
        limits.enforce(len(prefix), limits.NESTED_NAME, "characters in a group's name", self.opened.name)
        found.attributes.update(self._attributes(group, _text(prefix)))
        found.has_keras_variables |= prefix == b"vars/"
        links: list[tuple[bytes, int, int]] = []
        group.links.iterate(lambda name, link: links.append((name, link.type, link.u)), info=True)
        for name, kind, address in links:
            self.opened.note_progress()
            path = prefix + name
            if kind == h5l.TYPE_SOFT:
                found.aliases.append(_text(path))
            elif kind != h5l.TYPE_HARD or b"/" in name:  # HDF5 would take such a name for a path
                found.external_links.append(_text(path))
            elif address not in self._seen:
                self._visit_new(group, name, path, address, depth)
            elif dataset := self._seen[address]:
                found.datasets[_text(path)] = dataset
            else:
                found.aliases.append(_text(path))

    def _visit_new(self, group: Any, name: bytes, path: bytes, address: int, depth: int) -> None:
        self._seen[address] = None
        limits.enforce(len(self._seen), limits.TENSORS, "or more objects", self.opened.name)
        try:
            if group.links.get_info(name).type != h5l.TYPE_HARD:
                raise KeyError("two links have this name")
            item = h5o.open(group, name)
            if isinstance(item, h5g.GroupID):
                self._visit(item, path + b"/", depth + 1)
            elif isinstance(item, h5d.DatasetID):
                if dataset := _describe(item, path, self.opened):
                    self.found.datasets[_text(path)] = self._seen[address] = dataset
                self.found.attributes.update(self._attributes(item, _text(path) + "/"))
        except WorkbenchError:
            raise
        except Exception as error:  # h5py turns the C library's errors into whichever of Python's is nearest
            self.found.failures[_text(path)] = str(error) or type(error).__name__

    def _attributes(self, owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        """Those that are text or a few numbers."""
        for number in range(h5a.get_num_attrs(owner)):
            self.opened.note_progress()
            attribute = h5a.open(owner, index=number)
            key = prefix + _text(attribute.name)
            if re.fullmatch(KERAS_2_MARK, key):
                yield key, ""
                continue
            if key.endswith("/weight_names") or attribute.shape is None:
                continue
            with suppress(TypeError):  # NumPy has no such type
                is_plain = attribute.dtype.kind in "biuf" or h5py.check_string_dtype(attribute.dtype)
                if is_plain and prod(attribute.shape) <= _MOST_ATTRIBUTE_VALUES:
                    array = np.zeros(attribute.shape, attribute.dtype)
                    attribute.read(array)
                    items = [_text(item) if isinstance(item, bytes) else item for item in array.ravel().tolist()]
                    yield key, np.array(items, object).reshape(array.shape).tolist()


def _describe(item: Any, path: bytes, opened: Opened) -> Dataset | None:
    """None for a dataset with no shape, which holds nothing."""
    options = item.get_create_plist()
    layout = options.get_layout()
    if layout == h5d.VIRTUAL:  # asking this dataset for its shape could open its sources
        shape = options.get_virtual_vspace(0).shape if options.get_virtual_count() else ()
        return Dataset(path, shape, _dtype(item), _ELSEWHERE)
    if (shape := item.shape) is None:
        return None
    dtype = _dtype(item)
    if options.get_external_count():
        return Dataset(path, shape, dtype, _ELSEWHERE)
    if dtype.why_unreadable or 0 in shape:
        return Dataset(path, shape, dtype)

    dataset = Dataset(path, shape, dtype, is_big_endian=item.dtype.byteorder == ">", written=item.get_storage_size())
    if layout == h5d.COMPACT:
        if dtype.nbytes(prod(shape)) > min(dataset.written, _LARGEST_COMPACT):
            raise ValueError("its shape needs more values than its header holds")
        data = np.empty(shape, f"V{item.get_type().get_size()}")
        item.read(h5s.ALL, h5s.ALL, data, item.get_type())
        return dataset._replace(data=data.tobytes())
    if layout == h5d.CONTIGUOUS and dataset.written:
        return dataset._replace(offset=int(item.get_offset()))
    fill = np.zeros(1, dtype.carrier.newbyteorder(">" if dataset.is_big_endian else "<"))
    if options.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED and not dtype.is_coded:
        options.get_fill_value(fill)
    if not dataset.written:
        return dataset._replace(fill=fill.tobytes())
    filters = tuple(options.get_filter(number)[0] for number in range(options.get_nfilters()))
    chunk, why_lost = options.get_chunk(), _why_not_decoded(filters, dtype)
    index = _chunk_index(item, opened) if prod(shape) <= _FEW_CHUNKS * prod(chunk) else None
    return dataset._replace(fill=fill.tobytes(), chunk=chunk, chunks=index, filters=filters, why_lost=why_lost)


def _dtype(item: Any) -> DType:
    kind = item.dtype
    if h5py.check_string_dtype(kind):
        return dtypes.opaque("string", "it holds text")
    if kind == "V2" and h5py.Dataset(item).attrs.get("dtype") == "bfloat16":  # as Keras 3 marks it
        return dtypes.BFLOAT16
    stored = item.get_type()
    if stored.get_class() in (h5t.FLOAT, h5t.INTEGER) and stored != h5t.py_create(kind):
        if stored.get_class() == h5t.FLOAT and stored.get_size() == 2 and stored.get_fields() == _BFLOAT16_FIELDS:
            return dtypes.BFLOAT16
        if stored.get_size() > 1 or stored.get_precision() != 8:  # single bytes differ only in their stated order
            return dtypes.opaque("custom", "its numbers have a bit layout of their own", stored.get_size())
    return dtypes.from_numpy(np.dtype(kind.str) if kind.kind in "biufc" else kind)


def _why_not_decoded(filters: tuple[int, ...], dtype: DType) -> str:
    for kind in filters:
        if kind in OWN_FILTERS:
            continue
        _load_plugins()
        if not h5z.filter_avail(kind):
            return f"it needs HDF5 filter {kind}; run `pip install hdf5plugin`, and open the file again"
        if dtype.is_coded:  # h5py would convert the values
            return f"HDF5 filter {kind} is not read for {dtype}; rewrite the file with h5repack"
    return ""
