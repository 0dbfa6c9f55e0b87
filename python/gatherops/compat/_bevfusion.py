"""gatherops in place of the `voxel_layer` of mmdetection3d's BEVFusion. Cells are (x, y, z)."""

from collections.abc import Sequence

from torch import Tensor

from gatherops.compat._shared import voxel_grids
from gatherops.compat._shared.buffers import fill
from gatherops.compat._shared.voxel_grids import (
    dynamic_point_to_voxel_backward,
    dynamic_point_to_voxel_forward,
)

__all__ = [
    "dynamic_point_to_voxel_backward",
    "dynamic_point_to_voxel_forward",
    "dynamic_voxelize",
    "hard_voxelize",
]
SERVES_ANY_NAME = True


def hard_voxelize(
    points: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> int:
    """Return the number of voxels, which come in the order in which they are first seen."""
    grid = voxel_grids.grid_of("hard_voxelize", voxel_size, coors_range, NDim)
    found = voxel_grids.voxelize(points, grid, max_points, max_voxels)
    return voxel_grids.fill_starts(found, voxels, coors, num_points_per_voxel)


def dynamic_voxelize(
    points: Tensor,
    coors: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    NDim: int = 3,
) -> None:
    """Each point's cell."""
    grid = voxel_grids.grid_of("dynamic_voxelize", voxel_size, coors_range, NDim)
    fill((coors, voxel_grids.cell_of_each(points, grid)))
