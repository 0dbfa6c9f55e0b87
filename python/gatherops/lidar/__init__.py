"""LiDAR scans to try the sparse operators on: read from a file, or simulated."""

import os
from pathlib import Path

import torch
from torch import Tensor

from gatherops._public import name_publicly
from gatherops.lidar._simulation import simulated_scan

__all__ = ["read_scan", "simulated_scan"]


def read_scan(path: str | os.PathLike[str], columns: int | None = None) -> Tensor:
    """`[N, 4]` float32: x, y, z and the intensity, which is 0 if the file has none.

    Args:
        path: A `.npy`, `.pcd` or `.ply` file, or float32 records without a header.
        columns: The numbers in each such record: 4 for KITTI, and 5 for nuScenes.

    Raises:
        ValueError: With the cause, if the file is no scan.
    """
    from gatherops.lidar import _formats  # It needs NumPy, which torch does not.

    return torch.from_numpy(_formats.read(Path(path), columns))


name_publicly(__name__)
