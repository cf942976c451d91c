"""Quantizes SmolLM2-135M with GPTQ and saves it. A second process loads it and generates text.

python -m examples.quantize_llm smollm2-nvfp4
"""

import argparse
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from torch_qops import hf, mx
from torch_qops.formats import WEIGHT_FORMATS

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCE_LENGTH = 512


@torch.no_grad()
def quantize_model(output_directory: Path, weights: str, calibrate: bool) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)

    def tokenize_texts(texts: list[str], sequence_count: int) -> torch.Tensor:
        length = sequence_count * SEQUENCE_LENGTH
        tokens = tokenizer(" ".join(texts), truncation=True, max_length=length, return_tensors="pt").input_ids
        return tokens.view(sequence_count, SEQUENCE_LENGTH)

    # Python's help pages need no download. Calibrate on text that resembles your own inputs.
    texts = [" ".join(topics[name].split()[:150]) for name in sorted(topics)]
    calibration = [{"input_ids": row, "logits_to_keep": 1} for row in tokenize_texts(texts[::2], 8).split(1)]
    test_tokens = tokenize_texts(texts[1::2], 2)

    expected = model(test_tokens).logits.flatten(0, 1).log_softmax(-1)
    mx.convert(model, weights, "mxint8", calibration=calibration if calibrate else None, inplace=True)
    actual = model(test_tokens).logits.flatten(0, 1).log_softmax(-1)
    print(f"KL divergence: {F.kl_div(actual, expected, reduction='batchmean', log_target=True):.3f}")

    model.save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)
    print(f"Size on disk: {sum(path.stat().st_size for path in output_directory.iterdir()) / 1e6:.0f} MB")


def generate_text(directory: Path) -> None:
    model: Any = hf.from_pretrained(AutoModelForCausalLM, directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    inputs: Any = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=30, do_sample=False)
    print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))


def generate_in_new_process(directory: Path) -> None:
    subprocess.run([sys.executable, __file__, directory, "--load"], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Quantizes SmolLM2-135M, saves it, and generates text.")
    parser.add_argument("directory", type=Path, help="where to save the model")
    parser.add_argument("--weights", choices=WEIGHT_FORMATS, default="nvfp4")
    parser.add_argument("--nearest", action="store_true", help="round to nearest, without calibration")
    parser.add_argument("--load", action="store_true", help="only load the saved model and generate")
    args = parser.parse_args()
    if args.load:
        generate_text(args.directory)
    else:
        quantize_model(args.directory, args.weights, calibrate=not args.nearest)
        generate_in_new_process(args.directory)


if __name__ == "__main__":
    main()
