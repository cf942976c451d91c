"""`int8.convert` on a small network and on models from timm and transformers."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_qops import int8, mx, pt2e

from .graph_helpers import count_operators, save_and_load


@pytest.fixture(autouse=True)
def disable_gradients():
    with torch.no_grad():
        yield


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.block = nn.Sequential(
            nn.Conv2d(16, 16, 3, padding=1), nn.SiLU(inplace=True), nn.Conv2d(16, 16, 1)
        )
        self.branch = nn.Conv2d(16, 8, 1)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Dropout(), nn.Conv2d(24, 24, 1), nn.ReLU6())
        self.classifier = nn.Linear(24, 10)

    def forward(self, x):
        x = F.max_pool2d(self.stem(x), 3, 2, 1)
        y = self.block(x)
        y += x
        y = self.head(torch.cat([y.relu_(), self.branch(x)], 1))
        return self.classifier(y.view(y.size(0), -1))


@pytest.fixture(scope="module")
def models():
    """A float network, and its conversion with calibration batches of one sample."""
    torch.manual_seed(0)
    network = Network().eval()
    return network, int8.convert(network, list(torch.randn(32, 1, 3, 24, 24)), progress=False)


def test_everything_between_the_input_and_the_logits_is_integer(models):
    _, converted = models
    counts = count_operators(converted)
    expected = {"quantize": 1, "dequantize": 0, "quantized_conv2d": 5, "quantized_linear": 1, "permute": 2}
    expected |= {"quantized_add_per_tensor": 1, "lookup_table": 1, "requantize": 1, "contiguous": 0}
    assert {name: counts[name] for name in expected} == expected
    assert pt2e.get_float_operations(converted) == []
    weights = [tensor for tensor in converted.state_dict().values() if tensor.dim() > 1]
    assert [weight.dtype for weight in weights] == [torch.int8] * 6
    assert all(weight.is_contiguous() and weight.max() == 127 for weight in weights)


@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_any_batch_size(models, batch_size):
    network, converted = models
    x = torch.randn(batch_size, 3, 24, 24)
    assert mx.sqnr(network(x), converted(x)) > 30
    assert torch.equal(converted(x)[-1:], converted(x[-1:].contiguous(memory_format=torch.channels_last)))


@pytest.mark.parametrize("shape", [(1, 3, 32, 24), (3, 24, 24)])
def test_rejects_other_sizes(models, shape):
    with pytest.raises(AssertionError, match=r"x to have shape \[any, 3, 24, 24\]"):
        models[1](torch.randn(shape))


def test_sizes_that_vary_in_calibration_may_vary():
    network = Network().eval()
    converted = int8.convert(network, [torch.randn(16, 3, 24, 24), torch.randn(9, 3, 32, 40)])
    x = torch.randn(1, 3, 28, 52)
    assert mx.sqnr(network(x), converted(x)) > 30


def test_copies_saves_and_loads(models):
    _, converted = models
    x = torch.randn(3, 3, 24, 24)
    for duplicate in (save_and_load(converted), copy.deepcopy(converted)):
        assert torch.equal(duplicate.eval()(x), converted(x))
        assert pt2e.get_float_operations(duplicate) == []


@pytest.mark.slow
def test_compiles(models):
    _, converted = models
    compiled = torch.compile(converted, fullgraph=True)
    for batch_size in (1, 3):
        x = torch.randn(batch_size, 3, 24, 24)
        assert torch.equal(compiled(x), converted(x))


@pytest.mark.slow
def test_exports(models, tmp_path):
    _, converted = models
    x = torch.randn(5, 3, 24, 24)
    program = torch.export.export(converted, (x[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.export.save(program, tmp_path / "model.pt2")
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), converted(x))


def test_leaves_the_model_unchanged_and_shows_progress(capsys):
    network = Network()
    state = copy.deepcopy(network.state_dict())
    x = torch.randn(2, 3, 24, 24)
    converted = int8.convert(network, [x, (x,)])
    assert "calibrating" in capsys.readouterr().err
    assert network.training
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert mx.sqnr(network.eval()(x), converted(x)) > 30


def test_excluded_modules_stay_in_float():
    network = Network().eval()
    x = torch.randn(2, 3, 24, 24)
    converted = int8.convert(network, x, exclude=["block", "classifier"])
    operations = pt2e.get_float_operations(converted)
    assert {op.module for op in operations if "weight" in op.reason} == {"block.0", "block.2", "classifier"}
    assert count_operators(converted)["quantized_conv2d"] == 3
    assert mx.sqnr(network(x), converted(x)) > 30


class Layers(nn.Module):
    """Calls `function(self, x)`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.first = nn.Conv2d(4, 4, 1)
        self.second = nn.Conv2d(4, 4, 1, bias=False)
        self.transposed = nn.ConvTranspose2d(4, 4, 1, groups=2)
        self.linear = nn.Linear(4, 4)
        self.norm = nn.BatchNorm2d(4)
        self.norm_1d = nn.BatchNorm1d(4, affine=False)
        self.batch_statistics = nn.BatchNorm2d(4, track_running_stats=False)
        for norm in (self.norm, self.norm_1d):
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.1, 0.4)

    def forward(self, x):
        return self.function(self, x)


