"""The integer products with the rest of PyTorch: errors, meta tensors, vmap, compile, export, AOTInductor."""

import re

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import torch_qops
from torch_qops import reference

CONV = "quantized_conv2d"
LINEAR = "quantized_linear"
LOOKUP = "lookup_table"
PARAMETERS = ("x_scale", "x_zero_point", "out_scale", "out_zero_point")


def make_int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def make_arguments(name):
    """Valid arguments in the schema's order."""
    if name == LOOKUP:
        return {"x": make_int8(2, 5, 6).mT, "table": make_int8(256).view(torch.uint8)}
    is_conv = name == CONV
    return {
        "x": make_int8(2, 5, 6, 8) if is_conv else make_int8(2, 8),
        "x_scale": 0.02,
        "x_zero_point": -3,
        "weight": make_int8(4, 3, 3, 8) if is_conv else make_int8(4, 8),
        "weight_scale": torch.rand(4) / 100,
        "bias": torch.randn(4),
        **({"pad": [1, 0, 1, 1], "stride": [1, 2], "dilation": [1, 1]} if is_conv else {}),
        "out_scale": 0.1,
        "out_zero_point": 5,
        "dtype": torch.int8,
        "weight_zero_point": make_int8(4) // 16,
    }


FLOAT_RESULT = {"dtype": torch.float32, "out_zero_point": 0}
INTEGER_FLOW = {"compute": "int64", "bias": None}
# The argument that the message must name, and the arguments that change.
SHARED_ERRORS = [
    ("x", {"x": torch.zeros(2, 5, 6, 8)}),
    ("x", {"x": torch.zeros((), dtype=torch.int8)}),
    ("weight", {"weight": torch.zeros(4, 3, 8, dtype=torch.int8)}),
    ("x_scale", {"x_scale": -1.0}),
    ("x_scale", {"x_scale": float("nan")}),
    ("x_scale", {"x_scale": torch.ones(8)}),
    ("x_zero_point", {"x_zero_point": 128}),
    ("x_zero_point", {"x_zero_point": torch.tensor(0.5)}),
    ("weight_scale", {"weight_scale": torch.ones(3)}),
    ("weight_scale", {"weight_scale": torch.ones(2, 2)}),
    ("weight_scale", {"weight_scale": torch.ones(4, dtype=torch.int32)}),
    ("weight_scale", {"weight_scale": torch.tensor([1.0, 1.0, -1.0, 1.0])}),
    ("weight_scale", {"weight_scale": torch.tensor([1.0, 1.0, 1.0, float("inf")])}),
    ("weight_zero_point", {"weight_zero_point": torch.zeros(3, dtype=torch.int32)}),
    ("weight_zero_point", {"weight_zero_point": torch.zeros(4)}),
    ("weight_zero_point", {"weight_zero_point": torch.tensor([0, 0, 0, 128])}),
    ("bias", {"bias": torch.zeros(3)}),
    ("bias", {"bias": torch.zeros(1, 4)}),
    ("bias", {"bias": torch.zeros(4, dtype=torch.int64)}),
    ("out_scale", {"out_scale": 0.0}),
    ("out_scale", {"out_scale": torch.ones(4)}),
    ("out_zero_point", {"out_zero_point": -129}),
    ("out_zero_point", {"dtype": torch.float32}),
    ("dtype", {"dtype": torch.int64}),
    ("compute", {"compute": "int32"}),
    ("compute", {"compute": "float32", "rounding": "double"}),
    ("rounding", {"rounding": "up"}),
    ("quant_min", {"quant_min": 3, "quant_max": 2}),
    ("quant_max", {"quant_max": 128}),
    ("quant_min", FLOAT_RESULT | {"quant_min": 0}),
    ("quant_max", FLOAT_RESULT | {"quant_max": 0}),
    ("bias", {"compute": "int64"}),
    ("bias", {"rounding": "double"}),
    ("dtype", INTEGER_FLOW | FLOAT_RESULT),
]
ERRORS = [
    *((name, *error) for name in (CONV, LINEAR) for error in SHARED_ERRORS),
    (CONV, "weight", {"weight": torch.zeros(4, 3, 3, 8, dtype=torch.int16)}),
    (CONV, "weight", {"weight": make_int8(4, 3, 3, 7)}),
    (CONV, "weight", {"x": make_int8(1, 3, 3, 3641), "weight": make_int8(4, 3, 3, 3641)}),
    (CONV, "x", {"x": make_int8(2, 1, 6, 8)}),
    (CONV, "groups", {"groups": 0}),
    (CONV, "groups", {"groups": 3}),
    (CONV, "groups", {"groups": 8, "weight": make_int8(4, 3, 3, 1)}),
    (CONV, "pad", {"pad": [0, 0, 0, -1]}),
    (CONV, "pad", {"pad": [0, 0]}),
    (CONV, "stride", {"stride": [0, 1]}),
    (CONV, "dilation", {"dilation": [1, 0]}),
    (CONV, "x_scale", {"x_scale": torch.ones(2, 5, 6, 1)}),
    (LINEAR, "weight", {"weight": make_int8(4, 7)}),
    (LINEAR, "weight", {"x": make_int8(1, 32769), "weight": make_int8(4, 32769)}),
    (LINEAR, "x_scale", {"x_scale": torch.ones(3, 1)}),
    (LINEAR, "x_scale", {"x_scale": torch.tensor([[1.0], [-1.0]])}),
    (LINEAR, "x_scale", INTEGER_FLOW | {"x_scale": torch.ones(2, 1)}),
    (LINEAR, "x_zero_point", {"x_zero_point": torch.tensor([[0], [200]])}),
    (LOOKUP, "x", {"x": torch.zeros(3, dtype=torch.int16)}),
    (LOOKUP, "table", {"table": make_int8(255)}),
    (LOOKUP, "table", {"table": make_int8(16, 16)}),
    (LOOKUP, "table", {"table": torch.zeros(256)}),
]


