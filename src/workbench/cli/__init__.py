"""The `workbench` command: a thin skin on the library, one module a subcommand.

Each module has `configure(parser)` and `run(arguments) -> int`.
"""

import argparse
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from workbench import __version__
from workbench.core.errors import WorkbenchError
from workbench.core.text import printable_lines, public_message

COMMANDS = {
    "lab": "start JupyterLab on the tour notebook",
    "show": "list a checkpoint's tensors",
    "check": "say what is wrong with a checkpoint",
    "diff": "compare the values of two checkpoints",
    "diagnose": "say why a checkpoint does not fit a model",
    "convert": "write a checkpoint or an adapter in another format or dtype",
    "merge": "merge models: an average, SLERP, TIES or DARE",
    "axera": "test a board or a card",
}
OK, FAILED, ERROR, INTERRUPTED = 0, 1, 2, 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(public_message(message))  # it quotes the arguments


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(
        "workbench",
        description="Look inside model checkpoints.",
        epilog="Exit status: 1 for a failed check or a difference, 2 for an error.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".", allow_abbrev=False)
        if words[:1] == [name]:  # the others are not even imported
            module = importlib.import_module(f"workbench.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    arguments, unknown = parser.parse_known_args(words)
    if unknown and words[0] != "lab":
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    arguments.passed_through = unknown

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            return int(arguments.run(arguments))
    except BrokenPipeError:  # as in `workbench show model | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return OK
    except (WorkbenchError, OSError) as error:
        _report("error", error)
        return ERROR
    except KeyboardInterrupt as interrupt:
        if interrupt.args:
            _report("note", interrupt)
        return INTERRUPTED


def run() -> NoReturn:
    """`main` as a process of its own, where collecting garbage during imports and at exit would take a fifth of it."""
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def _report(kind: str, message: object) -> None:
    print(f"workbench: {kind}:", printable_lines(public_message(str(message))), file=sys.stderr)
