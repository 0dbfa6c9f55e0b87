"""Voxelization: the function, and the torch op behind it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops._torch import checks
from gatherops._torch.op import Op

_NAME = "voxelize"


class Voxels(NamedTuple):
    """What `voxelize` returns.

    Attributes:
        features: `[V, F]`: each voxel's mean. With `max_points`, `[V, max_points, F]`: its first
            points, then zeros.
        coords: `[V, 3]` int32: the cells, as (x, y, z), in the order that they were first seen.
        counts: `[V]` int32: how many points `features` holds of each voxel.
        point_to_voxel: `[N]` int64: each point's voxel, or -1 if it has none.
    """

    features: Tensor
    coords: Tensor
    counts: Tensor
    point_to_voxel: Tensor


class VoxelizeArgs(NamedTuple):
    points: Tensor
    voxel_size: Sequence[float]
    point_range: Sequence[float]
    max_points: int | None
    max_voxels: int | None


def voxelize(
    points: Tensor,
    voxel_size: float | Sequence[float],
    point_range: Sequence[float],
    *,
    max_points: int | None = None,
    max_voxels: int | None = None,
) -> Voxels:
    """Group the points of one cloud by cell. The result is the same on every run.

    A point's cell is `floor((p - low) / size)`, in float32 unless the points are float64, on a grid
    of `round((high - low) / size)` cells. A point is dropped if its x, y or z is not finite, or
    lies outside the range or the grid. `features` is differentiable in `points`.

    Args:
        points: `[N, F]`: x, y, z and any other features.
        voxel_size: One number, or (x, y, z).
        point_range: `(x_low, y_low, z_low, x_high, y_high, z_high)`, the upper bounds excluded.
        max_points: Keep each voxel's first points in place of their mean.
        max_voxels: Drop the points of the voxels that are seen after this many.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument.
    """
    checks.require_tensors(_NAME, points=points)
    is_number = not isinstance(voxel_size, Sequence) and getattr(voxel_size, "ndim", 0) == 0
    sizes = checks.float_list(_NAME, "voxel_size", [voxel_size] * 3 if is_number else voxel_size, 3)
    bounds = checks.float_list(_NAME, "point_range", point_range, 6)
    max_points, max_voxels = _limit("max_points", max_points), _limit("max_voxels", max_voxels)
    return Voxels(*_op(VoxelizeArgs(points, sizes, bounds, max_points, max_voxels)))


def _limit(name: str, value: int | None) -> int | None:
    return None if value is None else checks.int_list(_NAME, name, [value])[0]


def _fake(args: VoxelizeArgs) -> tuple[Tensor, ...]:
    points, voxels = args.points, torch.library.get_ctx().new_dynamic_size()
    slots = () if args.max_points is None else (args.max_points,)
    return (
        points.new_empty((voxels, *slots, points.shape[1])),
        points.new_empty((voxels, 3), dtype=torch.int32),
        points.new_empty(voxels, dtype=torch.int32),
        points.new_empty(points.shape[0], dtype=torch.int64),
    )


def _differentiate(
    _: VoxelizeArgs, __: Any, kept: Sequence[Tensor], grad: Tensor, *___: Tensor
) -> dict[str, Tensor | None]:
    counts, voxel = kept
    # A point that went nowhere reads a row of zeros in front, and one too many a slot behind.
    if grad.dim() == 2:
        return {"points": pad(grad / counts[:, None], (0, 0, 1, 0))[voxel + 1]}
    ranked, order = voxel.sort(stable=True)
    rank = torch.arange(voxel.shape[0], device=voxel.device) - torch.searchsorted(ranked, ranked)
    slot = torch.empty_like(rank).scatter(0, order, rank).clamp(max=grad.shape[1])
    return {"points": pad(grad, (0, 0, 0, 1, 1, 0))[voxel + 1, slot]}


_op = Op(_NAME, VoxelizeArgs, _fake)
_op.define_gradient(
    _differentiate, drops=lambda *_: ["points"], keeps=lambda _, results: results[2:]
)
