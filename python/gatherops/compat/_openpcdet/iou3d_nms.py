"""gatherops in place of `iou3d_nms_cuda`. Only the ground plane counts."""

from collections.abc import Callable

from torch import Tensor

from gatherops import boxes as native
from gatherops.compat._shared.box_layouts import nms_into, on_ground
from gatherops.compat._shared.buffers import fill

__all__ = [
    "boxes_aligned_iou_bev_cpu",
    "boxes_aligned_overlap_bev_gpu",
    "boxes_iou_bev_cpu",
    "boxes_iou_bev_gpu",
    "boxes_overlap_bev_gpu",
    "nms_gpu",
    "nms_normal_gpu",
    "paired_boxes_overlap_bev_gpu",
]
SERVES_ANY_NAME = True


def _into_buffer(measure: Callable[..., Tensor], aligned: bool) -> Callable[..., int]:
    def compare(boxes_a: Tensor, boxes_b: Tensor, out: Tensor) -> int:
        fill((out, measure(on_ground(boxes_a), on_ground(boxes_b), aligned=aligned)))
        return 1

    return compare


boxes_overlap_bev_gpu = _into_buffer(native.intersection, aligned=False)
boxes_aligned_overlap_bev_gpu = _into_buffer(native.intersection, aligned=True)
paired_boxes_overlap_bev_gpu = boxes_aligned_overlap_bev_gpu
boxes_iou_bev_gpu = boxes_iou_bev_cpu = _into_buffer(native.iou, aligned=False)
boxes_aligned_iou_bev_cpu = _into_buffer(native.iou, aligned=True)


def nms_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The boxes come best first. Returns how many rows it wrote to `keep`."""
    return nms_into(on_ground(boxes), keep, threshold)


def nms_normal_gpu(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """The same, with every length along x."""
    return nms_into(on_ground(boxes, ignore_heading=True), keep, threshold)
