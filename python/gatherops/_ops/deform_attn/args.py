"""The arguments of deformable attention's ops."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gatherops._torch import checks


class Levels(NamedTuple):
    """A table travels as a tensor or as a flat list, as it was given."""

    spatial_shapes: Tensor | None
    level_start_index: Tensor | None
    shape_list: Sequence[int] | None
    start_list: Sequence[int] | None
    points_per_level: Sequence[int] | None


class DeformArgs(NamedTuple):
    value: Tensor
    sampling_locations: Tensor
    attention_weights: Tensor
    levels: Levels
    discrete: bool


class FusedArgs(NamedTuple):
    value: Tensor
    reference_points: Tensor
    offsets: Tensor
    logits: Tensor
    levels: Levels
    box_scale: float


class DeformBackwardArgs(NamedTuple):
    grad_output: Tensor
    wanted: Sequence[bool]
    forward: DeformArgs


class FusedBackwardArgs(NamedTuple):
    grad_output: Tensor
    wanted: Sequence[bool]
    forward: FusedArgs


def levels_of(
    op_name: str,
    spatial_shapes: Tensor | Sequence[Sequence[int]],
    level_start_index: Tensor | Sequence[int] | None,
    points_per_level: Sequence[int] | None,
) -> Levels:
    """From the public arguments."""
    shapes, shape_list, starts, start_list = None, None, None, None
    if isinstance(spatial_shapes, Tensor):
        shapes = spatial_shapes
    else:
        shape_list = _flatten_pairs(op_name, spatial_shapes)
    if level_start_index is None or isinstance(level_start_index, Tensor):
        starts = level_start_index
    else:
        start_list = checks.int_list(op_name, "level_start_index", level_start_index)
    if points_per_level is not None:
        points_per_level = checks.int_list(op_name, "points_per_level", points_per_level)
    return Levels(shapes, starts, shape_list, start_list, points_per_level)


def _flatten_pairs(op_name: str, pairs: Sequence[Sequence[int]]) -> list[int]:
    try:
        sides = [side for height, width in pairs for side in (height, width)]
    except (TypeError, ValueError):
        raise ValueError(f"{op_name}: spatial_shapes must be (H, W) pairs, got {pairs!r}") from None
    return checks.int_list(op_name, "spatial_shapes", sides)
