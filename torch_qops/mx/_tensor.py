"""Block-scaled tensors of any size, with blocks along any axis."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torch_qops.block_scaled import cast_from_block_scaled, cast_to_block_scaled, compute_tensor_scale
from torch_qops.formats import BLOCK_SIZE, WEIGHT_FORMATS
from torch_qops.layer_ops import mx_fake_quantize
from torch_qops.mx._recipe import DEFAULT_SCALE_RULE

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True, eq=False)
class MXTensor:
    """A tensor as MX bytes. `data` and `scale` have the blocked axis last, padded to whole blocks."""

    data: Tensor
    scale: Tensor
    format: str
    shape: torch.Size
    axis: int
    """The axis of `shape` that the blocks run along; never negative."""
    dtype: torch.dtype
    """The float dtype that the bytes represent."""
    tensor_scale: Tensor | None = None
    """For nvfp4, the factor of all block scales. None for the MX formats."""

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(
            tensor.nbytes for tensor in (self.data, self.scale, self.tensor_scale) if tensor is not None
        )

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values as a contiguous tensor of `shape`, by default in the original dtype."""
        values = cast_from_block_scaled(
            self.data, self.scale, self.format, dtype=dtype or self.dtype, tensor_scale=self.tensor_scale
        )
        if len(self.shape) == 0:
            return detach_view(values[0])
        return detach_view(values[..., : self.shape[self.axis]].movedim(-1, self.axis).contiguous())

    def __repr__(self) -> str:
        return f"MXTensor({self.format}, shape={tuple(self.shape)}, axis={self.axis}, dtype={self.dtype})"


def quantize(
    x: Tensor,
    format: str,
    axis: int = -1,
    scale_rule: str = DEFAULT_SCALE_RULE,
    *,
    tensor_scale: Tensor | None = None,
) -> MXTensor:
    """Casts `x` to `format` in blocks along `axis`, padding the last block with zeros.

    `tensor_scale` is for nvfp4, and defaults to `compute_tensor_scale(x)`.
    """
    if isinstance(x, Proxy):  # torch.fx does not know its shape, so it records the whole call.
        return handle_torch_function(quantize, (x,), x, format, axis, scale_rule, tensor_scale=tensor_scale)
    rank = max(x.dim(), 1)
    if not -rank <= axis < rank:
        raise ValueError(f"expected axis in [{-rank}, {rank - 1}] (x has {x.dim()} dimensions), got {axis}")
    rows = x.movedim(axis, -1) if x.dim() else x.unsqueeze(0)
    # The operator reports an unknown format.
    padding = -rows.shape[-1] % (
        WEIGHT_FORMATS[format].block_size if format in WEIGHT_FORMATS else BLOCK_SIZE
    )
    tensor_scale = select_tensor_scale(x, format, tensor_scale)
    data, scale = cast_to_block_scaled(
        F.pad(rows, (0, padding)) if padding else rows,
        format,
        scale_rule=scale_rule,
        tensor_scale=tensor_scale,
    )
    return MXTensor(data, scale, format, x.shape, axis % rank, x.dtype, tensor_scale)


def fake_quantize(
    x: Tensor,
    format: str,
    axis: int = -1,
    scale_rule: str = DEFAULT_SCALE_RULE,
    *,
    tensor_scale: Tensor | None = None,
) -> Tensor:
    """`x` rounded to `format`, in its own dtype and layout. The gradient passes straight through."""
    return mx_fake_quantize(x, format, axis, scale_rule, select_tensor_scale(x, format, tensor_scale))


def select_tensor_scale(x: Tensor, format: str, tensor_scale: Tensor | None = None) -> Tensor | None:
    """`tensor_scale` if it is given, else that of `x`, or None if `format` has no tensor scale."""
    if (
        tensor_scale is not None
        or format not in WEIGHT_FORMATS
        or not WEIGHT_FORMATS[format].has_tensor_scale
    ):
        return tensor_scale
    if isinstance(x, Proxy):
        return handle_torch_function(compute_tensor_scale, (x,), x)
    return compute_tensor_scale(x)


def detach_view(view: Tensor) -> Tensor:
    """Autograd refuses a later in-place update of a view made under `no_grad`, so that one is detached."""
    return view if torch.is_grad_enabled() or torch.compiler.is_compiling() else view.detach()
