"""SmolLM2-135M-Instruct with mxint8 activations, against float32: prefill and decoding.

The weights are rounded to nearest, because calibration does not change the speed. A decoding row's time is
that of `NEW_TOKEN_COUNT` tokens.
"""

from collections.abc import Iterator
from functools import cache, partial
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, StaticCache

from benchmarks.harness import BenchmarkCase, Call, Peer, Row
from torch_qops import mx

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREFILL_TOKEN_COUNT = 256
NEW_TOKEN_COUNT = 16
STATIC_CACHE_LENGTH = 128
# Speed-ups over eager float32, by the weights' format.
PREFILL_GOALS = {"mxfp4": 2.0, "nvfp4": 2.0, "mxint8": 1.0, "mxfp6_e2m3": 1.0, "mxfp8_e4m3": 1.0}
GENERATE_GOALS = {"mxfp4": 2.3, "nvfp4": 2.3, "mxint8": 1.0, "mxfp6_e2m3": 1.0, "mxfp8_e4m3": 1.0}
COMPILED_GOALS = {"mxfp4": 4.0, "nvfp4": 4.0, "mxint8": 1.0}
# Logits agree with float32 only as far as the format is accurate.
TOLERANCES = {"mxfp4": 1.0, "nvfp4": 1.0, "mxint8": 0.3, "mxfp6_e2m3": 0.5, "mxfp8_e4m3": 0.5}


@cache
def _load_model() -> Any:
    return AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32).eval()


@cache
def _convert_model(weights: str) -> Any:
    return mx.convert(_load_model(), weights, "mxint8")


@cache
def _load_tokens() -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    return tokenizer(topics["execmodel"], return_tensors="pt").input_ids[:, :PREFILL_TOKEN_COUNT]


def _make_prefill_call(model: Any) -> Call:
    return lambda: model(_load_tokens(), logits_to_keep=1).logits


def _make_generate_call(model: Any) -> Call:
    """The prompt is one token, so that every forward pass is a decoding step."""
    options = {"max_new_tokens": NEW_TOKEN_COUNT, "eos_token_id": None, "do_sample": False}
    prompt = _load_tokens()[:, :1]
    return partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **options)


def _make_compiled_decode_call(model: Any) -> Call:
    """Feeds fixed tokens instead of the predicted ones, so that two models' logits can be compared."""
    static_cache = StaticCache(config=model.config, max_cache_len=STATIC_CACHE_LENGTH)
    tokens = [token.clone() for token in _load_tokens()[0, :NEW_TOKEN_COUNT].view(-1, 1, 1)]
    model(tokens[0], past_key_values=static_cache)  # Allocates the cache, which would take a second graph.
    compiled = torch.compile(model, fullgraph=True, dynamic=False)

    def decode_tokens() -> Tensor:
        static_cache.reset()
        for token in tokens:
            logits = compiled(token, past_key_values=static_cache).logits
        return logits

    return decode_tokens


def _center_logits(logits: Tensor) -> Tensor:
    """A common offset changes no probability, and is a large part of the error in 4-bit formats."""
    return logits - logits.mean()


def build_prefill_case(weights: str) -> BenchmarkCase:
    call = _make_prefill_call(_load_model())
    peer = Peer("float32", call, _center_logits, TOLERANCES[weights], goal=PREFILL_GOALS[weights])
    return BenchmarkCase(_make_prefill_call(_convert_model(weights)), [peer], convert_output=_center_logits)


def _make_generate_peer(goal: float) -> Peer:
    """Its tokens are not compared, because two models diverge after the first that differs."""
    return Peer("float32", _make_generate_call(_load_model()), convert_output=None, goal=goal)


def build_generate_case(weights: str) -> BenchmarkCase:
    peer = _make_generate_peer(GENERATE_GOALS[weights])
    return BenchmarkCase(_make_generate_call(_convert_model(weights)), [peer])


def build_compiled_case(weights: str) -> BenchmarkCase:
    peers = [
        _make_generate_peer(COMPILED_GOALS[weights]),
        Peer(
            "float32, compiled",
            _make_compiled_decode_call(_load_model()),
            _center_logits,
            TOLERANCES[weights],
        ),
    ]
    return BenchmarkCase(
        _make_compiled_decode_call(_convert_model(weights)), peers, convert_output=_center_logits
    )


def generate_rows(seed: int) -> Iterator[Row]:
    for name, build, goals in (
        ("prefill", build_prefill_case, PREFILL_GOALS),
        ("generate", build_generate_case, GENERATE_GOALS),
        ("compiled", build_compiled_case, COMPILED_GOALS),
    ):
        for weights in goals:
            yield Row(f"llm {name} {weights}", "SmolLM2-135M", partial(build, weights))
