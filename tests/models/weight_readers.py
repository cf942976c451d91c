"""Models that use their layers in different ways. Each takes a [2, 40, 40] input."""

import torch
import torch.nn.functional as F
from torch import nn


def make_ones():
    """Its output on ones is 32."""
    model = nn.Sequential(nn.Linear(32, 1, bias=False))
    nn.init.ones_(model[0].weight)
    return model


class Reader(nn.Module):
    def __init__(self, layer, function):
        super().__init__()
        self.layer = layer
        self.function = function

    def forward(self, x):
        return self.function(self.layer, x)


class MatmulLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


class PaddedConv(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(F.pad(x, (2, 0)), self.weight, self.bias)


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def attend_to_memory(layer, x):
    memory = x.flip(0)
    return layer(x, memory, memory)[0]


# In these, every product is one that the kernels run.
KERNEL_READERS = {
    "residual": lambda: Reader(nn.Linear(40, 40), lambda layer, x: x + layer(x)),
    "conv1d": lambda: nn.Sequential(nn.Conv1d(40, 8, 3, stride=2, padding=1)),
    "unbatched conv2d": lambda: Reader(nn.Conv2d(40, 8, 2), lambda layer, x: layer(x.transpose(0, 1))),
    "subclass calling super": lambda: nn.Sequential(Doubling(40, 8)),
    "subclass with matmul": lambda: nn.Sequential(MatmulLinear(40, 8)),
    "subclass with conv": lambda: nn.Sequential(PaddedConv(40, 8, 3)),
    "self attention": lambda: Reader(nn.MultiheadAttention(40, 2), lambda layer, x: layer(x, x, x)[0]),
    "cross attention": lambda: Reader(nn.MultiheadAttention(40, 2), attend_to_memory),
    "three inputs": lambda: Reader(nn.MultiheadAttention(40, 2), lambda layer, x: layer(x, x + 1, x + 2)[0]),
    "separate projections": lambda: Reader(
        nn.MultiheadAttention(40, 2, kdim=20, vdim=33), lambda layer, x: layer(x, x[..., :20], x[..., :33])[0]
    ),
    "encoder layer": lambda: nn.Sequential(nn.TransformerEncoderLayer(40, 2, 64, batch_first=True)),
}
READERS = KERNEL_READERS | {
    "linear": lambda: Reader(nn.Linear(40, 8), lambda layer, x: F.linear(x, layer.weight, layer.bias)),
    "decoder": lambda: Reader(nn.Linear(40, 8), lambda layer, x: layer(x) @ layer.weight),
    "metadata": lambda: Reader(
        nn.Linear(40, 8), lambda layer, x: layer(x.to(layer.weight.dtype)) / layer.weight.shape[1]
    ),
    "positions": lambda: Reader(nn.Embedding(50, 40), lambda layer, x: x * layer.weight[3:43]),
    "embedding": lambda: Reader(nn.Embedding(50, 40), lambda layer, x: x * layer(torch.argmax(x, -1))),
}
