"""Operators on images, which torchvision has."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def torchvision_ops() -> Any:
    """Imported when first needed, as gatherops does not depend on it."""
    return importlib.import_module("torchvision.ops")


def _without_gradient_at_border(
    offset: Tensor, kernel: Sequence[int], window: Sequence[Sequence[int]]
) -> Tensor:
    """A sample at exactly -1 is zero. torchvision gives its offsets a gradient, and mmcv none."""
    by_tap = offset.unflatten(1, (-1, *kernel, 2))  # [B, groups, kH, kW, (dy, dx), H, W]
    is_inside = []
    for axis, (stride, padding, dilation) in enumerate(zip(*window, strict=True)):
        taps = torch.arange(kernel[axis], device=offset.device) * dilation - padding
        outputs = torch.arange(offset.shape[2 + axis], device=offset.device) * stride
        regular = taps.view(-1, *[1] * (3 - axis)) + outputs.view(-1, *[1] * (1 - axis))
        is_inside.append(regular + by_tap[:, :, :, :, axis] > -1)
    moves = (is_inside[0] & is_inside[1]).unsqueeze(4)
    return torch.where(moves, by_tap, by_tap.detach()).flatten(1, 4)


def deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    window: Sequence[Sequence[int]],
) -> Tensor:
    """The window is the stride, the padding and the dilation, each (H, W). Differentiable."""
    if offset.requires_grad and torch.is_grad_enabled():
        offset = _without_gradient_at_border(offset, weight.shape[2:], window)
    output: Tensor = torchvision_ops().deform_conv2d(input, offset, weight, bias, *window, mask)
    return output
