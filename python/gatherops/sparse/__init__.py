"""Sparse convolution, pooling and voxelization for point clouds."""

from gatherops.sparse import nn
from gatherops.sparse._conv import conv
from gatherops.sparse._fuse import fuse
from gatherops.sparse._gather import gather, scatter
from gatherops.sparse._kernel_map import KernelMap, kernel_map
from gatherops.sparse._lookup import find, unique
from gatherops.sparse._pool import avg_pool, max_pool, sum_pool
from gatherops.sparse._reduce import add, global_pool
from gatherops.sparse._tensor import SparseTensor
from gatherops.sparse._voxelize import Voxels, voxelize

__all__ = [
    "KernelMap",
    "SparseTensor",
    "Voxels",
    "add",
    "avg_pool",
    "conv",
    "find",
    "fuse",
    "gather",
    "global_pool",
    "kernel_map",
    "max_pool",
    "nn",
    "scatter",
    "sum_pool",
    "unique",
    "voxelize",
]
