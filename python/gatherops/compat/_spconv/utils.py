"""spconv's voxel generators."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops import sparse
from gatherops._torch import checks
from gatherops.compat._shared import voxel_grids
from gatherops.compat._spconv import tensorview

__all__ = [
    "Point2VoxelCPU1d",
    "Point2VoxelCPU2d",
    "Point2VoxelCPU3d",
    "Point2VoxelCPU4d",
    "Point2VoxelGPU3d",
    "PointToVoxel",
    "gather_features_by_pc_voxel_id",
]


class _Generator:
    _ndim: ClassVar[int | None] = None

    def __init__(
        self,
        vsize_xyz: Sequence[float],
        coors_range_xyz: Sequence[float],
        num_point_features: int,
        max_num_voxels: int,
        max_num_points_per_voxel: int,
    ) -> None:
        name = type(self).__name__
        ndim = self._ndim or checks.converted(name, "vsize_xyz", "hold numbers", len, vsize_xyz)
        if not 1 <= ndim <= 4:
            raise ValueError(f"{name}: vsize_xyz must hold 1 to 4 numbers, got {vsize_xyz!r}")
        self._size, self._range, cells = voxel_grids.grid_of(name, vsize_xyz, coors_range_xyz, ndim)
        self.grid_size = cells[::-1]
        self.num_point_features = num_point_features
        self.max_num_voxels = max_num_voxels
        self.max_num_points_per_voxel = max_num_points_per_voxel

    def _voxelize(self, points: Tensor, empty_mean: bool) -> sparse.Voxels:
        checks.require_tensors(type(self).__name__, points=points)
        if points.shape[1:] != (self.num_point_features,):
            raise ValueError(
                f"{type(self).__name__}: points must have shape [N, {self.num_point_features}], "
                f"got {list(points.shape)}"
            )
        points = points.detach().float() if points.is_floating_point() else points
        limits = {"max_points": self.max_num_points_per_voxel, "max_voxels": self.max_num_voxels}
        if len(self._size) == 3:
            found = sparse.voxelize(points, self._size, self._range, **limits)
        else:
            found = self._voxelize_by_number(points, limits)
        if not empty_mean:
            return found
        voxels, held = found.features, found.counts[:, None, None]
        slots = torch.arange(voxels.shape[1], device=voxels.device)[:, None]
        return found._replace(
            features=torch.where(slots < held, voxels, voxels.sum(1, keepdim=True) / held)
        )

    def _voxelize_by_number(self, points: Tensor, limits: dict[str, int]) -> sparse.Voxels:
        """On other than three axes, numbers the cells, and voxelizes a line of those numbers."""
        ndim = len(self._size)
        if points.shape[1] < ndim:
            raise ValueError(f"{type(self).__name__}: points must have {ndim} features or more")
        grid = voxel_grids.Grid(self._size, self._range, self.grid_size[::-1])
        cells = voxel_grids.cell_of_each(points, grid)
        first_rows, numbers = sparse.unique(pad(cells, (1, 0)))
        line = pad(numbers.masked_fill(cells[:, 0] < 0, -1)[:, None].double(), (0, 2))
        bounds = 0, 0, 0, len(points) + 1, 1, 1
        found = sparse.voxelize(torch.cat([line, points.double()], 1), 1.0, bounds, **limits)
        coords = cells[first_rows[found.coords[:, 0]]]
        return found._replace(features=found.features[..., 3:].float(), coords=coords)


class _ArrayGenerator(_Generator):
    """Voxelizes NumPy points, in loader workers too."""

    def point_to_voxel(self, points: Any, clear_voxels: bool = True) -> tuple[Any, Any, Any]:
        """Return the voxels `[V, max_points, F]`, their (z, y, x) indices and their counts."""
        return self._as_arrays(points, False)

    def point_to_voxel_empty_mean(
        self, points: Any, clear_voxels: bool = True
    ) -> tuple[Any, Any, Any]:
        """The same, with each voxel padded by its mean."""
        return self._as_arrays(points, True)

    def _as_arrays(self, points: Any, empty_mean: bool) -> tuple[Any, Any, Any]:
        # NumPy, as torch's threads can hang in a forked process.
        found = self._voxelize(
            torch.from_numpy(points.numpy().astype("float32", copy=False)), empty_mean
        )
        arrays = found.features.numpy(), found.coords.numpy()[:, ::-1].copy(), found.counts.numpy()
        voxels, indices, counts = map(tensorview.from_numpy, arrays)
        return voxels, indices, counts


class Point2VoxelCPU1d(_ArrayGenerator):
    """On one axis."""

    _ndim = 1


class Point2VoxelCPU2d(_ArrayGenerator):
    """On two axes."""

    _ndim = 2


class Point2VoxelCPU3d(_ArrayGenerator):
    """On three axes."""

    _ndim = 3


class Point2VoxelCPU4d(_ArrayGenerator):
    """On four axes."""

    _ndim = 4


class Point2VoxelGPU3d(Point2VoxelCPU3d):
    """Its tensors are NumPy's too, so it runs on the CPU. `PointToVoxel` runs on a GPU."""

    def point_to_voxel_hash(
        self, points: Any, clear_voxels: bool = True, empty_mean: bool = False, stream_int: int = 0
    ) -> tuple[Any, Any, Any]:
        """As `point_to_voxel`."""
        return self._as_arrays(points, empty_mean)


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
        voxels, coords, counts, voxel_of_point = self._voxelize(pc, empty_mean)
        return voxels, coords.flip(1), counts, voxel_of_point


def gather_features_by_pc_voxel_id(
    seg_res_features: Tensor, pc_voxel_id: Tensor, invalid_value: float = 0
) -> Tensor:
    """Give each point its voxel's row, or `invalid_value` if it has no voxel."""
    name = "gather_features_by_pc_voxel_id"
    checks.require_tensors(name, seg_res_features=seg_res_features, pc_voxel_id=pc_voxel_id)
    checks.require_indices(name, pc_voxel_id=pc_voxel_id)
    if seg_res_features.dim() == 0:
        raise ValueError(f"{name}: seg_res_features must have a row for each voxel, got shape []")
    if pc_voxel_id.is_meta:
        raise ValueError(f"{name}: pc_voxel_id must hold data, got a tensor on meta")
    outside = pc_voxel_id[(pc_voxel_id < -1) | (pc_voxel_id >= len(seg_res_features))]
    if len(outside):
        raise ValueError(
            f"{name}: pc_voxel_id must be -1 or one of the {len(seg_res_features)} rows, "
            f"got {int(outside[0])}"
        )
    filler = seg_res_features.new_full((1, *seg_res_features.shape[1:]), invalid_value)
    return torch.cat([seg_res_features, filler])[pc_voxel_id.to(seg_res_features.device)]
