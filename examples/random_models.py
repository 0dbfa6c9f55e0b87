"""Full-size models with seeded random weights, for when no checkpoint can be downloaded."""

from typing import Any

import torch
import transformers
from torch import nn


def deformable_detr(layers: int = 6, queries: int = 300) -> Any:
    """With a ResNet-50, by default at full size."""
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(out_indices=[2, 3, 4])
    config = transformers.DeformableDetrConfig(
        backbone_config=backbone,
        num_labels=91,
        encoder_layers=layers,
        decoder_layers=layers,
        num_queries=queries,
    )
    model = transformers.DeformableDetrForObjectDetection(config)
    for name, parameter in model.named_parameters():
        # These start at zero, which would have every query sample one fixed pattern.
        if name.endswith(("sampling_offsets.weight", "attention_weights.weight")):
            nn.init.normal_(parameter, std=0.05)
    return model.eval()


def smollm2(vocab_size: int = 49152, layers: int = 30) -> Any:
    """The shape of SmolLM2-135M."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        num_attention_heads=9, num_key_value_heads=3, vocab_size=vocab_size, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()
