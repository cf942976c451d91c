"""Records which operations stay in float after `lower`, and why."""

from typing import NamedTuple

from torch import fx, nn

from .._table import format_table

_KEY = "_float_operations"


class FloatOperation(NamedTuple):
    node: str
    """The node's name in the lowered graph."""
    operator: str
    module: str
    """The name of the original model's module that called the operator."""
    reason: str


def set_float_operations(module: fx.GraphModule, operations: list[FloatOperation]) -> None:
    # A GraphModule keeps only `meta` when it is copied, and only attributes when it is pickled.
    module.meta[_KEY] = operations
    setattr(module, _KEY, operations)


def get_float_operations(module: nn.Module) -> list[FloatOperation]:
    """The operations that compute in float in a result of `lower` or `int8.convert`, in execution order."""
    operations = getattr(module, _KEY, module.meta.get(_KEY)) if isinstance(module, fx.GraphModule) else None
    if operations is None:
        raise TypeError(
            f"expected module to be a result of lower or int8.convert, got {type(module).__name__}"
        )
    return list(operations)


def format_float_operations(module: nn.Module) -> str:
    """`get_float_operations` as a table."""
    operations = get_float_operations(module)
    if not operations:
        return "No operation computes in float."
    return format_table([("node", "operator", "module", "stays in float because"), *operations], "<<<<")
