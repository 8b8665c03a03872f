"""What a report takes, and where those things came from."""

import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.compare.diff import Diff
from workbench.compare.history import History
from workbench.core.checkpoint import Checkpoint
from workbench.core.errors import ArgumentError
from workbench.core.sources import ByteSource, FileSource
from workbench.diagnosis.diagnosis import Diagnosis
from workbench.lora.adapter import Adapter
from workbench.reports.privacy import Redactor
from workbench.store.store import Store, open
from workbench.store.tensor import Tensor


def is_figure(item: Any) -> bool:
    """Whether it is a matplotlib figure or a part of one. If matplotlib was never imported, nothing is."""
    artists = sys.modules.get("matplotlib.artist")
    return artists is not None and isinstance(item, artists.Artist) and item.figure is not None


def _is_result(item: Any) -> bool:
    """Only our own displays are taken, since another library's may hold scripts, paths or links."""
    display = getattr(type(item), "_repr_html_", None)
    return getattr(display, "__module__", "").startswith("workbench.")


def accepted(item: Any, position: int) -> Any:
    """The item as a report shows it. What is no text, table, figure or result is opened as a store."""
    if isinstance(item, str | pd.DataFrame | pd.Series | Store) or is_figure(item) or _is_result(item):
        return item
    if isinstance(item, np.ndarray) and item.dtype == object and item.size and is_figure(item.flat[0]):
        return item.flat[0]  # the axes of one figure, as pandas returns them
    if hasattr(item, "__dlpack__"):  # an array of any framework
        return open({"array": item})["array"]
    try:
        return open(item)
    except ArgumentError as error:
        if isinstance(item, os.PathLike):
            raise
        advice = "Pass the result itself, and not its explore()." if hasattr(item, "comm") else ""
        if isinstance(item, list | tuple):
            advice = "Spread a list of items: wb.report(*items)."
        raise ArgumentError(
            f"Item {position} of the report is a {type(item).__name__}. A report takes text, DataFrames, matplotlib "
            f"figures, stores, tensors and the workbench's results. {advice}".rstrip()
        ) from error


def _checkpoints(item: Any) -> list[Checkpoint]:
    if isinstance(item, Store):
        return [item.checkpoint]
    if isinstance(item, Diff):
        return [item.a.checkpoint, item.b.checkpoint]
    if isinstance(item, History):
        return [store.checkpoint for store in item.stores.values()]
    if isinstance(item, Adapter):
        return [item.store.checkpoint]
    if isinstance(item, Diagnosis):
        return [side for side in (item._case.found, item._case.expected.tensors) if isinstance(side, Checkpoint)]
    return []


def sources(items: Sequence[Any]) -> list[ByteSource]:
    """The files that the items are read from."""
    found = [source for item in items if isinstance(item, Tensor) for source in item.lazy.sources()]
    for item in items:
        for checkpoint in _checkpoints(item):
            found += (checkpoint.opened or checkpoint.listing).sources()
    return list(dict.fromkeys(source.origin for source in found))


def _tensor_names(item: Any) -> Iterator[str]:
    for checkpoint in _checkpoints(item):
        yield from checkpoint.listing.names.tolist()
    if isinstance(item, Tensor):
        yield item.name
    if isinstance(item, Diagnosis):
        yield from item._case.want
    if isinstance(item, Diff):
        yield from (name for side in item._given for name in side.listing.names.tolist())
    table = item.table if isinstance(item, Diagnosis) else item
    if isinstance(table, pd.DataFrame | pd.Series) and table.index.name == "name":
        yield from map(str, table.index.tolist())


def _opened_as(checkpoint: Checkpoint) -> list[str]:
    """The paths that its name may hold. A merge's has those of its inputs, which we know only by their files."""
    if os.path.lexists(checkpoint.name):
        return [checkpoint.name]
    files = [source.path for source in checkpoint.listing.sources() if isinstance(source, FileSource)]
    places, here = {*files, *(file.parent for file in files)}, Path.cwd()
    return [str(place) for place in (*places, *(p.relative_to(here) for p in places if p.is_relative_to(here)))]


def redactor(items: Sequence[Any]) -> Redactor:
    opened = [path for item in items for checkpoint in _checkpoints(item) for path in _opened_as(checkpoint)]
    opened += [item._case.expected.name for item in items if isinstance(item, Diagnosis)]
    files = (source.name for source in sources(items) if isinstance(source, FileSource))
    return Redactor(opened, files, (name for item in items for name in _tensor_names(item)))
