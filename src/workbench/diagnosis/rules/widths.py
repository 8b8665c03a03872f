"""Widths inside a network. A setting is named only if it would leave alone every tensor that fits."""

import re
from collections.abc import Sequence

from workbench.core.text import some
from workbench.diagnosis import flow, settings
from workbench.diagnosis.case import Case
from workbench.diagnosis.flow import Flow
from workbench.diagnosis.kinds import of_kinds
from workbench.diagnosis.records import Change, Sizes, by_sizes
from workbench.models import hints, layer_names, meanings
from workbench.models.config import ANY_MLP_KEYS, EXPERT_WIDTH_KEYS, HIDDEN_KEYS
from workbench.models.hints import module_of
from workbench.models.roles import Role, role_of

_MOST_WIDTHS = 64  # that are tried as one setting's, since each costs a pass over the changes
_MOST_SIZES = 200
_ROUNDING = 0.2  # channel counts are rounded to a multiple of 8, so one multiplier gives slightly different ratios


def countless_sizes(case: Case) -> None:
    """No few settings explain these, and trying each size in turn would take time that grows with their square."""
    changes = case.changes()
    if len(sizes := by_sizes(changes)) > _MOST_SIZES:
        evidence = f"The tensors differ in {len(sizes):,} ways, such as {some(sizes, 3)}."
        advice = "Build the model from the widths that were saved with the checkpoint, layer by layer."
        also = "Pruning gives each layer a width of its own; so does another architecture under the same names."
        case.explain("layer widths", changes, evidence, advice, also)


def _is_in_transformer(kind: str) -> bool:
    return hints.is_attention(kind) or (hints.is_mlp(kind) and hints.is_in_block(kind))


def _is_block_norm(kind: str) -> bool:
    return hints.is_norm(kind) and not meanings.HEAD_NORM.search(kind) and not re.search(r"bn|batch", kind)


def _is_hidden_axis(change: Change) -> bool:
    """Whether this axis of a block's matrix, stored as (out, in), is as long as the model is wide."""
    if not change.kind.endswith(".weight") or ".c_" in change.kind or len(change.shape) != 2:
        return False  # Flax's kernels and GPT-2's c_attn, c_fc and c_proj are (in, out)
    role = role_of(change.kind)
    if change.axis == 0:
        return role in (Role.ATTENTION_OUTPUT, Role.DOWN)
    if role in (Role.KEY, Role.VALUE):
        return "self_attn" in change.kind  # cross-attention reads another network's width
    return role in (Role.QUERY, Role.QKV, Role.GATE, Role.UP, Role.GATE_UP)


def _is_table_width(case: Case, change: Change) -> bool:
    return hints.is_token_table(change.kind) and change.axis == 1 and flow.is_lookup(case, change)


def _shows_hidden_width(case: Case, change: Change) -> bool:
    if _is_table_width(case, change) or (len(change.shape) == 1 and _is_block_norm(change.kind)):
        return True
    return case.from_error and _is_hidden_axis(change)  # an excerpt may show no table or norm


def _spans_the_blocks(case: Case, changes: Sequence[Change]) -> bool:
    """Whether this size runs through the blocks, and is not the inner width of one of their parts."""
    in_blocks = [change for change in changes if _is_in_transformer(change.kind) or hints.is_in_block(change.kind)]
    has_table = any(_is_table_width(case, change) for change in changes)
    is_transformer = has_table or any(_is_in_transformer(change.kind) for change in changes)
    if not case.from_error:
        has_both_ends = flow.is_given_and_taken(changes)
        return bool(in_blocks) and is_transformer and has_both_ends and not _norms_fit_beside(case, in_blocks)
    if any(map(_is_hidden_axis, changes)):
        return True
    if not in_blocks:  # a loader may stop at the first tensor that does not fit
        is_sure_table = any(hints.is_sure_token_table(change.kind) for change in changes)
        return is_sure_table and all(hints.is_lm_head(c.kind) for c in flow.with_flow(case, changes, Flow.TAKES))
    is_in_one_part = any(all(test(c.kind) for c in changes) for test in (hints.is_mlp, hints.is_attention))
    return is_transformer and not is_in_one_part