def write_between_two_users(m, x):
    y = m.first(x)
    before = m.second(y)
    y[:, :2].neg_()
    return m.second(y) - before


def write_through_undeclared_view(m, x):
    y = m.first(x)
    F.alpha_dropout(y[:, :3].type_as(x)).neg_()
    return m.second(y)


# Each function of a `Layers` module and its input, and the number of batch norms that stay in float.
SHARING_GRAPHS = {
    "shared weight": (lambda m, x: m.norm(m.first(x)) - m.first(x), 0),
    "computed weight": (lambda m, x: m.norm(F.conv2d(x, m.second.weight * 2)), 0),
    "linear": (lambda m, x: m.norm_1d(m.linear(x[:, 0, 0])), 0),
    "linear of rank 3": (lambda m, x: m.norm_1d(m.linear(x[:, 0])), 1),
    "shared result": (lambda m, x: m.norm(y := m.first(x)) + y, 1),
    "batch statistics": (lambda m, x: m.batch_statistics(m.first(x)), 1),
    "grouped transposed convolution": (lambda m, x: m.norm(m.transposed(x)), 1),
    "vector weight": (lambda m, x: F.linear(x, m.linear.bias), 0),
    "write between two users": (write_between_two_users, 0),
    "write through undeclared view": (write_through_undeclared_view, 0),
}


@pytest.fixture
def skip_range_search(monkeypatch):
    """The search for the best range is slow, and has no effect on the graph's structure."""
    from torchao.quantization.pt2e import HistogramObserver

    monkeypatch.setattr(HistogramObserver, "_non_linear_param_search", lambda o: (o.min_val, o.max_val))


@pytest.mark.parametrize("name", SHARING_GRAPHS)
def test_batch_norms_shared_tensors_and_writes(name, skip_range_search):
    function, norm_count = SHARING_GRAPHS[name]
    torch.manual_seed(0)
    model = Layers(function).eval()
    x = torch.randn(8, 4, 4, 4)
    converted = int8.convert(model, x, progress=False)
    assert mx.sqnr(model(x), converted(x)) > 28
    assert count_operators(converted)["batch_norm"] == norm_count


def test_first_calibration_batch_with_a_length_of_one():
    model = nn.Linear(4, 4)
    x = torch.randn(2, 9, 4)
    converted = int8.convert(model, [x[:1, :1], x[:0], x], progress=False)
    assert mx.sqnr(model(x[:, :5]), converted(x[:, :5])) > 28


def test_calibration_does_not_modify_buffers():
    model = Layers(lambda m, x: m.linear(x) + m.norm.running_mean.add_(1)).eval()
    x = torch.randn(8, 4)
    converted = int8.convert(model, x, progress=False)
    for _ in range(2):
        assert mx.sqnr(model(x), converted(x)) > 28


class SingleSample(nn.Linear):
    def forward(self, x, *, factor):
        return {"y": super().forward(x.view(4, 8)) * factor}


def test_keywords_and_a_model_with_a_fixed_batch_size():
    model = SingleSample(8, 5)
    x = torch.randn(1, 32)
    converted = int8.convert(model, {"factor": 2, "x": x})
    assert mx.sqnr(model(x, factor=2)["y"], converted(x=x, factor=2)["y"]) > 30
    assert torch.equal(converted(x, factor=2)["y"], converted(x=x, factor=2)["y"])
    with pytest.raises(AssertionError, match="factor to be 2"):
        converted(x=x, factor=3)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": torch.relu}, TypeError, "model"),
        ({"model": nn.Linear(4, 4).half()}, ValueError, "model.weight"),
        ({"calibration": []}, ValueError, "calibration"),
        ({"calibration": [[torch.ones(2, 4)]]}, TypeError, "calibration"),
        ({"calibration": [torch.ones(2, 4), torch.ones(2, 4) / 0]}, ValueError, "calibration batch 1"),
        ({"calibration": [torch.ones(2, 4), torch.ones(4)]}, ValueError, "calibration"),
        ({"calibration": [torch.ones(2, 4), torch.ones(2, 4).double()]}, ValueError, "batch 1.*float64"),
        ({"calibration": torch.ones(2, 4, device="meta")}, ValueError, "calibration batch 0.*meta"),
        ({"exclude": ["head"]}, ValueError, "exclude.*'head'"),
    ],
)
def test_errors_name_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        int8.convert(**{"model": nn.Linear(4, 4), "calibration": torch.ones(2, 4)} | changes)


