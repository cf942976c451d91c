"""Numbers, tensors and `out` all give the same results."""

import itertools

import numpy as np
import pytest
import torch

import torch_qops

from .support.calls import (
    ALL_KEYS,
    INTERFACES,
    OUT_KEYS,
    OVERLOADED_KEYS,
    convert_parameters_to_tensors,
    make_sample_call,
    make_sample_calls,
)
from .support.compare import assert_same_bits
from .support.inputs import INTEGER_DTYPES, make_edge_case_integers
from .support.layouts import LAYOUTS

each_interface = pytest.mark.parametrize("interface", INTERFACES)


@pytest.mark.parametrize("key", ALL_KEYS)
@pytest.mark.parametrize("interface", ["function", "operator"])
def test_arguments_can_be_passed_by_name(key, interface):
    call = make_sample_call(key)
    expected = call.map_tensors(torch.clone).run()
    function, _, _ = call.bind(interface)
    result = function(**call.arguments)
    assert_same_bits(call.keywords.get("out", result), expected)


@pytest.mark.parametrize("key", ALL_KEYS)
def test_inputs_are_not_modified(isa, key):
    call = make_sample_call(key)
    before = call.map_tensors(torch.clone)
    call.run()
    for name in call.tensors.keys() - {"out"}:
        assert_same_bits(call.tensors[name], before.tensors[name])


@pytest.mark.parametrize("name", OVERLOADED_KEYS)
@each_interface
def test_tensor_parameters_equal_numbers(isa, name, interface):
    call = make_sample_call(name)
    expected = call.run("reference")
    assert_same_bits(call.run(interface), expected)
    for dtype in [*INTEGER_DTYPES, torch.int64]:
        tensors = convert_parameters_to_tensors(call, zero_point_dtype=dtype)
        assert_same_bits(call.replace(**tensors).run(interface), expected)
    vectors = {
        name: tensor.view(1) for name, tensor in convert_parameters_to_tensors(call, torch.float32).items()
    }
    numbers = {name: tensor.item() for name, tensor in vectors.items()}
    assert_same_bits(call.replace(**vectors).run(interface), call.replace(**numbers).run("reference"))


@pytest.mark.parametrize("name", OVERLOADED_KEYS)
def test_any_mixture_of_numbers_and_tensors(name):
    call = make_sample_call(name)
    expected = call.run("reference")
    tensors = convert_parameters_to_tensors(call)
    for count in range(1, len(tensors)):
        for chosen in itertools.combinations(tensors.items(), count):
            assert_same_bits(call.replace(**dict(chosen)).run(), expected)


def test_a_number_mixed_with_a_tensor_keeps_double_precision():
    x = make_edge_case_integers(torch.int32)
    call = make_sample_call("dequantize").replace(
        x=x, scale=0.1, zero_point=torch.tensor(0), dtype=torch.float64
    )
    assert_same_bits(call.run(), x.double() * 0.1)


@each_interface
def test_a_scale_may_be_a_python_integer(interface):
    call = make_sample_call("requantize")
    as_floats = call.replace(in_scale=1.0, out_scale=4.0).run("reference")
    assert_same_bits(call.replace(in_scale=1, out_scale=4).run(interface), as_floats)


@pytest.mark.parametrize("ops", [torch_qops, torch_qops.reference], ids=["function", "reference"])
def test_numpy_parameters(ops):
    x = torch.tensor([[3.0, -3.0]])
    for float_type in (np.float32, np.float64):
        codes = ops.quantize(x, float_type(0.5), np.int32(1), torch.int8, quant_min=np.int64(-2))
        assert codes.tolist() == [[7, -2]]
    codes = ops.quantize(x, np.array([1.0, 3.0]), np.array([0, 5]), torch.int8, axis=np.int64(1))
    assert codes.tolist() == [[3, 4]]


@pytest.mark.parametrize("ops", [torch_qops, torch_qops.reference], ids=["function", "reference"])
@pytest.mark.parametrize("scale", [1.0, torch.tensor(1.0)], ids=["number", "tensor"])
@pytest.mark.parametrize("zero_point", [None, 2**70, 1.5, "0"])
def test_invalid_zero_point_error_names_the_argument(ops, scale, zero_point):
    with pytest.raises(RuntimeError, match="zero_point"):
        ops.quantize(torch.ones(3), scale, zero_point, torch.int8)


