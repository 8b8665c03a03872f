"""`wb.history`: how a training run moved each tensor."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.analysis.diff import Tolerance, compare
from workbench.api.diff import warn_of_shared_memory
from workbench.api.store import Store, open
from workbench.convert.alignment import align
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.selection import Selector
from workbench.formats.steps import find_steps
from workbench.views import history as views

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class FirstNaN(NamedTuple):
    step: int
    name: str


def history(sources: Any, select: Selector = None, *, executor: ExecutorLike = None) -> "History":
    """Follow a run in step order.

    `sources` is a glob, a run's folder, a list of checkpoints, or a mapping from step to checkpoint. Steps are read
    from the names; a list whose names have none is taken in its order. `select` is as in `Store.select`.

    >>> run = wb.history({100: {"w": np.array([3.0, 4.0])}, 200: {"w": np.array([3.0, 5.0])}})
    >>> run.table[["step", "abs_max", "rel_l2"]]
          step  abs_max  rel_l2
    name
    w      100      4.0     NaN
    w      200      5.0     0.2
    """
    stores: dict[int, Store] = {}
    tables: list[pd.DataFrame] = []
    before: Store | None = None
    for step, source in find_steps(sources).items():
        store = open(source)
        if stores:  # a run that was resumed under a wrapper changes its names
            first = next(iter(stores.values())).checkpoint
            store = Store(replace(store.checkpoint, listing=align(store.checkpoint, first).listing))
        stores[step], chosen = store, store.select(select)
        if not chosen:
            why = "has no tensors" if select is None else f"has no tensor that matches {select!r:.100}"
            raise ArgumentError(f"Step {step} ({store.checkpoint.name}) {why}.")
        table = chosen.stats(executor=executor)
        table.insert(0, "step", step)
        moved: Any = np.nan
        if before:
            pair = before.checkpoint.listing, chosen.checkpoint.listing
            warn_of_shared_memory(*pair, "Two steps")
            moved = compare(*pair, Tolerance(), executor)["rel_l2"]
        table.insert(len(table.columns) - 2, "rel_l2", moved)
        tables.append(table)
        before = chosen
    return History(stores, pd.concat(tables))


class History:
    """The result of `wb.history`.

    `table` has a row for each step and tensor: `step`, the columns of `Store.stats`, and `rel_l2`, the size of the
    update since the step before over the tensor's norm then. `stores` has each step's store.
    """

    def __init__(self, stores: dict[int, Store], table: pd.DataFrame) -> None:
        self.stores, self.table = stores, table

    @property
    def steps(self) -> list[int]:
        return list(self.stores)

    @property
    def first_nan(self) -> FirstNaN | None:
        """The first step with a NaN, and its first such tensor in the table's order; None where there is none."""
        bad = self.table[self.table["nans"].fillna(0) > 0]
        return FirstNaN(int(bad["step"].iloc[0]), bad.index[0]) if len(bad) else None

    def plot(self, kind: str | None = None) -> "Figure":
        """The norm and the update size over the steps, by layer and by module; or any one column of `table`."""
        columns = ["norm", "rel_l2"] if kind is None else [kind]
        choices = [name for name in self.table.columns if name not in ("step", "layer", "module")]
        if columns[0] not in choices:
            raise ArgumentError(f"There is no column {kind!r} to plot. Choose from {', '.join(choices)}.")
        return views.plot(self.table, columns)

    def __repr__(self) -> str:
        return views.text(self.table)

    def _repr_html_(self) -> str:
        return views.page(self.table)
