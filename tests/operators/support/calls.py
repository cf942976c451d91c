"""One valid call of every operator and overload, for tests that apply to all operators."""

from dataclasses import dataclass, field

import torch

import torch_qops
from torch_qops import reference

from .blocks import make_random_operand, make_tensor_scale
from .compare import as_tuple
from .inputs import make_random_integers, make_random_scales, make_random_zero_points

INTERFACES = ["function", "operator", "reference"]
ADD_DTYPES = {
    "quantized_add_per_tensor": torch.int16,
    "quantized_add_per_tensor_int8": torch.int8,
    "quantized_add_per_tensor_uint8": torch.uint8,
}
OVERLOADED_KEYS = [*ADD_DTYPES, "quantize", "dequantize", "requantize"]


@dataclass(frozen=True)
class Call:
    name: str
    positional: dict
    keywords: dict = field(default_factory=dict)

    @property
    def arguments(self):
        return self.positional | self.keywords

    @property
    def tensors(self):
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    @property
    def operator(self):
        overloads = getattr(torch.ops.torch_qops, self.name)
        if "out" in self.keywords:
            return overloads.out
        takes_tensors = self.name in OVERLOADED_KEYS and any(name.endswith("scale") for name in self.tensors)
        return overloads.tensor if takes_tensors else overloads.default

    def replace(self, **changes):
        positional = {name: changes.pop(name, value) for name, value in self.positional.items()}
        return Call(self.name, positional, self.keywords | changes)

    def map_tensors(self, function):
        return self.replace(**{name: function(tensor) for name, tensor in self.tensors.items()})

    def bind(self, interface="function"):
        """The function to call, with its positional and keyword arguments."""
        if interface == "operator":
            function = self.operator
        else:
            function = getattr(reference if interface == "reference" else torch_qops, self.name)
        return function, tuple(self.positional.values()), self.keywords

    def run(self, interface="function"):
        function, args, kwargs = self.bind(interface)
        result = function(*args, **kwargs)
        return kwargs["out"] if result is None else result


def convert_parameters_to_tensors(call, scale_dtype=torch.float64, zero_point_dtype=torch.int64):
    return {
        name: torch.tensor(value, dtype=scale_dtype if name.endswith("scale") else zero_point_dtype)
        for name, value in call.positional.items()
        if name.endswith(("scale", "zero_point"))
    }


def run_bound_calls(bound_calls):
    """Runs many operators in one graph, because each compilation takes seconds."""
    results = []
    for function, args, kwargs in bound_calls:
        result = function(*args, **kwargs)
        results.extend(as_tuple(kwargs["out"] if result is None else result))
    return results


def _make_overload_calls(call, result_dtype, parameter_shape, **tensor_keywords):
    """The call with numbers, with tensors as parameters, and with `out`."""
    parameters = {}
    for name, value in call.positional.items():
        if name.endswith("scale"):
            parameters[name] = value * 8 * make_random_scales(parameter_shape)
        elif name.endswith("zero_point"):
            parameters[name] = make_random_zero_points(parameter_shape, torch.uint8) % 16
    out = torch.full_like(next(iter(call.tensors.values())), 77, dtype=result_dtype)
    return {
        call.name: call,
        f"{call.name}.tensor": call.replace(**parameters, **tensor_keywords),
        f"{call.name}.out": call.replace(out=out),
    }


