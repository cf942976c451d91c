"""How close one output is to another."""

import math

import torch
from torch import Tensor


def sqnr(expected: Tensor, actual: Tensor, *, centered: bool = True) -> float:
    """The signal to quantization noise ratio in dB.

    If `centered`, each row (the last axis) has its mean subtracted, which softmax ignores and which would
    count as signal. Rows of one element are left as they are.
    """
    if expected.shape != actual.shape:
        raise ValueError(
            f"expected actual to have the shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
        )
    signal = torch.atleast_1d(expected.detach().double())
    noise = actual.detach().double() - signal
    if centered and signal.shape[-1] > 1:
        signal, noise = signal - signal.mean(-1, keepdim=True), noise - noise.mean(-1, keepdim=True)
    noise_power = noise.square().sum()
    return math.inf if noise_power == 0 else 10 * (signal.square().sum() / noise_power).log10().item()


def compute_top1_agreement(expected: Tensor, actual: Tensor) -> float | None:
    """The fraction of rows whose largest element has the same index, if rows have more than one element."""
    if expected.shape[-1] == 1:
        return None
    return (expected.argmax(-1) == actual.argmax(-1)).double().mean().item()
