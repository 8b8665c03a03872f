"""The vendors, and how each is asked for its devices."""

import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from workbench.accelerators import reports
from workbench.accelerators.processes import kill_group
from workbench.accelerators.reports import Card
from workbench.core.text import printable

TOOL_SECONDS = 15  # a driver that is not kept loaded takes several seconds to answer
BOARD_FILES = Path("/proc/ax_proc")
CARD_TOOLS = "/usr/bin/axcl"  # AXERA's installer puts it on the PATH of login shells only

Query = tuple[Sequence[str], Callable[[str], list[Card]]]
_CSV: Query = (f"--query-gpu={','.join(reports.QUERY_FIELDS)}", "--format=csv,noheader"), reports.query_csv
_TABLE: Query = (), reports.boxed_table


class NoDevicesError(Exception):
    """Carries the reason; callers report it rather than raise it."""


@dataclass(frozen=True)
class Vendor:
    name: str
    title: str
    aliases: tuple[str, ...]
    runtime: str
    device: str  # the device type, as torch spells it
    tool: str
    queries: tuple[Query, ...]  # each is tried when the one before it finds nothing
    visibility: tuple[str, ...] = ()  # the variables that hide devices from a process
    install: str = ""

    def cards(self) -> list[Card]:
        if self.name == "axera" and (board := _axera_board()):
            return [board]
        program, problems = shutil.which(self.tool) or shutil.which(self.tool, path=CARD_TOOLS), []
        if program is None:
            raise NoDevicesError(f"{self.tool} is not on PATH")
        for arguments, parse in self.queries:
            status, output = _run([program, *arguments])
            if cards := parse(output):  # nvidia-smi fails as a whole when just one card has fallen off the bus
                return cards
            said = printable(" ".join(output.split())[:200])
            problems.append(f"{f'failed with status {status}' if status else 'lists no devices'}{said and ': '}{said}")
        raise NoDevicesError(f"{self.tool} {problems[0]}")


# The order of `auto`. The first three come before NVIDIA, since their PyTorch builds can pose as CUDA.
VENDORS = (
    Vendor(
        "metax",
        "MetaX",
        ("maca", "muxi", "mx"),
        "maca",
        "cuda",
        "mx-smi",
        (_TABLE, (("--show-memory",), reports.metax_memory)),
        ("MACA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
        "MetaX's build of PyTorch for your MACA version",
    ),
    Vendor(
        "iluvatar",
        "Iluvatar",
        ("ix", "tianshu", "天数"),
        "corex",
        "cuda",
        "ixsmi",
        (_CSV, _TABLE),
        ("CUDA_VISIBLE_DEVICES",),
        "Iluvatar's CoreX build of PyTorch",
    ),
    Vendor(
        "mthreads",
        "Moore Threads",
        ("musa", "moorethreads", "摩尔线程"),
        "musa",
        "musa",
        "mthreads-gmi",
        (((), reports.mthreads_table),),
        ("MUSA_VISIBLE_DEVICES",),
        "PyTorch with torch_musa",
    ),
    Vendor(
        "nvidia",
        "NVIDIA",
        ("cuda",),
        "cuda",
        "cuda",
        "nvidia-smi",
        (_CSV, _TABLE),
        ("CUDA_VISIBLE_DEVICES",),
        "a CUDA build of PyTorch that your driver supports",
    ),
    Vendor("axera", "AXERA", ("axcl", "ax650"), "axengine", "npu", "axcl-smi", (_TABLE,), install="pyaxengine"),
)


def _run(command: list[str]) -> tuple[int, str]:
    """A tool's status and output. Unlike `subprocess.run`, it returns even if a stuck driver keeps the tool alive."""
    tool = Path(command[0]).name
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise NoDevicesError(f"{tool} could not be started: {error.strerror}") from None
        try:
            status = process.wait(TOOL_SECONDS)
        except subprocess.TimeoutExpired:
            raise NoDevicesError(f"{tool} did not answer within {TOOL_SECONDS} seconds") from None
        finally:
            if process.returncode is None:
                kill_group(process, 1)
        output.seek(0)
        return status, output.read(1 << 20)


def _axera_board() -> Card | None:
    """The NPU of the board that this runs on. A card's host has no such files."""
    try:
        memory, chip = ((BOARD_FILES / name).read_text(errors="replace") for name in ("mem_cmm_info", "chip_type"))
    except OSError:
        return None
    return reports.axera_board(chip, memory)


def processor() -> Card:
    import psutil

    memory = psutil.virtual_memory()
    return Card(0, platform.processor() or platform.machine(), memory.total, memory.total - memory.available)