def test_explains_how_to_install_torchao(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ImportError, match=r"pip install .*torchao"):
        int8.convert(nn.Linear(4, 4), torch.ones(2, 4))


@pytest.mark.network
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k"])
def test_pretrained_logits_are_closer_to_float_than_with_quantize_fx(name):
    timm = pytest.importorskip("timm")
    pytest.importorskip("skimage")
    from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

    from examples.resnet import load_photos

    model = timm.create_model(name, pretrained=True).eval()
    calibration = load_photos()
    x = calibration.flip(-1)
    config = get_default_qconfig_mapping(torch.backends.quantized.engine)
    observed = quantize_fx.prepare_fx(copy.deepcopy(model), config, (calibration,))
    observed(calibration)
    expected = model(x)
    converted = int8.convert(model, calibration)
    assert pt2e.get_float_operations(converted) == []
    assert mx.sqnr(expected, converted(x)) > mx.sqnr(expected, quantize_fx.convert_fx(observed)(x)) + 1.5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mobilenetv2_100", "efficientnet_b0"])
def test_mobile_networks_stay_in_nhwc_integers(name):
    model = pytest.importorskip("timm").create_model(name).eval()
    x = torch.randn(2, 3, 64, 64)
    converted = int8.convert(model, x)
    assert pt2e.get_float_operations(converted) == []
    counts = count_operators(converted)
    assert (counts["quantize"], counts["permute"]) == (1, 2)
    assert mx.sqnr(model(x[:1]), converted(x[:1])) > 12


@pytest.mark.slow
def test_distilbert_with_other_batch_sizes_and_lengths():
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=100, dim=64, hidden_dim=128, n_layers=2, n_heads=4)
    model = transformers.DistilBertModel(config).eval()

    def make_batch(batch_size, length):
        mask = torch.ones(batch_size, length, dtype=torch.int64)
        return {"input_ids": torch.randint(100, (batch_size, length)), "attention_mask": mask}

    converted = int8.convert(model, make_batch(1, 32))
    assert count_operators(converted)["quantized_linear"] == 12
    loaded = save_and_load(converted)
    for batch in (make_batch(1, 1), make_batch(2, 1), make_batch(1, 9), make_batch(3, 40)):
        batch["attention_mask"][0, 5:] = 0
        expected = model(**batch)
        actual = converted(**batch)
        assert type(actual) is type(expected)
        # Attention over one token averages nothing, so its result exceeds the calibrated range.
        min_sqnr = 25 if batch["input_ids"].shape[1] == 1 else 40
        assert mx.sqnr(expected.last_hidden_state, actual.last_hidden_state) > min_sqnr
        assert torch.equal(loaded(**batch).last_hidden_state, actual.last_hidden_state)
    compiled = torch.compile(converted, fullgraph=True, backend="eager", dynamic=True)
    for duplicate in (compiled, torch.export.export(converted, (), batch).module()):
        assert torch.equal(duplicate(**batch).last_hidden_state, actual.last_hidden_state)


class Branching(nn.Linear):
    """Negates its result, and returns an additional column, if `condition(batch_size, length)`."""

    def __init__(self, condition):
        super().__init__(8, 8)
        self.condition = condition

    def forward(self, x):
        y = super().forward(x)
        return F.pad(-y, (0, 1)) if self.condition(*x.shape[:2]) else y


