"""`workbench diagnose`"""

import argparse
import sys
from pathlib import Path

import workbench as wb
from workbench.cli import FAILED, OK
from workbench.cli.output import add_json, print_json
from workbench.core import limits
from workbench.core.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("found", nargs="?", help="a file, folder, glob, URL or hf://owner/name")
    parser.add_argument("expected", nargs="?", help="a config.json or another checkpoint; by default its own config")
    parser.add_argument("--error", metavar="FILE", help="read a loader's error from this file, or with - from stdin")
    add_json(parser)


def _read_error(name: str) -> str:
    with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
        data = file.read(limits.ERROR_CHARACTERS + 1)
    # Only ASCII matters in an error, and dropping NULs reads PowerShell's UTF-16 logs too.
    return data.replace(b"\0", b"").decode(errors="replace")


def run(arguments: argparse.Namespace) -> int:
    if (arguments.found is None) == (arguments.error is None):
        raise ArgumentError("Give either a checkpoint, and perhaps what it should fit, or --error FILE.")
    error = None if arguments.error is None else _read_error(arguments.error)
    diagnosis = wb.diagnose(arguments.found, arguments.expected, error=error)
    if arguments.json:
        code = diagnosis.code() if error is None else None
        print_json({"fits": diagnosis.fits, "causes": diagnosis.causes, "tensors": diagnosis.table, "repair": code})
    else:
        print(diagnosis)
    return OK if diagnosis.fits else FAILED