def _norms_fit_beside(case: Case, changes: Sequence[Change]) -> bool:
    """Whether most norms fit in the blocks that these tensors lie in."""
    blocks = tuple({change.kind[: change.kind.find("*") + 1] for change in changes if "*" in change.kind})
    norms = of_kinds(case.wanted_kinds, lambda kind: kind.startswith(blocks) and _is_block_norm(kind))
    fitting = [name for name in norms if name in case.have and case.have[name] == case.want[name]]
    differing = [name for name in norms if name in case.mismatched()]
    return len(fitting) >= len(differing)


def _follows_hidden_width(case: Case, change: Change, width: Sizes, taken: set[Sizes]) -> bool:
    if not flow.in_same_ratio(change.sizes, width) or flow.flow_of(case, change) in (Flow.ROWS, Flow.WINDOW):
        return False
    if change.sizes == width or hints.is_attention(change.kind):
        return True
    if hints.is_mlp(change.kind) and settings.key_for(case, change.names[0], ANY_MLP_KEYS, change.sizes):
        return False  # the MLP has a setting of its own
    if hints.is_lm_head(change.kind):
        return False
    # Elsewhere it may be a count of classes or channels that is in that ratio by chance.
    return hints.is_in_block(change.kind) or (change.sizes in taken and not meanings.FIRST_LAYER.search(change.kind))


def hidden_width(case: Case) -> None:
    candidates = by_sizes(change for change in case.changes() if _shows_hidden_width(case, change))
    # A network of several stages has a multiple of its first stage's width in each, so the smallest comes first.
    for width in sorted(candidates)[:_MOST_WIDTHS]:
        changes = case.changes()
        taken = {change.sizes for change in flow.with_flow(case, changes, Flow.TAKES)}
        group = [change for change in changes if _follows_hidden_width(case, change, width, taken)]
        exact = [change for change in group if change.sizes == width]
        if not exact or not _spans_the_blocks(case, exact) or flow.fits_in_another_layer(case, exact):
            continue
        evidence = f"The checkpoint is {width.ours:,} wide; the model was built {width.theirs:,} wide."
        if others := sorted({change.sizes for change in group} - {width}):
            evidence += f" In the same ratio: {'; '.join(map(str, others[:3]))}."
        otherwise = f"Build the model {width.ours:,} wide, with the settings that the checkpoint was trained with."
        advice = settings.advice_for(case, candidates[width][0].names[0], HIDDEN_KEYS, width, otherwise)
        also = ""
        if case.from_error and not flow.is_given_and_taken(exact) and not any(hints.is_norm(c.kind) for c in exact):
            also = "Few tensors are listed. If the norms fit, it is rather a tensor-parallel slice or packed weights."
        case.explain("hidden width", group, evidence, advice, also).sizes = width


def _may_be_in_mlp(change: Change) -> bool:
    if hints.is_attention(change.kind) or len(change.shape) > 3:
        return False
    return hints.is_mlp(change.kind) or (hints.is_in_block(change.kind) and len(change.shape) < 3)


def mlp_width(case: Case) -> None:
    groups = by_sizes(filter(_may_be_in_mlp, case.changes()))
    in_attention = {change.sizes for change in case.changes(hints.is_attention)}
    has_attention = any(map(hints.is_attention, case.wanted_kinds)) if groups else False
    for width in sorted(groups)[:_MOST_WIDTHS]:
        if width not in groups:
            continue
        fused = [change for change in groups.get(width.times(2), ()) if hints.is_mlp(change.kind)]  # gate and up
        is_own_width = flow.is_given_and_taken(fused)
        group = groups[width] + ([] if is_own_width else fused)
        is_named = any(hints.is_mlp(change.kind) or layer_names.NUMBERED_LINEAR.search(change.kind) for change in group)
        is_in_block = any(hints.is_in_block(change.kind) for change in group)
        if not is_named or not (is_in_block or has_attention) or flow.fits_in_another_layer(case, group):
            continue
        is_excerpt = case.from_error and width not in in_attention and any(map(_is_mlp_axis, group))
        if not (flow.is_given_and_taken(group) or is_excerpt):
            continue
        if fused and not is_own_width:
            del groups[width.times(2)]
        _report_mlp_width(case, group, width)


