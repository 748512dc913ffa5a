"""Writes the built-in workload `models`: the attention calls of real architectures.

    python scripts/record_models.py

The models are built on PyTorch's meta device, so there are no weights and nothing is downloaded.
Their heads and widths are the published ones: a config's defaults, unless others are given here.
Only their depth is cut, since further layers repeat the calls of the first.
"""

import contextlib
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import transformers
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from tuner.core.problem import Problem
from tuner.core.workload import Row, workload_text
from tuner.runtime.call import Call
from tuner.runtime.huggingface import layers
from tuner.runtime.options import Options

ROOT = Path(__file__).parents[1]
WORKLOAD = ROOT / "search_spaces" / "workloads" / "models.csv"


def widths(hidden: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}


LLAMA_3_8B = ("llama", widths(4096, 32, 8))
LLAMA_3_1B = ("llama", widths(2048, 32, 8))
LLAMA_2_7B = ("llama", {})
QWEN_2_7B = ("qwen2", widths(3584, 28, 4))
MISTRAL_7B = ("mistral", {})
GEMMA_2_2B = ("gemma2", {})
GEMMA_3_4B = ("gemma3_text", {"hidden_size": 2560, "sliding_window": 1024})
DEEPSEEK_V3 = ("deepseek_v3", {})  # its first layers have no experts

Architecture = tuple[str, dict[str, Any]]


class Recorder(torch.overrides.TorchFunctionMode):
    """Notes each attention call. `tuner.record` notes only those that a kernel could serve."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[Problem] = []
        self.padded = False

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        *options: Any,
        sinks: Tensor | None = None,
        **keywords: Any,
    ) -> Any:
        further = {} if sinks is None else {"sinks": sinks}
        call = Call.parse(query, key, value, attn_mask, Options(*options, **keywords), **further)
        self.problems.append(call.inputs().problem)
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        return (output, output[..., 0].float()) if call.options.return_lse else output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is sdpa:
            return self.attention(*args, **kwargs or {})
        # Transformers asks whether a mask hides nothing, and a meta tensor has no values to tell.
        if func is Tensor.__bool__ and args[0].is_meta:
            return not self.padded
        return func(*args, **kwargs or {})


recorder = Recorder()


def transformer(architecture: Architecture, attention: str = "tuner", **more: Any) -> Any:
    """With "sdpa" its calls are those under `patch`, where padding comes as a dense mask."""
    name, settings = architecture
    config = transformers.AutoConfig.for_model(name, **{"num_hidden_layers": 2} | settings | more)
    return transformers.AutoModel.from_config(config, attn_implementation=attention).eval()


def text(model: Any, batch: int, length: int, padded: bool = False, **inputs: Any) -> Any:
    recorder.padded = padded
    cache = inputs.get("cache")
    mask = torch.ones(batch, length + (cache.get_seq_length() if cache else 0), dtype=torch.long)
    return model(tokens(batch, length), attention_mask=mask if padded else None, **inputs)


def continued(model: Any, batch: int, length: int, total: int, padded: bool = False) -> None:
    """`length` tokens that bring the cache up to `total`."""
    before = len(recorder.problems)
    cache = text(model, batch, total - length, padded, use_cache=True).cache
    del recorder.problems[before:]
    text(model, batch, length, padded, cache=cache)


def tokens(*sizes: int) -> Tensor:
    return torch.zeros(sizes, dtype=torch.long)


def prompts() -> None:
    llama = transformer(LLAMA_3_8B)
    for length in (40, 256, 2048, 16384):
        text(llama, 1, length)
    text(transformer(LLAMA_3_1B), 4, 1024)
    text(transformer(LLAMA_2_7B), 1, 1024)


def padded_prompts() -> None:
    for attention in ("tuner", "sdpa"):
        for batch, length in ((4, 48), (8, 512), (2, 4096)):
            text(transformer(LLAMA_3_8B, attention), batch, length, padded=True)
        text(transformer(LLAMA_3_1B, attention), 16, 256, padded=True)


def chunked_prompts() -> None:
    for attention in ("tuner", "sdpa"):
        continued(transformer(LLAMA_3_8B, attention), 1, 512, 8192)


def decoding() -> None:
    llama = transformer(LLAMA_3_8B)
    for batch, total in ((1, 256), (1, 4096), (16, 2048)):
        continued(llama, batch, 1, total)
    for batch, total in ((4, 256), (16, 2048)):
        continued(llama, batch, 1, total, padded=True)
    continued(transformer(LLAMA_3_8B, "sdpa"), 8, 1, 1024, padded=True)
    continued(transformer(LLAMA_2_7B), 1, 1, 1024)
    continued(transformer(LLAMA_3_1B), 1, 1, 1024)
    continued(transformer(LLAMA_3_1B), 8, 1, 1024, padded=True)


def draft_tokens() -> None:
    continued(transformer(LLAMA_3_8B), 1, 5, 2048)
    continued(transformer(QWEN_2_7B), 8, 8, 2048, padded=True)
    continued(transformer(LLAMA_3_8B, "sdpa"), 1, 5, 2048)


def windows() -> None:
    text(transformer(MISTRAL_7B), 1, 8192)
    text(transformer(GEMMA_3_4B), 1, 4096)
    continued(transformer(GEMMA_3_4B), 1, 1, 4096)
    text(transformer(GEMMA_2_2B), 1, 8192)  # with a cap, in both its kinds of layer
    continued(transformer(GEMMA_2_2B), 4, 1, 2048)


def latent_heads() -> None:
    text(transformer(DEEPSEEK_V3), 1, 2048)
    continued(transformer(DEEPSEEK_V3), 1, 1, 2048)


def text_encoders() -> None:
    bert = transformer(("bert", {}))
    text(bert, 1, 128)
    for batch, length in ((64, 32), (32, 128), (16, 512)):
        text(bert, batch, length, padded=True)
    text(transformer(("bert", {}), "sdpa"), 32, 256, padded=True)
    minilm = ("bert", {"hidden_size": 384, "num_attention_heads": 12})
    text(transformer(minilm), 64, 128, padded=True)
    text(transformer(("clip_text_model", {})), 2, 77)


def speech_encoders() -> None:
    """Whisper large. Its decoder attends to its own tokens and to the audio."""
    heads = {"encoder_attention_heads": 20, "decoder_attention_heads": 20}
    whisper = transformer(("whisper", {"d_model": 1280, "decoder_layers": 1} | heads))
    whisper(torch.empty(4, 80, 3000), decoder_input_ids=tokens(4, 1))


def vision_encoders() -> None:
    for batch in (1, 32):
        transformer(("vit", {}))(torch.empty(batch, 3, 224, 224))
    transformer(("clip_vision_model", {}))(torch.empty(64, 3, 224, 224))
    so400m = {"hidden_size": 1152, "num_attention_heads": 16, "image_size": 384, "patch_size": 14}
    transformer(("siglip_vision_model", so400m))(torch.empty(4, 3, 384, 384))


def relative_biases() -> None:
    """T5 base, whose decoder has cross-attention too."""
    t5 = transformer(("t5", {"d_model": 768, "num_heads": 12, "num_decoder_layers": 1}))
    text(t5, 8, 512, decoder_input_ids=tokens(8, 1))
    text(t5.encoder, 32, 128, padded=True)


def image_diffusion() -> None:
    stable_diffusion = diffusers.UNet2DConditionModel(cross_attention_dim=768, layers_per_block=1)
    stable_diffusion(torch.empty(2, 4, 64, 64), torch.ones(2), torch.empty(2, 77, 768))
    pixart = diffusers.PixArtTransformer2DModel(
        num_layers=1, caption_channels=4096, use_additional_conditions=False
    )
    pixart(
        *(torch.empty(2, 4, 128, 128), torch.empty(2, 300, 4096), torch.ones(2)),
        encoder_attention_mask=torch.ones(2, 300),
    )
    diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1)(
        *(torch.empty(1, 4096, 64), torch.empty(1, 512, 4096), torch.empty(1, 768), torch.ones(1)),
        *(torch.zeros(4096, 3), torch.zeros(512, 3)),
    )


def video_diffusion() -> None:
    """Wan 2.1 (1.3B) on 81 frames of 480 x 832, and CogVideoX (2B) on 49 of 480 x 720."""
    wan = diffusers.WanTransformer3DModel(num_layers=1, num_attention_heads=12)
    wan(torch.empty(1, 16, 21, 60, 104), torch.ones(1), torch.empty(1, 512, 4096))
    cogvideo = diffusers.CogVideoXTransformer3DModel(num_layers=1)
    cogvideo(torch.empty(1, 13, 16, 60, 90), torch.empty(1, 226, 4096), torch.ones(1))


def windowed_vision() -> None:
    """The first two stages of Swin-T, and SAM's ViT-B with one windowed and one global layer."""
    swin = transformer(("swin", {"depths": [2, 2], "num_heads": [3, 6]}), "sdpa")
    swin(torch.empty(32, 3, 224, 224))
    sam = transformer(("sam_vision_model", {"global_attn_indexes": [1]}), "sdpa")
    sam(torch.empty(1, 3, 1024, 1024))


