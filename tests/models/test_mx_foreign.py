"""Checkpoints that other libraries write."""

import copy
import json
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from torch_qops import mx

transformers = pytest.importorskip("transformers")
compressed_tensors = pytest.importorskip("compressed_tensors")

from compressed_tensors import quantization  # noqa: E402
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8  # noqa: E402
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam  # noqa: E402

from torch_qops import hf  # noqa: E402

TOKENS = torch.tensor([[1, 5, 9, 2]])
LAYER = "model.layers.0.mlp.down_proj"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
MODELOPT_NVFP4 = {"quant_algo": "NVFP4", "group_size": 16}
QUARK_MXFP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}


def make_llama(**options):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | HEADS | options)).eval()


def write_checkpoint(model, directory, preset="MXFP4A16", **save_options):
    """Compresses a copy of `model`. Returns the weights as compressed-tensors decompresses them."""
    model = copy.deepcopy(model)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["re:.*lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        scheme = layer.quantization_scheme.weights
        blocks = layer.weight.detach().unflatten(1, (-1, scheme.group_size))
        global_scale = None
        if hasattr(layer, "weight_global_scale"):
            global_scale = layer.weight_global_scale.data = generate_gparam(blocks.min(), blocks.max())
        scale, _ = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme, global_scale)
        layer.weight_scale.data = scale.to(layer.weight_scale.dtype)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(directory, **save_options)
    compressor.update_config(directory)
    if preset.startswith("NVFP4"):
        return {name: decompress_nvfp4(layer) for name, layer in layers.items()}
    compressor.decompress_model(model)
    return {name: layer.weight.detach().float() for name, layer in layers.items()}


def decompress_nvfp4(layer):
    """The steps of `decompress_model`, without its rounding to bfloat16."""
    row_count, byte_count = layer.weight_packed.shape
    elements = unpack_fp4_from_uint8(layer.weight_packed, row_count, 2 * byte_count, torch.float32)
    options = {"args": layer.quantization_scheme.weights, "global_scale": layer.weight_global_scale}
    return quantization.dequantize(elements, layer.weight_scale.float(), dtype=torch.float32, **options)


def edit_config(directory, **settings):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(directory, edit):
    path = directory / "model.safetensors"
    save_file(edit(load_file(path, backend="pread")), path)


def load_model(directory, **options):
    return hf.from_pretrained(transformers.AutoModelForCausalLM, directory, **options)


def assert_weights_equal(model, expected):
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, mx.Layer)}
    assert layers.keys() == expected.keys()
    for name, layer in layers.items():
        assert layer.weight_data.dtype == torch.uint8
        assert torch.equal(layer.weight.dequantize(torch.float32), expected[name])


