"""One kind of layer built with other options: its inputs, its kernel, its recurrence or its parametrisation."""

import re
from typing import NamedTuple

from workbench.core.text import plural, some
from workbench.core.tiles import Shape
from workbench.diagnosis import flow
from workbench.diagnosis.case import Case
from workbench.diagnosis.flow import Flow
from workbench.diagnosis.kinds import like
from workbench.diagnosis.records import Side, Sizes
from workbench.models.hints import module_of
from workbench.models.layer_names import (
    FIRST_IN_RESIDUAL_BLOCK,
    IN_RESIDUAL_STAGE,
    NEWER_WEIGHT_NORM,
    PARAMETRISED,
    RECURRENT,
    RECURRENT_CELLS,
    T5_GATED_MLP,
)

_OPTIONAL = (
    (
        re.compile(r"(?<![^.])running_(mean|var)$"),
        "running statistics",
        "Use the kind of norm that the checkpoint was trained with. Only BatchNorm and InstanceNorm track these.",
    ),
    (
        re.compile(r"(?<![^.])[qk]_(layer_?)?norm\."),
        "q and k norms",
        "Use the architecture that the checkpoint was trained as: Qwen3 and Gemma 3 have them, Qwen2 and Llama do not.",
    ),
)


def _sides(case: Case, pattern: re.Pattern[str]) -> dict[Side, list[str]]:
    """Each side that has such tensors left over, with their names."""
    return {side: names for side in Side if (names := case.only_in(side, pattern.search))}


def weight_norm_names(case: Case) -> None:
    spellings = [*NEWER_WEIGHT_NORM.items(), *(pair[::-1] for pair in NEWER_WEIGHT_NORM.items())]
    missing = set(case.missing(PARAMETRISED.search))
    moves = {
        name: to
        for name in (case.extra(PARAMETRISED.search) if missing else ())
        for old, new in spellings
        if name.endswith(old) and (to := name.removesuffix(old) + new) in missing
    }
    if moves:
        evidence = "torch's older weight_norm writes weight_g and weight_v, and its newer one original0 and original1."
        case.rename(case.report("other spelling", "convert", (), evidence, "Rename them."), moves)


def reparametrised(case: Case) -> None:
    for owner, names in _sides(case, PARAMETRISED).items():
        others = set(case.only_in(owner.other))
        if plain := sorted({PARAMETRISED.sub("weight", name) for name in names} & others):
            names = [name for name in names if PARAMETRISED.sub("weight", name) in others]
            parts = some(sorted({match[1] for name in names if (match := PARAMETRISED.search(name))}))
            case.close(
                "reparametrised weight",
                "fix_config",
                [*names, *plain],
                f"The {owner} works each weight out from {parts}, as weight_norm, spectral_norm and pruning do.",
                "Apply the same to both sides, or remove it before saving or loading. None of the parts is the weight.",
            )


def recurrent_layers(case: Case) -> None:
    for owner, names in _sides(case, RECURRENT).items():
        side, other = case.shapes(owner), case.shapes(owner.other)
        first = {name: RECURRENT.sub("weight_ih_l0", name) for name in names}
        names = [name for name in names if first[name] in other or (case.from_error and first[name] not in side)]
        if forward := [name for name in names if not name.endswith("_reverse")]:
            count = 1 + max(int(name.rpartition("_l")[2]) for name in forward)
            evidence = f"The {owner}'s recurrent module has {count} layers, and the other side's has fewer."
            case.close(
                "number of layers",
                "fix_config",
                forward,
                evidence,
                "Give that module's num_layers the checkpoint's value.",
            )
        if backward := [name for name in names if name.endswith("_reverse")]:
            evidence = f"The {owner}'s recurrent module has weights for the reverse direction."
            advice = f"Build it with bidirectional={owner is Side.CHECKPOINT}."
            case.close("recurrent direction", "fix_config", backward, evidence, advice)


class _Cell(NamedTuple):
    kind: str  # torch's class
    gates: int
    width: int


def _cell_of(shape: Shape) -> _Cell | None:
    """The cell that a hidden-to-hidden matrix belongs to. It has a square block for each gate."""
    if len(shape) != 2 or 0 in shape:
        return None
    rows, width = shape
    gates, rest = divmod(rows, width)
    return _Cell(RECURRENT_CELLS[gates], gates, width) if gates in RECURRENT_CELLS and not rest else None


