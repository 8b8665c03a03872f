"""Statistics for each attention head, or for each expert."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, warn
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, some
from workbench.core.tiles import Shape
from workbench.measures.by_axis import Slices, slice_columns
from workbench.measures.stats import readable_rows, stats_columns
from workbench.models import experts, heads
from workbench.models.description import places_of
from workbench.quantised import detect


def unit_stats(checkpoint: Checkpoint, by: object, executor: ExecutorLike) -> pd.DataFrame:
    """`Store.stats(by=)`."""
    if not isinstance(by, str) or by not in ("head", "expert"):
        raise ArgumentError(
            f'A store\'s by= takes "head" or "expert", not {by!r:.60}. For an axis, use store[name].stats(by=axis).'
        )
    return _head_stats(checkpoint, executor) if by == "head" else _expert_stats(checkpoint, executor)


def _refuse_packed(checkpoint: Checkpoint, unit: str, has_units: Callable[[str, Shape], bool]) -> None:
    """Each head or expert may have scales of its own, so their codes alone cannot be compared."""
    packing = detect(checkpoint)
    if packing and any(has_units(name, shape) for name, shape in packing.modules.items()):
        raise ArgumentError(
            f"The {unit}s' weights are packed, or stored apart from their scales, so their statistics would not be "
            f'the model\'s. Use store.dequantize().stats(by="{unit}").'
        )


def _head_stats(checkpoint: Checkpoint, executor: ExecutorLike) -> pd.DataFrame:
    _refuse_packed(checkpoint, "head", heads.has_heads)
    listing = checkpoint.listing
    rows = [row for row in listing.order.tolist() if heads.has_heads(listing.names[row], listing.shapes[row])]
    if not rows:
        raise ArgumentError(
            "No tensor is named like an attention projection, such as q_proj, query, c_attn or attn_output. "
            "Rename them, or reshape one to (heads, -1) and use its stats(by=0)."
        )
    if all(len(listing.shapes[row]) == 1 for row in rows) and any(len(shape) > 1 for shape in listing.shapes):
        warn(
            "Only biases are named like attention projections, so no weights are measured. An ONNX export often has "
            "names such as onnx::MatMul_850 for them: open the model that it was made from."
        )
    layouts: dict[int, heads.HeadLayout] = {}
    undecided: dict[str, str] = {}
    for row in readable_rows(listing, rows, "statistics"):
        try:
            layouts[row] = heads.head_layout(listing.names[row], listing.shapes[row], checkpoint.config)
        except heads.UnknownLayoutError as error:
            undecided[listing.names[row]] = str(error)
    if undecided:
        message = f"Cannot tell the heads of {plural(len(undecided), 'tensor')} ({some(undecided, 3)})."
        message += f" For the first, {next(iter(undecided.values()))}"
        if not layouts:
            raise ArgumentError(message)
        warn(message)

    cuts = [Slices(listing.array(row), layout.axis, layout.size) for row, layout in layouts.items()]
    table = pd.DataFrame(slice_columns(cuts, executor))
    labels = [(row, *head) for row, layout in layouts.items() for head in layout.heads]
    owners, projections, numbers = zip(*labels, strict=True)
    levels = {"projection": pd.Categorical(projections, heads.PROJECTIONS), "head": numbers}
    return _labelled(table, listing, owners, levels)


def _expert_stats(checkpoint: Checkpoint, executor: ExecutorLike) -> pd.DataFrame:
    _refuse_packed(checkpoint, "expert", experts.has_experts)
    listing = checkpoint.listing
    rows = [row for row in listing.order.tolist() if experts.has_experts(listing.names[row], listing.shapes[row])]
    if not rows:
        raise ArgumentError(
            "No tensor is named like an expert (experts.3.up_proj.weight) or like a stack of them "
            "(experts.gate_up_proj, ffn_up_exps.weight). For another stack, use store[name].stats(by=0)."
        )
    rows = readable_rows(listing, rows, "statistics")
    numbers = {row: experts.expert_number(listing.names[row]) for row in rows}
    singles = [row for row in rows if numbers[row] is not None]
    stacks = {row: Slices(listing.array(row), 0) for row in rows if numbers[row] is None}
    tables, labels = [], [(row, numbers[row]) for row in singles]
    if singles:
        tables.append(pd.DataFrame(stats_columns(listing.take(singles), executor)))
    if stacks:
        tables.append(pd.DataFrame(slice_columns(list(stacks.values()), executor)))
        labels += [(row, number) for row, cut in stacks.items() for number in range(cut.number)]
    owners, expert_numbers = [row for row, _ in labels], [number for _, number in labels]
    return _labelled(pd.concat(tables, ignore_index=True), listing, owners, {"expert": expert_numbers})


def _labelled(table: pd.DataFrame, listing: Listing, owners: Sequence[int], levels: Mapping[str, Any]) -> pd.DataFrame:
    """`table`, whose rows come from the listing's rows `owners`, indexed by name and `levels` in natural order."""
    rows = np.array(owners, np.intp)
    table = table.assign(**places_of(listing, rows))
    names = pd.Categorical(listing.names[rows], listing.names[listing.order])
    index = pd.MultiIndex.from_arrays([names, *levels.values()], names=["name", *levels])
    # The categories gave the codes their order. pandas looks keys up with no warning only where those ascend.
    table.index = index.set_levels([pd.Index(level.tolist()) for level in index.levels])
    return table.iloc[np.lexsort(index.codes[::-1])]
