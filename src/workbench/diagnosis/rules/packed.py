"""Packed quantisation on one side only."""

import re
from math import prod

from workbench.core.errors import WorkbenchError
from workbench.core.text import shape_text, some
from workbench.core.tiles import Shape
from workbench.diagnosis import flow
from workbench.diagnosis.case import Case
from workbench.diagnosis.kinds import by_kind
from workbench.diagnosis.records import NEVER, Edit, Item, Side, Verdict
from workbench.models import hints
from workbench.models.config import QUANTISATION_KEYS
from workbench.models.hints import module_of
from workbench.models.roles import Role, role_of
from workbench.quantised import dequantize, detect

_CAUSE = "packed quantisation"
_STATE = re.compile(
    r"(?:\.weight)?\.(qweight|qzeros|scales|biases|g_idx|absmax|quant_map|nested_absmax|nested_quant_map|SCB"
    r"|quant_state\.\w+|weight_(?:packed|scale|scale_inv|shape|zero_point|format|global_scale)|scale_weight|input_scale)$"
)
_SURE_STATE = re.compile(r"qweight|absmax|quant_state|SCB|weight_packed|weight_scale|scale_weight|scales")
_SCALES = re.compile(r"\.(scales|biases|qzeros)$")
_BITS = (2, 3, 4, 6, 8)
_CODES = re.compile(r"\.qweight$")
_ADVICE = {  # by the side that is quantised
    Side.CHECKPOINT: (
        "Load it with the library that quantised it, or dequantise it with its stored scales. Do not reshape it."
    ),
    Side.MODEL: "Load the weights into an ordinary model, and quantise that.",
}


def packed_checkpoint(case: Case) -> None:
    if case.from_error or not (packing := detect(case.found)):
        return
    listing = case.found.listing
    auxiliary = listing.names[packing.is_auxiliary].tolist()
    wanted = {kind.rpartition(".")[2] for kind in case.wanted_kinds}
    if not auxiliary or {name.rpartition(".")[2] for name in auxiliary} <= wanted:
        return  # the model is packed too
    declared = any(map(case.expected.config.get, QUANTISATION_KEYS))
    verdict: Verdict = "harmless" if declared and case.expected.pretrained else "fix_config"
    advice = (
        "Nothing to do: the config declares it, and the loader acts on it."
        if verdict == "harmless"
        else _ADVICE[Side.CHECKPOINT]
    )
    codes = {  # the weight that each tensor of codes stands for
        listing.names[row]: prefix + group.layout.weight
        for group in packing.found
        for row, prefix in zip(group.rows, group.prefixes, strict=True)
    }
    evidence = f"The checkpoint is quantised as {packing.scheme}, with scales beside the codes."
    if packing.problem or not codes:
        modules = {module_of(_STATE.sub(".weight", name)) for name in auxiliary}
        names = [name for name in (*case.extra(), *case.missing(), *case.mismatched()) if module_of(name) in modules]
        case.close(_CAUSE, verdict, [*auxiliary, *names], f"{evidence} {packing.problem}", advice)
        return
    stored, weight = next(iter(codes.items()))
    stored_shape, true_shape = shape_text(listing[stored].shape), shape_text(packing.modules[weight])
    evidence += f" {listing[stored].dtype} {stored_shape} holds a weight of {true_shape}."
    refusal = "" if verdict == "harmless" else _why_not_dequantised(case)
    needs = NEVER if refusal or verdict == "harmless" else ""
    edit = Edit("dequantize", [Item(taken=(*codes, *auxiliary), given=tuple(codes.values()))], needs=needs)
    case.apply(case.report(_CAUSE, verdict, (), evidence + refusal, advice), edit, packing.modules)


def _why_not_dequantised(case: Case) -> str:
    try:
        dequantize(case.found, None)  # lazy, so this only checks
    except WorkbenchError as error:
        return f" {error}"
    return ""


def packed_names(case: Case) -> None:
    """The same from names alone, as in an error, and on either side."""
    for owner in Side:
        names = case.only_in(owner, _STATE.search)
        ends = sorted({match[1] for kind in by_kind(names) if (match := _STATE.search(kind))})
        other_side = case.shapes(owner.other)
        weights = {_STATE.sub(".weight", name) for name in names}
        if any(map(_SURE_STATE.match, ends)) and (case.from_error or any(name in other_side for name in weights)):
            unfit = [name for name in weights if case.have.get(name, ()) != case.want.get(name, ())]
            if ends == ["scales"] and not unfit:
                continue
            _report_packed_names(case, owner, [*names, *sorted(unfit)], ends, weights)


