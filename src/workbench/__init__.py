"""Tensor Workbench: any model checkpoint as a pandas table.

>>> import workbench as wb
>>> store = wb.example()
>>> store.select("*.mlp.*").table["params"].sum() < store.table["params"].sum()
np.True_
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench import axera, gemma, lora
    from workbench.accelerators import accelerator
    from workbench.api.diagnosis import diagnose
    from workbench.api.diff import diff
    from workbench.api.example import example
    from workbench.api.history import history
    from workbench.api.store import Store, open
    from workbench.api.tensor import Tensor
    from workbench.core.errors import WorkbenchError, WorkbenchWarning
    from workbench.views.number_formats import NumberFormats

__version__ = "0.1.0"
__all__ = [
    "NumberFormats",
    "Store",
    "Tensor",
    "WorkbenchError",
    "WorkbenchWarning",
    "accelerator",
    "axera",
    "diagnose",
    "diff",
    "example",
    "gemma",
    "history",
    "lora",
    "open",
]

# Each name is imported when first used, so that a call pays only for what it needs.
_HOMES = {
    "NumberFormats": "views.number_formats",
    "Store": "api.store",
    "Tensor": "api.tensor",
    "WorkbenchError": "core.errors",
    "WorkbenchWarning": "core.errors",
    "accelerator": "accelerators",
    "diagnose": "api.diagnosis",
    "diff": "api.diff",
    "example": "api.example",
    "history": "api.history",
    "open": "api.store",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"workbench.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"workbench.{name}")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
