"""gatherops in place of `roiaware_pool3d_cuda`."""

from torch import Tensor

from gatherops import boxes as native
from gatherops.compat._shared import box_layouts, roi_pools
from gatherops.compat._shared.buffers import fill

__all__ = ["backward", "forward", "points_in_boxes_cpu", "points_in_boxes_gpu"]
SERVES_ANY_NAME = True

# How far the sides of a box lie outside it, in OpenPCDet's GPU code and in its CPU code.
MARGIN, _CPU_MARGIN = 1e-5, 1e-2

backward = roi_pools.pool_cells_backward


def points_in_boxes_cpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    """`[boxes, points]`, for one sample."""
    fill((out, native.contains(boxes, points, margin=_CPU_MARGIN).T))


def points_in_boxes_gpu(boxes: Tensor, points: Tensor, out: Tensor) -> None:
    """`[B, points]`: the lowest box, or -1."""
    fill((out, box_layouts.first_containing(boxes, points, MARGIN)))


def forward(
    rois: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    lists: Tensor,
    pooled: Tensor,
    pool_method: int,
) -> None:
    """Pool the points in each cell of each box."""
    roi_pools.pool_cells_into(rois, points, features, argmax, lists, pooled, pool_method, MARGIN)
