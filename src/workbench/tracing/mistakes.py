"""The usual mistakes of a forward pass. Each rule speaks only where the tensors show that mistake."""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple

import torch

from workbench.core.text import plural, shape_text
from workbench.core.tiles import Shape
from workbench.tracing.advice import BROADCASTING, for_channels, for_channels_last
from workbench.tracing.inputs import argument
from workbench.tracing.origins import Origins, Raised, dtype_name, flattened, shape_of
from workbench.tracing.provenance import flattened_from, product_text, source_text, width_text
from workbench.tracing.ranges import Lookup


class Mistake(NamedTuple):
    cause: str
    explanation: str
    advice: str


class Scene(NamedTuple):
    """What was going on when the pass raised."""

    subject: str  # the innermost module that was running: "`fc`", or "the model"
    module: Any
    inputs: Sequence[Any]  # the tensors that this module was given
    operation: str
    raised: Raised | None  # None where Python code raised, and not an operation
    tensors: Sequence[Any]  # that the operation was given
    origins: Origins

    def source(self, tensor: Any) -> str:
        return source_text(self.origins.of(tensor))

    def described(self, tensor: Any) -> str:
        return f"{shape_text(shape_of(tensor))} from {self.source(tensor)}"

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        assert self.raised
        return argument(self.raised.args, self.raised.kwargs, position, name, default)

    @property
    def step(self) -> str:
        """The operation, as the subject of a sentence."""
        return f"`{self.operation}` in {self.subject}"

    @property
    def layer(self) -> str:
        """The module if it is a single layer, and otherwise the operation in it."""
        is_layer = not self.module._modules and self.subject.startswith("`")
        return self.subject if is_layer else self.step


def identify(scene: Scene, message: str) -> Mistake:
    """What went wrong. Where no rule knows, the facts alone."""
    rules = [rule for operations, rule in _RULES if scene.operation in operations]
    for rule in [*rules, _devices, _dtypes] if scene.tensors else [_recurrent, _tuple_for_tensor]:
        try:
            mistake = rule(scene, message)
        except (IndexError, TypeError, ValueError, AttributeError):  # arguments of a form that the rule cannot read
            continue
        if mistake:
            return mistake
    if scene.tensors:
        given = " and ".join(map(scene.described, scene.tensors[:2]))
        return Mistake("an operation raised", f"{scene.step} failed on {given}.", "")
    given = f" on {', '.join(shape_text(shape_of(x)) for x in scene.inputs[:3])}" if scene.inputs else ""
    return Mistake(
        "its own code raised",
        f"{scene.subject[0].upper()}{scene.subject[1:]} raised {message.split(':')[0]}{given}.",
        "",
    )


def _other_axis(shape: Shape, wanted: int, axis: int) -> int | None:
    """Another axis than the batch's that has the wanted size, if exactly one does."""
    found = [at for at, size in enumerate(shape) if size == wanted and at not in (0, axis % len(shape))]
    return found[0] if len(found) == 1 else None


def _flatten_start(shape: Shape, wanted: int) -> int | None:
    """The axis after the batch's from which flattening gives the wanted number of features."""
    return next((start for start in range(1, len(shape) - 1) if prod(shape[start:]) == wanted), None)


def _features(scene: Scene, x: Any, wanted: int, layer: str = "") -> Mistake | None:
    shape = shape_of(x)
    if shape[-1] == wanted:
        return None
    got = width_text(scene.origins.of(x))
    advice = f"Build it for {shape[-1]} features, or change what comes before it to give {wanted}."
    before = flattened_from(scene.origins.of(x))
    if before and (start := _flatten_start(before.shape, wanted)):
        advice = f"{wanted} = {product_text(before.shape[start:])}, so it was flattened from the wrong axis. "
        advice += f"Use x.flatten({start})."
    elif before and len(before.shape) > 3 and before.shape[0] > 1 and prod(before.shape) == shape[-1]:
        advice = "The batch axis was flattened too. "
        advice += f"Use x.flatten(1), and build it for {prod(before.shape[1:])} features."
    elif before:
        advice = f"Build it for {shape[-1]} features, or use an input of the size that the model was made for."
    elif start := _flatten_start(shape, wanted):
        advice = f"{wanted} = {product_text(shape[start:])}, so flatten it first: x.flatten({start})."
    elif (axis := _other_axis(shape, wanted, -1)) is not None:
        advice = f"Axis {axis} of {shape_text(shape)} has {wanted}. If it is the features, use x.movedim({axis}, -1)."
    explanation = f"{layer or scene.layer} takes {plural(wanted, 'feature')} and got {got}."
    return Mistake("wrong number of features", explanation, advice)


