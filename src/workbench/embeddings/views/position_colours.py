"""The colour of each row of a position table, for the plot and for the explorer's map. It needs no matplotlib."""

import numpy as np

from workbench.core.types import Array
from workbench.models.positions import Grid
from workbench.views.colours import GREY

SEQUENCE_TITLE, GRID_TITLE = "position (row of the table)", "place in the picture"


def _rgb(*colours: str) -> Array:
    return np.array([list(bytes.fromhex(colour[1:])) for colour in colours]) / 255


# Of the top left, top right, bottom left and bottom right patches. All four show on a light and on a dark ground.
_CORNERS = _rgb("#2f6fe0", "#e0405a", "#1fb58a", "#f0c020")
SEQUENCE_STOPS = _CORNERS[[0, 2, 3, 1]]  # evenly spaced, from the first position to the last


def of_patches(grid: Grid) -> Array:
    """A picture of the grid, as (height, width, 3), in which the corners' colours blend."""
    down, across = np.linspace(0, 1, grid.height)[:, None, None], np.linspace(0, 1, grid.width)[:, None]
    top, bottom = (left + across * (right - left) for left, right in (_CORNERS[:2], _CORNERS[2:]))
    return np.asarray(top + down * (bottom - top)).clip(0, 1)


def of_rows(ids: Array, grid: Grid | None) -> Array:
    """Red, green and blue from 0 to 1 for the rows that are drawn. In a grid, a row that is no patch is grey."""
    if grid:
        before, after = (_rgb(GREY).repeat(len(names), axis=0) for names in (grid.before, grid.after))
        return np.asarray(np.vstack([before, of_patches(grid).reshape(-1, 3), after])[ids])
    shares, stops = (ids - ids.min()) / (np.ptp(ids) or 1), np.linspace(0, 1, len(SEQUENCE_STOPS))
    return np.column_stack([np.interp(shares, stops, channel) for channel in SEQUENCE_STOPS.T])


def as_hex(colours: Array) -> list[str]:
    return ["#" + bytes(colour).hex() for colour in np.rint(colours * 255).astype(np.uint8).reshape(-1, 3)]
