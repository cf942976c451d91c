"""The tensor that code gets when it reads the weight of an MX layer."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_qops._torch_private import (
    make_channels_last_2d_strides_for,
    make_contiguous_strides_for,
    make_wrapper_subclass,
    tree_map_only,
)
from torch_qops.mx import _products
from torch_qops.mx._read_only import WRITE_ERROR, ReadOnlyTensor, get_function_name, is_metadata
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._tensor import MXTensor, select_tensor_scale


class _Settings(NamedTuple):
    channels: int
    dtype: torch.dtype
    transposed: bool
    channels_last: bool
    weights: str
    activations: str
    scale_rule: str

    @property
    def recipe(self) -> Recipe:
        return Recipe(self.weights, self.activations, self.scale_rule)


class MXWeight(Tensor):
    """A weight whose linear, convolution, matrix product and embedding run on the MX kernels.

    Any other operation sees the decoded values, read-only, or the float parameter of a trainable layer.

    Args:
        stored: The uint8 data [outputs, *kernel, channels], or the float weight [outputs, channels, *kernel].
        stored_scale: The scales of the data, or None for a float weight.
        settings: The fields of `_Settings` as a plain tuple, which compilers can put in a graph.
        tensor_scale: For nvfp4, the bytes that a `StoredWeight` holds. A float weight has one only if it is
            a slice: the float tensor scale of the whole weight.
    """

    @staticmethod
    def __new__(
        cls,
        stored: Tensor,
        stored_scale: Tensor | None,
        settings: tuple[Any, ...],
        tensor_scale: Tensor | None = None,
    ) -> Self:
        channels, dtype, transposed, channels_last, *_ = settings
        shape = stored.shape if stored_scale is None else (stored.shape[0], channels, *stored.shape[1:-1])
        strides = (make_channels_last_2d_strides_for if channels_last else make_contiguous_strides_for)(shape)
        order = -1 if transposed else 1
        return make_wrapper_subclass(cls, shape[::order], strides[::order], dtype=dtype, device=stored.device)

    def __init__(
        self,
        stored: Tensor,
        stored_scale: Tensor | None,
        settings: tuple[Any, ...],
        tensor_scale: Tensor | None = None,
    ) -> None:
        self.stored = stored
        self.stored_scale = stored_scale
        self.settings = settings
        self.tensor_scale = tensor_scale

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        names = "stored", "stored_scale", "tensor_scale"
        return [name for name in names if getattr(self, name) is not None], self.settings

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], settings: tuple[Any, ...], *_: Any) -> Tensor:
        return MXWeight(tensors["stored"], tensors.get("stored_scale"), settings, tensors.get("tensor_scale"))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return MXWeight, (self.stored, self.stored_scale, self.settings, self.tensor_scale)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return MXWeight(
            *copy.deepcopy((self.stored, self.stored_scale, self.settings, self.tensor_scale), memo)
        )

    def _use_count(self) -> int:
        """`torch.utils.swap_tensors` calls this first. Swapping this temporary would not change the layer."""
        if self.stored_scale is None:
            raise RuntimeError("cannot swap an MXWeight: swap the float parameter in `named_parameters()`")
        raise RuntimeError(WRITE_ERROR)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"MXWeight({self.format}, shape={tuple(self.shape)}, dtype={self.dtype})"

    @property
    def format(self) -> str:
        return _Settings(*self.settings).weights

    @property
    def is_transposed(self) -> bool:
        return _Settings(*self.settings).transposed

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a plain tensor: decoded, or the float parameter of a trainable layer."""
        settings = _Settings(*self.settings)
        dtype = dtype or settings.dtype
        if self.stored_scale is None:
            values = self.stored.to(dtype)
        else:
            values = to_mx_tensor(self).dequantize(dtype)
            if settings.channels_last:
                values = values.contiguous(memory_format=torch.channels_last)
        return values.t() if settings.transposed else values

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:  # Its projections are then dispatched separately.
            return torch.overrides.redispatch_function(func, types, args, kwargs)
        name = get_function_name(func)
        if is_metadata(name):
            with torch.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _HANDLERS and (result := _HANDLERS[name](*args, **kwargs)) is not None:
            return result
        args, kwargs = tree_map_only(MXWeight, _unwrap_weight, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only by callers that disable `__torch_function__`."""
        args, kwargs = tree_map_only(MXWeight, _unwrap_weight, (args, kwargs or {}))
        return func(*args, **kwargs)


def get_tensor_scale(weight: MXWeight) -> Tensor | None:
    if weight.stored_scale is None or weight.tensor_scale is None:
        return weight.tensor_scale
    return weight.tensor_scale.clone().view(torch.float64)  # Loaded bytes may be unaligned.


def to_mx_tensor(weight: MXWeight) -> MXTensor:
    """A frozen weight, untransposed."""
    assert weight.stored_scale is not None
    settings = _Settings(*weight.settings)
    data = weight.stored
    shape = torch.Size((data.shape[0], settings.channels, *data.shape[1:-1]))
    tensor_scale = get_tensor_scale(weight)
    return MXTensor(data, weight.stored_scale, settings.weights, shape, 1, settings.dtype, tensor_scale)


def _unwrap_weight(weight: MXWeight) -> Tensor:
    if weight.stored_scale is None:
        return weight.dequantize()
    with torch.inference_mode(False):  # An inference tensor has no version counter.
        return ReadOnlyTensor(weight.dequantize())


def _is_frozen(value: Any) -> bool:
    return isinstance(value, MXWeight) and value.stored_scale is not None


def _is_weight(value: Any, *, transposed: bool) -> bool:
    return isinstance(value, MXWeight) and value.is_transposed == transposed


def _get_operands(weight: MXWeight) -> _products.Operands:
    """The operands of the untransposed weight."""
    settings = _Settings(*weight.settings)
    if weight.stored_scale is None:
        return _products.cast_weight(weight.stored, settings.recipe, weight.tensor_scale)
    return weight.stored, weight.stored_scale, weight.tensor_scale, None, settings.channels, settings.recipe


# Each handler takes the arguments of the torch functions of its name, and returns None if it does not apply.


def _run_linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not _is_weight(weight, transposed=False) or weight.stored.dim() != 2 or isinstance(input, MXWeight):
        return None
    return _products.run_linear(input, _get_operands(weight), bias)


def _run_matmul(input: Any = None, other: Any = None, **options: Any) -> Tensor | None:
    if options or isinstance(input, MXWeight) == isinstance(other, MXWeight):
        return None
    if _is_weight(other, transposed=True):
        return _products.run_linear(input, _get_operands(other), None)
    if not _is_weight(input, transposed=False) or input.stored.dim() != 2:
        return None
    if other.dim() == 1:
        return _products.run_linear(other, _get_operands(input), None)
    return _products.run_linear(other.mT, _get_operands(input), None).mT.clone(
        memory_format=torch.contiguous_format
    )


def _run_addmm(input: Any, mat1: Any, mat2: Any, **options: Any) -> Tensor | None:
    if options or not _is_weight(mat2, transposed=True) or isinstance(mat1, MXWeight):
        return None
    return _products.run_linear(mat1, _get_operands(mat2), input)


def _run_conv(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    if not isinstance(weight, MXWeight) or weight.stored.dim() == 2:
        return None
    operands = _get_operands(weight)
    geometry = _products.make_geometry(operands[0].shape[1:-1], stride, padding, dilation, groups)
    return _products.run_conv(input, operands, bias, geometry, _Settings(*weight.settings).channels_last)


def _run_embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *args: Any, **kwargs: Any
) -> Tensor | None:
    if not _is_weight(weight, transposed=False) or weight.stored.dim() != 2 or max_norm is not None:
        return None
    settings = _Settings(*weight.settings)
    if weight.stored_scale is not None:
        return _products.look_up_rows(input, _get_operands(weight), settings.dtype)
    rows = F.embedding(input, weight.stored, padding_idx, None, *args, **kwargs)
    return _products.round_rows(rows, weight.stored, settings.recipe, weight.tensor_scale)


def _transpose_weight(weight: MXWeight, dim0: int = 0, dim1: int = 1) -> Tensor | None:
    if weight.stored.dim() != 2 or (dim0, dim1) not in ((0, 1), (1, 0), (-1, -2), (-2, -1)):
        return None
    channels, dtype, transposed, *others = weight.settings
    return MXWeight(
        weight.stored, weight.stored_scale, (channels, dtype, not transposed, *others), weight.tensor_scale
    )


def _map_rows(weight: MXWeight, select: Callable[[Tensor], Any]) -> Any:
    """Applies a view that selects outputs, or a tuple of such views, to the stored tensors."""
    stored = select(weight.stored)
    scale = None if weight.stored_scale is None else select(weight.stored_scale)
    tensor_scale = weight.tensor_scale
    if scale is None:  # A slice of a trainable weight must round as it will once the whole weight is frozen.
        tensor_scale = select_tensor_scale(weight.stored, weight.format, tensor_scale)
    if isinstance(stored, Tensor):
        return MXWeight(stored, scale, weight.settings, tensor_scale)
    return tuple(
        MXWeight(part, scale and scale[index], weight.settings, tensor_scale)
        for index, part in enumerate(stored)
    )


def _split_rows(tensor: MXWeight, split_size_or_sections: Any = None, dim: int = 0, **options: Any) -> Any:
    if options or dim != 0 or not _is_weight(tensor, transposed=False):
        return None
    return _map_rows(tensor, lambda stored: stored.split(split_size_or_sections))


def _chunk_rows(input: MXWeight, chunks: int, dim: int = 0) -> Any:
    if dim != 0 or not _is_weight(input, transposed=False):
        return None
    return _map_rows(input, lambda stored: stored.chunk(chunks))


def _get_item(weight: Any, index: Any) -> Tensor | None:
    if not _is_weight(weight, transposed=False):
        return None
    if isinstance(index, slice):
        return _map_rows(weight, lambda stored: stored[index])
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64) or index.dim() == 0:
        return None
    return _run_embedding(torch.where(index < 0, index + weight.stored.shape[0], index), weight)


def _get_if_frozen(weight: Any) -> Tensor | None:
    return weight if _is_frozen(weight) else None


def _skip_conversion(weight: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    """`to` returns the weight itself if it changes nothing."""
    if not isinstance(weight, MXWeight):
        return None
    current = _Settings(*weight.settings).dtype, weight.stored.device
    targets = [*args, *kwargs.values()]
    return weight if all(not isinstance(target, Tensor) and target in current for target in targets) else None


_HANDLERS: dict[str, Callable[..., Any]] = {
    "linear": _run_linear,
    **dict.fromkeys(("matmul", "__matmul__", "mm"), _run_matmul),
    "addmm": _run_addmm,
    **dict.fromkeys(("conv1d", "conv2d"), _run_conv),
    "embedding": _run_embedding,
    **dict.fromkeys(("t", "T", "mT", "numpy_T", "transpose"), _transpose_weight),
    "split": _split_rows,
    "chunk": _chunk_rows,
    "__getitem__": _get_item,
    **dict.fromkeys(("data", "detach"), _get_if_frozen),
    "to": _skip_conversion,
    "requires_grad": lambda weight: False if _is_frozen(weight) else None,
}
