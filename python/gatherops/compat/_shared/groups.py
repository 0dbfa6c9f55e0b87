"""Bookkeeping on rows that belong to numbered groups."""

import torch
from torch import Tensor


def ranks_in_sorted(groups: Tensor) -> Tensor:
    """Each row's place in its group, for groups that ascend."""
    groups = groups.contiguous()
    return torch.arange(len(groups), device=groups.device) - torch.searchsorted(groups, groups)


def ranks_in(groups: Tensor) -> Tensor:
    """Each row's place in its group, by row order."""
    ascending, order = groups.sort(stable=True)
    return torch.empty_like(order).scatter_(0, order, ranks_in_sorted(ascending))


def first_members(groups: Tensor, members: Tensor, num_groups: int, k: int) -> Tensor:
    """`[num_groups, k]`: the first members of each group, then -1. The groups ascend."""
    table = members.new_full((num_groups, k + 1), -1)
    table[groups, ranks_in_sorted(groups).clamp(max=k)] = members
    return table[:, :k]


def winners(values: Tensor, groups: Tensor, best: Tensor, dim: int = 0) -> Tensor:
    """Where along `dim` each group's `best` first occurs, or the length of `dim` if nowhere.

    `groups` has the shape of `values`.
    """
    length = values.shape[dim]
    places = torch.arange(length, device=values.device).view(-1, *[1] * (values.dim() - dim - 1))
    is_best = (values == best.gather(dim, groups)) | values.isnan()
    nowhere = torch.full_like(best, length, dtype=torch.int64)
    return nowhere.scatter_reduce_(dim, groups, torch.where(is_best, places, length), "amin")
