"""From points to the cells that hold them."""

import itertools

import torch
from torch import Tensor

from gatherops._torch import checks
from gatherops.compat._shared.strided_sites import Ints, floored_int32


def cells_of(name: str, points: Tensor, stride: Ints) -> Tensor:
    """Each point's coordinates, rounded down to a multiple of `stride`."""
    batch, *axes = floored_int32(name, points).unbind(1)
    return torch.stack([batch, *(x // t * t for x, t in zip(axes, stride, strict=True))], 1)


def corners_of(name: str, points: Tensor, stride: Ints) -> tuple[Tensor, Tensor]:
    """The sites around each point, `[N * 2^D, 1 + D]`, and multilinear weights, `[N, 2^D]`."""
    checks.require_tensors(name, coordinates=points)
    if points.shape[1:] != (1 + len(stride),):
        raise ValueError(
            f"{name}: coordinates must have shape [N, {1 + len(stride)}], got {list(points.shape)}"
        )
    lowest = cells_of(name, points, stride)
    steps = lowest.new_tensor(list(itertools.product((0,), *((0, t) for t in stride))))
    corners = lowest[:, None] + steps
    distances = (points.detach()[:, None, 1:] - corners[..., 1:]).abs() / steps[-1, 1:]
    return corners.flatten(0, 1), (1 - distances).prod(2)
