import pytest
import torch
import torch.nn.functional as F

from torch_qops import mx, reference
from torch_qops.formats import FORMATS, SCALE_RULES


def round_with_reference(x, format, scale_rule="tosa"):
    """The reference casts along the last axis, with the padding done by hand."""
    padded = F.pad(x, (0, -x.shape[-1] % 32))
    data, scale = reference.cast_to_block_scaled(padded, format, scale_rule=scale_rule)
    return reference.cast_from_block_scaled(data, scale, format, dtype=x.dtype)[..., : x.shape[-1]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_any_size_along_any_axis(format, axis):
    x = torch.randn(5, 40, 64)
    q = mx.quantize(x, format, axis)
    assert (q.format, q.shape, q.data.dtype, q.scale.dtype) == (format, x.shape, torch.uint8, torch.uint8)
    assert q.scale.shape[-1] == -(-x.shape[axis] // 32)
    assert torch.equal(q.dequantize(), round_with_reference(x.movedim(axis, -1), format).movedim(-1, axis))


@pytest.mark.parametrize("scale_rule", SCALE_RULES)
def test_scale_rule(scale_rule):
    x = torch.randn(50, 33)
    assert torch.equal(
        mx.fake_quantize(x, "mxfp4", scale_rule=scale_rule), round_with_reference(x, "mxfp4", scale_rule)
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ordinary_inputs_half_precision_transposed_40_channels(dtype):
    x = torch.randn(40, 7, dtype=dtype).T
    values = mx.quantize(x, "mxfp8_e4m3").dequantize()
    assert values.dtype == dtype
    assert torch.equal(values, round_with_reference(x, "mxfp8_e4m3"))


@pytest.mark.parametrize("shape", [(), (0,), (0, 40), (3, 0), (1,)])
def test_degenerate_shapes(shape):
    x = torch.full(shape, 1.5)
    assert torch.equal(mx.quantize(x, "mxfp4").dequantize(), x)


def test_invalid_arguments_are_named():
    with pytest.raises(ValueError, match="axis"):
        mx.quantize(torch.ones(2, 2), "mxfp4", axis=2)
    with pytest.raises(RuntimeError, match="format"):
        mx.quantize(torch.ones(2, 2), "fp4")


def test_fake_quantize_keeps_layout_and_passes_gradient_through():
    x = torch.randn(2, 40, 3, 3).to(memory_format=torch.channels_last).requires_grad_()
    y = mx.fake_quantize(x, "mxfp4", axis=1)
    assert y.stride() == x.stride()
    assert torch.equal(y, mx.quantize(x, "mxfp4", axis=1).dequantize())
    grad = torch.randn_like(y)
    y.mul_(2).backward(grad)
    assert torch.equal(x.grad, 2 * grad)
