"""`mx.load`, and files that earlier versions stored."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model
from torch import nn

from torch_qops import mx

from .test_mx_convert import make_tied_model
from .weight_readers import READERS

STORED = Path(__file__).parent / "stored"
RECIPE = {"weights": "mxfp4", "activations": "mxfp8_e4m3", "overrides": {"8": "mxint8"}}


def make_stored_model():
    first = nn.Conv2d(3, 40, 3), nn.BatchNorm2d(40), nn.ReLU()
    second = nn.Conv2d(40, 32, 3, bias=False), nn.BatchNorm2d(32), nn.ReLU()
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)).eval()


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("trainable", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_round_trip(reader, trainable, device, tmp_path):
    saved = mx.convert(
        READERS[reader]().eval().bfloat16(), "mxfp6_e2m3", "mxint8", scale_rule="ceil", trainable=trainable
    )
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    with torch.device(device):
        model = READERS[reader]().eval()
    x = torch.randn(2, 40, 40, dtype=torch.bfloat16)
    assert mx.load(model, tmp_path / "model.safetensors") is model
    assert torch.equal(model(x), saved(x))


def test_the_loaded_model_shares_no_memory_with_the_state_dict():
    state = mx.convert(make_stored_model()).state_dict()
    loaded = mx.load(make_stored_model(), state).state_dict()
    assert all(loaded[key].data_ptr() != value.data_ptr() for key, value in state.items() if value.numel())


@pytest.mark.parametrize("overrides", [None, {"0": None}])
@pytest.mark.parametrize("source", ["state dict", "deduplicated file"])
def test_tied_weights_stay_tied(source, overrides, tmp_path):
    saved, path = mx.convert(make_tied_model(), overrides=overrides), tmp_path / "model.safetensors"
    save_model(saved, path)
    with torch.device("meta"):
        model = make_tied_model()
    mx.load(model, saved.state_dict() if source == "state dict" else path)
    assert mx.summary(model, verbose=False).nbytes == mx.summary(saved, verbose=False).nbytes
    assert torch.equal(model(torch.arange(9)), saved(torch.arange(9)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda state: state.pop("8.bias"), "8.bias"),
        (lambda state: state.pop("8.weight_scale"), "8.weight_scale"),
        (lambda state: state.pop("8.mx_header"), "8.weight"),
        (lambda state: [state.pop(key) for key in list(state) if key.startswith("1.")], "1.running_mean"),
        (lambda state: state.update({"extra": torch.ones(1)}), "extra"),
        (lambda state: state.update({"8.weight_data": state["8.weight_data"][1:]}), "8.weight_data"),
        (lambda state: state.update({"8.mx_header": state["3.mx_header"]}), "8.mx_header"),
        (
            lambda state: state.update({"9.mx_header": state["3.mx_header"]}),
            "9.mx_header, but model has no layer",
        ),
        (
            lambda state: state.update({"2.mx_header": state["3.mx_header"]}),
            "2.mx_header, but model has no layer",
        ),
    ],
)
def test_an_error_leaves_the_model_unchanged(edit, message):
    state, model = mx.convert(make_stored_model(), **RECIPE).state_dict(), make_stored_model()
    before, parameters = copy.deepcopy(model), list(model.parameters())
    edit(state)
    with pytest.raises(RuntimeError, match=message):
        mx.load(model, state)
    assert repr(model) == repr(before)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_an_unsaved_buffer_on_the_meta_device_is_an_error():
    with torch.device("meta"):
        model = make_stored_model()
        model.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(RuntimeError, match=r"model\.table is on the meta device"):
        mx.load(model, mx.convert(make_stored_model()).state_dict())


MEASURE_PEAK = """
import re, sys, torch
from torch_qops import mx
def read_peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
def make_model(width):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(16)))
mx.load(make_model(32), mx.convert(make_model(32)).state_dict())
with torch.device(sys.argv[1]):
    model = make_model(2048)
open("/proc/self/clear_refs", "w").write("5")
before = read_peak()
model = mx.load(model, sys.argv[2]) if sys.argv[1] == "meta" else mx.convert(model, inplace=True)
model(torch.ones(2048))
print((read_peak() - before) / mx.summary(model, verbose=False).nbytes)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("device", "limit"), [("meta", 1.3), ("cpu", 0.5)])
def test_peak_memory_of_load_and_of_inplace(device, limit, tmp_path):
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(16)))
    save_file(mx.convert(model).state_dict(), tmp_path / "model.safetensors")
    command = [sys.executable, "-c", MEASURE_PEAK, device, tmp_path / "model.safetensors"]
    assert float(subprocess.check_output(command)) < limit


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize(
    "open_model",
    [
        lambda directory: mx.load(make_stored_model(), directory / "state.safetensors"),
        lambda directory: mx.load(make_stored_model().to("meta"), load_file(directory / "state.safetensors")),
        lambda directory: torch.load(directory / "model.pickle", weights_only=False),
        lambda directory: torch.export.load(directory / "program.pt2").module(),
    ],
    ids=["file", "meta", "pickle", "exported"],
)
def test_stored_files_reproduce_their_outputs(open_model, version):
    io = load_file(STORED / version / "io.safetensors")
    torch.testing.assert_close(open_model(STORED / version)(io["input"]), io["expected"])


def test_migrated_models_can_be_saved_again():
    io = load_file(STORED / "v1/io.safetensors")
    migrated = mx.load(make_stored_model(), STORED / "v1/state.safetensors")
    unpickled = torch.load(STORED / "v1/model.pickle", weights_only=False)
    unpickled.load_state_dict(load_file(STORED / "v1/state.safetensors"))
    data = pickle.dumps(unpickled)
    assert b"torch_qops.mx._" not in data
    for model in (mx.load(make_stored_model(), migrated.state_dict()), pickle.loads(data)):
        torch.testing.assert_close(model(io["input"]), io["expected"])


def test_a_trainable_v1_state_dict_opens_as_a_folded_float_model():
    io = load_file(STORED / "v1/trainable_io.safetensors")
    with pytest.warns(UserWarning, match="no entries for 1, 4"):
        model = mx.load(make_stored_model(), STORED / "v1/trainable_state.safetensors")
    unpickled = torch.load(STORED / "v1/trainable.pickle", weights_only=False)
    for student in (mx.convert(model, **RECIPE, trainable=True), unpickled, mx.convert(unpickled)):
        torch.testing.assert_close(student(io["input"]), io["expected"])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", ["state", "trainable_state"])
def test_load_state_dict_names_the_migration_for_folded_weights(name, strict):
    model = mx.convert(make_stored_model(), **RECIPE, trainable=name != "state")
    with pytest.raises(RuntimeError, match=r"mx\.load"):
        model.load_state_dict(load_file(STORED / f"v1/{name}.safetensors"), strict)
