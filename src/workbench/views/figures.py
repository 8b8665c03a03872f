"""What every matplotlib plot shares. Importing this imports matplotlib, so import plot modules on first use."""

import io
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import ceil
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, ticker
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import GraphicsContextBase
from matplotlib.backends.backend_agg import FigureCanvasAgg, RendererAgg
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure
from matplotlib.path import Path
from matplotlib.transforms import ScaledTranslation

from workbench.core.errors import ArgumentError
from workbench.core.text import number, plural, printable, short_count
from workbench.core.types import Array
from workbench.views.colours import GREY, HEATMAP, PALETTE
from workbench.views.fonts import has_glyph, use_fallback_fonts

TITLE_POINTS, TEXT_POINTS, SMALL_POINTS = 11, 9, 8.5
LARGEST_ON_AXIS = 1e300  # matplotlib's own arithmetic overflows near the largest float64
_MOST_TICKS = 18
_RAMPS: Any = HEATMAP["light"]
DIVERGING = colors.LinearSegmentedColormap.from_list("workbench", [*_RAMPS["negative"][:0:-1], *_RAMPS["positive"]])
SEQUENTIAL = colormaps["viridis"]
_given_axes: ContextVar[tuple[Axes, ...]] = ContextVar("given_axes", default=())  # by the caller, as `ax=`


class _GreyInk(GraphicsContextBase):
    """Draws black lines and text in grey. Images and fills, whose colours may be data, are left alone."""

    def set_foreground(self, fg: Any, *_: Any, **__: Any) -> None:
        *rgb, alpha = colors.to_rgba(fg)
        super().set_foreground(fg if any(rgb) else (GREY, alpha))


class _NotebookCanvas(FigureCanvasAgg):
    def get_renderer(self) -> RendererAgg:
        renderer: Any = super().get_renderer()
        renderer.new_gc = _GreyInk
        return renderer  # type: ignore[no-any-return]


class NotebookFigure(Figure):
    """A figure that shows itself once in a notebook, with no pyplot state to leak.

    A saved notebook is read in light and dark themes, so there it has no ground and grey ink. `savefig` is as usual.
    """

    panels: Sequence[Axes] = ()  # the axes with data, and not colour bars

    def draw(self, renderer: Any) -> None:
        use_fallback_fonts(self)
        super().draw(renderer)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image, canvas = io.BytesIO(), self.canvas
        grounds = [patch for patch in (self.patch, *(axes.patch for axes in self.axes)) if patch.get_visible()]
        try:
            for ground in grounds:
                ground.set_visible(False)
            _NotebookCanvas(self).print_png(image, metadata={"Software": None})  # savefig would draw it twice
        finally:
            for ground in grounds:
                ground.set_visible(True)
            self.set_canvas(canvas)
        return image.getvalue(), {"width": round(self.get_figwidth() * 96)}

    def _ipython_display_(self) -> None:
        """Once pyplot has been used, its own formatter would otherwise take the place of `_repr_png_`."""
        from IPython.display import display

        image, size = self._repr_png_()
        display({"image/png": image, "text/plain": repr(self)}, metadata={"image/png": size}, raw=True)


def drawn(draw: Callable[[], Figure], ax: Any = None, title: str | None = None) -> Figure:
    """Give any plot `ax=` and `title=`. `draw` gets its axes from `new_figure`."""
    given = () if ax is None else tuple(np.ravel(np.array(ax, object)))
    if ax is not None and not (given and all(isinstance(each, Axes) for each in given)):
        raise ArgumentError(f"ax= takes matplotlib axes, as plt.subplots() gives them, not {ax!r:.60}.")
    token = _given_axes.set(given)
    try:
        figure = draw()
        if title is not None:
            panels = _panels(figure)
            if len(panels) > 1 or (panels[0].get_title() if given else figure.get_suptitle()):
                set_heading(figure, label(title, 200))
            else:
                set_title(panels[0], title, 200)
        for axes in _given_axes.get():
            use_fallback_fonts(axes)
        return figure
    finally:
        _given_axes.reset(token)


def given_axes() -> tuple[Axes, ...]:
    """The caller's axes for the plot that is being drawn, if any."""
    return _given_axes.get()


def _panels(figure: Any) -> Sequence[Axes]:
    return given_axes() or figure.panels


def new_figure(width: float = 8, height: float = 4, **grid: Any) -> tuple[Figure, Any]:
    """A figure in inches and its axes; or the caller's, inside `drawn`."""
    figure: Any
    if given_axes():
        figure, axes = given_axes()[0].get_figure(root=True), _as_grid(given_axes(), **grid)
        _given_axes.set(tuple(np.ravel(axes)))
    else:
        figure = NotebookFigure(figsize=(width, height), dpi=144, layout="constrained")
        axes = figure.subplots(**grid)
        figure.panels = figure.axes
    for each in _panels(figure):
        each.spines[["top", "right"]].set_visible(False)
        if not each.has_data():  # or a second plot on the same axes would repeat the first one's colour
            each.set_prop_cycle(color=PALETTE)
        _size_text(each, TEXT_POINTS)
    return figure, axes


def _as_grid(given: Sequence[Axes], nrows: int = 1, ncols: int = 1, squeeze: bool = True, **options: Any) -> Any:
    """The caller's axes, arranged as `subplots` would give them. A single one makes way for several panels."""
    count, place = nrows * ncols, given[0].get_subplotspec()
    if len(given) == 1 and count > 1 and place is not None:
        cells: Any = place.subgridspec(nrows, ncols, width_ratios=options.get("width_ratios"))
        given[0].remove()
        return cells.subplots(sharex=options.get("sharex", False), squeeze=squeeze)
    if len(given) != count:
        raise ArgumentError(f"This plot has {plural(count, 'panel')}, and ax= gives {len(given)}.")
    axes = np.array(given, object).reshape(nrows, ncols)
    return axes.squeeze()[()] if squeeze else axes