def _linear(scene: Scene, message: str) -> Mistake | None:
    return _features(scene, scene.argument(0, "input"), scene.argument(1, "weight").shape[-1])


def _attention(scene: Scene, message: str) -> Mistake | None:
    if "embedding dimension" not in message:
        return None
    # nn.MultiheadAttention is one layer, though it holds a module.
    return _features(scene, scene.tensors[0], scene.argument(3, "embed_dim_to_check"), scene.subject)


def _product(scene: Scene, message: str) -> Mistake | None:
    left, right = scene.tensors[-2:]
    inner = right.shape[-2] if right.ndim > 1 else right.shape[0]
    if left.shape[-1] == inner:
        return _broadcast(scene, [left, right], skipped=2)
    if scene.origins.of(right).is_held and scene.operation == "addmm":
        return _features(scene, left, inner)
    explanation = (
        f"{scene.step} multiplies {scene.described(left)} by {scene.described(right)}, "
        f"and the inner sizes {left.shape[-1]} and {inner} differ."
    )
    advice = "The last axis of the first must be as long as the rows of the second."
    if left.shape[-1] == right.shape[-1]:
        advice = "Their last axes agree, so the second may need .transpose(-2, -1)."
    return Mistake("inner sizes differ", explanation, advice)


def _channels(scene: Scene, x: Any, wanted: int, axis: int) -> Mistake | None:
    shape = shape_of(x)
    if shape[axis] == wanted:
        return None
    advice = for_channels(wanted, shape[axis])
    if move_axis := for_channels_last(wanted, shape, axis):
        advice = move_axis
    elif wanted == 1 and axis == 0:
        advice = "If the first axis is the batch, the channel axis is missing. Use x.unsqueeze(1)."
    explanation = f"{scene.layer} takes {plural(wanted, 'channel')} and got {shape[axis]}, in {scene.described(x)}."
    return Mistake("wrong number of channels", explanation, advice)


def _convolution(scene: Scene, message: str) -> Mistake | None:
    x, weight = scene.tensors[:2]
    if x.ndim not in (weight.ndim, weight.ndim - 1):
        explanation = f"{scene.layer} takes {weight.ndim} axes, or {weight.ndim - 1} with no batch, and got "
        advice = "Reshape it to the batch, the channels and then each axis that the kernel slides along."
        return Mistake("wrong number of axes", f"{explanation}{scene.described(x)}.", advice)
    wanted = weight.shape[0] if "transpose" in scene.operation else weight.shape[1] * scene.argument(6, "groups", 1)
    return _channels(scene, x, wanted, x.ndim - weight.ndim + 1) or _too_small(scene, message)


def _too_small(scene: Scene, message: str) -> Mistake | None:
    if "Kernel size can't be greater" not in message and "too small" not in message:
        return None
    explanation = f"{scene.layer} got {scene.described(scene.tensors[0])}, which is too small for its kernel."
    return Mistake("input too small", explanation, "Use a larger input, add padding, or downsample less before it.")


def _channel_norm(scene: Scene, message: str) -> Mistake | None:
    x = scene.tensors[0]
    if "more than 1 value per channel" in message:
        explanation = f"{scene.layer} is in training mode, and {scene.described(x)} has one value for each channel."
        return Mistake("batch of one", explanation, "Call model.eval(), or use a larger batch.")
    return _channels(scene, x, scene.tensors[1].numel(), 1)


