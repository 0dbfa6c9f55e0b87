"""Voxelization and pooling by cell, as mmcv and its relatives define them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._torch import checks
from gatherops.compat._shared import buffers
from gatherops.compat._shared.gradients import gradients_of

Numbers = Sequence[float] | Tensor
_REDUCTIONS = {name: name for name in ("max", "mean", "sum")}


class Grid(NamedTuple):
    """A voxel's size, the range to give `sparse.voxelize`, and the number of cells, x first."""

    size: list[float]
    bounds: list[float]
    cells: list[int]


def grid_of(name: str, size: Numbers, bounds: Numbers, ndim: int = 3) -> Grid:
    """The originals test only a point's cell. A bound a little past the grid leaves just that."""
    size = checks.float_list(name, "the voxel size", size, ndim)
    bounds = checks.float_list(name, "the range", bounds, 2 * ndim)
    if not (all(map(math.isfinite, size + bounds)) and min(size) > 0):
        raise ValueError(
            f"{name}: the voxel size must be positive, and like the range finite, "
            f"got {size} and {bounds}"
        )
    axes = list(zip(bounds[:ndim], bounds[ndim:], size, strict=True))
    cells = [int((high - low) / step + 0.5) for low, high, step in axes]
    highs = [low + (count + 0.25) * step for count, (low, _, step) in zip(cells, axes, strict=True)]
    return Grid(size, bounds[:ndim] + highs, cells)


def cell_of_each(points: Tensor, grid: Grid) -> Tensor:
    """`[N, ndim]` int32, x first. A point outside the grid has -1 in every column."""
    ndim = len(grid.size)
    xyz = points.detach()[:, :ndim].to(torch.promote_types(points.dtype, torch.float32))
    cells = ((xyz - xyz.new_tensor(grid.bounds[:ndim])) / xyz.new_tensor(grid.size)).floor()
    inside = ((cells >= 0) & (cells < xyz.new_tensor(grid.cells))).all(1, keepdim=True)
    return cells.masked_fill(~inside, -1).int()


def voxelize(points: Tensor, grid: Grid, max_points: int, max_voxels: int) -> sparse.Voxels:
    """Each voxel's first points, without a gradient."""
    limits = {"max_points": max_points, "max_voxels": max_voxels}
    return sparse.voxelize(points.detach(), grid.size, grid.bounds, **limits)


def fill_starts(found: sparse.Voxels, voxels: Tensor, coords: Tensor, counts: Tensor) -> int:
    """Write the voxels at the start of the buffers, and return their number."""
    pairs = zip((voxels, coords, counts), found[:3], strict=True)
    buffers.fill(*((buffer[: len(result)], result) for buffer, result in pairs))
    return len(found.counts)


def sorted_cells(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows with no negative entry, sorted, and each row's place among them or -1."""
    first_rows, inverse = sparse.unique(coords)
    cells = coords[first_rows]
    order = (cells >= 0).all(1).nonzero()[:, 0]
    for column in cells.unbind(1)[::-1]:
        order = order[column[order].argsort(stable=True)]
    places = torch.full_like(first_rows, -1)
    places[order] = torch.arange(len(order), device=order.device)
    return cells[order], places[inverse]


def reduce_by_cell(features: Tensor, places: Tensor, num_cells: int, reduce_type: str) -> Tensor:
    """`[num_cells, C]`. Differentiable."""
    reduce = checks.choice("dynamic_scatter", "reduce_type", reduce_type, _REDUCTIONS)
    return sparse.scatter(features, places, num_rows=num_cells, reduce=reduce)


def dynamic_point_to_voxel_forward(feats: Tensor, coors: Tensor, reduce_type: str) -> list[Tensor]:
    """Return the reduced features, their cells, each row's cell, and each cell's count."""
    cells, places = sorted_cells(coors)
    counts = torch.bincount(places + 1, minlength=len(cells) + 1)[1:]
    reduced = reduce_by_cell(feats.detach(), places, len(cells), reduce_type)
    return [reduced, cells, places.int(), counts.int()]


def dynamic_point_to_voxel_backward(
    grad_feats: Tensor,
    grad_reduced_feats: Tensor,
    feats: Tensor,
    reduced_feats: Tensor,
    coors_idx: Tensor,
    reduce_count: Tensor,
    reduce_type: str,
) -> None:
    """Fill the features' gradient."""
    (gradient,) = gradients_of(
        lambda x: reduce_by_cell(x, coors_idx, len(reduced_feats), reduce_type),
        [feats],
        grad_reduced_feats,
    )
    buffers.fill((grad_feats, gradient))
