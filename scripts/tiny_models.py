"""Builds any architecture of Transformers small, with random weights and inputs that it takes.

Sizes are found by the names that configs give them, and inputs by the names of `forward`'s
parameters. Both are guesses, so each function yields several. `SETTINGS` has what no guess finds.
"""

import copy
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

Inputs = dict[str, Any]

BATCH, LENGTH, VOCABULARY, MAX_PARAMETERS = 2, 20, 160, 130_000_000
TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")

HEADS = r"(num_|n_)?((en|de)coder_)?(num_)?(attention_)?heads?"
WIDTH = r"hidden_size|d_model|n_embd|embed_dim|hidden_dim|dim|emb_dim"
DEPTH = r"(.*_)?(layers|n_layer|depth)"
CEILINGS = {
    r".*(intermediate|ffn|mlp|feed_?forward).*(size|dim)(_mlp)?|d_ff|dff|n_inner|d_inner": 64,
    r".*vocab_size.*": VOCABULARY,
    r".*(experts_per_tok.*|top_k_experts|moe_top_?k|moe_k|top_k)": 2,
    r"(n|num|moe_num)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r".*lora_rank": 32,
    # These must be shorter than the input, or they would hide nothing.
    r"sliding_window(_size)?|attention_chunk_size|local_attention|index_topk|keep_window_size": 8,
    r"index_topk_blocks|index_block_size": 2,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
}
# Sizes that some configs leave to the checkpoint, for when they are None.
UNSET = {"vocab_size": VOCABULARY, "num_experts_per_tok": 2, "n_routed_experts": 4}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 128, "mamba_d_ssm": 512}
_HALF_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
_GLM = {"rope_parameters": _HALF_ROTARY, "head_dim": 128}
_TOKENS = {"vocabulary_map": {"<image>": 150, "<|extra_200|>": 151, "IMGIMGAZ": 152}}
# By model type, for the shrunk config. They mend defaults that do not run, or reach more code.
SETTINGS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "chameleon": _TOKENS,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dots1": {"n_shared_experts": 1},
    "emu3": _TOKENS,
    "esm": {"pad_token_id": 1},
    "falcon_h1": _MAMBA,
    "gemma3n_text": {"intermediate_size": [64] * 4},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "ministral": {"head_dim": 64},
    "nemotron": {"num_key_value_heads": 1},
    **dict.fromkeys(("glm4v_text", "glm4v_moe_text", "glm_image_text"), _GLM),
    **{f"hunyuan_{name}": {"head_dim": 64} for name in ("v1_dense", "v1_moe", "vl_text")},
}
# For configs that cannot be made without arguments.
ARGUMENTS: dict[str, Callable[[], dict[str, Any]]] = {
    "dbrx": lambda: {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 128},
    "encoder-decoder": lambda: _pair("bert"),
    "minimax_m3_vl_text": lambda: {
        "num_hidden_layers": 2,
        "layer_types": ["minimax_m3_sparse"] * 2,
    },
    "speech-encoder-decoder": lambda: _pair("wav2vec2"),
    "vision-encoder-decoder": lambda: _pair("vit"),
}


def _pair(encoder: str) -> dict[str, Any]:
    decoder = {"model_type": "bert", "is_decoder": True, "add_cross_attention": True}
    return {"encoder": {"model_type": encoder}, "decoder": decoder}


@dataclass(frozen=True)
class Cut:
    """Which sizes to lower. Fewer of them break fewer of the relations between sizes."""

    depth: bool
    width: bool
    image: bool


CUTS = (
    Cut(depth=True, width=True, image=True),
    Cut(depth=False, width=True, image=True),
    Cut(depth=True, width=True, image=False),
    Cut(depth=True, width=False, image=True),
    Cut(depth=False, width=False, image=False),
)


def model_classes(architecture: str) -> list[type[PreTrainedModel]]:
    """The classes that take this architecture's config, those that generate first."""
    config_class = CONFIG_MAPPING[architecture]
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in TASKS] + ["MODEL_MAPPING_NAMES"]
    listed = [getattr(modeling_auto, table).get(architecture) for table in tables]
    names = [name if isinstance(name, str) else name[0] for name in listed if name]
    classes = [getattr(transformers, name) for name in names if hasattr(transformers, name)]
    with suppress(ModuleNotFoundError):  # some configs are run by another architecture's code
        name = config_class.__module__.replace("configuration_", "modeling_")
        classes += [
            kind
            for kind in vars(importlib.import_module(name)).values()
            if inspect.isclass(kind) and issubclass(kind, PreTrainedModel)
            if kind.config_class is config_class
        ]
    own = [kind for kind in classes if kind.config_class is config_class] or classes
    return list(dict.fromkeys(k for k in own if k.forward is not PreTrainedModel.forward))[:2]


