"""`TraceDiff`, which `wb.diff` gives for two traces."""

from collections import defaultdict
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench.compare.diff import Diff, why_incomplete
from workbench.core.arrays import MemoryArray
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, shape_text, some
from workbench.models.description import tensor_table
from workbench.store.store import Store
from workbench.store.tensor import Tensor
from workbench.tracing.gaps import without_shared_extremes
from workbench.tracing.layouts import Part, real_values
from workbench.tracing.parting import Activation, Pairing, Parting, Status
from workbench.tracing.precision import coarser
from workbench.tracing.record import ROOT, Record
from workbench.tracing.views import parting as views

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.views.widgets.explorer import Explorer

_SAME_INPUT = 0.01  # between the norms of two inputs; a cast to bfloat16 moves one by less


def activations(checkpoint: Checkpoint, record: Record) -> list[Activation]:
    """The outputs that have values, in order. A cast since they were recorded counts towards their rounding."""
    listing, found = checkpoint.listing, []
    for place, output in enumerate(record.outputs):
        if output.name in listing and not output.is_gradient:
            array = listing[output.name]
            if array.size and not array.why_unreadable:
                precision = coarser(output.precision, array.dtype.name)
                found.append(Activation(output.name, array, record.calls[output.call], place, precision))
    return found


def _share_of(output: Activation, part: Part | None) -> Fraction:
    return Fraction(part.stop - part.start, output.array.shape[part.axis]) if part else Fraction(1)


