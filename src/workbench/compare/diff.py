"""`wb.diff`: what differs between two checkpoints."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, SupportsFloat

import numpy as np
import pandas as pd

from workbench.compare.distances import compare, difference, row_distances, with_lost, worst_first
from workbench.compare.gaps import Tolerance
from workbench.compare.pairing import Pair, pair_up, shared_memory
from workbench.compare.renamed import with_renamed
from workbench.compare.views.diff import MEASURES, diff_explorer, diff_figure, diff_page, diff_text
from workbench.core import layout
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError, warn
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, shape_text, some
from workbench.embeddings.table import find_token_table
from workbench.embeddings.views.display import TokenFrame
from workbench.models.axes import axis_labels
from workbench.models.counts import WEIGHTS, part_column
from workbench.store.store import Store, open
from workbench.store.tensor import Tensor

_MOVED_TOKENS = 10

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from workbench.views.widgets.explorer import Explorer


def diff(a: Any, b: Any, *, atol: float = 0.0, rtol: float = 0.0, executor: ExecutorLike = None) -> "Diff":
    """Compare every value of `b` with the baseline `a`, across formats, dtypes and naming schemes.

    Values count as equal when |b - a| <= atol + rtol * |a|, and NaN in the same place on both sides does too.
    Two traces are compared in the order of execution, and `.first_bad` is the module at which they part.

    >>> changes = wb.diff({"w": np.array([3.0, 4.0]), "old": np.ones(1)}, {"w": np.array([3.0, 5.0])})
    >>> changes.table[["status", "max_abs", "rel_l2"]]
           status  max_abs  rel_l2
    name
    w     changed      1.0     0.2
    old   removed      NaN     NaN
    """
    if not all(isinstance(limit, SupportsFloat) and float(limit) >= 0 for limit in (atol, rtol)):
        raise ArgumentError(f"atol and rtol must be zero or more, not {atol!r:.60} and {rtol!r:.60}.")
    a, b = open(a), open(b)
    if (own := a._own_diff(b, float(atol), float(rtol), executor)) is not None:
        return own
    before, after = a.checkpoint, b.checkpoint
    pair = pair_up(before, after)
    tolerance = Tolerance(float(atol), float(rtol))
    table = compare(pair.a.listing, pair.b.listing, tolerance, executor)
    check_shared_memory(pair.a.listing, pair.b.listing, table, "Both sides")
    pair, table = with_renamed(pair, with_lost(table, [*before.absent, *after.absent]), executor)
    table = _weights_first(worst_first(table), pair)
    gaps = list(filter(None, map(why_incomplete, (before, after))))
    if table.empty:
        gaps.append("Neither side has any tensor, so nothing was compared.")
    notes = [f"Values within atol={atol:g}, rtol={rtol:g} count as equal."] if any(tolerance) else []
    pair = pair._replace(notes=gaps + notes + pair.notes)
    return Diff(pair, table, executor, complete=not gaps, given=(before, after))


def _weights_first(table: pd.DataFrame, pair: Pair) -> pd.DataFrame:
    """Add the `part` column, and put the weights that differ before the other tensors that do."""
    parts = part_column(pair.a.listing).reindex(table.index)
    if parts.isna().any():  # what only b has, and what both have lost
        parts = parts.fillna(part_column(pair.b.listing)).fillna(WEIGHTS)
    order = np.lexsort((parts != WEIGHTS, table["status"] == "same"))
    return table.assign(part=parts.array).iloc[order]


def why_incomplete(checkpoint: Checkpoint) -> str | None:
    """Why its files may hold, or may have held, values that its listing does not give."""
    if checkpoint.damage:
        return f"{checkpoint.title} is damaged: {checkpoint.damage[0].message}"
    if checkpoint.gaps:
        return f"{checkpoint.title} is incomplete: {checkpoint.gaps[0].message}"
    if checkpoint.absent:
        return f"{checkpoint.title} lacks {plural(len(checkpoint.absent), 'tensor')}: {some(checkpoint.absent, 3)}."
    return None


def check_shared_memory(a: Listing, b: Listing, changes: pd.DataFrame, sides: str) -> None:
    """A baseline that is a live view moves with the model, so finding no change against it would mean nothing."""
    shared = shared_memory(a, b)
    if not shared:
        return
    message = (
        f"{sides} share memory for {plural(len(shared), 'tensor')} ({some(shared, 3)}), so those cannot differ. "
        "A store over a model or arrays is a live view: take the baseline with wb.open(model).copy()."
    )
    if (changes["status"] == "same").all():
        raise ArgumentError(message)
    warn(message)  # two models may share their frozen weights on purpose


class Diff:
    """The result of `wb.diff`.

    `table` has a row for each name, the worst weights first: `status`, `max_abs`, `rel_l2` (the norm of b - a over
    that of a), `cosine`, `differing` (a count of values), both sides' shapes and dtypes, and `part` ("weights",
    "optimiser" or "other"). A `renamed` row is under a's name, and `name_b` has the other.
    `a` and `b` are the stores as they were compared, and `notes` say how they were lined up.
    """

    def __init__(
        self,
        pair: Pair,
        table: pd.DataFrame,
        executor: ExecutorLike,
        *,
        complete: bool,
        given: Sequence[Checkpoint] = (),
    ) -> None:
        self.a, self.b, self.notes, self.table = Store(pair.a), Store(pair.b), pair.notes, table
        self._executor, self._complete = executor, complete
        self._given = given  # both sides under their own names, of which the notes quote pieces

    @property
    def same(self) -> bool:
        """Whether both sides have the same names, shapes, dtypes and values. Never true if a side is damaged."""
        return self._complete and bool((self.table["status"] == "same").all())

    def __getitem__(self, name: str) -> Tensor:
        """b - a for one tensor, lazily: index it, plot it or explore it like any other.

        >>> wb.diff({"w": np.array([3, 4])}, {"w": np.array([3, 6])})["w"].numpy()
        array([0., 2.])
        """
        a, b = self.a[name], self.b[name]
        if a.shape != b.shape:
            raise ArgumentError(
                f"{name!r} is {shape_text(a.shape)} in a and {shape_text(b.shape)} in b, so it has no difference. "
                "wb.diagnose(b, a) says why; rows() compares the rows that both have."
            )
        return Tensor(name, difference(a.lazy, b.lazy), self.a.config)

    def rows(self, name: str | None = None, k: int | None = 20, tokenizer: Any = None) -> pd.DataFrame:
        """The `k` rows of the token table, or of the matrix `name`, that moved most.

        Columns: `id`, `token`, `distance`, and `rel_l2`, the distance over the row's norm in `a`. Where the
        vocabulary grew, the rows that both sides have are compared.

        >>> wb.diff({"w": np.eye(3)}, {"w": np.diag([1, 3.0, 2])}).rows("w", k=2)[["id", "distance"]]
           id  distance
        0   1       2.0
        1   2       1.0
        """
        if k is not None and layout.whole_number(k, "k") < 0:
            raise ArgumentError(f"k is the number of rows, or None for all that moved, not {k}.")
        name = name or find_token_table(self.a.checkpoint)
        a, b = self.a[name], self.b[name]
        if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
            shapes = f"{shape_text(a.shape)} in a and {shape_text(b.shape)} in b"
            raise ArgumentError(f"rows() needs matrices of one width, and {name!r} is {shapes}.")
        common = [slice(0, min(len(a), len(b)))]
        distances, norms = row_distances(layout.crop(a.lazy, common), layout.crop(b.lazy, common), self._executor)
        ids = np.argsort(-np.nan_to_num(distances, nan=np.inf), kind="stable")[:k]
        ids = ids[distances[ids] != 0]
        tables = (side.embeddings(name, tokenizer) for side in (self.a, self.b))
        texts = next((table for table in tables if table.tokenizer), None)
        with np.errstate(all="ignore"):
            relative = distances[ids] / norms[ids]
        tokens = pd.Series([texts.token(row) if texts else "" for row in ids.tolist()], dtype=str)
        return TokenFrame({"id": ids, "token": tokens, "distance": distances[ids], "rel_l2": relative})

    def plot(self, kind: str = "rel_l2", *, ax: Any = None, title: str | None = None) -> "Figure":
        """A column of the table by layer and module or, given a tensor's name, the heatmap of its difference."""
        from workbench.views.figures import drawn

        if kind in MEASURES:
            return drawn(lambda: diff_figure(self.table, kind), ax, title)
        return self[kind].plot(ax=ax, title=title, executor=self._executor)

    def explore(self) -> "Explorer":
        """The table with a heatmap of each difference. Its `selection` is the chosen rows of `table`."""
        return diff_explorer(self.table, self._names, lambda name: self[name].lazy, self._moved_tokens, self._executor)

    def _moved_tokens(self, name: str) -> Callable[[], pd.DataFrame] | None:
        """For a matrix with one row a token, the call that gives its `rows`."""
        shape = self.b[name].shape
        if len(shape) == 2 and axis_labels(name, shape, self.b.config or self.a.config)[0] == "vocabulary":
            return partial(self.rows, name, _MOVED_TOKENS)
        return None

    @property
    def _names(self) -> tuple[str, str]:
        return self.a.checkpoint.name, self.b.checkpoint.name

    def _whole_text(self) -> str:
        """As `repr`, with every row that differs."""
        return diff_text(self.table, self._names, self.notes, self.same, most=None)

    def __repr__(self) -> str:
        return diff_text(self.table, self._names, self.notes, self.same)

    def _repr_html_(self) -> str:
        return diff_page(self.table, self._names, self.notes, self.same)
