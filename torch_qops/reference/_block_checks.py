"""Argument checks of the block-scaled operators."""

import torch
from torch import Tensor

from ..formats import FORMATS, MIN_TENSOR_SCALE, WEIGHT_FORMATS, Format
from ._checks import ArgumentChecker

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DATA_DTYPES = (torch.uint8, *(format.native_dtype for format in FORMATS.values() if format.native_dtype))
TENSOR_SCALE_DTYPES = (torch.float32, torch.float64, torch.uint8)


class BlockChecker(ArgumentChecker):
    def check_format(self, name: str, format: str, *, allow_nvfp4: bool = False) -> Format:
        self.check_choice(name, format, WEIGHT_FORMATS if allow_nvfp4 else FORMATS)
        return WEIGHT_FORMATS[format]

    def check_block_size(self, block_size: int | None, format: Format) -> None:
        if block_size is not None:
            self.check_choice("block_size", block_size, (format.block_size,))

    def check_tensor_scale(
        self, name: str, tensor_scale: Tensor | None, format: Format, *, is_divisor: bool = False
    ) -> Tensor:
        """Returns the scale as a 0-d float64 tensor. `is_divisor` is set by the operators that encode."""
        if tensor_scale is None:
            return self.first_operand.new_ones((), dtype=torch.float64)
        self.expect(format.has_tensor_scale, name, f"be None for {format.name}", "a tensor")
        self.check_tensor(name, tensor_scale, TENSOR_SCALE_DTYPES, allow_cpu_scalar=True)
        if tensor_scale.dtype == torch.uint8:
            shape = list(tensor_scale.shape)
            self.expect(shape == [8], name, "have shape [8] (the bytes of a float64)", shape)
            tensor_scale = tensor_scale.clone().view(torch.float64)  # The copy is aligned.
        self.expect(tensor_scale.numel() == 1, name, "have one element", f"shape {list(tensor_scale.shape)}")
        value = tensor_scale.detach().double().reshape(())
        self.check_scale_values(name, value, torch.float32)
        if is_divisor:
            is_valid = (value == 0) | (value >= MIN_TENSOR_SCALE)
            self.check_values(name, value, is_valid, "be 0 or at least 2^-120")
        return value.to(self.first_operand.device)

    def check_block_multiple(self, name: str, channels: int, format: Format) -> None:
        block_size = format.block_size
        self.expect(channels % block_size == 0, name, f"have a multiple of {block_size} channels", channels)

    def check_operand(self, name: str, data: Tensor, scale_name: str, scale: Tensor, format: Format) -> int:
        """Checks data against its format and its scales. Returns the element count of its last axis."""
        self.check_tensor(
            name, data, (torch.uint8, format.native_dtype) if format.native_dtype else (torch.uint8,)
        )
        self.check_tensor(scale_name, scale, (torch.uint8, format.scale_dtype))
        self.check_rank(name, data, 1, allow_higher=True)
        self.check_rank(scale_name, scale, data.dim())
        channels = data.shape[-1] * format.elements_per_byte
        self.check_block_multiple(name, channels, format)
        leading_sizes = list(data.shape[:-1])
        actual = list(scale.shape[:-1])
        self.expect(
            actual == leading_sizes,
            scale_name,
            f"have leading sizes {leading_sizes} (those of {name})",
            actual,
        )
        blocks = channels // format.block_size
        expectation = f"have {blocks} blocks ({name} has {channels} channels)"
        self.expect(scale.shape[-1] == blocks, scale_name, expectation, scale.shape[-1])
        return channels

    def check_bias(self, bias: Tensor | None, outputs: int, source: str) -> None:
        if bias is not None:
            self.check_tensor("bias", bias, (torch.float32,))
            expectation = f"have shape [{outputs}] ({source}) or [1]"
            self.expect(bias.shape in ((outputs,), (1,)), "bias", expectation, list(bias.shape))

    def check_tosa_rules(
        self, format: Format, weight_format: Format, groups: int, bias: Tensor | None
    ) -> None:
        self.expect(not format.is_integer, "format", "be a float format when strict", format.name)
        expectation = f"be {format.name} (as format is) when strict"
        self.expect(weight_format == format, "weight_format", expectation, weight_format.name)
        self.expect(groups == 1, "groups", "be 1 when strict", groups)
        self.expect(bias is not None, "bias", "be given when strict", None)
