"""Which accelerator this machine has."""

import os
from functools import cache

from workbench.accelerators.info import Accelerator, detect
from workbench.accelerators.vendors import VENDORS
from workbench.core.errors import ArgumentError

__all__ = ["Accelerator", "accelerator"]

_NAMES = {"auto": "auto", "cpu": "cpu"} | {
    alias: vendor.name for vendor in VENDORS for alias in (vendor.name, *vendor.aliases)
}
_detect_once = cache(detect)


def accelerator(name: str | None = None, refresh: bool = False) -> Accelerator:
    """The accelerator called `name`, else the one in the `ACCELERATOR` variable, else the first that is found.

    The order is MetaX, Iluvatar, Moore Threads, NVIDIA, AXERA, then the CPU. A named vendor that is absent comes
    back with `available=False`. Answers are kept until `refresh=True`. torch is not imported.

    >>> cpu = wb.accelerator("cpu")
    >>> cpu.vendor, cpu.available, cpu.reason
    ('cpu', True, 'The CPU was forced by the argument.')
    """
    given = str(name or "").strip()
    origin = "the argument" if given else "the ACCELERATOR variable"
    wanted = given or os.environ.get("ACCELERATOR", "").strip() or "auto"
    if wanted.lower() not in _NAMES:
        choices = ", ".join(f"{vendor.name} ({', '.join(vendor.aliases)})" for vendor in VENDORS)
        raise ArgumentError(f"Unknown accelerator {wanted!r} in {origin}. Choose from auto, cpu, {choices}.")
    if refresh:
        _detect_once.cache_clear()
    choice = _NAMES[wanted.lower()]
    return _detect_once(choice, origin if choice == "cpu" else "")
