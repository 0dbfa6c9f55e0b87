"""gatherops in place of `mx_driving._C`."""

import math

import torch
from torch import Tensor

from gatherops import boxes, sparse
from gatherops._ops.sparse.conv import conv_gradients
from gatherops._torch import checks
from gatherops.compat._shared import box_layouts

__all__ = ["npu_boxes_overlap_bev", "npu_sparse_conv3d_grad"]
SERVES_ANY_NAME = True

_NAME = "npu_sparse_conv3d_grad"

# For each format of box: its columns, those on the ground plane, and whether they are corners.
_FORMATS = {
    0: (5, [0, 1, 2, 3], True),
    1: (5, [0, 1, 2, 3], False),
    2: (7, [0, 1, 3, 4], True),
    3: (7, [0, 1, 3, 4], False),
}
_MEASURES = {0: boxes.intersection, 1: boxes.iou, 2: box_layouts.share_of_first}


def npu_boxes_overlap_bev(
    boxes_a: Tensor,
    boxes_b: Tensor,
    format_flag: int,
    unit_flag: int,
    clockwise: bool,
    mode_flag: int,
    aligned: bool,
    margin: float,
) -> Tensor:
    """The area, IoU or IoF, by mode. Unit 1 is degrees. Exact geometry needs no margin."""
    if format_flag not in _FORMATS or mode_flag not in _MEASURES:
        raise ValueError(
            "npu_boxes_overlap_bev: format_flag must be 0 to 3, and mode_flag 0 to 2, "
            f"got {format_flag} and {mode_flag}"
        )
    columns, on_ground, are_corners = _FORMATS[format_flag]

    def converted(given: Tensor) -> Tensor:
        given = box_layouts.columns_of(given, columns)
        angle = given[:, -1:].deg2rad() if unit_flag else given[:, -1:]
        flat = torch.cat([given[:, on_ground], -angle if clockwise else angle], 1)
        return box_layouts.from_corners(flat) if are_corners else box_layouts.mirrored(flat)

    return _MEASURES[mode_flag](converted(boxes_a), converted(boxes_b), aligned=aligned)


def npu_sparse_conv3d_grad(
    former_sorted_indices: Tensor,
    indices_offset: Tensor,
    feature: Tensor,
    weight: Tensor,
    grad: Tensor,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `feature [N, Cin]` and `weight [kD, kH, kW, Cin, Cout]`.

    Entries `indices_offset[o]` up to `indices_offset[o + 1]` of `former_sorted_indices` belong to
    row o of `grad [Nout, Cout]`. With K taps, an entry v means input row v // K through tap v % K.
    """
    lists = {"former_sorted_indices": former_sorted_indices, "indices_offset": indices_offset}
    checks.require_tensors(_NAME, **lists, feature=feature, weight=weight, grad=grad)
    checks.require_indices(_NAME, **lists)
    shapes = [list(tensor.shape) for tensor in (*lists.values(), feature, weight, grad)]
    if list(map(len, shapes)) != [1, 1, 2, 5, 2] or len(indices_offset) != len(grad) + 1:
        raise ValueError(
            f"{_NAME}: the arguments must have shapes [P], [Nout + 1], [N, Cin], "
            f"[kD, kH, kW, Cin, Cout] and [Nout, Cout], got {shapes}"
        )
    first, last = int(indices_offset[0]), int(indices_offset[-1])
    if (
        first < 0
        or last > len(former_sorted_indices)
        or (indices_offset[1:] < indices_offset[:-1]).any()
    ):
        raise ValueError(
            f"{_NAME}: indices_offset must ascend within 0 to {len(former_sorted_indices)}, "
            f"got {indices_offset}"
        )
    entries = former_sorted_indices[first:last]
    taps = max(math.prod(weight.shape[:3]), 1)
    kmap = sparse.KernelMap.from_pairs(
        entries // taps,
        torch.repeat_interleave(indices_offset.long().diff()),
        entries % taps,
        num_in=len(feature),
        num_out=len(grad),
        kernel_size=weight.shape[:3],
    )
    with torch.no_grad():
        return conv_gradients(grad, (True, True, False), feature, weight, kmap)[:2]
