"""LoRA and other adapters: on one side only, or of another rank."""

import re

from workbench.analysis.diagnosis.case import Case, Change
from workbench.convert.name_words import ADAPTER
from workbench.core.text import plural

_DOWN = re.compile(r"(?<![^./])(lora_(embedding_)?A|lora_down|lora[._]down|lora_a)(?![^./])")
_UP = re.compile(r"(?<![^./])(lora_(embedding_)?B|lora_up|lora[._]up|lora_b)(?![^./])")


def _holds_only_adapter(case: Case) -> bool:
    kinds = case.by_kind(case.have)
    in_blocks = [kind for kind in kinds if "*" in kind] or list(kinds)
    return not case.partial and bool(kinds) and all(map(ADAPTER.search, in_blocks))


def unmerged_adapter(case: Case) -> None:
    extra, missing = case.extra(ADAPTER), case.missing(ADAPTER)
    if extra and not any(map(ADAPTER.search, case.wanted_kinds)):
        alone = _holds_only_adapter(case)
        case.close(
            "unmerged adapter",
            "convert",
            [*extra, *(case.missing() if alone else ())],
            f"The checkpoint holds {'only ' * alone}an adapter's {plural(len(extra), 'tensor')}"
            f"{'' if alone else ' beside its weights'}, and the model has no place for them.",
            "Wrap the model with the same adapter config, or merge the adapter into its base weights, with PEFT's "
            "merge_and_unload or wb.lora.open(adapter).merge(base). Dropping these tensors loses the training.",
        )
    elif missing and not case.like(case.have, ADAPTER):
        case.close(
            "adapter not saved",
            "data_missing",
            missing,
            "The model has an adapter, and the checkpoint has none.",
            "To start a new adapter, load the checkpoint before wrapping the model. To resume one, load its own file.",
        )
    elif extra or missing:
        case.close(
            "adapter targets",
            "fix_config",
            [*extra, *missing],
            f"{plural(len(extra), 'adapter tensor')} of the checkpoint and {len(missing):,} of the model are unpaired.",
            "Build the adapter from the adapter_config.json that was saved with it.",
            "The base model may be wrapped differently, or the file may be incomplete. Its target_modules settles it.",
        )


def adapter_alone(case: Case) -> None:
    if (missing := case.missing()) and _holds_only_adapter(case) and any(name in case.want for name in case.have):
        case.close(
            "base weights not included",
            "harmless",
            missing,
            "The checkpoint is an adapter, and an adapter is saved without its base model.",
            "Load the base weights first, and then the adapter with PEFT.",
        )


def rank(case: Case) -> None:
    groups: dict[tuple[int, int], list[Change]] = {}
    for pattern, axis in (_DOWN, 0), (_UP, 1):
        for change in case.changes(pattern):
            # MLX stores both halves the other way round.
            if change.axis == (1 - axis if re.search(r"\.lora_[ab]$", change.kind) else axis):
                groups.setdefault(change.sizes, []).append(change)
    for (ours, theirs), changes in groups.items():
        case.report(
            "LoRA rank",
            "fix_config",
            case.settle(changes),
            f"The checkpoint's pairs have rank {ours:,}; the adapter was built with r = {theirs:,}.",
            f"Set r to {ours} in adapter_config.json, and check lora_alpha too, since the scale is alpha / r.",
        )
