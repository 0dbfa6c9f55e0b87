"""gatherops in place of the KITTI evaluator's `rotate_iou`, a numba program that needs a GPU."""

from typing import Any

import torch

from gatherops import boxes as native
from gatherops.compat._shared import box_layouts

__all__ = ["rotate_iou_gpu_eval"]


def rotate_iou_gpu_eval(
    boxes: Any, query_boxes: Any, criterion: int = -1, device_id: int = 0
) -> Any:
    """Return `[N, K]` float32, as NumPy arrays go in.

    The intersection is divided by the union for criterion -1, by the query's area for 0, by the
    box's for 1, and otherwise by nothing.
    """
    a, b = (
        box_layouts.mirrored(torch.from_numpy(x.astype("float32"))) for x in (boxes, query_boxes)
    )
    if criterion == 0:
        return box_layouts.share_of_first(b, a).T.contiguous().numpy()
    measure = {-1: native.iou, 1: box_layouts.share_of_first}.get(criterion, native.intersection)
    return measure(a, b).numpy()
