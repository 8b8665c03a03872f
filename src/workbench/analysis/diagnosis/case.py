"""The worksheet that the rules share.

A rule looks at what is still unexplained, reports a cause, and changes the worksheet as if that cause were mended.
The next rule sees only what is left, which is how causes combine.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from workbench.analysis.diagnosis.expectation import Expected
from workbench.analysis.diagnosis.patterns import fold
from workbench.convert.alignment import shapes_of
from workbench.core.arrays import LazyArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.scan import ExecutorLike
from workbench.core.tiles import Shape

Verdict = Literal["data_missing", "unknown", "fix_config", "convert", "harmless"]
VERDICTS: tuple[Verdict, ...] = ("data_missing", "unknown", "fix_config", "convert", "harmless")  # the worst first
NEVER = "never"  # the `needs` of an edit that only lets later rules see past a cause
Item = tuple[tuple[str, ...], tuple[str, ...]]  # the tensors that an edit takes, and those that it gives


class Fusion(NamedTuple):
    """What a split or concat must be told about the order of a fused tensor's rows."""

    family: str  # "qkv" or "gate_up"
    layout: str | None  # where the model's type settles it
    groups: int | None  # how often the parts take turns if they are interleaved


class Edit(NamedTuple):
    """A call of a `Store` method, for some tensors."""

    method: str
    items: Sequence[Item]
    args: tuple[Any, ...] = ()
    options: Mapping[str, Any] = {}
    needs: str = ""  # what `allow=` must name
    fusion: Fusion | None = None


@dataclass(eq=False, slots=True)
class Row:
    """One tensor, through all its names."""

    label: str  # the checkpoint's name for it, or else the model's
    name: str | None  # in the checkpoint
    found: Shape | None
    now: str | None  # on the worksheet; None once it was dropped, split or joined
    causes: list["Cause"] = field(default_factory=list)


@dataclass(eq=False)
class Cause:
    name: str
    verdict: Verdict
    evidence: str
    advice: str
    also: str = ""  # another cause that fits, and what would settle it
    rows: list[Row] = field(default_factory=list, repr=False)


class Change(NamedTuple):
    """One axis on which the tensors of one kind differ from the model's in one way."""

    kind: str
    axis: int
    ours: int
    theirs: int
    shape: Shape  # the model's
    names: list[str]

    @property
    def sizes(self) -> tuple[int, int]:
        return self.ours, self.theirs


