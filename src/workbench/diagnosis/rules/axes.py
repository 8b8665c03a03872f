"""The right values with their axes arranged otherwise."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

from workbench.core.text import plural, shape_text
from workbench.core.tiles import Shape
from workbench.diagnosis.case import Case
from workbench.diagnosis.kinds import by_kind, fold, like
from workbench.diagnosis.records import KEEP_SQUARE, TRANSPOSE_SQUARE
from workbench.models import hints
from workbench.models.hints import module_of

_KERNEL_RANKS = range(3, 7)
_CONVENTIONS_OF_ONE_RANK: dict[int, dict[Shape, str]] = {
    3: {(0, 2, 1): "The last two axes are swapped."},
    5: {
        (4, 0, 1, 2, 3): "The checkpoint has the outputs last, as spconv 1 does; the model first, as spconv 2 does.",
        (1, 2, 3, 4, 0): "The checkpoint has the outputs first, as spconv 2 does; the model last, as spconv 1 does.",
    },
}


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def _hides_a_transpose(case: Case, name: str, ours: Shape, theirs: Shape) -> bool:
    """A 1 × 1 convolution with as many inputs as outputs can be reshaped to fit, and then has them swapped."""
    sizes = _squeezed(ours)
    if len(theirs) < 3 or len(sizes) != 2 or sizes[0] != sizes[1]:
        return False
    return len(ours) == len(theirs) or changed_convention(case, name, name)


def size_one_axes(case: Case) -> None:
    groups: dict[Shape, list[str]] = {}
    for name, (ours, theirs) in case.mismatched().items():
        if _hides_a_transpose(case, name, ours, theirs):
            continue
        if 1 in ours or 1 in theirs:
            if _squeezed(ours) == _squeezed(theirs):
                groups.setdefault(theirs, []).append(name)
            elif len(ours) > len(theirs) == 2 and _squeezed(ours) == theirs[::-1]:  # and transposed
                groups.setdefault(theirs[::-1], []).append(name)
    for shape, names in groups.items():
        evidence = "The shapes differ only in axes of size 1, so the values and their order are the same."
        case.edit(case.report("size-1 axes", "convert", names, evidence, "Reshape them."), "reshape", names, shape)
        case.set_shapes(dict.fromkeys(names, shape))


def changed_convention(case: Case, name: str, target: str) -> bool:
    """Whether one side calls this a `kernel`, which Flax and Keras store as (in, out), and the other a `weight`."""
    stored = case.stored_name(name) or name
    return {stored[-6:], target[-6:]} == {"kernel", "weight"}


def _is_respelled(case: Case) -> bool:
    """Whether any tensor can have changed its convention."""
    return any(cause.name == "other spelling" for cause in case.causes.values())


def _other_widths(case: Case) -> set[tuple[int, int]]:
    """The sizes that differ in norms and token tables, but for a first Linear called `embed` that is transposed."""
    changes = case.changes(lambda kind: hints.is_norm(kind) or hints.is_token_table(kind))
    unturned = (change for change in changes if len(change.shape) == 1 or change.ours != change.shape[0])
    return {change.sizes for change in unturned if change.axis == len(change.shape) - 1}


def _is_crossed(ours: Shape, theirs: Shape, widths: Collection[tuple[int, int]]) -> bool | None:
    """Whether the hidden width lies on another axis on each side, whatever the other size. None if nothing shows."""
    straight = any((ours[axis], theirs[axis]) in widths for axis in (0, 1))
    crossed = any((ours[axis], theirs[1 - axis]) in widths for axis in (0, 1))
    return crossed if crossed != straight else None


def _matrices_by_evidence(case: Case) -> tuple[dict[str, bool], list[str]]:
    """Whether each oblong matrix is transposed, and the square matrices, about which their shapes say nothing."""
    paired, widths = case.paired(), _other_widths(case)
    oblong, square, resized, undecided = {}, [], {}, []
    for name, (ours, theirs) in paired.items():
        if len(ours) != 2 or len(theirs) != 2 or 1 in ours or name in case.joined_in_doubt:
            continue
        if name in case.known_transposed and ours[::-1] == theirs:
            oblong[name] = True
        elif ours[0] == ours[1] and theirs[0] == theirs[1]:
            square.append(name)
        elif ours == theirs:
            oblong[name] = False
        elif ours[::-1] == theirs and not widths & {ours, theirs}:
            if len(set(paired.get(name[: -len("weight")] + "bias", [()]))) == 1:  # else two sizes changed
                oblong[name] = True
        elif (is_crossed := _is_crossed(ours, theirs, widths or {(size, size) for size in ours})) is None:
            undecided.append(name)
        else:
            resized[name] = is_crossed
    # Sizes can cross by chance, so with other sizes too it takes several kinds of layer in the blocks, and no dissent.
    resized = {name: resized[name] for name in like(resized, _is_in_sublayer)}
    agreeing = by_kind(name for name, is_crossed in (oblong | resized).items() if is_crossed)
    if len(agreeing) > 1 and all(resized.values()) and all(oblong[name] for name in like(oblong, _is_in_sublayer)):
        oblong |= resized | dict.fromkeys(like(undecided, _is_in_sublayer), True)
    return oblong, square


def _is_in_sublayer(kind: str) -> bool:
    is_in_sublayer = hints.is_attention(kind) or hints.is_mlp(kind) or kind.endswith("output.dense.weight")
    return is_in_sublayer and hints.is_in_block(kind) and not hints.is_table(kind)


def _layers_only(oblong: Mapping[str, bool]) -> dict[str, bool]:
    """Tables are stored alike everywhere, so they say nothing about the convention."""
    return {name: oblong[name] for kind, names in by_kind(oblong).items() if not hints.is_table(kind) for name in names}


def stores_transposed(case: Case) -> bool | None:
    """Whether the matrices in the blocks are transposed. None where that is not sure of attention."""
    votes = _layers_only(_matrices_by_evidence(case)[0])
    inside = {name: votes[name] for name in like(votes, hints.is_in_block)} or votes
    attention = [inside[name] for name in like(inside, hints.is_attention)]
    if not any(attention or inside.values()):
        return False
    vouched = attention or (len(inside) < len(votes) and all(votes.values()))
    return True if vouched and all(inside.values()) else None


def _unanimous(votes: Mapping[str, bool]) -> bool:
    """Whether all are transposed, and they are more than one kind of layer repeated."""
    return all(votes.values()) and len(votes) > 1 and (len(by_kind(votes)) > 1 or not like(votes, hints.is_in_block))


def transposed_matrices(case: Case) -> None:
    if not (case.known_transposed or _is_respelled(case) or any(len(c.shape) == 2 for c in case.changes())):
        return
    oblong, square = _matrices_by_evidence(case)
    reversed_shapes = [name for name, is_transposed in oblong.items() if is_transposed]
    if not reversed_shapes and not _is_respelled(case):
        return
    square = [name for kind, names in by_kind(square).items() if not hints.is_table(kind) for name in names]
    same_shapes, doubtful = _judge_squares(case, _layers_only(oblong), square)
    if reversed_shapes or same_shapes:
        evidence = "One side stores a layer's matrix as (out, in), as torch's Linear does, and the other as (in, out)"
        evidence += ", as Flax and GPT-2's Conv1D do."
        if reversed_shapes:
            example = next((name for name in reversed_shapes if case.have[name] != case.want[name]), reversed_shapes[0])
            ours, theirs = case.have[example] or (), case.want[example] or ()
            how = "reversed" if ours[::-1] == theirs else "reversed, with other sizes"
            evidence = f"{shape_text(ours)} is {shape_text(theirs)} {how}. {evidence}"
        advice = "Transpose them."
        if same_shapes:
            evidence += f" The same then holds for {plural(len(same_shapes), 'square matrix', 'square matrices')}"
            evidence += ", of which no loader complains."
            advice = "Transpose them, the square ones included."
        elif case.from_error:
            advice = (
                "Transpose them, and every square matrix beside them, which raises no error and is not listed here."
            )
        names = [*reversed_shapes, *same_shapes]
        case.edit(case.report("transposed", "convert", names, evidence, advice), "transpose", names)
        case.set_shapes({name: (case.have[name] or ())[::-1] for name in names})
    if doubtful:
        perhaps_transposed(case, doubtful)


def perhaps_transposed(case: Case, names: Sequence[str], order: Shape | None = None) -> None:
    """Leave it to the user whether to transpose these tensors, whose shapes are the same either way."""
    cause = case.report(
        "perhaps transposed",
        "unknown",
        names,
        "Other tensors are transposed, but nothing shows whether these square ones are. They load either way.",
        f'If the same kind of layer saved them, repair with allow=["{TRANSPOSE_SQUARE}"]. '
        f'If they are right as they are, with allow=["{KEEP_SQUARE}"].',
        "They may be right as they are. The model's loss on a sample, with each choice, settles it.",
    )
    cause.loads_anyway = True
    arguments = [order] if order else []
    case.edit(cause, "transpose", names, *arguments, needs=TRANSPOSE_SQUARE)


def _judge_squares(case: Case, votes: Mapping[str, bool], square: Iterable[str]) -> tuple[list[str], list[str]]:
    """The square matrices that are transposed, and those that may be.

    Attention and the MLP may be built of different layers, so neither vouches for the other.
    """
    block_names, attention_names = set(like(votes, hints.is_in_block)), set(like(votes, hints.is_attention))
    # There are two regions: inside the blocks, and outside them.
    regions = {
        in_block: {name: vote for name, vote in votes.items() if (name in block_names) == in_block}
        for in_block in (True, False)
    }
    is_unanimous = {in_block: _unanimous(region) for in_block, region in regions.items()}
    all_agree = all(regions.values()) and all(votes.values())
    places_with_votes = {(name in block_names, name in attention_names) for name in votes}
    votes_by_parent: dict[str, list[bool]] = {}
    for name, vote in votes.items():
        votes_by_parent.setdefault(module_of(module_of(name)), []).append(vote)
    is_majority = {
        in_block: 2 * sum((region or votes).values()) > len(region or votes) for in_block, region in regions.items()
    }

    certain, doubtful = [], []
    for kind, names in by_kind(square).items():
        in_block = hints.is_in_block(kind)
        is_vouched_for = is_unanimous[in_block] and (in_block, hints.is_attention(kind)) in places_with_votes
        for name in names:
            siblings = votes_by_parent.get(module_of(module_of(name)), []) if in_block else []
            if siblings and not any(siblings):
                continue
            if all_agree or is_vouched_for or changed_convention(case, name, name):
                certain.append(name)
            elif is_majority[in_block] or (siblings and all(siblings)):
                doubtful.append(name)
    return certain, doubtful


def _flax_to_torch(rank: int) -> Shape:
    return (rank - 1, rank - 2, *range(rank - 2))


def _torch_to_flax(rank: int) -> Shape:
    return (*range(2, rank), 1, 0)


def _conventions(rank: int) -> dict[Shape, str]:
    """The orders of axes that take a kernel from one framework to another."""
    mlx_to_torch, torch_to_mlx = (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)
    return {
        _flax_to_torch(rank): "The checkpoint's kernels are (…, in, out), as in Flax; the model's (out, in, …).",
        mlx_to_torch: "The checkpoint has the channels last, as MLX does; the model second.",
        _torch_to_flax(rank): "The model's kernels are (…, in, out), as in Flax; the checkpoint's (out, in, …).",
        torch_to_mlx: "The model has the channels last, as MLX does; the checkpoint second.",
    } | _CONVENTIONS_OF_ONE_RANK.get(rank, {})


def _ordered(shape: Shape, order: Shape) -> Shape:
    return tuple(shape[axis] for axis in order)


class _Shapes(NamedTuple):
    ours: Shape
    theirs: Shape


def _kernels_by_rank(case: Case) -> dict[int, dict[str, _Shapes]]:
    """The kernels whose axes are in another order: by their shapes or, where all sizes are equal, by their names."""
    kernels = {
        name: _Shapes(ours, theirs)
        for name, (ours, theirs) in case.mismatched().items()
        if len(ours) in _KERNEL_RANKS and sorted(ours) == sorted(theirs)
    }
    if _is_respelled(case):
        for name, (ours, theirs) in case.paired().items():
            is_cube = len(ours) in _KERNEL_RANKS and ours == theirs and len(set(ours)) == 1
            if is_cube and changed_convention(case, name, name):
                kernels[name] = _Shapes(ours, theirs)
    by_rank: dict[int, dict[str, _Shapes]] = {}
    for name, shapes in kernels.items():
        by_rank.setdefault(len(shapes.ours), {})[name] = shapes
    return by_rank


def _likely_orders(case: Case, rank: int, kernels: Mapping[str, _Shapes]) -> list[Shape]:
    """The orders of axes that fit every kernel. A framework's own order rules out the others."""
    distinct = set(kernels.values())
    fitting = [
        order
        for order in permutations(range(rank))
        if all(_ordered(ours, order) == theirs for ours, theirs in distinct)
    ]
    if all(changed_convention(case, name, name) for name in kernels):  # then the names say which way it goes
        is_for_torch = next(iter(kernels)).endswith("weight")
        by_names = _flax_to_torch(rank) if is_for_torch else _torch_to_flax(rank)
        if by_names in fitting:
            return [by_names]
    known = _conventions(rank)
    return [order for order in fitting if order in known] or fitting


