"""Describes the inputs that an exported graph was traced for, as checks.

An example is the value that export recorded for an input. Its dynamic sizes are symbols, and their shape
environment holds the guards: the conditions on sizes that the model's branches depend on.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import SymInt, Tensor, fx
from torch.fx.experimental.symbolic_shapes import SymExprPrinter

from ._input_checks import Check

#: Export assumes that every dynamic size is at least this, and records no guard that this implies.
MIN_TRACED_SIZE = 2


class _DynamicSize(NamedTuple):
    example: Any
    """A `SymInt`."""
    source: str
    name: str


def get_input_examples(graph: fx.Graph) -> list[Any]:
    return [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]


def is_dynamic(size: Any) -> bool:
    return isinstance(size, SymInt) and not size.node.expr.is_number


def make_input_checks(graph: fx.Graph, small_size_examples: list[list[Any]]) -> list[Check]:
    """Inputs with a dynamic size of 0 or 1 must also match an item of `small_size_examples`."""
    names = [node.name for node in graph.find_nodes(op="placeholder")]
    examples = get_input_examples(graph)
    checks = list(_iterate_checks(names, examples))
    if sizes := _list_dynamic_sizes(names, examples):
        alternatives = [_list_range_conditions(sizes)]
        for other in small_size_examples:
            conditions = [check.condition for check in _iterate_checks(names, other)]
            alternatives.append(_list_range_conditions(_list_dynamic_sizes(names, other)) + conditions)
        condition = " or ".join(" and ".join(f"({term})" for term in terms) for terms in alternatives)
        message = (
            f"expected {' and '.join(size.name for size in sizes)} to be at least {MIN_TRACED_SIZE}, "
            "since the graph is not known to match the model for this smaller size; "
            "int8.convert tests it if a calibration batch has it"
        )
        checks.append(Check(condition, message))
    return checks


def _list_range_conditions(sizes: list[_DynamicSize]) -> list[str]:
    return [f"{size.source} >= {MIN_TRACED_SIZE}" for size in sizes]


def _list_dynamic_sizes(names: list[str], examples: list[Any]) -> list[_DynamicSize]:
    return [
        _DynamicSize(size, f"inputs[{index}].size({axis})", f"dimension {axis} of {names[index]}")
        for index, example in enumerate(examples)
        if isinstance(example, Tensor)
        for axis, size in enumerate(example.shape)
        if is_dynamic(size)
    ]


def _iterate_checks(names: list[str], examples: list[Any]) -> Iterator[Check]:
    for index, (name, example) in enumerate(zip(names, examples, strict=True)):
        source = f"inputs[{index}]"
        if not isinstance(example, Tensor):
            yield Check(f"{source} == {example!r}", f"expected {name} to be {example!r}, as in calibration")
            continue
        static_sizes = {axis: int(size) for axis, size in enumerate(example.shape) if not is_dynamic(size)}
        shape = ", ".join(str(static_sizes.get(axis, "any")) for axis in range(example.dim()))
        message = f"expected {name} to have shape [{shape}], as in calibration"
        yield Check(f"{source}.dim() == {example.dim()}", message)
        for axis, size in static_sizes.items():
            yield Check(f"{source}.size({axis}) == {size}", message)
    if sizes := _list_dynamic_sizes(names, examples):
        yield from _iterate_guard_checks(sizes)


def _iterate_guard_checks(sizes: list[_DynamicSize]) -> Iterator[Check]:
    shape_env = sizes[0].example.node.shape_env
    print_expression = SymExprPrinter().doprint
    symbols = {print_expression(size.example.node.expr): size for size in reversed(sizes)}

    def substitute_symbols(text: str, field: str) -> str:
        return re.sub(r"\bs\d+\b", lambda match: getattr(symbols[match[0]], field), text)

    # Export replaces a symbol by an expression of the others if the model requires them to be equal.
    for size in sizes:
        text = print_expression(size.example.node.expr)
        if (source := substitute_symbols(text, "source")) != size.source:
            expected = substitute_symbols(text, "name")
            yield Check(f"{size.source} == {source}", f"expected {size.name} to equal {expected}")
    for guard in dict.fromkeys(shape_env.replace(guard.expr) for guard in shape_env.guards):
        if guard.free_symbols and all(str(symbol) in symbols for symbol in guard.free_symbols):
            text = print_expression(guard)
            message = f"expected {substitute_symbols(text, 'name')}, as in calibration"
            yield Check(substitute_symbols(text, "source"), message)
