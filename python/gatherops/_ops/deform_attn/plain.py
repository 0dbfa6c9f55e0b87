"""Multi-scale deformable attention: the function, and the torch ops behind it."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gatherops._ops.deform_attn.args import DeformArgs, DeformBackwardArgs, levels_of
from gatherops._ops.deform_attn.formula import formula
from gatherops._torch import checks, onnx_target
from gatherops._torch.op import Op
from gatherops._torch.tensors import by_name, new_gradients, wanted_among

_NAME = "deform_attn"
_DIFFERENTIABLE = "value", "sampling_locations", "attention_weights"
_NARROW = (torch.float16, torch.bfloat16, torch.float32)


def deform_attn(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    sampling_locations: Tensor,
    attention_weights: Tensor,
    *,
    level_start_index: Tensor | Sequence[int] | None = None,
    points_per_level: Sequence[int] | None = None,
    mode: Literal["bilinear", "discrete"] = "bilinear",
) -> Tensor:
    """Sum, for each query and head, weighted samples of multi-scale feature maps.

    Differentiable once in `value`, `sampling_locations` and `attention_weights`. A corner outside
    its map, or a point whose location is not finite, adds exactly zero to the output and to every
    gradient.

    Args:
        value: `[B, S, M, D]`: the pixels of all levels, row by row, for M heads of D channels.
        spatial_shapes: L pairs `(H, W)`, as a list or an int32 or int64 tensor.
        sampling_locations: `[B, Q, M, L, P, 2]`: `(x, y)`, with the map spanning 0 to 1. Of
            `value`'s dtype, or float32 beside 16-bit values, which is far more accurate.
        attention_weights: `[B, Q, M, L, P]`, used as given. Dtype as for the locations.
        level_start_index: Each level's first pixel. By default the levels lie one after another
            and must fill S exactly.
        points_per_level: L counts. With them the locations are `[B, Q, M, sum, 2]` and the
            weights `[B, Q, M, sum]`.
        mode: "bilinear" interpolates around pixel `x * W - 0.5`. "discrete" reads pixel
            `clamp(trunc(x * W + 0.5))` and has a zero location gradient.

    Returns:
        `[B, Q, M * D]`, of `value`'s dtype, under autocast too.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument.
    """
    args = args_of(
        value,
        spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index,
        points_per_level,
        mode,
    )
    return run(args)


def run(args: DeformArgs) -> Tensor:
    """Call the op; or in an ONNX graph that cannot hold it, the formula."""
    if not onnx_target.takes_deform_attn(args.value, args.levels.points_per_level, args.discrete):
        return formula(args)
    return forward_op(args)


def args_of(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    level_start_index: Tensor | Sequence[int] | None = None,
    points_per_level: Sequence[int] | None = None,
    mode: str = "bilinear",
) -> DeformArgs:
    """From the public arguments."""
    checks.require_tensors(
        _NAME, value=value, sampling_locations=locations, attention_weights=weights
    )
    if mode not in ("bilinear", "discrete"):
        raise ValueError(f"{_NAME}: mode must be 'bilinear' or 'discrete', got {mode!r}")
    levels = levels_of(_NAME, spatial_shapes, level_start_index, points_per_level)
    return DeformArgs(value, locations, weights, levels, mode == "discrete")


def _new_output(args: DeformArgs) -> Tensor:
    value, locations = args.value, args.sampling_locations
    if value.dim() != 4 or locations.dim() < 5:
        raise ValueError(
            f"{_NAME}: value must have shape [B, S, M, D] and sampling_locations "
            f"[B, Q, M, L, P, 2] or [B, Q, M, sum, 2], got {list(value.shape)} and "
            f"{list(locations.shape)}"
        )
    batch, _, heads, channels = value.shape
    return value.new_empty((batch, locations.shape[1], heads * channels))


def _new_gradients(args: DeformBackwardArgs) -> tuple[Tensor, ...]:
    return new_gradients([getattr(args.forward, name) for name in _DIFFERENTIABLE], args.wanted)


def _differentiate(
    args: DeformArgs, needs: Collection[str], _: Any, grad_output: Tensor
) -> dict[str, Tensor | None]:
    wanted = wanted_among(_DIFFERENTIABLE, needs)
    return by_name(_DIFFERENTIABLE, backward_op(DeformBackwardArgs(grad_output, wanted, args)))


def _flops(args: DeformArgs) -> Any:
    return 2 * (1 if args.discrete else 4) * args.attention_weights.numel() * args.value.shape[-1]


def backward_passes(wanted: Sequence[bool]) -> int:
    """How many forward passes the gradients cost. Those of the points share their dot products."""
    return wanted[0] + any(wanted[1:])


def widen_to_fit(value: Tensor, *points: Tensor) -> list[Tensor]:
    """Widen the locations or weights that are too narrow to go with `value`."""
    wide = torch.float64 if value.dtype == torch.float64 else torch.float32
    return [
        tensor.to(wide) if tensor.dtype != value.dtype and tensor.dtype in _NARROW else tensor
        for tensor in points
    ]


def _autocast(args: DeformArgs) -> DeformArgs:
    """Narrow nothing: sums are in float32 anyway, so a cast would cost time and accuracy."""
    locations, weights = widen_to_fit(args.value, args.sampling_locations, args.attention_weights)
    return args._replace(sampling_locations=locations, attention_weights=weights)


forward_op = Op(_NAME, DeformArgs, _new_output, flops=_flops, autocast=_autocast)
forward_op.define_gradient(_differentiate)
backward_op = Op(
    f"{_NAME}_backward",
    DeformBackwardArgs,
    _new_gradients,
    flops=lambda args: backward_passes(args.wanted) * _flops(args.forward),
)
backward_op.forbid_double_backward(_NAME)
