"""Copies the graph module that `lower` or `rewrite` is given."""

import copy
import inspect
import re

from torch import fx

from .._torch_private import get_input_structure, keystr, tree_leaves_with_path, tree_unflatten
from ._input_checks import Check, insert_input_checks

_GUARD_MODULE = "_guards_fn"
_GUARD_PREFIX = "Guard failed: "


def copy_graph_module(graph_module: fx.GraphModule) -> fx.GraphModule:
    """In the copy, an `InputChecker` replaces export's guard module."""
    if not isinstance(graph_module, fx.GraphModule):
        raise TypeError(
            "expected graph_module to be a torch.fx.GraphModule, such as the result of convert_pt2e or of "
            f"ExportedProgram.module(), got {type(graph_module).__name__}"
        )
    result = copy.deepcopy(graph_module)
    for node in result.graph.find_nodes(op="call_module", target=_GUARD_MODULE):
        insert_input_checks(result, _read_guards(result, len(node.args)))
        result.graph.erase_node(node)
        result.delete_submodule(_GUARD_MODULE)
    return result


def _read_guards(module: fx.GraphModule, input_count: int) -> list[Check]:
    """The guards' source survives only in their error messages, where it names inputs as `forward` does."""
    args, kwargs = tree_unflatten(range(input_count), get_input_structure(module))
    arguments = inspect.signature(module.forward).bind(*args, **kwargs).arguments
    sources = {
        name + keystr(path): f"inputs[{index}]"
        for name, argument in arguments.items()
        for path, index in tree_leaves_with_path(argument)
    }
    # The first alternative skips string literals.
    pattern = re.compile(rf"'[^']*'|(?<![\w.])(?:{'|'.join(map(re.escape, sources))})(?![\w(])")
    function = inspect.getclosurevars(module.get_submodule(_GUARD_MODULE).forward).nonlocals["func"]
    return [
        Check(pattern.sub(lambda match: sources.get(match[0], match[0]), text[len(_GUARD_PREFIX) :]), text)
        for text in function.__code__.co_consts
        if isinstance(text, str) and text.startswith(_GUARD_PREFIX)
    ]
