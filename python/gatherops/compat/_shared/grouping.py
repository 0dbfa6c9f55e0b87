"""Features at the rows that a neighbour search found, and their gradients."""

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._shared import clouds


def _for_each_channel(indices: Tensor, channels: int) -> Tensor:
    return indices.flatten(1).long()[:, None].expand(-1, channels, -1)


def group(features: Tensor, indices: Tensor) -> Tensor:
    """`[B, C, N]` at `[B, ...]` gives `[B, C, ...]`."""
    picked = features.gather(2, _for_each_channel(indices, features.shape[1]))
    return picked.view(*features.shape[:2], *indices.shape[1:])


def group_gradient(grad: Tensor, indices: Tensor, num_points: int) -> Tensor:
    """That of `group`'s features."""
    zeros = grad.new_zeros((*grad.shape[:2], num_points))
    return zeros.scatter_add_(2, _for_each_channel(indices, grad.shape[1]), grad.flatten(2))


def _through_batch(indices: Tensor, num_points: int) -> Tensor:
    starts = torch.arange(len(indices), device=indices.device) * num_points
    return (indices + starts[:, None, None]).flatten(0, 1)


def interpolate(features: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """`[B, C, N]` at `[B, M, K]`, weighted and summed, gives `[B, C, M]`."""
    rows = _through_batch(indices, features.shape[2])
    mixed = sparse.gather(features.mT.flatten(0, 1), rows, weights.flatten(0, 1))
    return mixed.view(*indices.shape[:2], features.shape[1]).mT


def interpolate_gradient(grad: Tensor, indices: Tensor, weights: Tensor, num_points: int) -> Tensor:
    """That of `interpolate`'s features."""
    rows, total = _through_batch(indices, num_points), len(grad) * num_points
    sums = sparse.scatter(grad.mT.flatten(0, 1), rows, weights.flatten(0, 1), num_rows=total)
    return sums.view(len(grad), num_points, grad.shape[1]).mT


def _stacked_rows(features: Tensor, counts: Tensor, indices: Tensor, ball_counts: Tensor) -> Tensor:
    # The last sample takes the balls that the counts leave over, and a row outside its sample is
    # zero. mmcv's own tests rely on both.
    balls = torch.arange(len(indices), device=indices.device)
    samples = torch.searchsorted(ball_counts[:-1].long().cumsum(0), balls, right=True)[:, None]
    rows = indices.long() + clouds.stacked(features, counts).offsets[samples]
    return rows.masked_fill((indices < 0) | (indices >= counts[samples]), -1).flatten()


def group_stacked(features: Tensor, counts: Tensor, indices: Tensor, ball_counts: Tensor) -> Tensor:
    """`[N, C]` at `[M, K]`, counted from each sample's first row, gives `[M, C, K]`."""
    rows = _stacked_rows(features, counts, indices, ball_counts)
    return sparse.gather(features.detach(), rows).view(*indices.shape, features.shape[1]).mT


def group_stacked_gradient(
    grad: Tensor, like: Tensor, counts: Tensor, indices: Tensor, ball_counts: Tensor
) -> Tensor:
    """That of `group_stacked`'s features, which are shaped as `like`."""
    rows = _stacked_rows(like, counts, indices, ball_counts)
    return sparse.scatter(grad.mT.flatten(0, 1), rows, num_rows=len(like))
