"""Advice on a failed pass that is the same from a trace and from the error's text. It needs no torch."""

from workbench.core.text import plural
from workbench.core.tiles import Shape

BROADCASTING = "Shapes are lined up from the right, and each pair of sizes must be equal or have a 1."


def for_channels(taken: int, given: int) -> str:
    return f"Build it for {plural(given, 'channel')}, or change what comes before it to give {taken}."


def for_channels_last(taken: int, shape: Shape, channel_axis: int) -> str | None:
    """None unless the input's last axis has the number of channels that the layer takes."""
    if shape[-1:] != (taken,):
        return None
    return f"The last axis has {taken}, and torch puts channels first. Use x.movedim(-1, {channel_axis})."
