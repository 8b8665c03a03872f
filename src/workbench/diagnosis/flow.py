"""What a differing axis does in its layer: give features, take them, or count rows.

A width inside a network is given by one layer and taken by another. A size that is only taken is the input's, and one
that is only given is the output's. That holds whatever the layers are called.
"""

import re
from collections.abc import Iterable
from enum import Enum, auto
from math import prod

from workbench.diagnosis.case import Case
from workbench.diagnosis.records import Change, Sizes
from workbench.models import hints, layer_names, meanings
from workbench.models.hints import module_of


class Flow(Enum):
    GIVES = auto()  # a layer's outputs, or a table's width
    TAKES = auto()  # a layer's inputs
    VECTOR = auto()  # a bias, a norm or a scale, which has one value a feature
    ROWS = auto()  # a table's entries
    WINDOW = auto()  # a convolution's extent
    OTHER = auto()  # an axis of a parameter that is no layer's weight


def is_nameless(change: Change) -> bool:
    """Some loaders' errors say only `weight`, which could be any layer's."""
    return not module_of(change.kind) and change.kind in ("weight", "bias")


def bias_of(name: str) -> str:
    module = module_of(name)
    return f"{name[: len(module) + 1]}bias" if module else "bias"


def is_lookup(case: Case, change: Change) -> bool:
    """Whether it is a table. A Linear may be called `embed` too, but has a bias."""
    if (
        len(change.shape) != 2
        or not layer_names.TABLE_LEAF.search(change.kind)
        or bias_of(change.names[0]) in case.want
    ):
        return False
    own_name = re.split(r"[./]", module_of(change.kind))[-1]
    return hints.is_token_table(change.kind) or (hints.is_table(own_name) and "proj" not in own_name)


def _stores_inputs_first(case: Case, change: Change) -> bool:
    """As a transposed convolution does, and GPT-2's and Paddle's matrices. The bias is the surest sign."""
    name = change.names[0]
    bias = case.want.get(bias_of(name))
    if bias and len(bias) == 1 and change.shape[0] != change.shape[1] and bias[0] in change.shape[:2]:
        return bias[0] == change.shape[1]
    if len(change.shape) == 2:
        return case.framework == "paddle"
    return bool(meanings.TRANSPOSED_CONVOLUTION.search(name))


def _is_bare_last_layer(case: Case, change: Change) -> bool:
    """A matrix and a vector under any names, such as W3 and b3, that alone differ, and in one size."""
    if len(change.shape) != 2 or len(case.mismatched()) != 2:
        return False
    changes = case.changes()
    return len(changes) == 2 and any(len(other.shape) == 1 and other.sizes == change.sizes for other in changes)


def flow_of(case: Case, change: Change) -> Flow:
    rank = len(change.shape)
    if rank == 1:
        return Flow.VECTOR
    if is_lookup(case, change):
        return Flow.ROWS if change.axis == 0 else Flow.GIVES
    if not layer_names.WEIGHT.search(change.kind):
        if prod(change.shape) == change.theirs:
            return Flow.VECTOR
        return Flow.GIVES if _is_bare_last_layer(case, change) else Flow.OTHER
    if layer_names.KERNEL.search(change.kind):
        outputs, inputs = rank - 1, rank - 2
    elif rank == 5 and change.shape[0] == 1:  # StyleGAN's modulated convolutions have a batch axis
        outputs, inputs = 1, 2
    elif _stores_inputs_first(case, change):
        outputs, inputs = 1, 0
    else:
        outputs, inputs = 0, 1
    return {outputs: Flow.GIVES, inputs: Flow.TAKES}.get(change.axis, Flow.WINDOW)


def with_flow(case: Case, changes: Iterable[Change], *flows: Flow) -> list[Change]:
    return [change for change in changes if flow_of(case, change) in flows]


def is_given_and_taken(changes: Iterable[Change]) -> bool:
    """Whether they differ on both sides of a matrix, as the layers around one width do."""
    return len({change.axis - len(change.shape) for change in changes if len(change.shape) > 1}) > 1


def in_same_ratio(first: Sizes, second: Sizes) -> bool:
    return first.ours * second.theirs == first.theirs * second.ours


def is_multiple(sizes: Sizes, unit: Sizes) -> bool:
    """Whether both sizes are the same whole multiple of the unit's, as after a flatten."""
    return in_same_ratio(sizes, unit) and sizes.ours % unit.ours == 0


def is_extension(sizes: Sizes, unit: Sizes) -> bool:
    """Whether both sizes are the unit's plus the same number, as where something else is concatenated."""
    return sizes.ours - unit.ours == sizes.theirs - unit.theirs >= 0


def modules_of(changes: Iterable[Change]) -> list[str]:
    """Their modules, with * for the numbers where a change covers several."""
    names = (change.names[0] if len(change.names) == 1 else change.kind for change in changes)
    return list(dict.fromkeys(module_of(name) or name for name in names))


def fits_in_another_layer(case: Case, changes: Iterable[Change]) -> bool:
    """Whether a tensor of the same kind and shape fits in another block, which no setting of all blocks allows."""
    return any(
        name not in case.closed and case.have.get(name) == case.want[name] == change.shape
        for change in changes
        if hints.is_in_block(change.kind) or "expert" in change.kind
        for name in case.wanted_kinds[change.kind]
    )
