"""The `compute` modes of other runtimes through every overload and interface, and their errors."""

import pytest
import torch

import torch_qops
from torch_qops import reference

from .support.calls import (
    ADD_DTYPES,
    INTERFACES,
    convert_parameters_to_tensors,
    make_sample_call,
    run_bound_calls,
)
from .support.compare import assert_same_bits
from .support.inputs import make_all_values
from .support.runtime_inputs import ADD_MODES, make_near_ties
from .support.state import flush_denormals

ADD = "quantized_add_per_tensor"
MODES = [
    *((name, compute) for name in ADD_DTYPES for compute in ADD_MODES),
    ("quantize", "onnx"),
    ("requantize", "tvm_float32"),
    ("requantize", "tvm_float64"),
]
each_mode = pytest.mark.parametrize(("name", "compute"), MODES)


def make_tie_heavy_call(name, compute):
    """A call whose result changes if `compute` is dropped."""
    call = make_sample_call(name).replace(compute=compute)
    if name == "quantize":
        return call.replace(x=make_near_ties(call.positional["scale"]))
    if name == "requantize":
        return call.replace(x=make_all_values(torch.int8), in_scale=0.5, out_scale=1.0, out_zero_point=101)
    values = make_all_values(torch.int8 if name == ADD else ADD_DTYPES[name])
    return call.replace(a=values, b=values.roll(2), a_scale=0.5, b_scale=0.5, out_scale=1.0)


def replace_parameters_with_tensors(call):
    return call.replace(**convert_parameters_to_tensors(call))


@each_mode
@pytest.mark.parametrize("interface", INTERFACES)
def test_every_overload_applies_compute(name, compute, interface):
    call = make_tie_heavy_call(name, compute)
    expected = call.run("reference")
    assert not torch.equal(call.replace(compute=None).run(interface), expected)
    assert_same_bits(call.run(interface), expected)
    assert_same_bits(replace_parameters_with_tensors(call).run(interface), expected)
    out = torch.zeros_like(expected)
    call.replace(out=out).run(interface)
    assert_same_bits(out, expected)
    meta_result = call.map_tensors(lambda tensor: tensor.to("meta")).run(interface)
    assert (meta_result.shape, meta_result.dtype) == (expected.shape, expected.dtype)


@pytest.mark.parametrize("compute", ADD_MODES)
def test_add_in_place_with_tensor_scales(isa, compute):
    call = replace_parameters_with_tensors(make_tie_heavy_call(ADD, compute))
    expected = call.run("reference")
    call.replace(out=call.tensors["b"]).run()
    assert_same_bits(call.tensors["b"], expected)


@each_mode
def test_vmap_applies_compute(name, compute):
    call = make_tie_heavy_call(name, compute)
    function, (x, *args), kwargs = call.bind()
    actual = torch.vmap(lambda x: function(x, *args, **kwargs))(torch.stack([x, x]))
    assert_same_bits(actual, call.run("reference").expand(2, -1))


@each_mode
def test_flush_denormal_changes_no_result(isa, name, compute):
    call = make_tie_heavy_call(name, compute)
    if name == "quantize":
        call = call.replace(x=make_near_ties(2.0**-126), scale=2.0**-126)
    else:
        scales = {key: value * 2.0**-126 for key, value in call.positional.items() if key.endswith("scale")}
        call = call.replace(**scales)
    with flush_denormals():
        actual = call.run()
    assert_same_bits(actual, call.run("reference"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_mode
def test_cuda_tensors_give_the_cpu_result(name, compute):
    call = make_tie_heavy_call(name, compute)
    assert_same_bits(call.map_tensors(torch.Tensor.cuda).run().cpu(), call.run())


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiled_code_applies_compute(backend, dynamic):
    """With `dynamic=True` the scales are inputs of the graph, which selects other overloads."""
    torch.compiler.reset()
    calls = [make_tie_heavy_call(name, compute) for name, compute in MODES if not name.endswith("int8")]
    compiled = torch.compile(run_bound_calls, backend=backend, dynamic=dynamic, fullgraph=True)
    assert_same_bits(compiled([call.bind() for call in calls]), [call.run("reference") for call in calls])


@pytest.mark.parametrize("module", [torch_qops, reference], ids=["kernel", "reference"])
def test_the_integer_products_reject_the_tvm_modes(module):
    x = torch.ones(2, 2, dtype=torch.int8)
    with pytest.raises(RuntimeError, match=r"expected compute to be .*, got tvm_float32"):
        module.quantized_linear(x, 1.0, 0, x, torch.ones(1), None, 1.0, 0, torch.int8, compute="tvm_float32")


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    ("compute", "changes", "message"),
    [
        (
            "xnnpack",
            {"a": torch.zeros(256, dtype=torch.int16), "b": torch.zeros(256, dtype=torch.int16)},
            "a to have dtype torch.int8 or torch.uint8 (compute is xnnpack), got torch.int16",
        ),
        (
            "xnnpack",
            {"b_scale": 256.5},
            "b_scale to be in [2^-10, 2^8) times out_scale (compute is xnnpack), got a ratio of 256.5",
        ),
        ("litert", {"a_scale": 1e-50}, "a_scale to be positive in torch.float32 (compute is litert), got 0"),
        (
            "litert",
            {"b_scale": 524288.5},
            "b_scale to be under 2^19 times out_scale (compute is litert), got a ratio of 524288.5",
        ),
    ],
    ids=["dtype", "xnnpack_ratio", "litert_zero", "litert_ratio"],
)
def test_add_error_messages(interface, compute, changes, message):
    with pytest.raises(RuntimeError) as error_info:
        make_tie_heavy_call(ADD, compute).replace(**changes).run(interface)
    assert str(error_info.value).splitlines()[0] == f"{ADD}: expected {message}"
