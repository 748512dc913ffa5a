"""Builds any architecture of Transformers small, with random weights.

Sizes are found by the names that configs give them. That is a guess, so `CUTS` has several ways to
lower them. `SETTINGS` has what no guess finds.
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

VOCABULARY, MAX_PARAMETERS = 160, 130_000_000
TASKS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")

HEADS = r"(num_|n_)?((en|de)coder_)?(num_)?(attention_)?heads?"
WIDTH = r"hidden_size|d_model|n_embd|embed_dim|hidden_dim|dim|emb_dim"
DEPTH = r"(.*_)?(layers|n_layer|depth)"
CEILINGS = {
    r".*(intermediate|ffn|mlp|feed_?forward).*(size|dim)(_mlp)?|d_ff|dff|n_inner|d_inner": 64,
    r".*vocab_size.*|.*group_vocab": VOCABULARY,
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


def _each(model_types: tuple[str, ...], settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(model_types, settings)


_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 128, "mamba_d_ssm": 512}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}
_HALF_ROTARY = _ROTARY | {"partial_rotary_factor": 0.5}
_GLM = {"rope_parameters": _HALF_ROTARY, "head_dim": 128}
_TOKENS = {"vocabulary_map": {"<image>": 150, "<|extra_200|>": 151, "IMGIMGAZ": 152}}
_IMAGE_TOKEN = {"image_token_index": 150}
_INDEXER = {"n_heads": 2, "kv_heads": 1, "head_dim": 256, "budget": 8, "compress_ratio": 2}
_ZAMBA = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2}
_DETR = {"num_queries": 20, "decoder_in_channels": [64] * 3}
# By model type, for the shrunk config. They mend defaults that do not run, or reach more code.
SETTINGS: dict[str, dict[str, Any]] = {
    "apertus1p5_vision_tokenizer": {"base_channels": 32, "codebook_size": 8},
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"use_cache": False},
    "blt_global_transformer": {"encoder_cross_output_size": 256},
    "chameleon": _TOKENS,
    "clap_audio_model": {
        "patch_embeds_hidden_size": 16,
        "hidden_size": 128,
        "depths": [2, 1, 1, 1],
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROTARY}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "dots1": {"n_shared_experts": 1},
    "emu3": _TOKENS,
    "emu3_vqgan": {"base_channels": 32, "hidden_size": 128, "codebook_size": 8},
    "esm": {"pad_token_id": 1},
    "falcon_h1": _MAMBA,
    "gemma3n_text": {"intermediate_size": [64] * 4},
    "gemma4_audio": {"subsampling_conv_channels": [80, 32]},
    "granite4_vision": {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]},
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"]},
    "hunyuan_vl_text": {"head_dim": 64, "rope_parameters": _ROTARY | {"mrope_section": [8] * 4}},
    "idefics2_perceiver": {"hidden_size": 64},
    "instructblipvideo": {"video_token_index": 150},
    "kosmos-2": {"latent_query_num": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lightglue": {
        "depth_confidence": -1.0,
        "width_confidence": -1.0,
        "intermediate_size": 256,
        "descriptor_dim": 128,
    },
    "llama4_vision_model": {
        "intermediate_size": 384,
        "projector_input_dim": 64,
        "projector_output_dim": 64,
    },
    "ministral": {"head_dim": 64},
    "mllama_vision_model": {"intermediate_layers_indices": [0]},
    "moonshine_streaming": {"num_key_value_heads": 2},
    "moshi_depth": {"num_codebooks": 32, "max_position_embeddings": 32, "input_size": 64},
    "muse_spark_audio": {"hidden_sizes": [16] * 4, "out_hidden_size": 128},
    "nemotron": {"num_key_value_heads": 1},
    "nemotron_asr_streaming_encoder": {
        "num_mel_bins": 128,
        "sliding_window": 3,
        "default_num_lookahead_tokens": 0,
    },
    "perceiver": {"d_latents": 64, "num_latents": 16, "num_self_attends_per_block": 2},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "qwen2_5_omni_bigvgan": {"upsample_initial_channel": 64},
    "qwen3_omni_moe_talker_text": {"shared_expert_intermediate_size": 64},
    "qwen4_exp_text": {f"indexer_{name}": size for name, size in _INDEXER.items()},
    "sam2_hiera_det_model": {"image_size": [128, 128]},
    "sam2_prompt_encoder": {"image_size": 128},
    "sam2_vision_model": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "shieldgemma2": {"mm_tokens_per_image": 4, "yes_token_index": 4, "no_token_index": 5},
    "step3p5": {"sliding_window": 8},
    "videoprism_vision_model": {"image_size": 72, "num_frames": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA | {"attention_hidden_size": 928},
    "zamba2": _ZAMBA
    | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 320, "attention_hidden_size": 320},
    **_each(("rt_detr", "rt_detr_v2", "d_fine", "pp_doclayout_v3", "pp_doclayout_v4"), _DETR),
    **_each(
        ("sam_vision_model", "sam_hq_vision_model"),
        {"num_pos_feats": 32, "global_attn_indexes": [1]},
    ),
    **_each(("blip-2", "instructblip"), _IMAGE_TOKEN),
    **_each(("blt_local_encoder", "blt_local_decoder"), {"hidden_size_global": 256}),
    **_each(("glm4v_text", "glm4v_moe_text", "glm_image_text"), _GLM),
    **_each(("owlvit_text_model", "owlv2_text_model"), {"max_position_embeddings": 32}),
    **_each(("sam_prompt_encoder", "sam_hq_prompt_encoder"), {"image_embedding_size": 4}),
    **_each(("t5gemma2_text", "t5gemma2_decoder"), {"dropout_rate": 0.0}),
    **{
        f"vibevoice_acoustic_tokenizer{part}": {"num_filters": 2}
        for part in ("", "_encoder", "_decoder")
    },
    **{f"hunyuan_{name}": {"head_dim": 64} for name in ("v1_dense", "v1_moe")},
}
# For configs that cannot be made without arguments, or that derive other settings from them.
ARGUMENTS: dict[str, Callable[[], dict[str, Any]]] = {
    "dbrx": lambda: {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "d_model": 128},
    "encoder-decoder": lambda: _pair("bert"),
    "minimax_m3_vl_text": lambda: {
        "num_hidden_layers": 2,
        "layer_types": ["minimax_m3_sparse"] * 2,
    },
    "lw_detr": lambda: {"projector_scale_factors": [1.0], "num_queries": 8},
    "speech-encoder-decoder": lambda: _pair("wav2vec2"),
    "vision-encoder-decoder": lambda: _pair("vit"),
    **dict.fromkeys(
        ("autoformer", "informer", "time_series_transformer"),
        lambda: {"prediction_length": 16, "num_time_features": 1},
    ),
    **dict.fromkeys(
        ("dab-detr", "deformable_detr", "table-transformer"),
        lambda: {"backbone_config": {"model_type": "resnet", "out_indices": [4]}},
    ),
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


def parts(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    return {k: part for k, part in vars(config).items() if isinstance(part, PreTrainedConfig)}


def _sizes(config: PreTrainedConfig, pattern: str) -> dict[str, int]:
    numbers = {name: value for name, value in vars(config).items() if type(value) is int}
    return {name: value for name, value in numbers.items() if re.fullmatch(pattern, name)}


def _new_widths(config: PreTrainedConfig) -> Iterator[tuple[int, int]]:
    """Two heads of the usual size remain, since rotary settings depend on that size."""
    for part in parts(config).values():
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
        for name, size in _sizes(
            config, r".*(size|dim|d_model|n_embd|width|channels|upsample_groups)"
        ).items():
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
    changes |= {name: _shrunk(part, cut, widths, tokens) for name, part in parts(config).items()}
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
    for name, state in model.state_dict().items():
        if re.search(r"codebook\.embed(_sum)?$", name):  # all codes of a quantizer start as 0
            state.normal_()
    return model
