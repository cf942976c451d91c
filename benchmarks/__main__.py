"""Times the torch_qops operators against their peers and the hardware's limits.

A row's worst peer is the one against which it is furthest from its goal. Its score is the fraction of the
goal reached, so 1 or more meets it; where a suite accepts running at the hardware's limit, that counts too.
"""

import argparse
import importlib
import re
import sys
import warnings
from pathlib import Path

import torch
from tqdm import tqdm

import torch_qops
from benchmarks import chart, report
from benchmarks.harness import Result, Row, measure_row

SUITES = ("sweep", "affine", "conv", "casts", "models", "int8", "llm")
RESULTS_DIRECTORY = Path(__file__).parent / "results"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES[:1], metavar="suite", help=", ".join(SUITES))
    parser.add_argument(
        "--match", type=re.compile, default="", metavar="REGEX", help="searched in 'group: row'"
    )
    parser.add_argument("--threads", type=int, nargs="+", default=[1], metavar="N")
    parser.add_argument(
        "--seed", type=int, default=0, help="for the data, and the sweep's shapes and layouts"
    )
    parser.add_argument("--worst", type=int, default=40, metavar="N", help="rows to print; the JSON has all")
    parser.add_argument("--chart", action="store_true", help="select the rows of the README's chart")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    arguments = parser.parse_args()
    if arguments.chart:
        arguments.suites = chart.SUITES
        arguments.match = re.compile("|".join(f"^{pattern}" for pattern in chart.LINES.values()))
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {', '.join(unknown)}; choose from {', '.join(SUITES)}")
    if min(arguments.threads) < 1:
        parser.error("--threads must be at least 1")
    return arguments


def format_title(row: Row) -> str:
    return f"{row.group}: {row.name}"


def select_rows(arguments: argparse.Namespace) -> list[tuple[Row, int]]:
    """Each row to run, with its number of threads."""
    suites = [importlib.import_module(f"benchmarks.suites.{suite}") for suite in arguments.suites]
    rows = [
        row
        for suite in suites
        for row in suite.generate_rows(arguments.seed)
        if arguments.match.search(format_title(row))
    ]
    selected = [(row, threads) for threads in arguments.threads for row in rows if row.threads is None]
    return selected + [(row, row.threads) for row in rows if row.threads]


def measure_rows(selected: list[tuple[Row, int]], seed: int) -> list[Result]:
    # glibc serves blocks from its heap only up to the largest freed so far (at most 32 MiB). Start at that
    # steady state, or a row's page faults would depend on the rows before it.
    torch.empty(31 << 20, dtype=torch.uint8)
    results = []
    with tqdm(selected, unit="row", leave=False, disable=None) as progress:
        for row, threads in progress:
            progress.set_postfix_str(format_title(row))
            try:
                results.append(measure_row(row, threads, seed))
            except Exception as error:  # One broken row should not abort a long run.
                tqdm.write(f"FAILED {format_title(row)}: {type(error).__name__}: {error}", file=sys.stderr)
    return results


def main() -> None:
    arguments = parse_arguments()
    warnings.filterwarnings("ignore", message=".*deprecated")  # PyTorch's quantized tensors are peers.
    selected = select_rows(arguments)
    if not selected:
        sys.exit("No row matches; --list without --match shows them all.")
    if arguments.list:
        print(*(format_title(row) for row, _ in selected), sep="\n")
        return

    results = measure_rows(selected, arguments.seed)
    if results:
        worst = sorted(results, key=lambda result: result.score)[: arguments.worst]
        print(
            report.describe_machine(),
            report.format_rows_table(worst),
            report.format_groups_table(results),
            sep="\n\n",
        )
        RESULTS_DIRECTORY.mkdir(exist_ok=True)
        subset = ["subset"] if arguments.match.pattern else []
        stem = RESULTS_DIRECTORY / "-".join([*arguments.suites, torch_qops.isa(), *subset])
        report.write_json(results, arguments.seed, stem.with_suffix(".json"))
        report.write_plot(results, stem.with_suffix(".png"))
        print(f"\nWrote {stem}.json and .png")
    if len(results) < len(selected):
        sys.exit(f"{len(selected) - len(results)} of {len(selected)} rows failed.")


if __name__ == "__main__":
    main()
