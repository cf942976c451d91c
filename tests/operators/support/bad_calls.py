"""Calls that must be rejected, each a sample call with some arguments replaced."""

import math
from dataclasses import dataclass

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .calls import ADD_DTYPES, OVERLOADED_KEYS, make_sample_call, make_sample_calls


@dataclass(frozen=True)
class BadCall:
    key: str
    error_argument: str
    """The argument that the message must name; alternatives are separated by `|`."""
    changes: dict

    def make_call(self):
        return make_sample_call(self.key).replace(**self.changes)

    @property
    def message_pattern(self):
        return rf"^{self.key.partition('.')[0]}: .*\b({self.error_argument})\b"

    def __str__(self):
        return f"{self.key}-{self.error_argument}"


def make_bad_call(key, error_argument=None, /, **changes):
    """The first changed argument is the one that the error names, unless another is given."""
    return BadCall(key, error_argument or next(iter(changes)), changes)


def make_sizes_symbolic(call):
    """The call on tensors that have no data and whose sizes are symbols, as a compiler makes it."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return call.map_tensors(lambda tensor: mode.from_tensor(tensor, static_shapes=False))


def make_zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


def _generate_bad_parameters():
    """Each scale and zero point of each operator, as its key, name and bad values."""
    for key in OVERLOADED_KEYS:
        for name in make_sample_call(key).positional:
            if name in ("out_scale", "scale") and key != "dequantize":
                yield key, name, [-0.5, math.nan, math.inf, 1e39, 0.0, 2.0**-127]
            elif name.endswith("scale"):
                yield key, name, [-0.5, math.nan, math.inf, 1e39]
            elif name.endswith("zero_point"):
                yield key, name, [2**15, -(2**15) - 1, 2**32 + 1]


def _make_bad_last_element_call(key, name, value):
    """The sample's tensor with one bad value, where a check of only the first element would miss it."""
    tensor = make_sample_call(key).tensors[name]
    tensor = tensor.double() if tensor.is_floating_point() else tensor
    tensor.view(-1)[-1] = value
    return make_bad_call(key, **{name: tensor})


def _generate_bad_add_scales():
    """Scales that only an integer add rejects, given the samples' `out_scale` of at most 0.2."""
    for name in ("a_scale", "b_scale"):
        yield from ((name, scale, "xnnpack") for scale in (0.0, 1e-6, 100.0))
        yield from ((name, scale, "litert") for scale in (0.0, 1e-50, 1e6))


BAD_NUMBERS = [
    *(
        make_bad_call(key, **{name: value})
        for key, name, values in _generate_bad_parameters()
        for value in values
    ),
    make_bad_call("quantize", zero_point=300),
    make_bad_call("quantize", zero_point=128),
    make_bad_call("quantize", zero_point=-1, dtype=torch.uint8),
    make_bad_call("dequantize", zero_point=128),
    make_bad_call("requantize", in_zero_point=128),
    make_bad_call("requantize", out_zero_point=-1),
    make_bad_call("requantize", in_scale=1e39, compute="int64"),
    make_bad_call("requantize", in_scale=1e39, compute="float32", dtype=torch.int32),
    make_bad_call("requantize", in_scale=1e39, compute="tvm_float64"),
    make_bad_call("requantize", out_scale=1e39, compute="tvm_float32", dtype=torch.int32),
    make_bad_call("quantize", scale=2.0**-127, compute="onnx"),
    *(
        make_bad_call("quantized_add_per_tensor_int8.out", **{name: scale}, compute=compute)
        for name, scale, compute in _generate_bad_add_scales()
    ),
    make_bad_call("rescale", in_zero_point=128),
    make_bad_call("rescale", out_zero_point=-129),
    make_bad_call("quantize.out", scale=0.0),
    make_bad_call("requantize.out", out_zero_point=256),
    make_bad_call("quantized_add_per_tensor.out", b_scale=math.nan),
]

