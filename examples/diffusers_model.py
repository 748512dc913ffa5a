"""Speeds up a diffusers model without editing it, and shows what served its attention.

python examples/diffusers_model.py --model flux --compile

The models are small and have random weights, so nothing is downloaded. A pipeline from
`DiffusionPipeline.from_pretrained` goes inside the same `with` blocks.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from diffusers import FluxTransformer2DModel, UNet2DConditionModel

import tuner


def unet(**place: Any) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Each block attends to the image, and then to the text."""
    model = UNet2DConditionModel(
        block_out_channels=(64,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        layers_per_block=1,
        cross_attention_dim=32,
        attention_head_dim=1,  # despite its name, the number of heads
    )
    return model, {
        "sample": torch.randn(2, 4, 16, 16, **place),
        "timestep": torch.ones(2, **place),
        "encoder_hidden_states": torch.randn(2, 77, 32, **place),
    }


def flux(**place: Any) -> tuple[torch.nn.Module, dict[str, Any]]:
    """Each block attends to the text and the image together."""
    model = FluxTransformer2DModel(
        num_layers=1,
        num_single_layers=1,
        num_attention_heads=2,
        attention_head_dim=64,
        axes_dims_rope=(16, 24, 24),
        joint_attention_dim=32,
        pooled_projection_dim=32,
    )
    return model, {
        "hidden_states": torch.randn(1, 256, 64, **place),
        "encoder_hidden_states": torch.randn(1, 32, 32, **place),
        "pooled_projections": torch.randn(1, 32, **place),
        "timestep": torch.ones(1, **place),
        "img_ids": torch.rand(256, 3, **place),
        "txt_ids": torch.zeros(32, 3, **place),
    }


MODELS = {"unet": unet, "flux": flux}


@torch.no_grad()
def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", choices=MODELS, default="flux")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--trials", type=int, help="for each shape; by default as --quick")
    options = parser.parse_args(arguments)

    device, dtype = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model, inputs = MODELS[options.model](device=device, dtype=dtype)
    model = model.to(device, dtype).eval()

    with tempfile.TemporaryDirectory() as folder:
        shapes = Path(folder, "shapes.csv")
        with tuner.record(shapes):
            expected = model(**inputs).sample
        tuner.tune(quick=True, workload=shapes, trials=options.trials)

    if options.compile:
        model = torch.compile(model, fullgraph=True)
    with tuner.patch(), tuner.watch() as calls:
        output = model(**inputs).sample
    print(calls)
    print(f"largest difference from PyTorch's attention: {(output - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
