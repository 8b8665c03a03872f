"""A zoomable heatmap of any lazy array. The kernel sends tiles the size of the screen; the browser colours them."""

from collections.abc import Mapping, Sequence
from typing import Any

import traitlets

from workbench.analysis.heatmap import Pair, Plane, shown_axes
from workbench.core.arrays import LazyArray
from workbench.core.errors import ArgumentError
from workbench.core.scan import ExecutorLike
from workbench.core.text import byte_size
from workbench.views.colours import HEATMAP
from workbench.views.widgets.base import Answering, script

_MOST_CELLS = 2048  # along one side of a tile


class Heatmap(Answering):
    """`labels` say what each axis stands for. `show` puts in another array, or None for none."""

    _esm = script("heatmap_paint.js", "heatmap.js")

    _spec = traitlets.Dict().tag(sync=True)
    _array: LazyArray | None
    _planes: dict[tuple[Pair, ...], Plane]  # by the positions held on spare axes

    def __init__(
        self,
        array: LazyArray | None = None,
        labels: Sequence[str] = (),
        *,
        height: int = 360,
        executor: ExecutorLike = None,
    ) -> None:
        self._height, self._executor = height, executor
        super().__init__(_spec=self._take(array, labels, 0))

    def show(self, array: LazyArray | None, labels: Sequence[str] = ()) -> None:
        self._spec = self._take(array, labels, self._spec["version"] + 1)

    def close(self) -> None:
        self._array, self._planes = None, {}
        super().close()

    def _take(self, array: LazyArray | None, labels: Sequence[str], version: int) -> dict[str, Any]:
        self._array, self._planes = array, {}
        if array is None or not array.size:
            return {"version": version}
        return {
            "version": version,
            "shape": array.shape,
            "axes": shown_axes(array.shape),
            "labels": list(labels),
            "complex": array.dtype.kind == "complex",
            "size": byte_size(array.nbytes),
            "height": self._height,
            "colours": HEATMAP,
        }

    def _plane(self, version: int, at: Mapping[str, int]) -> Plane:
        if self._array is None or version != self._spec["version"]:
            raise ArgumentError("This heatmap now shows something else.")
        held = tuple(sorted((int(axis), position) for axis, position in at.items()))
        if held not in self._planes:
            # The plane over all slices costs the most to make, so it stays while the sliders move.
            self._planes = {key: plane for key, plane in self._planes.items() if not key}
            self._planes[held] = Plane(self._array, dict(held), self._executor)
        return self._planes[held]

    def _answer_tile(
        self, version: int, at: Mapping[str, int], cells: Pair, rows: Pair, columns: Pair
    ) -> dict[str, Any]:
        down, across = (min(max(int(count), 1), _MOST_CELLS) for count in cells)
        tile = self._plane(version, at).tile((down, across), rows, columns)
        scale = tile.colour_scale()
        return {
            "shape": tile.values.shape,
            "origin": tile.origin,
            "step": tile.step,
            "scale": scale._asdict() | {"ringed": scale.has_far_outlier},
            "wide": tile.values.itemsize == 8,
            "data": tile.values.tobytes(),
        }

    def _answer_peak(self, version: int, at: Mapping[str, int]) -> dict[str, Any]:
        index, value = self._plane(version, at).peak()
        return {"index": index, "value": repr(value)}  # JSON has no NaN
