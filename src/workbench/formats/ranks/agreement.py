"""Whether the ranks belong together. Slices of two models of one size fit, and only their common tensors tell."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from workbench.core.checkpoint import Checkpoint, Finding, Gap
from workbench.core.copies import Copies
from workbench.core.equality import same_values
from workbench.core.parallel import in_parallel
from workbench.core.scan import ExecutorLike
from workbench.core.sources import reading
from workbench.core.text import plural, some

_MOST_ON_OPENING, _LARGEST_ON_OPENING = 16, 1 << 16  # tensors, and the values of each


class _Unequal(Gap):
    """The finding that copies of a weight differ."""

    __slots__ = ()


def with_copies(joined: Checkpoint, copies: Sequence[Copies]) -> Checkpoint:
    """The joined ranks, after a look at a few small copies from all through the model. `check` compares the rest."""
    small = [each for each in copies if each.is_weight and each.arrays[0].size <= _LARGEST_ON_OPENING]
    few = small[:: -(-len(small) // _MOST_ON_OPENING) or 1]
    is_remote = any(source.remote for source in joined.listing.sources())
    with reading():
        differing = list(compress(few, in_parallel(_differ, few, is_remote)))
    return replace(joined, copies=tuple(copies), findings=(*joined.findings, *_findings(differing)))


def _differ(copies: Copies) -> bool:
    first, *others = (array.values() for array in copies.arrays)
    return not all(np.array_equal(first, other, equal_nan=True) for other in others)


def unequal_copies(checkpoint: Checkpoint, executor: ExecutorLike = None) -> list[Finding]:
    """What comparing every copy finds, beyond what opening found."""
    sources = set(checkpoint.listing.sources()) if checkpoint.copies else set()
    in_use = [
        copies
        for copies in checkpoint.copies
        if sources.issuperset(copies.arrays[0].sources())  # a store that was copied to memory has left its files
        and (copies.name in checkpoint.listing or not checkpoint.is_selection)
    ]
    is_known = any(isinstance(finding, _Unequal) for finding in checkpoint.findings)
    differing = [
        copies for copies in in_use if not (is_known and copies.is_weight) and any(_odd_files(copies, executor))
    ]
    return _findings(differing)


def _odd_files(copies: Copies, executor: ExecutorLike = None) -> Iterator[str]:
    pairs = zip(copies.files[1:], copies.arrays[1:], strict=True)
    return (file for file, array in pairs if not same_values(copies.arrays[0], array, executor))


def _findings(differing: Sequence[Copies]) -> list[Finding]:
    findings: list[Finding] = []
    if weights := [copies for copies in differing if copies.is_weight]:
        first, names = weights[0], some((copies.name for copies in weights), 3)
        message = (
            f"{first.files[0]} and {next(_odd_files(first))} should hold the same {names}, but the values differ. The "
            "ranks come from different models or saves: copy the whole checkpoint again. If they are one save's, they "
            "drifted apart in training, or these tensors are slices and need their axis in axes=."
        )
        findings.append(_Unequal("error", first.name, message))
    if others := [copies.name for copies in differing if not copies.is_weight]:
        message = (
            f"The ranks differ in {plural(len(others), 'tensor')} ({some(others, 3)}). The first rank's are shown."
        )
        findings.append(Finding("note", others[0], message))
    return findings
