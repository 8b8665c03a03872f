"""Fuzz one format's parser with atheris, outside CI:

    python -m tests.formats.fuzz pytorch -max_total_time=120

The seeds are what the format's suite classes write, and any files named after the format. Options go to libFuzzer.
An input that gives anything but a store or a `WorkbenchError` is saved as crash-*, timeout-* or oom-*.
"""

import importlib
import pkgutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["workbench.formats"]):
    import workbench as wb
    from workbench import formats
    from workbench.core.folders import LocalFolder
    from workbench.core.sources import MemorySource
    from workbench.formats import registry
    from workbench.formats.base import File

    for found in pkgutil.iter_modules(formats.__path__):
        importlib.import_module(f"workbench.formats.{found.name}")

LIMITS = ["-timeout=20", "-rss_limit_mb=2500", "-malloc_limit_mb=512", "-max_len=16384", "-print_final_stats=1"]


def suites(name):
    """The suite classes of a format, from the test files that mention it."""
    from tests.formats.suite import FormatSuite

    shown = name.replace("_", " ")
    for path in Path(__file__).parent.glob("test_*.py"):
        if f'format = "{shown}"' in path.read_text(encoding="utf-8"):
            for value in vars(importlib.import_module(f"tests.formats.{path.stem}")).values():
                if isinstance(value, type) and issubclass(value, FormatSuite) and value.format == shown:
                    yield value()


def read_some(checkpoint):
    listing = checkpoint.listing
    repr(dict(checkpoint.metadata)), listing.counted, listing.order
    for row in range(min(len(listing), 8)):
        if listing.params[row] < 100_000 and row not in listing.unreadable:
            with suppress(wb.WorkbenchError):
                assert listing.array(row).values().shape == listing.shapes[row]


def main(name, *arguments):
    module = importlib.import_module(f"workbench.formats.{name}")
    work = Path(tempfile.mkdtemp(prefix=f"fuzz-{name}-"))
    (work / "corpus").mkdir()
    seeds = [Path(argument) for argument in arguments if not argument.startswith("-")]
    for suite in suites(name):
        for dtype in dict.fromkeys((suite.dtypes[-1], suite.dtypes[0])):
            path = suite.write(Path(tempfile.mkdtemp(dir=work)), suite.arrays(dtype))
            seeds.append(suite.corruptible(path)[0])
    for number, seed in enumerate(seeds):
        (work / "corpus" / str(number)).write_bytes(seed.read_bytes())

    def open_one(data):
        with suppress(wb.WorkbenchError):
            if name in registry.FOLDER_FORMATS:  # its index is fuzzed, beside sound data files
                seeds[-1].write_bytes(data)
                read_some(module.read_folder(LocalFolder(path)))
            elif module.recognise(file := File(MemorySource(data), seeds[-1].name, LocalFolder(seeds[-1].parent))):
                read_some(module.read(file))

    options = [argument for argument in arguments if argument.startswith("-")]
    atheris.Setup([sys.argv[0], *LIMITS, f"-artifact_prefix={work}/", *options, str(work / "corpus")], open_one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
