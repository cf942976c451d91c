"""A module that checks a graph's inputs and, unlike export's guard module, can be pickled."""

import math
from typing import Any, NamedTuple

from torch import fx, nn
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from .._torch_private import assert_in_graph

_MODULE_NAME = "_input_checks"


class Check(NamedTuple):
    condition: str
    """A Python expression of `inputs`, the graph's flat inputs."""
    message: str


class InputChecker(nn.Module):
    """Raises an `AssertionError` with the message of the first check that fails."""

    __module__ = "torch_qops.pt2e"  # The path in saved models.
    _is_impure = True  # Dead code elimination keeps the call.

    def __init__(self, checks: list[Check]) -> None:
        super().__init__()
        self.checks = checks
        lines = [f"    assert_in_graph({condition}, {message!r})" for condition, message in checks]
        namespace = SYMPY_INTERP | {"assert_in_graph": assert_in_graph, "math": math, "inf": math.inf}
        # Unlike `eval` in `forward`, a generated function can be traced by `torch.compile`.
        source = "\n".join(["def check_inputs(inputs):", *lines, "    return None"])
        exec(compile(source, "<input checks>", "exec"), namespace)
        self.check_inputs: Any = namespace["check_inputs"]

    def __reduce__(self) -> tuple[Any, ...]:
        return InputChecker, ([tuple(check) for check in self.checks],)

    def forward(self, *inputs: Any) -> None:
        self.check_inputs(inputs)


def insert_input_checks(module: fx.GraphModule, checks: list[Check]) -> None:
    placeholders = module.graph.find_nodes(op="placeholder")
    module.add_submodule(_MODULE_NAME, InputChecker(checks))
    with module.graph.inserting_after(placeholders[-1]):
        module.graph.call_module(_MODULE_NAME, tuple(placeholders))
    module.recompile()
