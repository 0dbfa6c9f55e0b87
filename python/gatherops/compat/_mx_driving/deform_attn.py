"""The deformable attention of `mx_driving`."""

from torch import Tensor

from gatherops._ops.deform_attn.plain import deform_attn
from gatherops.compat.mmcv import cast_for_value

__all__ = [
    "MultiScaleDeformableAttnFunction",
    "multi_scale_deformable_attn",
    "npu_multi_scale_deformable_attn_function",
]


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
        *cast_for_value(value, sampling_locations, attention_weights),
        level_start_index=value_level_start_index,
    )


npu_multi_scale_deformable_attn_function = multi_scale_deformable_attn


class MultiScaleDeformableAttnFunction:
    """Called like the SDK's autograd function."""

    apply = staticmethod(multi_scale_deformable_attn)
