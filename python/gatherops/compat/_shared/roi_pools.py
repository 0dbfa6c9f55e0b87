"""Pooling of the points in boxes, as in PointRCNN and Part-A2. A box's z is its centre's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gatherops import boxes as native
from gatherops import sparse
from gatherops._torch import checks
from gatherops.compat._shared import buffers, groups

_METHODS = {0: "max", 1: "mean"}


@torch.no_grad()
def pool_points(
    points: Tensor, boxes: Tensor, features: Tensor, count: int, margin: float
) -> tuple[Tensor, Tensor]:
    """Each box's first points, over again until there are `count`, and whether it has none.

    They are `[B, boxes, count, 3 + C]` and `[B, boxes]` int32.
    """
    pooled = features.new_empty((*boxes.shape[:2], count, 3 + features.shape[2]))
    is_empty = features.new_empty(boxes.shape[:2], dtype=torch.int32)
    slots = torch.arange(count, device=points.device)
    for sample in range(len(points)):
        inside = native.contains(boxes[sample], points[sample], margin=margin)
        owners, members = inside.T.nonzero().unbind(1)
        rows = groups.first_members(owners, members, boxes.shape[1], count)
        found = (rows >= 0).sum(1, keepdim=True)
        rows = rows.gather(1, slots % found.clamp(min=1))
        table = torch.cat([points[sample], features[sample]], 1)
        pooled[sample] = sparse.gather(table, rows.flatten()).view(pooled.shape[1:])
        is_empty[sample] = found[:, 0] == 0
    return pooled, is_empty


class _Members(NamedTuple):
    """For each point in each box: its row, its cell among all the boxes', and its place there."""

    rows: Tensor
    cells: Tensor
    ranks: Tensor


def _members(
    boxes: Tensor, points: Tensor, grid: Sequence[int], room: int, margin: float
) -> _Members:
    if min(*grid, room) < 1:
        raise ValueError(
            "roiaware_pool3d: out_size and max_pts_per_voxel must be positive, "
            f"got {list(grid)} and {room}"
        )
    rows, cells = native.contains(boxes, points, margin=margin).nonzero().unbind(1)
    centres, sizes, headings = boxes.detach()[cells].float().split([3, 3, 1], 1)
    x, y, z = (points.detach()[rows] - centres).split(1, 1)
    cos, sin = headings.cos(), headings.sin()
    local = torch.cat([x * cos + y * sin, y * cos - x * sin, z], 1)
    places = ((local + sizes / 2) / (sizes / sizes.new_tensor(grid))).nan_to_num(0, 0, 0).long()
    for place, size in zip(places.T, grid, strict=True):
        cells = cells * size + place.clamp(0, size - 1)
    ranks = groups.ranks_in(cells)
    # The originals' lists of rows give their first slot to the count.
    fits = ranks < room - 1
    return _Members(rows[fits], cells[fits], ranks[fits])


def _reduction(method: int) -> str:
    if method not in _METHODS:
        raise ValueError(f"roiaware_pool3d: the method must be 0 (max) or 1 (mean), got {method!r}")
    return _METHODS[method]


def pool_cells(
    boxes: Tensor,
    points: Tensor,
    features: Tensor,
    grid: Sequence[int],
    room: int,
    method: int,
    margin: float,
) -> Tensor:
    """`[boxes, *grid, C]`, of each cell's first `room - 1` points. Differentiable."""
    rows, cells, _ = _members(boxes, points, grid, room, margin)
    shape = torch.Size([len(boxes), *grid])
    terms = sparse.gather(features, rows)
    pooled = sparse.scatter(terms, cells, num_rows=shape.numel(), reduce=_reduction(method))
    return pooled.view(*shape, features.shape[1])


@torch.no_grad()
def pool_cells_into(
    boxes: Tensor,
    points: Tensor,
    features: Tensor,
    argmax: Tensor,
    lists: Tensor,
    pooled: Tensor,
    method: int,
    margin: float,
) -> None:
    """The same, into zeroed buffers. `lists` gets each cell's count, and then its rows."""
    checks.require_rank("roiaware_pool3d", 5, "[boxes, X, Y, Z, points]", pts_idx_of_voxels=lists)
    grid, room, channels = lists.shape[1:4], lists.shape[4], features.shape[1]
    buffers.require_size(lists, (len(boxes), *grid, room))
    for buffer in (argmax, pooled):
        buffers.require_size(buffer, (len(boxes), *grid, channels))
    rows, cells, ranks = _members(boxes, points, grid, room, margin)
    used, members_of, counts = cells.unique(return_inverse=True, return_counts=True)
    terms = sparse.gather(features, rows)
    reduced = sparse.scatter(terms, members_of, num_rows=len(used), reduce=_reduction(method))

    pooled.view(-1, channels)[used] = reduced
    lists.view(-1, room)[used, 0] = counts.to(lists.dtype)
    lists.view(-1, room)[cells, ranks + 1] = rows.to(lists.dtype)
    if _reduction(method) == "max":
        best = groups.winners(terms, members_of[:, None].expand_as(terms), reduced)
        argmax.fill_(-1).view(-1, channels)[used] = rows[best].to(argmax.dtype)


@torch.no_grad()
def pool_cells_backward(
    pts_idx_of_voxels: Tensor, argmax: Tensor, grad_out: Tensor, grad_in: Tensor, pool_method: int
) -> None:
    """Add the features' gradient to `grad_in`."""
    lists, grad = pts_idx_of_voxels.flatten(0, -2), grad_out.flatten(0, -2)
    used = lists[:, 0].nonzero()[:, 0]
    if _reduction(pool_method) == "max":
        grad_in.scatter_add_(0, argmax.flatten(0, -2)[used].long(), grad[used])
        return
    counts, rows = lists[used, :1], lists[used, 1:]
    rows = rows.masked_fill(torch.arange(rows.shape[1], device=rows.device) >= counts, -1)
    buffers.accumulate(grad_in, sparse.scatter(grad[used] / counts, rows, num_rows=len(grad_in)))
