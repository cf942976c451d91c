"""The references and the format table against definitions that share no code with them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torch_qops import reference
from torch_qops.formats import FORMATS, SCALE_RULES

from .support.blocks import (
    FLOAT_FORMATS,
    NUMPY_DTYPES,
    decode_scales,
    make_random_blocks,
    make_threshold_blocks,
    make_tie_blocks,
    unpack_codes,
)
from .support.calls import ALL_KEYS, make_sample_call
from .support.compare import assert_same_bits


@pytest.mark.parametrize("name", FLOAT_FORMATS)
def test_format_table(name):
    format = FORMATS[name]
    info = ml_dtypes.finfo(NUMPY_DTYPES[name])
    assert (format.bits, format.mantissa_bits, format.largest) == (info.bits, info.nmant, float(info.max))
    assert (format.emin, format.emax) == (info.minexp, info.maxexp - 1)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("rule", SCALE_RULES)
def test_cast_rounds_elements_as_numpy_does(format, rule):
    x = torch.cat([make_tie_blocks(format), make_random_blocks(300, -140, 120)])
    data, scale = reference.cast_to_block_scaled(x, format, scale_rule=rule)
    largest = FORMATS[format].largest
    scaled = (x / decode_scales(scale)).clamp(-largest, largest).numpy()
    elements = (
        np.rint(scaled * 64).astype(np.int8) if format == "mxint8" else scaled.astype(NUMPY_DTYPES[format])
    )
    assert_same_bits(unpack_codes(data, format), torch.from_numpy(elements.view(np.uint8)))


@pytest.mark.parametrize("name", FORMATS)
def test_scale_rules_switch_at_their_thresholds(name):
    format = FORMATS[name]
    x = make_threshold_blocks()
    x = x[(x.abs().amax(dim=1) >= 1) & (x.abs().amax(dim=1) < 2)]
    m = x.abs().amax(dim=1).double()
    even = m >= 2 - 2.0 ** -(format.mantissa_bits + 1)
    increments = {
        "tosa": m > 1.8125 if name == "mxfp8_e4m3" else even,
        "floor": torch.zeros_like(even),
        "even": even,
        "rceil": m > format.largest / 2**format.emax,
        "ceil": m > 1,
    }
    for rule in SCALE_RULES:
        _, scale = reference.cast_to_block_scaled(x, name, scale_rule=rule)
        assert_same_bits(scale.flatten().long(), 127 - format.emax + increments[rule])


class NamespaceRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.namespaces.add(operator.namespace)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("key", ALL_KEYS)
def test_references_call_only_aten_operators(key):
    call = make_sample_call(key)
    with NamespaceRecorder() as recorder:
        call.run("reference")
    assert recorder.namespaces == {"aten"}
