"""`wb.history`: how a training run moved each tensor."""

import os
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from workbench.compare.diff import check_shared_memory, why_incomplete
from workbench.compare.run_log import TrainerLog, find_log
from workbench.compare.run_numbers import Coverage, by_step, has, never_changed, step_rows
from workbench.compare.run_scan import DAMAGE, Measured, StepFailed, measure_steps
from workbench.compare.steps import find_steps
from workbench.compare.views.history import history_figure, history_page, history_text
from workbench.core.errors import ArgumentError, UnreadableError, warn
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, some
from workbench.formats.opening import locate_checkpoint
from workbench.measures.stats import report_unreadable
from workbench.names.alignment import align
from workbench.names.selection import Selector
from workbench.store.store import Store, open

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.compare.views.history_explorer import HistoryExplorer


class FirstNaN(NamedTuple):
    step: int
    name: str


def history(sources: Any, select: Selector = None, *, executor: ExecutorLike = None) -> "History":
    """Follow a run in step order.

    `sources` is a glob, a run's folder, a list of checkpoints, or a mapping from step to checkpoint. Steps are read
    from the names; a list whose names have none is taken in its order. `select` is as in `Store.select`.
    A checkpoint that is damaged or empty does not stop the others from being read: see `History.unread`.

    >>> run = wb.history({100: {"w": np.array([3.0, 4.0])}, 200: {"w": np.array([3.0, 5.0])}})
    >>> run.table[["step", "abs_max", "rel_l2"]]
          step  abs_max  rel_l2
    name
    w      100      4.0     NaN
    w      200      5.0     0.2
    """
    steps = find_steps(sources)
    reader = _Reader(select)
    for step, source in steps.sources.items():
        if isinstance(source, str | os.PathLike):
            locate_checkpoint(source)  # a path that does not exist is a mistake in the call, not a damaged step
        try:
            reader.open(step, source)
        except DAMAGE as error:
            reader.unread[step] = str(error)
    measured = reader.measure(executor)
    unread = dict(sorted(reader.unread.items()))
    for step, why in unread.items():
        if step not in reader.stores:  # the others were warned of as they were opened
            warn(f"Step {step} was not read. {why}")

    tables: list[pd.DataFrame] = []
    for step, rows in measured.items():
        tables.append(step_rows(step, rows.stats, tables[-1] if tables else None, rows.changes["rel_l2"]))
    coverage = Coverage(unread, len(reader.unselected), steps.left_out)
    return History(reader.stores, pd.concat(tables), coverage, never_changed(list(measured.values())))


class _Reader:
    """Opens a run's steps, scans them together, and notes what it did not read."""

    def __init__(self, select: Selector) -> None:
        self._select = select
        self._chosen: dict[int, Listing] = {}
        self.stores: dict[int, Store] = {}
        self.unread: dict[int, str] = {}
        self.unselected: set[str] = set()

    def open(self, step: int, source: Any) -> None:
        store = open(source)
        if self.stores:  # a run that was resumed under a wrapper changes its names
            first = next(iter(self.stores.values())).checkpoint
            store = Store(replace(store.checkpoint, listing=align(store.checkpoint, first).listing))
        chosen, lost = store.select(self._select), why_incomplete(store.checkpoint)
        if not store or (lost and not chosen):
            raise UnreadableError(lost or f"{store.checkpoint.title} has no tensors.")
        if not chosen:
            matching = f"has no tensor that matches {self._select!r:.100}"
            raise ArgumentError(f"Step {step} ({store.checkpoint.name}) {matching}.")

        listing = chosen.checkpoint.listing
        report_unreadable(listing)
        self.stores[step], self._chosen[step] = store, listing
        if len(chosen) < len(store):
            self.unselected |= set(store) - set(chosen)
        if lost:
            self.unread[step] = lost
        elif listing.unreadable:
            names = listing.names[list(listing.unreadable)]
            self.unread[step] = f"The values of {plural(len(names), 'tensor')} cannot be read: {some(names, 3)}."

    def measure(self, executor: ExecutorLike) -> dict[int, Measured]:
        while self._chosen:
            try:
                measured = measure_steps(self._chosen, executor)
            except StepFailed as failure:  # its neighbours have to be compared with each other, so start again
                step, self.unread[step] = failure.args
                del self._chosen[step], self.stores[step]
                continue
            for before, step in pairwise(measured):
                check_shared_memory(self._chosen[before], self._chosen[step], measured[step].changes, "Two steps")
            return measured
        step = min(self.unread)
        raise UnreadableError(f"No step of the run can be read. At step {step}: {self.unread[step]}")


