"""The statistics and updates of all a run's steps, from one read of each.

A block of a tensor is read from one step after another, and compared with the block before. So only two blocks are in
memory at a time, however long the run is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.compare.distances import Side, relative_gap, segment_gaps
from workbench.compare.gaps import GAPS, Gaps, Tolerance, merge_gaps
from workbench.core.arrays import LazyArray
from workbench.core.errors import ChangedError, FormatError, NotFoundError, UnreadableError
from workbench.core.listing import Listing
from workbench.core.packs import Pack, Segments, find_packs, scan_packed
from workbench.core.scan import ExecutorLike, Job, Piece
from workbench.core.sources import unless_stopped
from workbench.core.tiles import Box, extents
from workbench.core.types import Array
from workbench.measures.moments import Moments, merge_moments
from workbench.measures.stats import columns_from, segment_moments
from workbench.models.counts import part_column
from workbench.models.description import frame

DAMAGE = (FormatError, NotFoundError, UnreadableError, ChangedError)  # these cost one step, and not the run


class StepFailed(Exception):
    """A step could not be read after all. The arguments are the step and the reason."""


class Measured(NamedTuple):
    stats: pd.DataFrame  # with `part`
    changes: pd.DataFrame  # since the step before: `rel_l2`, and a `status` of "same" or "changed"


class _Course(NamedTuple):
    """The course of some tensors, with one item for each tensor in each inner sequence."""

    moments: list[Any]  # for each step
    gaps: list[Any]  # for each step after the first


def measure_steps(listings: Mapping[int, Listing], executor: ExecutorLike) -> dict[int, Measured]:
    moments: dict[int, list[tuple[Array, Any]]] = {step: [] for step in listings}
    gaps = {step: np.full(len(listing), np.nan, GAPS) for step, listing in listings.items()}
    for steps, names in _spans(listings).items():
        rows = [np.array([listings[step].rows[name] for name in names]) for step in steps]
        lined_up = [listings[step].take(chosen) for step, chosen in zip(steps, rows, strict=True)]
        for step, chosen in zip(steps[1:], rows[1:], strict=True):
            gaps[step][chosen] = 0  # tensors with no values are not scanned
        try:
            courses = list(_scan(steps, lined_up, executor))
        except ChangedError:  # files are checked once more as they are closed, outside the read of any one step
            _find_changed(steps, lined_up)
            raise
        for places, course in courses:
            for step, chosen, found in zip(steps, rows, course.moments, strict=True):
                moments[step].append((chosen[places], found))
            for step, chosen, found in zip(steps[1:], rows[1:], course.gaps, strict=True):
                gaps[step][chosen[places]] = found

    measured = {}
    for step, listing in listings.items():
        stats = frame(listing, columns_from(listing, moments[step])).assign(part=part_column(listing).array)
        change = gaps[step][listing.order]
        status = np.where(change["differing"] == 0, "same", "changed")
        measured[step] = Measured(stats, pd.DataFrame({"rel_l2": relative_gap(change), "status": status}, stats.index))
    return measured


def _find_changed(steps: Sequence[int], listings: Sequence[Listing]) -> None:
    for step, listing in zip(steps, listings, strict=True):
        try:
            for source in listing.sources():
                source.read(0, min(1, source.size))
        except ChangedError as error:
            raise StepFailed(step, str(error)) from None


def _spans(listings: Mapping[int, Listing]) -> dict[tuple[int, ...], list[str]]:
    """The names, by the consecutive steps through which they can be read and keep their shape. Most runs have one."""
    steps = list(listings)
    spans: dict[tuple[int, int], list[str]] = defaultdict(list)
    starts: dict[tuple[str, Any], int] = {}  # by name and shape
    for position, listing in enumerate([*listings.values(), Listing.of({})]):
        lost = listing.unreadable
        keys = [key for row, key in enumerate(zip(listing.names, listing.shapes, strict=True)) if row not in lost]
        going_on = {key: starts.pop(key, position) for key in keys}
        for (name, _), start in starts.items():
            spans[start, position].append(name)
        starts = going_on
    return {tuple(steps[start:stop]): names for (start, stop), names in spans.items()}


def _scan(steps: Sequence[int], listings: Sequence[Listing], executor: ExecutorLike) -> Iterator[tuple[Array, _Course]]:
    """For listings with the same names and shapes, row by row: some rows at a time, with their course."""
    packs, singles = find_packs(listings, np.arange(len(listings[0])))
    jobs = {row: Job(tuple(listing.array(row) for listing in listings)) for row in singles}
    pack_course, piece_course = partial(_pack_course, steps), partial(_piece_course, steps)
    for rows, found in scan_packed(packs, pack_course, jobs, piece_course, _merge, executor=executor, label="History"):
        if isinstance(found, _Course):
            yield rows, found
        else:  # a course for each row
            moments = [[each for (each,) in step] for step in zip(*(course.moments for course in found), strict=True)]
            gaps = [[each for (each,) in step] for step in zip(*(course.gaps for course in found), strict=True)]
            yield rows, _Course(moments, gaps)


def _course(steps: Sequence[int], reads: Sequence[Callable[[], Side]], counts: Array) -> _Course:
    course, before = _Course([], []), None
    for step, read in unless_stopped(zip(steps, reads, strict=True)):
        try:
            side = read()
        except DAMAGE as error:
            raise StepFailed(step, str(error)) from None
        course.moments.append(segment_moments(side.block, side.dtype, side.starts, side.starts + counts))
        if before is not None:
            course.gaps.append(segment_gaps(before, side, counts, Tolerance()))
        before = side
    return course


def _read_segments(segments: Segments) -> Side:
    return Side(segments.read(), segments.array.dtype, segments.starts)


def _pack_course(steps: Sequence[int], pack: Pack) -> _Course:
    reads = [partial(_read_segments, segments) for segments in pack.segments]
    return _course(steps, reads, pack.segments[0].stops - pack.segments[0].starts)


def _read_box(array: LazyArray, box: Box) -> Side:
    return Side(array.read(box).ravel(), array.dtype, np.zeros(1, np.int64))


def _piece_course(steps: Sequence[int], piece: Piece) -> _Course:
    def of_box(box: Box) -> _Course:
        reads = [partial(_read_box, array, box) for array in piece.job.arrays]
        found = _course(steps, reads, np.array([prod(extents(box))], np.int64))
        return _Course(
            [[Moments._make(each[0] if isinstance(each, list) else each[0].item())] for each in found.moments],
            [[Gaps._make(each[0].item())] for each in found.gaps],
        )

    return reduce(_merge, map(of_box, piece.boxes()))


def _merge(first: _Course, second: _Course) -> _Course:
    """The course of one tensor, from those of two parts of it."""
    moments = [[merge_moments(a, b)] for (a,), (b,) in zip(first.moments, second.moments, strict=True)]
    return _Course(moments, [[merge_gaps(a, b)] for (a,), (b,) in zip(first.gaps, second.gaps, strict=True)])
