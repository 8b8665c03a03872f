"""At pickle protocols 2 and 3, Paddle cuts an array of over 1 GiB into flat slices, and lists them beside it."""

from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core import layout
from workbench.core.errors import FormatError
from workbench.core.listing import Listing, count_values
from workbench.formats.numpy_header import is_shape

_RECORDS, _SHAPE, _SLICES = "UnpackBigParamInfor@@.", ".OriginShape", ".slices"


def rejoined(listing: Listing, metadata: dict[str, Any], where: str) -> Listing:
    """The listing with each such array whole, as `paddle.load` gives it. Their records leave `metadata`."""
    arrays, names, is_used = {}, listing.names.copy(), np.zeros(len(listing), bool)
    for key in [key for key in metadata if key.startswith(_RECORDS) and key.endswith(_SHAPE)]:
        record = key.removesuffix(_SHAPE)
        name, shape, slices = record.removeprefix(_RECORDS), metadata.pop(key), metadata.pop(record + _SLICES, None)
        expected = [f"{name}@@.{number}" for number in range(len(slices))] if isinstance(slices, list) else []
        rows = [listing.rows[part] for part in expected if part in listing]
        if not rows or slices != expected or name in listing or not _fill(listing, rows, shape, where):
            raise FormatError(
                f"In {where}, Paddle's slices of {name!r:.200} do not make up its shape. Download or save it again."
            )
        arrays[rows[0]] = layout.reshape(layout.concatenate([listing.array(row) for row in rows], 0), shape)
        names[rows[0]], is_used[rows[1:]] = name, True
    return replace(listing.with_arrays(arrays), names=names).take(~is_used) if arrays else listing


def _fill(listing: Listing, rows: list[int], shape: Any, where: str) -> bool:
    are_alike = len(set(listing.dtypes[rows])) == 1 and all(len(sizes) == 1 for sizes in listing.shapes[rows])
    return are_alike and is_shape(shape) and bool(listing.params[rows].sum() == count_values([shape], where)[0])
