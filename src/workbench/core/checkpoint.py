"""What opening something gives: its tensors, and all that is known about them without reading values."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import pandas as pd

from workbench.core.copies import Copies
from workbench.core.folders import Folder
from workbench.core.listing import Listing, Outline
from workbench.core.text import printable, printable_lines
from workbench.core.types import Array

Severity = Literal["error", "warning", "note"]
SEVERITIES: tuple[Severity, ...] = ("error", "warning", "note")
_MOST_LINES, _LONGEST_MESSAGE = 60, 1200
_STYLE = (
    "<style>.wb-findings table.dataframe :is(td, th) { text-align: left; vertical-align: top } "
    ".wb-whole table.dataframe th:first-child { display: none } "
    ".wb-whole table.dataframe td:nth-of-type(2) { overflow-wrap: anywhere; min-width: 9em } "
    ".wb-whole table.dataframe td:nth-of-type(3) { width: 60% }</style>"
)


class Finding(NamedTuple):
    """Something wrong or worth knowing. The subject is a tensor or a file; the message gives cause and way out."""

    severity: Severity
    subject: str
    message: str


class Gap(Finding):
    """A finding that the files are not one whole checkpoint, where the tensors concerned cannot all be named."""

    __slots__ = ()


class StaleIndex(Finding):
    """A finding that the index names shards that are gone, beside a whole set from another save."""

    __slots__ = ()


class Removal(NamedTuple):
    """What one `select` or `drop` left out, under the names of that time."""

    names: Array
    is_selection: bool
    absent: Mapping[str, str] = {}  # what was lost already, and a selection passed over


class Baseline(NamedTuple):
    """A model's names, shapes and config before its first edit, which show what its loader expects."""

    outline: Outline
    config: Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """The data behind a `Store`. Edits make new ones with `dataclasses.replace`."""

    listing: Listing
    format: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    config: Mapping[str, Any] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()  # about the files' structure; errors and warnings make a store "damaged"
    name: str = ""  # what was opened, for titles and messages
    folder: Folder | None = None  # where side files, such as the tokenizer, are
    extra: Any = None  # what the format's own writer or domain needs, such as GGUF's typed metadata
    absent: Mapping[str, str] = field(default_factory=dict)  # names in a missing shard, each with the reason
    opened: Listing | None = None  # before any selection or edit; no save may replace its files
    selected_from: "Checkpoint | None" = None  # until the next edit; it shows which codes have lost their scales
    removals: tuple[Removal, ...] = ()
    baseline: Baseline | None = None  # set by the first edit of a model with a config
    private_keys: frozenset[str] | None = None  # of the metadata, which a save leaves behind; set by the first store
    copies: tuple[Copies, ...] = ()  # of the tensors that several ranks hold

    @property
    def title(self) -> str:
        """What to call it at the start of a sentence."""
        return self.name or "The store"

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def gaps(self) -> list[Finding]:
        return [finding for finding in self.findings if isinstance(finding, Gap)]

    @property
    def is_selection(self) -> bool:
        return any(removal.is_selection for removal in self.removals)

    @property
    def damage(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note"]


class Findings(pd.DataFrame):
    """A DataFrame that shows its messages whole, where pandas would cut them at 50 characters."""

    @property
    def _constructor(self) -> Any:
        return type(self)

    def __repr__(self) -> str:
        if tuple(self.columns) != Finding._fields:
            return super().__repr__()
        rows = self.head(_MOST_LINES).itertuples()
        lines = [printable(f"{row.severity}: {row.subject}: {row.message}", _LONGEST_MESSAGE) for row in rows]
        if len(self) > _MOST_LINES:
            lines.append(f"… and {len(self) - _MOST_LINES:,} more")
        return "\n".join(lines) or "No findings."

    def _repr_html_(self) -> str | None:
        with pd.option_context("display.max_colwidth", _LONGEST_MESSAGE, "display.html.use_mathjax", False):
            table = super()._repr_html_()  # type: ignore[misc]
        classes = "wb-findings"
        if tuple(self.columns) == Finding._fields and self.index.names == [None]:  # the user has not reshaped it
            classes += " wb-whole"
        body = "No findings." if self.empty else printable_lines(table or "")
        return table and f'<div class="{classes} tex2jax_ignore mathjax_ignore">{_STYLE}{body}</div>'


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda found: SEVERITIES.index(found.severity))


def findings_table(findings: Iterable[Finding]) -> pd.DataFrame:
    """Findings as users see them."""
    return Findings(worst_first(findings), columns=Finding._fields)
