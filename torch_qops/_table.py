"""Plain-text tables, shared by `mx`, the demo, the examples and the benchmarks."""

from collections.abc import Sequence

from tabulate import tabulate


def format_table(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """The first row is the header. `alignment` has a `<` or `>` for each column."""
    alignments = [{"<": "left", ">": "right"}[symbol] for symbol in alignment]
    return tabulate(rows[1:], rows[0], colalign=alignments if rows[1:] else None, disable_numparse=True)