def recurrent_cell(case: Case) -> None:
    for name, shapes in case.mismatched().items():
        if name.endswith("weight_hh_l0") and name in case.mismatched():  # an earlier turn may have settled it
            ours, theirs = map(_cell_of, shapes)
            if ours and theirs:
                _report_cells(case, module_of(name), ours, theirs)


def _report_cells(case: Case, module: str, ours: _Cell, theirs: _Cell) -> None:
    widths = Sizes(ours.width, theirs.width)
    rows = Sizes(ours.gates * ours.width, theirs.gates * theirs.width)
    changes = [
        change
        for change in case.changes()
        if (change.sizes == rows and module_of(change.names[0]) == module)
        or change.sizes in (widths, widths.times(2))  # a bidirectional module gives twice its width
    ]
    case.report(
        "hidden width" if ours.kind == theirs.kind else "recurrent cell",
        "fix_config",
        case.settle(changes),
        f"{rows.ours:,} = {plural(ours.gates, 'gate')} × {ours.width:,}: the checkpoint has torch's "
        f"{ours.kind} of that width, and the model its {theirs.kind} of {theirs.width:,}.",
        f"Build it as nn.{ours.kind} with hidden_size={ours.width}.",
    )


def gated_mlp(case: Case) -> None:
    for owner, names in _sides(case, T5_GATED_MLP).items():
        others = set(case.only_in(owner.other))
        if plain := sorted({T5_GATED_MLP.sub("wi", name) for name in names} & others):
            evidence = f"The {owner}'s MLP is gated, with wi_0 and wi_1 as in T5 v1.1, where the other has one wi."
            advice = "Build the model from the checkpoint's own config, which says whether the MLP is gated."
            case.close("gated MLP", "fix_config", [*names, *plain], evidence, advice)


def residual_blocks(case: Case) -> None:
    """ResNet-18 and 34 have two 3 × 3 convolutions a block, and the deeper ones a bottleneck of three."""
    firsts = [shapes for name, shapes in case.mismatched().items() if FIRST_IN_RESIDUAL_BLOCK.search(name)]
    windows = {(ours[2:], theirs[2:]) for ours, theirs in firsts}
    if len(firsts) < 2 or windows not in ({((1, 1), (3, 3))}, {((3, 3), (1, 1))}):
        return
    owner = Side.CHECKPOINT if firsts[0][0][2:] == (1, 1) else Side.MODEL
    names = [name for name in (*case.extra(), *case.missing(), *case.mismatched()) if IN_RESIDUAL_STAGE.search(name)]
    evidence = (
        f"The {owner}'s blocks start with a 1 × 1 convolution, as the bottlenecks of ResNet-50 and deeper do. The "
        f"{owner.other}'s start with a 3 × 3 one, as in ResNet-18 and 34."
    )
    advice = "Build the depth of ResNet that the checkpoint was trained as."
    case.close("residual block type", "fix_config", names, evidence, advice)
    # A bottleneck gives four times the channels, and so the layers after the stages take four times as many.
    ratio = Sizes(4, 1) if owner is Side.CHECKPOINT else Sizes(1, 4)
    takers = flow.with_flow(case, case.changes(), Flow.TAKES)
    if following := [change for change in takers if flow.in_same_ratio(change.sizes, ratio)]:
        case.explain("residual block type", following, evidence, advice)


def optional_parts(case: Case) -> None:
    for pattern, cause, advice in _OPTIONAL:
        sides = _sides(case, pattern)
        if len(sides) != 1:
            continue
        ((owner, names),) = sides.items()
        if any(name in case.want for name in like(case.have, pattern.search)):
            continue  # some are on both sides
        if owner is Side.MODEL and len(case.missing()) > len(names):
            continue  # more was lost than these
        also = ""
        if cause == "running statistics" and len(case.only_in(owner)) > len(names):
            also = f"The {owner.other} may have no norms there at all, as VGG-16 beside VGG-16 with BatchNorm."
        elif cause == "running statistics" and owner is Side.MODEL:
            also = "Or they were left out when it was saved, as named_parameters() does to buffers."
        case.close(cause, "fix_config", names, f"Only the {owner} has {cause}.", advice, also)
