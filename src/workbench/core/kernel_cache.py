"""Telling Numba's disk cache when a kernel is out of date.

Numba watches only the file that defines a kernel, although helpers and constants from other files are compiled
into it too.
"""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache

_COMPILER_PACKAGES = ("numba", "llvmlite")


class KernelCache(FunctionCache):
    """A cache that is valid while the kernel's file, its helpers' files and their constants keep their content."""

    def __init__(self, function: Callable[..., Any], decorator_module: str) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _fingerprint([function.__module__, decorator_module])


def _fingerprint(module_names: list[str]) -> bytes:
    """A hash of these modules, and of the modules of compiled code that they import, directly or not."""
    own_packages = {_package(name) for name in module_names}
    digest, pending = hashlib.sha256(), list(module_names)
    for name in pending:  # the list grows as helpers are found
        digest.update(_source_hash(name))
        for value in _globals(name):
            for constant in _constants(value):
                digest.update(constant)
            origin = _origin(value)
            is_ours = origin not in pending and _package(origin) in own_packages
            if is_ours and (_package(type(value).__module__) in _COMPILER_PACKAGES or _uses_compiler(origin)):
                pending.append(origin)
    return digest.digest()


@cache
def _source_hash(module_name: str) -> bytes:
    """Read once, so that it describes the code that this process loaded, even if the file is edited later."""
    return hashlib.sha256(inspect.getsource(sys.modules[module_name]).encode()).digest()


def _globals(module_name: str) -> list[Any]:
    """A module's own values. Python adds others, with two underscores, that differ from run to run."""
    return [value for name, value in vars(sys.modules[module_name]).items() if not name.startswith("__")]


def _constants(value: Any) -> Iterator[bytes]:
    """The numbers in a global. Numba freezes them into a kernel, whichever file they came from."""
    if isinstance(value, tuple):
        for item in value:
            yield from _constants(item)
    elif isinstance(value, int | float | np.generic):
        yield repr(value).encode()
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()


def _uses_compiler(module_name: str) -> bool:
    """Whether a module holds kernels or uses Numba itself, and so may have code that is compiled into others."""
    return any(
        _package(origin) in _COMPILER_PACKAGES
        for value in _globals(module_name)
        for origin in (_origin(value), type(value).__module__)
    )


def _origin(value: Any) -> str:
    """The name of the module that defines a value, or "" if it does not say."""
    if isinstance(value, ModuleType):
        return value.__name__
    return getattr(value, "__module__", None) or ""


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]
