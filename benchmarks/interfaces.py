"""The interfaces through which a benchmark calls an operator."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_qops
from benchmarks.harness import Call

INTERFACES = ("function", "torch.ops", "compiled", "exported")


def make_compiled_call(function: Any, *args: Any, **kwargs: Any) -> Call:
    return partial(torch.compile(function, fullgraph=True, dynamic=False), *args, **kwargs)


def make_exported_call(function: Any, *args: Any, **kwargs: Any) -> Call:
    """The tensors in `args` are the program's inputs. All other arguments become its constants."""
    indices = [index for index, value in enumerate(args) if isinstance(value, Tensor)]

    class Wrapper(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.function = function  # Registers a module's parameters and buffers.

        def forward(self, *tensors: Tensor) -> Any:
            inputs = dict(zip(indices, tensors, strict=True))
            return self.function(*(inputs.get(index, value) for index, value in enumerate(args)), **kwargs)

    example_inputs = tuple(args[index] for index in indices)
    return partial(torch.export.export(Wrapper(), example_inputs).module(), *example_inputs)


def make_operator_call(
    interface: str, operator: str, *args: Any, overload: str = "default", **kwargs: Any
) -> Call:
    if interface == "torch.ops":
        return partial(getattr(getattr(torch.ops.torch_qops, operator), overload), *args, **kwargs)
    if interface == "exported":
        return make_exported_call(getattr(torch_qops, operator), *args, **kwargs)
    call = partial(getattr(torch_qops, operator), *args, **kwargs)
    return make_compiled_call(lambda: call()) if interface == "compiled" else call
