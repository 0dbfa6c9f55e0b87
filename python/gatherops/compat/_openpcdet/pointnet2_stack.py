"""gatherops in place of `pointnet2_stack_cuda`, whose batches are rows and counts."""

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._mmcv import points as mmcv
from gatherops.compat._openpcdet.pointnet2_batch import (
    farthest_point_sampling_wrapper,
    furthest_point_sampling_wrapper,
    sizes_first,
)
from gatherops.compat._shared import clouds, groups
from gatherops.compat._shared.buffers import accumulate, fill
from gatherops.compat._shared.clouds import stacked

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "stack_farthest_point_sampling_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
    "voxel_query_wrapper",
]
SERVES_ANY_NAME = True

# How many cells a voxel query looks up at once, which bounds its memory.
_CELLS_AT_ONCE = 1 << 21

group_points_wrapper = sizes_first(mmcv.stack_group_points_forward, 4)
group_points_grad_wrapper = sizes_first(mmcv.stack_group_points_backward, 5)


def ball_query_wrapper(
    b: int,
    m: int,
    radius: float,
    k: int,
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    point_counts: Tensor,
    out: Tensor,
) -> None:
    """An empty ball starts with -1."""
    mmcv.stack_ball_query_forward(queries, query_counts, points, point_counts, out, radius, k)


def _rows_around(cells: Tensor, table: Tensor, reach: tuple[int, int, int]) -> Tensor:
    """`[M, window]`, with z outermost. Outside the table it is -1."""
    index, is_inside = [cells[:, 0].view(-1, 1, 1, 1)], cells.new_ones((), dtype=torch.bool)
    for axis, steps in enumerate(reach, 1):
        around = cells[:, axis, None] + torch.arange(-steps, steps + 1, device=cells.device)
        around = around.view(-1, *[2 * steps + 1 if other == axis else 1 for other in (1, 2, 3)])
        index.append(around.clamp(0, table.shape[axis] - 1))
        is_inside = is_inside & (index[-1] == around)
    return table[tuple(index)].masked_fill_(~is_inside, -1).flatten(1)


@torch.no_grad()
def voxel_query_wrapper(
    m: int,
    depth: int,
    height: int,
    width: int,
    k: int,
    radius: float,
    z_range: int,
    y_range: int,
    x_range: int,
    queries: Tensor,
    points: Tensor,
    cells: Tensor,
    table: Tensor,
    out: Tensor,
) -> None:
    """The first rows of `table` around each cell that are no farther than the radius."""
    reach = z_range, y_range, x_range
    step = max(_CELLS_AT_ONCE // torch.Size(2 * steps + 1 for steps in reach).numel(), 1)
    limit, parts = queries.new_tensor(radius).square(), []
    for centres, their_cells in zip(queries.split(step), cells.long().split(step), strict=True):
        around = _rows_around(their_cells, table, reach)
        owners, slots = (around >= 0).nonzero().unbind(1)
        rows = around[owners, slots]
        is_near = (points[rows] - centres[owners]).square().sum(1) <= limit
        parts.append(groups.first_members(owners[is_near], rows[is_near], len(centres), k))
    fill((out, clouds.repeat_first_hit(torch.cat(parts), -1)))


def stack_farthest_point_sampling_wrapper(
    points: Tensor, temp: Tensor, counts: Tensor, out: Tensor, wanted: Tensor
) -> None:
    """Rows are numbered through the batch."""
    fill((out, clouds.farthest_of_each(stacked(points, counts), wanted)))


def three_nn_wrapper(
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    point_counts: Tensor,
    dist2: Tensor,
    idx: Tensor,
) -> None:
    """Rows are numbered through the batch. A spare slot holds the sample's first."""
    both = stacked(points, point_counts), stacked(queries, query_counts)
    rows, distances = clouds.nearest(*both, 3)
    fill((idx, rows.maximum(clouds.starts_for(*both))), (dist2, distances))


def three_interpolate_wrapper(features: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    """`[M, C]`."""
    fill((out, sparse.gather(features.detach(), idx, weight.detach())))


def three_interpolate_grad_wrapper(grad: Tensor, idx: Tensor, weight: Tensor, out: Tensor) -> None:
    """Add the features' gradient to `out`."""
    accumulate(out, sparse.scatter(grad, idx, weight, num_rows=len(out)))
