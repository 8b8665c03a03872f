"""Tensors that are not weights of the model, and weights whose values are lost."""

import re

from workbench.core.checkpoint import Checkpoint, StaleIndex
from workbench.core.text import plural, some
from workbench.diagnosis.case import Case
from workbench.diagnosis.kinds import by_kind
from workbench.diagnosis.records import Side
from workbench.models.parts import (
    AVERAGED_COPY,
    CAUSAL_MASK,
    DERIVED_BUFFER,
    FOLDED_WEIGHT,
    GRAPH_CONSTANT,
    OPTIMISER,
    is_side_copy,
    is_training_state,
)


def lost(case: Case) -> None:
    found = case.found
    reasons = dict(found.absent)
    if found.damage:
        reasons |= {found.listing.names[row]: why for row, why in found.listing.unreadable.items()}
    if names := [name for name in case.have if case.stored_name(name) in reasons] if reasons else []:
        evidence = f"The values cannot be read: {reasons[case.stored_name(names[0]) or '']}."
        advice = "Fetch or copy the checkpoint again. store.check() says which files are affected."
        stale = next((finding for finding in found.findings if isinstance(finding, StaleIndex)), None)
        if stale:
            case.close("stale index", "convert", names, stale.message, "No tensor need be fetched again.")
        else:
            case.close("lost values", "data_missing", names, evidence, advice)


def graph_constants(case: Case) -> None:
    if names := case.extra(GRAPH_CONSTANT.search):
        evidence = "These are constants of an exported graph, such as shapes and scalars, and not a module's weights."
        case.edit(case.close("graph constant", "harmless", names, evidence, "Leave them out."), "drop", names)


def unnamed_by_export(case: Case) -> None:
    """torch's exporter numbers the weights that it transposes, reorders or folds a BatchNorm into."""
    if not (names := case.extra(FOLDED_WEIGHT.search)) or not case.missing():
        return
    evidence = (
        f"The ONNX export left {plural(len(names), 'weight')} with a number for a name, such as {names[0]}. It "
        "does so where it transposes a Linear's matrix, or folds a BatchNorm into its convolution."
    )
    advice = "Use the checkpoint that it was exported from, or export again with do_constant_folding=False."
    case.close("unnamed by export", "unknown", [*names, *case.missing()], evidence, advice)


def buffers(case: Case) -> None:
    for owner in Side:
        shapes = case.shapes(owner)
        names = case.only_in(owner, DERIVED_BUFFER.search)
        for name in case.only_in(owner, CAUSAL_MASK.search):
            if (shape := shapes[name]) is None or len(shape) == 4:  # else it is a true bias
                names.append(name)
        if not names:
            continue
        ends = some(dict.fromkeys(".".join(kind.split(".")[-2:]) for kind in by_kind(names)), 3)
        evidence = f"Only the {owner} lists {ends}: indexes, masks or counters that a model works out, not learns."
        if owner is Side.CHECKPOINT:
            cause = case.close("buffer", "harmless", names, evidence, "Nothing is lost by leaving them out.")
            case.edit(cause, "drop", names)
        else:
            advice = "The model keeps its own. Load with strict=False if these are all that is missing."
            case.close("buffer", "harmless", names, evidence, advice)


def ignored_by_the_model(case: Case) -> None:
    """transformers models list the saved tensors that they do not use."""
    listed = getattr(case.expected.model, "_keys_to_ignore_on_load_unexpected", None)
    if listed and case.expected.pretrained:
        # Only from the start of a segment: GPT-2's "attn.bias" would match c_attn.bias too.
        search = re.compile("|".join(rf"(?<![^.])(?:{pattern})" for pattern in listed)).search
        if names := [name for name in case.extra() if search(name)]:
            evidence = f"{type(case.expected.model).__name__} lists these among the saved tensors that it does not use."
            cause = case.close("unused by the model", "harmless", names, evidence, "Nothing to do.")
            case.edit(cause, "drop", names)


def second_copy(case: Case) -> None:
    """The model's tensors once more, under a prefix."""
    copies: dict[str, list[str]] = {}
    extra = case.extra() if not case.from_error else []
    for names in by_kind(extra).values():
        cuts = [match.end() for match in re.finditer("[./]", names[0])]
        if cut := next((at for at in cuts if names[0][at:] in case.want and names[0][at:] in case.have), None):
            copies.setdefault(names[0][:cut], []).extend(names)
    for prefix, names in copies.items():
        evidence = f"Under {prefix!r} the checkpoint holds {plural(len(names), 'tensor')} of the model once more."
        if is_side_copy(prefix):
            advice = f'They are averaged weights or training state. To use them, diagnose store.select("{prefix}*").'
            case.edit(case.close("second copy", "harmless", names, evidence, advice), "drop", names)
        elif 2 * len(names) > len(case.want):
            case.close(
                "second copy",
                "unknown",
                names,
                evidence,
                "Find out which copy was trained, and keep that one.",
                "Merging a wrapped model's state dict into a fresh one does this, and leaves the random weights under "
                "the plain names. wb.diff on the two copies settles whether they differ.",
            )


def averaged_copy(case: Case) -> None:
    """Known by name alone where the model lacks nothing, as in an error or with the dots taken out of the names."""
    if not case.missing() and (names := case.extra(lambda kind: AVERAGED_COPY.match(kind.removeprefix("model_")))):
        evidence = f"{some(names, 2)}: a running average of the weights, which training keeps beside them."
        case.edit(case.close("second copy", "harmless", names, evidence, "The model does not need it."), "drop", names)


def training_state(case: Case) -> None:
    if names := case.extra(is_training_state):
        roots = some(dict.fromkeys(re.split("[./]", kind)[0] for kind in by_kind(names)), 4)
        advice = "It is needed only to resume training."
        case.edit(
            case.close("training state", "harmless", names, f"{roots} is no part of a model.", advice), "drop", names
        )


def no_optimiser_state(case: Case) -> None:
    """The model is given as a training checkpoint, such as a whole Keras model."""
    given = case.expected.tensors
    if not isinstance(given, Checkpoint) or given.format == "torch module":
        return
    if names := case.missing(OPTIMISER.search):
        evidence = f"The checkpoint lacks the model's optimiser state, or names it otherwise: {some(names, 2)}."
        advice = "It is needed only to resume training. To diagnose the weights alone, drop() it from the model."
        case.close("no optimiser state", "data_missing", names, evidence, advice)


def empty_markers(case: Case) -> None:
    if names := [name for name in case.extra() if 0 in (case.have[name] or ())]:
        evidence = "An empty tensor is legal, and marks something by its name or dtype alone. It is no sign of ZeRO-3."
        case.edit(case.close("empty marker", "harmless", names, evidence, "It holds no values."), "drop", names)
