"""LoRA and other adapters: on one side only, or of another rank."""

from workbench.core.text import plural
from workbench.diagnosis.case import Case
from workbench.diagnosis.kinds import by_kind, fold, like
from workbench.diagnosis.records import by_sizes
from workbench.models import lora_names
from workbench.models.parts import ADAPTER


def adapter_name(case: Case) -> None:
    """Known by name alone, since the rank may differ too."""
    extra, claims = set(case.extra(ADAPTER.search)), dict[str, list[str]]()
    for name in case.missing(ADAPTER.search) if extra else ():
        claims.setdefault(lora_names.as_peft_saves(name), []).append(name)
    if moves := {saved: names[0] for saved, names in claims.items() if saved in extra and len(names) == 1}:
        evidence = "PEFT leaves the adapter's name, such as 'default', out of the names that it saves."
        advice = "Load it with load_adapter or set_peft_model_state_dict, or put that segment in."
        case.rename(case.report("missing segment", "convert", (), evidence, advice), moves)


def _holds_only_adapter(case: Case) -> bool:
    kinds = by_kind(case.have)
    in_blocks = [kind for kind in kinds if "*" in kind] or list(kinds)
    # An error shows that the base is absent only by listing it as missing.
    return (
        (not case.from_error or any("base_layer" in name for name in case.missing()))
        and bool(kinds)
        and all(map(ADAPTER.search, in_blocks))
    )


def unmerged_adapter(case: Case) -> None:
    extra, missing = case.extra(ADAPTER.search), case.missing(ADAPTER.search)
    if extra and not any(map(ADAPTER.search, case.wanted_kinds)):
        alone = _holds_only_adapter(case)
        tensors = plural(len(extra), "tensor")
        held = f"only an adapter's {tensors}" if alone else f"an adapter's {tensors} beside its weights"
        case.close(
            "unmerged adapter",
            "convert",
            [*extra, *case.missing()] if alone else extra,
            f"The checkpoint holds {held}, and the model has no place for them.",
            "Wrap the model with the same adapter config, or merge the adapter into its base weights, with PEFT's "
            "merge_and_unload or wb.lora.open(adapter).merge(base). Dropping these tensors loses the training.",
        )
    elif missing and not like(case.have, ADAPTER.search):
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


def merged_linear(case: Case) -> None:
    """peft before 0.3 adapted some parts of a fused layer, q and v say, with one A and a grouped convolution for B."""
    mismatched = case.mismatched()
    ups = [
        name
        for name, (ours, theirs) in mismatched.items()
        if lora_names.UP.search(name) and (ours[2:], len(theirs)) == ((1,), 2)
    ]
    if not ups:
        return
    downs = [down for name in ups if (down := lora_names.peft_down_for(name)) in mismatched]
    case.close(
        "adapter of an old peft",
        "fix_config",
        dict.fromkeys([*ups, *downs]),
        "Each B has a third axis, as in the MergedLinear (enable_lora) of loralib and early peft. That adapts only "
        "some parts of a fused layer, and its A has r rows for each, so the rank is not at fault.",
        "Load it with the version that saved it and merge it there, or train it again.",
    )


def rank(case: Case) -> None:
    ranks = [
        change
        for pattern, axis in ((lora_names.DOWN, 0), (lora_names.UP, 1))
        for change in case.changes(pattern.search)
        if change.axis == (1 - axis if lora_names.is_stored_transposed(change.kind) else axis)
    ]
    for (ours, theirs), changes in by_sizes(ranks).items():
        case.report(
            "LoRA rank",
            "fix_config",
            case.settle(changes),
            f"The checkpoint's pairs have rank {ours:,}; the adapter was built with r = {theirs:,}.",
            f"Set r to {ours} in adapter_config.json, and check lora_alpha too, since the scale is alpha / r.",
        )


def other_base(case: Case) -> None:
    """With the rank settled, what differs in an adapter alone is the size of the layers that it adapts."""
    changes = case.changes()
    if not changes or not all(
        lora_names.DOWN.search(change.kind) or lora_names.UP.search(change.kind) for change in changes
    ):
        return
    sizes = "; ".join(f"{ours:,} against {theirs:,}" for ours, theirs in sorted({c.sizes for c in changes})[:3])
    cause = case.report(
        "another base model",
        "fix_config",
        case.settle(changes),
        f"The adapter was trained on layers of other sizes than the model's: {sizes}.",
        "Load the base model that base_model_name_or_path names in adapter_config.json.",
        "It may be one rank's slice of an adapter for this model. That same setting settles it.",
    )
    for unpaired in case.causes_named("adapter targets"):
        kinds = {fold(row.label) for row in unpaired.rows}
        if kinds <= {fold(row.label) for row in cause.rows}:  # another depth
            case.add_to(cause, [row.now for row in unpaired.rows if row.now])
            case.withdraw(unpaired)
