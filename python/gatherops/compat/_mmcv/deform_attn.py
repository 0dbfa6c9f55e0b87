"""The deformable attention of `mmcv._ext`."""

import torch
from torch import Tensor

from gatherops._torch import checks
from gatherops.compat._mmcv import ms_deform_attn
from gatherops.compat.mmcv import cast_for_value

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    """Return the output, `[B, Q, M * D]`."""
    locations, weights = cast_for_value(value, sampling_locations, attention_weights)
    tables = value_spatial_shapes, value_level_start_index
    return ms_deform_attn.ms_deform_attn_forward(value, *tables, locations, weights, im2col_step)


def ms_deform_attn_backward(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    grad_sampling_loc: Tensor,
    grad_attn_weight: Tensor,
    im2col_step: int,
) -> None:
    """Fill the three gradients."""
    name = "ms_deform_attn_backward"
    buffers = {
        "grad_value": grad_value,
        "grad_sampling_loc": grad_sampling_loc,
        "grad_attn_weight": grad_attn_weight,
    }
    checks.require_tensors(name, **buffers)
    locations, weights = cast_for_value(value, sampling_locations, attention_weights)
    tables = value_spatial_shapes, value_level_start_index
    with torch.no_grad():
        gradients = ms_deform_attn.ms_deform_attn_backward(
            value, *tables, locations, weights, grad_output, im2col_step
        )
        for (argument, buffer), gradient in zip(buffers.items(), gradients, strict=True):
            if buffer.shape != gradient.shape or not buffer.is_floating_point():
                raise ValueError(
                    f"{name}: {argument} must be floating-point with shape {list(gradient.shape)}, "
                    f"got {buffer.dtype} {list(buffer.shape)}"
                )
        for buffer, gradient in zip(buffers.values(), gradients, strict=True):
            buffer.copy_(gradient)
