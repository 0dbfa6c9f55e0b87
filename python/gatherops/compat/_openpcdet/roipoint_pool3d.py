"""gatherops in place of `roipoint_pool3d_cuda`."""

from torch import Tensor

from gatherops.compat._openpcdet.roiaware_pool3d import MARGIN
from gatherops.compat._shared import roi_pools
from gatherops.compat._shared.buffers import fill

__all__ = ["forward"]
SERVES_ANY_NAME = True


def forward(
    points: Tensor, boxes: Tensor, features: Tensor, pooled: Tensor, is_empty: Tensor
) -> None:
    """Collect each box's first points."""
    results = roi_pools.pool_points(points, boxes, features, pooled.shape[2], MARGIN)
    fill(*zip((pooled, is_empty), results, strict=True))
