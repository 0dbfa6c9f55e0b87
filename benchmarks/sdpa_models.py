"""Benchmark cases for models of other libraries that call SDPA, patched beside stock."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.models import beside_stock
from gatherops._cli.bench.case import Call, Case, Work
from gatherops._cli.bench.sizes import sized


def _inferring(stock: nn.Module, *inputs: Any) -> Work:
    def bind(model: nn.Module) -> Call:
        @torch.inference_mode()
        def call() -> list[Tensor]:
            output = model(*inputs)
            return [getattr(output, "sample", output)]

        return call

    return beside_stock(stock.eval(), bind)


def _vision_transformer(side: int) -> Work:
    import timm

    side = sized(side, 192)
    model = timm.create_model("vit_small_patch16_224", img_size=side, depth=sized(12, 1))
    return _inferring(model, torch.randn(1, 3, side, side))


def _unet() -> Work:
    import diffusers

    model = diffusers.UNet2DConditionModel(
        block_out_channels=(160, 320),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        layers_per_block=1,
        attention_head_dim=4,
    )
    side = sized(64, 12)
    return _inferring(model, torch.randn(1, 4, side, side), 10, torch.randn(1, 77, 1280))


def _encoder(batch: int, tokens: int) -> Work:
    layer = nn.TransformerEncoderLayer(256, 8, 1024, batch_first=True)
    return _inferring(
        nn.TransformerEncoder(layer, sized(6, 1)), torch.randn(batch, sized(tokens, 128), 256)
    )


def cases() -> Iterator[Case]:
    """Inference in float32, with seeded weights."""
    builds: dict[str, Callable[[], Work]] = {
        "timm-vit-small-224": partial(_vision_transformer, 224),
        "timm-vit-small-512": partial(_vision_transformer, 512),
        "diffusers-unet-64": _unet,
        "torch-encoder-8x128": partial(_encoder, 8, 128),
        "torch-encoder-1x1024": partial(_encoder, 1, 1024),
    }
    for name, build in builds.items():
        yield Case(f"sdpa_model/{name}", build, by_default=False)
