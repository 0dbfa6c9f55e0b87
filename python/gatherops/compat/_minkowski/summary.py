"""MinkowskiEngine's `summary` and `gradcheck`."""

from typing import Any

import torch
from torch import nn

__all__ = ["gradcheck", "summary"]


def summary(model: nn.Module, summary_input: Any) -> tuple[int, int]:
    """Print each layer's output shape. Returns the numbers of all and of trainable parameters."""

    def describe(layer: nn.Module, _: Any, output: Any) -> None:
        count = sum(parameter.numel() for parameter in layer.parameters(recurse=False))
        shape = list(getattr(output, "shape", ()))
        print(f"{type(layer).__name__:40} {shape!s:20} {count:12,}")

    hooks = [layer.register_forward_hook(describe) for layer in model.modules()]
    try:
        model(summary_input)
    finally:
        for hook in hooks:
            hook.remove()
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(x.numel() for x in model.parameters() if x.requires_grad)
    print(f"{total:,} parameters, of which {trainable:,} are trainable")
    return total, trainable


def gradcheck(func: Any, inputs: Any, *, check_sparse_nnz: bool = False, **settings: Any) -> bool:
    """That of torch, for an autograd function."""
    return torch.autograd.gradcheck(func.apply, inputs, **settings)
