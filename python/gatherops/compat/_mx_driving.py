"""gatherops in place of the deformable attention of Ascend's DrivingSDK."""

from torch import Tensor

from gatherops._deform_attn import deform_attn

__all__ = ["multi_scale_deformable_attn"]


def multi_scale_deformable_attn(
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return the output, `[B, Q, M * D]`. Differentiable."""
    return deform_attn(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index=value_level_start_index,
    )
