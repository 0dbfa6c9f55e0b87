"""The two deformable attention functions of `mmcv.ops.multi_scale_deform_attn`."""

import torch
from torch import Tensor

from gatherops._ops.deform_attn.plain import deform_attn

__all__ = ["MultiScaleDeformableAttnFunction", "multi_scale_deformable_attn_pytorch"]


def cast_for_value(value: Tensor, *points: Tensor) -> tuple[Tensor, ...]:
    """Casts as mmcv does, but keeps float32 beside 16 bits, which is far more accurate."""
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (value, *points)):
        return points
    if all(x.dtype == value.dtype for x in points):
        return points
    return tuple(x.to(torch.promote_types(value.dtype, torch.float32)) for x in points)


class MultiScaleDeformableAttnFunction:
    """Called like mmcv's autograd function."""

    @staticmethod
    def apply(
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int | Tensor,
    ) -> Tensor:
        """Return the output, `[B, Q, M * D]`. Differentiable; `im2col_step` is ignored."""
        return deform_attn(
            value,
            value_spatial_shapes,
            *cast_for_value(value, sampling_locations, attention_weights),
            level_start_index=value_level_start_index,
        )


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return the output, `[B, Q, M * D]`. Differentiable."""
    points = cast_for_value(value, sampling_locations, attention_weights)
    return deform_attn(value, value_spatial_shapes, *points)