@pytest.mark.parametrize(
    ("preset", "format"), [("MXFP4", "mxfp4"), ("MXFP8", "mxfp8_e4m3"), ("NVFP4", "nvfp4")]
)
@pytest.mark.parametrize(("shard_size", "is_tied"), [("1GB", False), ("10KB", True)])
def test_compressed_tensors_weights_are_exact(tmp_path, preset, format, shard_size, is_tied):
    reference = make_llama(tie_word_embeddings=is_tied, attention_bias=True)
    expected = write_checkpoint(reference, tmp_path, preset, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "10KB")
    model, report = load_model(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_weights_equal(model, expected)
    assert model.get_submodule(LAYER).recipe[:2] == (format, "mxint8")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    reference.load_state_dict({f"{name}.weight": weight for name, weight in expected.items()}, strict=False)
    assert mx.sqnr(reference(TOKENS).logits, model(TOKENS).logits) > 30


def test_quark_weights_are_exact(tmp_path):
    expected = write_checkpoint(make_llama(), tmp_path)
    edit_tensors(tmp_path, lambda state: {key.removesuffix("_packed"): state[key] for key in state})
    config = {"quant_method": "quark", "global_quant_config": {"weight": QUARK_MXFP4}, "exclude": ["lm_head"]}
    edit_config(tmp_path, quantization_config=config)
    assert_weights_equal(load_model(tmp_path), expected)


def test_nvfp4_weights_are_padded_and_exact_in_bfloat16(tmp_path):
    expected = write_checkpoint(make_llama(intermediate_size=48), tmp_path, "NVFP4A16")
    model = load_model(tmp_path, dtype=torch.bfloat16)
    assert_weights_equal(model, expected)
    assert model(TOKENS).logits.dtype == torch.bfloat16


@pytest.mark.parametrize("has_separate_file", [False, True])
def test_modelopt_weights_are_exact(tmp_path, has_separate_file):
    model = make_llama()
    state = model.state_dict()
    weight = mx.quantize(state[f"{LAYER}.weight"], "nvfp4")
    state |= {
        f"{LAYER}.weight": weight.data,
        f"{LAYER}.weight_scale": weight.scale.view(torch.float8_e4m3fn),
        f"{LAYER}.weight_scale_2": weight.tensor_scale,
        f"{LAYER}.input_scale": torch.tensor(0.5),
    }
    model.save_pretrained(tmp_path, state_dict=state, max_shard_size="10KB")
    if has_separate_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": MODELOPT_NVFP4}))
    else:
        edit_config(tmp_path, quantization_config=MODELOPT_NVFP4 | {"quant_method": "modelopt"})
    model, report = load_model(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_weights_equal(model, {LAYER: weight.dequantize()})


def test_modelopt_awq_in_a_separate_file_is_named(tmp_path):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    settings = {"quantization": MODELOPT_NVFP4 | {"pre_quant_scale": True}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match="pre_quant_scale=True"):
        load_model(tmp_path)


@pytest.mark.parametrize("preset", ["MXFP4A16", "NVFP4A16"])
def test_float_weights_are_never_allocated(tmp_path, preset):
    write_checkpoint(make_llama(), tmp_path, preset)
    devices = []

    def record_device(module, name, parameter):
        if isinstance(module, nn.Linear) and parameter is not None and parameter.shape == (64, 96):
            devices.append(parameter.device.type)

    with nn.modules.module.register_module_parameter_registration_hook(record_device):
        load_model(tmp_path)
    assert set(devices) == {"meta"}


@pytest.mark.parametrize("preset", ["MXFP8", "NVFP4"])
def test_loaded_model_saves_and_pickles_as_a_native_one(tmp_path, preset):
    write_checkpoint(make_llama(), tmp_path / "foreign", preset)
    model = load_model(tmp_path / "foreign")
    model.save_pretrained(tmp_path / "native")
    for restored in (load_model(tmp_path / "native"), pickle.loads(pickle.dumps(model))):
        assert restored.config.quantization_config.quant_method == "torch_qops"
        assert torch.equal(restored(TOKENS).logits, model(TOKENS).logits)


@pytest.mark.parametrize("model_class", [transformers.AutoModel, transformers.LlamaModel])
def test_keywords_and_a_class_without_the_head(tmp_path, model_class):
    expected = write_checkpoint(make_llama(), tmp_path / "inner", "MXFP8")
    options = {
        "subfolder": "inner",
        "dtype": torch.bfloat16,
        "use_cache": False,
        "attn_implementation": "eager",
    }
    model = hf.from_pretrained(model_class, tmp_path, activations="mxfp4", **options)
    assert_weights_equal(model, {name.removeprefix("model."): weight for name, weight in expected.items()})
    assert model.layers[0].mlp.down_proj.recipe.activations == "mxfp4"
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    assert model(TOKENS).last_hidden_state.dtype == torch.bfloat16


def test_config_argument_is_not_modified(tmp_path):
    expected = write_checkpoint(make_llama(), tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    assert_weights_equal(load_model(tmp_path, config=config), expected)
    assert config.quantization_config["quant_method"] == "compressed-tensors"


def test_architecture_whose_modules_transformers_renames(tmp_path):
    vision = transformers.CLIPVisionConfig(**SIZES, num_attention_heads=2, image_size=16, patch_size=8)
    config = transformers.LlavaConfig(vision_config=vision, text_config=make_llama().config)
    expected = write_checkpoint(transformers.LlavaForConditionalGeneration(config), tmp_path)
    assert f"language_model.{LAYER}.weight_packed" in load_file(tmp_path / "model.safetensors")
    assert_weights_equal(hf.from_pretrained(transformers.AutoModelForImageTextToText, tmp_path), expected)


def test_fused_experts_are_rejected(tmp_path):
    config = transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=2)
    write_checkpoint(transformers.MixtralForCausalLM(config), tmp_path)
    expert = "model.layers.0.block_sparse_moe.experts.0.w1"
    edit_tensors(tmp_path, lambda state: state | {f"{expert}.weight_scale": torch.ones(96, 2).byte()})
    with pytest.raises(ValueError, match=f"cannot load the quantized {expert}"):
        load_model(tmp_path)


def make_compressed_config(format, **settings):
    groups = {"group_0": {"weights": {"type": "int", "num_bits": 4}}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups, **settings}


def make_quark_config(**settings):
    return {"quant_method": "quark", "global_quant_config": {"weight": QUARK_MXFP4}, **settings}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (make_compressed_config("pack-quantized"), r"pack-quantized \(type=int, num_bits=4\)"),
        (
            make_compressed_config("mxfp8-quantized", transform_config={"config_groups": {}}),
            "transform_config",
        ),
        (make_compressed_config("mxfp8-quantized", sparsity_config={"format": "sparse-bitmask"}), "bitmask"),
        (make_quark_config(layer_quant_config={"*": {"weight": {"dtype": "int4"}}}), "quark .dtype=int4"),
        (make_quark_config(global_quant_config={"weight": [QUARK_MXFP4] * 2}), "several stages"),
        (make_quark_config(export={"weight_format": "fake_quantized"}), "fake_quantized"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "modelopt .quant_algo=NVFP4_AWQ"),
        ({"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, "modelopt .quant_algo=FP8"),
        ({"quant_method": "gptq", "bits": 4}, "gptq .bits=4"),
    ],
)
def test_unsupported_scheme_is_named(tmp_path, config, message):
    transformers.LlamaConfig().save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(ValueError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("preset", "name", "tensor", "message"),
    [
        ("MXFP4", "weight_scale", None, r"E8M0 weight_scale.* got weight_packed \(U8\)"),
        ("MXFP4", "weight_packed", None, r"MX elements .* got weight_scale \(U8\)"),
        ("MXFP4", "weight_scale", torch.ones(64, 3), r"weight_scale \(F32\)"),
        ("MXFP4", "weight_scale", torch.ones(64, 6).byte(), r"shape \[64, 3\] in mxfp4, got \[64, 6\]"),
        ("MXFP4", "weight_global_scale", torch.ones(1), "weight_global_scale"),
        ("NVFP4A16", "weight_global_scale", None, "a tensor scale, got"),
        ("NVFP4A16", "weight_global_scale", torch.ones(2), "weight_global_scale to have one element"),
        ("NVFP4A16", "weight_global_scale", torch.zeros(1), "weight_global_scale to give finite weights"),
        ("NVFP4A16", "pre_quant_scale", torch.ones(96), "pre_quant_scale"),
    ],
)
def test_invalid_tensor_is_named(tmp_path, preset, name, tensor, message):
    write_checkpoint(make_llama(), tmp_path, preset)
    edit_tensors(
        tmp_path,
        lambda state: {
            key: value for key, value in (state | {f"{LAYER}.{name}": tensor}).items() if value is not None
        },
    )
    with pytest.raises(ValueError, match=f"{LAYER}.*{message}"):
        load_model(tmp_path)


def test_invalid_activations(tmp_path):
    make_llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="expected activations to be one of"):
        load_model(tmp_path, activations="int8")
    with pytest.raises(ValueError, match=r"activations applies only .* float checkpoint"):
        load_model(tmp_path, activations="mxint8")