def _size_text(axes: Axes, tick_points: float) -> None:
    axes.tick_params(labelsize=tick_points)
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(TEXT_POINTS)


def set_title(axes: Axes, text: str, width: int = 80) -> None:
    axes.set_title(label(text, width), loc="left", y=1, fontsize=TITLE_POINTS)  # finding y is slow


def set_heading(figure: Figure, labelled: str) -> None:
    """A title over all panels, from text that has been through `label`. A caller's figure keeps its own."""
    if given_axes():
        given_axes()[0].set_title(labelled, y=1.1, fontsize=TITLE_POINTS)
    else:
        figure.suptitle(labelled, x=0.01, ha="left", fontsize=TITLE_POINTS)


def add_legend(figure: Figure, *entries: Any, loc: Any, ncols: int, **style: Any) -> None:
    """A legend at `loc` outside the axes. On a caller's figure, it stays inside them."""
    style = {"frameon": False, "fontsize": TEXT_POINTS} | style
    if given_axes():
        given_axes()[-1].legend(*entries, **style | {"frameon": True})
    else:
        figure.legend(*entries, loc=loc, ncols=ncols, **style)


def footnote(figure: Figure, text: str) -> None:
    """A line under the whole figure, such as what it leaves out."""
    style: dict[str, Any] = {"ha": "left", "fontsize": SMALL_POINTS, "color": GREY}
    if given_axes():
        axes = given_axes()[0]
        above = axes.xaxis.label if axes.xaxis.get_visible() and axes.get_xlabel() else axes.transAxes
        place: dict[str, Any] = {"xycoords": (axes.transAxes, above), "textcoords": "offset points", "va": "top"}
        axes.annotate(label(text, 120), (0, 0), (0, -4), **place, **style)
    else:
        figure.supxlabel(label(text, 120), x=0.01, **style)


def colour_bar(shades: Any, axes: Any, **options: Any) -> Colorbar:
    """The key of an image's colours, beside one or several axes."""
    bar: Colorbar = np.ravel(axes)[0].figure.colorbar(shades, ax=axes, pad=0.02, **options)
    bar.formatter = ticker.FuncFormatter(lambda tick, _: number(tick))
    bar.minorticks_off()
    bar.ax.spines[:].set_visible(False)
    _size_text(bar.ax, SMALL_POINTS)
    return bar


def log_counts(axes: Axes, most: int) -> None:
    """A scale of counts on which a lone one still has a bar."""
    axes.set(yscale="log", ylim=(0.6, max(most, 10) * 1.5))
    axes.yaxis.set_major_formatter(lambda count, _: short_count(count))
    axes.yaxis.set_minor_locator(ticker.NullLocator())


def depth_ticks(axes: Axes, names: Sequence[str], layers: Array) -> None:
    """Label stages that run along the x axis: by layer where there are layers, and otherwise by name.

    `layers` has NaN for a stage outside the layers.
    """
    is_named = np.isnan(layers)
    starts = np.flatnonzero(~is_named)
    starts = starts[np.diff(layers[starts], prepend=-1) != 0]
    has_layers = len(starts) > 1
    if not has_layers:
        is_named, starts = np.ones(len(names), bool), starts[:0]
    ticks = {int(place): f"{layers[place]:.0f}" for place in starts[:: ceil(len(starts) / _MOST_TICKS) or 1]}
    numbered, room = len(ticks), len(names) / (2 * _MOST_TICKS)
    for place in np.flatnonzero(is_named).tolist():
        name = names[place]
        if place and names[place - 1].startswith(f"{name}."):  # a container, which ends with its last child
            continue
        if all(abs(place - taken) >= room for taken in ticks):
            last = name.rpartition(".")[2]
            ticks[place] = label(last if has_layers and not last.isdigit() else name, 22)
    axes.set_xticks(list(ticks), list(ticks.values()))
    for tick in axes.get_xticklabels()[numbered:]:
        tick.set(rotation=40, ha="right", rotation_mode="anchor")
    if has_layers:
        axes.set_xlabel("layer")
        # Level with the slanted names, and not under them.
        axes.xaxis.set_label_coords(0.5, 0, axes.transAxes + ScaledTranslation(0, -0.28, axes.figure.dpi_scale_trans))


def mark_place(axes: Axes, place: int, text: str, colour: str) -> None:
    """A band over one stage on the x axis, with a few words beside its top. Set the axis's limits first."""
    start, stop = axes.get_xlim()
    half = max(0.5, (stop - start) / 300)
    axes.axvspan(place - half, place + half, color=colour, alpha=0.15, linewidth=0)
    is_late = place > (start + stop) / 2
    x, side = (place - half, "right") if is_late else (place + half, "left")
    where = axes.get_xaxis_transform()
    axes.text(x, 0.98, f" {label(text)} ", color=colour, ha=side, va="top", size=TEXT_POINTS, transform=where)


def clip_to_cells(grid: Artist, corners: Array, size: tuple[float, float]) -> None:
    """Show a grid only in rectangles at these corners. Unlike white lines, the gaps suit any ground."""
    assert grid.axes
    outlines = corners[:, None] + np.multiply([(0, 0), (1, 0), (1, 1), (0, 1)], size)
    grid.set_clip_path(Path.make_compound_path_from_polys(outlines), grid.axes.transData)


def label(text: object, width: int = 60) -> str:
    """A user's text for a plot: `$` stays a dollar sign, and a character that no font has shows as its escape."""
    shown = (c if has_glyph(c) else c.encode("unicode_escape").decode() for c in printable(str(text), width))
    return "".join(shown).replace("$", r"\$")
