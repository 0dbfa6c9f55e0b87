"""The voxels of the sparse benchmarks."""

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._cli.bench.sizes import sized
from gatherops.lidar import simulated_scan

# CenterPoint's settings for nuScenes.
VOXEL_SIZE = (0.075, 0.075, 0.2)
POINT_RANGE = (-54.0, -54.0, -5.0, 54.0, 54.0, 3.0)
GRID = (41, 1440, 1440)


def voxels_of(scan: Tensor, coarser: int = 1) -> tuple[Tensor, Tensor]:
    """Mean features and (0, z, y, x) coordinates on `GRID`, unsorted, as a loader gives them."""
    voxels = sparse.voxelize(scan, [coarser * size for size in VOXEL_SIZE], POINT_RANGE)
    return voxels.features, torch.nn.functional.pad(voxels.coords.flip(1), (1, 0))


def load_scan(points: Tensor | None) -> Tensor:
    """On the default device. With no points, it is simulated."""
    with torch.device("cpu"):
        scan = simulated_scan() if points is None else points
        nearest = scan[:, :2].norm(dim=1).argsort()[: sized(len(scan), 150)].sort().values
    return scan[nearest].to(torch.get_default_device())
