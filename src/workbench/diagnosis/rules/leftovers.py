"""What no earlier rule explained."""

import re
from collections import Counter
from math import prod

from workbench.core.text import plural, shape_text, some
from workbench.diagnosis import flow, settings
from workbench.diagnosis.case import Case
from workbench.diagnosis.flow import Flow
from workbench.diagnosis.kinds import by_kind
from workbench.diagnosis.records import Side, by_sizes
from workbench.models import hints, layer_names
from workbench.models.hints import module_of

_BIAS = re.compile(r"[./]bias$")
_GUESSES = {
    Flow.GIVES: "a layer's width, the number of heads, key/value heads, classes or tokens, or a tensor-parallel split",
    Flow.TAKES: "the width of the layer before, the input's size or channels, or a tensor-parallel split",
    Flow.VECTOR: "a layer's width, or the number of classes, channels or heads",
    Flow.ROWS: "the number of tokens, positions or other ids",
    Flow.WINDOW: "a kernel or patch size",
    Flow.OTHER: "the model's width, a sequence length, or a number of learned tokens",
}
_BY_RUNNING = "If both models run in torch, wb.port(source, target, inputs) finds the mapping and proves it."


def _shares_tensors(case: Case) -> bool:
    return case.from_error or any(name in case.want for name in case.have)


def another_architecture(case: Case) -> None:
    """Where most of both sides is left over, what the earlier rules paired is chance."""
    extra, missing = case.extra(), case.missing()
    if len(extra) < 8 or len(missing) < 8 or case.expected.cut_short:
        return
    if case.from_error and min(len(by_kind(extra)), len(by_kind(missing))) < 12:
        return  # an error does not show how much fits
    our_type, their_type = case.found.config.get("model_type"), case.expected.config.get("model_type")
    two_types = our_type and their_type and our_type != their_type
    share = min(len(extra) / len(case.have), len(missing) / len(case.want))
    if share < (1 / 3 if two_types else 3 / 4):
        return
    if Counter(case.have[name] for name in extra) == Counter(case.want[name] for name in missing):
        return  # the same tensors under other names
    evidence = (
        f"{len(extra):,} of the checkpoint's {len(case.have):,} tensors and {len(missing):,} of the model's "
        f"{len(case.want):,} have no partner, even after renaming."
    )
    if two_types:
        evidence += f" The checkpoint's model_type is {our_type!r}, and the model's {their_type!r}."
    case.start_over()
    case.close(
        "another architecture",
        "unknown",
        [*case.extra(), *case.missing(), *case.mismatched()],
        evidence,
        "Check that this is the right file for this model class. To load a part of it, diagnose that part alone.",
        f"It may be this architecture as other code writes it. {_BY_RUNNING}",
    )


def cut_short(case: Case) -> None:
    names = [*case.extra(), *case.missing()]
    if case.expected.cut_short and names and (case.edits or (case.extra() and case.missing())):
        evidence = "A list in the error is cut short, so the partners of these may be in the part that is left out."
        advice = "The whole list would settle it, and so would wb.diagnose(checkpoint, model)."
        case.close("error cut short", "unknown", names, evidence, advice)


def perhaps_renamed(case: Case) -> None:
    missing = set(case.missing())
    doubts = {name: [to for to in case.doubts.get(name, ()) if to in missing] for name in case.extra()}
    doubts = {
        name: targets for name, targets in doubts.items() if targets and not hints.is_task_head(f"{name}.{targets[0]}")
    }
    if doubts:
        targets = next(iter(doubts.values()))
        rivals = [name for name, options in doubts.items() if targets[0] in options]
        how = "by their names" if case.from_error else "in shape"
        case.close(
            "perhaps renamed",
            "unknown",
            [*doubts, *dict.fromkeys(target for options in doubts.values() for target in options)],
            f"{some(rivals, 3)} and the model's {some(targets, 3)} match {how}, and nothing else pairs them.",
            f"If you know which is which, rename them with store.rename, and diagnose the result. {_BY_RUNNING}",
            "They may be different modules that look alike. The code that saved the checkpoint settles it.",
        )


