"""The voxelization of `mmcv._ext`. Cells are (z, y, x)."""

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
    "dynamic_voxelize_forward",
    "hard_voxelize_forward",
]


def hard_voxelize_forward(
    points: Tensor,
    voxel_size: Tensor,
    coors_range: Tensor,
    voxels: Tensor,
    coors: Tensor,
    num_points_per_voxel: Tensor,
    voxel_num: Tensor,
    max_points: int,
    max_voxels: int,
    NDim: int = 3,
    deterministic: bool = True,
) -> None:
    """The voxels come in the order in which they are first seen."""
    grid = voxel_grids.grid_of("hard_voxelize_forward", voxel_size, coors_range, NDim)
    found = voxel_grids.voxelize(points, grid, max_points, max_voxels)
    found = found._replace(coords=found.coords.flip(1))
    voxel_num.fill_(voxel_grids.fill_starts(found, voxels, coors, num_points_per_voxel))


def dynamic_voxelize_forward(
    points: Tensor, voxel_size: Tensor, coors_range: Tensor, coors: Tensor, NDim: int = 3
) -> None:
    """Each point's cell."""
    grid = voxel_grids.grid_of("dynamic_voxelize_forward", voxel_size, coors_range, NDim)
    fill((coors, voxel_grids.cell_of_each(points, grid).flip(1)))
