"""The operators on real data: a pretrained ResNet-18 classifies a photo of a cat.

python -m examples.resnet18_operators
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

import torch_qops
from examples.resnet import fold_batch_norm, load_photos, load_resnet18
from torch_qops._table import format_table
from torch_qops._timing import measure_min_times
from torch_qops.formats import BLOCK_SIZE, FORMATS

IMAGENET_CATS = {
    281: "tabby cat",
    282: "tiger cat",
    283: "Persian cat",
    284: "Siamese cat",
    285: "Egyptian cat",
}


class BlockScaledConv2d(nn.Module):
    """A convolution that calls the operators directly. `torch_qops.mx.convert` does this for any model."""

    def __init__(self, conv: nn.Conv2d, format: str) -> None:
        super().__init__()
        self.conv = conv
        self.format = format
        self.weight = torch_qops.cast_to_block_scaled(conv.weight.detach().permute(0, 2, 3, 1), format)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        pad_y, pad_x = map(int, conv.padding)
        input = torch_qops.cast_to_block_scaled(x.permute(0, 2, 3, 1), self.format)
        output = torch_qops.conv2d_block_scaled(
            *input,
            *self.weight,
            conv.bias,
            [pad_y, pad_y, pad_x, pad_x],
            conv.stride,
            conv.dilation,
            self.format,
        )
        return output.permute(0, 3, 1, 2)


def convert_convolutions(model: nn.Module, format: str) -> nn.Module:
    """A copy in which only the first convolution, whose 3 channels do not fill a block, stays in float."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d) and layer.in_channels % BLOCK_SIZE == 0:
            model.set_submodule(name, BlockScaledConv2d(layer, format))
    return model


def format_sqnr(expected: Tensor, actual: Tensor) -> str:
    """The signal to quantization noise ratio."""
    decibels = torch_qops.mx.sqnr(expected.flatten(), actual.flatten())
    return "exact" if decibels == torch.inf else f"{decibels:.1f} dB"


def format_convolution_table(model: nn.Module, image: Tensor) -> str:
    models = {"float32": model} | {format: convert_convolutions(model, format) for format in FORMATS}
    logits = {name: variant(image)[0] for name, variant in models.items()}
    seconds = measure_min_times({name: partial(variant, image) for name, variant in models.items()})
    rows = []
    for name in models:
        label = int(logits[name].argmax())
        rows.append(
            [
                name,
                IMAGENET_CATS.get(label, f"ImageNet class {label}"),
                f"{logits[name].softmax(0)[label]:.0%}",
                format_sqnr(logits["float32"], logits[name]),
                f"{seconds[name] * 1e3:.1f} ms",
                f"{seconds['float32'] / seconds[name]:.1f}x",
            ]
        )
    return format_table(
        [["convolutions", "prediction", "confidence", "SQNR", "time", "speed-up"], *rows], "<<>>>>"
    )


def capture_residual_operands(model: nn.Module, block: str, image: Tensor) -> list[Tensor]:
    """The shortcut and the branch that a residual block adds."""
    operands: list[Tensor] = []
    first = model.get_submodule(f"{block}.conv1")
    last = model.get_submodule(f"{block}.conv2")
    with (
        first.register_forward_pre_hook(lambda _, inputs: operands.append(inputs[0])),
        last.register_forward_hook(lambda _, inputs, output: operands.append(output)),
    ):
        model(image)
    return operands


def compute_quantization_parameters(x: Tensor, dtype: torch.dtype) -> tuple[float, int]:
    """The scale and zero point that map the range of `x`, extended to include zero, to that of `dtype`."""
    limits = torch.iinfo(dtype)
    low = min(x.min().item(), 0.0)
    high = max(x.max().item(), 0.0)
    scale = (high - low) / (limits.max - limits.min)
    return scale, limits.min - round(low / scale)


def format_residual_table(shortcut: Tensor, branch: Tensor) -> str:
    expected = (shortcut + branch).relu()
    a_params, b_params, sum_params = (
        compute_quantization_parameters(x, torch.uint8) for x in (shortcut, branch, expected)
    )
    a = torch_qops.quantize(shortcut, *a_params, torch.uint8)
    b = torch_qops.quantize(branch, *b_params, torch.uint8)
    # Clamping at the zero point is a fused ReLU.
    add = partial(
        torch_qops.quantized_add_per_tensor, a, *a_params, b, *b_params, *sum_params, quant_min=sum_params[1]
    )
    symmetric_params = (expected.max().item() / 127, 0)
    requantize = partial(torch_qops.requantize, add(), *sum_params, *symmetric_params, torch.int8)

    results: dict[str, tuple[Callable[[], Tensor], Tensor]] = {
        "float32 add + ReLU": (lambda: (shortcut + branch).relu_(), expected),
        "uint8 add + ReLU": (add, torch_qops.dequantize(add(), *sum_params)),
        "requantize to int8": (requantize, torch_qops.dequantize(requantize(), *symmetric_params)),
    }
    seconds = measure_min_times({name: call for name, (call, _) in results.items()})
    rows = [
        [name, format_sqnr(expected, output), f"{seconds[name] * 1e6:.1f} us"]
        for name, (_, output) in results.items()
    ]
    return format_table([[f"residual {list(expected.shape)}", "SQNR", "time"], *rows], "<>>")


@torch.no_grad()
def main() -> None:
    torch.set_num_threads(1)
    model = fold_batch_norm(load_resnet18())
    image = load_photos()[:1].contiguous(memory_format=torch.channels_last)
    print(f"ResNet-18 on a photo of a cat; one thread, instruction set: {torch_qops.isa()}\n")
    print(format_convolution_table(model, image), end="\n\n")
    print(format_residual_table(*capture_residual_operands(model, "layer1.1", image)))


if __name__ == "__main__":
    main()