class History:
    """The result of `wb.history`.

    `table` has a row for each step and tensor: `step`, the columns of `Store.stats`, and `rel_l2`, the size of the
    update since the last step that was read over the tensor's norm then. A tensor with a NaN has a `norm` of NaN.
    `part` is "weights", "optimiser" or "other", and each step's weights come first.
    `stores` has each step's store, and `unread` the reason for each step that could not be read whole.
    """

    def __init__(self, stores: dict[int, Store], table: pd.DataFrame, coverage: Coverage, unchanged: list[str]) -> None:
        self.stores, self.table, self.unread = stores, table, dict(coverage.unread)
        self._coverage, self._unchanged = coverage, unchanged

    @property
    def by_step(self) -> pd.DataFrame:
        """Index `step`: `norm`, `median_update`, `largest_update`, `largest_in`, `nans`, `infs`, `complete`.

        The norm and the updates are those of the weights. NaN and Inf are counted in every tensor.

        >>> wb.history({100: {"w": np.array([3.0, 4.0])}, 200: {"w": np.array([6.0, np.nan])}}).by_step["nans"].tolist()
        [0, 1]
        """
        return by_step(self.table, self.unread)

    @property
    def steps(self) -> list[int]:
        return list(self.stores)

    @property
    def first_nan(self) -> FirstNaN | None:
        """The first step with a NaN, and its first such tensor in the table's order; None where there is none.

        Where none was found but some step is in `unread`, the answer is not known, and this raises.
        """
        bad = self.table[has(self.table, "nans")]
        if len(bad):
            return FirstNaN(int(bad["step"].iloc[0]), bad.index[0])
        if self.unread:
            step, why = next(iter(self.unread.items()))
            raise UnreadableError(
                f"No NaN was found, but there may be one in what was not read. At step {step}: {why} "
                "Give wb.history() only the steps that are not in .unread, or see .by_step for what was read."
            )
        return None

    @property
    def frozen(self) -> list[str]:
        """The names whose values are the same at every step that was read. One with a NaN is left out.

        >>> wb.history([{"a": np.ones(2), "b": np.full(2, value)} for value in (1.0, 2.0)]).frozen
        ['a']
        """
        if len(self.stores) < 2:
            raise ArgumentError(
                "Only one step was read, so nothing shows what is frozen. Give wb.history() two or more."
            )
        return list(self._unchanged)

    @cached_property
    def _log(self) -> TrainerLog:
        return find_log({step: store.checkpoint.folder for step, store in self.stores.items()})

    @property
    def log(self) -> pd.DataFrame:
        """What transformers' Trainer logged, such as `loss` and `grad_norm`, with one row a `step`.

        It comes from the last checkpoint's trainer_state.json, and is empty where no checkpoint has one.
        """
        return self._log.table.copy()

    def explore(self, *, executor: ExecutorLike = None) -> "HistoryExplorer":
        """A widget: a slider over the steps, that step's table, and the heatmap of the tensor clicked or of its update.

        Its `step` can be read and set, and its `selection` is a store of the chosen tensors at that step.

        >>> explorer = wb.history({100: {"w": np.ones(2)}, 200: {"w": np.zeros(2)}}).explore()
        >>> explorer.step = 100
        >>> explorer.selection["w"].numpy()
        array([1., 1.])
        >>> explorer.close()
        """
        from workbench.compare.views.history_explorer import HistoryExplorer

        return HistoryExplorer(self.stores, self.table, self._coverage, self._log.beside_steps, executor)

    def plot(self, kind: str | None = None, *, ax: Any = None, title: str | None = None) -> "Figure":
        """The weights' norm and update size over the steps, by layer and by module; or any one column of `table`.

        The Trainer's loss and gradient norm are drawn above them, where the run has a `log`.
        """
        from workbench.views.figures import drawn

        columns = ["norm", "rel_l2"] if kind is None else [kind]
        choices = [name for name in self.table.columns if name not in ("step", "layer", "module", "part")]
        if columns[0] not in choices:
            raise ArgumentError(f"There is no column {kind!r} to plot. Choose from {', '.join(choices)}.")
        log = self._log.beside_steps if kind is None else None
        return drawn(lambda: history_figure(self.table, columns, list(self.unread), log), ax, title)

    def __repr__(self) -> str:
        return history_text(self.table, self._coverage, self._unchanged)

    def _repr_html_(self) -> str:
        return history_page(self.table, self._coverage, self._unchanged)
