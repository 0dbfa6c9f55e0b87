"""gatherops in place of Deformable DETR's extension. `im2col_step` is accepted and ignored."""

from torch import Tensor

from gatherops._ops.deform_attn import plain
from gatherops._ops.deform_attn.args import DeformBackwardArgs
from gatherops._torch import checks

__all__ = ["ms_deform_attn_backward", "ms_deform_attn_forward"]


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int,
) -> Tensor:
    """Return the output, `[B, Q, M * D]`."""
    return plain.deform_attn(
        value, spatial_shapes, sampling_loc, attn_weight, level_start_index=level_start_index
    )


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int,
) -> list[Tensor]:
    """Return the gradients of the value, the locations and the weights."""
    tensors = {"sampling_loc": sampling_loc, "attn_weight": attn_weight, "grad_output": grad_output}
    checks.require_tensors("ms_deform_attn_backward", value=value, **tensors)
    # The forward pass may have had mixed dtypes under autocast, which is off by now.
    locations, weights = plain.widen_to_fit(value, sampling_loc, attn_weight)
    args = plain.args_of(value, spatial_shapes, locations, weights, level_start_index)
    return list(plain.backward_op(DeformBackwardArgs(grad_output, (True, True, True), args)))
