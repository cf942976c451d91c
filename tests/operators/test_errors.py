"""Every interface rejects invalid arguments, naming the operator and the argument."""

import pytest
import torch

from .support.bad_calls import (
    BAD_NUMBERS,
    BAD_SIGNATURES,
    BAD_TENSOR_VALUES,
    TOSA_RULE_VIOLATIONS,
    make_sizes_symbolic,
)
from .support.calls import ALL_KEYS, INTERFACES, OUT_KEYS, make_sample_call
from .support.compare import as_tuple, assert_same_bits

each_interface = pytest.mark.parametrize("interface", INTERFACES)


def assert_rejected(call, interface, pattern):
    before = call.map_tensors(torch.clone)
    with pytest.raises(RuntimeError, match=pattern):
        call.run(interface)
    assert_same_bits(list(call.tensors.values()), list(before.tensors.values()))


@pytest.mark.parametrize("case", BAD_SIGNATURES + BAD_NUMBERS + BAD_TENSOR_VALUES, ids=str)
def test_rejected_without_modifying_tensors(case):
    call = case.make_call()
    for interface in INTERFACES:
        assert_rejected(call, interface, case.message_pattern)


@pytest.mark.parametrize("case", BAD_SIGNATURES + BAD_NUMBERS, ids=str)
def test_rejected_on_meta_tensors(case):
    call = case.make_call().map_tensors(lambda tensor: tensor.to("meta"))
    for interface in INTERFACES:
        with pytest.raises(RuntimeError, match=case.message_pattern):
            call.run(interface)


@pytest.mark.parametrize("case", BAD_SIGNATURES, ids=str)
def test_rejected_with_symbolic_sizes(case):
    with pytest.raises(RuntimeError, match=case.message_pattern):
        make_sizes_symbolic(case.make_call()).run("operator")


@pytest.mark.parametrize("case", TOSA_RULE_VIOLATIONS, ids=str)
def test_tosa_rules_apply_only_when_strict(case):
    call = case.make_call()
    assert call.run().shape == call.run("reference").shape


@each_interface
def test_parameters_are_checked_even_when_the_data_is_empty(interface):
    assert_rejected(
        make_sample_call("quantize").replace(x=torch.ones(0), scale=0.0), interface, r"^quantize: .*\bscale\b"
    )


@each_interface
def test_a_scale_need_only_be_finite_in_the_working_type(interface):
    call = make_sample_call("dequantize").replace(scale=1e39, zero_point=0, dtype=torch.float64)
    assert_same_bits(call.run(interface), call.tensors["x"].double() * 1e39)


@pytest.mark.parametrize("key", OUT_KEYS)
@each_interface
def test_out_must_not_overlap_itself(key, interface):
    call = make_sample_call(key)
    out = call.keywords["out"]
    assert_rejected(call.replace(out=out[:1].expand_as(out)), interface, rf"^{call.name}: .*\bout\b")


@each_interface
@pytest.mark.parametrize(
    "views",
    [
        pytest.param(lambda square: (square[:-1], square[1:]), id="shifted"),
        pytest.param(lambda square: (square, square.T), id="transposed"),
        pytest.param(lambda square: (square[:, :-1], square[:, 1:]), id="shifted_slices"),
        pytest.param(lambda square: (square[:1], square), id="broadcast"),
    ],
)
def test_out_must_not_partially_overlap_an_input(interface, views):
    operand, out = views(torch.arange(100, dtype=torch.int8).view(10, 10))
    call = make_sample_call("quantized_add_per_tensor_int8").replace(
        a=torch.ones_like(out), b=torch.ones_like(out), out=out
    )
    for name in ("a", "b"):
        assert_rejected(call.replace(**{name: operand}), interface, rf"^{call.name}: .*\bout\b")


@each_interface
def test_out_must_not_alias_an_input_of_another_element_size(interface):
    out = torch.zeros(100)
    call = make_sample_call("dequantize").replace(x=out.view(torch.int8)[:100], out=out)
    assert_rejected(call, interface, r"^dequantize: .*\bout\b")


@pytest.mark.parametrize("key", [key for key in ALL_KEYS if len(make_sample_call(key).tensors) > 1])
@each_interface
def test_tensors_must_share_a_device(key, interface):
    call = make_sample_call(key)
    name = list(call.tensors)[1 if "out" not in call.keywords else -1]
    with pytest.raises(RuntimeError, match=rf"^{call.name}: "):
        call.replace(**{name: call.tensors[name].to("meta")}).run(interface)


@pytest.mark.parametrize("key", ALL_KEYS)
@each_interface
def test_valid_calls_pass_on_meta_tensors(key, interface):
    call = make_sample_call(key)
    results = as_tuple(call.map_tensors(lambda tensor: tensor.to("meta")).run(interface))
    for meta, expected in zip(results, as_tuple(call.run()), strict=True):
        assert meta.is_meta
        assert (meta.dtype, meta.shape, meta.stride()) == (expected.dtype, expected.shape, expected.stride())