@pytest.mark.parametrize("namespace", [torch_qops, reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(("name", "error_argument", "changes"), ERRORS)
def test_errors_name_the_argument(namespace, name, error_argument, changes):
    with pytest.raises(RuntimeError, match=re.compile(rf"{name}: expected {error_argument}\b")):
        getattr(namespace, name)(**make_arguments(name) | changes)


@pytest.mark.parametrize("name", [CONV, LINEAR, LOOKUP])
def test_meta_result_has_the_same_layout(name):
    arguments = make_arguments(name)
    expected = getattr(torch_qops, name)(**arguments)
    actual = getattr(torch_qops, name)(**tree_map_only(torch.Tensor, lambda x: x.to("meta"), arguments))
    assert actual.is_meta
    assert (actual.shape, actual.stride(), actual.dtype) == (
        expected.shape,
        expected.stride(),
        expected.dtype,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "overload"),
    [
        (LOOKUP, "default"),
        *((name, kind) for name in (CONV, LINEAR) for kind in ("default", "tensor", "mixed")),
    ],
)
def test_opcheck(name, overload):
    arguments = make_arguments(name)
    if overload == "mixed":
        arguments["bias"] = None
    expected = getattr(reference, name)(**arguments)
    keywords = {} if name == LOOKUP else {"weight_zero_point": arguments.pop("weight_zero_point")}
    if overload == "tensor":
        arguments |= {key: torch.tensor(arguments[key]) for key in PARAMETERS}
    if overload == "mixed":
        keywords["constants"] = [
            float(value) if key in PARAMETERS else 0.0 for key, value in arguments.items()
        ]
        arguments |= dict.fromkeys(PARAMETERS) | {"x_scale": torch.tensor(arguments["x_scale"])}
    op = getattr(getattr(torch.ops.torch_qops, name), overload)
    assert torch.equal(op(*arguments.values(), **keywords), expected)
    torch.library.opcheck(op, tuple(arguments.values()), keywords)


@pytest.mark.parametrize("name", [CONV, LINEAR, LOOKUP])
def test_vmap_over_each_tensor(name):
    arguments = make_arguments(name)
    for key in (key for key, value in arguments.items() if torch.is_tensor(value)):
        items = [make_arguments(name)[key] for _ in range(3)]

        def call(value, key=key):
            return getattr(torch_qops, name)(**arguments | {key: value})

        actual = torch.vmap(call, in_dims=1)(torch.stack(items, 1))
        assert torch.equal(actual, torch.stack([call(item) for item in items])), key


def test_vmap_with_per_row_scales():
    arguments = make_arguments(LINEAR) | {"x_scale": torch.tensor([[0.01], [0.03]])}

    def call(x):
        return torch_qops.quantized_linear(**arguments | {"x": x})

    batch = make_int8(3, 2, 8)
    assert torch.equal(torch.vmap(call)(batch), torch.stack([call(x) for x in batch]))


@pytest.mark.parametrize(("name", "length"), [(CONV, 72), (LINEAR, 8)])
def test_flop_count(name, length):
    with FlopCounterMode(display=False) as counter:
        result = getattr(torch_qops, name)(**make_arguments(name))
    assert counter.get_total_flops() == 2 * result.numel() * length


class Network(nn.Module):
    """All three operators, with number and tensor parameters, and with and without the optional tensors."""

    def __init__(self):
        super().__init__()
        self.filters = nn.Buffer(make_int8(8, 3, 3, 4))
        self.matrix = nn.Buffer(make_int8(5, 8))
        self.scale = nn.Buffer(torch.rand(8) / 100)
        self.zero_point = nn.Buffer(make_int8(8) // 16)
        self.bias = nn.Buffer(torch.randn(5))
        self.table = nn.Buffer(make_int8(256))

    def forward(self, x, x_scale=0.02):
        x = torch_qops.quantized_conv2d(
            x, x_scale, -3, self.filters, self.scale, None, [1, 1, 0, 1], [2, 1], [1, 1], 0.1, 5, torch.uint8,
            weight_zero_point=self.zero_point, groups=2, quant_min=5,
        )  # fmt: skip
        x = torch_qops.lookup_table(x, self.table)
        return torch_qops.quantized_linear(
            x, self.scale[0], 1, self.matrix, self.scale[:5], self.bias, 1.0, 0, torch.float32
        )


@pytest.mark.slow
def test_compile_with_changing_sizes_and_scales():
    torch.compiler.reset()
    network = Network()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(network, fullgraph=True, backend=counter)
    for batch, scale in [(2, 0.02), (3, 0.03), (4, 0.04), (5, 0.05)]:
        x = make_int8(batch, 7, 6, 8)
        assert torch.equal(compiled(x, scale), network(x, scale))
    assert counter.frame_count == 2


def export_network(network, **options):
    sizes = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    return torch.export.export(network, (make_int8(2, 7, 6, 8),), dynamic_shapes=(sizes,), **options)


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export_round_trip(strict, tmp_path):
    network = Network()
    torch.export.save(export_network(network, strict=strict), tmp_path / "network.pt2")
    x = make_int8(3, 7, 9, 8)
    assert torch.equal(torch.export.load(tmp_path / "network.pt2").module()(x), network(x))


@pytest.mark.slow
def test_aot_inductor(tmp_path):
    network = Network()
    path = torch._inductor.aoti_compile_and_package(
        export_network(network), package_path=str(tmp_path / "network.pt2")
    )
    x = make_int8(3, 7, 9, 8)
    assert torch.equal(torch._inductor.aoti_load_package(path)(x), network(x))
