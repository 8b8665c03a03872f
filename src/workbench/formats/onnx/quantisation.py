"""Which of an ONNX model's tensors are quantised. Only the graph says so: the operators that read them."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from workbench.core.listing import Listing
from workbench.formats.onnx.fields import Attribute, Node, attribute_numbers
from workbench.formats.protobuf import Span

# The names of quantised operators, in ONNX and in ONNX Runtime.
QUANTISED_OPERATOR = re.compile(r"^Q[A-Z]|[Qq]uant|Integer|NBits|Bnb4|FpQ4")
# Integers of these types are seldom anything but codes. uint8 and int32 also hold masks and indices.
NARROW_CODES = frozenset({"int8", "int4", "uint4", "int2", "uint2"})
_MOVES_VALUES = ("Gather", "Transpose", "Reshape", "Identity", "Squeeze", "Unsqueeze", "Slice", "Flatten")


class QuantisedTensor(NamedTuple):
    """`(codes - zero_point) * scale`, by the names of stored tensors. A `problem` says why it cannot be decoded."""

    codes: str
    scale: str = ""
    zero_point: str = ""
    axis: int | None = None  # along which the scales run; None where there must be only one
    block_size: int = 0
    input_scale: str = ""  # a second factor, for a bias
    bits: int = 0  # for MatMulNBits, with the weight's (K, N) in `shape`
    shape: tuple[int, ...] = ()
    problem: str = ""
    is_tflite: bool = False

    def renamed(self, rename: Callable[[str], str]) -> "QuantisedTensor":
        codes, scale, zero_point, input_scale = (
            name and rename(name) for name in (self.codes, self.scale, self.zero_point, self.input_scale)
        )
        return self._replace(codes=codes, scale=scale, zero_point=zero_point, input_scale=input_scale)


class Quantisation(NamedTuple):
    tensors: list[QuantisedTensor]
    activation_parameters: list[str]  # the scales and zero points of values that exist only at run time

    def renamed(self, rename: Callable[[str], str]) -> "Quantisation":
        tensors = [tensor.renamed(rename) for tensor in self.tensors]
        return Quantisation(tensors, list(map(rename, self.activation_parameters)))

    @classmethod
    def join(cls, parts: Sequence["Quantisation"]) -> "Quantisation":
        """Of models whose names differ."""
        tensors = [tensor for part in parts for tensor in part.tensors]
        return cls(tensors, [name for part in parts for name in part.activation_parameters])


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: Mapping[str, float]

    @classmethod
    def read(cls, span: Span) -> "_Node":
        fields, attributes = span.fields(), {}
        for attribute in map(Span.fields, fields.spans(Node.ATTRIBUTES)):
            if Attribute.INT in attribute or Attribute.FLOAT in attribute:
                number = attribute_numbers(attribute)
                if number is not None and number.size == 1:
                    attributes[attribute.text(Attribute.NAME)] = number.item()
        inputs, outputs = ([name.text() for name in fields.spans(side)] for side in (Node.INPUTS, Node.OUTPUTS))
        return cls(fields.text(Node.OPERATOR), inputs, outputs, attributes)

    def input(self, position: int | None) -> str:
        return self.inputs[position] if position is not None and position < len(self.inputs) else ""

    def integer(self, attribute: str, default: int) -> int:
        value = self.attributes.get(attribute)
        return value if isinstance(value, int) else default


class _Operand(NamedTuple):
    """The positions, among an operator's inputs, of codes and of what goes with them."""

    codes: int
    scale: int | None  # None where a later node applies it
    zero_point: int | None
    axis: int | None = None
    input_scale: int | None = None


