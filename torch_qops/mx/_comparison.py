"""The result of `compare`: as a table, as a plot and as a dict."""

from dataclasses import asdict, dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from torch_qops._table import format_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class FormatResult:
    sqnr: float
    """Of the output, in dB, with each row's mean removed."""
    top1_agreement: float | None
    """None if the output has one class."""
    nbytes: int
    seconds: float
    """For one pass over all inputs."""
    layer_sqnr: dict[str, float]
    """The output's SQNR when only that layer is converted: the lowest is the most sensitive."""


@dataclass(frozen=True, repr=False)
class Comparison:
    baseline: FormatResult
    """The float model."""
    formats: dict[str, FormatResult]

    @property
    def layers(self) -> list[str]:
        """The converted layers, in the model's order."""
        return list(next(iter(self.formats.values())).layer_sqnr)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __repr__(self) -> str:
        rows = [("format", "SQNR dB", "top-1", "bytes", "ms", "speed-up")]
        for name, result in {"float": self.baseline, **self.formats}.items():
            top1 = "-" if result.top1_agreement is None else f"{result.top1_agreement:.0%}"
            speed = f"{result.seconds * 1e3:.2f}", f"{self.baseline.seconds / result.seconds:.2f}x"
            rows.append((name, f"{result.sqnr:.1f}", top1, f"{result.nbytes:,}", *speed))
        overall = format_table(rows, "<>>>>>")
        return f"{overall}\n\n{self._format_layer_table()}" if self.layers else overall

    def _format_layer_table(self) -> str:
        results = self.formats.values()
        layers_by_sqnr = sorted(self.layers, key=lambda layer: min(r.layer_sqnr[layer] for r in results))
        rows = [(layer, *(f"{r.layer_sqnr[layer]:.1f}" for r in results)) for layer in layers_by_sqnr]
        return format_table(
            [("SQNR dB with one layer converted", *self.formats), *rows], "<" + ">" * len(results)
        )

    def plot(self, path: str | PathLike[str] | None = None) -> Figure:
        """Draws accuracy against speed, and each layer's sensitivity. Saves the figure if given a path."""
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            raise ImportError("plotting needs matplotlib: pip install matplotlib") from error

        figure = Figure(figsize=(max(10, 5 + 0.16 * len(self.layers)), 4.8), layout="constrained")
        overall, by_layer = figure.subplots(1, 2, width_ratios=(4, figure.get_figwidth() - 4))
        for name, result in self.formats.items():
            label = f"{name}, {result.nbytes / 1e6:.3g} MB"
            overall.plot(self.baseline.seconds / result.seconds, result.sqnr, "o", markersize=8, label=label)
            by_layer.plot(list(result.layer_sqnr.values()), "o-", markersize=3, linewidth=1)
        overall.axvline(1, color="grey", linestyle=":", label=f"float, {self.baseline.nbytes / 1e6:.3g} MB")
        overall.set(title="Whole model", xlabel="speed-up over float", ylabel="output SQNR (dB)")
        overall.set_xlim(left=0)
        by_layer.set(title="One layer converted (lower is more sensitive)", ylabel="output SQNR (dB)")
        by_layer.set_xticks(range(len(self.layers)), self.layers, rotation=90, fontsize=7)
        for axes in (overall, by_layer):
            axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
        if path is not None:
            figure.savefig(path, dpi=120)
        return figure
