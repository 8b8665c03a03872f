"""Orbax folders: a zarr array for each leaf of a tree, pooled in an OCDBT store or each in a folder of its own.

tensorstore reads the arrays, but for large chunks. On disk a leaf's keys are joined with `.`, and here with `/`.
"""

import json
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from math import prod
from types import ModuleType
from typing import Any

import numpy as np

from workbench.core import limits, tiles
from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.dtypes import Array, DType
from workbench.core.errors import ArgumentError, FormatError, WorkbenchError, require
from workbench.core.folders import Folder, LocalFolder
from workbench.core.listing import Listing
from workbench.core.sources import ByteSource, FileSource
from workbench.core.text import plural, printable, some
from workbench.core.tiles import Box, Shape
from workbench.formats import files, flax, npy
from workbench.formats.base import File
from workbench.formats.rows import Rows
from workbench.formats.zarr_chunks import Chunks

_TREE, _STEP, _MANIFEST, _AGGREGATE = "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt", "checkpoint"
_ARRAY_FILES = {".zarray": "zarr", "zarr.json": "zarr3"}
_PLACEHOLDER = "PLACEHOLDER://"
_SPARE_CACHE = 1 << 20
_OPEN_ARRAYS_A_THREAD = 2  # a comparison reads two in step


@cache
def _first_process() -> int:
    return os.getpid()


def _tensorstore() -> ModuleType:
    module = require("tensorstore", "Reading an Orbax checkpoint", "tensorstore zstandard")
    if _first_process() != os.getpid():  # it would abort the process
        raise ArgumentError(
            "tensorstore, which reads Orbax checkpoints, cannot run in a forked process. Leave out executor=, or "
            'give the process pool mp_context=multiprocessing.get_context("spawn").'
        )
    return module


@contextmanager
def _explained(where: str) -> Iterator[None]:
    """tensorstore raises ValueError for every fault, with its own source locations appended."""
    try:
        yield
    except WorkbenchError:
        raise
    except ValueError as error:
        why = printable(re.split(r" \[\w[\w ]*=", str(error))[0], 400)
        raise FormatError(f"Cannot read {where}: {why}. Files are missing or damaged: copy the folder again.") from None


class _Witness(FileSource):
    """A file that any new save replaces. It stands for the array's bytes, which are best read by one task."""

    sequential = True


class _Handles(threading.local):
    def __init__(self) -> None:
        self.recent: OrderedDict[tuple[ByteSource, str], Any] = OrderedDict()


_handles = _Handles()


class _ZarrArray(LazyArray):
    """A chunk is compressed as a whole, so the chunks that a scan is passing through are kept decoded."""

    source: ByteSource

    def __init__(self, spec: dict[str, Any], shape: Shape, chunk: Shape, dtype: DType, witness: ByteSource) -> None:
        self.shape, self.dtype, self.source = shape, dtype, witness
        band = min(chunk[0], shape[0]) * prod(shape[1:]) if shape else 1
        pool = {"cache_pool": {"total_bytes_limit": min(2 * band * dtype.block_bytes + _SPARE_CACHE, 1 << 60)}}
        self.spec = json.dumps(spec | {"context": pool, "recheck_cached_data": "open"})

    def _handle(self) -> Any:
        tensorstore, key, recent = _tensorstore(), (self.source, self.spec), _handles.recent
        if key not in recent:
            recent[key] = tensorstore.open(json.loads(self.spec), open=True, read=True).result()
            if len(recent) > _OPEN_ARRAYS_A_THREAD:
                recent.popitem(last=False)
        recent.move_to_end(key)
        return recent[key]

    def read(self, box: Box) -> Array:
        if 0 in tiles.extents(box):
            return np.empty(tiles.extents(box), self.dtype.carrier)
        self.source.head(1)
        with _explained(f"the array beside {self.source.name}"):
            block = np.asarray(self._handle()[box].read().result())
        self.source.head(1)
        return block.view(self.dtype.carrier)


def _has_arrays(folder: Folder) -> bool:
    names = folder.entries()
    if _TREE in names or _MANIFEST in names:
        return True
    # Before there was a _METADATA, the tree was a msgpack file beside the arrays' folders.
    if _AGGREGATE not in names or not any(name.endswith("/") for name in names):
        return False
    file = File.inside(folder, _AGGREGATE)
    return _PLACEHOLDER.encode() in file.head and flax.recognise(file)