BAD_TENSOR_VALUES = [
    *(
        _make_bad_last_element_call(f"{key}.tensor", name, v)
        for key, name, values in _generate_bad_parameters()
        for v in values
    ),
    *(
        _make_bad_last_element_call("quantize_multiplier", "scale", value)
        for value in (-0.5, math.nan, math.inf)
    ),
    *(
        make_bad_call("quantized_add_per_tensor_uint8.tensor", **{name: torch.tensor(scale)}, compute=compute)
        for name, scale, compute in _generate_bad_add_scales()
    ),
    _make_bad_last_element_call("rescale", "multiplier", -1),
    _make_bad_last_element_call("rescale", "shift", -1),
    _make_bad_last_element_call("rescale", "shift", 63),
]

_BAD_AFFINE_SIGNATURES = [
    *(make_bad_call(key, b=make_zeros(4, 6, 5, 7, dtype=torch.int32)) for key in ADD_DTYPES),
    *(make_bad_call(key, b=make_zeros(4, 6, 5, 8, dtype=dtype)) for key, dtype in ADD_DTYPES.items()),
    make_bad_call(
        "quantized_add_per_tensor", a=make_zeros(3, dtype=torch.int64), b=make_zeros(3, dtype=torch.int64)
    ),
    make_bad_call("quantized_add_per_tensor", a=torch.ones(3), b=torch.ones(3)),
    make_bad_call("quantized_add_per_tensor_int8", a=make_zeros(3), b=make_zeros(3)),
    make_bad_call(
        "quantized_add_per_tensor_uint8", a=make_zeros(3, dtype=torch.int8), b=make_zeros(3, dtype=torch.int8)
    ),
    make_bad_call("quantized_add_per_tensor.tensor", a_scale=torch.ones(7)),
    make_bad_call("quantized_add_per_tensor.tensor", out_zero_point=make_zeros(0)),
    make_bad_call("quantized_add_per_tensor", "a", compute="xnnpack"),
    make_bad_call("quantized_add_per_tensor.tensor", "a", compute="litert"),
    make_bad_call("quantized_add_per_tensor_int8", compute="onnx"),
    make_bad_call("quantize", compute="float32"),
    make_bad_call("quantize", x=make_zeros(3)),
    make_bad_call("quantize", dtype=torch.float32),
    make_bad_call("quantize", dtype=torch.int64),
    make_bad_call("quantize", dtype=torch.qint8),
    make_bad_call("dequantize", x=torch.ones(3)),
    make_bad_call("dequantize", x=make_zeros(3, dtype=torch.bool)),
    make_bad_call("dequantize", dtype=torch.int32),
    make_bad_call("dequantize", dtype=torch.float8_e4m3fn),
    make_bad_call("requantize", x=make_zeros(3, dtype=torch.int64)),
    make_bad_call("requantize", dtype=torch.float32),
    make_bad_call("requantize", compute="float16"),
    make_bad_call("requantize", compute="xnnpack"),
    make_bad_call("requantize", "rounding|compute", rounding="double", compute="tvm_float32"),
    make_bad_call("requantize", rounding="nearest"),
    make_bad_call("requantize", "rounding|compute", rounding="double", compute="float32"),
    make_bad_call("requantize", "rounding|compute", rounding="double", compute="float64"),
    make_bad_call("quantize_multiplier", scale=torch.ones(3, dtype=torch.float16)),
    make_bad_call("rescale", x=torch.ones(4, 6)),
    make_bad_call("rescale", dtype=torch.int64),
    make_bad_call("rescale", rounding="nearest"),
    make_bad_call("rescale", multiplier=make_zeros(6, dtype=torch.int64)),
    make_bad_call("rescale", multiplier=make_zeros(5, dtype=torch.int32)),
    make_bad_call("rescale", shift=make_zeros(6, dtype=torch.int32)),
    make_bad_call("rescale", shift=make_zeros(7, dtype=torch.int8)),
    make_bad_call("rescale", axis=4),
    make_bad_call("requantize.tensor", out_scale=torch.ones(7)),
    make_bad_call("requantize.tensor", in_zero_point=make_zeros(7)),
]
for _key in ["quantized_add_per_tensor_int8", "quantize", "quantize.tensor", "rescale"]:
    _BAD_AFFINE_SIGNATURES += [
        make_bad_call(_key, quant_min=-129),
        make_bad_call(_key, quant_max=128),
        make_bad_call(_key, "quant_min|quant_max", quant_min=5, quant_max=4),
    ]
