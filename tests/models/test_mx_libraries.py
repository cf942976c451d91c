"""MX models under transformers, PEFT and accelerate. The models are tiny and random."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from torch_qops import mx

from .weight_readers import make_ones

transformers = pytest.importorskip("transformers")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

from torch_qops import hf  # noqa: E402

SIZES = {"vocab_size": 100, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = torch.arange(3, 15).view(2, 6)
NO_SPECIAL_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=72),
    "tied llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=72, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, **NO_SPECIAL_TOKENS),
    "falcon": lambda: transformers.FalconConfig(**SIZES),
    "bert": lambda: transformers.BertConfig(**SIZES, intermediate_size=72, is_decoder=True),
    "t5": lambda: transformers.T5Config(
        vocab_size=100, d_model=64, d_ff=72, num_layers=2, decoder_start_token_id=0
    ),
}
each_model = pytest.mark.parametrize("name", CONFIGS)


def make_model(name, dtype=torch.float32):
    auto = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(CONFIGS[name](), dtype=dtype).eval()


def compute_logits(model):
    decoder_inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, **decoder_inputs).logits


def count_bytes(model):
    return mx.summary(model, verbose=False).nbytes


@each_model
def test_every_product_is_converted(name):
    model = make_model(name)
    converted = mx.convert(model)
    assert mx.summary(converted, verbose=False).converted_share > 0.99
    assert 28 < mx.sqnr(compute_logits(model), compute_logits(converted)) < 60


@each_model
@pytest.mark.parametrize(
    ("dtype", "trainable"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_save_pretrained_round_trips(name, dtype, trainable, tmp_path):
    saved = mx.convert(make_model(name, dtype), "mxfp4", "mxint8", trainable=trainable)
    model = saved
    for directory in (tmp_path / "first", tmp_path / "second"):
        model.save_pretrained(directory, max_shard_size="40KB")
        model, report = hf.from_pretrained(type(saved), directory, output_loading_info=True)
        assert not any(report.values())
        assert count_bytes(model) == count_bytes(saved)
        model.tie_weights()
        assert torch.equal(compute_logits(model), compute_logits(saved))
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(TOKENS, **options), saved.generate(TOKENS, **options))


@each_model
@pytest.mark.parametrize("context", [lambda: torch.device("meta"), accelerate.init_empty_weights])
def test_load_opens_a_saved_file_into_an_empty_model(name, context, tmp_path):
    saved = mx.convert(make_model(name), "mxfp4")
    saved.save_pretrained(tmp_path)
    with context():
        model = make_model(name)
    assert torch.equal(compute_logits(mx.load(model, tmp_path / "model.safetensors")), compute_logits(saved))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nvfp4_tensor_scales_round_trip_in_any_dtype(dtype, tmp_path):
    saved = mx.convert(make_model("tied llama"), overrides={"*": "nvfp4"})
    saved.lm_head.weight_tensor_scale.view(torch.float64).fill_(1 / 30000)
    saved.save_pretrained(tmp_path)
    model, report = hf.from_pretrained(type(saved), tmp_path, dtype=dtype, output_loading_info=True)
    assert not any(report.values())
    assert model.lm_head.weight_tensor_scale is model.model.embed_tokens.weight_tensor_scale
    torch.testing.assert_close(model.state_dict(), saved.to(dtype).state_dict(), rtol=0, atol=0)
    empty = mx.load(make_model("tied llama"), tmp_path / "model.safetensors")
    offloaded = accelerate.disk_offload(empty, tmp_path / "offload", offload_buffers=True)
    assert torch.equal(offloaded.lm_head(torch.eye(64)), saved.lm_head(torch.eye(64)))


def test_a_checkpoint_opens_with_another_head(tmp_path):
    saved = mx.convert(make_model("tied llama"))
    saved.save_pretrained(tmp_path / "whole")
    saved.model.save_pretrained(tmp_path / "base")
    base = transformers.AutoModel.from_pretrained(tmp_path / "whole")
    assert torch.equal(base(TOKENS).last_hidden_state, saved.model(TOKENS).last_hidden_state)
    whole = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    assert torch.equal(compute_logits(whole), compute_logits(saved))


@pytest.mark.parametrize("suffix", ["weight_data", "weight_scale", "mx_header"])
def test_from_pretrained_rejects_an_incomplete_layer(suffix, tmp_path):
    mx.convert(make_model("llama")).save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors", backend="pread")
    del state[f"lm_head.{suffix}"]
    save_file(state, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(RuntimeError, match=f"no lm_head.{suffix}"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.slow
def test_from_pretrained_without_the_import_is_an_error(tmp_path):
    mx.convert(make_model("llama")).save_pretrained(tmp_path)
    code = "import sys, transformers; transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    process = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert process.returncode != 0
    assert "torch_qops" in process.stderr and "RuntimeError" in process.stderr


@pytest.mark.parametrize("name", ["tied llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_and_its_adapter_reloads(name, tmp_path):
    base = make_model(name)
    model = peft.get_peft_model(mx.convert(base), peft.LoraConfig(target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-2)
    losses = []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(model(input_ids=TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    model.save_pretrained(tmp_path)
    reloaded = peft.PeftModel.from_pretrained(mx.convert(base), tmp_path)
    assert torch.equal(compute_logits(reloaded), compute_logits(model.eval()))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_lora_merges_only_into_a_trainable_weight(safe_merge):
    def add_adapter(trainable):
        config = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["0"])
        model = peft.get_peft_model(mx.convert(make_ones(), trainable=trainable), config)
        torch.nn.init.constant_(model.base_model.model[0].lora_A.default.weight, 0.5)
        torch.nn.init.ones_(model.base_model.model[0].lora_B.default.weight)
        return model

    assert add_adapter(True).merge_and_unload(safe_merge=safe_merge)(torch.ones(32)).item() == 48
    frozen = add_adapter(False)
    with pytest.raises(RuntimeError, match="read-only"):
        frozen.merge_and_unload(safe_merge=safe_merge)
    assert frozen(torch.ones(32)).item() == 48


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("name", ["tied llama", "gpt2", "falcon"])
def test_offloading(name, offload_buffers, tmp_path):
    model = make_model(name)
    expected = compute_logits(mx.convert(model))
    assert torch.equal(
        compute_logits(accelerate.cpu_offload(mx.convert(model), offload_buffers=offload_buffers)), expected
    )
    on_disk = accelerate.disk_offload(mx.convert(model), tmp_path, offload_buffers=offload_buffers)
    assert torch.equal(compute_logits(on_disk), expected)


def test_accelerate_checks_the_format(tmp_path):
    path, x = str(tmp_path / "model.safetensors"), torch.ones(32)
    save_file(mx.convert(make_ones(), "mxfp8_e4m3").state_dict(), path, {"format": "pt"})
    empty = mx.convert(make_ones().to("meta"), "mxfp8_e4m3")
    assert (
        accelerate.cpu_offload(accelerate.load_checkpoint_and_dispatch(empty, path, {"": "cpu"}))(x).item()
        == 32
    )
    with pytest.raises(ValueError, match="mx_header"):
        accelerate.load_checkpoint_and_dispatch(mx.convert(make_ones(), "mxfp8_e5m2"), path, {"": "cpu"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "falcon", "t5"])
def test_compiled_models_agree(name):
    torch.compiler.reset()
    model = mx.convert(make_model(name), "mxfp4")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert torch.equal(compute_logits(compiled), compute_logits(model))


@pytest.mark.parametrize("name", ["llama", "tied llama"])
@pytest.mark.parametrize("part", ["model", "model.layers", "lm_head"])
def test_a_partly_converted_model_round_trips(name, part, tmp_path):
    model = make_model(name)
    mx.convert(model.get_submodule(part), inplace=True)
    model.save_pretrained(tmp_path)
    assert not hasattr(model.config, "quantization_config")
    assert torch.equal(compute_logits(type(model).from_pretrained(tmp_path)), compute_logits(model))


def test_save_pretrained_uses_the_given_state_dict(tmp_path):
    model = mx.convert(make_model("llama"))
    model.save_pretrained(
        tmp_path, state_dict=model.state_dict() | {"model.norm.weight": torch.full([64], 7.0)}
    )
    assert type(model).from_pretrained(tmp_path).model.norm.weight.unique().tolist() == [7]


def test_converting_a_peft_model_keeps_its_adapters_trainable():
    model = peft.get_peft_model(make_model("llama"), peft.LoraConfig(r=16, target_modules=["q_proj"]))
    assert mx.convert(model).get_nb_trainable_parameters()[0] == model.get_nb_trainable_parameters()[0]


def test_training_a_frozen_head_is_an_error():
    model = transformers.LlamaForSequenceClassification(CONFIGS["llama"]())
    config = peft.LoraConfig(task_type="SEQ_CLS")
    with pytest.raises(RuntimeError, match="cannot train a frozen layer"):
        peft.get_peft_model(mx.convert(model), config)(input_ids=TOKENS[:1])
    adapted = peft.get_peft_model(mx.convert(model, overrides={"score": None}), config)
    adapted(input_ids=TOKENS[:1]).logits.sum().backward()
    assert adapted.score.weight.grad.any()


@pytest.mark.parametrize(
    "model_class", [transformers.BertForSequenceClassification, transformers.RobertaForSequenceClassification]
)
def test_modules_to_save_trains_a_trainable_head(model_class):
    model = model_class(model_class.config_class(**SIZES, intermediate_size=72))
    config = peft.LoraConfig(task_type="SEQ_CLS")
    adapted = peft.get_peft_model(mx.convert(model, trainable=True), config)
    adapted(input_ids=TOKENS).logits.sum().backward()
    assert all(p.grad.any() for p in adapted.classifier.modules_to_save.parameters() if p.requires_grad)


def test_keep_in_fp32_modules_does_not_cast_stored_weights(tmp_path):
    saved = mx.convert(make_model("t5"), "nvfp4")
    saved.save_pretrained(tmp_path)
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    layer = type(saved).from_pretrained(tmp_path, dtype=torch.float16).get_submodule(name)
    expected = saved.get_submodule(name).weight.dequantize()
    assert torch.equal(layer.weight.dequantize(torch.float32), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_checkpoint_and_dispatch_does_not_round_a_tensor_scale(dtype, tmp_path):
    saved, model = (mx.convert(torch.nn.Sequential(torch.nn.Linear(64, 8)), "nvfp4") for _ in range(2))
    saved[0].weight_tensor_scale.view(torch.float64).fill_(1 / 3000)
    path = str(tmp_path / "model.bin")
    torch.save(saved.state_dict(), path)
    model = accelerate.load_checkpoint_and_dispatch(model, path, device_map={"": "cpu"}, dtype=dtype)
    x = torch.randn(2, 64, dtype=dtype)
    assert torch.equal(model[0].weight_tensor_scale, saved[0].weight_tensor_scale)
    assert torch.equal(model(x), saved.to(dtype)(x))
