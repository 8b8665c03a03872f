"""Findings about a checkpoint: its structure, then its values."""

import re
from functools import partial

import numpy as np
import pandas as pd

from workbench.core.checkpoint import Checkpoint, Finding, Gap, Severity, findings_table
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike, Job, scan
from workbench.core.text import plural, some
from workbench.core.tiles import Box
from workbench.core.types import Array
from workbench.core.verifying import Mismatch, verified
from workbench.formats.ranks.agreement import unequal_copies
from workbench.measures.stats import stats_columns
from workbench.models.usual_values import MASK, MAY_BE_ZERO, SCALAR_STATE

_PARAMETER = re.compile(r"(^|[./])(weight|bias)$")

Position = tuple[int, ...]


def check(checkpoint: Checkpoint, values: bool = True, executor: ExecutorLike = None) -> pd.DataFrame:
    listing = checkpoint.listing
    findings = [*map(_no_all_clear, checkpoint.findings), *_empty_tensors(listing)]
    findings += _contradictions(checkpoint)
    findings += _unreadable_tensors(checkpoint, values)
    if values:
        columns, mismatches, unverified = verified(listing, partial(stats_columns, listing, executor), executor)
        findings += _checksums(mismatches, unverified)
        zeros, nans, infs = (
            pd.Series(columns[name]).to_numpy(np.int64, na_value=0) for name in ("zeros", "nans", "infs")
        )
        findings += [*_not_finite(listing, nans, infs, executor), *_all_zero(listing, zeros)]
        findings += unequal_copies(checkpoint, executor)
    return findings_table(findings)


def _no_all_clear(finding: Finding) -> Finding:
    """One shard is a sound file, and opens without a warning, but a check of it is no check of its model."""
    return finding._replace(severity="warning") if isinstance(finding, Gap) and finding.severity == "note" else finding


def _contradictions(checkpoint: Checkpoint) -> list[Finding]:
    """A selection is meant to be a part, and what a missing shard held is reported already."""
    from workbench.models.contradictions import Fault, not_judged
    from workbench.models.departures import all_contradictions

    is_known_part = checkpoint.is_selection or checkpoint.absent or checkpoint.gaps
    findings = [
        Finding("error", found.subject, found.message)
        for found in all_contradictions(checkpoint)
        if not (is_known_part and found.fault is not Fault.MISMATCHED)
    ]
    if not is_known_part and (message := not_judged(checkpoint)):
        findings.append(Finding("note", "config", message))
    return findings


def zero3_placeholders(listing: Listing) -> Array:
    """The rows that DeepSpeed ZeRO-3 left empty: weights and biases of shape (0,), unlike a lone empty marker."""
    rows = [row for row in np.flatnonzero(listing.params == 0).tolist() if listing.shapes[row] == (0,)]
    named = [row for row in rows if _PARAMETER.search(listing.names[row])]
    return np.array(rows if len(rows) > 1 and 2 * len(rows) > len(listing) else named, np.intp)


def _empty_tensors(listing: Listing) -> list[Finding]:
    findings = []
    placeholders = zero3_placeholders(listing)
    if placeholders.size:
        message = (
            f"{plural(placeholders.size, 'parameter')} of shape (0,): {some(listing.names[placeholders])}. These are "
            "DeepSpeed ZeRO-3 placeholders, so the values are not in this checkpoint. Consolidate the ZeRO shards "
            "with zero_to_fp32.py, or save again with stage3_gather_16bit_weights_on_model_save."
        )
        findings.append(Finding("error", listing.names[placeholders[0]], message))
    empty = np.setdiff1d(np.flatnonzero(listing.params == 0), placeholders)
    if empty.size:
        message = (
            f"{plural(empty.size, 'empty tensor')} ({some(listing.names[empty])}). That is legal, as for a marker."
        )
        findings.append(Finding("note", listing.names[empty[0]], message))
    return findings


def _unreadable_tensors(checkpoint: Checkpoint, values: bool) -> list[Finding]:
    """A check of values that skipped some is not all clear. Where there is an error, that says so already."""
    severity: Severity = "warning" if values and not checkpoint.errors else "note"
    by_reason: dict[str, list[str]] = {}
    for row, why in checkpoint.listing.unreadable.items():
        by_reason.setdefault(why, []).append(checkpoint.listing.names[row])
    return [
        Finding(severity, names[0], f"The values of {some(names)} were not checked: {why}.")
        for why, names in by_reason.items()
    ]


def _checksums(mismatches: list[Mismatch], skipped: list[str]) -> list[Finding]:
    findings = []
    for names, message in mismatches:
        shared = f" The member holds {some(names)}." if len(names) > 1 else ""
        findings.append(Finding("error", names[0], message + shared))
    if skipped:
        message = (
            f"No CRC-32 was verified for {some(skipped)}: each is a small part of a storage, whose CRC covers all of "
            "it. Check the whole store to verify it."
        )
        findings.append(Finding("note", skipped[0], message))
    return findings


def _first_bad(job: Job, box: Box) -> list[Position]:
    block = job.arrays[0].values(box)
    bad = np.isnan(block) if job.context == "NaN" else np.isinf(block)
    if not bad.any():
        return []
    inside = np.unravel_index(bad.argmax(), bad.shape)
    return [tuple(side.start + int(at) for side, at in zip(box, inside, strict=True))]


def _earliest(a: list[Position], b: list[Position]) -> list[Position]:
    return sorted(a + b)[:1]


def _not_finite(listing: Listing, nans: Array, infs: Array, executor: ExecutorLike) -> list[Finding]:
    order = listing.order[(nans + infs)[listing.order] > 0].tolist()
    cases = [
        (row, kind, counts[row]) for row in order for kind, counts in (("NaN", nans), ("Inf", infs)) if counts[row]
    ]
    jobs = [Job((listing.array(row),), kind) for row, kind, _ in cases]
    firsts = scan(jobs, _first_bad, _earliest, executor=executor, label="Locating")
    findings = []
    for (row, kind, count), first in zip(cases, firsts, strict=True):
        name = listing.names[row]
        where = f", the first at {first[0]}" if first and first[0] else ""
        meant = kind == "Inf" and (MASK.search(name) or (listing.params[row] == 1 and SCALAR_STATE.search(name)))
        severity: Severity = "note" if meant else "error"
        advice = (
            "Masks and running bounds hold Inf on purpose."
            if meant
            else "Training diverged, a cast overflowed or the file is corrupt. Compare it with another copy or an "
            "earlier step, with wb.diff or wb.history."
        )
        message = f"{count:,} {kind} in {plural(int(listing.params[row]), 'value')}{where}. {advice}"
        findings.append(Finding(severity, name, message))
    return findings


def _all_zero(listing: Listing, zeros: Array) -> list[Finding]:
    findings = []
    for row in listing.order[((zeros == listing.params) & (listing.params > 0))[listing.order]].tolist():
        name, is_matrix = listing.names[row], sum(size > 1 for size in listing.shapes[row]) > 1
        if is_matrix and listing.dtypes[row].is_floating:
            meant = MAY_BE_ZERO.search(name)
            advice = (
                "That is usual for such a tensor before training."
                if meant
                else "Unless it is initialised to zero and untrained, the save or the download was cut short, or "
                "the file was written over while it was being read. Compare it with another copy."
            )
            message = f"The matrix is all zero ({listing.params[row]:,} values). {advice}"
            findings.append(Finding("note" if meant else "warning", name, message))
    return findings