for _key in ["quantize.tensor", "dequantize.tensor"]:
    _BAD_AFFINE_SIGNATURES += [
        make_bad_call(_key, scale=torch.ones(6, dtype=torch.int32)),
        make_bad_call(_key, scale=torch.ones(5)),
        make_bad_call(_key, scale=torch.ones(6, 6)),
        make_bad_call(_key, zero_point=torch.ones(6)),
        make_bad_call(_key, zero_point=make_zeros(7)),
        make_bad_call(_key, axis=4),
        make_bad_call(_key, axis=-5),
        make_bad_call(_key, scale=torch.ones(6), zero_point=make_zeros(), axis=None),
        make_bad_call(_key, scale=torch.ones(2, 1, 1, 1, 1), zero_point=make_zeros(), axis=None),
    ]
for _key, _call in make_sample_calls().items():
    if _key.endswith(".out"):
        _out = _call.keywords["out"]
        _BAD_AFFINE_SIGNATURES += [
            make_bad_call(_key, out=out) for out in (_out[:3], _out.flatten(), _out.double())
        ]

_CONV = "conv2d_block_scaled"
_MATMUL = "matmul_t_block_scaled"
_TO = "cast_to_block_scaled"
_FROM = "cast_from_block_scaled"
_TWO_GROUPS = {"weight": make_zeros(6, 3, 3, 32), "weight_scale": make_zeros(6, 3, 3, 1), "groups": 2}

