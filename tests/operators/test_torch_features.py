"""The operators under PyTorch's modes and transforms."""

import warnings

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import torch_qops

from .support.calls import ALL_KEYS, FUNCTIONAL_KEYS, INTERFACES, PRODUCT_KEYS, make_sample_call
from .support.compare import as_tuple, assert_same_bits
from .support.products import make_convolution, make_matmul


@pytest.mark.parametrize("key", ALL_KEYS)
def test_inference_mode(key):
    call = make_sample_call(key)
    with torch.inference_mode():
        result = call.map_tensors(torch.clone).run()
    assert_same_bits(result, call.run())


@pytest.mark.parametrize("key", ALL_KEYS)
@pytest.mark.parametrize("interface", INTERFACES)
def test_autocast_changes_no_result(key, interface):
    call = make_sample_call(key)
    with torch.autocast("cpu", torch.bfloat16):
        result = call.map_tensors(torch.clone).run(interface)
    assert_same_bits(result, call.run(interface))


@pytest.mark.parametrize("key", ALL_KEYS)
def test_default_device_and_dtype_change_no_result(key):
    call = make_sample_call(key)
    expected = call.map_tensors(torch.clone).run()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            result = call.run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(result, expected)


def check_vmap(call, batches, in_dim):
    """`batches` maps the name of each mapped argument to the tensors to run it with."""

    def run(*tensors):
        return as_tuple(call.replace(**dict(zip(batches, tensors, strict=True))).run())

    unbatched_results = [run(*tensors) for tensors in zip(*batches.values(), strict=True)]
    expected = [torch.stack(results) for results in zip(*unbatched_results, strict=True)]
    # PyTorch prints its slow-path warning past Python's filters, so the slow path is switched off too.
    torch._C._functorch._set_vmap_fallback_enabled(False)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            results = torch.vmap(run, in_dim)(*(torch.stack(tensors, in_dim) for tensors in batches.values()))
    finally:
        torch._C._functorch._set_vmap_fallback_enabled(True)
    if call.name in PRODUCT_KEYS:  # A larger batch may be summed in another order.
        torch.testing.assert_close(
            list(results), expected, rtol=0, atol=1e-5 * expected[0].abs().max().item()
        )
    else:
        assert_same_bits(results, expected)


@pytest.mark.parametrize("key", FUNCTIONAL_KEYS)
@pytest.mark.parametrize("in_dim", [0, -1])
def test_vmap_over_each_tensor_and_over_all(key, in_dim):
    calls = [make_sample_call(key) for _ in range(3)]
    batches = {name: [call.tensors[name] for call in calls] for name in calls[0].tensors}
    check_vmap(calls[0], batches, in_dim)
    for name, tensors in batches.items():
        check_vmap(calls[0], {name: tensors}, in_dim)


@pytest.mark.parametrize("key", ["quantize.tensor", "requantize.tensor", "rescale"])
def test_vmap_with_a_negative_axis(key):
    call = make_sample_call(key).replace(axis=-3)
    check_vmap(call, {"x": [make_sample_call(key).tensors["x"] for _ in range(3)]}, 0)


def test_vmap_of_an_add_whose_mapped_operand_has_fewer_dimensions():
    call = make_sample_call("quantized_add_per_tensor")
    check_vmap(call, {"b": list(call.tensors["b"][0, 0])}, 0)


@pytest.mark.parametrize(
    ("key", "name"),
    [("quantized_add_per_tensor_int8.tensor", "a_scale"), ("cast_to_block_scaled.nvfp4", "tensor_scale")],
)
def test_vmap_over_an_empty_batch_of_scales(key, name):
    call = make_sample_call(key)
    results = torch.vmap(lambda scale: as_tuple(call.replace(**{name: scale}).run()))(torch.ones(0))
    assert_same_bits(results, [result[None][:0] for result in as_tuple(call.run())])


def test_profiler_records_each_operator():
    calls = [make_sample_call(key) for key in FUNCTIONAL_KEYS]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for call in calls:
            call.run()
    assert {f"torch_qops::{call.name}" for call in calls} <= {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "formats",
    [("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp4"), ("mxfp4", "mxint8"), ("mxint8", "nvfp4")],
    ids="-".join,
)
def test_flop_counter_agrees_with_the_float_operators(formats):
    grouped = make_convolution(
        [2, 9, 8, 128], [6, 3, 2, 64], formats, pad=(1, 0, 2, 1), stride=(2, 1), groups=2
    )
    for product in (grouped, make_matmul([2, 1, 5, 96], [3, 7, 96], formats)):
        values = product.input.decode_values(formats[0]), product.weight.decode_values(formats[1])
        with FlopCounterMode(display=False) as actual:
            product.run(torch_qops)
        with FlopCounterMode(display=False) as expected:
            product.compute_float64(*values)
        assert actual.get_total_flops() == expected.get_total_flops() > 0


def test_vmap_forms_no_block_across_the_batch():
    with pytest.raises(RuntimeError, match="expected x to have at least 1 dim"):
        torch.vmap(lambda x: torch_qops.cast_to_block_scaled(x, "mxfp4"))(torch.ones(32))
