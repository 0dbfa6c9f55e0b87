"""Compiled extensions write their results into buffers that the caller has made."""

import torch
from torch import Tensor

from gatherops._torch import checks


def require_size(buffer: Tensor, shape: tuple[int, ...] | torch.Size) -> None:
    """The extensions see only a pointer, so any shape with as many elements will do."""
    checks.require_tensors("gatherops.compat", output=buffer)
    if buffer.numel() != torch.Size(shape).numel():
        raise ValueError(
            f"gatherops.compat: an output must have room for exactly {list(shape)}, "
            f"got shape {list(buffer.shape)}"
        )


@torch.no_grad()
def fill(*pairs: tuple[Tensor, Tensor]) -> None:
    """Copy each result into the buffer before it, once all are known to fit."""
    for buffer, result in pairs:
        require_size(buffer, result.shape)
    for buffer, result in pairs:
        buffer.copy_(result.reshape(buffer.shape))


@torch.no_grad()
def accumulate(buffer: Tensor, gradient: Tensor) -> None:
    """Add a gradient to what its buffer holds."""
    require_size(buffer, gradient.shape)
    buffer.add_(gradient.reshape(buffer.shape))
