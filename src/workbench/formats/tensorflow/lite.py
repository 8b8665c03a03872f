"""TensorFlow Lite (LiteRT): the constant tensors of a FlatBuffer, with the scales of those that are quantised."""

from collections.abc import Hashable, Mapping
from math import prod
from typing import Any, NamedTuple

from workbench.core import dtypes, limits
from workbench.core.arrays import LazyArray, UnreadableArray
from workbench.core.checkpoint import Checkpoint, Finding
from workbench.core.dtypes import DType
from workbench.core.errors import require
from workbench.core.stored import StoredArray
from workbench.core.tiles import Shape
from workbench.core.types import Array
from workbench.formats.onnx.quantisation import Quantisation, QuantisedTensor
from workbench.formats.rows import Rows, lost_finding, why_truncated
from workbench.formats.tensorflow import flatbuffer
from workbench.formats.tensorflow.flatbuffer import Pages, Table, Vector, lazy
from workbench.formats.tensorflow.sparse import sparse_array
from workbench.storage.files import File

SCALE, ZERO_POINT = ".quantization.scale", ".quantization.zero_point"  # what a tensor's name gains for each
BLOCK_SCALES = "_scales"  # what ai-edge-quantizer adds to it for blockwise scales
# What LiteRT's schema has gained since that of the tflite package.
_NEWER_TYPES = {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"}
_EXTERNAL_BUFFER_SLOT = 24  # in a Tensor's table
_DETAILS_SLOT, _BLOCKWISE = 14, 2  # in QuantizationParameters, and the kind of those details
_SCALES_SLOT, _ZERO_POINTS_SLOT, _BLOCK_SIZE_SLOT, _BLOCK_SHAPE_SLOT = 4, 6, 8, 10  # in BlockwiseQuantization
_OTHER_DETAILS = {1: "custom", 3: "along several axes"}


def recognise(file: File) -> bool:
    return file.head.startswith(b"TFL3", 4)


def read(file: File) -> Checkpoint:
    return _Reader(file).checkpoint()


def _text(data: bytes | None) -> str:
    return (data or b"").decode(errors="backslashreplace")


class _Encoding(NamedTuple):
    """How a tensor is quantised; by default it is not."""

    terms: Mapping[str, Vector] = {}  # its scales and any zero points, by the ending of their names
    axis: int = 0
    problem: str = ""
    block_size: int = 0  # with blocks, the scales are a tensor of their own
    scale_index: int = -1  # of that tensor, in the subgraph


class _Reader:
    def __init__(self, file: File) -> None:
        tflite = require("tflite", "Reading a TFLite file")
        self.file, self.pages, self.rows = file, Pages(file.source), Rows(file)
        self.model = flatbuffer.root(tflite.Model, self.pages)
        known = {number: name.lower() for name, number in vars(tflite.TensorType).items() if name.isupper()}
        self.type_names = _NEWER_TYPES | known
        self.quantised: dict[int, _Encoding] = {}  # by the row of the codes
        self.scale_rows: dict[int, int | None] = {}  # of blockwise scales, likewise
        self.truncated: list[str] = []
        self.findings: list[Finding] = []
        self._listed: dict[Hashable, int] = {}

    def checkpoint(self) -> Checkpoint:
        model = self.model
        metadata: dict[str, Any] = {"version": model.Version(), "description": _text(model.Description())}
        for number in range(model.SubgraphsLength()):
            graph = lazy(model.Subgraphs(number))
            rows = {index: self._add(graph, index) for index in range(graph.TensorsLength())}
            for row in rows.values():
                if row in self.quantised and (encoding := self.quantised[row]).block_size:
                    self.scale_rows.setdefault(row, rows.get(encoding.scale_index))
            if number == 0:
                metadata["inputs"] = self._describe(graph, graph.InputsAsNumpy())
                metadata["outputs"] = self._describe(graph, graph.OutputsAsNumpy())
        listing, notes = self.rows.finish()
        if self.truncated:
            cause = f"The file is truncated: it ends after {self.file.source.size:,} bytes."
            self.findings.append(lost_finding(self.file, cause, self.truncated, len(listing)))
        tensors = [self._named(row, listing.names) for row in self.quantised]
        extra = Quantisation(tensors, []) if tensors else None
        return Checkpoint(listing, "tflite", metadata, findings=(*self.findings, *notes), extra=extra)

    def _named(self, row: int, names: Array) -> QuantisedTensor:
        """Names are final only once all are listed, since they may repeat."""
        terms, axis, problem, block_size, _ = self.quantised[row]
        codes, scale, zero_point, *_ = *names[row : row + 1 + len(terms)], "", ""
        if (scale_row := self.scale_rows.get(row)) is not None and scale_row not in self.quantised:
            scale = names[scale_row]
        elif block_size:
            problem = "its blockwise scales are not stored in the file as plain numbers"
        return QuantisedTensor(codes, scale, zero_point, axis, block_size, problem=problem, is_tflite=True)

    def _numbers(self, vector: Vector | int) -> list[Any]:
        return vector.read(self.pages) if isinstance(vector, Vector) else []

    def _shape(self, tensor: Any) -> Shape:
        limits.enforce(tensor.ShapeLength(), limits.RANK, "axes in one tensor", self.file.source.name)
        return tuple(self._numbers(tensor.ShapeAsNumpy()))

    def _dtype(self, tensor: Any) -> DType:
        name = self.type_names.get(tensor.Type(), f"type {tensor.Type()}")
        return dtypes.TABLE.get(name) or dtypes.opaque(name, f"TFLite's {name} is not read as numbers")

    def _describe(self, graph: Any, indices: Vector | int) -> dict[str, str]:
        found = [lazy(graph.Tensors(index)) for index in self._numbers(indices) if 0 <= index < graph.TensorsLength()]
        return {_text(tensor.Name()): f"{self._dtype(tensor)} {list(self._shape(tensor))}" for tensor in found}

    def _place(self, tensor: Any) -> tuple[int, int]:
        """The offset and size of a tensor's values. A model of over 2 GB keeps them after the FlatBuffer."""
        if tensor.Buffer() >= self.model.BuffersLength():
            return -1, -1
        buffer = lazy(self.model.Buffers(tensor.Buffer()))
        if buffer.Offset() > 1:
            return buffer.Offset(), buffer.Size()
        data = buffer.DataAsNumpy()
        return (data.offset, data.length) if data else (0, 0)

    def _add(self, graph: Any, index: int) -> int | None:
        """The tensor's row, if it has one."""
        tensor, row = lazy(graph.Tensors(index)), len(self.rows)
        offset, size = self._place(tensor)
        is_external = not size and tensor._tab.integer(_EXTERNAL_BUFFER_SLOT)
        if not size and not is_external:  # its values exist only at run time
            return None
        name, shape, dtype = _text(tensor.Name()) or f"tensor_{index}", self._shape(tensor), self._dtype(tensor)
        if is_external:
            why = "its values are in an external buffer, which is not read; open the checkpoint that it was made from"
            self.rows.add(name, UnreadableArray(tuple(map(abs, shape)), dtype, why))
            return row
        encoding = self._encoding(graph, lazy(tensor.Quantization()), dtype, len(shape))
        terms = tuple(self.pages.read(term.offset, term.nbytes) for term in encoding.terms.values())
        blocks = encoding.block_size and (encoding.block_size, self._place(lazy(graph.Tensors(encoding.scale_index))))
        sparsity = lazy(tensor.Sparsity())
        pattern = sparsity and sparsity._tab.Pos  # equal kept values may share a buffer, and lie in other places
        identity = (offset, shape, dtype.name, encoding.axis, encoding.problem, terms, blocks, pattern)
        if (listed := self._listed.setdefault((name, identity), row)) != row:  # subgraphs share their weights
            return listed
        if encoding != _Encoding():
            self.quantised[row] = encoding
        self.rows.add(name, self._array(name, tensor, sparsity, offset, size))
        self.rows.tie(identity)
        for ending, term in encoding.terms.items():
            kind = dtypes.from_numpy(term.kind)
            self.rows.add_stored(name + ending, (term.length,), kind, self.file.source, term.offset)
            self.rows.tie((identity, ending))
        return row

    def _encoding(self, graph: Any, quantisation: Any, dtype: DType, rank: int) -> _Encoding:
        if quantisation is None or (dtype.kind != "int" and dtype.bits != 8):
            return _Encoding()
        problem = "" if dtype.kind == "int" else f"it is {dtype} with scales, and only integer codes are decoded"
        if (details := quantisation.DetailsType()) == _BLOCKWISE:
            return (
                _Encoding(problem=problem) if problem else self._blocks(graph, quantisation._tab.child(_DETAILS_SLOT))
            )
        if details:
            kind = _OTHER_DETAILS.get(details, "of a new kind")
            return _Encoding(problem=f"its quantisation is {kind}, which is not decoded")
        stated = {SCALE: quantisation.ScaleAsNumpy(), ZERO_POINT: quantisation.ZeroPointAsNumpy()}
        terms = {ending: term for ending, term in stated.items() if isinstance(term, Vector) and term.length}
        if SCALE not in terms:
            return _Encoding()
        return _Encoding(terms, quantisation.QuantizedDimension() if rank > 1 else 0, problem)

    def _blocks(self, graph: Any, details: Table | None) -> _Encoding:
        """Blocks run along the last axis, whatever `quantized_dimension` says: the quantiser writes 0 there."""

        def refused(how: str) -> _Encoding:
            return _Encoding(problem=f"its quantisation is blockwise with {how}, which is not decoded")

        if details is None or (block_size := details.integer(_BLOCK_SIZE_SLOT)) < 1:
            return refused("no block size")
        if (field := details.Offset(_BLOCK_SHAPE_SLOT)) and details.VectorLen(field):
            return refused("a block_shape")
        scales, zero_points = details.integer(_SCALES_SLOT), details.integer(_ZERO_POINTS_SLOT)
        if not 0 <= scales < graph.TensorsLength():
            return refused("no scales")
        # No zero points is -1, but ai-edge-quantizer 0.3 leaves the default of 0, which is some unrelated tensor.
        first, grid = lazy(graph.Tensors(0)), self._shape(lazy(graph.Tensors(scales)))
        could_be_first = scales and self._place(first)[1] and self._shape(first) == grid
        if zero_points > 0 or (zero_points == 0 and could_be_first):
            return refused("zero points")
        return _Encoding(axis=-1, block_size=block_size, scale_index=scales)

    def _array(self, name: str, tensor: Any, sparsity: Any, offset: int, size: int) -> LazyArray:
        shape, dtype = self._shape(tensor), self._dtype(tensor)
        fits = sparsity or dtype.why_unreadable or size >= dtype.nbytes(prod(shape))
        if size < 0 or min(shape, default=0) < 0 or not fits:
            why = "its buffer does not fit its shape; convert or download the model again"
            self.findings.append(Finding("error", name, f"Its values cannot be read: {why}."))
            return UnreadableArray(tuple(map(abs, shape)), dtype, why)
        if offset + size > self.file.source.size:
            self.truncated.append(name)
            return UnreadableArray(shape, dtype, why_truncated(self.file))
        if sparsity and not dtype.why_unreadable:
            kept = StoredArray(self.file.source, offset, (size // dtype.block_bytes,), dtype)
            why = "it is sparse in a form that is not read; convert the model without Optimize.EXPERIMENTAL_SPARSITY"
            dense = sparse_array(self.pages, sparsity, kept, shape) if dtype.block_values == 1 else None
            return dense or UnreadableArray(shape, dtype, why)
        return StoredArray(self.file.source, offset, shape, dtype)