def proteins() -> None:
    sizes = {"hidden_size": 1280, "num_attention_heads": 20, "vocab_size": 33, "pad_token_id": 1}
    text(transformer(("esm", sizes | {"position_embedding_type": "rotary"})), 8, 1024, padded=True)
    # Neither library has AlphaFold's triangle attention as a fused call, so this one is spelt out:
    # each row of the pairs is a batch, and all share one bias.
    for residues in (128, 384):
        pairs = torch.empty(residues, residues, 4, 32).transpose(1, 2)
        sdpa(pairs, pairs, pairs, torch.empty(1, 4, residues, residues))


def chess() -> None:
    network = runpy.run_path(str(ROOT / "examples" / "chess_network.py"))["Network"](layers=1)
    for batch in (1, 8, 64, 512):
        network(torch.empty(batch, 64, 112), sdpa)


_IN_BF16 = (
    *(prompts, padded_prompts, chunked_prompts, decoding, draft_tokens, windows, latent_heads),
    *(relative_biases, image_diffusion, video_diffusion, proteins),
)
_IN_FP16 = (text_encoders, speech_encoders, vision_encoders, windowed_vision, chess)
# Each is a group of the workload, which has them in this order.
KINDS = dict.fromkeys(_IN_BF16, torch.bfloat16) | dict.fromkeys(_IN_FP16, torch.float16)


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def recorded(kind: Callable[[], None]) -> list[Row]:
    """Each problem once, with the same weight: the workload is for a card, not for one model."""
    recorder.problems.clear()
    recorder.padded = False
    with (
        torch.no_grad(),
        torch.device("meta"),
        default_dtype(KINDS[kind]),
        mock.patch.object(layers, "attention", recorder.attention),
        recorder,
    ):
        kind()
    group = kind.__name__.replace("_", " ")
    # A decoder's first token has only itself to attend to, which is not worth tuning.
    return [Row(p, group=group) for p in dict.fromkeys(recorder.problems) if p.kv_len > 1]


def main() -> None:
    rows: dict[Problem, Row] = {}
    for kind in KINDS:
        for row in recorded(kind):
            rows.setdefault(row.problem, row)
    WORKLOAD.write_text(workload_text(rows.values()))
    print(f"{len(rows)} rows in {WORKLOAD}")


if __name__ == "__main__":
    main()