_BINARY = (_Operand(0, 1, 2), _Operand(3, 4, 5))
_OPERANDS = {
    "DequantizeLinear": (_Operand(0, 1, 2),),
    "MatMulInteger": (_Operand(0, None, 2, axis=-2), _Operand(1, None, 3, axis=-1)),
    "ConvInteger": (_Operand(1, None, 3, axis=0),),
    "QLinearMatMul": (_Operand(0, 1, 2, axis=-2), _Operand(3, 4, 5, axis=-1)),
    "QLinearConv": (_Operand(3, 4, 5, axis=0), _Operand(8, 4, None, axis=0, input_scale=1)),
    # ONNX Runtime's own
    "QGemm": (_Operand(0, 1, 2), _Operand(3, 4, 5, axis=-1), _Operand(6, 4, None, axis=-1, input_scale=1)),
    "QLinearAdd": _BINARY,
    "QLinearMul": _BINARY,
    "DynamicQuantizeMatMul": (_Operand(1, 2, 3, axis=-1),),
    "MatMulIntegerToFloat": (_Operand(0, 2, 4), _Operand(1, 3, 5, axis=-1)),
    "QAttention": (_Operand(1, 4, 7, axis=-1),),
    "MatMulNBits": (_Operand(1, 2, 3),),
}
_FLAT_CODES = ("MatMulBnb4", "MatMulFpQ4")  # their weight is one run of bytes
_NBITS_GROUP_INDEX = 4
_FLOAT_BIASES = {"DynamicQuantizeMatMul": 4, "MatMulIntegerToFloat": 6, "QAttention": 2, "MatMulNBits": 5}


def find_quantisation(nodes: Sequence[Span], listing: Listing) -> Quantisation | None:
    graph = _Graph([_Node.read(span) for span in nodes], listing)
    tensors = [tensor for name in listing.names.tolist() if (tensor := graph.quantised(name))]
    if not tensors:
        return None
    used = {name for tensor in tensors for name in (tensor.codes, tensor.scale, tensor.zero_point, tensor.input_scale)}
    return Quantisation(tensors, [name for name in graph.run_time_parameters() if name not in used])


