"""TFLite's quantised tensors: `(codes - zero_point) * scale`, as in ONNX. The file says which belong together."""

from functools import partial

from workbench.core.errors import FormatError
from workbench.core.tiles import Shape
from workbench.formats.onnx.quantisation import QuantisedTensor
from workbench.quantised import onnx
from workbench.quantised.module import Layout, Module


def layout_of(tensor: QuantisedTensor) -> Layout:
    """Its endings are whole names, so its one module has an empty prefix. The weight takes the name of the codes."""
    describe, build = partial(_describe, tensor), partial(onnx.build_affine, tensor)
    others = (tensor.zero_point,) if tensor.zero_point else ()
    return Layout("TFLite", tensor.scale, tensor.codes, None, describe, build, others, tensor.codes, keeps_ties=True)


def _describe(tensor: QuantisedTensor, module: Module) -> tuple[str, Shape]:
    if tensor.problem:
        raise FormatError(f"{tensor.problem}. Open the model as it was before it was quantised")
    return f"TFLite {module.codes.dtype}", module.codes.shape
