"""gatherops in place of BEVFusion's `bev_pool_ext`."""

import torch
from torch import Tensor

from gatherops import sparse

__all__ = ["bev_pool_backward", "bev_pool_forward"]
SERVES_ANY_NAME = True


def _cells(geometry: Tensor, shape: torch.Size) -> Tensor:
    """The columns index H, W, D and B. A cell outside the grid gets a row that is refused."""
    coords = geometry.long()[:, [3, 2, 0, 1]]
    cells = (coords * coords.new_tensor([shape[axis + 1 :].numel() for axis in range(4)])).sum(1)
    return cells.masked_fill(((coords < 0) | (coords >= coords.new_tensor(shape))).any(1), -2)


def _cells_by_run(geometry: Tensor, lengths: Tensor, starts: Tensor, shape: torch.Size) -> Tensor:
    rows = torch.arange(len(geometry), device=geometry.device)
    if not len(starts):
        return rows.fill_(-1)
    starts = starts.long()
    runs = torch.searchsorted(starts, rows, right=True) - 1
    is_in_a_run = (runs >= 0) & (rows < (starts + lengths)[runs])
    return torch.where(is_in_a_run, _cells(geometry[starts], shape)[runs], -1)


def _sum_into(features: Tensor, cells: Tensor, shape: torch.Size) -> Tensor:
    return sparse.scatter(features, cells, num_rows=shape.numel()).view(*shape, features.shape[1])


def pool(features: Tensor, geometry: Tensor, *sizes: int) -> Tensor:
    """`[B, D, H, W, C]`, from rows in any order. Differentiable."""
    shape = torch.Size(map(int, sizes))
    return _sum_into(features, _cells(geometry, shape), shape)


def bev_pool_forward(
    x: Tensor, geometry: Tensor, lengths: Tensor, starts: Tensor, b: int, d: int, h: int, w: int
) -> Tensor:
    """Return `[B, D, H, W, C]`, with each run's sum at the cell of its first row."""
    shape = torch.Size(map(int, (b, d, h, w)))
    return _sum_into(x.detach(), _cells_by_run(geometry, lengths, starts, shape), shape)


def bev_pool_backward(
    grad: Tensor, geometry: Tensor, lengths: Tensor, starts: Tensor, b: int, d: int, h: int, w: int
) -> Tensor:
    """Return the gradient of `x`."""
    shape = torch.Size(map(int, (b, d, h, w)))
    return sparse.gather(grad.flatten(0, 3), _cells_by_run(geometry, lengths, starts, shape))
