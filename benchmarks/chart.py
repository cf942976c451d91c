"""Draws the README's chart from the JSON of `python -m benchmarks --chart`, or of whole suites."""

import argparse
import json
import re
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

SUITES = ("affine", "int8", "conv", "llm")
# Each line of the chart is the geometric mean of the one-thread rows that match its pattern.
LINES = {
    "add, 8-bit": r"add 800k",
    "requantize, int8 to int8": r"requantize 800k: requantize int8>int8",
    "requantize, int32 to int8": r"requantize 800k: requantize int32>int8",
    "quantize": r"quantize 800k",
    "dequantize": r"dequantize 800k",
    "int8 3x3 convolutions": r"int8 layer resnet 3x3",
    "int8 1x1 convolutions": r"int8 layer \w+ 1x1",
    "int8 depthwise convolutions": r"int8 layer depthwise",
    "int8 linear layers": r"int8 layer linear",
    "int8 ResNet-18": r"int8 model batch 1: resnet18",
    "int8 ResNet-50": r"int8 model batch 1: resnet50",
    "int8 MobileNetV2": r"int8 model batch 1: mobilenet",
    "mxfp4 ResNet convolutions": r"resnet mxfp4: 1x",
    "mxfp8 ResNet convolutions": r"resnet mxfp8_e4m3: 1x",
    "mxfp4 ViT matrix products": r"vit mxfp4:",
    "mxfp8 ViT matrix products": r"vit mxfp8_e4m3:",
    "mxfp4 one row by 4608x3584": r"one row mxfp4:",
    "mxfp8 one row by 4608x3584": r"one row mxfp8_e4m3:",
    "nvfp4 SmolLM2, prefill": r"llm prefill nvfp4:",
    "nvfp4 SmolLM2, generate": r"llm generate nvfp4:",
}
OTHER_RUNTIMES = ("XNNPACK", "LiteRT", "ONNX Runtime", "OpenVINO")
LEGEND = {False: "over the fastest peer in PyTorch", True: "over the fastest other runtime"}
# The peers whose names in the results are unclear without their suite.
PEER_LABELS = {
    "built-in": "quantized tensors",
    "fbgemm": "FBGEMM int8",
    "onednn": "oneDNN int8",
    "quantize_fx": "quantize_fx int8",
    "float32, folded": "float32",
}
BAR_HEIGHT = 0.42


def select_fastest_peers(rows: list[dict[str, Any]], pattern: str, is_external: bool) -> list[dict[str, Any]]:
    """For each matching row, its fastest peer inside or outside PyTorch."""
    peers_by_row = (
        [peer for peer in row["peers"] if peer["name"].startswith(OTHER_RUNTIMES) == is_external]
        for row in rows
        if row["threads"] == 1 and re.match(pattern, f"{row['group']}: {row['name']}")
    )
    return [min(peers, key=lambda peer: peer["speedup"]) for peers in peers_by_row if peers]


def draw_chart(rows: list[dict[str, Any]], title: str) -> Figure:
    """A line without rows is left out."""
    lines = {
        name: peer_groups
        for name, pattern in LINES.items()
        if any(peer_groups := [select_fastest_peers(rows, pattern, is_external) for is_external in LEGEND])
    }
    figure = Figure(figsize=(8, 1.2 + 0.38 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for is_external, legend_label in LEGEND.items():
        positions = []
        speedups = []
        labels = []
        for index, peer_groups in enumerate(lines.values()):
            if peers := peer_groups[is_external]:
                positions.append(index + (is_external - 0.5) * BAR_HEIGHT * all(peer_groups))
                speedups.append(geometric_mean(peer["speedup"] for peer in peers))
                names = sorted({PEER_LABELS.get(peer["name"], peer["name"]) for peer in peers})
                labels.append(f"{speedups[-1]:.1f}x  {' or '.join(names)}")
        bars = axes.barh(positions, speedups, BAR_HEIGHT, label=legend_label)
        # The background hides the line at 1x, which would cross the labels of shorter bars.
        axes.bar_label(bars, labels, padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(lines)), list(lines))
    axes.invert_yaxis()
    axes.margins(x=0.35, y=0.01)
    axes.set_xlabel("speed-up, one thread")
    figure.legend(frameon=False, fontsize=9, loc="outside lower center", ncols=2)
    figure.suptitle(title, fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, nargs="+", help="a later file's rows replace an earlier one's")
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    results = [json.loads(path.read_text()) for path in arguments.results]
    rows = {(row["group"], row["name"], row["threads"]): row for result in results for row in result["rows"]}
    draw_chart(list(rows.values()), results[0]["machine"]).savefig(arguments.chart, dpi=110)


if __name__ == "__main__":
    main()
