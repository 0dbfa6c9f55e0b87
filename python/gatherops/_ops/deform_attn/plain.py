"""Multi-scale deformable attention: the function, and the torch ops behind it."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.deform_attn.formula import formula
from gatherops._torch import library, onnx_target

_NAME = "deform_attn"

# A level table travels as a tensor or as a list, as it was given: converting would cost a host sync
# one way and a copy to the device the other.
LEVELS_SCHEMA = (
    "Tensor? spatial_shapes, Tensor? level_start_index, SymInt[]? shape_list, "
    "SymInt[]? start_list, SymInt[]? points_per_level"
)
_INPUTS = (
    "Tensor value, Tensor sampling_locations, Tensor attention_weights, "
    f"{LEVELS_SCHEMA}, bool discrete"
)
_TENSOR_INPUTS = 5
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
    inputs = op_inputs(
        value,
        spatial_shapes,
        sampling_locations,
        attention_weights,
        level_start_index,
        points_per_level,
        mode,
    )
    return run(*inputs)


def run(*inputs: Any) -> Tensor:
    """Call the op; or in an ONNX graph that cannot hold it, the formula."""
    if not onnx_target.takes_deform_attn(inputs[0], *inputs[-2:]):
        return formula(*inputs)
    return library.call(forward_op, *inputs)  # type: ignore[no-any-return]


def op_inputs(
    value: Tensor,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    level_start_index: Tensor | Sequence[int] | None = None,
    points_per_level: Sequence[int] | None = None,
    mode: str = "bilinear",
) -> tuple[Any, ...]:
    """Bring `deform_attn`'s arguments into the order and types of the ops' schema."""
    library.require_tensors(
        _NAME, value=value, sampling_locations=locations, attention_weights=weights
    )
    if mode not in ("bilinear", "discrete"):
        raise ValueError(f"{_NAME}: mode must be 'bilinear' or 'discrete', got {mode!r}")
    levels = level_inputs(_NAME, spatial_shapes, level_start_index, points_per_level)
    return (value, locations, weights, *levels, mode == "discrete")


def level_inputs(
    op_name: str,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    points_per_level: Sequence[int] | None,
) -> tuple[Any, ...]:
    """The level tables, in the order and types of `LEVELS_SCHEMA`."""
    shapes, shape_list, starts, start_list = None, None, None, None
    if isinstance(spatial_shapes, Tensor):
        shapes = spatial_shapes
    else:
        shape_list = _flatten_pairs(op_name, spatial_shapes)
    if level_start_index is None or isinstance(level_start_index, Tensor):
        starts = level_start_index
    else:
        start_list = library.int_list(op_name, "level_start_index", level_start_index)
    if points_per_level is not None:
        points_per_level = library.int_list(op_name, "points_per_level", points_per_level)
    return shapes, starts, shape_list, start_list, points_per_level


def _flatten_pairs(op_name: str, pairs: Sequence[Sequence[int]]) -> list[int]:
    try:
        sides = [side for height, width in pairs for side in (height, width)]
    except (TypeError, ValueError):
        raise ValueError(f"{op_name}: spatial_shapes must be (H, W) pairs, got {pairs!r}") from None
    return library.int_list(op_name, "spatial_shapes", sides)


def _new_output(value: Tensor, locations: Tensor) -> Tensor:
    if value.dim() != 4 or locations.dim() < 5:
        raise ValueError(
            f"{_NAME}: value must have shape [B, S, M, D] and sampling_locations "
            f"[B, Q, M, L, P, 2] or [B, Q, M, sum, 2], got {list(value.shape)} and "
            f"{list(locations.shape)}"
        )
    batch, _, heads, channels = value.shape
    return value.new_empty((batch, locations.shape[1], heads * channels))


def _forward(*inputs: Any) -> Tensor:
    output = _new_output(inputs[0], inputs[1])
    _C.deform_attn(inputs, output)
    return output


def _forward_fake(*inputs: Any) -> Tensor:
    library.require_one_device(forward_op, inputs, ("spatial_shapes", "level_start_index"))
    return _new_output(inputs[0], inputs[1])


def _new_gradients(_: Tensor, wanted: Sequence[bool], *inputs: Any) -> tuple[Tensor, ...]:
    return library.new_gradients(inputs[:3], wanted)


def _backward(grad_output: Tensor, wanted: Sequence[bool], *inputs: Any) -> tuple[Tensor, ...]:
    gradients = _new_gradients(grad_output, wanted, *inputs)
    deterministic = torch.are_deterministic_algorithms_enabled()
    _C.deform_attn_backward(
        inputs, grad_output, library.only_wanted(gradients, wanted), deterministic
    )
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:_TENSOR_INPUTS])
    ctx.settings = inputs[_TENSOR_INPUTS:]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    gradients = backward_op(grad_output, wanted, *ctx.saved_tensors, *ctx.settings)
    return library.only_wanted(gradients, wanted)


def widen_to_fit(value: Tensor, *points: Tensor) -> list[Tensor]:
    """Widen the locations or weights that are too narrow to go with `value`."""
    wide = torch.float64 if value.dtype == torch.float64 else torch.float32
    return [
        tensor.to(wide) if tensor.dtype != value.dtype and tensor.dtype in _NARROW else tensor
        for tensor in points
    ]


def _autocast(value: Tensor, locations: Tensor, weights: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Narrow nothing: sums are in float32 anyway, so a cast would cost time and accuracy."""
    return (value, *widen_to_fit(value, locations, weights), *rest)


forward_op = library.define(f"deform_attn({_INPUTS}) -> Tensor", _forward, _forward_fake)
backward_op = library.define(
    f"deform_attn_backward(Tensor grad_output, bool[3] wanted, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)
library.define_gradient(forward_op, _differentiate, _save)
library.define_autocast(forward_op, _autocast)
library.forbid_double_backward(backward_op, _NAME)
