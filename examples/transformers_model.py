"""Records a Transformers model's attention calls, tunes them, and generates on the result.

python examples/transformers_model.py --model distilbert/distilgpt2
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tuner  # the import is what makes attn_implementation="tuner" known

PROMPTS = ["The fastest way to multiply two matrices on a graphics card is", "Attention is"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--trials", type=int, help="for each shape; by default as --quick")
    options = parser.parse_args(arguments)

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    model = AutoModelForCausalLM.from_pretrained(
        options.model, attn_implementation="tuner", dtype=dtype
    ).to(device)

    def generate() -> list[str]:
        tokens = model.generate(
            **batch,
            do_sample=False,
            min_new_tokens=options.tokens,
            max_new_tokens=options.tokens,
            pad_token_id=tokenizer.pad_token_id,
        )
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.csv")
        with tuner.record(shapes):
            generate()
        print(shapes.read_text())
        tuner.tune(quick=True, workload=shapes, trials=options.trials)

    for implementation in ("sdpa", "tuner"):
        model.set_attn_implementation(implementation)
        generate()
        start = time.perf_counter()
        texts = generate()
        rate = len(PROMPTS) * options.tokens / (time.perf_counter() - start)
        print(f"{implementation}: {rate:.0f} tokens a second: {texts[0]!r}")


if __name__ == "__main__":
    main()
