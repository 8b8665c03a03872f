"""Names with `*`, which let one edit stand for the same edit in every layer."""

import re
from collections.abc import Sequence

from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing

Captures = tuple[str, ...]


def as_regex(pattern: str) -> re.Pattern[str]:
    """A regex for whole names, in which each `*` captures as little as it can."""
    return re.compile("(.*?)".join(map(re.escape, pattern.split("*"))), re.S)


def captures(listing: Listing, pattern: str) -> dict[int, Captures]:
    """The rows that a name or pattern matches, with what each `*` stood for. Matching none is an error."""
    if not isinstance(pattern, str):
        raise ArgumentError(f"Expected a name, perhaps with * in it, not {pattern!r:.60}.")
    found: dict[int, tuple[str, ...]] = {}
    if "*" in pattern and pattern not in listing:
        match, needle = as_regex(pattern).fullmatch, max(pattern.split("*"), key=len)
        matches = ((row, match(name)) for row, name in enumerate(listing.names.tolist()) if needle in name)
        found = {row: matched.groups() for row, matched in matches if matched}
    return found or {listing.row(pattern): ()}


def fill(pattern: str, captured: Sequence[str]) -> str:
    """`pattern` with its wildcards replaced in order."""
    if not isinstance(pattern, str):
        raise ArgumentError(f"A new name must be text, not {pattern!r:.60}.")
    first, *rest = pattern.split("*")
    if len(rest) != len(captured):
        raise ArgumentError(f"{pattern!r} needs {len(captured)} * in it, to take what the old name's * stood for.")
    return first + "".join([value + text for value, text in zip(captured, rest, strict=True)])