# Each condition on the batch size and the length, then sizes for which it is false and true.
BRANCHES = {
    "odd batch": (lambda n, t: n % 2 == 1, [(6, 5), (0, 5)], [(3, 5), (1, 5)]),
    "small batch": (lambda n, t: n < 4, [(9, 1)], [(2, 5), (1, 5)]),
    "large batch": (lambda n, t: n >= 6, [(1, 5)], [(7, 5)]),
    "one sample": (lambda n, t: n == 1, [(2, 1), (0, 5)], [(1, 5), (1, 1)]),
    "no sample": (lambda n, t: n == 0, [(1, 5), (1, 1)], [(0, 5)]),
    "length 1": (lambda n, t: t == 1, [(1, 2)], [(2, 1), (1, 1)]),
    "length 0": (lambda n, t: t == 0, [(2, 1)], [(2, 0)]),
    "one element": (lambda n, t: n * t < 2, [(1, 2), (2, 1)], [(1, 1), (0, 5)]),
    "scaled length": (lambda n, t: torch.sym_int(t * 0.7) == 7, [(1, 12)], [(1, 11), (2, 10)]),
    "one long sample": (lambda n, t: n == 1 and t > 20, [(1, 20), (2, 21)], [(1, 21)]),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_size_that_takes_another_branch_is_an_error(name, skip_range_search):
    condition, valid_sizes, invalid_sizes = BRANCHES[name]
    model = Branching(condition)
    converted = int8.convert(model, [torch.randn(4, 9, 8), torch.randn(4, 7, 8)], progress=False)
    for module in (converted, save_and_load(converted)):
        for sizes in valid_sizes:
            x = torch.rand(*sizes, 8)
            torch.testing.assert_close(module(x), model(x), rtol=0, atol=0.05)
        for sizes in invalid_sizes:
            with pytest.raises(AssertionError, match=r"dimension \d of x"):
                module(torch.randn(*sizes, 8))


class PairwiseDifference(nn.Linear):
    def forward(self, x, y):
        return super().forward(x)[:, None] - y


def test_sizes_of_one_in_independent_inputs(skip_range_search):
    model = PairwiseDifference(8, 8)
    converted = int8.convert(model, (torch.randn(4, 8), torch.randn(4, 8)), progress=False)
    for row_counts in [(1, 3), (3, 1), (1, 1), (0, 3)]:
        x, y = (torch.rand(row_count, 8) for row_count in row_counts)
        torch.testing.assert_close(converted(x, y), model(x, y), rtol=0, atol=0.05)


class RowLookup(nn.Linear):
    def forward(self, x, indices):
        return super().forward(x)[indices]


def test_small_calibration_batch_is_tested_with_its_own_values(skip_range_search):
    """The larger batch is invalid when narrowed to one row, since its indices are then out of range."""
    model = RowLookup(8, 8)
    small = torch.rand(1, 8), torch.tensor([0, 0])
    converted = int8.convert(model, [(torch.randn(4, 8), torch.tensor([3, 2, 1])), small], progress=False)
    torch.testing.assert_close(converted(*small), model(*small), rtol=0, atol=0.05)


def test_calibration_on_the_branch_for_one_sample(skip_range_search):
    model = Branching(lambda n, t: n == 1)
    x = torch.randn(1, 9, 8)
    converted = int8.convert(model, x, progress=False)
    assert mx.sqnr(model(x), converted(x)) > 28
    with pytest.raises(AssertionError, match=r"x to have shape \[1, 9, 8\]"):
        converted(torch.randn(2, 9, 8))


@pytest.mark.parametrize(
    "function",
    [lambda m, x: m.linear(x).squeeze().softmax(0), lambda m, x: m.linear(x) + torch.randn_like(x)],
    ids=["squeeze", "random"],
)
def test_one_sample_is_accepted_if_the_graph_matches(function, skip_range_search):
    model = Layers(function).eval()
    x = torch.randn(8, 4)
    converted = int8.convert(model, x, progress=False)
    with torch.random.fork_rng(devices=[]):
        expected = model(x[:1])
    assert mx.sqnr(expected, converted(x[:1])) > 25


@pytest.mark.parametrize("calibration_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_outputs_follow_the_memory_format_of_the_input(calibration_format, skip_range_search):
    model = Layers(lambda m, x: (y := m.first(x), y.flatten(2).mT, m.second(y).contiguous(), None)).eval()
    x = torch.randn(3, 4, 5, 6)
    converted = int8.convert(model, x.contiguous(memory_format=calibration_format), progress=False)
    compiled = torch.compile(converted, fullgraph=True, backend="eager")
    for input in (x, x.contiguous(memory_format=torch.channels_last)):
        for module in (converted, save_and_load(converted), compiled):
            torch.testing.assert_close(module(input), model(input), rtol=0, atol=0.05, check_stride=True)


def test_float64_inputs_that_the_model_converts(skip_range_search):
    model = Layers(lambda m, x: m.linear(x.float())).eval()
    x = torch.randn(8, 4, dtype=torch.float64)
    assert mx.sqnr(model(x), int8.convert(model, x, progress=False)(x)) > 28


def test_copies_the_model_and_each_batch_once(monkeypatch, skip_range_search):
    copied = []

    class CopyRecorder:
        def __deepcopy__(self, memo):
            copied.append("model")
            return self

    def record_clone(tensor):
        if tensor is batches[1]:
            copied.append("batch")
        return tensor.clone()

    model = nn.Linear(4, 4)
    model.recorder = CopyRecorder()
    batches = list(torch.randn(2, 3, 4))
    monkeypatch.setattr(torch, "clone", record_clone)
    int8.convert(model, batches, progress=False)
    assert copied == ["model", "batch"]