class _Graph:
    def __init__(self, nodes: Sequence[_Node], listing: Listing) -> None:
        self.listing = listing
        self.makers = {name: node for node in nodes for name in node.outputs}
        self.readers: dict[str, list[tuple[_Node, int]]] = {}
        for node in nodes:
            for position, name in enumerate(node.inputs):
                self.readers.setdefault(name, []).append((node, position))

    def quantised(self, name: str) -> QuantisedTensor | None:
        """What a stored tensor's readers take it for, or None if it is no codes."""
        dtype = self.listing.dtypes[self.listing.rows[name]]
        if dtype.kind == "bool" or (dtype.kind == "float" and dtype.bits > 8) or dtype.name == "int64":
            return None
        readings = set(self._readings(name))
        if not readings:
            return None
        if len(readings) > 1:
            return QuantisedTensor(name, problem="several operators read it, and not all in one way")
        (tensor,) = readings
        for part in filter(None, (name, tensor.scale, tensor.zero_point, tensor.input_scale)):
            if part not in self.listing:
                return QuantisedTensor(name, problem=f"the graph works out its {part!r:.200} at run time")
            if f"{part}#2" in self.listing:
                return QuantisedTensor(name, problem=f"several subgraphs have a tensor called {part!r:.200}")
        return tensor

    def _readings(self, name: str) -> Iterator[QuantisedTensor]:
        for node, position, is_moved in self._final_readers(name):
            operands = _OPERANDS.get(node.operator, ())
            if operand := next((operand for operand in operands if operand.codes == position), None):
                yield self._reading(name, node, operand, is_moved)
            elif self._is_other_form(name, node, position):
                yield QuantisedTensor(name, problem=f"it is read by {node.operator!r:.100}, a form that is not decoded")

    def _is_other_form(self, name: str, node: _Node, position: int) -> bool:
        """Whether a node takes a tensor for codes in a way that `_OPERANDS` lacks."""
        if node.operator in _FLAT_CODES:
            return position == 1
        array, operands = self.listing[name], _OPERANDS.get(node.operator, ())
        if len(array.shape) < 2 or array.dtype.name == "int32" or node.operator in ("Shape", "QuantizeLinear"):
            return False
        if any(position in (operand.scale, operand.zero_point) for operand in operands):
            return False
        if array.dtype.name in NARROW_CODES or QUANTISED_OPERATOR.search(node.operator):
            return True
        return self._is_decoded_by_hand(node, array.dtype.is_floating)

    def _final_readers(self, name: str) -> Iterator[tuple[_Node, int, bool]]:
        """Each node that computes with a tensor, its position there, and whether its values were moved on the way."""
        waiting, seen = [name], {name}
        while waiting:
            value = waiting.pop()
            for node, position in self.readers.get(value, ()):
                if node.operator in _MOVES_VALUES and position == 0:
                    waiting += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
                else:
                    yield node, position, value != name

    def _is_decoded_by_hand(self, node: _Node, is_float: bool) -> bool:
        """Whether plain operators take a zero point from the values, or scale them. A mask is `1 - mask` instead."""
        if node.operator != "Cast":
            return False
        for reader, position in self._readers_of(node):
            is_scaled = reader.operator in ("Mul", "Div") and all(
                name in self.listing or name in node.outputs for name in reader.inputs
            )
            if is_scaled or (reader.operator == "Sub" and position == 0 and not is_float):
                return True
        return False

    def _readers_of(self, node: _Node) -> list[tuple[_Node, int]]:
        return [reader for output in node.outputs for reader in self.readers.get(output, ())]

    def _reading(self, name: str, node: _Node, operand: _Operand, is_moved: bool) -> QuantisedTensor:
        scale = self._later_scale(node) if operand.scale is None else node.input(operand.scale)
        if not scale:
            return QuantisedTensor(name, problem=f"the scale that follows its {node.operator} is not its own")
        zero_point, input_scale = node.input(operand.zero_point), node.input(operand.input_scale)
        tensor = QuantisedTensor(name, scale, zero_point, operand.axis, input_scale=input_scale)
        if node.operator == "DequantizeLinear":
            tensor = tensor._replace(axis=node.integer("axis", 1), block_size=node.integer("block_size", 0))
        elif node.operator == "QGemm" and input_scale and node.attributes.get("alpha", 1) != 1:
            return QuantisedTensor(name, problem="it is the bias of a QGemm whose alpha is not 1")
        elif node.operator == "QGemm" and operand.codes == 3 and node.integer("transB", 0):
            tensor = tensor._replace(axis=0)
        elif node.operator == "MatMulNBits":
            if is_moved or node.input(_NBITS_GROUP_INDEX) or node.integer("weight_prepacked", 0):
                return QuantisedTensor(name, problem="its MatMulNBits holds the values in another order")
            shape = node.integer("K", 0), node.integer("N", 0)
            return tensor._replace(bits=node.integer("bits", 4), block_size=node.integer("block_size", 0), shape=shape)
        has_one_scale = scale in self.listing and self.listing[scale].size == 1
        return tensor._replace(axis=None, block_size=0) if is_moved or has_one_scale else tensor

    def _later_scale(self, node: _Node) -> str:
        """Dynamic quantisation goes on with `Cast(product) * (input_scale * weight_scale)`. This is the last, or ""."""
        casts = [reader for reader, _ in self._readers_of(node)]
        if len(casts) != 1 or casts[0].operator != "Cast" or len(readers := self._readers_of(casts[0])) != 1:
            return ""
        ((product, position),) = readers
        both = self.makers.get(product.input(1 - position)) if product.operator == "Mul" else None
        if both is None or both.operator != "Mul":
            return ""
        stored = [name for name in both.inputs if name in self.listing]
        return stored[0] if len(stored) == 1 else ""

    def run_time_parameters(self) -> Iterator[str]:
        """The stored single values that only quantised operators read."""
        for row in (self.listing.params == 1).nonzero()[0].tolist():
            readers = self.readers.get(self.listing.names[row], ())
            if readers and all(_is_parameter(node, position) for node, position in readers):
                yield self.listing.names[row]


def _is_parameter(node: _Node, position: int) -> bool:
    if node.operator == "QuantizeLinear":
        return position > 0
    return bool(QUANTISED_OPERATOR.search(node.operator)) and position not in (0, _FLOAT_BIASES.get(node.operator))
