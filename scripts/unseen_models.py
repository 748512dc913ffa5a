"""Attention calls of real models that no built-in workload has, to judge a tuned card by.

The heads and widths follow each model's config, and the batches and lengths are typical ones. A
call is listed before it is first timed, and is never changed to suit a result. The weakest of the
first 40 led to changes in the kernels, so only those after them are wholly unseen.
"""

from dataclasses import dataclass, replace
from typing import Any

from tuner.core.problem import Problem
from tuner.core.workload import parse_shape


@dataclass(frozen=True)
class ModelCall:
    kind: str
    model: str
    problem: Problem
    training: Problem | None  # its backward pass as the model is trained, if that makes this call


_WORDS = {
    "causal": "causal=true",
    "at_end": "causal=true,align=bottom_right",
    "padded": "mask=bool,mask_shape=b11k",
    "masked": "mask=bool,mask_shape=b1qk",
    "cache": "layout=bhld",
    "shared_bias": "mask=bias,mask_shape=1hqk",
    "bias": "mask=bias",
    "fp16": "dtype=fp16",
}
_PLAIN: dict[str, Any] = {}
_DROPOUT: dict[str, Any] = {"dropout": 0.1}
_LEARNT: dict[str, Any] = {"mask_gradient": True}

# A row has the kind, the model, the call, and the fields that training adds (None: it has no such
# call). A call's numbers are batch, heads, KV heads, queries, keys and head size.
_CALLS = (
    ("short prompts", "Qwen2.5 7B", "1 28 4 96 96 128 causal", _PLAIN),
    ("short prompts", "GPT-2 medium", "4 16 16 200 200 64 causal fp16", _DROPOUT),
    ("long prompts", "Llama 3 70B", "1 64 8 6000 6000 128 causal", _PLAIN),
    ("long prompts", "Phi-3 mini", "1 32 32 3500 3500 96 causal", _PLAIN),
    ("long prompts", "Gemma 7B", "1 16 16 3000 3000 256 causal", _PLAIN),
    ("padded prompts", "Qwen3 14B", "6 40 8 700 700 128 causal padded", _PLAIN),
    ("padded prompts", "SmolLM2 360M", "12 15 15 384 384 64 masked", _PLAIN),
    ("chunked prompts", "Qwen2.5 32B", "1 40 8 1024 12000 128 at_end", None),
    ("chunked prompts", "Llama 2 13B", "1 40 40 256 3000 128 masked", None),
    ("decoding", "Qwen2.5 7B", "1 28 4 1 1500 128 cache", None),
    ("decoding", "Llama 3 70B", "8 64 8 1 3000 128 padded cache", None),
    ("decoding", "TinyLlama", "2 32 4 1 700 64 cache fp16", None),
    ("draft tokens", "Llama 3 70B", "2 64 8 4 3000 128 at_end", None),
    ("draft tokens", "Vicuna 13B with a tree", "1 40 40 26 1500 128 masked fp16", None),
    ("windows", "Gemma 3 27B", "1 32 16 6000 6000 128 causal window_left=1023", _PLAIN),
    ("windows", "StarCoder2 3B", "1 24 2 10000 10000 128 causal window_left=4095", _PLAIN),
    ("latent heads", "DeepSeek-V2 Lite", "2 16 16 3000 3000 192 causal v_head_dim=128", _PLAIN),
    ("latent heads", "Kimi K2", "2 64 64 1 1200 192 cache v_head_dim=128", None),
    ("text encoders", "RoBERTa large", "24 16 16 384 384 64 padded fp16", _DROPOUT),
    ("text encoders", "BGE small", "128 12 12 96 96 32 padded fp16", _DROPOUT),
    ("speech encoders", "Whisper small", "8 12 12 1500 1500 64 fp16", _PLAIN),
    ("speech encoders", "HuBERT large", "8 16 16 499 499 64 fp16", _DROPOUT),
    ("vision encoders", "CLIP ViT-L/14 at 336", "16 16 16 577 577 64 fp16", _PLAIN),
    ("vision encoders", "DINOv2 giant", "4 24 24 1370 1370 64", _PLAIN),
    ("vision encoders", "ViT-H/14", "32 16 16 257 257 80 fp16", _PLAIN),
    ("cross-attention", "Stable Diffusion XL", "2 20 20 1024 77 64 fp16", _PLAIN),
    ("cross-attention", "BART large", "16 16 16 128 800 64 padded fp16", _DROPOUT),
    ("cross-attention", "Whisper medium", "8 16 16 1 1500 64 cache fp16", None),
    ("relative biases", "T5 XXL", "2 64 64 256 256 64 shared_bias", _LEARNT | _DROPOUT),
    ("relative biases", "BEiT large", "32 16 16 197 197 64 shared_bias fp16", _LEARNT),
    ("image diffusion", "Stable Diffusion 3.5 large", "2 38 38 4429 4429 64", _PLAIN),
    ("image diffusion", "DiT-XL/2", "32 16 16 256 256 72 fp16", _PLAIN),
    ("video diffusion", "HunyuanVideo", "1 24 24 15000 15000 128", _PLAIN),
    ("video diffusion", "LTX-Video", "2 32 32 7392 7392 64", _PLAIN),
    ("windowed vision", "Swin-B at 384", "512 4 4 144 144 32 shared_bias fp16", _LEARNT),
    ("windowed vision", "Swin-L, third stage", "128 24 24 49 49 32 bias fp16", _LEARNT),
    ("proteins", "ESM-2 3B", "4 40 40 600 600 64 padded", _PLAIN),
    ("proteins", "AlphaFold 2, rows of an alignment", "128 8 8 256 256 32 shared_bias", _LEARNT),
    ("chess", "Leela BT4", "2 32 32 64 64 32 bias fp16", _LEARNT),
    ("chess", "Leela BT4", "200 32 32 64 64 32 bias fp16", _LEARNT),
    ("padded prompts", "OLMo 2 13B", "4 40 40 1100 1100 128 masked", _PLAIN),
    ("decoding", "Phi-4", "3 40 10 1 5000 128 cache", None),
    ("draft tokens", "Qwen2.5 14B with a tree", "1 40 40 60 2500 128 masked", None),
    ("text encoders", "GTE large", "8 16 16 2000 2000 64 padded fp16", _PLAIN),
    ("speech encoders", "XLS-R 1B", "4 16 16 1000 1000 80 fp16", _DROPOUT),
    ("cross-attention", "Stable Diffusion 2.1", "4 5 5 9216 77 64 fp16", _PLAIN),
    ("relative biases", "DeBERTa-v3 base", "16 12 12 384 384 64 bias fp16", _LEARNT | _DROPOUT),
    ("relative biases", "WavLM large", "4 16 16 749 749 64 bias fp16", _LEARNT),
    ("image diffusion", "AuraFlow", "2 12 12 4360 4360 256", _PLAIN),
    ("proteins", "ProtT5 XL", "4 32 32 800 800 128 shared_bias", _LEARNT),
    ("proteins", "ESM-2 150M", "16 20 20 350 350 32 padded", _PLAIN),
)


def _problem(text: str) -> Problem:
    names = ("batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim")
    words = text.split()
    cells = [f"{name}={size}" for name, size in zip(names, words, strict=False)]
    cells += [_WORDS.get(word, word) for word in words[len(names) :]]
    return parse_shape(",".join(cells + ["dtype=bf16"] * ("fp16" not in words))).problem


def _call(kind: str, model: str, text: str, added: dict[str, Any] | None) -> ModelCall:
    problem = _problem(text)
    training = None if added is None else replace(problem, operation="backward", **added)
    return ModelCall(kind, model, problem, training)


CALLS = tuple(_call(*row) for row in _CALLS)
