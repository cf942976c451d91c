"""Decoded weights that reject writes."""

from typing import Any, Self

import torch
from torch import Tensor

from torch_qops._torch_private import (
    get_version_counter,
    is_alias_of,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
)

WRITE_ERROR = (
    "the weight of a frozen MX layer is read-only: "
    "modify the float model before converting it, or convert with trainable=True"
)
_METADATA = {
    "shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "stride", "dtype", "device", "layout",
    "element_size", "is_floating_point", "is_contiguous", "is_cpu", "is_cuda", "is_meta", "is_nested",
}  # fmt: skip
_STORAGE_METADATA = {
    "untyped_storage", "storage_offset", "_base", "_version", "grad", "grad_fn", "grad_dtype", "retains_grad",
}  # fmt: skip


def get_function_name(func: Any) -> str:
    """The name of a function, or of the property whose getter it is."""
    return func.__self__.__name__ if func.__name__ == "__get__" else func.__name__


def is_metadata(name: str) -> bool:
    """Whether a wrapper tensor answers this function itself, without its values."""
    if name in _METADATA:
        return True
    # AOTAutograd inspects each tensor that is live at a graph break, where no operator may run.
    is_flag = name.startswith(("is_", "_is_")) and name != "is_nonzero"
    return (is_flag or name in _STORAGE_METADATA) and torch.compiler.is_compiling()


class ReadOnlyTensor(Tensor):
    """Decoded values. Writing to them, or to a view of them, is an error, since the write would be lost."""

    decoded: Tensor

    @staticmethod
    def __new__(cls, decoded: Tensor) -> Self:
        return make_wrapper_subclass(
            cls, decoded.shape, decoded.stride(), dtype=decoded.dtype, device=decoded.device
        )

    def __init__(self, decoded: Tensor) -> None:
        self.decoded = decoded

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["decoded"], None

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], *_: Any) -> Tensor:
        return ReadOnlyTensor(tensors["decoded"])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.decoded.to(dtype or self.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({self.dequantize()})"

    def _use_count(self) -> int:
        """`torch.utils.swap_tensors` calls this before it changes either tensor."""
        raise RuntimeError(WRITE_ERROR)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = get_function_name(func)
        if is_metadata(name):
            with torch.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in ("__set__", "requires_grad_") and kwargs.get("requires_grad", args[-1]) is not False:
            raise RuntimeError(WRITE_ERROR)
        if name == "data":
            return args[0]
        if name in ("numpy", "__array__"):
            values = func(args[0].clone(), *args[1:], **kwargs)
            values.flags.writeable = False
            return values
        return _run_read_only(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by callers that disable `__torch_function__`."""
        return _run_read_only(func, args, kwargs or {})


def _run_read_only(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs `func` on plain tensors, which compilers can trace. A write shows in their version counters."""
    sources = [leaf.decoded for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, ReadOnlyTensor)]
    versions = [get_version_counter(source) for source in sources]
    args, kwargs = tree_map_only(ReadOnlyTensor, lambda tensor: tensor.decoded, (args, kwargs))
    result = func(*args, **kwargs)
    if versions != [get_version_counter(source) for source in sources]:
        raise RuntimeError(WRITE_ERROR)

    def wrap_if_view(tensor: Tensor) -> Tensor:
        is_view = any(is_alias_of(tensor, source) for source in sources)
        return ReadOnlyTensor(tensor) if is_view else tensor

    return tree_map_only(Tensor, wrap_if_view, result)
