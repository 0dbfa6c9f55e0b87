"""spconv's voxel generators."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops import _library, sparse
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
        name = type(self).__name__
        self._size = _library.float_list(name, "vsize_xyz", vsize_xyz, 3)
        bounds = _library.float_list(name, "coors_range_xyz", coors_range_xyz, 6)
        if not (all(map(math.isfinite, self._size + bounds)) and min(self._size) > 0):
            raise ValueError(
                f"{name}: vsize_xyz must be positive, and like coors_range_xyz finite, "
                f"got {self._size} and {bounds}"
            )
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel
        lows = bounds[:3]
        axes = list(zip(lows, bounds[3:], self._size, strict=True))
        cells = [int((high - low) / size + 0.5) for low, high, size in axes]
        self.grid_size = cells[::-1]
        # spconv tests only a point's cell. A bound a little past the grid leaves just that test.
        self._range = lows + [
            low + (count + 0.25) * size for count, (low, _, size) in zip(cells, axes, strict=True)
        ]

    def _voxelize(self, points: Tensor) -> sparse.Voxels:
        _library.require_tensors(type(self).__name__, points=points)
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
    name = "gather_features_by_pc_voxel_id"
    _library.require_tensors(name, seg_res_features=seg_res_features, pc_voxel_id=pc_voxel_id)
    _library.require_indices(name, pc_voxel_id=pc_voxel_id)
    if seg_res_features.dim() == 0:
        raise ValueError(f"{name}: seg_res_features must have a row for each voxel, got shape []")
    outside = pc_voxel_id[(pc_voxel_id < -1) | (pc_voxel_id >= len(seg_res_features))]
    if len(outside):
        raise ValueError(
            f"{name}: pc_voxel_id must be -1 or one of the {len(seg_res_features)} rows, "
            f"got {int(outside[0])}"
        )
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(seg_res_features.device)]
