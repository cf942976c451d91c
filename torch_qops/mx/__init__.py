"""Tensors, layers and whole models in the MX block-scaled formats."""

from torch_qops.mx import v1
from torch_qops.mx._checkpoint import check_state_dict, load
from torch_qops.mx._compare import compare
from torch_qops.mx._comparison import Comparison, FormatResult
from torch_qops.mx._convert import convert
from torch_qops.mx._functional import conv2d, linear
from torch_qops.mx._layers import Conv1d, Conv2d, Embedding, Layer, Linear, allocate_layer
from torch_qops.mx._metrics import sqnr
from torch_qops.mx._recipe import Recipe
from torch_qops.mx._summary import LayerSummary, Summary, summary
from torch_qops.mx._tensor import MXTensor, fake_quantize, quantize
from torch_qops.mx._weight import MXWeight

__all__ = [
    "Comparison",
    "Conv1d",
    "Conv2d",
    "Embedding",
    "FormatResult",
    "Layer",
    "LayerSummary",
    "Linear",
    "MXTensor",
    "MXWeight",
    "Recipe",
    "Summary",
    "allocate_layer",
    "check_state_dict",
    "compare",
    "conv2d",
    "convert",
    "fake_quantize",
    "linear",
    "load",
    "quantize",
    "sqnr",
    "summary",
]

# Pickles name these by their public paths, so that the private modules can change.
for _name in __all__:
    globals()[_name].__module__ = __name__
v1.register_pickle_names(check_state_dict)