def _heads(case: Case, names: list[str]) -> list[str]:
    kinds = by_kind(names) if _shares_tensors(case) else {}
    found = [name for kind in kinds if not hints.is_in_block(kind) and hints.is_any_head(kind) for name in kinds[kind]]
    paired = {module_of(name) for name in case.have if name in case.want} if found else set()
    return [name for name in found if module_of(name) not in paired]


def heads(case: Case) -> None:
    if unused := _heads(case, case.extra()):
        evidence = f"The checkpoint has a head that this model lacks: {some(dict.fromkeys(map(module_of, unused)), 3)}."
        verdict = case.loader_verdict
        advice = f"If the model is to be a backbone, drop it{settings.with_allow(case, 'drop_head')}: it is not needed."
        advice += " Otherwise use the model class that has it."
        if case.expected.pretrained:
            advice = "from_pretrained leaves it out. To use it, load the model class that has it."
        elif case.expected.skips_unused and not case.missing() and all(map(layer_names.PLAIN_CLASSIFIER.match, unused)):
            verdict = "harmless"
            advice = "Nothing to do. A backbone's weights come with the classifier that they were pretrained with."
        case.edit(case.close("unused head", verdict, unused, evidence, advice), "drop", unused, needs="drop_head")
    if new := _heads(case, case.missing()):
        evidence = f"The model has a head that the checkpoint lacks: {some(dict.fromkeys(map(module_of, new)), 3)}."
        advice = "It stays random. That is as it should be when fine-tuning for a new task; otherwise it was not saved."
        case.close("new head", "data_missing", new, evidence, advice)


def biases(case: Case) -> None:
    """Biases on one side only, in every layer."""
    for owner in Side:
        if not (unpaired := case.only_in(owner, _BIAS.search)):
            continue
        all_of_kind, left_over = by_kind(case.shapes(owner)), {*case.extra(), *case.missing()}
        names = [
            name
            for kind, members in by_kind(unpaired).items()
            if len(members) == len(all_of_kind[kind])
            for name in all_of_kind[kind]
            if (weight := name.removesuffix("bias") + "weight") not in left_over
            if case.from_error or weight in case.want
        ]
        if len(names) > 1 or (names and owner is Side.CHECKPOINT):
            evidence = f"Only the {owner} has a bias in {some((module_of(kind) for kind in by_kind(names)), 3)}."
            advice = f"Build those layers {'with' if owner is Side.CHECKPOINT else 'without'} a bias."
            if keys := [
                key for key, on in case.expected.config.items() if "bias" in str(key) and on is (owner is Side.MODEL)
            ]:
                advice += f" See {some(keys, 3)} in the config."
            also = (
                "Or it is another architecture, as Qwen2 is beside Llama. The config saved with the weights settles it."
            )
            case.close("biases", "fix_config", names, evidence, advice, also)


def layer_against_sequential(case: Case) -> None:
    """One layer on one side, and several in its place on the other, as where a classifier was replaced."""
    if not case.extra() or not case.missing():
        return
    for owner in Side:
        plain = set(case.only_in(owner.other))
        for kind, weights in by_kind(case.only_in(owner, lambda kind: kind.endswith(".*.weight"))).items():
            module = kind.removesuffix(".*.weight")
            if len(weights) < 2 or f"{module}.weight" not in plain or not hints.is_last_layer(module):
                continue
            if len(case.shapes(owner.other)[f"{module}.weight"] or ()) == 3:
                continue  # they may be stacked
            names = [name for name in (*case.extra(), *case.missing()) if name.startswith(f"{module}.")]
            evidence = (
                f"The {owner}'s {module} is a Sequential of {len(weights)} layers, and the {owner.other}'s is one."
            )
            advice = f"Give the model the {module} that it was trained with, before loading."
            advice += f" For a new task, {settings.how_to_drop(case, 'the head')}."
            saved = [name for name in names if name in case.have]
            case.edit(
                case.close("another head", "fix_config", names, evidence, advice), "drop", saved, needs="drop_head"
            )