def recognise_folder(folder: Folder) -> bool:
    return _STEP in folder.entries() or _has_arrays(folder)


def read_folder(folder: Folder) -> Checkpoint:
    if not isinstance(folder, LocalFolder):
        raise ArgumentError(
            f"{folder.name} is an Orbax checkpoint, which is read only from a local folder. Download the folder "
            "(from the Hub, with huggingface_hub.snapshot_download), and open the copy."
        )
    if _has_arrays(folder):
        return _Tree(folder).checkpoint()
    # A step of a CheckpointManager has a subfolder for each item that was saved.
    items = {name[:-1]: LocalFolder(folder.path / name) for name in folder.entries() if name.endswith("/")}
    parts = {name: _Tree(item).checkpoint() for name, item in items.items() if _has_arrays(item)}
    if not parts:
        raise FormatError(f"{folder.name} is an Orbax step with no arrays in it. The save may not have finished.")
    joined = files.join([_under(name, part, len(parts) > 1) for name, part in parts.items()], {})
    others = [name for name in items if name not in parts]
    notes = [Finding("note", others[0], f"Left out, as items with no arrays: {some(others)}.")] if others else []
    return files.with_findings(joined, notes)


def _under(item: str, part: Checkpoint, prefixed: bool) -> Checkpoint:
    prefix = f"{item}/" * prefixed
    listing: Listing = replace(part.listing, names=prefix + part.listing.names, files=f"{item}/" + part.listing.files)
    return replace(part, listing=listing, metadata={prefix + key: value for key, value in part.metadata.items()})


