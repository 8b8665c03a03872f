"""Layers or experts that one side stacks in one tensor."""

import re
from collections.abc import Collection, Iterator, Mapping

from workbench.core.tiles import Shape
from workbench.diagnosis.case import Case
from workbench.diagnosis.kinds import INDEX, by_kind
from workbench.diagnosis.records import Cause, Edit, Item, Side
from workbench.diagnosis.rules import regrouping
from workbench.models import hints
from workbench.models.experts import GATE, MIXTRAL_PROJECTIONS, UP, with_gate_and_up_fused

_LIST = re.compile(r"([^./]+)[./](\d+)[./]")


def _spellings(name: str) -> Iterator[str]:
    """What a stack of tensors may be called, given their name without the number."""
    yield name
    bare = name.removesuffix(".weight")
    module, _, leaf = bare.rpartition(".")
    yield bare
    if module.endswith("experts") and leaf in MIXTRAL_PROJECTIONS:
        yield f"{module}.{MIXTRAL_PROJECTIONS[leaf]}"


def _stacks(singles: list[str], stacks: Collection[str]) -> dict[str, dict[int, str]]:
    """For each name that a stack has, or will have once gate and up are apart, the single tensors in it by number."""
    if not stacks:
        return {}
    found: dict[str, dict[int, str]] = {}
    for names in by_kind(singles).values():
        found |= _stacks_of_kind(names, stacks)
    return {name: members for name, members in found.items() if sorted(members) == list(range(len(members)))}


def _stacks_of_kind(names: list[str], stacks: Collection[str]) -> dict[str, dict[int, str]]:
    """Any of a name's numbers may be the one that is stacked. The innermost is tried first."""
    example = names[0]
    for position in reversed(range(len(INDEX.findall(example)))):
        spelling = _spelling_used(regrouping.without_number(example, position).name, stacks)
        if spelling is None:
            continue
        by_stack: dict[str, dict[int, str]] = {}
        for name in names:
            stack, number = regrouping.without_number(name, position)
            by_stack.setdefault(stack, {})[number] = name
        return {list(_spellings(stack))[spelling]: members for stack, members in by_stack.items()}
    return {}


def _spelling_used(name: str, stacks: Collection[str]) -> int | None:
    """Which of the name's `_spellings` a stack has, or failing that has with gate and up fused."""
    spellings = list(_spellings(name))
    for candidates in (spellings, map(with_gate_and_up_fused, spellings)):
        for index, candidate in enumerate(candidates):
            if candidate in stacks:
                return index
    return None


def _stacking_axis(stack: Shape | None, single: Shape | None, count: int) -> int | None:
    """The axis that counts, which Flax's scan puts first and MaxText second."""
    if stack is None or single is None:
        return 0
    if len(stack) != len(single) + 1:
        return None
    exact = (axis for axis in range(len(stack)) if stack == (*single[:axis], count, *single[axis:]))
    return next(exact, 0)


def _cause(case: Case, name: str, owner: Side) -> Cause:
    noun = "expert" if "expert" in name else "layer"
    evidence = (
        f"The {owner} stacks all the {noun}s along one axis of one tensor, and the other side has a tensor for each."
    )
    return case.report(
        f"stacked {noun}s", "convert", (), evidence, "Stack them." if owner is Side.MODEL else "Unstack them."
    )


def stacked_blocks(case: Case) -> None:
    """All that lies under the model's `layers`, with no number and one leading axis, whatever else is wrong with it."""
    lists: dict[str, set[int]] = {}
    for name in case.missing(hints.is_in_block) if case.extra() else ():
        if match := _LIST.search(name):
            lists.setdefault(match[1], set()).add(int(match[2]))
    for word, numbers in lists.items():
        unnumbered = re.compile(rf"(?<![^./]){re.escape(word)}([./])(?![\d*])")
        shapes = {name: case.have[name] or () for name in case.extra(unnumbered.search)}
        if len(shapes) > 1 and {shape[:1] for shape in shapes.values()} == {(len(numbers),)}:
            parts = {
                name: tuple(unnumbered.sub(rf"\g<0>{number}\g<1>", name, 1) for number in range(len(numbers)))
                for name in shapes
            }
            made = {part: shapes[name][1:] for name in shapes for part in parts[name]}
            if made.keys().isdisjoint(case.have):
                edit = Edit("split", [Item((name,), given) for name, given in parts.items()])
                case.apply(_cause(case, word, Side.CHECKPOINT), edit, made)


def stacked_in_model(case: Case) -> None:
    missing = set(case.missing())
    batches: dict[tuple[Cause, int], dict[str, list[str]]] = {}
    for target, members in _stacks(case.extra(), missing).items():
        names = [members[number] for number in range(len(members))]
        axis = _stacking_axis(case.want.get(target), case.have[names[0]], len(names))
        wanted = target in missing or (with_gate_and_up_fused(target) in missing and target not in case.have)
        if wanted and axis is not None and len({case.have[name] for name in names}) == 1:
            batches.setdefault((_cause(case, target, Side.MODEL), axis), {})[target] = names
    for (cause, axis), groups in batches.items():
        regrouping.stack(case, cause, groups, axis)


def stacked_in_checkpoint(case: Case) -> None:
    extra = set(case.extra())
    batches: dict[tuple[Cause, int], dict[str, Mapping[str, Shape | None]]] = {}
    seen = set()
    for name, members in _stacks(case.missing(), extra).items():
        source = name if name in extra else with_gate_and_up_fused(name)
        shape = case.have.get(source)
        axis = _stacking_axis(shape, case.want[members[0]], len(members))
        if source not in extra or source in seen or axis is None:
            continue
        seen.add(source)
        first = members[0] if source == name else _as_fused(members[0])
        before, after = _around_number(first, members)
        count, single = (len(members), None) if shape is None else (shape[axis], shape[:axis] + shape[axis + 1 :])
        parts = {f"{before}{number}{after}": single for number in range(min(count, 100 * len(members)))}
        if len(parts) == count > 0 and not any(part in case.have for part in parts):
            batches.setdefault((_cause(case, source, Side.CHECKPOINT), axis), {})[source] = parts
    for (cause, axis), groups in batches.items():
        edit = Edit(
            "split", [Item((source,), tuple(parts)) for source, parts in groups.items()], (), regrouping.on_axis(axis)
        )
        case.apply(cause, edit, {name: shape for parts in groups.values() for name, shape in parts.items()})


def _as_fused(name: str) -> str:
    for own, usual in MIXTRAL_PROJECTIONS.items():
        if usual in (GATE, UP):
            name = name.replace(f".{own}.", f".{usual}.")
    return with_gate_and_up_fused(name)


def _around_number(name: str, members: Mapping[int, str]) -> tuple[str, str]:
    """What comes before and after the number in `name`, which is spelled as member 0 is up to that number."""
    if 1 in members:
        first, second = members[0], members[1]
        position = next(index for index in range(len(first)) if first[index] != second[index])
    else:
        position = members[0].rindex("0")
    return name[:position], name[position + 1 :]
