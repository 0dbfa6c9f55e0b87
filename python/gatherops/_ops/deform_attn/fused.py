"""Deformable attention with a layer's softmax and location arithmetic inside."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from gatherops._ops.deform_attn import plain
from gatherops._ops.deform_attn.args import FusedArgs, FusedBackwardArgs, levels_of
from gatherops._ops.deform_attn.formula import unfused
from gatherops._torch import checks, onnx_target
from gatherops._torch.op import Op
from gatherops._torch.tensors import by_name, new_gradients, wanted_among

_NAME = "fused_deform_attn"
_DIFFERENTIABLE = "value", "reference_points", "offsets", "logits"


def fused_deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    reference_points: Tensor,
    offsets: Tensor,
    logits: Tensor,
    *,
    level_start_index: Tensor | Sequence[int] | None = None,
    points_per_level: Sequence[int] | None = None,
    box_scale: float = 0.5,
) -> Tensor:
    """Bilinear `deform_attn` from a layer's raw offsets and logits, in one pass.

    Differentiable once in all four tensors. The last three may have any floating dtype, but float64
    only beside a float64 value; 16-bit ones are widened before any arithmetic.

    Args:
        value: `[B, S, M, D]`, as for `deform_attn`.
        spatial_shapes: L pairs `(H, W)`.
        reference_points: `[B, Q, L or 1, 2]`, for locations of `reference + offset / (W, H)`; or
            `[B, Q, L or 1, 4]` boxes `(x, y, w, h)`, for
            `(x, y) + offset / the level's point count * (w, h) * box_scale`.
        offsets: `[B, Q, M, L, P, 2]`.
        logits: `[B, Q, M, L, P]`. The softmax runs over all of a head's points.
        level_start_index: As for `deform_attn`.
        points_per_level: L counts. With them the offsets are `[B, Q, M, sum, 2]` and the logits
            `[B, Q, M, sum]`.
        box_scale: Used with boxes only.

    Returns:
        `[B, Q, M * D]`, of `value`'s dtype, under autocast too.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument.
    """
    checks.require_tensors(
        _NAME, value=value, reference_points=reference_points, offsets=offsets, logits=logits
    )
    if not isinstance(box_scale, float):
        (box_scale,) = checks.float_list(_NAME, "box_scale", [box_scale], 1)
    levels = levels_of(_NAME, spatial_shapes, level_start_index, points_per_level)
    args = FusedArgs(value, reference_points, offsets, logits, levels, box_scale)
    if onnx_target.current() not in (None, "onnxruntime"):
        return plain.run(unfused(args))
    return forward_op(args)


def _new_output(args: FusedArgs) -> Tensor:
    value, offsets = args.value, args.offsets
    if value.dim() != 4 or offsets.dim() < 5:
        raise ValueError(
            f"{_NAME}: value must have shape [B, S, M, D] and offsets [B, Q, M, L, P, 2] or "
            f"[B, Q, M, sum, 2], got {list(value.shape)} and {list(offsets.shape)}"
        )
    batch, _, heads, channels = value.shape
    return value.new_empty((batch, offsets.shape[1], heads * channels))


def _new_gradients(args: FusedBackwardArgs) -> tuple[Tensor, ...]:
    return new_gradients([getattr(args.forward, name) for name in _DIFFERENTIABLE], args.wanted)


def _differentiate(
    args: FusedArgs, needs: Collection[str], _: Any, grad_output: Tensor
) -> dict[str, Tensor | None]:
    wanted = wanted_among(_DIFFERENTIABLE, needs)
    return by_name(_DIFFERENTIABLE, _backward_op(FusedBackwardArgs(grad_output, wanted, args)))


def _flops(args: FusedArgs) -> Any:
    return 2 * 4 * args.logits.numel() * args.value.shape[-1]


forward_op = Op(_NAME, FusedArgs, _new_output, flops=_flops)
forward_op.define_gradient(_differentiate)
_backward_op = Op(
    f"{_NAME}_backward",
    FusedBackwardArgs,
    _new_gradients,
    flops=lambda args: plain.backward_passes(args.wanted) * _flops(args.forward),
)
_backward_op.forbid_double_backward(_NAME)
