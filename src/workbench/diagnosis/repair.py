"""From the edits that the rules recorded to the few calls that a repair makes and shows."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.errors import ArgumentError
from workbench.core.text import plural, printable, some
from workbench.diagnosis import shorthand
from workbench.diagnosis.case import Case
from workbench.diagnosis.records import KEEP_SQUARE, TRANSPOSE_SQUARE, Cause, Edit
from workbench.diagnosis.shorthand import Numbered
from workbench.edits.calls import Call
from workbench.models.family import Order

CHOICES = ("pad", "crop", "interpolate", "drop_head", TRANSPOSE_SQUARE, KEEP_SQUARE)
Layout = str | Mapping[str, str] | None


class Rename(NamedTuple):
    """A call of `rename`. Only its source needs the moves as a few patterns."""

    moves: Mapping[str, str]
    names: list[str]  # all that the store has by then

    def run(self, store: Any) -> Any:
        return store.rename(self.moves.get)

    def source(self) -> str:
        for old, new in "/.", "./":
            if all(self.moves.get(name, name) == name.replace(old, new) for name in self.names):
                return Call("rename", (re.escape(old), new), {}).source()
        return Call("rename", (shorthand.for_renaming(self.moves, self.names),), {}).source()


class Plan(NamedTuple):
    calls: list[Call | Rename]
    left: list[Cause]  # those that remain, harmless ones aside

    @property
    def refusal(self) -> str:
        """Why this plan may not be run, or "" if it may. What it leaves would load, and give wrong results."""
        reasons = []
        for cause in self.left:
            if cause.loads_anyway:
                names = some([row.label for row in cause.rows], 3)
                reasons.append(f"{cause.name} ({plural(len(cause.rows), 'tensor')}: {names}). {cause.advice}")
        if not reasons:
            return ""
        opening = "No repair is made, since it would load without complaint and could give wrong results. Settle first:"
        return "\n- ".join([opening, *(printable(reason, 1000) for reason in reasons[:5])])

    def source(self) -> str:
        """Python that makes `fixed` from `store`."""
        lines = [call.source() for call in self.calls]
        if len(lines) < 2 and "\n" not in "".join(lines):
            return "fixed = store" + "".join(lines).strip()
        return "\n".join(["fixed = (", "    store", *lines, ")"])


@dataclass
class _Draft:
    names: dict[str, None]  # those that the store has after the calls
    calls: list[Call | Rename] = field(default_factory=list)
    blocked: set[str] = field(default_factory=set)  # tensors that no later edit may take, since one was left out

    def skip(self, edit: Edit) -> None:
        self.blocked.update(edit.args[0] if edit.method == "rename" else (n for taken, _ in edit.items for n in taken))

    def add(self, edit: Edit) -> bool:
        """Make as much of an edit as can be made, and say whether that was all of it."""
        names, blocked = self.names, self.blocked
        if edit.method == "rename":
            moves = {old: new for old, new in edit.args[0].items() if old in names and old not in blocked}
            if moves:
                self.calls.append(Rename(moves, list(names)))
                self._replace(moves, moves.values())
            return len(moves) == len(edit.args[0])
        items = [item for item in edit.items if all(name in names and name not in blocked for name in item.taken)]
        if edit.method in ("split", "concat"):  # these would take a * in a new name for a wildcard
            items = [item for item in items if not any("*" in name for name in item.given)]
        if items:
            self.calls += _calls(edit._replace(items=items), names)
            gone = (name for taken, _ in items for name in taken if edit.method != "tie")
            self._replace(gone, (name for _, given in items for name in given))
        return len(items) == len(edit.items)

    def _replace(self, old: Iterable[str], new: Iterable[str]) -> None:
        for name in old:
            del self.names[name]
        self.names.update(dict.fromkeys(new))


def plan(case: Case, allow: Collection[str] | str = (), layout: Layout = None, heads: int | None = None) -> Plan:
    allowed = {allow} if isinstance(allow, str) else set(allow)
    if wrong := allowed - set(CHOICES):
        raise ArgumentError(f"allow= takes {', '.join(CHOICES)}, not {wrong.pop()!r}.")
    if allowed >= {TRANSPOSE_SQUARE, KEEP_SQUARE}:
        raise ArgumentError(f'allow= takes "{TRANSPOSE_SQUARE}" or "{KEEP_SQUARE}", not both.')
    layouts = _stated_layouts(case, layout)
    draft, mended = _Draft(dict.fromkeys(case.stored)), dict[Cause, bool]()
    for cause, recorded in case.edits:
        if recorded.needs == TRANSPOSE_SQUARE and KEEP_SQUARE in allowed:
            mended.setdefault(cause, True)
            continue
        edit = _with_layout(recorded, layouts, heads) if not recorded.needs or recorded.needs in allowed else None
        if not edit:
            draft.skip(recorded)
        mended[cause] = bool(edit and draft.add(edit)) and mended.get(cause, True)
    left = [cause for cause in case.causes.values() if cause.verdict != "harmless" and not mended.get(cause)]
    return Plan(draft.calls, left)


def _stated_layouts(case: Case, layout: Layout) -> Mapping[str, str]:
    fusions = [edit.fusion for _, edit in case.edits if edit.fusion]
    if isinstance(layout, str):
        contents = {fusion.content for fusion in fusions if not fusion.order} or {fusion.content for fusion in fusions}
        if layout == "interleaved" and len(contents) > 1:
            raise ArgumentError(
                "Both q/k/v and gate/up are fused, and are seldom both interleaved. Say which is which: "
                'layout={"qkv": "interleaved", "gate_up": "concatenated"}.'
            )
        layout = dict.fromkeys(contents or ["qkv"], layout)
    stated = layout or {}
    if not (isinstance(stated, Mapping) and set(stated) <= {"qkv", "gate_up"} and set(stated.values()) <= set(Order)):
        raise ArgumentError(
            'layout= is "concatenated" or "interleaved", or a mapping to those from "qkv" and "gate_up".'
        )
    return stated


def _with_layout(edit: Edit, layouts: Mapping[str, str], heads: int | None) -> Edit | None:
    """The edit with its fused layout filled in, or None where nothing says what that is."""
    if not edit.fusion:
        return edit
    fusion = edit.fusion
    order = layouts.get(fusion.content, fusion.order)
    if order != Order.INTERLEAVED:
        return edit if order else None
    groups = heads if heads and fusion.content == "qkv" else fusion.turns
    if not groups:
        raise ArgumentError("No config says how many key/value heads take turns in the fused tensor. Pass heads=.")
    return edit._replace(options={**edit.options, "groups": groups})


def _one_or_list(names: Sequence[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else list(names)


def _calls(edit: Edit, names: Collection[str]) -> Iterator[Call]:
    """The calls that make an edit, with patterns in place of lists of names where that is exact."""
    method, items, args, options = edit.method, edit.items, edit.args, edit.options
    if method == "dequantize":
        yield Call(method, args, options)
    elif method == "tie":
        sources = {item.given[0]: item.taken[0] for item in items}
        yield Call(method, (sources,), options)
    elif method == "concat":
        numbered = Numbered.TAKEN if options.get("stack") else Numbered.NEITHER
        for parts, (whole, *_) in shorthand.for_group(items, names, numbered):
            yield Call(method, (_one_or_list(parts), whole), options)
    elif method == "split":
        is_unstacking = not args  # any other split is told the sizes of its parts
        numbered = Numbered.GIVEN if is_unstacking else Numbered.NEITHER
        for (whole, *_), parts in shorthand.for_group(items, names, numbered):
            yield Call(method, (whole, parts[0] if is_unstacking else list(parts), *args), options)
    else:
        patterns = shorthand.for_selection([item.taken[0] for item in items], names)
        yield Call(method, (_one_or_list(patterns), *args), options)
