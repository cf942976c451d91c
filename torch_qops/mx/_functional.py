"""`F.conv2d` and `F.linear` in MX arithmetic."""

from collections.abc import Sequence

from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function

from torch_qops.mx import _products
from torch_qops.mx._recipe import DEFAULT_SCALE_RULE, make_recipe
from torch_qops.mx._storage import make_stored_weight
from torch_qops.mx._tensor import MXTensor, detach_view
from torch_qops.mx._weight import MXWeight, get_tensor_scale, to_mx_tensor

_DEFAULT_FORMAT = "mxfp8_e4m3"


def conv2d(
    input: Tensor,
    weight: Tensor | MXTensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    weights: str | None = None,
    activations: str | None = None,
    scale_rule: str = DEFAULT_SCALE_RULE,
) -> Tensor:
    """`F.conv2d` with both operands cast to MX, in blocks along each group's input channels.

    A float `weight` is cast to the format `weights` (by default mxfp8_e4m3) on every call;
    `quantize(weight, format, axis=1)` does that once. `activations` is as for `convert`.
    The result has the input's dtype and memory format. Gradients pass straight through the casts.
    """
    if isinstance(weight, Proxy):  # torch.fx does not know its shape, so it records the whole call.
        args = input, weight, bias, stride, padding, dilation, groups
        return handle_torch_function(
            conv2d, args, *args, weights=weights, activations=activations, scale_rule=scale_rule
        )
    if len(weight.shape) != 4:
        raise RuntimeError(f"conv2d: expected weight to have 4 dimensions, got {len(weight.shape)}")
    geometry = _products.make_geometry(weight.shape[2:], stride, padding, dilation, groups)
    operands = _make_operands("conv2d", weight, weights, activations, scale_rule)
    channels_last = isinstance(weight, Tensor) and _products.is_channels_last(weight)
    return _products.run_conv(input, operands, bias, geometry, channels_last)


def linear(
    input: Tensor,
    weight: Tensor | MXTensor,
    bias: Tensor | None = None,
    *,
    weights: str | None = None,
    activations: str | None = None,
    scale_rule: str = DEFAULT_SCALE_RULE,
) -> Tensor:
    """`F.linear` with both operands cast to MX. The keywords are those of `conv2d`."""
    if isinstance(weight, Proxy):
        args = input, weight, bias
        return handle_torch_function(
            linear, args, *args, weights=weights, activations=activations, scale_rule=scale_rule
        )
    rank = len(weight.shape)
    if rank not in (1, 2):
        raise RuntimeError(f"linear: expected weight to have 1 or 2 dimensions, got {rank}")
    operands = _make_operands("linear", weight, weights, activations, scale_rule)
    output = _products.run_linear(input, operands, bias)
    return detach_view(output.squeeze(-1)) if rank == 1 else output


def _make_operands(
    function: str, weight: Tensor | MXTensor, weights: str | None, activations: str | None, scale_rule: str
) -> _products.Operands:
    """A vector becomes a matrix of one row."""
    is_vector = len(weight.shape) == 1
    if isinstance(weight, MXWeight) and weight.stored_scale is not None and not weight.is_transposed:
        weight = to_mx_tensor(weight)
    if isinstance(weight, Tensor):
        recipe = make_recipe(_DEFAULT_FORMAT if weights is None else weights, activations, scale_rule)
        tensor_scale = None
        if isinstance(weight, MXWeight):
            tensor_scale = get_tensor_scale(weight) if weight.format == recipe.weights else None
            weight = weight.dequantize()
        return _products.cast_weight(weight[None] if is_vector else weight, recipe, tensor_scale)
    axis = 0 if is_vector else 1
    if weight.axis != axis:
        raise RuntimeError(
            f"{function}: expected weight to be quantized along axis {axis}, got {weight.axis}"
        )
    if weights not in (None, weight.format):
        raise ValueError(f"{function}: weights is {weights!r}, but weight is already {weight.format}")
    recipe = make_recipe(weight.format, activations, scale_rule)
    data, scale, tensor_scale = make_stored_weight(weight, weight.format)
    if is_vector:
        data = data[None]
        scale = scale[None]
    return data, scale, tensor_scale, None, weight.shape[axis], recipe
