"""spconv's voxel generators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._spconv import tensorview

__all__ = ["Point2VoxelCPU3d", "PointToVoxel", "gather_features_by_pc_voxel_id"]


class _Generator:
    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        if (len(vsize_xyz), len(coors_range_xyz)) != (3, 6):
            raise ValueError(
                f"{type(self).__name__}: vsize_xyz must hold 3 numbers and coors_range_xyz 6, "
                f"got {vsize_xyz!r} and {coors_range_xyz!r}"
            )
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        self._size = [float(size) for size in vsize_xyz]
        lows = [float(low) for low in coors_range_xyz[:3]]
        axes = list(zip(lows, map(float, coors_range_xyz[3:]), self._size, strict=True))
        cells = [int((high - low) / size + 0.5) for low, high, size in axes]
        self.grid_size = cells[::-1]
        # spconv tests only a point's cell. A bound a little past the grid leaves just that test.
        self._range = lows + [
            low + (count + 0.25) * size for count, (low, _, size) in zip(cells, axes, strict=True)
        ]

    def _voxelize(self, points: Tensor) -> sparse.Voxels:
        if points.shape[1:] != (self.num_point_features,):
            raise ValueError(
                f"{type(self).__name__}: points must have shape [N, {self.num_point_features}], "
                f"got {list(points.shape)}"
            )
        return sparse.voxelize(
            points.detach(),
            self._size,
            self._range,
            max_points=self.max_num_points_per_voxel,
            max_voxels=self.max_num_voxels,
        )


class Point2VoxelCPU3d(_Generator):
    """Voxelizes NumPy points, in loader workers too."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Any, Any, Any]:
        """Return the voxels `[V, max_points, F]`, their (z, y, x) indices and their counts."""
        found = self._voxelize(torch.from_numpy(points.numpy()))
        # NumPy, as torch's threads can hang in a forked process.
        arrays = found.features.numpy(), found.coords.numpy()[:, ::-1].copy(), found.counts.numpy()
        voxels, indices, counts = map(tensorview.from_numpy, arrays)
        return voxels, indices, counts


class PointToVoxel(_Generator):
    """Voxelizes torch points, on their device."""

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
        device: torch.device | str = "cpu",
    ) -> None:
        super().__init__(
            vsize_xyz, coors_range_xyz, num_point_features, max_num_voxels, max_num_points_per_voxel
        )
        self.device = torch.device(device)

    def __call__(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the voxels `[V, max_points, F]`, their (z, y, x) indices and their counts."""
        return self.generate_voxel_with_id(pc, clear_voxels, empty_mean)[:3]

    def generate_voxel_with_id(
        self, pc: Tensor, clear_voxels: bool = True, empty_mean: bool = False
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Also return each point's voxel, or -1. `empty_mean` pads with each voxel's mean."""
        voxels, coords, counts, voxel_of_point = self._voxelize(pc)
        if empty_mean:
            held = counts[:, None, None]
            slots = torch.arange(voxels.shape[1], device=voxels.device)[:, None]
            voxels = torch.where(slots < held, voxels, voxels.sum(1, keepdim=True) / held)
        return voxels, coords.flip(1), counts, voxel_of_point


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Give each point its voxel's row, or `invalid_value` if it has no voxel."""
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(seg_res_features.device)]
