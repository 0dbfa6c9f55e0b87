"""Reductions by an index in any order. They include what `out` holds."""

import torch
from torch import Tensor

from gatherops.compat._torch_scatter import reductions  # noqa: F401  It defines the ops.

__all__ = [
    "scatter",
    "scatter_add",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_sum",
]


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Any of the reductions below, by name."""
    result: Tensor = torch.ops.gatherops_scatter.reduce(
        src, index, dim, out, dim_size, reduce, "floor", False
    )[0]
    return result


def scatter_sum(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each group's sum."""
    return scatter(src, index, dim, out, dim_size, "sum")


def scatter_mul(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each group's product."""
    return scatter(src, index, dim, out, dim_size, "mul")


def scatter_mean(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> Tensor:
    """Each group's mean."""
    return scatter(src, index, dim, out, dim_size, "mean")


def scatter_min(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's minimum, and its place in `src`. An empty group has 0 and the axis's length."""
    values, places = torch.ops.gatherops_scatter.reduce(
        src, index, dim, out, dim_size, "min", "floor", True
    )
    return values, places


def scatter_max(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its place in `src`. An empty group has 0 and the axis's length."""
    values, places = torch.ops.gatherops_scatter.reduce(
        src, index, dim, out, dim_size, "max", "floor", True
    )
    return values, places


scatter_add = scatter_sum
