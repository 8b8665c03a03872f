"""The files that Keras and TensorFlow wrote, and writers of their layouts for files that a test needs to vary."""

import struct

import numpy as np

from tests import needs
from workbench.formats.protobuf import sized_head
from workbench.formats.tensorflow import table
from workbench.formats.tensorflow.checkpoint import DTYPE_NAMES


def expected(written, file):
    """What the file's own library read from it, by name."""
    with np.load(written / "expected.npz") as arrays:
        found = {key.partition("|")[2]: arrays[key] for key in arrays if key.startswith(f"{file}|")}
    assert found
    return found


def _varint(number):
    return sized_head(0, number)[1:]


def _number(field, value):
    return bytes([field << 3]) + _varint(value)


def _message(field, data):
    return sized_head(field, len(data)) + data


def block(pairs):
    entries = (b"\0" + _varint(len(key)) + _varint(len(value)) + key + value for key, value in pairs)
    return b"".join(entries) + struct.pack("<II", 0, 1)


def index_file(data_block, compression=0):
    """A table of one block, with sound checksums whatever the block holds."""

    def stored(data, compression=0):
        data += bytes([compression])
        return data + struct.pack("<I", table.masked_crc(data))

    first, index = stored(data_block, compression), block([(b"\xff", b"\0" + _varint(len(data_block)))])
    handles = b"\0\0" + _varint(len(first)) + _varint(len(index))
    return first + stored(index) + handles.ljust(40, b"\0") + table.MAGIC


def bundle(arrays):
    """The block of an index, and the data file."""
    pairs, data = [(b"", _number(1, 1))], b""
    for name, array in sorted(arrays.items()):
        dtype = next(number for number, kind in DTYPE_NAMES.items() if kind == array.dtype.name)
        shape = b"".join(_message(2, _number(1, size)) for size in array.shape)
        entry = _number(1, dtype) + _message(2, shape) + _number(4, len(data)) + _number(5, array.nbytes)
        pairs.append((name.encode(), entry + b"\x35" + struct.pack("<I", table.masked_crc(array.tobytes()))))
        data += array.tobytes()
    return block(pairs), data


def tflite_model(tensors):
    """A model of one subgraph, by the schema's own builder. Each tensor is a dict of the arguments of `add`."""
    tflite, builder = needs.package("tflite"), needs.package("flatbuffers").Builder()

    def finished(kind, **fields):
        getattr(tflite, f"{kind}Start")(builder)
        return ended(kind, **fields)

    def ended(kind, **fields):
        for field, value in fields.items():
            if value is not None:
                getattr(tflite, f"{kind}Add{field}")(builder, value)
        return getattr(tflite, f"{kind}End")(builder)

    def vector(tables):
        builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    def numbers(values, dtype):
        return builder.CreateNumpyVector(np.array(values, dtype))

    def add(name, data, dtype, shape, scale=None, zero_point=(), axis=0, details=0, offset=0, external=0, blocks=()):
        """With None for `data`, it shares the buffer of the tensor before.

        `blocks` has the index of the scales, that of the zero points, the block's size, and then any block shape.
        """
        if offset:
            buffers.append(finished("Buffer", Offset=offset, Size=len(data)))
        elif data is not None:
            buffers.append(finished("Buffer", Data=builder.CreateByteVector(data)))
        quantisation = None
        if blocks:
            sides = numbers(blocks[3:], "i4")
            builder.StartObject(4)
            for slot, value in enumerate(blocks[:3]):
                builder.PrependInt32Slot(slot, value, 0)
            builder.PrependUOffsetTRelativeSlot(3, sides, 0)
            quantisation = finished("QuantizationParameters", Details=builder.EndObject(), DetailsType=2)
        elif scale is not None:
            terms = {"Scale": numbers(scale, "f4"), "ZeroPoint": numbers(zero_point, "i8")}
            quantisation = finished("QuantizationParameters", **terms, QuantizedDimension=axis, DetailsType=details)
        fields = {"Name": builder.CreateString(name), "Shape": numbers(shape, "i4"), "Quantization": quantisation}
        kind = getattr(tflite.TensorType, dtype.upper()) if isinstance(dtype, str) else dtype
        builder.StartObject(11)  # LiteRT's Tensor has one field more than the tflite package knows
        builder.PrependUint32Slot(10, external, 0)
        return ended("Tensor", **fields, Type=kind, Buffer=len(buffers) - 1)

    buffers = [finished("Buffer")]
    graph = finished("SubGraph", Tensors=vector([add(**tensor) for tensor in tensors]))
    builder.Finish(finished("Model", Version=3, Subgraphs=vector([graph]), Buffers=vector(buffers)), b"TFL3")
    return bytes(builder.Output())