class _Tree:
    def __init__(self, folder: LocalFolder) -> None:
        self.folder, self.described = folder, folder.read_json(_TREE) or {}
        self.is_pooled = folder.find(_MANIFEST) is not None
        self.metadata: dict[str, Any] = {}
        self.findings: list[Finding] = []
        first = next(name for name in (_MANIFEST, _TREE, _AGGREGATE) if folder.find(name))
        self.rows = Rows(File.inside(folder, first))
        self.witness = _Witness(folder.path / first)
        base = {"driver": "file", "path": f"{folder.path.as_posix()}/"}
        self.base = {"driver": "ocdbt", "base": base} if self.is_pooled else base
        self.chunks = Chunks(folder, self._pooled_places if self.is_pooled else None)

    def _pooled_places(self) -> dict[str, str]:
        """Where each large value lies. Orbax lets a node grow to 100 MB, so the root is nearly always the only one."""
        tensorstore = _tensorstore()
        with _explained(self.folder.name):
            base = tensorstore.KvStore.open(self.base["base"]).result()
            location = tensorstore.ocdbt.dump(base).result()["versions"][-1]["root"]["location"]
            entries = tensorstore.ocdbt.dump(base, location).result()["entries"]
        return {e["key"].decode(errors="replace"): e["indirect_value"] for e in entries if "indirect_value" in e}

    def checkpoint(self) -> Checkpoint:
        with _explained(self.folder.name):
            store = _tensorstore().KvStore.open(self.base).result()
            leaves = self._leaves(store)
            limits.enforce(len(leaves), limits.TENSORS, "tensors", self.folder.name)
            paths = [self.folder.inside(path) for path, _, _ in leaves]
            is_zarr3 = self.described.get("use_zarr3")
            wanted = [file for file, driver in _ARRAY_FILES.items() if is_zarr3 in (None, driver == "zarr3")]
            reads = [{file: store.read(f"{path}/{file}") for file in wanted} for path in paths]
            found = [{file: read.result().value for file, read in pending.items()} for pending in reads]
        absent = {}
        for path, (_, name, kind), texts in zip(paths, leaves, found, strict=True):
            if (file := next((file for file, text in texts.items() if text), None)) is None:
                absent[name] = f"its array is missing from {self.folder.name}"
            elif (array := self._array(path, file, texts[file])).shape == () and kind == "scalar":
                self.metadata[name] = array.values().item()
            else:
                self.rows.files[len(self.rows)] = _MANIFEST if self.is_pooled else path
                self.rows.add(name, array)
        if absent:
            message = (
                f"The tree names {plural(len(absent), 'array')} that the folder lacks: {some(absent)}. The save did "
                "not finish, or a copy left files behind (.zarray files are hidden): copy the whole folder again."
            )
            self.findings.append(Finding("error", next(iter(absent)), message))
        listing, renamed = self.rows.finish()
        return Checkpoint(listing, "orbax", self.metadata, findings=(*self.findings, *renamed), absent=absent)

    def _leaves(self, store: Any) -> list[tuple[str, str, str]]:
        """Each array's path on disk, its name, and the kind of value that it was."""
        leaves = dict(self._aggregated()) if self.folder.find(_AGGREGATE) else {}
        leaves.update(self._described())
        if not leaves and self.is_pooled:
            keys = (key.decode(errors="replace").rpartition("/") for key in store.list().result())
            # With no tree to go by, a dot before a digit is taken to be part of a key, as in `blocks.3`.
            leaves = {path: (re.sub(r"\.(?!\d)", "/", path), "") for path, _, file in keys if file in _ARRAY_FILES}
        return [(path, name, kind) for path, (name, kind) in leaves.items()]

    def _aggregated(self) -> Iterator[tuple[str, tuple[str, str]]]:
        """Older checkpoints keep small values in a msgpack tree, with placeholders for the others."""
        file = File.inside(self.folder, _AGGREGATE)
        if not flax.recognise(file):
            return
        small = flax.read(file)
        self.findings += small.findings
        for row, name in enumerate(small.listing.names):
            self.rows.files[len(self.rows)] = _AGGREGATE
            self.rows.add(name, small.listing.array(row))
        for name, value in small.metadata.items():
            if isinstance(value, str) and value.startswith(_PLACEHOLDER):
                yield value.removeprefix(_PLACEHOLDER), (name, "")
            else:
                self.metadata[name] = value

    def _described(self) -> dict[str, tuple[str, str]]:
        leaves, strings = {}, self.folder.read_json("_strings.json") or {}
        try:
            for entry in self.described.get("tree_metadata", {}).values():
                keys, value = [str(part["key"]) for part in entry["key_metadata"]], entry["value_metadata"]
                path, name, kind = ".".join(keys), "/".join(keys), value.get("value_type")
                if kind == "string":
                    self.metadata[name] = strings.get(path)
                elif not value.get("skip_deserialize"):
                    leaves[path] = (name, kind)
        except (AttributeError, KeyError, TypeError) as error:
            raise FormatError(
                f"{_TREE} in {self.folder.name} does not describe a tree as Orbax does ({error!r:.100}). Copy it again."
            ) from None
        if isinstance(custom := self.described.get("custom_metadata"), Mapping):
            self.metadata.update(custom)
        return leaves

    def _array(self, path: str, file: str, text: bytes) -> LazyArray:
        try:
            zarr = json.loads(text)
            shape, descr = tuple(zarr["shape"]), zarr.get("dtype") or zarr["data_type"]
            chunk = tuple(zarr["chunks"] if file == ".zarray" else zarr["chunk_grid"]["configuration"]["chunk_shape"])
            if not (npy.is_shape(shape) and npy.is_shape(chunk) and len(shape) == len(chunk)):
                raise ValueError("its shape and chunks are not sizes of one rank")
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise FormatError(
                f"{path!r:.200}/{file} in {self.folder.name} does not describe a zarr array ({error!r:.100}). "
                "Copy the folder again."
            ) from None
        dtype = npy.Header(shape, str(descr)[:40], False).dtype
        if dtype.kind == "opaque" or dtype.block_values > 1:
            return UnreadableArray(shape, dtype, dtype.why_unreadable or f"{dtype} in zarr is not supported")
        if (streamed := self.chunks.array(path, zarr, shape, chunk, dtype)) is not None:
            return streamed
        # Where every chunk was written, a missing one is an error and not zeros.
        may_omit = not self.described.get("store_array_data_equal_to_fill_value")
        spec = {"driver": _ARRAY_FILES[file], "kvstore": self.base, "path": path, "fill_missing_data_reads": may_omit}
        witness = self.witness if self.is_pooled else _Witness(self.folder.path / path / file)
        return _ZarrArray(spec, shape, chunk, dtype, witness)
