"""What the worker process tells of an HDF5 file: plain data, which needs h5py no more."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.dtypes import DType

DEFLATE, SHUFFLE, FLETCHER32 = 1, 2, 3
OWN_FILTERS = (DEFLATE, SHUFFLE, FLETCHER32)
KERAS_2_MARK = r"(model_weights/)?layer_names0?"  # an attribute's key


class Chunk(NamedTuple):
    offset: int
    size: int
    skipped_filters: int  # a bit for each


ChunkIndex = dict[tuple[int, ...], Chunk]  # the chunks that were written, by their first position


class Dataset(NamedTuple):
    path: bytes  # the first that leads to it
    shape: tuple[int, ...]
    dtype: DType
    why_lost: str = ""
    is_big_endian: bool = False
    written: int = 0  # bytes in the file
    offset: int | None = None  # of a contiguous dataset
    data: bytes | None = None  # of a compact one, which lies in its own header
    chunk: tuple[int, ...] = ()
    filters: tuple[int, ...] = ()  # in the order in which they were applied
    fill: bytes = b""  # the value wherever none was written
    chunks: ChunkIndex | None = None  # None where there are many, which are looked up when they are needed


@dataclass
class Contents:
    """Everything is named by its path."""

    datasets: dict[str, Dataset] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # what HDF5 said of each object that it cannot read
    external_links: list[str] = field(default_factory=list)
    aliases: list[str] = field(default_factory=list)
    has_keras_variables: bool = False


class Question(NamedTuple):
    function: str  # in `questions.py`
    arguments: tuple[Any, ...]
    file_name: str
    file_size: int
    stall_seconds: float  # how long HDF5 may take over one step
    memory_bytes: int


class Read(NamedTuple):
    """The worker needs these bytes. It may be sent more."""

    offset: int
    length: int