class Case:
    def __init__(
        self, found: Checkpoint, expected: Expected, unsized: Iterable[str] = (), executor: ExecutorLike = None
    ) -> None:
        self.found, self.expected, self.executor = found, expected, executor
        self.stored: dict[str, Shape | None] = {**shapes_of(found.listing), **dict.fromkeys([*found.absent, *unsized])}
        self.want, self.partial = expected.shapes, expected.partial
        self.start_over()

    def start_over(self) -> None:
        self.have = dict(self.stored)
        self.closed: set[str] = set()  # names that need no further explanation
        self.turned: set[str] = set()  # matrices known to be transposed, even if square
        self.doubts: dict[str, list[str]] = {}  # what a leftover name might be
        self.causes: dict[tuple[str, ...], Cause] = {}
        self.edits: list[tuple[Cause, Edit]] = []
        self.rows: list[Row] = []
        self._row_of: dict[str, Row] = {}
        self._kinds: dict[str, str] = {}
        self._changes: list[Change] | None = None

    # What is left to explain

    def extra(self, pattern: re.Pattern[str] | None = None) -> list[str]:
        return self._open([name for name in self.have if name not in self.want], pattern)

    def missing(self, pattern: re.Pattern[str] | None = None) -> list[str]:
        return self._open([name for name in self.want if name not in self.have], pattern)

    def paired(self) -> dict[str, tuple[Shape, Shape]]:
        """Both shapes of each open tensor that both sides have."""
        want, closed = self.want, self.closed
        return {
            name: (ours, theirs)
            for name, ours in self.have.items()
            if ours is not None and (theirs := want.get(name)) is not None and name not in closed
        }

    def mismatched(self) -> dict[str, tuple[Shape, Shape]]:
        want = self.want
        names = [name for name, ours in self.have.items() if want.get(name, ours) != ours and name not in self.closed]
        return {
            n: (ours, theirs) for n in names if (ours := self.have[n]) is not None and (theirs := want[n]) is not None
        }

    def changes(self, pattern: re.Pattern[str] | None = None) -> list[Change]:
        """The differing axes of the tensors that have the right number of axes."""
        if self._changes is None:
            groups: dict[tuple[str, Shape, Shape], list[str]] = {}
            for name, (ours, theirs) in self.mismatched().items():
                groups.setdefault((self.kind(name), ours, theirs), []).append(name)
            self._changes = [
                Change(kind, axis, a, b, theirs, names)
                for (kind, ours, theirs), names in groups.items()
                if len(ours) == len(theirs)
                for axis, (a, b) in enumerate(zip(ours, theirs, strict=True))
                if a != b and a and b
            ]
        return [change for change in self._changes if pattern is None or pattern.search(change.kind)]

    def _open(self, names: list[str], pattern: re.Pattern[str] | None) -> list[str]:
        names = [name for name in names if name not in self.closed]
        return names if pattern is None else self.like(names, pattern)

    def kind(self, name: str) -> str:
        """A name with * for each layer's or expert's number."""
        return self._kinds.get(name) or self._kinds.setdefault(name, fold(name))

    def by_kind(self, names: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.kind(name), []).append(name)
        return groups

    def like(self, names: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
        return [name for kind, members in self.by_kind(names).items() if pattern.search(kind) for name in members]

    @cached_property
    def wanted_kinds(self) -> dict[str, list[str]]:
        return self.by_kind(self.want)

    def stored_name(self, name: str) -> str | None:
        """What the checkpoint calls a tensor; None for one that an edit made."""
        return self._row_of[name].name if name in self._row_of else name if name in self.stored else None

    def array(self, name: str) -> LazyArray | None:
        """A tensor's values as stored, where they can be read."""
        stored = self.stored_name(name)
        array = self.found.listing[stored] if stored and stored in self.found.listing else None
        return array if array and not array.why_unreadable else None

    # Reporting

    def report(
        self, name: str, verdict: Verdict, tensors: Iterable[str], evidence: str, advice: str, also: str = ""
    ) -> Cause:
        """A cause that may be one of several for its tensors. The same words given twice make one cause."""
        cause = self.causes.setdefault((name, verdict, evidence), Cause(name, verdict, evidence, advice, also))
        for tensor in tensors:
            if (row := self._row_of.get(tensor)) is None:
                stored = tensor if tensor in self.stored and tensor in self.have else None
                row = self._row_of[tensor] = Row(tensor, stored, self.stored[tensor] if stored else None, tensor)
                self.rows.append(row)
            if cause not in row.causes:
                row.causes.append(cause)
                cause.rows.append(row)
        return cause

    def close(
        self, name: str, verdict: Verdict, tensors: Iterable[str], evidence: str, advice: str, also: str = ""
    ) -> Cause:
        """A cause that is the last word on its tensors."""
        names = list(tensors)
        self.closed.update(names)
        self._changes = None
        return self.report(name, verdict, names, evidence, advice, also)

    # Changing the worksheet

    def apply(self, cause: Cause, edit: Edit, shapes: Mapping[str, Shape | None]) -> None:
        """Record an edit. `shapes` are those of the tensors that it gives."""
        taken = [name for names, _ in edit.items for name in names if name not in shapes and edit.method != "tie"]
        self._add_to(cause, taken)
        for name in taken:
            del self.have[name]
            self._row_of.pop(name).now = None
        self._add_to(cause, shapes)
        self.have.update(shapes)
        self.edits.append((cause, edit))
        self._changes = None

    def _add_to(self, cause: Cause, names: Iterable[str]) -> None:
        self.report(cause.name, cause.verdict, names, cause.evidence, cause.advice)

    def rename(self, cause: Cause, moves: Mapping[str, str], needs: str = "") -> None:
        self._add_to(cause, moves)
        moved = [(new, self.have.pop(old), self._row_of.pop(old)) for old, new in moves.items()]
        for new, shape, row in moved:
            self.have[new], self._row_of[new], row.now = shape, row, new
        self.edits.append((cause, Edit("rename", [((old,), (new,)) for old, new in moves.items()], needs=needs)))
        self._changes = None

    def edit(
        self, cause: Cause, method: str, names: Iterable[str], *args: Any, needs: str = "", **options: Any
    ) -> None:
        """Record an edit of each tensor that keeps its name. The caller sets the new shapes."""
        items = [((name,), () if method == "drop" else (name,)) for name in names]
        self.edits.append((cause, Edit(method, items, args, options, needs)))

    def set_shapes(self, shapes: Mapping[str, Shape]) -> None:
        self.have.update(shapes)
        self._changes = None

    def settle(self, changes: Iterable[Change]) -> list[str]:
        """Take these axes as explained, and give the names of their tensors."""
        names = []
        for change in changes:
            axis = change.axis
            for name in change.names:
                shape = self.have[name] or ()
                self.have[name] = (*shape[:axis], change.theirs, *shape[axis + 1 :])
            names += change.names
        self._changes = None
        return names

    # What the configs say

    def setting(self, *keys: str) -> tuple[str, int] | None:
        """The first of these whole-number settings that the model's config has, with its value."""
        return _setting(self.expected.config, keys)

    def saved_setting(self, *keys: str) -> int | None:
        """The same from the checkpoint's own config, unless that is the config in question."""
        entry = None if self.expected.is_own else _setting(self.found.config, keys)
        return entry[1] if entry else None

    def key_for(self, value: int, keys: Sequence[str], usual: str = "") -> str:
        """Which of these settings has this value in the model's config; else the usual one."""
        return next((key for key in keys if self.setting(key) == (key, value)), usual or keys[0])

    @property
    def loader_verdict(self) -> Verdict:
        """The verdict on what `from_pretrained` converts by itself."""
        return "harmless" if self.expected.pretrained else "convert"


def _setting(config: Mapping[str, Any], keys: Sequence[str]) -> tuple[str, int] | None:
    for source in (config, config.get("text_config")):
        for key in keys if isinstance(source, Mapping) else ():
            if source and type(value := source.get(key)) is int and value > 0:
                return key, value
    return None
