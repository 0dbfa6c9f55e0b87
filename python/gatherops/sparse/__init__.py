"""Sparse convolution, pooling and voxelization for point clouds."""

from gatherops._ops.sparse.conv import conv
from gatherops._ops.sparse.gather import gather, global_pool, scatter
from gatherops._ops.sparse.kernel_map import KernelMap, kernel_map
from gatherops._ops.sparse.lookup import find, unique
from gatherops._ops.sparse.pool import avg_pool, max_pool, sum_pool
from gatherops._ops.voxelize import Voxels, voxelize
from gatherops._public import name_publicly
from gatherops.sparse import nn
from gatherops.sparse._add import add
from gatherops.sparse._fuse import fuse
from gatherops.sparse._tensor import SparseTensor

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

name_publicly(__name__)
