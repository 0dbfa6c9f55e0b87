"""The NMS, RoI align and deformable convolutions of `mmcv._ext`, on torchvision."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops.compat._shared.buffers import accumulate, fill
from gatherops.compat._shared.gradients import gradients_of
from gatherops.compat._shared.images import deform_conv, torchvision_ops

__all__ = [
    "deform_conv_backward_input",
    "deform_conv_backward_parameters",
    "deform_conv_forward",
    "modulated_deform_conv_backward",
    "modulated_deform_conv_forward",
    "nms",
    "roi_align_backward",
    "roi_align_forward",
]

_MEAN = 1


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    """Return the kept rows, best first. `offset` is added to each width and height."""
    dtype = torch.promote_types(boxes.dtype, torch.float32)
    corners = boxes.to(dtype) + boxes.new_tensor([0, 0, offset, offset])
    kept: Tensor = torchvision_ops().nms(corners, scores.to(dtype), iou_threshold)
    return kept


def _roi_align(
    input: Tensor,
    rois: Tensor,
    *,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> Tensor:
    if pool_mode != _MEAN:
        raise NotImplementedError("roi_align: pool_mode 'max' needs a compiled mmcv; 'avg' works")
    settings = (aligned_height, aligned_width), spatial_scale, sampling_ratio, aligned
    output: Tensor = torchvision_ops().roi_align(input, rois.to(input.dtype), *settings)
    return output


def roi_align_forward(
    input: Tensor, rois: Tensor, output: Tensor, argmax_y: Tensor, argmax_x: Tensor, **settings: Any
) -> None:
    """The mean of each bin's samples."""
    fill((output, _roi_align(input.detach(), rois.detach(), **settings)))


def roi_align_backward(
    grad: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    **settings: Any,
) -> None:
    """Add the input's gradient. The operator is linear, so any input gives it."""
    function = functools.partial(_roi_align, rois=rois.detach(), **settings)
    accumulate(grad_input, *gradients_of(function, [grad_input], grad))


def _window(settings: dict[str, Any], *prefixes: str, axes: Sequence[str]) -> list[list[int]]:
    return [[settings[prefix + axis] for axis in axes] for prefix in prefixes]


def _plain(input: Tensor, offset: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    window = _window(settings, "d", "pad", "dilation", axes="HW")
    return deform_conv(input, offset, weight, None, None, window)


def _modulated(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, **settings: Any
) -> Tensor:
    window = _window(settings, "stride_", "pad_", "dilation_", axes="hw")
    return deform_conv(input, offset, weight, mask, None, window)


@torch.no_grad()
def deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    output: Tensor,
    columns: Tensor,
    ones: Tensor,
    **settings: Any,
) -> None:
    """`columns` and `ones` are the original's scratch memory."""
    fill((output, _plain(input, offset, weight, **settings)))


def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **settings: Any,
) -> None:
    """The gradients of the input and the offsets."""
    function = functools.partial(_plain, weight=weight.detach(), **settings)
    gradients = gradients_of(function, [input, offset], grad)
    fill(*zip((grad_input, grad_offset), gradients, strict=True))


def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    *,
    scale: float,
    **settings: Any,
) -> None:
    """Add the weight's gradient. The operator is linear in it, so any weight gives that."""
    function = functools.partial(_plain, input.detach(), offset.detach(), **settings)
    accumulate(grad_weight, scale * gradients_of(function, [grad_weight], grad)[0])


@torch.no_grad()
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    *,
    with_bias: bool,
    **settings: Any,
) -> None:
    """The same, with a factor for each sample."""
    result = _modulated(input, weight, offset, mask, **settings)
    fill((output, result + bias[:, None, None] if with_bias else result))


def modulated_deform_conv_backward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    columns: Tensor,
    grad_input: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor,
    grad_offset: Tensor,
    grad_mask: Tensor,
    grad: Tensor,
    *,
    with_bias: bool,
    **settings: Any,
) -> None:
    """All five gradients."""
    function = functools.partial(_modulated, **settings)
    gradients = gradients_of(function, [input, weight, offset, mask], grad)
    pairs = list(zip((grad_input, grad_weight, grad_offset, grad_mask), gradients, strict=True))
    fill(*pairs, *[(grad_bias, grad.sum((0, 2, 3)))] * with_bias)
