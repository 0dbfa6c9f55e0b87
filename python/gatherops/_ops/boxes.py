"""Rotated boxes: the functions, and the torch ops behind them."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from gatherops._torch import checks
from gatherops._torch.op import Op
from gatherops._torch.tensors import as_wide_as, sum_dtype


class OverlapArgs(NamedTuple):
    a: Tensor
    b: Tensor
    aligned: bool
    iou: bool


class NmsArgs(NamedTuple):
    boxes: Tensor
    scores: Tensor
    threshold: float
    labels: Tensor | None
    max_boxes: int | None


class ContainsArgs(NamedTuple):
    boxes: Tensor
    points: Tensor
    margin: float


def intersection(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """The area that two boxes share, or for seven columns the volume.

    The result is `[N, M]`, in float32, or in float64 if either input is. It is 0 for a box with a
    size that is zero or negative, and NaN for one with a number that is not finite. It has no
    gradient, so a backward pass through it raises an error.

    Args:
        a: `[N, 5]` or `[N, 7]`.
        b: `[M, 5]` or `[M, 7]`, as `a`.
        aligned: Compare row with row. Then M must be N, and the result is `[N]`.
    """
    return _overlap("boxes.intersection", a, b, aligned, False)


def iou(a: Tensor, b: Tensor, *, aligned: bool = False) -> Tensor:
    """`intersection` divided by the union, from 0 to 1."""
    return _overlap("boxes.iou", a, b, aligned, True)


def nms(
    boxes: Tensor,
    scores: Tensor,
    threshold: float,
    *,
    labels: Tensor | None = None,
    max_boxes: int | None = None,
) -> Tensor:
    """The rows that greedy non-maximum suppression keeps, as int64, best first.

    Args:
        boxes: `[N, 5]` or `[N, 7]`. Only the ground plane counts.
        scores: `[N]`. Of equal scores the lower row goes first, and NaN goes before any number.
        threshold: A box is dropped if its IoU with a kept box of its label is above this.
        labels: `[N]`, int32 or int64. By default all boxes have one label.
        max_boxes: Stop once so many are kept.
    """
    name = "boxes.nms"
    _require_boxes(name, boxes=boxes)
    checks.require_tensors(name, scores=scores, **checks.present(labels=labels))
    threshold = checks.real(name, "threshold", threshold)
    if max_boxes is not None:
        (max_boxes,) = checks.int_list(name, "max_boxes", [max_boxes])
    return _nms_op(NmsArgs(boxes.detach(), scores.detach(), threshold, labels, max_boxes))


def contains(boxes: Tensor, points: Tensor, *, margin: float = 0.0) -> Tensor:
    """Whether each point lies in each box, as `[M, N]` bool.

    A box's top and bottom faces belong to it, and its sides do not.

    Args:
        boxes: `[N, 5]` or `[N, 7]`.
        points: `[M, 3]`. Beside five columns z is ignored, and may be left out.
        margin: Moves the four sides outwards by so much.
    """
    return _contains_op(_located("boxes.contains", boxes, points, margin))


def first_containing(boxes: Tensor, points: Tensor, *, margin: float = 0.0) -> Tensor:
    """The lowest box that `contains` each point, or -1, as `[M]` int64."""
    return _first_op(_located("boxes.first_containing", boxes, points, margin))


def _require_boxes(op_name: str, **arguments: Tensor) -> None:
    checks.require_tensors(op_name, **arguments)
    checks.require_rank(op_name, 2, "[N, 5] or [N, 7]", **arguments)


def _overlap(name: str, a: Tensor, b: Tensor, aligned: bool, divides: bool) -> Tensor:
    _require_boxes(name, a=a, b=b)
    aligned = checks.converted(name, "aligned", "be a bool", bool, aligned)
    return _overlap_op(OverlapArgs(as_wide_as(a, b), b, aligned, divides))


def _located(name: str, boxes: Tensor, points: Tensor, margin: float) -> ContainsArgs:
    _require_boxes(name, boxes=boxes)
    checks.require_tensors(name, points=points)
    checks.require_rank(name, 2, "[M, 3]", points=points)
    return ContainsArgs(boxes.detach(), points.detach(), checks.real(name, "margin", margin))


def _fake_overlap(args: OverlapArgs) -> Tensor:
    shape = (args.a.shape[0],) if args.aligned else (args.a.shape[0], args.b.shape[0])
    return args.a.new_empty(shape, dtype=sum_dtype(args.a))


def _fake_nms(args: NmsArgs) -> Tensor:
    return args.boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _refuse_gradient(args: OverlapArgs, *_: Any) -> NoReturn:
    name = "boxes.iou" if args.iou else "boxes.intersection"
    raise RuntimeError(f"{name}: the result has no gradient; detach the boxes")


_overlap_op = Op("box_overlap", OverlapArgs, _fake_overlap)
_overlap_op.define_gradient(_refuse_gradient, drops=lambda *_: ["a", "b"])
_nms_op = Op("box_nms", NmsArgs, _fake_nms)
_contains_op = Op(
    "box_contains",
    ContainsArgs,
    lambda x: x.boxes.new_empty((x.points.shape[0], x.boxes.shape[0]), dtype=torch.bool),
)
_first_op = Op(
    "box_first_containing",
    ContainsArgs,
    lambda x: x.boxes.new_empty(x.points.shape[0], dtype=torch.int64),
)