def small_config(architecture: str, cut: Cut) -> PreTrainedConfig:
    default = CONFIG_MAPPING[architecture](**ARGUMENTS.get(architecture, dict)())
    widths = dict(_new_widths(default)) if cut.width else {}
    return _shrunk(default, cut, widths, {})


def _parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {k: part for k, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def _sizes(config: PreTrainedConfig, pattern: str) -> dict[str, int]:
    numbers = {name: value for name, value in vars(config).items() if type(value) is int}
    return {name: value for name, value in numbers.items() if re.fullmatch(pattern, name)}


def _new_widths(config: PreTrainedConfig) -> Iterator[tuple[int, int]]:
    """Two heads of the usual size remain, since rotary settings depend on that size."""
    for part in _parts(config).values():
        yield from _new_widths(part)
    if heads := max(_sizes(config, HEADS).values(), default=0):
        for width in _sizes(config, WIDTH).values():
            yield width, min(width, 2 * (width // heads // 8 * 8 or 8))


def _shrunk(
    config: PreTrainedConfig, cut: Cut, widths: dict[int, int], tokens: dict[int, int]
) -> PreTrainedConfig:
    """`widths` and `tokens` map old values to new ones, so that the parts go on agreeing."""
    changes: dict[str, Any] = {}
    for pattern, ceiling in CEILINGS.items():
        changes |= {name: min(size, ceiling) for name, size in _sizes(config, pattern).items()}
    for name, token in _sizes(config, r".*(token_id|token_index|_id)").items():
        if token >= VOCABULARY:
            changes[name] = tokens.setdefault(token, VOCABULARY - 1 - len(tokens))
    if cut.width:
        for name, size in _sizes(config, r".*(size|dim|d_model|n_embd|width|channels)").items():
            if size in widths and name not in changes and not re.search("head|image|patch", name):
                changes[name] = widths[size]
        if heads := max(_sizes(config, HEADS).values(), default=0):
            for name, count in _sizes(config, r".*heads?|.*query_groups").items():
                if not re.search("d_head|per_head|dim_head", name):
                    changes[name] = max(1, 2 * count // heads)
            changes |= dict.fromkeys(_sizes(config, HEADS), 2)
    if cut.depth:
        changes |= _fewer_layers(config, changes)
    if cut.image and (patch := _sizes(config, "patch_size")):
        changes |= dict.fromkeys(_sizes(config, "image_size"), 4 * patch["patch_size"])
    changes |= {name: _shrunk(part, cut, widths, tokens) for name, part in _parts(config).items()}
    small = copy.deepcopy(config)
    changes |= {name: size for name, size in UNSET.items() if vars(config).get(name, 0) is None}
    vars(small).update(changes | copy.deepcopy(SETTINGS.get(config.model_type, {})))
    return small


def _fewer_layers(config: PreTrainedConfig, settled: dict[str, Any]) -> dict[str, Any]:
    """Where the config lists a kind for each layer, one layer of each kind remains."""
    changes: dict[str, Any] = {}
    for name, depth in _sizes(config, DEPTH).items():
        if name in settled or depth <= 2:
            continue
        lists = {
            key: value
            for key, value in vars(config).items()
            if isinstance(value, list | tuple) and len(value) == depth
        }
        kinds = [str([value[layer] for value in lists.values()]) for layer in range(depth)]
        kept = sorted({0, 1} | {kinds.index(kind) for kind in kinds})[:4]
        changes |= {key: [value[layer] for layer in kept] for key, value in lists.items()}
        changes[name] = len(kept)
    return changes


def build(
    kind: type[PreTrainedModel], config: PreTrainedConfig, implementation: str | None
) -> PreTrainedModel:
    torch.manual_seed(0)
    options = {"attn_implementation": implementation, "dtype": torch.float32}
    return kind._from_config(copy.deepcopy(config), **options).eval()


@torch.no_grad()
def reference_model(
    kind: type[PreTrainedModel], config: PreTrainedConfig, gain: float
) -> PreTrainedModel:
    """Under "eager". At a gain of 1 the weights make attention count for as much as the rest."""
    with torch.device("meta"):
        count = build(kind, config, "eager").num_parameters()
    if count > MAX_PARAMETERS:
        raise MemoryError(f"{count:,} parameters remain")
    model = build(kind, config, "eager")
    for parameter in filter(torch.is_floating_point, model.parameters()):
        if parameter.ndim > 1 and parameter.numel():
            parameter.normal_(std=gain * parameter[0].numel() ** -0.5)
        else:  # gates and layer scales start near 0
            parameter.add_(0.3 * gain * torch.rand_like(parameter))
    return model


def guessed_inputs(model: PreTrainedModel) -> Iterator[Inputs]:
    """Unpadded batches, those with the most kinds of input first."""
    takes = set(inspect.signature(model.forward).parameters)
    words = torch.randint(4, 24, (BATCH, LENGTH))
    if not model.can_generate():  # text encoders pool at the last token, which they look for
        ends = _found(model.config, "eos_token_id")
        words[:, -1] = ends[0] if ends and ends[0] != 2 else 24  # with id 2, CLIP takes the highest
    text = {"input_ids": words, "attention_mask": torch.ones_like(words)}
    text = text if "input_ids" in takes else {}
    if "bbox" in takes:
        text["bbox"] = torch.randint(0, 20, (BATCH, LENGTH, 4)).cumsum(-1)
    if "qformer_input_ids" in takes:
        text["qformer_input_ids"] = words[:, :6]
    decoder = {"decoder_input_ids": words[:, :7]} if "decoder_input_ids" in takes else {}
    for media in _media(model.config, takes):
        if text and hasattr(model, "get_image_features"):
            with suppress(Exception):
                yield _with_image_tokens(model, media, words, takes) | decoder
        yield text | media | decoder
        if text and "attention_mask" in media:
            yield media | decoder
    yield text | decoder
    for width in _found(model.config, WIDTH, 64):
        if first := next(
            iter(sorted(takes & {"inputs_embeds", "hidden_states", "query_embeds"})), None
        ):
            mask = {"attention_mask": torch.ones_like(words)} if "attention_mask" in takes else {}
            yield {first: torch.randn(BATCH, LENGTH, width)} | mask


def _found(config: PreTrainedConfig, pattern: str, *defaults: int) -> list[int]:
    """The values of the sizes of that name, in the config and in its parts."""
    values = [
        value[0] if isinstance(value, list | tuple) and value else value
        for name, value in vars(config).items()
        if re.fullmatch(pattern, name)
    ]
    values += [value for part in _parts(config).values() for value in _found(part, pattern)]
    return list(dict.fromkeys(value for value in [*values, *defaults] if type(value) is int))


def _media(config: PreTrainedConfig, takes: set[str]) -> Iterator[Inputs]:
    """Images, videos, sound and time series, in the layouts that models are known to take."""

    def masked(name: str, *shape: int, length: int) -> Inputs:
        masks = takes & {"attention_mask", f"{name}_mask"}
        ones = dict.fromkeys(masks, torch.ones(BATCH, length, dtype=torch.long))
        return {name: torch.randn(BATCH, *shape)} | ones

    vision = getattr(config, "vision_config", None) or config
    channels = _found(vision, "num_channels|in_channels", 3)[0]
    patch = _found(vision, "patch_size", 16)[0]
    for grid in takes & {"image_grid_thw", "grid_thw"}:
        name = "pixel_values" if "pixel_values" in takes else "hidden_states"
        frames = _found(vision, "temporal_patch_size", 1)[0]
        for shape in (
            [channels * frames * patch**2],
            [channels * patch**2],
            [channels, patch, patch],
        ):
            yield {name: torch.randn(BATCH * 16, *shape), grid: torch.tensor([[1, 4, 4]] * BATCH)}
    for name in sorted(takes & {"pixel_values", "pixel_values_videos"}):
        for side in _found(vision, "image_size|img_size", 64)[:2]:
            sizes = dict.fromkeys(takes & {"image_sizes"}, torch.full((BATCH, 2), side))
            for frames in ([], _found(vision, "num_frames", 2)[:1]):
                yield {name: torch.randn(BATCH, *frames, channels, side, side)} | sizes
    if "input_values" in takes:
        for frames in _found(config, "max_length"):  # a spectrogram
            yield {"input_values": torch.randn(BATCH, frames, *_found(config, "num_mel_bins")[:1])}
        yield masked("input_values", 4000, length=4000)
        yield {"input_values": torch.randn(BATCH, 1, 4000)}
    for name in sorted(takes & {"input_features", "input_values"}):
        for bins in _found(
            config, ".*mel_bins|.*input_dim|input_feat.*|feature_size", 80, 320, 560
        ):
            yield masked(name, 64, bins, length=64)
            for frames in (64, 2 * _found(config, "max_source_positions", 50)[0]):
                yield masked(name, bins, frames, length=frames)
    if "past_values" in takes:
        length = _found(config, "context_length", 64)[0]
        yield {"past_values": torch.randn(BATCH, length, _found(config, "num_input_ch.*", 1)[0])}
        yield {"past_values": torch.randn(BATCH, min(length, 256))}


def _with_image_tokens(
    model: PreTrainedModel, images: Inputs, words: torch.Tensor, takes: set[str]
) -> Inputs:
    """A prompt with as many placeholders as the model makes features of each image."""
    features = model.get_image_features(**images)
    features = getattr(features, "pooler_output", features)
    count = sum(part.numel() // part.shape[-1] for part in features) // BATCH
    token = _found(model.config, "image_token_(id|index)")[0]
    ids = torch.cat([words[:, :10], torch.full((BATCH, count), token), words[:, 10:]], dim=1)
    types = dict.fromkeys(takes & {"mm_token_type_ids", "token_type_ids"}, (ids == token).long())
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | types | images