def _feature_norm(scene: Scene, message: str) -> Mistake | None:
    x, wanted = scene.tensors[0], tuple(scene.argument(1, "normalized_shape"))
    if len(wanted) == 1:
        return _features(scene, x, wanted[0])
    if shape_of(x)[-len(wanted) :] == wanted:
        return None
    explanation = f"{scene.layer} takes a shape that ends in {shape_text(wanted)} and got {scene.described(x)}."
    return Mistake("wrong number of features", explanation, "Build it for that shape, or change the input's size.")


def _reshape(scene: Scene, message: str) -> Mistake | None:
    assert scene.raised
    x, shape = scene.tensors[0], shape_of(scene.tensors[0])
    sizes = tuple(int(size) for size in list(flattened(scene.raised.args, scene.raised.kwargs))[1:])
    start = f"{scene.step} cannot make {shape_text(sizes)} of {scene.described(x)}"
    if "stride" in message:
        return Mistake(
            "not contiguous", f"{start}: its values are not in order in memory.", "Use reshape() for view()."
        )
    fixed = prod(size for size in sizes if size != -1)
    if sizes.count(-1) > 1 or not fixed or (x.numel() % fixed == 0 if -1 in sizes else x.numel() == fixed):
        return None
    wanted = f"a multiple of {fixed}" if -1 in sizes else str(fixed)
    advice = "Take the sizes from the tensor's own shape, or change the input's size."
    if len(sizes) == 2 and len(shape) > 2:
        advice = (
            f"Each sample has {prod(shape[1:])} = {product_text(shape[1:])} values. "
            f"Use x.flatten(1), and build the next layer for {prod(shape[1:])} features."
        )
    return Mistake("sizes do not multiply out", f"{start}: it has {x.numel()} values, not {wanted}.", advice)


def _join(scene: Scene, message: str) -> Mistake | None:
    first, *others = scene.argument(0, "tensors")
    along = None if scene.operation == "stack" else scene.argument(1, "dim", scene.argument(1, "axis", 0)) % first.ndim
    for other in others:
        start = f"{scene.step} joins {scene.described(first)} and {scene.described(other)}"
        if other.ndim != first.ndim:
            return Mistake("wrong number of axes", f"{start}, which differ in rank.", "Add an axis with unsqueeze().")
        for axis, sizes in enumerate(zip(first.shape, other.shape, strict=True)):
            if axis != along and sizes[0] != sizes[1]:
                rule = "Every axis must agree" if along is None else f"Every axis but {along} must agree"
                explanation = f"{start}, and axis {axis} is {sizes[0]} in one and {sizes[1]} in the other."
                return Mistake("shapes do not join", explanation, f"{rule}. Pad, crop or resize one of them.")
    return None


def _broadcast(scene: Scene, tensors: Sequence[Any], skipped: int = 0) -> Mistake | None:
    """The last `skipped` axes need not agree."""
    for first, second in combinations(tensors, 2):
        for axis in range(-1 - skipped, -min(first.ndim, second.ndim) - 1, -1):
            sizes = first.shape[axis], second.shape[axis]
            if sizes[0] != sizes[1] and 1 not in sizes:
                explanation = (
                    f"{scene.step} got {scene.described(first)} and {scene.described(second)}, and axis "
                    f"{axis if first.ndim != second.ndim else axis + first.ndim} is {sizes[0]} in one and {sizes[1]} "
                    "in the other."
                )
                return Mistake("shapes do not broadcast", explanation, BROADCASTING)
    return None


def _elementwise(scene: Scene, message: str) -> Mistake | None:
    return _broadcast(scene, scene.tensors)


def _embedding(scene: Scene, message: str) -> Mistake | None:
    ids, table = scene.tensors[:2]
    if not table.is_floating_point():  # torch.embedding takes the table first
        ids, table = table, ids
    if ids.is_floating_point():
        explanation = f"{scene.layer} takes integer ids and got {dtype_name(ids)}, from {scene.source(ids)}."
        return Mistake("dtypes differ", explanation, "Pass the ids as integers: ids.long().")
    if (index := Lookup(ids, len(table)).outside()) is None:
        return None
    explanation = f"{scene.layer} has {len(table)} rows and was asked for row {index}, in {scene.described(ids)}."
    advice = f"Ids run from 0 to {len(table) - 1}. Use the model's own tokenizer, or give the table more rows."
    if ids.shape[-1] > len(table) and (ids.diff() == 1).all():
        advice = f"These are positions, so the sequence of {ids.shape[-1]} is too long for the table. Shorten it."
    return Mistake("index past the table", explanation, advice)


