"""Sparse convolution, pooling and voxelization for point clouds."""

from gatherops.sparse import nn
from gatherops.sparse._conv import conv
from gatherops.sparse._fuse import fuse
from gatherops.sparse._kernel_map import KernelMap, kernel_map
from gatherops.sparse._pool import avg_pool, max_pool
from gatherops.sparse._tensor import SparseTensor
from gatherops.sparse._voxelize import Voxels, voxelize

__all__ = [
    "KernelMap",
    "SparseTensor",
    "Voxels",
    "avg_pool",
    "conv",
    "fuse",
    "kernel_map",
    "max_pool",
    "nn",
    "voxelize",
]
