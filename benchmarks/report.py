"""Results as tables, JSON and a plot."""

import json
import platform
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

import torch
from matplotlib.figure import Figure

import torch_qops
from benchmarks.harness import PeerResult, Result
from torch_qops._table import format_table


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cpu = model[1] if model else platform.processor() or platform.machine()
    return f"{cpu}, instruction set {torch_qops.isa()}, torch {torch.__version__}"


def _format_goal(goal: float | None) -> str:
    return f"{goal:.3g}x" if goal else "-"


def _group_results(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups = defaultdict(list)
    for result in results:
        groups[f"{result.group}, {result.threads}T"].append(result)
    return groups


def format_rows_table(results: Sequence[Result]) -> str:
    header = ["row", "worst peer", "threads", "us", "peer us", "limit us", "speed-up", "goal", "score"]
    rows = [
        [
            f"{result.group}: {result.name}",
            result.worst_peer.name,
            str(result.threads),
            *(
                f"{s * 1e6:.1f}" if s else "-"
                for s in (result.seconds, result.worst_peer.seconds, result.limit_seconds)
            ),
            f"{result.worst_peer.speedup:.2f}x",
            _format_goal(result.worst_peer.goal),
            f"{result.score:.2f}",
        ]
        for result in results
    ]
    return format_table([header, *rows], "<<>>>>>>>")


def format_groups_table(results: Sequence[Result]) -> str:
    """Geometric means: a line per peer, and on each group's first line its scores."""
    header = ["group", "peer", "speed-up", "min", "goal", "of limit", "score", "worst", "rows met"]
    rows = []
    for group, group_results in _group_results(results).items():
        scores = [result.score for result in group_results]
        limit_fractions = [
            result.limit_seconds / result.seconds for result in group_results if result.limit_seconds
        ]
        totals = [
            f"{geometric_mean(limit_fractions):.0%}" if limit_fractions else "-",
            f"{geometric_mean(scores):.2f}",
            f"{min(scores):.2f}",
            f"{sum(score >= 1 for score in scores)}/{len(scores)}",
        ]
        peers: dict[tuple[str, float | None], list[PeerResult]] = defaultdict(list)
        for peer in (peer for result in group_results for peer in result.peers):
            peers[peer.name, peer.goal].append(peer)
        for (name, goal), timings in peers.items():
            speedups = [peer.speedup for peer in timings]
            rows.append(
                [
                    group,
                    name,
                    f"{geometric_mean(speedups):.2f}x",
                    f"{min(speedups):.2f}x",
                    _format_goal(goal),
                    *totals,
                ]
            )
            group = ""
            totals = [""] * len(totals)
    return format_table([header, *rows], "<<>>>>>>>")


def write_json(results: Sequence[Result], seed: int, path: Path) -> None:
    rows = [
        asdict(result)
        | {"peers": [peer._asdict() for peer in result.peers], "worst_peer": result.worst_peer.name}
        for result in results
    ]
    path.write_text(json.dumps({"machine": describe_machine(), "seed": seed, "rows": rows}, indent=1))


def write_plot(results: Sequence[Result], path: Path) -> None:
    """A line per group and a point per row, at its speed-up over its worst peer."""
    groups = _group_results(results)
    figure = Figure(figsize=(10, 1.8 + 0.26 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for label, color, is_goal_met in (("goal met", "tab:blue", True), ("goal missed", "tab:orange", False)):
        points = [
            (result.worst_peer.speedup, line)
            for line, group_results in enumerate(groups.values())
            for result in group_results
            if (result.score >= 1) == is_goal_met
        ]
        if points:
            speedups, lines = zip(*points, strict=True)
            axes.scatter(speedups, lines, s=22, color=color, alpha=0.7, label=label)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}x")
    axes.set_xlabel("speed-up over the closest peer")
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.grid(alpha=0.3)
    figure.suptitle(describe_machine())
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=120)