def _is_mlp_axis(change: Change) -> bool:
    return role_of(change.kind) in (Role.GATE, Role.UP, Role.DOWN) and not _is_hidden_axis(change)


def _report_mlp_width(case: Case, changes: list[Change], width: Sizes) -> None:
    name, also = changes[0].names[0], ""
    keys: Sequence[str] = ANY_MLP_KEYS
    if "expert" in name and settings.stated(case, name, EXPERT_WIDTH_KEYS):
        keys = ("shared_expert_intermediate_size",) if "shared" in name else EXPERT_WIDTH_KEYS
    evidence = f"The checkpoint's MLP is {width.ours:,} wide; the model's was built {width.theirs:,} wide."
    advice = settings.advice_for(case, name, keys, width, f"Build the model with an MLP {width.ours:,} wide.")
    if width.theirs % width.ours == 0 and case.saved_setting(*ANY_MLP_KEYS) != width.ours:
        also = (
            f"It is exactly 1/{width.theirs // width.ours}, so it may be one rank's slice of a parallel MLP. The "
            "config saved with the weights settles it."
        )
    case.explain("MLP width", changes, evidence, advice, also)


def latent_size(case: Case) -> None:
    """A VAE's encoder gives a mean and a variance for each of the z features that its decoder takes."""
    groups = by_sizes(change for change in case.changes() if not _is_in_transformer(change.kind))
    for latent, single in groups.items():
        double = groups.get(latent.times(2), [])
        changes = single + double
        if not double or any(hints.is_norm(change.kind) for change in changes):
            continue
        takers = flow.with_flow(case, single, Flow.TAKES)
        givers = flow.with_flow(case, double, Flow.GIVES)
        # The 1 × 1 convolutions at the bottleneck take what they give. Any other layer that does makes it a width.
        inner = flow.with_flow(case, double, Flow.TAKES) + flow.with_flow(case, single, Flow.GIVES)
        if not takers or not givers or any("quant" not in change.kind for change in inner):
            continue
        evidence = (
            f"{2 * latent.ours:,} = 2 × {latent.ours:,} and {2 * latent.theirs:,} = 2 × {latent.theirs:,}: "
            f"{flow.modules_of(givers)[0]} gives a mean and a variance for each latent feature that "
            f"{flow.modules_of(takers)[-1]} takes. The checkpoint has {latent.ours:,}, and the model {latent.theirs:,}."
        )
        otherwise = f"Build it with a latent size of {latent.ours:,}, or pick the VAE that was made for this model."
        advice = settings.advice_for(case, takers[0].names[0], ("latent_channels", "z_channels"), latent, otherwise)
        also = ""
        if not any(meanings.LATENT_LAYER.search(change.kind) for change in changes):
            also = "A gated layer halves its features too. The model's code settles it."
        case.explain("latent size", changes, evidence, advice, also)


def inner_widths(case: Case) -> list[Sizes]:
    """The differing sizes that one layer gives, and that a norm or another layer takes."""
    changes = case.changes()
    takers = by_sizes(flow.with_flow(case, changes, Flow.TAKES))
    givers = by_sizes(flow.with_flow(case, changes, Flow.GIVES))
    normed = {change.sizes for change in changes if len(change.shape) == 1 and _is_inner_vector(change.kind)}
    widths = [sizes for sizes in givers if sizes in normed or _is_taken_later(case, givers[sizes], takers.get(sizes))]
    lone_takers = [sizes for sizes in takers if sizes not in givers][:_MOST_WIDTHS]
    for sizes in sorted(givers.keys() - widths):
        if any(hints.is_last_layer(c.kind) or meanings.outputs_of(c.kind) for c in givers[sizes]):
            continue
        following = [other for other in lone_takers if _follows(other, sizes)]
        is_followed = any(_is_taken_later(case, givers[sizes], takers[other]) for other in following)
        has_later_layer = any(_is_taken_later(case, givers[sizes], takers[other]) for other in lone_takers)
        if is_followed or (has_later_layer and any(flow.is_multiple(sizes, width) for width in widths[:_MOST_WIDTHS])):
            widths.append(sizes)
    if case.from_error:  # an excerpt may end between a layer and its norm
        widths += [sizes for sizes in normed - givers.keys() if len(normed) > 1 or sizes in takers]
    return sorted(widths)


