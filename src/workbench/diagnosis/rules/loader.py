"""What `from_pretrained` converts by itself, by the installed transformers' own tables."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from workbench.core.errors import WorkbenchError, warn
from workbench.core.names import natural_sorted
from workbench.diagnosis.case import Case
from workbench.diagnosis.hf_model import Loader, Route
from workbench.diagnosis.records import NEVER, Cause, Edit, Item
from workbench.diagnosis.rules import regrouping
from workbench.models.renamed_on_load import names_on_load

_LEGACY = (".gamma", ".beta")


class _Step(NamedTuple):
    """One step of one of transformers' converters."""

    operation: str
    axis: int


def converted_on_loading(case: Case) -> None:
    if case.expected.model is None or not case.missing() or not (extra := case.extra()):
        return
    try:
        _follow_loader(case, extra)
    except (ImportError, AttributeError, TypeError) as error:  # the tables are internal to transformers
        problem = f"This version of transformers does not say what from_pretrained converts ({error})."
        if case.expected.pretrained:
            raise WorkbenchError(
                f"{problem} Install another version, or build the model and pass it as `expected`, which holds the "
                "checkpoint to what load_state_dict needs."
            ) from error
        warn(f"{problem} Names were paired without that.")


def renamed_without_a_model(case: Case) -> None:
    """With only names to fit, transformers cannot be asked. Shapes alone would not tell q from k and v."""
    if case.expected.model is not None or not case.found.config or not (missing := set(case.missing())):
        return
    moves = {old: new for old, new in names_on_load(case.extra(), case.found.config).items() if new in missing}
    if moves and len(set(moves.values())) == len(moves):
        _report_renames(case, moves)


def _report_renames(case: Case, renamed: Mapping[str, str]) -> None:
    if legacy := {old: new for old, new in renamed.items() if old.endswith(_LEGACY)}:
        evidence = "The checkpoint calls a LayerNorm's weight 'gamma' and its bias 'beta', as TensorFlow did."
        case.rename(_cause(case, "gamma and beta", evidence), legacy)
    if others := {old: new for old, new in renamed.items() if old not in legacy}:
        evidence = "transformers saves this architecture under other module names than its model has in memory."
        case.rename(_cause(case, "renamed module", evidence), others)


def _follow_loader(case: Case, extra: list[str]) -> None:
    loader = Loader(case.expected.model, case.want)
    routes = {name: loader.route(name) for name in extra}
    routes = {name: route for name, route in routes.items() if route.target in case.want}
    routes = {name: route for name, route in routes.items() if route.target not in case.have}
    claims: dict[str, list[str]] = {}
    for name, route in routes.items():
        claims.setdefault(route.target, []).append(name)
    routes = {name: route for name, route in routes.items() if route.pattern or len(claims[route.target]) == 1}

    renamed = {name: route.renamed for name, route in routes.items() if route.renamed != name}
    _report_renames(case, renamed)

    prefix = f"{case.expected.model.base_model_prefix}."
    now = {route.renamed: route for route in routes.values()}
    moves = {
        name: prefix + name if len(route.target) > len(route.converted) else name.removeprefix(prefix)
        for name, route in now.items()
        if route.target != route.converted
    }
    if moves:
        moves |= _moved_along(case, moves, prefix)
        evidence = f"A model with a head keeps the base model under {prefix[:-1]!r}, and only one side has that head."
        case.rename(_cause(case, "prefix", evidence), moves)
    _convert(case, loader, {moves.get(name, name): route for name, route in now.items() if route.pattern})


def _moved_along(case: Case, moves: Mapping[str, str], prefix: str) -> dict[str, str]:
    """The same change for the base model's other tensors, which have a further fault and so no partner yet."""
    others = [name for name in case.extra() if name not in moves]
    if next(iter(moves)).startswith(prefix):
        along = {name: name.removeprefix(prefix) for name in others if name.startswith(prefix)}
    else:
        roots = {kind.removeprefix(prefix).partition(".")[0] for kind in case.wanted_kinds if kind.startswith(prefix)}
        along = {name: prefix + name for name in others if name.partition(".")[0] in roots}
    taken = {*case.have, *moves.values()}
    return {name: new for name, new in along.items() if new not in taken}