_BAD_BLOCK_SIGNATURES = [
    *(make_bad_call(key, format="mxfp8") for key in (_TO, _FROM, _CONV, _MATMUL)),
    *(make_bad_call(key, block_size=size) for key in (_TO, _FROM, _CONV, _MATMUL) for size in (0, 16)),
    make_bad_call(_TO, x=torch.ones(3, 40)),
    make_bad_call(_TO, x=torch.ones([])),
    make_bad_call(_TO, x=torch.ones(32, dtype=torch.float64)),
    make_bad_call(_TO, scale_rule="round"),
    make_bad_call(_FROM, dtype=torch.float64),
    make_bad_call(_FROM, data=make_zeros(), scale=make_zeros()),
    make_bad_call(_FROM, data=make_zeros(4, 5, 7, 72)),
    make_bad_call(_FROM, data=make_zeros(4, 5, 7, 64, dtype=torch.float8_e5m2)),
    make_bad_call(_FROM, data=make_zeros(4, 5, 7, 64, dtype=torch.int8)),
    make_bad_call(_FROM, data=make_zeros(4, 5, 7, 64, dtype=torch.float8_e4m3fn), format="mxfp6_e2m3"),
    make_bad_call(_FROM, scale=make_zeros(4, 5, 7, 3)),
    make_bad_call(_FROM, scale=make_zeros(4, 5, 1, 2)),
    make_bad_call(_FROM, scale=make_zeros(140, 2)),
    make_bad_call(_FROM, scale=torch.ones(4, 5, 7, 2)),
    make_bad_call(_FROM, "scale", format="mxfp4"),
    make_bad_call(_CONV, weight_format="fp4"),
    make_bad_call(_CONV, input=make_zeros(5, 7, 64), input_scale=make_zeros(5, 7, 2)),
    make_bad_call(_CONV, input=make_zeros(4, 5, 7, 72)),
    make_bad_call(_CONV, input=torch.ones(4, 5, 7, 64)),
    make_bad_call(_CONV, input_scale=make_zeros(4, 5, 7)),
    make_bad_call(_CONV, input_scale=make_zeros(4, 5, 7, 2, dtype=torch.int8)),
    *(
        make_bad_call(_CONV, input_scale=make_zeros(*s))
        for s in ([3, 5, 7, 2], [4, 6, 7, 2], [4, 5, 8, 2], [4, 5, 7, 3])
    ),
    *(
        make_bad_call(_CONV, weight_scale=make_zeros(*s))
        for s in ([5, 3, 3, 2], [6, 2, 3, 2], [6, 3, 2, 2], [6, 3, 3, 1])
    ),
    make_bad_call(_CONV, weight=make_zeros(6, 9, 64), weight_scale=make_zeros(6, 9, 2)),
    make_bad_call(_CONV, weight=make_zeros(6, 3, 3, 96), weight_scale=make_zeros(6, 3, 3, 3)),
    make_bad_call(
        _CONV, weight=make_zeros(6, 3, 3, 64, dtype=torch.float8_e4m3fn), weight_format="mxfp8_e5m2"
    ),
    make_bad_call(_CONV, bias=torch.ones(5)),
    make_bad_call(_CONV, bias=torch.ones(1, 6)),
    make_bad_call(_CONV, bias=torch.ones(6, dtype=torch.float64)),
    make_bad_call(_CONV, pad=[1, 1]),
    *(make_bad_call(_CONV, pad=[-1 if i == side else 1 for i in range(4)]) for side in range(4)),
    *(make_bad_call(_CONV, stride=values) for values in ([0, 1], [1, 0], [-1, 1], [1, 1, 1])),
    *(make_bad_call(_CONV, dilation=values) for values in ([0, 1], [1, 0], [1, -1], [1, 1, 1])),
    make_bad_call(_CONV, "input|weight|dilation|output", dilation=[4, 1]),
    make_bad_call(_CONV, "input|weight|dilation|output", dilation=[1, 5], stride=[9, 9]),
    make_bad_call(_CONV, groups=0),
    make_bad_call(_CONV, "groups|weight", groups=2),
    make_bad_call(_CONV, "groups|weight", **_TWO_GROUPS | {"groups": 3}),
    make_bad_call(
        _CONV,
        "groups|weight",
        groups=2,
        weight=make_zeros(5, 3, 3, 32),
        weight_scale=make_zeros(5, 3, 3, 1),
        bias=None,
    ),
    make_bad_call(
        _CONV,
        "groups|weight",
        groups=4,
        weight=make_zeros(8, 3, 3, 16),
        weight_scale=make_zeros(8, 3, 3, 0),
        bias=None,
    ),
    make_bad_call(_MATMUL, b_format="fp4"),
    make_bad_call(_MATMUL, a=make_zeros(64), a_scale=make_zeros(2)),
    make_bad_call(_MATMUL, b=make_zeros(64), b_scale=make_zeros(2)),
    make_bad_call(_MATMUL, a=make_zeros(4, 5, 64, dtype=torch.int8)),
    make_bad_call(_MATMUL, a_scale=make_zeros(4, 5, 3)),
    make_bad_call(_MATMUL, a_scale=make_zeros(1, 5, 2)),
    make_bad_call(_MATMUL, b_scale=make_zeros(7, 2)),
    make_bad_call(_MATMUL, b=make_zeros(6, 96), b_scale=make_zeros(6, 3)),
    make_bad_call(_MATMUL, b=make_zeros(3, 6, 64), b_scale=make_zeros(3, 6, 2)),
    make_bad_call(_MATMUL, bias=torch.ones(5)),
    make_bad_call(_MATMUL, bias=torch.ones(6, dtype=torch.bfloat16)),
]

TOSA_RULE_VIOLATIONS = [
    make_bad_call(_CONV, stride=[3, 2]),
    make_bad_call(_CONV, stride=[2, 4]),
    make_bad_call(_CONV, weight_format="mxfp8_e5m2"),
    make_bad_call(_CONV, format="mxint8"),
    make_bad_call(_CONV, "groups", **_TWO_GROUPS),
    make_bad_call(_CONV, bias=None),
]
"""Calls that are valid unless `strict=True`."""

BAD_SIGNATURES = [
    *_BAD_AFFINE_SIGNATURES,
    *_BAD_BLOCK_SIGNATURES,
    *(
        make_bad_call(case.key, case.error_argument, **case.changes, strict=True)
        for case in TOSA_RULE_VIOLATIONS
    ),
]
"""Calls with an invalid shape, dtype or option, which is detectable without tensor data."""
