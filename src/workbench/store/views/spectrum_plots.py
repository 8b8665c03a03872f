"""A tensor's singular values. Importing this imports matplotlib."""

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from workbench.core.errors import ArgumentError
from workbench.core.text import number
from workbench.core.types import Array
from workbench.measures.spectra import summarise
from workbench.views.colours import PALETTE
from workbench.views.figures import LARGEST_ON_AXIS, SMALL_POINTS

_MOST_LINES = 512
_DEPTH = 1e-4  # of the axis, below the largest value


def draw_spectrum(axes: Axes, name: str, values: Array) -> str:
    """Both axes are logarithmic, so a power law is a straight line. It returns the note to go with them."""
    lines = values.reshape(-1, values.shape[-1])
    if (lines[:, 0] > LARGEST_ON_AXIS).any():
        raise ArgumentError(
            f"{name!r} has singular values beyond {LARGEST_ON_AXIS:g}, which do not fit on an axis. "
            "Use singular_values()."
        )
    drawn = lines[np.isfinite(lines[:, 0]) & (lines[:, 0] > 0)][:_MOST_LINES]
    if not len(drawn):
        why = "is all zeros" if (lines[:, 0] == 0).all() else "has values that are not finite"
        raise ArgumentError(f"{name!r} {why}, so it has no spectrum to draw.")
    places = np.arange(1, lines.shape[1] + 1)
    axes.set(xscale="log", yscale="log", xlabel="place, from the largest", ylabel="singular value")
    if values.ndim > 1:
        axes.plot(places, drawn.T, color=PALETTE[0], lw=0.8, alpha=max(0.15, len(drawn) ** -0.5))
        notes = [
            f"a line for each of {len(drawn):,} matrices" + (f", of {len(lines):,}" if len(drawn) < len(lines) else "")
        ]
    else:
        axes.plot(places, values, ".-", ms=4, lw=0.8)
        found = summarise(values)
        notes = [
            f"stable rank {found.stable_rank:,.1f}",
            f"effective rank {found.effective_rank:,.1f} of {len(values):,}",
        ]
        if found.tail:
            # Where the density of s² falls as the power -alpha, the nth largest s falls as this power of n.
            tail = places[: found.tail]
            fit = values[found.tail - 1] * (tail / found.tail) ** (-0.5 / (found.alpha - 1))
            axes.plot(tail, fit, "--", color=PALETTE[1], label=f"power law, alpha {found.alpha:.2f}", scaley=False)
            axes.legend(frameon=False, fontsize=SMALL_POINTS)
    floor = max(drawn.min(), drawn[:, 0].min() * _DEPTH)
    axes.set_ylim(floor / 1.3, drawn.max() * 1.5)
    if below := int((drawn < floor).sum()):
        notes.append(f"{below:,} below the axis")
    for axis, span in ((axes.xaxis, len(places)), (axes.yaxis, drawn.max() / floor)):
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if span < 100 else (1,)))
        axis.set_major_formatter(lambda tick, _: number(tick))
        axis.set_minor_locator(ticker.NullLocator())
    return " · ".join(notes)
