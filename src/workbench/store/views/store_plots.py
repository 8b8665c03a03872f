"""The plots of a whole store. Importing this imports matplotlib."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.scan import ExecutorLike
from workbench.core.text import plural, short_count
from workbench.measures.by_unit import unit_stats
from workbench.measures.spectra import SPECTRUM_COLUMNS, spectra
from workbench.measures.stats import STATISTICS, listing_stats
from workbench.models.counts import value_counts
from workbench.models.description import tensor_table
from workbench.quantised import detect
from workbench.store.given_values import placed
from workbench.store.views.overview import beside_weights
from workbench.store.views.unit_plots import UNITS, by_unit
from workbench.views import plots
from workbench.views.figures import footnote

_KINDS = ("params", "dtypes", *STATISTICS, *SPECTRUM_COLUMNS)


def store_figure(checkpoint: Checkpoint, kind: Any, by: str | None, executor: ExecutorLike) -> Figure:
    listing = checkpoint.listing
    if by is not None:
        if not isinstance(kind, str) or kind not in STATISTICS:
            raise ArgumentError(f'by= goes with one of {", ".join(STATISTICS)}, as in plot("norm", by="head").')
        return _values_figure(listing, unit_stats(checkpoint, by, executor)[kind])
    if isinstance(kind, pd.Series | pd.DataFrame | Mapping):
        return _values_figure(listing, kind)
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ArgumentError(
            f"A store has no plot called {kind!r:.60}. Use {', '.join(_KINDS)}, or a Series indexed by name."
        )
    if kind in STATISTICS:
        return plots.by_layer(listing_stats(listing, executor), kind)
    if kind in SPECTRUM_COLUMNS:
        table = spectra(checkpoint, executor)
        if table.empty:
            raise ArgumentError(f"{kind} is a measure of matrices of floats, and {checkpoint.title} has none.")
        return plots.by_layer(table, kind)
    table = tensor_table(listing)
    if kind == "dtypes":
        return plots.dtypes(table[listing.counted[listing.order]])

    counts = value_counts(listing)
    rest = beside_weights(counts)
    if rest and not counts.weights.any():
        return plots.parameters(table[listing.counted[listing.order]], " and ".join(rest))
    weights = table[counts.weights[listing.order] > 0] if counts.weights.any() else table
    figure = plots.parameters(weights, "stored values" if detect(checkpoint) else "parameters")
    if rest:
        footnote(figure, "Not drawn: " + ", ".join(f"{short_count(count)} {label}" for label, count in rest.items()))
    return figure


def _values_figure(listing: Listing, values: Any) -> Figure:
    table, name, others = placed(listing, values)
    notes = [f"not drawn: {plural(others, 'tensor')} that this store lacks"] if others else []
    if unit := next((unit for unit in UNITS if unit in table), None):
        return by_unit(table, name, unit, notes)
    figure = plots.by_layer(table, "value", name=name)
    if notes:
        footnote(figure, *notes)
    return figure
