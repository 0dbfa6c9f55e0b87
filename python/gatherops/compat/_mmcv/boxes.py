"""The rotated boxes of `mmcv._ext`. The z of a box with seven columns is its bottom's."""

import math

import torch
from torch import Tensor

from gatherops import boxes as native
from gatherops.compat._shared import box_layouts, roi_pools
from gatherops.compat._shared.box_layouts import columns_of, from_bottom, on_ground
from gatherops.compat._shared.buffers import fill

__all__ = [
    "box_iou_rotated",
    "diff_iou_rotated_sort_vertices_forward",
    "iou3d_boxes_overlap_bev_forward",
    "iou3d_nms3d_forward",
    "iou3d_nms3d_normal_forward",
    "nms_rotated",
    "points_in_boxes_all_forward",
    "points_in_boxes_cpu_forward",
    "points_in_boxes_part_forward",
    "roiaware_pool3d_backward",
    "roiaware_pool3d_forward",
    "roipoint_pool3d_forward",
]

# Two rectangles have eight corners, which come first, and share a polygon of at most eight.
_CORNERS = 8

roiaware_pool3d_backward = roi_pools.pool_cells_backward


def box_iou_rotated(
    boxes1: Tensor, boxes2: Tensor, ious: Tensor, mode_flag: int, aligned: bool
) -> None:
    """Flag 0 divides by the union, and 1 by the first box's area."""
    measure = box_layouts.share_of_first if mode_flag else native.iou
    fill((ious, measure(columns_of(boxes1, 5), columns_of(boxes2, 5), aligned=aligned)))


def nms_rotated(
    dets: Tensor,
    scores: Tensor,
    order: Tensor,
    dets_sorted: Tensor,
    *labels_threshold_and_multi_label: Tensor | float,
) -> Tensor:
    """Return the kept rows, best first. mmcv never compares labels, and mmcv 1.4 passes none."""
    threshold = float(labels_threshold_and_multi_label[-2])
    return order[box_layouts.nms_in_order(dets[order, :5], threshold)]


def iou3d_boxes_overlap_bev_forward(boxes_a: Tensor, boxes_b: Tensor, ans_iou: Tensor) -> None:
    """The shared areas on the ground."""
    fill((ans_iou, native.intersection(on_ground(boxes_a), on_ground(boxes_b))))


def iou3d_nms3d_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    """The boxes come best first."""
    num_out.fill_(box_layouts.nms_into(on_ground(boxes), keep, nms_overlap_thresh))


def iou3d_nms3d_normal_forward(
    boxes: Tensor, keep: Tensor, num_out: Tensor, nms_overlap_thresh: float
) -> None:
    """The same, with every length along x."""
    upright = on_ground(boxes, ignore_heading=True)
    num_out.fill_(box_layouts.nms_into(upright, keep, nms_overlap_thresh))


def points_in_boxes_cpu_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, pts_indices_tensor: Tensor
) -> None:
    """`[boxes, points]`, for one sample."""
    fill((pts_indices_tensor, native.contains(from_bottom(boxes_tensor), pts_tensor).T))


def points_in_boxes_part_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    """`[B, points]`: the lowest box, or -1."""
    found = box_layouts.first_containing(from_bottom(boxes_tensor), pts_tensor)
    fill((box_idx_of_points_tensor, found))


def points_in_boxes_all_forward(
    boxes_tensor: Tensor, pts_tensor: Tensor, box_idx_of_points_tensor: Tensor
) -> None:
    """`[B, points, boxes]`."""
    fill((box_idx_of_points_tensor, box_layouts.contains(from_bottom(boxes_tensor), pts_tensor)))


def roiaware_pool3d_forward(
    rois: Tensor,
    pts: Tensor,
    pts_feature: Tensor,
    argmax: Tensor,
    pts_idx_of_voxels: Tensor,
    pooled_features: Tensor,
    pool_method: int,
) -> None:
    """Pool the points in each cell of each box."""
    results = argmax, pts_idx_of_voxels, pooled_features
    roi_pools.pool_cells_into(from_bottom(rois), pts, pts_feature, *results, pool_method, 0.0)


def roipoint_pool3d_forward(
    xyz: Tensor,
    boxes3d: Tensor,
    pts_feature: Tensor,
    pooled_features: Tensor,
    pooled_empty_flag: Tensor,
) -> None:
    """Collect each box's first points."""
    count = pooled_features.shape[2]
    pooled, is_empty = roi_pools.pool_points(xyz, from_bottom(boxes3d), pts_feature, count, 0.0)
    fill((pooled_features, pooled), (pooled_empty_flag, is_empty))


@torch.no_grad()
def diff_iou_rotated_sort_vertices_forward(
    vertices: Tensor, mask: Tensor, num_valid: Tensor
) -> Tensor:
    """Return `[B, N, 9]`: the valid vertices anticlockwise, the first again, and then padding."""
    points = torch.view_as_complex(vertices.double().contiguous())
    angles, order = torch.where(mask, points.angle() % math.tau, math.inf).sort(stable=True)
    # Where corners and crossings coincide there are more than eight, so keep the most distinct.
    steps = points.gather(-1, order).diff(prepend=torch.full_like(points[..., :1], math.inf)).abs()
    steps, kept = steps.masked_fill(angles.isinf(), 0).topk(_CORNERS)
    kept = kept.masked_fill(steps == 0, mask.shape[-1] - 1).sort().values
    count = (steps > 0).sum(-1, keepdim=True)

    slots = torch.arange(_CORNERS + 1, device=mask.device)
    loop = order.gather(-1, kept).gather(-1, torch.where(slots < count, slots, 0))
    padding = _CORNERS + mask[..., _CORNERS:].int().argmin(-1, keepdim=True)
    return torch.where((slots <= count) & (count >= 3), loop, padding).int()
