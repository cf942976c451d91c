"""Copies a model together with the references to its modules that `nn.Module` does not track."""

import copy
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, jit, nn

from ._torch_private import tree_leaves, tree_map


def check_eager_module(model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, jit.ScriptModule):
        raise TypeError(f"expected model to be an eager nn.Module, got {type(model).__name__}")
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"model.{name} is not initialized: run the model once before converting it")


def copy_model(model: nn.Module, shared_tensors: Iterable[Tensor]) -> nn.Module:
    """A deep copy, except for `shared_tensors`."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared_tensors}
    originals = {id(module) for module in model.modules()}
    cells: dict[int, tuple[CellType, nn.Module]] = {}
    functions: dict[int, FunctionType] = {}
    for _, value in _iterate_plain_attributes(model):
        # Pruning and `weight_norm` leave non-leaf tensors, which `deepcopy` rejects.
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
        # `deepcopy` shares functions, so a lambda over `self` would still call the original's layers.
        elif isinstance(value, FunctionType):
            captured = [cell for cell in value.__closure__ or () if id(_get_cell_contents(cell)) in originals]
            for cell in captured:
                cells.setdefault(id(cell), (CellType(), cell.cell_contents))
            if captured:
                functions[id(value)] = _replace_cells(value, {key: cell for key, (cell, _) in cells.items()})
    result = copy.deepcopy(model, memo)
    # `deepcopy` ignores memo entries for functions.
    for attributes in map(vars, result.modules()):
        for name, value in attributes.items():
            if any(id(leaf) in functions for leaf in tree_leaves(value)):
                attributes[name] = tree_map(lambda leaf: functions.get(id(leaf), leaf), value)
    for cell, module in cells.values():
        cell.cell_contents = copy.deepcopy(module, memo)
    for name, value in _iterate_plain_attributes(result):
        if any(id(module) in originals for module in _find_reachable_modules(value)):
            raise ValueError(
                f"{name} refers to the original model, so a copy would still run its float layers: "
                "pass inplace=True, or convert the model first and then compile it, wrap it or add the hook"
            )
    return result


def _iterate_plain_attributes(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for path, module in model.named_modules(prefix="model"):
        for name, value in vars(module).items():
            if name != "_modules":
                yield from ((f"{path}.{name}", leaf) for leaf in tree_leaves(value))


def _find_reachable_modules(value: Any) -> Iterator[nn.Module]:
    """The modules reachable from `value`, directly or through any chain of function references."""
    pending = [value]
    seen = set()
    while pending:
        value = pending.pop()
        if id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, nn.Module):
                yield from value.modules()
            pending += tree_leaves(_get_referents(value))


def _get_referents(value: Any) -> list[Any]:
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if not isinstance(value, FunctionType):
        return []
    referents = [*map(_get_cell_contents, value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
    if not (value.__module__ or "").startswith("torch."):
        referents += [value.__globals__.get(name) for name in value.__code__.co_names]
    objects = [getattr(item, "__dict__", {}) for item in referents if not isinstance(item, ModuleType)]
    return referents + [attributes.get(name) for attributes in objects for name in value.__code__.co_names]


def _get_cell_contents(cell: CellType) -> Any:
    return None if cell == CellType() else cell.cell_contents


def _replace_cells(function: FunctionType, cells: Mapping[int, CellType]) -> FunctionType:
    closure = tuple(cells.get(id(cell), cell) for cell in function.__closure__ or ())
    result = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result
