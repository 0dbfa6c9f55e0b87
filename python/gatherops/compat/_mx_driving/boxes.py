"""The rotated boxes of `mx_driving`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatherops import boxes as native
from gatherops._ops.sparse.kernel_map import per_axis
from gatherops._torch import checks
from gatherops.compat._shared import box_layouts, roi_pools
from gatherops.compat._shared.box_layouts import columns_of, from_bottom, on_ground

__all__ = [
    "RoIPointPool3d",
    "box_iou_rotated",
    "boxes_iou_bev",
    "boxes_overlap_bev",
    "nms3d",
    "nms3d_normal",
    "npu_boxes_overlap_bev",
    "npu_nms3d",
    "npu_nms3d_normal",
    "npu_points_in_box",
    "npu_points_in_box_all",
    "points_in_box",
    "points_in_boxes_all",
    "roiaware_pool3d",
    "roipoint_pool3d",
]


def boxes_overlap_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """`[N, M]` areas, of boxes with seven columns or of (x1, y1, x2, y2, angle)."""
    layout = box_layouts.from_corners if boxes_a.shape[-1] == 5 else on_ground
    return native.intersection(layout(boxes_a), layout(boxes_b))


def boxes_iou_bev(boxes_a: Tensor, boxes_b: Tensor) -> Tensor:
    """`[N, M]`, on the ground."""
    return native.iou(on_ground(boxes_a), on_ground(boxes_b))


def box_iou_rotated(
    boxes_a: Tensor,
    boxes_b: Tensor,
    mode: str = "iou",
    aligned: bool = False,
    clockwise: bool = True,
) -> Tensor:
    """`[N, M]`, or `[N]` if aligned. "iof" divides by the first box's area."""
    modes = {"iou": native.iou, "iof": box_layouts.share_of_first}
    measure = checks.choice("box_iou_rotated", "mode", mode, modes)
    a, b = (columns_of(x, 5) if clockwise else box_layouts.mirrored(x) for x in (boxes_a, boxes_b))
    return measure(a, b, aligned=aligned)


def nms3d(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The kept rows, best first."""
    return native.nms(on_ground(boxes), scores, iou_threshold)


def nms3d_normal(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The same, with every length along x."""
    return native.nms(on_ground(boxes, ignore_heading=True), scores, iou_threshold)


def points_in_box(boxes: Tensor, pts: Tensor) -> Tensor:
    """`[B, points]`: the lowest box, or -1. A box's z is its centre's."""
    return box_layouts.first_containing(boxes, pts, margin=1e-5)


def points_in_boxes_all(boxes: Tensor, pts: Tensor) -> Tensor:
    """`[B, points, boxes]` int32. Here and below, a box's z is its bottom's."""
    return box_layouts.contains(from_bottom(boxes), pts).int()


def roiaware_pool3d(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    out_size: int | Sequence[int],
    max_pts_per_voxel: int,
    mode: int,
) -> Tensor:
    """`[boxes, X, Y, Z, C]`: the maximum for mode 0, and the mean for 1. Differentiable."""
    grid = per_axis("roiaware_pool3d", "out_size", out_size, 3)
    settings = grid, max_pts_per_voxel, mode
    return roi_pools.pool_cells(from_bottom(rois), pts, pts_feature, *settings, margin=0.0)


def roipoint_pool3d(
    num_sampled_points: int, points: Tensor, point_features: Tensor, boxes3d: Tensor
) -> tuple[Tensor, Tensor]:
    """Each box's first points, and whether it has none."""
    boxes = from_bottom(boxes3d)
    return roi_pools.pool_points(points, boxes, point_features, num_sampled_points, margin=0.0)


class RoIPointPool3d(torch.nn.Module):
    """`roipoint_pool3d` as a layer."""

    def __init__(self, num_sampled_points: int = 512) -> None:
        super().__init__()
        self.num_sampled_points = num_sampled_points

    def forward(
        self, points: Tensor, point_features: Tensor, boxes3d: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Pool."""
        return roipoint_pool3d(self.num_sampled_points, points, point_features, boxes3d)


npu_boxes_overlap_bev, npu_nms3d, npu_nms3d_normal = boxes_overlap_bev, nms3d, nms3d_normal
npu_points_in_box, npu_points_in_box_all = points_in_box, points_in_boxes_all
