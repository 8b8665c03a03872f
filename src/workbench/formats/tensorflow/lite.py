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
from workbench.formats.onnx.quantisation import Quantisation, QuantisedTensor
from workbench.formats.rows import Rows, lost_finding, why_truncated
from workbench.formats.tensorflow import flatbuffer
from workbench.formats.tensorflow.flatbuffer import Pages, Vector, lazy
from workbench.storage.files import File

SCALE, ZERO_POINT = ".quantization.scale", ".quantization.zero_point"  # what a tensor's name gains for each
# What LiteRT's schema has gained since that of the tflite package.
_NEWER_TYPES = {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"}
_EXTERNAL_BUFFER_SLOT = 24  # in a Tensor's table
_QUANTISATION_DETAILS = {1: "custom", 2: "blockwise", 3: "along several axes"}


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


class _Reader:
    def __init__(self, file: File) -> None:
        tflite = require("tflite", "Reading a TFLite file")
        self.file, self.pages, self.rows = file, Pages(file.source), Rows(file)
        self.model = flatbuffer.root(tflite.Model, self.pages)
        known = {number: name.lower() for name, number in vars(tflite.TensorType).items() if name.isupper()}
        self.type_names = _NEWER_TYPES | known
        self.quantised: list[tuple[int, _Encoding]] = []  # each with the row of its codes
        self.truncated: list[str] = []
        self.findings: list[Finding] = []
        self._listed: set[Hashable] = set()

    def checkpoint(self) -> Checkpoint:
        model = self.model
        metadata: dict[str, Any] = {"version": model.Version(), "description": _text(model.Description())}
        for number in range(model.SubgraphsLength()):
            graph = lazy(model.Subgraphs(number))
            for index in range(graph.TensorsLength()):
                self._add(lazy(graph.Tensors(index)), f"tensor_{index}")
            if number == 0:
                metadata["inputs"] = self._describe(graph, graph.InputsAsNumpy())
                metadata["outputs"] = self._describe(graph, graph.OutputsAsNumpy())
        listing, notes = self.rows.finish()
        if self.truncated:
            cause = f"The file is truncated: it ends after {self.file.source.size:,} bytes."
            self.findings.append(lost_finding(self.file, cause, self.truncated, len(listing)))
        names, tensors = listing.names, []
        for row, encoding in self.quantised:  # names are final only now, since they may repeat
            codes, scale, zero_point, *_ = *names[row : row + 1 + len(encoding.terms)], "", ""
            tensors.append(QuantisedTensor(codes, scale, zero_point, encoding.axis, problem=encoding.problem))
        extra = Quantisation(tensors, []) if tensors else None
        return Checkpoint(listing, "tflite", metadata, findings=(*self.findings, *notes), extra=extra)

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

    def _add(self, tensor: Any, default_name: str) -> None:
        offset, size = self._place(tensor)
        is_external = not size and tensor._tab.unsigned(_EXTERNAL_BUFFER_SLOT)
        if not size and not is_external:  # its values exist only at run time
            return
        name, shape, dtype = _text(tensor.Name()) or default_name, self._shape(tensor), self._dtype(tensor)
        if is_external:
            why = "its values are in an external buffer, which is not read; open the checkpoint that it was made from"
            self.rows.add(name, UnreadableArray(tuple(map(abs, shape)), dtype, why))
            return
        encoding = self._encoding(lazy(tensor.Quantization()), dtype, len(shape))
        terms = tuple(self.pages.read(term.offset, term.nbytes) for term in encoding.terms.values())
        identity = (offset, shape, dtype.name, encoding.axis, encoding.problem, terms)
        if (name, identity) in self._listed:  # subgraphs share their weights
            return
        self._listed.add((name, identity))
        if encoding.terms or encoding.problem:
            self.quantised.append((len(self.rows), encoding))
        self.rows.add(name, self._array(name, tensor, offset, size))
        self.rows.tie(identity)
        for ending, term in encoding.terms.items():
            kind = dtypes.from_numpy(term.kind)
            self.rows.add_stored(name + ending, (term.length,), kind, self.file.source, term.offset)
            self.rows.tie((identity, ending))

    def _encoding(self, quantisation: Any, dtype: DType, rank: int) -> _Encoding:
        if quantisation is None or (dtype.kind != "int" and dtype.bits != 8):
            return _Encoding()
        if details := quantisation.DetailsType():
            kind = _QUANTISATION_DETAILS.get(details, "of a new kind")
            return _Encoding(problem=f"its quantisation is {kind}, and only one scale a tensor or channel is decoded")
        stated = {SCALE: quantisation.ScaleAsNumpy(), ZERO_POINT: quantisation.ZeroPointAsNumpy()}
        terms = {ending: term for ending, term in stated.items() if isinstance(term, Vector) and term.length}
        if SCALE not in terms:
            return _Encoding()
        problem = "" if dtype.kind == "int" else f"it is {dtype} with scales, and only integer codes are decoded"
        return _Encoding(terms, quantisation.QuantizedDimension() if rank > 1 else 0, problem)

    def _array(self, name: str, tensor: Any, offset: int, size: int) -> LazyArray:
        shape, dtype = self._shape(tensor), self._dtype(tensor)
        is_sparse = tensor.Sparsity() is not None
        fits = is_sparse or dtype.why_unreadable or size >= dtype.nbytes(prod(shape))
        if size < 0 or min(shape, default=0) < 0 or not fits:
            why = "its buffer does not fit its shape; convert or download the model again"
            self.findings.append(Finding("error", name, f"Its values cannot be read: {why}."))
            return UnreadableArray(tuple(map(abs, shape)), dtype, why)
        if offset + size > self.file.source.size:
            self.truncated.append(name)
            return UnreadableArray(shape, dtype, why_truncated(self.file))
        if is_sparse:
            why = "it is stored sparse, which is not read; convert the model without Optimize.EXPERIMENTAL_SPARSITY"
            return UnreadableArray(shape, dtype, why)
        return StoredArray(self.file.source, offset, shape, dtype)
