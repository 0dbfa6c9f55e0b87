"""The two deformable attention functions of `mmcv.ops.multi_scale_deform_attn`."""

from torch import Tensor

from gatherops._deform_attn import deform_attn

__all__ = ["MultiScaleDeformableAttnFunction", "multi_scale_deformable_attn_pytorch"]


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
            sampling_locations,
            attention_weights,
            level_start_index=value_level_start_index,
        )


def multi_scale_deformable_attn_pytorch(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
) -> Tensor:
    """Return the output, `[B, Q, M * D]`. Differentiable."""
    return deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)
