"""Pretrained models, judged by SQNR: one flipped rounding cascades."""

import re

import pytest
import torch
from torch import nn

from torch_qops import mx

transformers = pytest.importorskip("transformers")
timm = pytest.importorskip("timm")

from examples import quantize_llm  # noqa: E402
from examples.resnet import load_photos  # noqa: E402

pytestmark = [pytest.mark.network, pytest.mark.slow]

TEXT = "The quick brown fox jumps over the lazy dog, and then it runs into the forest."
FLOAT_PRODUCTS = {"aten::addmm", "aten::mm", "aten::convolution"}


def check_coverage(model, run, float_layers, min_sqnr):
    converted = mx.convert(model)
    before, after = (mx.summary(m, verbose=False) for m in (model, converted))
    assert [layer.name for layer in after.layers if layer.weights == "float32"] == float_layers
    assert after.nbytes <= before.nbytes / 3
    with torch.no_grad(), torch.profiler.profile() as profile:
        actual = run(converted)
    stem_count = sum(isinstance(model.get_submodule(name), nn.Conv2d) for name in float_layers)
    assert sum(event.name in FLOAT_PRODUCTS for event in profile.events()) == stem_count
    assert mx.sqnr(run(model), actual) > min_sqnr


@pytest.mark.parametrize(("name", "min_sqnr"), [("resnet18.a1_in1k", 20), ("resnet50.a1_in1k", 10)])
def test_timm(name, min_sqnr):
    check_coverage(
        timm.create_model(name, pretrained=True).eval(), lambda m: m(load_photos()), ["conv1"], min_sqnr
    )


def test_vit():
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    float_layers = ["vit.embeddings", "vit.embeddings.patch_embeddings.projection"]
    check_coverage(model, lambda m: m(load_photos()[:1]).logits, float_layers, 20)


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_language_models(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    check_coverage(model, lambda m: m(**inputs).logits, [], 12)


def test_t5():
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google/flan-t5-small")
    tokens = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")(
        TEXT, return_tensors="pt"
    ).input_ids
    # Tables with 6 columns.
    float_layers = [
        f"{part}.block.0.layer.0.SelfAttention.relative_attention_bias" for part in ("encoder", "decoder")
    ]
    check_coverage(model, lambda m: m(input_ids=tokens, labels=tokens).logits, float_layers, 15)


def test_whisper():
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained("openai/whisper-tiny")
    inputs = {
        "input_features": torch.randn(1, 80, 3000) / 4,
        "decoder_input_ids": torch.tensor([[50258, 50259, 50359]]),
    }
    check_coverage(model, lambda m: m(**inputs).logits, [], 15)


def test_torch_transformer():
    model, x = nn.Transformer(128, 4, 2, 2, 256, batch_first=True).eval(), torch.randn(2, 9, 128)
    check_coverage(model, lambda m: m(x, x), [], 30)


def test_calibrated_language_model_example(tmp_path, monkeypatch, capfd):
    # With these shorter sequences, the KL divergence is 0.09 with calibration and 0.28 without.
    monkeypatch.setattr(quantize_llm, "SEQUENCE_LENGTH", 64)
    quantize_llm.quantize_model(tmp_path, "nvfp4", calibrate=True)
    quantize_llm.generate_in_new_process(tmp_path)
    output = capfd.readouterr().out
    assert float(re.search(r"KL divergence: (\S+)", output)[1]) <= 0.13
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 95e6
    assert "Paris" in output
