"""opcheck, torch.compile and torch.export."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import torch_qops

from .support.blocks import make_blocks_with_prefix
from .support.calls import (
    ALL_KEYS,
    FUNCTIONAL_KEYS,
    PRODUCT_KEYS,
    make_sample_call,
    make_sample_calls,
    run_bound_calls,
)
from .support.compare import assert_same_bits, get_effective_strides
from .support.layouts import LAYOUTS, to_channels_last

pytestmark = pytest.mark.slow

INPUT_LAYOUTS = {
    "channels_last": to_channels_last,
    "sliced": LAYOUTS["channels_last_slice"],
    "broadcast": lambda tensor: tensor[:1].expand_as(tensor),
}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()


def restride_inputs(call, apply_layout):
    """The call with other strides for its data, but not for `out`."""
    data = {name: tensor for name, tensor in call.tensors.items() if tensor.dim() > 1 and name != "out"}
    return call.replace(**{name: apply_layout(tensor) for name, tensor in data.items()})


@pytest.mark.parametrize("key", ALL_KEYS)
def test_opcheck(key):
    call = make_sample_call(key)
    if key in PRODUCT_KEYS:
        call.tensors["bias"].requires_grad_()
    assert set(torch.library.opcheck(*call.bind("operator")).values()) == {"SUCCESS"}


@pytest.mark.parametrize("key", ALL_KEYS)
@pytest.mark.parametrize("apply_layout", INPUT_LAYOUTS.values(), ids=INPUT_LAYOUTS)
def test_opcheck_with_other_strides(key, apply_layout):
    checks = ("test_schema", "test_faketensor")
    statuses = torch.library.opcheck(
        *restride_inputs(make_sample_call(key), apply_layout).bind("operator"), test_utils=checks
    )
    assert set(statuses.values()) == {"SUCCESS"}


@pytest.mark.parametrize("small", ["a", "b"])
def test_opcheck_of_an_add_that_broadcasts(small):
    call = restride_inputs(make_sample_call("quantized_add_per_tensor"), to_channels_last)
    call = call.replace(**{small: call.tensors[small][0, :, :1, :1]})
    assert set(torch.library.opcheck(*call.bind("operator")).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("interface", "backend"), [("function", "inductor"), ("operator", "aot_eager")])
def test_every_operator_in_one_dynamic_graph(interface, backend):
    compiled = torch.compile(run_bound_calls, fullgraph=True, dynamic=True, backend=backend)
    for batch, stance in [(11, "default"), (13, "fail_on_recompile")]:
        calls = [restride_inputs(call, to_channels_last) for call in make_sample_calls(batch).values()]
        expected = run_bound_calls([call.map_tensors(torch.clone).bind() for call in calls])
        with torch.compiler.set_stance(stance):
            results = compiled([call.bind(interface) for call in calls])
        assert_same_bits(results, expected)
        assert list(map(get_effective_strides, results)) == list(map(get_effective_strides, expected))


def test_image_size_changes_do_not_recompile():
    weight = torch_qops.cast_to_block_scaled(torch.randn(6, 3, 3, 32), "mxfp4")

    def run_layer(x):
        operands = *torch_qops.cast_to_block_scaled(x, "mxfp4"), *weight
        return torch_qops.conv2d_block_scaled(*operands, None, [1, 0, 2, 1], [2, 3], [1, 2], "mxfp4")

    compiled = torch.compile(run_layer, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(torch.randn(4, 9, 11, 32))
    with torch.compiler.set_stance("fail_on_recompile"):
        for shape in ([2, 10, 10, 32], [5, 17, 8, 32], [3, 6, 31, 32]):
            x = torch.randn(shape)
            assert_same_bits(compiled(x), run_layer(x))


@pytest.mark.parametrize(
    ("ops", "backend"),
    [
        (torch_qops, "inductor"),
        (torch_qops, "aot_eager"),
        (torch.ops.torch_qops, "inductor"),
        (torch.ops.torch_qops, "aot_eager"),
    ],
    ids=["function", "function-aot_eager", "operator", "operator-aot_eager"],
)
@torch._dynamo.config.patch(recompile_limit=3)
def test_a_changing_scale_is_neither_stale_nor_recompiled(ops, backend):
    @torch.compile(fullgraph=True, backend=backend)
    def scale_and_quantize(x, s):
        return ops.quantize(x * s, s * 2, 0, torch.int8)

    x = torch.full([19], 6.0)
    assert [scale_and_quantize(x, float(s)).unique().tolist() for s in range(1, 13)] == [[3]] * 12


@torch._dynamo.config.patch(recompile_limit=3)
def test_every_affine_operator_accepts_dynamic_parameters():
    def run_chain(x, s, z):
        codes = torch_qops.quantize(x, s, z, torch.int8)
        total = torch_qops.quantized_add_per_tensor(
            codes, s, z, codes, s / 3, 0, s * 2, z + 1, quant_min=z + 1
        )
        wide = torch.empty_like(total, dtype=torch.int32)
        torch_qops.requantize(total, s, z, torch.tensor(2.0**-20), z - 1, torch.int32, out=wide)
        return codes, total, wide, torch_qops.dequantize(wide, s, z, torch.float64)

    compiled = torch.compile(run_chain, fullgraph=True)
    x = torch.randn(131)
    for step in range(2, 14):
        assert_same_bits(compiled(x, 0.01 * step, step), run_chain(x, 0.01 * step, step))


def test_an_overload_under_vmap_with_symbolic_sizes():
    mapped = torch.vmap(lambda row: torch.ops.torch_qops.quantize.default(row, 0.5, 1, torch.int8))
    x = torch.randn(4, 6)
    assert_same_bits(torch.compile(mapped, dynamic=True, fullgraph=True, backend="aot_eager")(x), mapped(x))


def test_constant_parameters_are_not_turned_into_tensors():
    targets = []

    def record_targets(graph_module, inputs):
        targets.extend(node.target for node in graph_module.graph.nodes if node.op == "call_function")
        return make_boxed_func(graph_module)

    def quantize(x):
        return torch_qops.quantize(x, 0.5, 3, torch.int8)

    compiled = torch.compile(quantize, fullgraph=True, backend=aot_autograd(fw_compiler=record_targets))
    assert compiled(torch.tensor([1.0])).item() == 5
    assert targets == [torch.ops.torch_qops.quantize.default]


def test_changing_bounds_are_still_checked():
    @torch.compile(backend="aot_eager")
    def quantize(x, low):
        return torch_qops.quantize(x, 1.0, 0, torch.int8, quant_min=low, quant_max=5)

    x = torch.tensor([-9.0, 9.0])
    assert [quantize(x, low).tolist() for low in (2, 3, 4)] == [[2, 5], [3, 5], [4, 5]]
    with pytest.raises(RuntimeError, match="quant_min"):
        quantize(x, 6)


@pytest.mark.parametrize("name", ["quantize", "dequantize"])
def test_mixed_tensor_and_constant_parameters_compile(name):
    x = torch.randn(3, 5) if name == "quantize" else torch.randint(-9, 9, (3, 5), dtype=torch.int8)
    dtype = torch.int8 if name == "quantize" else torch.float32

    def call(x, scale, zero_point=-3):
        return getattr(torch_qops, name)(x, scale, zero_point, dtype, axis=-1)

    scale = torch.rand(5) + 0.1
    assert_same_bits(torch.compile(call, fullgraph=True)(x, scale), call(x, scale))
    assert_same_bits(torch.compile(torch.vmap(call, (0, None)), fullgraph=True)(x, scale), call(x, scale))
    for zero_point in (300, 0.5):
        with pytest.raises(RuntimeError, match="zero_point"):
            torch.compile(call, backend="aot_eager", dynamic=False)(x, scale, zero_point)


def test_numpy_parameters_compile():
    def quantize(x, scale, zero_point):
        return torch_qops.quantize(x, scale, zero_point, torch.int8)

    compiled = torch.compile(quantize, fullgraph=True, backend="aot_eager")
    x = torch.tensor([6.0])
    for scale in (np.float32(0.5), np.float64(2), np.float64(3)):
        assert compiled(x, scale, np.int64(1)).item() == 6 / scale + 1


def test_compiled_code_saturates_writes_in_place_and_checks_values():
    @torch.compile(fullgraph=True)
    def function(x, codes, scale):
        torch_qops.quantized_add_per_tensor(codes, scale, 0, codes, scale, 0, 1.0, 0, out=codes)
        operand = torch_qops.cast_to_block_scaled(x, "mxfp8_e5m2", scale_rule="floor")
        return torch_qops.cast_from_block_scaled(*operand, "mxfp8_e5m2")

    x = make_blocks_with_prefix([1.9375, 1])
    codes = torch.tensor([1, -3, 100], dtype=torch.int8)
    assert_same_bits(function(x, codes, torch.tensor(1.0)), make_blocks_with_prefix([1.75, 1]))
    assert codes.tolist() == [2, -6, 127]
    with pytest.raises(RuntimeError, match=r"quantized_add_per_tensor: .*\ba_scale\b"):
        function(x, codes, torch.tensor(-1.0))


def test_a_parameter_bias_compiles_in_grad_mode():
    calls = [make_sample_call(key).replace(bias=torch.nn.Parameter(torch.randn(6))) for key in PRODUCT_KEYS]
    results = torch.compile(run_bound_calls, fullgraph=True, backend="aot_eager")(
        [call.bind() for call in calls]
    )
    sum(result.sum() for result in results).backward()
    for call, result in zip(calls, results, strict=True):
        assert call.tensors["bias"].grad.tolist() == [result.numel() / 6] * 6


def test_unsupported_gradient_raises_when_compiled():
    call = make_sample_call("dequantize.tensor")
    call.tensors["scale"].requires_grad_()
    with pytest.raises(RuntimeError, match="dequantize"):
        (result,) = torch.compile(run_bound_calls, fullgraph=True, backend="aot_eager")([call.bind()])
        result.sum().backward()


LOAD_AND_RUN = """
import sys, torch, torch_qops
program, inputs, results = sys.argv[1:]
torch.save(torch.export.load(program).module()(torch.load(inputs)), results)
"""


def test_export_with_a_dynamic_batch_loads_in_a_new_process(tmp_path):
    templates = make_sample_calls(11)

    class AllOperators(torch.nn.Module):
        def forward(self, inputs):
            return run_bound_calls([templates[key].replace(**inputs[key]).bind() for key in FUNCTIONAL_KEYS])

    def get_inputs(calls):
        return {key: calls[key].tensors for key in FUNCTIONAL_KEYS}

    examples = get_inputs(templates)
    dynamic = torch.export.ShapesCollection()
    for tensors in examples.values():
        for tensor in tensors.values():
            if tensor.shape[:1] == (11,):
                dynamic[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(AllOperators(), (examples,), dynamic_shapes=dynamic)

    inputs = get_inputs(make_sample_calls(13))
    paths = [tmp_path / name for name in ("program.pt2", "inputs.pt", "results.pt")]
    torch.export.save(program, paths[0])
    torch.save(inputs, paths[1])
    subprocess.run([sys.executable, "-c", LOAD_AND_RUN, *paths], check=True, timeout=300)
    assert_same_bits(torch.load(paths[2]), AllOperators()(inputs))
