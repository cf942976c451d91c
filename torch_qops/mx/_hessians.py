"""Accumulates the Hessian X^T X of the inputs X by which a running model multiplies each weight.

Products are intercepted as torch functions, since module hooks miss code that uses `layer.weight` directly.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, redispatch_function

from torch_qops.layer_ops import reverse_pad_axes
from torch_qops.mx._products import make_geometry
from torch_qops.mx._read_only import get_function_name

type WeightKey = tuple[int, tuple[int, ...], tuple[int, ...]]

_MAX_PATCH_ELEMENTS = 2**23
"""A convolution's input is unfolded in chunks of about this size."""

_INPLACE_OPERATORS = "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"


def get_weight_key(weight: Tensor) -> WeightKey:
    """Identifies a weight by its memory, because a transposed weight is a new object on each access."""
    return weight.data_ptr(), tuple(weight.shape), weight.stride()


@dataclass(eq=False)
class Hessian:
    matrix: Tensor
    """The float32 X^T X, for rows of X in the order [*kernel, channels]."""
    row_count: int = 0

    def __add__(self, other: Hessian) -> Hessian:
        return Hessian(self.matrix + other.matrix, self.row_count + other.row_count)


class HessianRecorder(TorchFunctionMode):
    """Records the Hessians of as many of `weights` as fit in `max_bytes`, and of at least one.

    Args:
        weights: Each is [outputs, channels, *kernel].
        read_only: Tensors that the model must not modify in place.
    """

    def __init__(self, weights: Iterable[Tensor], read_only: Iterable[Tensor], max_bytes: int) -> None:
        self.hessians: dict[WeightKey, dict[range, Hessian]] = {}
        """By range of outputs: convolution groups and packed attention projections have separate inputs."""
        self.deferred: set[WeightKey] = set()
        """The weights that were used, but whose Hessians did not fit."""
        self._free_bytes = max_bytes
        self._read_only_addresses = set(map(_get_storage_address, read_only)) - {None}
        self._weights_by_address = defaultdict(list)
        for weight in weights:
            self._weights_by_address[_get_storage_address(weight)].append(weight)
        self._handlers: dict[str, Callable[..., None]] = {
            "linear": self._record_linear,
            "addmm": self._record_addmm,
            "matmul": self._record_matmul,
            "__matmul__": self._record_matmul,
            "mm": self._record_matmul,
            "conv1d": self._record_conv,
            "conv2d": self._record_conv,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:  # A mode is disabled inside its handler, which would hide the projections.
                return redispatch_function(func, types, args, kwargs)
        name = get_function_name(func)
        if args and _is_inplace(name) and _get_storage_address(args[0]) in self._read_only_addresses:
            raise RuntimeError(f"cannot use calibration: the model modifies a weight in place, with {name}")
        result = func(*args, **kwargs)  # Called first, so that PyTorch reports invalid arguments.
        if name in self._handlers:
            self._handlers[name](*args, **kwargs)
        return result

    def _record_linear(self, input: Tensor, weight: Tensor, bias: Any = None, **_: Any) -> None:
        if (match := self._find_outputs(weight)) and weight.dim() == 2:
            for part in input.unbind() if input.is_nested else [input]:
                self._accumulate(*match, part.reshape(-1, weight.shape[1]))

    def _record_matmul(self, input: Tensor, other: Any = None, mat2: Any = None, **_: Any) -> None:
        other = mat2 if other is None else other
        if other.dim() == 2:
            self._record_linear(input, other.T)
        if input.dim() == 2 and not other.is_nested:
            self._record_linear(other.mT if other.dim() > 1 else other, input)

    def _record_addmm(self, input: Tensor, mat1: Tensor, mat2: Tensor, **_: Any) -> None:
        self._record_matmul(mat1, mat2)

    def _record_conv(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> None:
        if not (match := self._find_outputs(weight)):
            return
        key, outputs = match
        kernel_size = weight.shape[2:]
        geometry = make_geometry(kernel_size, stride, padding, dilation, groups)
        patches = F.pad(input if input.dim() == weight.dim() else input[None], reverse_pad_axes(geometry.pad))
        axes = zip(kernel_size, geometry.stride, geometry.dilation, strict=True)
        for axis, (size, step, spacing) in enumerate(axes, 2):
            patches = patches.unfold(axis, spacing * (size - 1) + 1, step)[..., ::spacing]
        group_size = len(outputs) // groups
        # Each group's patches are a view of shape [batch, *positions, *kernel, channels].
        for group, group_patches in enumerate(patches.movedim(1, -1).chunk(groups, -1)):
            group_outputs = outputs[group * group_size : (group + 1) * group_size]
            for chunk in _split_patches(group_patches):
                self._accumulate(key, group_outputs, chunk.reshape(-1, math.prod(weight.shape[1:])))

    def _find_outputs(self, operand: Tensor) -> tuple[WeightKey, range] | None:
        """The weight of which `operand` is a contiguous range of outputs, and that range."""
        for weight in self._weights_by_address.get(_get_storage_address(operand), ()):
            if operand.shape[1:] == weight.shape[1:] and operand.stride() == weight.stride():
                offset = int(operand.storage_offset() - weight.storage_offset())
                start, remainder = divmod(offset, weight.stride(0))
                key = get_weight_key(weight)
                if remainder == 0 and 0 <= start <= len(weight) - len(operand) and key not in self.deferred:
                    return key, range(start, start + len(operand))
        return None

    def _accumulate(self, key: WeightKey, outputs: range, rows: Tensor) -> None:
        if key in self.deferred:
            return
        hessians = self.hessians.setdefault(key, {})
        rows = rows.detach().float()
        if outputs not in hessians:
            size = rows.shape[1]
            byte_count = size * size * rows.element_size()
            if byte_count > self._free_bytes and len(self.hessians) > 1:
                self._free_bytes += sum(hessian.matrix.nbytes for hessian in self.hessians.pop(key).values())
                self.deferred.add(key)
                return
            self._free_bytes -= byte_count
            hessians[outputs] = Hessian(rows.new_zeros(size, size))
        # This also drops finite rows whose squares overflow.
        is_finite = torch.linalg.vector_norm(rows, dim=1).isfinite()
        rows = rows if is_finite.all() else rows[is_finite]
        hessians[outputs].matrix.addmm_(rows.T, rows)
        hessians[outputs].row_count += len(rows)


def _split_patches(patches: Tensor) -> Iterator[Tensor]:
    for samples in patches.split(max(1, _MAX_PATCH_ELEMENTS // math.prod(patches.shape[1:]))):
        yield from samples.chunk(max(1, math.ceil(samples.numel() / _MAX_PATCH_ELEMENTS)), 1)


def _is_inplace(name: str) -> bool:
    is_inplace_method = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    return is_inplace_method or name in _INPLACE_OPERATORS


def _get_storage_address(value: Any) -> int | None:
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided or value.is_nested:
        return None
    return value.untyped_storage().data_ptr() or None
