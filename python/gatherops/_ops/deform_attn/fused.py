"""Deformable attention with a layer's softmax and location arithmetic inside."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.deform_attn import plain
from gatherops._ops.deform_attn.formula import unfused
from gatherops._ops.deform_attn.plain import LEVELS_SCHEMA, level_inputs
from gatherops._torch import library, onnx_target

_NAME = "fused_deform_attn"
_INPUTS = (
    "Tensor value, Tensor reference_points, Tensor offsets, Tensor logits, "
    f"{LEVELS_SCHEMA}, float box_scale"
)
_DIFFERENTIABLE, _TENSOR_INPUTS = 4, 6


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
    library.require_tensors(
        _NAME, value=value, reference_points=reference_points, offsets=offsets, logits=logits
    )
    if not isinstance(box_scale, float):
        (box_scale,) = library.float_list(_NAME, "box_scale", [box_scale], 1)
    levels = level_inputs(_NAME, spatial_shapes, level_start_index, points_per_level)
    inputs = (value, reference_points, offsets, logits, *levels, box_scale)
    if onnx_target.current() not in (None, "onnxruntime"):
        return plain.run(*unfused(*inputs))  # type: ignore[arg-type]
    return library.call(forward_op, *inputs)  # type: ignore[no-any-return]


def _new_output(value: Tensor, offsets: Tensor) -> Tensor:
    if value.dim() != 4 or offsets.dim() < 5:
        raise ValueError(
            f"{_NAME}: value must have shape [B, S, M, D] and offsets [B, Q, M, L, P, 2] or "
            f"[B, Q, M, sum, 2], got {list(value.shape)} and {list(offsets.shape)}"
        )
    batch, _, heads, channels = value.shape
    return value.new_empty((batch, offsets.shape[1], heads * channels))


def _forward(*inputs: Any) -> Tensor:
    output = _new_output(inputs[0], inputs[2])
    _C.fused_deform_attn(inputs, output)
    return output


def _forward_fake(*inputs: Any) -> Tensor:
    library.require_one_device(forward_op, inputs, ("spatial_shapes", "level_start_index"))
    return _new_output(inputs[0], inputs[2])


def _new_gradients(_: Tensor, wanted: Sequence[bool], *inputs: Any) -> tuple[Tensor, ...]:
    return library.new_gradients(inputs[:_DIFFERENTIABLE], wanted)


def _backward(grad_output: Tensor, wanted: Sequence[bool], *inputs: Any) -> tuple[Tensor, ...]:
    gradients = _new_gradients(grad_output, wanted, *inputs)
    deterministic = torch.are_deterministic_algorithms_enabled()
    _C.fused_deform_attn_backward(
        inputs, grad_output, library.only_wanted(gradients, wanted), deterministic
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_INPUTS])
    ctx.settings = inputs[_TENSOR_INPUTS:]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:_DIFFERENTIABLE]
    gradients = backward_op(grad_output, wanted, *ctx.saved_tensors, *ctx.settings)
    return library.only_wanted(gradients, wanted)


forward_op = library.define(f"{_NAME}({_INPUTS}) -> Tensor", _forward, _forward_fake)
backward_op = library.define(
    f"{_NAME}_backward(Tensor grad_output, bool[4] wanted, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)
library.define_gradient(forward_op, _differentiate, _save)
library.forbid_double_backward(backward_op, _NAME)
