"""The toolboxes' ways of writing a box, and their variants of overlap and NMS."""

import torch
from torch import Tensor

from gatherops import boxes as native
from gatherops._torch import checks
from gatherops._torch.tensors import widened

# A smaller box overlaps nothing in mmcv.
_LEAST_AREA = 1e-14


def columns_of(boxes: Tensor, count: int) -> Tensor:
    """The boxes without a gradient, in float32 or wider, if they have so many columns."""
    checks.require_tensors("gatherops.compat", boxes=boxes)
    if boxes.dim() < 2 or boxes.shape[-1] != count:
        raise ValueError(
            f"gatherops.compat: boxes must have shape [N, {count}], got {list(boxes.shape)}"
        )
    return widened(boxes.detach())


def on_ground(boxes: Tensor, *, ignore_heading: bool = False) -> Tensor:
    """From (x, y, z, dx, dy, dz, heading)."""
    x, y, _, length, width, _, heading = columns_of(boxes, 7).unbind(-1)
    heading = torch.zeros_like(heading) if ignore_heading else heading
    return torch.stack([x, y, length, width, heading], -1)


def mirrored(boxes: Tensor) -> Tensor:
    """From five columns whose angle turns the other way."""
    boxes = columns_of(boxes, 5)
    return torch.cat([boxes[..., :4], -boxes[..., 4:]], -1)


def from_corners(boxes: Tensor) -> Tensor:
    """From (x1, y1, x2, y2, angle), turned about the centre, and the other way."""
    low, high, angle = columns_of(boxes, 5).split([2, 2, 1], -1)
    return torch.cat([(low + high) / 2, (high - low).abs(), -angle], -1)


def from_bottom(boxes: Tensor) -> Tensor:
    """From seven columns whose z is that of the bottom face."""
    centred = columns_of(boxes, 7).clone()
    centred[..., 2] += centred[..., 5] / 2
    return centred


def share_of_first(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """The intersection, divided by the area of the box of `a`."""
    shared = native.intersection(a, b, aligned=aligned)
    areas = a[:, 2].to(shared.dtype) * a[:, 3].to(shared.dtype)
    return (shared / (areas if aligned else areas[:, None]).clamp(min=_LEAST_AREA)).clamp(max=1)


def nms_in_order(boxes: Tensor, threshold: float) -> Tensor:
    """NMS of boxes that come best first."""
    return native.nms(boxes, boxes.new_zeros(len(boxes)), threshold)


def nms_into(boxes: Tensor, keep: Tensor, threshold: float) -> int:
    """Write the kept rows at the start of `keep`, and return their number."""
    kept = nms_in_order(boxes, threshold)
    if len(keep) < len(kept):
        raise ValueError(
            f"gatherops.compat: keep must have room for {len(kept)} rows, got {len(keep)}"
        )
    keep[: len(kept)] = kept
    return len(kept)


def contains(boxes: Tensor, points: Tensor, margin: float = 0.0) -> Tensor:
    """`[B, M, N]` for boxes `[B, N, 7]` and points `[B, M, 3]`."""
    found = boxes.new_empty((*points.shape[:2], boxes.shape[1]), dtype=torch.bool)
    for result, *sample in zip(found, boxes, points, strict=True):
        result.copy_(native.contains(*sample, margin=margin))
    return found


def first_containing(boxes: Tensor, points: Tensor, margin: float = 0.0) -> Tensor:
    """`[B, M]` int32 for the same arguments."""
    found = boxes.new_empty(points.shape[:2], dtype=torch.int32)
    for result, *sample in zip(found, boxes, points, strict=True):
        result.copy_(native.first_containing(*sample, margin=margin))
    return found
