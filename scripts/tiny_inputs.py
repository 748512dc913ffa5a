"""Guesses what a tiny model takes, from the names of `forward`'s parameters and from its config."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from scripts.tiny_models import WIDTH, parts

Inputs = dict[str, Any]

BATCH, LENGTH = 2, 20


def _noise(*shape: int) -> torch.Tensor:
    return torch.randn(BATCH, *shape)


def _ones(*shape: int) -> torch.Tensor:
    return torch.ones(BATCH, *shape, dtype=torch.long)


def _words(*shape: int) -> torch.Tensor:
    return torch.randint(4, 24, shape)


def _padded(length: int, kept: int) -> torch.Tensor:
    """The sweep pads only `attention_mask`, so other masks come with their first row padded."""
    return (torch.arange(length) < torch.tensor([[kept], [length]])).long()


def _size(config: PreTrainedConfig, pattern: str) -> int:
    return _found(getattr(config, "vision_config", None) or config, pattern)[0]


def _image(config: PreTrainedConfig, *frames: int) -> torch.Tensor:
    return _noise(*frames, 3, *[_size(config, "image_size")] * 2)


def _patches(config: PreTrainedConfig, count: int) -> torch.Tensor:
    return _noise(count, 3 * _size(config, "patch_size") ** 2)


def _series(config: PreTrainedConfig) -> Inputs:
    past = config.context_length + max(config.lags_sequence)
    return {
        "past_values": _noise(past),
        "past_time_features": _noise(past, 1),
        "past_observed_mask": _ones(past),
        "future_values": _noise(config.prediction_length),
        "future_time_features": _noise(config.prediction_length, 1),
    }


# By a parameter of `forward` that gives the layout away. They add to the prompt, or replace parts.
LAYOUTS: dict[str, Callable[[Any], Inputs]] = {
    "aspect_ratio_ids": lambda config: {
        "pixel_values": _image(config, 1, 4),
        "aspect_ratio_ids": _ones(1),
        "aspect_ratio_mask": _padded(4, 2)[:, None],
    },
    "audio_mel": lambda config: {
        "audio_mel": _noise(200, config.input_feat_size),
        "audio_mel_mask": _padded(200, 150) == 0,
    },
    "context": lambda config: {
        "context": _noise(LENGTH, config.hidden_size),
        "attention_mask": _ones(LENGTH),
    },
    "context_hidden_states": lambda config: {
        "noise_embeds": _noise(config.block_size, config.hidden_size),
        "context_hidden_states": _noise(LENGTH, len(config.target_layer_ids) * config.hidden_size),
        "attention_mask": _ones(LENGTH + config.block_size),
    },
    "feature_lens": lambda config: {
        "input_features": torch.randn(config.num_mel_bins, 380),
        "feature_lens": torch.tensor([260, 120]),
        "aftercnn_lens": torch.tensor([130, 60]),
    },
    "flattened_patches": lambda config: {
        "flattened_patches": torch.cat(
            [_words(BATCH, LENGTH, 2), _noise(LENGTH, _size(config, "patch_embed_hidden_size"))], -1
        ),
        "attention_mask": _ones(LENGTH),
    },
    "image_attention_mask": lambda config: {
        "pixel_values": _image(config, 2),
        "image_attention_mask": torch.randint(2, (BATCH, LENGTH, 2)),
    },
    "image_embeds_position_mask": lambda config: {
        "pixel_values": _image(config),
        "image_embeds_position_mask": _ones(LENGTH) * (torch.arange(LENGTH) // 4 == 2),
    },
    "input_points": lambda config: {
        "pixel_values": _image(config),
        "input_points": 64 * torch.rand(BATCH, 1, 3, 2),
    },
    "inputs": lambda config: {
        "inputs": _noise(LENGTH, config.d_model),
        "attention_mask": _ones(LENGTH),
    },
    "last_hidden_state": lambda config: {"last_hidden_state": _noise(LENGTH, config.input_size)},
    "latents": lambda config: {"latents": _noise(config.hidden_size, LENGTH)},
    "merge_sizes": lambda config: {
        "pixel_values": _patches(config, 16).flatten(0, 1),
        "grid_thw": torch.tensor([[1, 4, 4]] * BATCH),
        "merge_sizes": _ones(),
    },
    "noise": lambda config: {
        "pixel_values": _image(config.vlm_config, 1),
        "pixel_attention_mask": _ones(1).bool(),
        "input_ids": _words(BATCH, LENGTH).index_fill(
            1, torch.arange(16), config.vlm_config.image_token_index
        ),
        "state": _noise(getattr(config, "max_state_dim", 1)),
        "noise": _noise(config.chunk_size, config.max_action_dim),
        "timestep": torch.rand(BATCH),
    },
    "num_delay_tokens": lambda config: {
        "input_features": _noise(
            config.audio_config.num_mel_bins, LENGTH * config.audio_length_per_tok
        )
    },
    "past_time_features": _series,
    "pixel_position_ids": lambda config: {
        "pixel_values": _patches(config, 36),
        "pixel_position_ids": torch.cartesian_prod(*[torch.arange(6)] * 2).where(
            _padded(36, 18)[..., None] == 1, -1
        ),
    },
    "prompt_masks": lambda config: dict.fromkeys(
        ("pixel_values", "prompt_pixel_values", "prompt_masks"),
        _noise(3, config.image_size[0] // 2, config.image_size[1]),
    ),
    "query_embeds": lambda config: {
        "query_embeds": _noise(LENGTH, config.hidden_size),
        "attention_mask": _ones(LENGTH),
        "encoder_hidden_states": _noise(12, config.encoder_hidden_size),
        "encoder_attention_mask": _padded(12, 8),
    },
    "reference_mel": lambda config: {
        "code": _words(1, LENGTH),
        "conditioning": torch.randn(1, config.dit_config.enc_emb_dim),
        "reference_mel": torch.randn(1, LENGTH, config.dit_config.mel_dim),
        "num_steps": 2,
    },
    "spatial_shapes": lambda config: {
        "pixel_values": _patches(config, 16),
        "pixel_attention_mask": _padded(16, 12),
        "spatial_shapes": torch.tensor([[3, 4], [4, 4]]),
    },
    "target_sizes": lambda config: {
        "pixel_values": torch.randn(1, 3, config.patch_size, 128 * config.patch_size),
        "target_sizes": torch.tensor([[8, 8]] * BATCH),
    },
    "task_inputs": lambda config: {
        "pixel_values": _noise(3, 64, 64),
        "task_inputs": _words(BATCH, config.task_seq_len),
    },
    "vision_pos_encoding": lambda config: {
        "vision_features": _noise(16, config.hidden_size),
        "vision_pos_encoding": _noise(16, config.hidden_size),
        "text_features": _noise(12, config.hidden_size),
        "text_mask": _padded(12, 8).bool(),
        "spatial_shapes": torch.tensor([[4, 4]]),
    },
    "visual_feats": lambda config: {
        "visual_feats": _noise(12, config.visual_feat_dim),
        "visual_pos": _noise(12, config.visual_pos_dim),
        "visual_attention_mask": _padded(12, 8),
    },
}


def guessed(model: PreTrainedModel) -> Iterator[Inputs]:
    """Unpadded batches, those with the most kinds of input first."""
    takes = set(inspect.signature(model.forward).parameters)
    words = _words(BATCH, LENGTH)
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
    for name in sorted(takes & LAYOUTS.keys()):
        with suppress(AttributeError, IndexError):  # another model's parameter of that name
            given = LAYOUTS[name](model.config)
            if not (text and "attention_mask" in given):  # that mask would not be the prompt's
                yield text | decoder | {key: given[key] for key in given if key in takes}
    for media in _media(model.config, takes):
        if text and hasattr(model, "get_image_features"):
            with suppress(Exception):
                yield _with_image_tokens(model, media, words, takes) | decoder
        yield text | media | decoder
        if text and "attention_mask" in media:
            yield media | decoder
    yield text | decoder
    for count in _found(model.config, "num_codebooks|num_channels") if decoder else ():
        yield text | {"decoder_input_ids": _words(BATCH * count, 7)}
        yield text | {"decoder_input_ids": _words(BATCH, 7, count)}
    for width in _found(model.config, WIDTH, 64):
        if "encoder_hidden_states" in takes:
            yield text | {"encoder_hidden_states": _noise(12, width)}
        if first := next(
            iter(sorted(takes & {"inputs_embeds", "hidden_states", "query_embeds"})), None
        ):
            mask = {"attention_mask": torch.ones_like(words)} if "attention_mask" in takes else {}
            yield {first: _noise(LENGTH, width)} | mask


def _found(config: PreTrainedConfig, pattern: str, *defaults: int) -> list[int]:
    """The values of the sizes of that name, in the config and in its parts."""
    values = [
        value[0] if isinstance(value, list | tuple) and value else value
        for name, value in vars(config).items()
        if re.fullmatch(pattern, name)
    ]
    values += [value for part in parts(config).values() for value in _found(part, pattern)]
    return list(dict.fromkeys(value for value in [*values, *defaults] if type(value) is int))


def _media(config: PreTrainedConfig, takes: set[str]) -> Iterator[Inputs]:
    """Images, videos, sound and time series, in the layouts that models are known to take."""

    def masked(name: str, *shape: int, length: int) -> Inputs:
        masks = takes & {"attention_mask", f"{name}_mask"}
        ones = dict.fromkeys(masks, _ones(length))
        return {name: _noise(*shape)} | ones

    vision = getattr(config, "vision_config", None) or config
    channels = _found(vision, "num_channels|in_channels", 3)[0]
    patch = _found(vision, "patch_size", 16)[0]
    for grid in takes & {"image_grid_thw", "grid_thw"}:
        name = "pixel_values" if "pixel_values" in takes else "hidden_states"
        frames = _found(vision, "temporal_patch_size|patch_temporal", 1)[0]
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
                yield {name: _noise(*frames, channels, side, side)} | sizes
        if isinstance(oblong := getattr(vision, "image_size", None), list | tuple):
            yield {name: _noise(channels, *oblong)}
            yield {name: _patches(vision, oblong[0] * oblong[1] // patch**2)}
    if "input_values" in takes:
        for frames in _found(config, "max_length"):  # a spectrogram
            yield {"input_values": _noise(frames, *_found(config, "num_mel_bins")[:1])}
        yield masked("input_values", 4000, length=4000)
        yield {"input_values": _noise(1, 4000)}
        yield {"input_values": _noise(1, 19200)}
        yield masked("input_values", 19200, length=19200)
    for name in sorted(takes & {"input_features", "input_values"}):
        for bins in _found(
            config, ".*mel_bins|.*input_dim|input_feat.*|feature_size", 80, 320, 560
        ):
            yield masked(name, 64, bins, length=64)
            for frames in (64, 2 * _found(config, "max_source_positions", 50)[0]):
                yield masked(name, bins, frames, length=frames)
                yield {name: _noise(bins, frames)}
            yield {name: _noise(1, 64, bins)}
    if "past_values" in takes:
        length = _found(config, "context_length", 64)[0]
        yield {"past_values": _noise(length, _found(config, "num_input_ch.*", 1)[0])}
        yield {"past_values": _noise(min(length, 256))}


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
