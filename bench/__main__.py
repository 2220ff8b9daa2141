"""Times ternd beside its peers, checks every result against float64, and prints tables."""

import argparse
import dataclasses
import sys
from collections.abc import Iterator
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

import torch

from bench import results, rows, startup, tables
from bench.measure import Bench
from bench.peers import NAMES, Peers
from bench.row import INTERFACES, Row
from tests.harness.accuracy import PRECISIONS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)

    add = parser.add_argument_group("what to run (by default, everything)").add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    add(
        "--rows", nargs="+", default=["*"], metavar="PATTERN", help="such as blocks or 'linear/*/1'"
    )
    add("--peers", nargs="*", choices=NAMES, default=NAMES, help="none, if none follows")
    add("--interfaces", nargs="*", choices=INTERFACES, default=INTERFACES)
    add("--precisions", nargs="+", choices=PRECISIONS, help="by default, each row's own")
    add("--startup", action="store_true", help="only a server's start, memory and first calls")
    add("--list", action="store_true", help="only name the rows")

    add = parser.add_argument_group("how to run it").add_argument
    add("--seconds", type=float, default=1.0, help="the least time under load (default: 1)")
    add(
        "--compile-mode",
        choices=("default", "max-autotune-no-cudagraphs"),
        default="default",
        help="for torch.compile",
    )
    add("--gemlite-tuning", type=Path, metavar="FILE", help="keeps gemlite's tuning between runs")

    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="write each result here as soon as it is known")
    add("--report", nargs="+", type=Path, metavar="FILE", help="merge these; measure nothing")
    add("--no-tables", action="store_true", help="print only the line for each result")
    add("--chart", type=Path, metavar="SVG", help="draw the 20-block rows")
    return parser.parse_args()


def selected_rows(arguments: argparse.Namespace) -> Iterator[Row]:
    for row in rows.gpu_rows() if arguments.device == "cuda" else rows.cpu_rows():
        peers = tuple(peer for peer in row.peers if peer in arguments.peers)
        interfaces = tuple(name for name in row.interfaces if name in arguments.interfaces)
        named = any(fnmatch(f"{row.name}/", f"{pattern}/*") for pattern in arguments.rows)
        if named and (peers or interfaces):
            precisions = tuple(arguments.precisions or row.precisions)
            yield dataclasses.replace(
                row, peers=peers, interfaces=interfaces, precisions=precisions
            )


def measure(arguments: argparse.Namespace) -> list[results.Result]:
    peers = Peers(arguments.device, arguments.compile_mode, arguments.gemlite_tuning)
    measured = []
    with closing(Bench(peers, arguments.seconds)) as bench:
        for row in selected_rows(arguments):
            for result in bench.measure(row):
                print(tables.progress_line(result), file=sys.stderr, flush=True)
                measured.append(result)
                if arguments.json:
                    results.save(measured, arguments.json)
    return measured


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        for row in selected_rows(arguments):
            print(f"{row.name:34}", *row.interfaces, *row.peers)
        return 0

    if arguments.startup:
        for name, figure in startup.measure(arguments.device):
            print(f"{name:52} {figure}")
        return 0

    if arguments.report:
        measured = results.load(arguments.report)
        if arguments.json:
            results.save(measured, arguments.json)
    else:
        measured = measure(arguments)
    if not measured:
        sys.exit("Nothing matches. --list names the rows.")
    if not arguments.no_tables:
        print(tables.markdown(measured))
    if arguments.chart:
        from bench import chart  # Matplotlib is slow to import.

        chart.draw(measured, arguments.chart)
    return 1 if any(result.failure for result in measured) else 0


if __name__ == "__main__":
    sys.exit(main())
