import json
import math

import pytest
import torch
from torch import nn

from torch_qops import mx


class TwoBranchModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.minor, self.dominant = nn.Linear(64, 10), nn.Linear(64, 10)

    def forward(self, x, offset=0):
        return {"loss": x.sum(), "logits": 0.01 * self.minor(x) + self.dominant(x) + offset}


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    model, x = TwoBranchModel(), torch.randn(32, 64)
    return model, x, mx.compare(model, x, ["mxfp4", "mxint8"], progress=False)


def test_metrics_match_the_converted_model(case):
    model, x, comparison = case
    converted = mx.convert(model, "mxfp4")
    expected, actual = model(x)["logits"], converted(x)["logits"]
    result = comparison.formats["mxfp4"]
    assert result.sqnr == pytest.approx(mx.sqnr(expected, actual))
    assert result.top1_agreement == (expected.argmax(1) == actual.argmax(1)).float().mean()
    assert result.nbytes == sum(tensor.nbytes for tensor in converted.state_dict().values())
    assert result.seconds > 0
    assert comparison.formats["mxint8"].sqnr > result.sqnr + 15
    assert comparison.baseline.sqnr == math.inf
    assert model.training


def test_sensitivity_identifies_the_dominant_layer(case):
    layers = case[2].formats["mxfp4"].layer_sqnr
    assert layers["minor"] == pytest.approx(layers["dominant"] + 40, abs=3)


def test_batches_tuples_and_keywords_and_a_constant_offset(case):
    model, x, comparison = case
    other = mx.compare(model, [(x[:16], 100), {"x": x[16:], "offset": 100}], "mxfp4", sensitivity=False)
    assert other.formats["mxfp4"].sqnr == pytest.approx(comparison.formats["mxfp4"].sqnr, abs=0.01)
    assert other.layers == []


def test_table_plot_and_plain_data(case, tmp_path):
    comparison = case[2]
    text = str(comparison)
    assert f"{comparison.formats['mxint8'].sqnr:.1f}" in text
    assert text.index("dominant") < text.index("minor")
    assert list(json.loads(json.dumps(comparison.to_dict()))["formats"]) == ["mxfp4", "mxint8"]
    pytest.importorskip("matplotlib")
    figure = comparison.plot(tmp_path / "plot.png")
    assert [label.get_text() for label in figure.axes[1].get_xticklabels()] == ["minor", "dominant"]
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_sqnr():
    expected, noise = torch.tensor([[11.0, 9.0]]), torch.tensor([[0.1, -0.1]])
    assert mx.sqnr(expected, expected + noise) == pytest.approx(20, abs=1e-3)
    assert mx.sqnr(expected, expected + noise, centered=False) == pytest.approx(
        10 * math.log10(10100), abs=1e-3
    )


def test_invalid_arguments(case):
    model, x, _ = case
    with pytest.raises(ValueError, match="formats"):
        mx.compare(model, x, ["fp4"])
    with pytest.raises(ValueError, match="inputs"):
        mx.compare(model, [])
    with pytest.raises(ValueError, match="float model"):
        mx.compare(mx.convert(model, "mxfp4"), x)


def test_a_loss_before_the_logits_is_skipped(case):
    class AsTuple(TwoBranchModel):
        def forward(self, x):
            return tuple(super().forward(x).values())

    model, x, comparison = case
    other = AsTuple()
    other.load_state_dict(model.state_dict())
    result = mx.compare(other, x, "mxfp4", progress=False).formats["mxfp4"]
    assert result.sqnr == comparison.formats["mxfp4"].sqnr


@pytest.mark.parametrize("last", [nn.Identity(), nn.Flatten(0)])
def test_one_class_has_no_top1(last):
    comparison = mx.compare(
        nn.Sequential(nn.Linear(32, 1), last), torch.randn(4, 32), "mxfp4", progress=False
    )
    assert comparison.formats["mxfp4"].top1_agreement is None
    assert "%" not in str(comparison)