class TraceDiff(Diff):
    """The result of `wb.diff` for two traces.

    `table` has a row for each output of `b`, in the order of execution: `status`, `partner` (its counterpart in `a`),
    `error` (the root mean square over rows of |b - a| / |a|), `tolerance` and `max_abs`. The status is "same",
    "rounding", "changed", "recovered" (it differs, but what follows from it agrees) or "unpaired".
    """

    def __init__(
        self, a: Store, b: Store, records: tuple[Record, Record], atol: float, rtol: float, executor: ExecutorLike
    ) -> None:
        self.a, self.b, self._records, self._executor = a, b, records, executor
        self._given = a.checkpoint, b.checkpoint
        self._baseline, outputs = activations(a.checkpoint, records[0]), activations(b.checkpoint, records[1])
        self._pairings = {
            each.output.name: each for each in Parting(self._baseline, outputs, records[1], atol, rtol).pairings
        }
        self._first = next((each for each in self._pairings.values() if each.status == Status.CHANGED), None)
        failed = records[1].failure and not records[0].failure
        if not failed and not any(each.partners for each in self._pairings.values()):
            raise ArgumentError(
                f"No output of {b.checkpoint.title} has a counterpart in {a.checkpoint.title}, so there is nothing to "
                "compare. Trace two versions of one model, with the same weights and the same input."
            )
        self.table = self._table()
        self._gaps = list(self._what_was_missed())
        self.notes = [*self._gaps, *self._remarks()]

    @property
    def first_bad(self) -> str | None:
        """The path, in `b`, of the first module whose output differs beyond rounding; None if none does.

        Where all agrees until `b` alone raises, it is the module that raised.
        """
        if self._first:
            return self._first.output.call.path
        ours, theirs = self._records[1], self._records[0]
        return ours.calls[ours.failure.call].path if ours.failure and not theirs.failure else None

    @property
    def same(self) -> bool:
        """Whether the two agree, within rounding, all the way to their last outputs."""
        return self.first_bad is None and not self._gaps

    @property
    def verdict(self) -> str:
        """The finding, in a sentence or two."""
        if self._first:
            return self._why_bad(self._first)
        if failure := self.first_bad and self._records[1].failure:
            return f"No output differs until b raises. {failure.explanation}"
        errors = self.table["error"][self.table["status"].isin([Status.SAME, Status.ROUNDING])]
        found = f"{len(errors):,} of {plural(len(self.table), 'output')}"
        how = f"are within rounding (the largest error is {views.share(errors.max())})"
        if not errors.any():
            how = "are equal"
        unpaired = int((self.table["status"] == Status.UNPAIRED).sum())
        rest = f", and {plural(unpaired, 'has', 'have')} no counterpart in a" if unpaired else ""
        return f"{'The two agree' if self.same else 'Not known to agree'}: {found} {how}{rest}."

    def _why_bad(self, bad: Pairing) -> str:
        assert bad.gap
        theirs, ours = self._baseline[bad.partners[0].place], bad.output
        start = f"They part at `{ours.name}`"
        partner = "a's" if theirs.name == ours.name else f"a's `{theirs.name}`"
        if theirs.size != ours.size and not bad.partners[0].baseline_layout.part:
            shapes = shape_text(ours.array.shape), shape_text(theirs.array.shape)
            return f"{start}: its shape is {shapes[0]}, and {partner} is {shapes[1]}."
        if np.isinf(bad.gap.max_abs):
            return f"{start}: it and {partner} do not have NaN or Inf in the same places."
        error, tolerance = views.share(bad.gap.error), views.share(bad.tolerance)
        sentence = f"{start}: it is {error} off {partner}, and rounding explains up to {tolerance}."
        if bad.twin is not None:
            return f"{sentence} It has the values of a's `{self._baseline[bad.twin].name}`."
        outputs = self._records[1].outputs
        sources = [self._pairings.get(outputs[source].name) for source in outputs[ours.place].sources]
        if sources and all(source and source.agrees for source in sources):
            names = some((f"`{source.output.name}`" for source in reversed(sources) if source), 3)
            return f"{sentence} It is computed from {names}, where they still agree."
        before = [
            each.output.name for each in self._pairings.values() if each.agrees and each.output.place < ours.place
        ]
        return f"{sentence} The last output to agree before it is `{before[-1]}`." if before else sentence

    def _table(self) -> pd.DataFrame:
        rows = [
            (
                each.status.value,
                " + ".join(self._baseline[partner.place].name for partner in each.partners),
                each.gap.error if each.gap else np.nan,
                each.tolerance,
                each.gap.max_abs if each.gap else np.nan,
            )
            for each in self._pairings.values()
        ]
        index = pd.Index(list(self._pairings), name="name")
        table = pd.DataFrame(rows, index, ["status", "partner", "error", "tolerance", "max_abs"])
        table = table.astype(dict.fromkeys(("error", "tolerance", "max_abs"), float))
        return table.join(tensor_table(self.b.checkpoint.listing)[["shape", "dtype", "layer", "module"]])

    def _what_was_missed(self) -> Iterator[str]:
        yield from filter(None, (why_incomplete(side.checkpoint) for side in (self.a, self.b)))
        for side, record in zip("ab", self._records, strict=True):
            if record.failure:
                where = record.calls[record.failure.call].name
                yield f"The pass of {side} raised in `{where}`, so its trace ends there."
        if self._first or any(record.failure for record in self._records):
            return
        # An output may lack a counterpart, as long as something from the same last call has one.
        pairings = list(self._pairings.values())
        last_a, last_b = self._baseline[-1], pairings[-1].output
        ending = [each for each in pairings if each.output.call is last_b.call]
        # What a model works out on the way does not make up for what it fails to return.
        counted = ending if last_b.call.path == ROOT else pairings
        covered: dict[str, Fraction] = defaultdict(Fraction)  # b may hold an output of a in pieces, or only in part
        for place, part in {(one.place, one.baseline_layout.part) for each in counted for one in each.partners}:
            theirs = self._baseline[place]
            covered[theirs.name] += _share_of(theirs, part)
        paired = {name for name, share in covered.items() if share >= 1}
        if not any(each.agrees for each in ending):
            yield f"b's last output, `{last_b.name}`, has no counterpart in a, so the end of b was not checked."
        elif not self._reaches(last_a, paired):
            yield f"b has no counterpart for all of a's last output, `{last_a.name}`."

    def _reaches(self, last: Activation, paired: set[str]) -> bool:
        """Whether an output of a's last call is paired, or is a repeat of one that is."""
        finals = [each for each in self._baseline if each.call is last.call]
        partners = [each for each in self._baseline if each.name in paired]
        return any(
            np.array_equal(real_values(final.array).ravel(), real_values(partner.array).ravel(), equal_nan=True)
            for final in finals
            for partner in reversed(partners)
            if partner.size == final.size
        )

    def _remarks(self) -> Iterator[str]:
        norms = [record.input_norms for record in self._records]
        if self._first and all(norms) and not np.isclose(max(norms[0]), norms[1], _SAME_INPUT).any():
            yield "The two were given different inputs, which alone would part them."
        for side, record in zip("ab", self._records, strict=True):
            if self._first and record.has_dropout:
                yield f"Dropout was active in {side}. Call model.eval() first, for a pass that can be repeated."
        if recovered := self.table.index[self.table["status"] == Status.RECOVERED].tolist():
            yield f"Different, but what is computed from them agrees again: {some(recovered, 3)}."
        if any(output.is_gradient for output in self._records[1].outputs):
            yield 'Gradients are left out. To compare those, diff the two traces\' select("*.grad").'

    def __getitem__(self, name: str) -> Tensor:
        """b - a for one output of `b`, in its layout."""
        self.b[name]
        pairing = self._pairings.get(name)
        if pairing is None or not pairing.partners:
            raise ArgumentError(f"{name!r} has no counterpart in a, so it has no difference.")
        values = real_values(pairing.output.array)
        difference = np.empty(values.shape, values.dtype)
        for partner in pairing.partners:
            ours = partner.layout.of(values)
            theirs = partner.baseline_layout.of(real_values(self._baseline[partner.place].array))
            if theirs.size != ours.size:
                raise ArgumentError(f"{name!r} is {shape_text(theirs.shape)} in a and {shape_text(ours.shape)} in b.")
            theirs, ours = without_shared_extremes(theirs.reshape(ours.shape), ours)
            with np.errstate(all="ignore"):
                partner.layout.of(difference)[...] = ours - theirs
        return Tensor(name, MemoryArray(difference), {})

    def plot(self, kind: str = "error", *, ax: Any = None, title: str | None = None) -> "Figure":
        """The error by depth or, given an output's name, the heatmap of its difference."""
        from workbench.views.figures import drawn

        if kind == "error":
            return drawn(lambda: views.plot(self.table, self._first.output.name if self._first else None), ax, title)
        return self[kind].plot(ax=ax, title=title, executor=self._executor)

    def explore(self) -> "Explorer":
        """The table with a heatmap of each difference. Its `selection` is the chosen rows of `table`."""
        return views.explorer(self.table, self._names, lambda name: self[name].lazy, self._executor)

    def _whole_text(self) -> str:
        return views.text(self.table, self._names, self.verdict, self.notes, None)

    def __repr__(self) -> str:
        return views.text(self.table, self._names, self.verdict, self.notes, views.MOST_ROWS)

    def _repr_html_(self) -> str:
        tone = "error" if self.first_bad else "ok" if self.same else "warning"
        figure = self.plot() if self.table["error"].gt(0).any() else None
        return views.page(self.table, self._names, tone, self.verdict, self.notes, figure)
