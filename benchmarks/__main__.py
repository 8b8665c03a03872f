"""Print each job's time beside its peer's, the cost of plain reading, and peak memory, as a Markdown table."""

import argparse
import compileall
import importlib
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import workbench
from benchmarks.harness import Result, measure
from benchmarks.inputs import Inputs

AREAS = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))


def milliseconds(seconds: float | None) -> str:
    return "" if seconds is None else f"{1000 * seconds:,.{1 if seconds < 0.01 else 0}f}"


def row(result: Result) -> list[str]:
    case = result.case
    goals = [f"{case.target:.3g}x" if case.target else "", f"{case.limit_ms:,.0f} ms" if case.limit_ms else ""]
    goal = ", ".join(filter(None, goals))
    return [
        case.name,
        milliseconds(result.ours),
        case.peer_name,
        milliseconds(result.peer),
        f"{result.ratio:,.{2 if result.ratio < 10 else 0}f}x" if result.ratio else "",
        goal and f"{goal}: {'met' if result.met else 'MISSED'}",
        milliseconds(result.reading),
        "" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:,.0f}",
    ]


def run_area(area: str, arguments: argparse.Namespace) -> None:
    for case in importlib.import_module(f"benchmarks.bench_{area}").cases(Inputs(arguments.data, arguments.scale)):
        if re.search(arguments.only, case.name):
            print("|", " | ".join(row(measure(case, arguments.runs))), "|", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("areas", nargs="*", help=f"any of {', '.join(AREAS)}; all by default")
    parser.add_argument("--only", default="", help="a regular expression that a job's name must contain")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="shrink the inputs; the targets are for 1")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "workbench-benchmarks"))
    arguments = parser.parse_args()

    compileall.compile_dir(workbench.__path__[0], quiet=2)  # as an installed copy is, and the peers are
    print("| Job | Ours (ms) | Peer | Peer (ms) | Ratio | Target | Reading (ms) | Peak (MB) |")
    print("|---|--:|---|--:|--:|---|--:|--:|", flush=True)
    failed = 0
    for area in arguments.areas or AREAS:
        # A process for each area, so that one peer's threads and memory do not weigh on the next.
        child = "import pickle, sys, benchmarks.__main__ as m; m.run_area(*pickle.load(sys.stdin.buffer))"
        failed |= subprocess.run([sys.executable, "-c", child], input=pickle.dumps((area, arguments))).returncode
    return failed


if __name__ == "__main__":
    sys.exit(main())
