"""Messages on the link: a length, that much JSON, then the raw bytes of the arrays that it mentions."""

import json
from math import prod
from typing import IO, Any

import numpy as np

from .graphs import Event, Refusal, dtype_named

# Login scripts may print anything before the worker starts, so it marks where its messages begin.
GREETING = b"\0tensor-workbench worker\0\n"
_ARRAY = "\0array"
DTYPES = {
    *("bool", "bfloat16", "float16", "float32", "float64"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_LONGEST_JSON = 64 << 20
_LARGEST_ARRAY = 2 << 30


def encode(message: Event) -> list[bytes]:
    """The parts to write. Arrays go in C order and little-endian, whatever they were."""
    buffers = []

    def describe(array: Any) -> Any:
        if not isinstance(array, np.ndarray) or array.dtype.name not in DTYPES or array.nbytes > _LARGEST_ARRAY:
            raise Refusal("argument", f"Only arrays of real numbers, up to 2 GB, can be sent; not {array!r:.80}.")
        buffers.append(array.astype(dtype_named(array.dtype.name), copy=False).tobytes())
        return {_ARRAY: [array.dtype.name, array.shape]}

    text = json.dumps(message, default=describe).encode()
    return [len(text).to_bytes(4, "little") + text, *buffers]


def write(stream: IO[bytes], parts: list[bytes]) -> None:
    stream.writelines(parts)
    stream.flush()


def read(stream: IO[bytes]) -> Event:
    """The next message. `EOFError` where the stream ends, and `ValueError` where it holds something else."""

    def exactly(count: int, limit: int) -> bytes:
        if not 0 <= count <= limit:
            raise ValueError(f"a message claims {count:,} bytes")
        data = stream.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def restore(fields: dict[str, Any]) -> Any:
        if _ARRAY not in fields:
            return fields
        name, shape = fields[_ARRAY]
        if name not in DTYPES:
            raise ValueError(f"a message holds an array of {name!r:.40}")
        dtype = dtype_named(name)
        return np.frombuffer(exactly(prod(shape) * dtype.itemsize, _LARGEST_ARRAY), dtype).reshape(shape)

    return json.loads(exactly(int.from_bytes(exactly(4, 4), "little"), _LONGEST_JSON), object_hook=restore)