def _cause(case: Case, name: str, evidence: str) -> Cause:
    advice = "Nothing to do: from_pretrained converts this as it loads."
    if not case.expected.pretrained:
        advice = "Convert them, or load with from_pretrained, which does it by itself."
    return case.report(name, case.loader_verdict, (), evidence, advice)


def _sources_by_target(routes: Mapping[str, Route]) -> dict[str, dict[str, list[str]]]:
    """For each of the model's tensors, the checkpoint's that make it, by the converter's pattern that they match."""
    sources: dict[str, dict[str, list[str]]] = {}
    for name in natural_sorted(list(routes)):
        route = routes[name]
        sources.setdefault(route.target, {}).setdefault(route.pattern or "", []).append(name)
    return sources


def _convert(case: Case, loader: Loader, routes: Mapping[str, Route]) -> None:
    """Follow the converters that stack tensors, join them, or stack them and then join the stacks."""
    stacks: dict[str, list[str]] = {}  # the members of each
    joins: dict[int, dict[str, list[str]]] = {}  # by axis, the parts of each
    for target, by_pattern in _sources_by_target(routes).items():
        converter = loader.converters[next(iter(by_pattern))]
        groups = [by_pattern.get(pattern, []) for pattern in converter.source_patterns]  # such as gates, and ups
        if not all(groups) or any(case.have[name] is None for group in groups for name in group):
            continue
        steps = [_Step(type(step).__name__, getattr(step, "dim", 0)) for step in converter.operations]
        operations = [step.operation for step in steps]
        needs_join = len(groups) > 1
        stacking = ["MergeModulelist", "Concatenate"] if needs_join else ["MergeModulelist"]
        if operations == stacking and steps[0].axis == 0:
            if len(set(map(len, groups))) > 1 or not all(regrouping.can_stack(case, group) for group in groups):
                continue
            stack_names = [target]
            if needs_join:
                stack_names = [regrouping.without_last_number(group[0]) for group in groups]
                joins.setdefault(steps[-1].axis, {})[target] = stack_names
            stacks |= zip(stack_names, groups, strict=True)
        elif operations == ["Concatenate"] and all(len(group) == 1 for group in groups):
            joins.setdefault(steps[0].axis, {})[target] = [name for (name,) in groups]
        else:
            _convert_otherwise(case, loader, target, by_pattern, steps)
    evidence = "The checkpoint has one tensor for each expert, and the model stacks the experts in one."
    cause = _cause(case, "stacked experts", evidence) if stacks else None
    if cause:
        regrouping.stack(case, cause, stacks)
    for axis, targets in joins.items():
        if joinable := {name: parts for name, parts in targets.items() if regrouping.joined(case, parts, axis)}:
            regrouping.concat(case, cause or _regrouped(case), joinable, axis)


def _regrouped(case: Case) -> Cause:
    return _cause(case, "regrouped on loading", "transformers splits, joins or reorders these as it loads them.")


def _convert_otherwise(
    case: Case, loader: Loader, target: str, by_pattern: Mapping[str, list[str]], steps: Sequence[_Step]
) -> None:
    sources = [(name, pattern, case.have[name] or ()) for pattern, names in by_pattern.items() for name in names]
    made = loader.converted_shapes(target, sources)
    if not made or any(name in case.have for name in made):
        return
    item = Item(tuple(name for name, _, _ in sources), tuple(made))
    if [step.operation for step in steps] == ["Chunk"] and len(sources) == 1:
        sizes = [shape[steps[0].axis] for shape in made.values()]
        edit = Edit("split", [item], (sizes,), {"axis": steps[0].axis})
    else:
        edit = Edit("convert", [item], needs=NEVER)
    case.apply(_regrouped(case), edit, made)
