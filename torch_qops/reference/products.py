"""Block-scaled convolution and matrix product: summed in float64, then rounded once to float32."""

from collections.abc import Sequence

from torch import Tensor

from ._block_checks import DATA_DTYPES, BlockChecker
from ._convolution import check_geometry, check_groups, convolve_values
from ._elements import decode_operand


def conv2d_block_scaled(
    input: Tensor,
    input_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    pad: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    format: str,
    *,
    weight_format: str | None = None,
    groups: int = 1,
    block_size: int | None = None,
    strict: bool = False,
    weight_tensor_scale: Tensor | None = None,
) -> Tensor:
    """Convolves `input` [N, IH, IW, IC] with `weight` [OC, KH, KW, IC / groups] into [N, OH, OW, OC]."""
    checker = BlockChecker("conv2d_block_scaled", "input", input, DATA_DTYPES)
    input_element_format = checker.check_format("format", format)
    weight_element_format = checker.check_format(
        "weight_format", format if weight_format is None else weight_format, allow_nvfp4=True
    )
    checker.check_block_size(block_size, input_element_format)
    checker.check_rank("input", input, 4)
    checker.check_tensor("weight", weight, DATA_DTYPES)
    checker.check_rank("weight", weight, 4)
    input_channels = checker.check_operand("input", input, "input_scale", input_scale, input_element_format)
    group_channels = checker.check_operand(
        "weight", weight, "weight_scale", weight_scale, weight_element_format
    )
    tensor_scale = checker.check_tensor_scale(
        "weight_tensor_scale", weight_tensor_scale, weight_element_format
    )
    check_groups(checker, groups, input_channels, group_channels, len(weight))
    checker.check_block_multiple("weight", group_channels, input_element_format)
    checker.check_bias(bias, len(weight), "weight's filters")
    if strict:
        checker.check_tosa_rules(input_element_format, weight_element_format, groups, bias)
    axes = check_geometry(checker, weight, pad, stride, dilation, strict=strict)

    input_values = decode_operand(input, input_scale, input_element_format)
    weight_values = decode_operand(weight, weight_scale, weight_element_format)
    accumulator = convolve_values(input_values, weight_values, axes=axes, groups=groups)
    return _add_bias_and_round(accumulator * tensor_scale, bias)


def matmul_t_block_scaled(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    bias: Tensor | None,
    format: str,
    *,
    b_format: str | None = None,
    block_size: int | None = None,
    b_tensor_scale: Tensor | None = None,
) -> Tensor:
    """`a @ b.mT + bias` for `a` [..., M, K] and `b` [..., N, K]."""
    checker = BlockChecker("matmul_t_block_scaled", "a", a, DATA_DTYPES)
    a_element_format = checker.check_format("format", format)
    b_element_format = checker.check_format(
        "b_format", format if b_format is None else b_format, allow_nvfp4=True
    )
    checker.check_block_size(block_size, a_element_format)
    checker.check_rank("a", a, 2, allow_higher=True)
    checker.check_tensor("b", b, DATA_DTYPES)
    checker.check_rank("b", b, 2, allow_higher=True)
    a_channels = checker.check_operand("a", a, "a_scale", a_scale, a_element_format)
    b_channels = checker.check_operand("b", b, "b_scale", b_scale, b_element_format)
    tensor_scale = checker.check_tensor_scale("b_tensor_scale", b_tensor_scale, b_element_format)
    checker.expect(b_channels == a_channels, "b", f"have {a_channels} channels (as a has)", b_channels)
    checker.check_broadcast(a.shape[:-2], b.shape[:-2])
    checker.check_bias(bias, b.shape[-2], "b's rows")

    accumulator = (
        decode_operand(a, a_scale, a_element_format) @ decode_operand(b, b_scale, b_element_format).mT
    )
    return _add_bias_and_round(accumulator * tensor_scale, bias)


def _add_bias_and_round(accumulator: Tensor, bias: Tensor | None) -> Tensor:
    return (accumulator if bias is None else accumulator + bias.double()).float().contiguous()
