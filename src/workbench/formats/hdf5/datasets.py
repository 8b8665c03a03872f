"""One HDF5 dataset as a lazy array. A contiguous one is a plain range of bytes."""

from math import prod

from workbench.core import limits
from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.sources import ByteSource
from workbench.core.stored import StoredArray
from workbench.core.text import byte_size
from workbench.formats.hdf5.chunks import ChunkedArray
from workbench.formats.hdf5.records import Dataset
from workbench.storage.parts import Embedded

_MOST_GROWTH = 2048  # twice deflate's best ratio, for a dataset that is partly unwritten
_ANY_GROWTH_BYTES = 64 << 20
_SMALLEST_CHUNK_RECORD = 8  # bytes that a written chunk takes in its index


def lazy_array(dataset: Dataset, source: ByteSource) -> LazyArray:
    shape, dtype, is_big_endian = dataset.shape, dataset.dtype, dataset.is_big_endian
    if why := dataset.why_lost or _why_lost(dataset, source):
        return UnreadableArray(shape, dtype, why)
    if dtype.why_unreadable or 0 in shape:
        return StoredArray(source, 0, shape, dtype)
    if dataset.data is not None:
        return StoredArray(Embedded(dataset.data, source), 0, shape, dtype, big_endian=is_big_endian)
    if dataset.offset is not None:
        return StoredArray(source, dataset.offset, shape, dtype, big_endian=is_big_endian)
    if not dataset.written:
        return StoredArray(Embedded(dataset.fill, source), 0, shape, dtype, (0,) * len(shape), is_big_endian)
    return ChunkedArray(source, dataset)


def _why_lost(dataset: Dataset, source: ByteSource) -> str:
    shape, chunk, written = dataset.shape, dataset.chunk, dataset.written
    if dataset.dtype.why_unreadable or 0 in shape or dataset.data is not None:
        return ""
    size = dataset.dtype.nbytes(prod(shape))
    if dataset.offset is not None:
        if size > written:
            return "its shape needs more values than were written for it; download or copy the file again"
        if dataset.offset + size > source.size:
            return f"{source.name} is truncated before the end of this tensor; download or copy the file again"
        return ""
    if size > max(_ANY_GROWTH_BYTES, _MOST_GROWTH * min(written, source.size)):
        return f"it claims {byte_size(size)}, and only {byte_size(written)} were written for it"
    if not written:
        return ""
    if len(chunk) != len(shape) or 0 in chunk:
        return "its chunks do not fit its shape; download or copy the file again"
    if (chunk_size := dataset.dtype.nbytes(prod(chunk))) > limits.CHUNK_BYTES:
        return (
            f"each of its chunks holds {byte_size(chunk_size)}, and the limit is {byte_size(limits.CHUNK_BYTES)}; "
            "make them smaller with h5repack"
        )
    if prod(shape) // prod(chunk) > max(1 << 16, source.size // _SMALLEST_CHUNK_RECORD):
        return "it claims far more chunks than were written for it"
    return ""
