"""Values that a user worked out for each tensor, lined up with a store for its plot and its explorer."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.errors import ArgumentError
from workbench.core.listing import Listing
from workbench.core.text import plural, some
from workbench.models.description import places_of, tensor_table

_UNNAMED = "value"
_DESCRIPTIVE = ("layer", "module", "shape", "matrix")  # our own results carry these beside their measures


class Placed(NamedTuple):
    table: pd.DataFrame  # `value`, `layer`, `module`, and any further levels of the values' index
    name: str
    others: int  # tensors that have values but are not in this store, as after a selection


def placed(listing: Listing, values: "pd.Series[Any] | pd.DataFrame | Mapping[str, Any]") -> Placed:
    if isinstance(values, pd.DataFrame):
        measures = [column for column in values if column not in _DESCRIPTIVE]
        if len(measures) != 1:
            raise ArgumentError(f"A plot shows one column. Choose among {some(measures, 12)}, as in table[column].")
        values = values[measures[0]]
    series = values if isinstance(values, pd.Series) else pd.Series(dict(values))
    series, others = _own_part(listing, series)
    for value in series.dropna().tolist():
        if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
            raise ArgumentError(f"A plot needs one real number for each tensor, not {value!r:.60}.")
    numbers = series.to_numpy(np.float64, na_value=np.nan)
    rows = np.array([listing.rows[name] for name in series.index.get_level_values(0)], np.intp)
    levels = {str(name): series.index.get_level_values(at) for at, name in enumerate(series.index.names) if at}
    table = pd.DataFrame(levels | places_of(listing, rows) | {"value": numbers})
    return Placed(table, _UNNAMED if series.name is None else str(series.name), others)


def explorer_columns(listing: Listing, columns: Any, taken: Iterable[str] = ()) -> pd.DataFrame:
    """A Series, a DataFrame or a mapping of Series, with the rows of `Store.table` and no heading that is `taken`."""
    if isinstance(columns, pd.Series):
        columns = {_UNNAMED if columns.name is None else columns.name: columns}
    elif isinstance(columns, pd.DataFrame):
        columns = {name: column for name, column in columns.items() if name not in _DESCRIPTIVE}
    if not isinstance(columns, Mapping) or not all(isinstance(each, pd.Series) for each in columns.values()):
        raise ArgumentError(
            "columns= takes a Series or a DataFrame indexed by name, such as store.apply(…) or store.spectra() gives, "
            f"or a mapping from heading to Series, not {columns!r:.60}."
        )
    table = tensor_table(listing)
    result = {}
    for name, column in columns.items():
        heading = f"{name} (given)" if name in (*table.columns, *taken, "name", "part", "tied") else str(name)
        column, _ = _own_part(listing, column)
        by_name = column.set_axis(column.index.get_level_values(0))
        if not by_name.index.is_unique:  # a row for each head or expert
            if not pd.api.types.is_numeric_dtype(by_name):
                continue
            heading, by_name = f"{heading} (mean)", by_name.groupby(level=0).mean()
        result[heading] = by_name.reindex(table.index)
    return pd.DataFrame(result, table.index)


def _own_part(listing: Listing, values: "pd.Series[Any]") -> "tuple[pd.Series[Any], int]":
    """The values for this store's tensors, by the index's first level, and how many other names there are."""
    names = values.index.get_level_values(0)
    unknown = [name for name in names.unique() if name not in listing]
    is_own = ~names.isin(unknown)
    if unknown and not is_own.any():
        raise ArgumentError(
            f"The values must be indexed by this store's tensor names. It lacks {plural(len(unknown), 'name')}: "
            f"{some(map(repr, unknown), 3)}. Use the store that they were measured on."
        )
    return values[is_own], len(unknown)
