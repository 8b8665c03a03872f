"""Time each job beside its best peer, and print its row of docs/performance.md."""

import argparse
import compileall
import importlib
import multiprocessing
import sys
import tempfile
from itertools import groupby
from pathlib import Path

import workbench
from benchmarks import catalogue, page
from benchmarks.harness import CannotRun, measure
from benchmarks.inputs import Inputs


def run_area(benchmarks: list[catalogue.Benchmark], arguments: argparse.Namespace) -> None:
    for benchmark in benchmarks:
        make_case = getattr(importlib.import_module(benchmark.module), benchmark.function)
        inputs = Inputs(arguments.data, arguments.scale)
        with inputs.cleanup:
            try:
                case = make_case(inputs)
            except CannotRun as why:
                print(f"Skipped {benchmark.name}: {why}.", file=sys.stderr, flush=True)
                continue
            row = page.row(benchmark.name, case, measure(case, arguments.runs))
        print(row, flush=True)
        if arguments.write:
            page.PATH.write_text(page.with_row(page.PATH.read_text("utf-8"), benchmark, row), "utf-8")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="areas (listing) or jobs (listing.gguf); all by default")
    parser.add_argument("--list", action="store_true", help="print the names and stop")
    parser.add_argument("--write", action="store_true", help="also put each row into docs/performance.md")
    parser.add_argument("--runs", type=int, default=5, help="how many runs each median is taken over")
    parser.add_argument("--scale", type=float, default=1, help="shrink the inputs; titles and targets are for 1")
    default_data = Path(tempfile.gettempdir(), "workbench-benchmarks")
    parser.add_argument("--data", type=Path, default=default_data, help="where inputs are kept between runs")
    arguments = parser.parse_args()

    if arguments.runs < 1 or arguments.scale <= 0:
        parser.error("--runs and --scale must be above 0")
    if arguments.write and arguments.scale != 1:
        parser.error("--write needs full-size inputs: leave out --scale")
    try:
        chosen = catalogue.select(arguments.names)
    except LookupError as error:
        parser.error(str(error))
    if arguments.list:
        print(*(benchmark.name for benchmark in chosen), sep="\n")
        return 0

    compileall.compile_dir(workbench.__path__[0], quiet=2)  # as an installed copy is, and the peers are
    print(page.HEADER, flush=True)
    failed = []
    for area, benchmarks in groupby(chosen, lambda benchmark: benchmark.area):
        # A process for each area, so that one peer's threads and memory do not weigh on the next.
        process = multiprocessing.get_context("spawn").Process(target=run_area, args=(list(benchmarks), arguments))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(area)
    if failed:
        print(f"These areas stopped early: {', '.join(failed)}", file=sys.stderr)
    return 1 if failed else 0