def _report_packed_names(case: Case, owner: Side, names: list[str], ends: list[str], weights: set[str]) -> None:
    layers = some(sorted(by_kind(map(module_of, weights))), 3)
    evidence = f"Only the {owner} has {some(ends)} in {layers}, so only it has those layers quantised."
    advice = _ADVICE[owner]
    # An error does not list the quantised layers that fit, but would list the blocks' if they did not.
    is_only_ends = case.from_error and all(hints.is_lm_head(name) or hints.is_token_table(name) for name in weights)
    if is_only_ends or any(map(_STATE.search, by_kind(case.shapes(owner.other)))):
        evidence += " The two sides disagree on which layers to quantise, as versions of one library may."
        state = "unquantised" if owner is Side.MODEL else "quantised"
        advice = f"Build the model with {layers} {state}, or quantise the original weights again with this version."
    case.close(_CAUSE, "fix_config", names, evidence, advice)


def packed_words(case: Case) -> None:
    """MLX and others pack the codes of each row into 32-bit words, and keep the name `weight`."""
    changes = case.changes()
    if not changes or any(len(change.shape) != 2 or change.axis != 1 for change in changes):
        return
    first = changes[0]
    words, values = sorted(first.sizes)
    bits, remainder = divmod(32 * words, values)
    is_language_model = all(role_of(change.kind) for change in changes)
    if remainder or bits not in _BITS or not is_language_model:
        return
    if case.framework != "mlx" and all(role_of(c.kind) in (Role.ATTENTION_OUTPUT, Role.DOWN) for c in changes):
        return  # tensor parallelism cuts just these along that axis
    # A layer that reads another width would have other outputs too, if it is a query, or a norm before it.
    is_telling = case.framework == "mlx" or (bits <= 4 and not all(hints.is_key_or_value(c.kind) for c in changes))
    if is_telling and all(flow.in_same_ratio(change.sizes, first.sizes) for change in changes):
        owner = Side.CHECKPOINT if first.ours == words else Side.MODEL
        evidence = f"{words:,} = {values:,} × {bits} / 32: the {owner} packs {bits}-bit codes into 32-bit words."
        also = "Both may be quantised, to different bits; or the model has another width. The saved config settles it."
        case.explain(_CAUSE, changes, evidence, _ADVICE[owner], also)


def other_packing(case: Case) -> None:
    """Both sides are quantised. The group size sets the number of scales, and the bits the number of packed words."""
    changes = case.changes()
    scales, codes = case.changes(lambda kind: kind.endswith(".scales")), case.changes(_CODES.search)
    beside = case.changes(_SCALES.search)
    if len(codes) + len(beside) < len(changes) or bool(scales) == bool(codes):
        return  # the layers themselves have other sizes
    if scales:
        evidence = f"The codes fit, but the scales are for another number of groups: {scales[0].sizes}."
        case.explain("quantisation group size", beside, evidence, "Build the model with the checkpoint's group size.")
    else:
        evidence = f"The scales fit, but the codes are packed into another number of words: {codes[0].sizes}."
        also = "Another library, such as AWQ beside GPTQ, packs along the other axis. The saved config settles it."
        case.explain("quantisation bits", changes, evidence, "Build the model with the checkpoint's bits.", also)


def scales_by_group(case: Case) -> None:
    """One side has a scale for each row, and the other one for each group of values in a row."""
    pairs = {name: sorted(shapes, key=len) for name, shapes in case.mismatched().items() if _SCALES.search(name)}
    names = [
        name for name, (rows, groups) in pairs.items() if len(groups) == 2 and groups[:1] == rows and groups[1] > 1
    ]
    if names:
        owner = Side.CHECKPOINT if len(case.mismatched()[names[0]][0]) == 2 else Side.MODEL
        evidence = f"The {owner} has a scale for each group of values in a row, and the {owner.other} one for each row."
        advice = "Build the model with the group size that the checkpoint was quantised with."
        case.close("quantisation group size", "fix_config", names, evidence, advice)


def packed_shapes(case: Case) -> None:
    """bitsandbytes keeps two 4-bit values a byte, in one column."""
    found: dict[Side, list[str]] = {}
    for name, (ours, theirs) in case.mismatched().items():
        if _is_packed_column(ours, theirs):
            found.setdefault(Side.CHECKPOINT, []).append(name)
        elif _is_packed_column(theirs, ours):
            found.setdefault(Side.MODEL, []).append(name)
    for owner, names in found.items():
        plain = case.shapes(owner.other)[names[0]] or ()
        evidence = (
            f"{(prod(plain) + 1) // 2:,} = {plain[0]:,} × {plain[1]:,} / 2: the {owner} "
            "keeps two 4-bit values in each byte of one column, as bitsandbytes does."
        )
        case.close(_CAUSE, "fix_config", names, evidence, _ADVICE[owner])


def _is_packed_column(packed: Shape, plain: Shape) -> bool:
    return len(plain) == 2 and packed == ((prod(plain) + 1) // 2, 1) and packed[0] > plain[0]
