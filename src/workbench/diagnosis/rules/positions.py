"""Tensors that are sized by the length of a sequence, the grid of an image or a window of attention."""

from math import isqrt

from workbench.diagnosis import flow, settings
from workbench.diagnosis.case import Case
from workbench.diagnosis.records import Change, Sizes
from workbench.diagnosis.rules.regrouping import on_axis
from workbench.models import hints, meanings
from workbench.models.config import POSITIONS_KEYS
from workbench.models.parts import CAUSAL_MASK, DERIVED_BUFFER, Tower, tower_of

_CLASS_TOKENS = (0, 1, 2, 5)
_BEIT_ROWS = 3  # from the class token, to it, and between it and itself
_PATCH_GRID, _POSITION_TABLE, _WINDOW = CAUSES = ("patch grid", "position table", "attention window")


def _rows_outside_grid(sizes: Sizes, options: tuple[int, ...]) -> int | None:
    """How many rows must be set aside for both sizes to be square."""
    return next((n for n in options if all(size > n and isqrt(size - n) ** 2 == size - n for size in sizes)), None)


def attention_window(case: Case) -> None:
    """A window of w × w patches has a bias for each of (2w − 1)² offsets."""
    for change in case.changes(meanings.RELATIVE_BIAS.search):
        extra = _rows_outside_grid(change.sizes, (0, _BEIT_ROWS))
        if change.axis != 0 or extra is None or "table" not in change.kind:
            continue
        windows = Sizes(*((isqrt(size - extra) + 1) // 2 for size in change.sizes))
        plus = f" + {extra}" if extra else ""
        evidence = (
            f"{change.ours:,} = (2 × {windows.ours} − 1)²{plus}: the checkpoint attends within {windows.ours} × "
            f"{windows.ours} patches, and the model within {windows.theirs} × {windows.theirs}."
        )
        otherwise = "Build the model with the window and image size that the checkpoint was trained with."
        advice = settings.advice_for(case, change.names[0], ("window_size",), windows, otherwise)
        if extra:  # these rows come last, where `interpolate` cannot set them aside
            case.explain(_WINDOW, [change], evidence, advice)
        else:
            advice += f" Or resample the table{settings.with_allow(case, 'interpolate')}, and fine-tune."
            cause = case.explain(_WINDOW, [change], evidence, advice)
            case.edit(cause, "interpolate", change.names, change.theirs, needs="interpolate")


def _takes_images(case: Case, kind: str) -> bool:
    if tower_of(kind) is Tower.VISION or hints.is_about_patches(kind):
        return True
    return any("patch" in other or "cls_token" in other for other in case.wanted_kinds)


def positions(case: Case) -> None:
    for change in case.changes(hints.is_position_table):
        rank = len(change.shape)
        if rank not in (2, 3) or change.axis == rank - 1 or flow.bias_of(change.names[0]) in case.want:
            continue
        class_tokens = None if hints.is_about_text(change.kind) else _rows_outside_grid(change.sizes, _CLASS_TOKENS)
        if class_tokens is not None and (class_tokens == 1 or _takes_images(case, change.kind)):
            _patch_grid(case, change, class_tokens)
        else:
            _position_table(case, change, might_be_grid=class_tokens is not None)
    _unflattened_grids(case)


def _unflattened_grids(case: Case) -> None:
    """Some models, such as SAM, keep the grid's rows and columns as two axes."""
    changes = [change for change in case.changes(hints.is_position_table) if len(change.shape) == 4]
    for kind in dict.fromkeys(change.kind for change in changes):
        axes = [change for change in changes if change.kind == kind and change.shape.count(change.theirs) == 2]
        if len(axes) == 2:
            ours, theirs = axes[0].sizes
            evidence = f"The checkpoint has a grid of {ours} × {ours} patches, and the model {theirs} × {theirs}."
            advice = "Build the model with the image size and patch size that the checkpoint was trained with."
            case.explain(_PATCH_GRID, axes, evidence, advice)


def _as_grid(size: int, class_tokens: int) -> str:
    side = isqrt(size - class_tokens)
    return f"{size:,} = {class_tokens} + {side} × {side}" if class_tokens else f"{size:,} = {side} × {side}"


def _patch_grid(case: Case, change: Change, class_tokens: int) -> None:
    ours, theirs = (_as_grid(size, class_tokens) for size in change.sizes)
    evidence = f"{ours} in the checkpoint and {theirs} in the model: the image size or patch size differs."
    if class_tokens == 1:
        evidence += " The first row is the class token's."
    elif class_tokens > 1:
        evidence += f" The first {class_tokens} rows, for class tokens, lie outside the grid."
    advice = "Keep the sizes that it was trained with; or interpolate the grid"
    advice += f"{settings.with_allow(case, 'interpolate')}, and fine-tune."
    cause = case.report(_PATCH_GRID, "convert", case.settle([change]), evidence, advice)
    options = on_axis(change.axis) | ({"keep": class_tokens} if class_tokens else {})
    case.edit(cause, "interpolate", change.names, change.theirs, needs="interpolate", **options)


def _position_table(case: Case, change: Change, might_be_grid: bool) -> None:
    ours, theirs = change.sizes
    choice = "crop" if ours > theirs else "interpolate"
    evidence = f"The checkpoint has {ours:,} positions; the model was built for {theirs:,}."
    otherwise = f"Build the model for {ours:,} positions."
    advice = settings.advice_for(case, change.names[0], POSITIONS_KEYS, change.sizes, otherwise)
    also = ""
    if might_be_grid and case.from_error:
        also = "Both sizes are squares, so it may be a grid of image patches. What the model takes as input settles it."
    cause = case.explain(
        _POSITION_TABLE, [change], evidence, f"{advice} Or {choice} the table{settings.with_allow(case, choice)}.", also
    )
    options = on_axis(change.axis)
    if ours > theirs:
        case.edit(cause, "resize", change.names, theirs, needs=choice, **options)
        return
    if ours > 2 and ours % 64 == theirs % 64 == 2:  # RoBERTa and BART start at 2
        options["keep"] = 2
    case.edit(cause, "interpolate", change.names, theirs, needs=choice, grid=False, **options)


def masks_and_indexes(case: Case) -> None:
    """They follow a position table where there is one. With rotary positions, they are all that shows the length."""
    changes = [
        change
        for change in case.changes(hints.is_sized_by_positions)
        if not ("rel_pos_" in change.kind and change.axis == 1)  # that axis is the size of a head
    ]
    if not changes:
        return
    if earlier := case.causes_named(*CAUSES):
        case.add_to(earlier[0], case.settle(changes))
        return
    evidence = f"These are sized by the length of a sequence, an image or a window: {changes[0].sizes}."
    advice = "Build the model for the length or size that the checkpoint was trained with."
    if all(DERIVED_BUFFER.search(change.kind) or CAUSAL_MASK.search(change.kind) for change in changes):
        advice += " They are not learned, so you can also drop them and load with strict=False."
    case.explain("sequence or window size", changes, evidence, advice)
