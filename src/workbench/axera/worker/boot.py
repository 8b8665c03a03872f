"""Turns the sources that came over the link into a package in memory, and starts the server."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import IO

PACKAGE = "workbench_worker"


class _Importer:
    def __init__(self, sources: dict[str, str]) -> None:
        self._sources = {f"{PACKAGE}.{name}".removesuffix(".__init__"): text for name, text in sources.items()}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=name == PACKAGE) if name in self._sources else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], f"<{module.__name__}>", "exec"), vars(module))


def boot(sources: dict[str, str], requests: IO[bytes]) -> None:
    sys.meta_path.insert(0, _Importer(sources))
    importlib.import_module(f"{PACKAGE}.server").main(requests)