def other_kind_of_layer(case: Case) -> None:
    """A norm's vector where the other side has a matrix or a kernel."""
    names = [
        name
        for name, (ours, theirs) in case.mismatched().items()
        if name.endswith(".weight") and min(len(ours), len(theirs)) == 1 < max(len(ours), len(theirs))
        if ours[0] == theirs[0] and prod(ours) != prod(theirs) and module_of(name)[-1].isdecimal()
    ]
    if names:
        ours, theirs = map(shape_text, case.mismatched()[names[0]])
        evidence = (
            f"{module_of(names[0])} is {ours} in the checkpoint and {theirs} in the model: a norm on one side, and a "
            "convolution or a Linear on the other. One more layer in a Sequential shifts the numbers of those after it."
        )
        advice = (
            "Build the model with the layers that it was trained with: norms, dropout and pooling all take numbers."
        )
        case.close("another kind of layer", "fix_config", names, evidence, advice, "Or it is another architecture.")


def unexplained_shapes(case: Case) -> None:
    mismatched = case.mismatched()
    if same := [name for name, (ours, theirs) in mismatched.items() if prod(ours) == prod(theirs)]:
        evidence = "The number of values is right, but that does not say in which order they lie."
        advice = "See how the code that saved them lays them out; then use store.reshape and store.transpose."
        case.close("unknown", "unknown", same, evidence, advice)
    if others := [name for name in mismatched if name not in case.closed]:
        evidence = "No one setting, layout or slicing accounts for all the tensors that it would touch."
        changes = case.changes()
        if sizes := list(by_sizes(changes)):
            evidence = f"The sizes that differ are {some(sizes, 4)}. {evidence}"
        guesses = dict.fromkeys(_GUESSES[flow.flow_of(case, change)] for change in changes)
        also = f"Such an axis is usually set by {'; or by '.join(list(guesses)[:3])}." if guesses else ""
        advice = "Compare the two configs, and the code that built each model."
        case.close("unknown", "unknown", others, evidence, advice, also)


def _outer_modules(names: list[str]) -> str:
    """The modules that hold these tensors, or their common parent where there are many."""
    modules = list(dict.fromkeys(module_of(kind) or kind for kind in by_kind(names)))
    while len(modules) > 3 and all(map(module_of, modules)):
        modules = list(dict.fromkeys(map(module_of, modules)))
    return some(modules, 3)


def unexplained_names(case: Case) -> None:
    extra, missing = case.extra(), case.missing()
    advice = "Check the model class and its options. If the tensors were trained, the model differs without them."
    if missing and not extra:
        evidence = (
            f"The checkpoint lacks {plural(len(missing), 'tensor')}, in {_outer_modules(missing)}, and has none left "
            "over that could be renamed."
        )
        advice = "Look for another shard or file. With strict=False they keep their initial values."
        also = (
            "The model may have gained these parts since, through an option or newer code; or only the trained parts "
            "were saved. The code that saved the checkpoint settles it."
        )
        case.close("not in the checkpoint", "data_missing", missing, evidence, advice, also)
    elif extra and not missing and _shares_tensors(case):
        evidence = f"The model has no place for {plural(len(extra), 'tensor')}, in {_outer_modules(extra)}."
        also = (
            "They may serve only in training, as a loss or an auxiliary head does, or come from an option or a version "
            "of the code that this model lacks. The code that saved the checkpoint settles it."
        )
        case.close("not in the model", "unknown", extra, evidence, advice, also)
    elif extra:
        evidence = f"{plural(len(extra), 'tensor')} of the checkpoint, in {_outer_modules(extra)}, and "
        evidence += f"{len(missing):,} of the model have no partner."
        if missing:
            evidence += f" The model's are in {_outer_modules(missing)}."
        if not _shares_tensors(case):
            advice = f"No name lines up, so it is another architecture, or this one in other code. {_BY_RUNNING}"
        case.close("unknown", "unknown", [*extra, *missing], evidence, advice)