def _is_inner_vector(kind: str) -> bool:
    return hints.is_norm(kind) or "running_" in kind


def _follows(sizes: Sizes, width: Sizes) -> bool:
    return flow.is_multiple(sizes, width) or flow.is_extension(sizes, width)


def _is_taken_later(case: Case, givers: Sequence[Change], takers: Sequence[Change] | None) -> bool:
    """An autoencoder's first layer takes as many features as its last gives, and that is the data's size."""
    if not takers:
        return False
    first_giver = min(case.place_in_model[name] for change in givers for name in change.names)
    last_taker = max(case.place_in_model[name] for change in takers for name in change.names)
    if len(givers) == len(takers) == 1 and first_giver == last_taker:
        return False  # one square matrix
    return last_taker >= first_giver


def layer_widths(case: Case) -> None:
    """In any network: the widths that no rule for one kind of model has named."""
    if not (widths := inner_widths(case)):
        return
    known, tried = set(widths), widths[:_MOST_WIDTHS]

    def belongs(change: Change) -> bool:
        role = flow.flow_of(case, change)
        if role in (Flow.ROWS, Flow.WINDOW):
            return False
        if change.sizes in known:
            return True
        if role is Flow.TAKES and not is_first_layer(case, change):  # after a flatten or a concatenation
            return len(widths) > 2 or any(_follows(change.sizes, width) for width in tried)
        is_inside = hints.is_in_block(change.kind) and not meanings.outputs_of(change.kind)
        return is_inside and any(flow.is_multiple(change.sizes, width) for width in tried)

    group = list(filter(belongs, case.changes()))
    if len(widths) == 1:
        _report_one_width(case, group, widths[0])
    else:
        _report_several_widths(case, group, widths)


def is_first_layer(case: Case, change: Change) -> bool:
    if meanings.FIRST_LAYER.search(change.kind) and len(change.names) == 1:
        return True
    first = next((name for name, shape in case.want.items() if shape and len(shape) > 1), "")
    return not case.from_error and module_of(change.names[0]) == module_of(first)


def _report_one_width(case: Case, changes: list[Change], width: Sizes) -> None:
    givers = [change for change in flow.with_flow(case, changes, Flow.GIVES) if change.sizes == width]
    takers = flow.with_flow(case, changes, Flow.TAKES)
    evidence = f"{some(flow.modules_of(givers or changes), 3)}: {width.ours:,} features in the checkpoint"
    evidence += f" and {width.theirs:,} in the model."
    if takers:
        evidence += f" The inputs of {some(flow.modules_of(takers), 3)} differ to match."
    if any(flow.is_lookup(case, change) for change in givers):
        name = "embedding width"
    elif any(meanings.MEAN_OR_VARIANCE.search(change.kind) for change in givers) and takers:
        name = "latent size"
    elif any(len(change.shape) > 2 for change in changes) or any(map(_is_in_transformer, case.wanted_kinds)):
        name = "layer width"  # a transformer's hidden width is that of its blocks
    else:
        name = "hidden width"
    otherwise = f"Build the model with {width.ours:,} features there."
    case.explain(name, changes, evidence, settings.advice_for(case, changes[0].names[0], (), width, otherwise))


def _report_several_widths(case: Case, changes: list[Change], widths: list[Sizes]) -> None:
    evidence = f"Layers give and take other numbers of features than the model's: {some(widths, 4)}."
    advice = "Build the model with the widths that the checkpoint was trained with."
    ratios = [width.ours / width.theirs for width in widths]
    if max(ratios) / min(ratios) < 1 + _ROUNDING:
        about = "" if max(ratios) == min(ratios) else "about "
        evidence += f" Each is {about}{ratios[-1]:.3g} × the model's, so one setting would move them all."
        advice = "Build the size of this model that the checkpoint was trained as, or give it that base width."
    case.explain("layer widths", changes, evidence, advice)