def _classes(scene: Scene, message: str) -> Mistake | None:
    scores, targets = scene.tensors[:2]
    count = scores.shape[min(1, scores.ndim - 1)]
    if "out of bounds" not in message:
        return None
    if (index := Lookup(targets, count, ignored=scene.argument(4, "ignore_index", -100)).outside()) is None:
        return None
    explanation = f"{scene.step} got scores for {count} classes, in {scene.described(scores)}, and the label {index}."
    return Mistake("label past the classes", explanation, f"Labels run from 0 to {count - 1}. Check the head's size.")


def _recurrent(scene: Scene, message: str) -> Mistake | None:
    """These layers check their arguments in Python, before any operation."""
    if not isinstance(scene.module, torch.nn.RNNBase):
        return None
    if "input_size" in message:
        return _features(scene, scene.inputs[0], scene.module.input_size, scene.subject)
    if "Expected hidden" not in message or scene.inputs[0].ndim != 3:
        return None
    is_batch_first = scene.module.batch_first
    explanation = (
        f"{scene.subject} got a state that does not fit its input, {scene.described(scene.inputs[0])}. "
        f"With batch_first={is_batch_first}, the batch is axis {0 if is_batch_first else 1} of the input."
    )
    advice = "A state is (layers x directions, batch, hidden size), whatever batch_first is."
    return Mistake("wrong shape of state", explanation, advice)


def _tuple_for_tensor(scene: Scene, message: str) -> Mistake | None:
    if "must be Tensor, not tuple" not in message or scene.module._modules or not scene.subject.startswith("`"):
        return None
    explanation = (
        f"{scene.subject} takes a tensor and got a tuple, which starts with {scene.described(scene.inputs[0])}."
    )
    advice = "Recurrent and attention layers return several things. Take the first: x, _ = layer(...)."
    return Mistake("a tuple for a tensor", explanation, advice)


def _differing(scene: Scene, aspect: Callable[[Any], str]) -> str | None:
    first = scene.tensors[0]
    other = next((tensor for tensor in scene.tensors if aspect(tensor) != aspect(first)), None)
    if other is None:
        return None
    return (
        f"{scene.layer} got {aspect(first)} from {scene.source(first)} and {aspect(other)} from {scene.source(other)}."
    )


def _devices(scene: Scene, message: str) -> Mistake | None:
    explanation = _differing(scene, lambda tensor: f"a tensor on {tensor.device}")
    if not explanation or not ("device" in message or "should be the same" in message):
        return None
    return Mistake("devices differ", explanation, "Move both to one device with .to(device).")


def _dtypes(scene: Scene, message: str) -> Mistake | None:
    explanation = _differing(scene, dtype_name)
    if not explanation or not any(words in message for words in ("dtype", "scalar type", "Input type")):
        return None
    return Mistake("dtypes differ", explanation, "Cast one of them with .to(dtype).")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_RULES: list[tuple[frozenset[str], Callable[[Scene, str], Mistake | None]]] = [
    (_names("linear"), _linear),
    (_names("multi_head_attention_forward"), _attention),
    (_names("matmul mm bmm addmm baddbmm"), _product),
    (_names("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"), _convolution),
    (_names("max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d"), _too_small),
    (_names("batch_norm instance_norm group_norm"), _channel_norm),
    (_names("layer_norm rms_norm"), _feature_norm),
    (_names("view reshape"), _reshape),
    (_names("cat concat concatenate stack"), _join),
    (_names("add sub mul div pow where masked_fill maximum minimum mse_loss l1_loss eq ne lt le gt ge"), _elementwise),
    (_names("embedding"), _embedding),
    (_names("cross_entropy nll_loss"), _classes),
]