@each_interface
def test_lazily_negated_tensors(interface):
    def make_negated_view(*values):
        return torch.complex(torch.zeros(len(values)), -torch.tensor(values)).conj().imag

    call = make_sample_call("quantize.out").replace(x=make_negated_view(1.0, 2.0), scale=1.0, zero_point=0)
    assert call.replace(out=torch.zeros(2, dtype=call.keywords["out"].dtype)).run(interface).tolist() == [
        1,
        2,
    ]
    call = make_sample_call("dequantize.out").replace(scale=1.0, zero_point=0, dtype=torch.float32)
    out = call.replace(x=torch.tensor([1, 2], dtype=torch.int8), out=make_negated_view(0.0, 0.0)).run(
        interface
    )
    assert out.tolist() == [1, 2]


@each_interface
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_tensor_error_names_the_argument(interface):
    x = torch.quantize_per_tensor(torch.ones(3), 1.0, 0, torch.qint8)
    with pytest.raises(RuntimeError, match=r"dequantize: expected x to have dtype .* got torch.qint8"):
        make_sample_call("dequantize").replace(x=x).run(interface)


@pytest.mark.parametrize("key", OUT_KEYS)
def test_out_of_any_layout(isa, key):
    call = make_sample_call(key)
    expected = call.replace(out=None).run("reference")
    for apply_layout, interface in itertools.product(LAYOUTS.values(), INTERFACES):
        out = apply_layout(torch.zeros_like(expected))
        assert call.replace(out=out).run(interface) is out
        assert_same_bits(out, expected)


@pytest.mark.parametrize("key", OUT_KEYS)
def test_no_write_outside_out(isa, key):
    call = make_sample_call(key)
    expected = call.replace(out=None).run("reference")
    buffer = torch.full([*expected.shape[:-1], expected.shape[-1] + 70], 77, dtype=expected.dtype)
    call.replace(out=buffer[..., 1:-69]).run()
    assert_same_bits(buffer, torch.nn.functional.pad(expected, (1, 69), value=77))


@pytest.mark.parametrize("name", OVERLOADED_KEYS)
def test_out_with_tensor_parameters(isa, name):
    call = make_sample_call(f"{name}.tensor")
    expected = call.run("reference")
    out = torch.zeros_like(expected)
    assert call.replace(out=out).run() is out
    assert_same_bits(out, expected)


@pytest.mark.parametrize("key", OUT_KEYS)
def test_out_overload_returns_none_and_increments_the_version_counter(key):
    operator, args, kwargs = make_sample_call(key).bind("operator")
    version = kwargs["out"]._version
    assert operator(*args, **kwargs) is None
    assert kwargs["out"]._version > version


@pytest.mark.parametrize("batch", [1, 700], ids=["small", "large"])
@pytest.mark.parametrize(
    ("name", "operand"),
    [("quantized_add_per_tensor_int8", "a"), ("quantized_add_per_tensor", "b"), ("requantize", "x")],
)
def test_in_place(isa, name, operand, batch):
    call = make_sample_calls(batch)[name]
    if name == "requantize":
        call = call.replace(dtype=torch.int8, out_zero_point=-3)
    expected = call.run("reference")
    for layout, interface in itertools.product(["contiguous", "channel_slice", "stride_2"], INTERFACES):
        target = LAYOUTS[layout](call.tensors[operand].clone())
        call.replace(**{operand: target}, out=target).run(interface)
        assert_same_bits(target, expected)


@each_interface
def test_out_may_interleave_with_an_input(interface):
    call = make_sample_call("quantized_add_per_tensor_int8")
    a, out = torch.cat([call.tensors["a"], call.tensors["b"]], dim=1).chunk(2, dim=1)
    assert_same_bits(call.replace(a=a, out=out).run(interface), call.run("reference"))


@pytest.mark.parametrize("key", ALL_KEYS)
def test_nothing_is_cached_between_calls(isa, key):
    """Edits through `.data` keep a tensor's address and version, as a cache would key them."""
    call = make_sample_call(key)
    other = make_sample_call(key)
    call.run()
    for name, tensor in call.tensors.items():
        tensor.data.copy_(other.tensors[name])
    assert_same_bits(call.run(), other.run())


def test_an_overload_parses_arguments_as_torch_does():
    quantize = torch.ops.torch_qops.quantize.default
    x = torch.tensor([8.0, -8.0])
    assert quantize(x, 2.0, dtype=torch.int8, quant_max=3, zero_point=1).tolist() == [3, -3]
    for args, kwargs in [
        ((x, 2.0, 1), {}),
        ((x, 2.0, 1, torch.int8, 0), {}),
        ((x, 2.0, 1, torch.int8), {"scale": 2.0}),
        ((x, 2.0, 1, torch.int8), {"axis": 0}),
    ]:
        with pytest.raises(RuntimeError, match="torch_qops::quantize"):
            quantize(*args, **kwargs)
