"""Prefixes, wrappers, nesting and renamed modules."""

import re

from workbench.core.text import some
from workbench.diagnosis.case import Case
from workbench.diagnosis.records import NEVER, Side
from workbench.models.containers import BARE_CONTAINER, CONTAINER, NO_WEIGHTS
from workbench.models.parts import (
    ADAPTER,
    is_side_copy,
    is_training_state,
)
from workbench.models.spellings import WRAPPERS
from workbench.names.matching import Renaming, match_names


def learned_renamings(case: Case) -> None:
    case.doubts = {}
    if not case.extra() or not case.missing():
        return
    have, want = (
        {name: shape for name, shape in side.items() if name not in case.closed} if case.closed else side
        for side in (case.have, case.want)
    )
    matching = match_names(have, want, bold=True)
    case.doubts = matching.doubts
    for renaming in matching.renamings:
        if renaming.old in ("base_layer", "original_module") and case.extra(ADAPTER.search):
            cause = case.report(
                "wrapped by an adapter",
                "convert",
                (),
                f"PEFT moves each adapted module's weights under {renaming.old!r}, and the model has these unwrapped.",
                "Wrap the model with the same adapter config, or merge the adapter. Renaming alone loses the training.",
            )
            case.rename(cause, renaming.moves, NEVER)
        else:
            name, evidence, advice = _explained(renaming)
            case.rename(case.report(name, "convert", (), evidence, advice), renaming.moves)


def renamings_in_new_names(case: Case) -> None:
    """Tensors that the last rule made, by unstacking, may need renaming in turn."""
    if case.edits:
        _, last_edit = case.edits[-1]
        if last_edit.method != "rename":
            learned_renamings(case)


def _explained(renaming: Renaming) -> tuple[str, str, str]:
    """The cause's name, its evidence and its advice."""
    kind, old, new, moves, after = renaming
    if kind in ("spelling", "leaf"):
        return "other spelling", f"The checkpoint writes {old!r} where the model writes {new!r}.", "Rename them."
    if kind == "module":
        evidence = f"The checkpoint's {old!r} holds the same tensors as the model's {new!r}, and nothing else does."
        return "renamed module", evidence, f"Rename {old!r} to {new!r}."
    segments, owner = old or new, Side.CHECKPOINT if old else Side.MODEL
    source = f" {WRAPPERS[segments]} adds it." if segments in WRAPPERS else ""
    if segments.startswith("base_model"):
        source = " PEFT adds it."
    if old and after == "" and CONTAINER.fullmatch(re.split("[./]", old)[0]):
        return "nested", f"The weights lie inside the checkpoint, under {old!r}.", "Take that part out."
    starts = {name.partition(old)[0] for name in moves} if after is None else ()
    if not after and all(WRAPPERS.keys() >= set(start.split(".")[:-1]) for start in starts):
        return (
            "prefix",
            f"The {owner}'s names start with {segments!r}, and the {owner.other}'s do not.{source}",
            "Strip that segment, and only as a whole segment." if old else "Put it before the checkpoint's names.",
        )
    return (
        "extra segment" if old else "missing segment",
        f"The {owner}'s names have {segments!r} in them, and the {owner.other}'s do not.{source}",
        "Take that segment out." if old else "Put that segment in.",
    )


def nested_in_error(case: Case) -> None:
    """load_state_dict was given a whole training checkpoint, so its error shows only the top-level keys."""
    if not case.from_error:
        return
    extra, missing = case.extra(), case.missing()
    if not missing or not extra or any("." in name for name in extra):
        return
    if set(extra) == {"state", "param_groups"}:
        evidence = "The checkpoint's only keys are state and param_groups, which are those of an optimiser."
        advice = "This holds none of the model's weights. Load the file, or the key, that model.state_dict() went to."
        case.close("optimiser's state, not the model's", "data_missing", [*extra, *missing], evidence, advice)
        return
    containers = [name for name in extra if BARE_CONTAINER.fullmatch(name) and not is_training_state(name)]
    others = [name for name in extra if not is_training_state(name) and name not in NO_WEIGHTS]
    is_sure = bool(containers) or len(others) < len(extra)
    if not (containers or others) or not (is_sure or len(missing) >= 2 * len(extra)) or case.mismatched():
        return
    inner = min(containers or others, key=is_side_copy)
    evidence = f"The unexpected keys ({some(extra)}) are those of a training checkpoint, and none names a weight."
    also = ""
    if not containers and (len(others) > 1 or not is_sure):
        also = "The weights may lie under another of these keys. wb.open on the file shows what each holds."
    case.close("nested", "convert", [*extra, *missing], evidence, f"Load checkpoint[{inner!r}] instead.", also)