def _make_affine_calls(batch):
    shape = [batch, 6, 5, 7]
    calls = {}
    for name, dtype in ADD_DTYPES.items():
        a = dict(a=make_random_integers(shape, dtype), a_scale=0.02, a_zero_point=3)
        b = dict(b=make_random_integers(shape, dtype), b_scale=0.03, b_zero_point=4)
        calls |= _make_overload_calls(Call(name, dict(**a, **b, out_scale=0.05, out_zero_point=2)), dtype, [])

    x = torch.randn(shape)
    codes = make_random_integers(shape, torch.int8)
    quantize = Call("quantize", dict(x=x, scale=0.04, zero_point=3, dtype=torch.int8))
    dequantize = Call("dequantize", dict(x=codes, scale=0.04, zero_point=3, dtype=torch.float32))
    scales = dict(in_scale=0.02, in_zero_point=3, out_scale=0.03, out_zero_point=100)
    requantize = Call("requantize", dict(x=codes, **scales, dtype=torch.uint8))
    for call in (quantize, dequantize, requantize):
        calls |= _make_overload_calls(call, call.positional["dtype"], [6], axis=1)

    multiplier, shift = reference.quantize_multiplier(make_random_scales([6]))
    parameters = dict(multiplier=multiplier, shift=shift, in_zero_point=3, out_zero_point=4)
    calls["rescale"] = Call("rescale", dict(x=codes, **parameters, dtype=torch.int8), dict(axis=1))
    calls["quantize_multiplier"] = Call("quantize_multiplier", dict(scale=make_random_scales(shape)))
    return calls


def _make_block_scaled_calls(batch):
    format = "mxfp8_e4m3"

    def make_operand(name, shape):
        return dict(zip([name, f"{name}_scale"], make_random_operand(shape, format), strict=True))

    data, scale = make_random_operand([batch, 5, 7, 64], format)
    images = make_operand("input", [batch, 5, 7, 64]) | make_operand("weight", [6, 3, 3, 64])
    geometry = dict(pad=[1, 1, 1, 1], stride=[2, 2], dilation=[1, 1])
    matrices = make_operand("a", [batch, 5, 64]) | make_operand("b", [6, 64])
    calls = [
        Call("cast_to_block_scaled", dict(x=torch.randn(batch, 5, 7, 64), format=format)),
        Call("cast_from_block_scaled", dict(data=data, scale=scale, format=format)),
        Call("conv2d_block_scaled", dict(**images, bias=torch.randn(6), **geometry, format=format)),
        Call("matmul_t_block_scaled", dict(**matrices, bias=torch.randn(6), format=format)),
    ]
    return {call.name: call for call in calls}


def _make_nvfp4_calls(mx_calls):
    """The MX calls with nvfp4 as the format of a cast, or of a product's second operand."""

    def make_changes(name, data_name, scale_name, format_name, tensor_scale_name):
        data, scale = make_random_operand(mx_calls[name].tensors[data_name].shape, "nvfp4")
        tensors = {data_name: data, scale_name: scale, tensor_scale_name: make_tensor_scale("nvfp4")}
        return {name: tensors | {format_name: "nvfp4"}}

    changes = {
        "cast_to_block_scaled": dict(format="nvfp4", tensor_scale=make_tensor_scale("nvfp4")),
        **make_changes("cast_from_block_scaled", "data", "scale", "format", "tensor_scale"),
        **make_changes(
            "conv2d_block_scaled", "weight", "weight_scale", "weight_format", "weight_tensor_scale"
        ),
        **make_changes("matmul_t_block_scaled", "b", "b_scale", "b_format", "b_tensor_scale"),
    }
    return {f"{name}.nvfp4": call.replace(**changes[name]) for name, call in mx_calls.items()}


def make_sample_calls(batch=4):
    """Keyed by operator and variant, such as "quantize.out". `batch` is the first size of the data."""
    affine_calls = _make_affine_calls(batch)
    mx_calls = _make_block_scaled_calls(batch)
    calls = affine_calls | mx_calls | _make_nvfp4_calls(mx_calls)
    return {key: call.map_tensors(torch.clone) for key, call in calls.items()}  # No two share a tensor.


def make_sample_call(key):
    return make_sample_calls()[key]


ALL_KEYS = list(make_sample_calls())
OUT_KEYS = [key for key in ALL_KEYS if key.endswith(".out")]
FUNCTIONAL_KEYS = [key for key in ALL_KEYS if key not in OUT_KEYS]
PRODUCT_KEYS = [key for key in ALL_KEYS if key.startswith(("conv2d_block_scaled", "matmul_t_block_scaled"))]