def _kernels_that_fit(case: Case, rank: int) -> dict[str, Shape]:
    return {
        name: ours
        for name, (ours, theirs) in case.paired().items()
        if ours == theirs and len(ours) == rank and 1 not in ours[:2] and not hints.is_table(fold(name))
    }


def transposed_kernels(case: Case) -> None:
    """One order of the axes must fit every such tensor of a rank, and be the only one that does."""
    for rank, kernels in _kernels_by_rank(case).items():
        orders = _likely_orders(case, rank, kernels)
        found, wanted = map(shape_text, next(iter(kernels.values())))
        if len(orders) != 1:
            evidence = f"{found} and {wanted} have the same sizes, but the shapes do not single out one order of axes."
            case.close("axes in another order", "unknown", kernels, evidence, "Give the order to store.transpose.")
            continue
        (order,) = orders
        # A kernel whose shape that order leaves as it is fits either way. It is transposed with the rest, unless
        # another kernel shows that some are in the right order already.
        fitting = _kernels_that_fit(case, rank)
        either_way = [name for name, shape in fitting.items() if _ordered(shape, order) == shape]
        some_are_right = len(either_way) < len(fitting)
        hidden = [name for name in either_way if name not in kernels]
        names = list(kernels) if some_are_right else [*kernels, *hidden]

        convention = _conventions(rank).get(order, "")
        evidence = f"{found} is {wanted} with its axes in the order {order}. {convention}".strip()
        case.edit(case.report("transposed", "convert", names, evidence, "Transpose them."), "transpose", names, order)
        case.set_shapes({name: shapes.theirs for name, shapes in kernels.items()})
        if some_are_right and hidden:
            perhaps_transposed(case, hidden, order)
