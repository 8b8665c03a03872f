"""AXERA NPUs: inspect compiled models, run them on a board or a card, and hold them against the CPU."""

from workbench.axera.comparison import Comparison, compare
from workbench.axera.cpu import reference
from workbench.axera.device import Device, connect
from workbench.axera.errors import ContextError, DeviceError
from workbench.axera.generation import Generation
from workbench.axera.language_model import LanguageModel

__all__ = [
    "Comparison",
    "ContextError",
    "Device",
    "DeviceError",
    "Generation",
    "LanguageModel",
    "compare",
    "connect",
    "reference",
]
