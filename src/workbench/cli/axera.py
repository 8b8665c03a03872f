"""`workbench axera`"""

import argparse
import shlex

from workbench import __version__
from workbench.axera.device.device import Device, connect
from workbench.axera.selftest.checks import selftest
from workbench.axera.selftest.report import ASSUMPTIONS, Status
from workbench.cli import FAILED, OK
from workbench.cli.output import add_json, print_json
from workbench.core.errors import ArgumentError, WorkbenchError

_ON_DEVICE = "device:"


def configure(parser: argparse.ArgumentParser) -> None:
    summary = "check our assumptions on a real board or card, and print a report to send us"
    command = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "selftest",
        help=summary,
        description=summary.capitalize() + ".",
        epilog="Exit status: 1 if a check failed, 2 for an error. 0 says nothing of what is reported as unchecked.",
        allow_abbrev=False,
    )
    command.add_argument("target", help="local, or ssh://[user@]host[:port]")
    command.add_argument(
        "--model",
        nargs="+",
        action="append",
        default=[],
        metavar=("COMPILED", "SOURCE"),
        help=f"an .axmodel or a runtime folder ({_ON_DEVICE}PATH if it is on the device), then perhaps the Hugging "
        "Face model that the folder was compiled from; may be repeated",
    )
    command.add_argument("--python", help="the device's interpreter that has pyaxengine")
    command.add_argument("--card", type=int, help="which AXCL card, from 0")
    command.add_argument("--env", action="append", default=[], metavar="NAME=VALUE", help="for the worker")
    command.add_argument(
        "--ssh-options", type=shlex.split, default=[], help='more arguments for ssh, as "-i board.key"'
    )
    command.add_argument("--folder", help="where uploads go on the device")
    add_json(command)


def run(arguments: argparse.Namespace) -> int:
    if any(len(model) > 2 for model in arguments.model):
        raise ArgumentError("--model takes one compiled model and at most one source. Repeat it for another model.")
    if not all("=" in setting for setting in arguments.env):
        raise ArgumentError("--env takes NAME=VALUE, such as LD_LIBRARY_PATH=/soc/lib.")
    env = dict(setting.split("=", 1) for setting in arguments.env)
    with _connect(arguments, env) as device:
        models = [(_path(device, compiled), *source) for compiled, *source in arguments.model]
        report = selftest(device, models, private=env.values())
    report.facts = {"workbench": __version__} | report.facts
    if arguments.json:
        checks = [
            {"check": name, "status": status, "assumption": ASSUMPTIONS[name].claim}
            | {"results": [{"status": each.status, "detail": each.detail} for each in report.results_of(name)]}
            for name, status in report.statuses.items()
        ]
        print_json({"facts": report.facts, "checks": checks, "measured": report.measured})
    else:
        print(report)
    return FAILED if Status.FAILED in report.statuses.values() else OK


def _connect(arguments: argparse.Namespace, env: dict[str, str]) -> Device:
    options = {name: value for name in ("python", "card", "folder") if (value := getattr(arguments, name)) is not None}
    try:
        return connect(arguments.target, env=env, ssh_options=arguments.ssh_options, **options)
    except WorkbenchError as error:
        if "python=" in str(error):
            raise type(error)(f"{error}\nHere python= is --python, and env= is --env NAME=VALUE.") from None
        raise


def _path(device: Device, text: str) -> str:
    return device.path(text.removeprefix(_ON_DEVICE)) if text.startswith(_ON_DEVICE) else text
