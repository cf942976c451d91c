"""Exports a model to a graph that accepts the sizes for which it matches the model, and rejects all others.

Export traces a dynamic size as if it were at least 2, so it records no branch that the model takes only for
a size of 0 or 1. Such sizes are therefore tested, and are accepted only if the graph passes.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, combinations
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._torch_private import tree_leaves, tree_map_only
from ..mx._batches import Batch, copy_arguments
from ._input_checks import insert_input_checks
from ._probing import Call, get_mutable_state, run_probe
from ._traced_sizes import MIN_TRACED_SIZE, get_input_examples, is_dynamic, make_input_checks

#: The index of an input tensor, and one of its dimensions.
type _Dimension = tuple[int, int]

#: Up to this many independent sizes, every combination of ones is tested. Each costs an export.
_MAX_COMBINED_SIZES = 4


def list_tensors(batch: Batch) -> list[Tensor]:
    """In an order that does not depend on that of the keywords."""
    arguments = sorted(batch.items()) if isinstance(batch, Mapping) else batch
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]


def select_example_call(model: nn.Module, batches: list[Batch]) -> Call:
    """A copy of the batch with the fewest sizes of 0 and 1, which export treats as constants."""

    def count_small_sizes(batch: Batch) -> tuple[int, bool]:
        shapes = [tensor.shape for tensor in list_tensors(batch)]
        return sum(size < MIN_TRACED_SIZE for shape in shapes for size in shape[1:]), 0 in shapes[0]

    args, kwargs = copy_arguments(min(batches, key=count_small_sizes))
    # The graph's parameters have the order of these keywords, which must be the model's.
    parameters = inspect.signature(model.forward).parameters
    return args, {name: kwargs[name] for name in parameters if name in kwargs} | kwargs


def export_model(model: nn.Module, call: Call, batches: list[Batch]) -> fx.GraphModule:
    if _list_call_tensors(call)[0].shape[:1] == (1,):
        repeated = tree_map_only(Tensor, lambda x: torch.cat([x, x]) if x.shape[:1] == (1,) else x, call)
        # This fails for a model that treats a single sample specially. Any other failure recurs below.
        with suppress(Exception):
            module = _export_with_checks(model, repeated, batches)
            run_probe(module, call, get_mutable_state(module))
            return module
    return _export_with_checks(model, call, batches)


def _list_call_tensors(call: Call) -> list[Tensor]:
    args, kwargs = call
    return list_tensors(args) + list_tensors(kwargs)


def _export_with_checks(model: nn.Module, call: Call, batches: list[Batch]) -> fx.GraphModule:
    batch_tensors = [list_tensors(batch) for batch in batches]
    requested = {
        (index, axis)
        for index, tensors in enumerate(zip(*batch_tensors, strict=True))
        for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
        if axis == 0 or len(set(sizes)) > 1 or not tensors[0].is_floating_point()
    }
    module = _export_call(model, call, requested)
    # Export makes a size static if the model requires that.
    examples = dict(zip(map(id, tree_leaves(call)), get_input_examples(module.graph), strict=True))
    tensors = _list_call_tensors(call)
    sizes = {
        (index, axis): size
        for index, axis in sorted(requested)
        if is_dynamic(size := examples[id(tensors[index])].shape[axis])
    }
    small_size_examples = []
    for probe_tensors in _list_probes(sizes, tensors, batch_tensors):
        probe = _replace_tensors(call, probe_tensors)
        dynamic = sizes.keys() - _find_small_sizes(probe_tensors, sizes).keys()
        # Sizes for which the model, the graph or export fails are not accepted.
        with suppress(Exception):
            if _is_equivalent(model, module, probe):
                small_size_examples.append(_trace_examples(model, probe, dynamic))
    insert_input_checks(module, make_input_checks(module.graph, small_size_examples))
    return module


def _export_call(model: nn.Module, call: Call, dynamic: set[_Dimension]) -> fx.GraphModule:
    dynamic_shapes = torch.export.ShapesCollection()
    for index, tensor in enumerate(_list_call_tensors(call)):
        axes = [axis for axis in range(tensor.dim()) if (index, axis) in dynamic]
        dynamic_shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    # Export's own input checks are slow, and reject a batch of 1.
    unlifted = torch.export.export(model, *call, dynamic_shapes=dynamic_shapes).module(check_guards=False)
    return fx.GraphModule(unlifted, unlifted.graph)


def _list_probes(
    sizes: dict[_Dimension, Any], example: list[Tensor], batch_tensors: list[list[Tensor]]
) -> list[list[Tensor]]:
    """One list of input tensors per combination of small sizes to test. `sizes` holds the dynamic ones."""
    candidates = [
        *(
            _narrow_tensors(example, dimensions, size)
            for dimensions, size in _iterate_small_sizes(sizes, example)
        ),
        # These take precedence, since narrowing can make an input invalid, such as an index into another.
        *batch_tensors,
    ]
    probes = {tuple(_find_small_sizes(tensors, sizes).items()): tensors for tensors in candidates}
    return [tensors for small_sizes, tensors in probes.items() if small_sizes]


def _iterate_small_sizes(
    sizes: dict[_Dimension, Any], example: list[Tensor]
) -> Iterator[tuple[Iterable[_Dimension], int]]:
    """Dimensions, and the size that they are to have together."""
    by_symbol = defaultdict(list)
    # Inputs whose sizes agree, such as tokens and their mask, usually change together.
    by_example_size = defaultdict(list)
    for (index, axis), size in sizes.items():
        by_symbol[size.node.expr].append((index, axis))
        by_example_size[axis, example[index].shape[axis]].append((index, axis))
    batch_dimensions = [(index, axis) for index, axis in sizes if axis == 0]
    for dimensions in (batch_dimensions, *by_symbol.values()):
        yield dimensions, 0
    for dimensions in (batch_dimensions, list(sizes)):
        yield dimensions, 1
    for groups in (by_symbol.values(), by_example_size.values()):
        max_count = len(groups) if len(groups) <= _MAX_COMBINED_SIZES else 1
        for count in range(1, max_count + 1):
            for selected in combinations(groups, count):
                yield chain.from_iterable(selected), 1


def _find_small_sizes(tensors: list[Tensor], dimensions: Iterable[_Dimension]) -> dict[_Dimension, int]:
    sizes = {(index, axis): tensors[index].shape[axis] for index, axis in dimensions}
    return {dimension: size for dimension, size in sizes.items() if size < MIN_TRACED_SIZE}


def _narrow_tensors(tensors: list[Tensor], dimensions: Iterable[_Dimension], size: int) -> list[Tensor]:
    narrowed = list(tensors)
    for index, axis in dimensions:
        narrowed[index] = narrowed[index].narrow(axis, 0, size)
    return narrowed


def _replace_tensors(call: Call, tensors: list[Tensor]) -> Call:
    replacements = dict(zip(map(id, _list_call_tensors(call)), tensors, strict=True))
    return tree_map_only(Tensor, lambda tensor: replacements[id(tensor)].clone(), call)


def _is_equivalent(model: nn.Module, exported: fx.GraphModule, call: Call) -> bool:
    state = get_mutable_state(exported)
    expected, actual = (tree_leaves(run_probe(module, call, state)) for module in (model, exported))
    return all(_is_close(*pair) for pair in zip(expected, actual, strict=True))


def _is_close(expected: Any, actual: Any) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(actual, Tensor):
        return type(expected) is type(actual) and expected == actual
    return expected.shape == actual.shape and expected.allclose(actual, 1e-3, 1e-4, equal_nan=True)


def _trace_examples(model: nn.Module, call: Call, dynamic: set[_Dimension]) -> list[Any]:
    """Examples that record for which sizes in `dynamic` the model takes the same branches as for `call`."""
    return get_input_examples(_export_call(model, call, dynamic).graph) if dynamic else tree_leaves(call)
