"""The voxelization and the scatters of `mx_driving`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatherops._torch import checks
from gatherops.compat._shared import bev_pool as bev
from gatherops.compat._shared import voxel_grids
from gatherops.compat._torch_scatter import by_index as torch_scatter

__all__ = [
    "Voxelization",
    "bev_pool",
    "dynamic_scatter",
    "npu_dynamic_scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "voxelization",
]

_NO_LIMIT = -1


def voxelization(
    points: Tensor,
    voxel_size: Sequence[float],
    coors_range: Sequence[float],
    max_points: int = _NO_LIMIT,
    max_voxels: int = _NO_LIMIT,
    deterministic: bool = True,
    layout: str = "XYZ",
) -> Tensor | tuple[int, Tensor, Tensor, Tensor]:
    """The number of voxels, their points, their cells and their counts.

    Without both limits, it is each point's cell, as (z, y, x) in any layout.
    """
    grid = voxel_grids.grid_of("voxelization", voxel_size, coors_range)
    if _NO_LIMIT in (max_points, max_voxels):
        return voxel_grids.cell_of_each(points, grid).flip(1)
    flipped = checks.choice("voxelization", "layout", layout, {"XYZ": [], "ZYX": [1]})
    found = voxel_grids.voxelize(points, grid, max_points, max_voxels)
    return len(found.counts), found.features, found.coords.flip(flipped), found.counts


class Voxelization(torch.nn.Module):
    """`voxelization` as a layer. `max_voxels` may be a pair, for training and for evaluation."""

    def __init__(
        self,
        voxel_size: Sequence[float],
        point_cloud_range: Sequence[float],
        max_num_points: int,
        max_voxels: int | Sequence[int] = 20000,
        deterministic: bool = True,
        layout: str = "XYZ",
    ) -> None:
        super().__init__()
        self.voxel_size, self.point_cloud_range = voxel_size, point_cloud_range
        self.max_num_points, self.deterministic, self.layout = max_num_points, deterministic, layout
        self.max_voxels = tuple(
            max_voxels if isinstance(max_voxels, Sequence) else [max_voxels] * 2
        )

    def forward(self, points: Tensor) -> Tensor | tuple[int, Tensor, Tensor, Tensor]:
        """Voxelize one cloud."""
        limits = self.max_num_points, self.max_voxels[not self.training]
        grid = self.voxel_size, self.point_cloud_range
        return voxelization(points, *grid, *limits, self.deterministic, self.layout)


def dynamic_scatter(
    feats: Tensor, coors: Tensor, reduce_type: str = "max"
) -> tuple[Tensor, Tensor]:
    """Each cell's reduced features, which are differentiable, and the cells, sorted."""
    cells, places = voxel_grids.sorted_cells(coors)
    return voxel_grids.reduce_by_cell(feats, places, len(cells), reduce_type), cells


npu_dynamic_scatter = dynamic_scatter


def bev_pool(feat: Tensor, geom_feat: Tensor, B: int, D: int, H: int, W: int) -> Tensor:
    """`[B, C, D, H, W]`. The columns of `geom_feat` index H, W, D and B. Differentiable."""
    return bev.pool(feat, geom_feat, B, D, H, W).movedim(4, 1).contiguous()


def _copy_of(out: Tensor | None) -> Tensor | None:
    return None if out is None else out.detach().clone()


def scatter_max(
    updates: Tensor, indices: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """That of torch_scatter along the first axis, with int32 places."""
    values, places = torch_scatter.scatter_max(updates, indices, 0, _copy_of(out))
    return values, places.int()


def scatter_mean(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """That of torch_scatter."""
    return torch_scatter.scatter_mean(src, index, dim, _copy_of(out), dim_size)


def scatter_add(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim: int = 0, dim_size: int | None = None
) -> Tensor:
    """That of torch_scatter."""
    return torch_scatter.scatter_sum(src, index, dim, _copy_of(out), dim_size)
