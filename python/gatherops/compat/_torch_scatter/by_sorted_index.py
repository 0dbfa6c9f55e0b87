"""Reductions along the last axis of a sorted index. They include what `out` holds."""

import torch
from torch import Tensor

from gatherops.compat._torch_scatter import reductions  # noqa: F401  It defines the ops.

__all__ = [
    "gather_coo",
    "segment_add_coo",
    "segment_coo",
    "segment_max_coo",
    "segment_mean_coo",
    "segment_min_coo",
    "segment_sum_coo",
]


def segment_coo(
    src: Tensor,
    index: Tensor,
    out: Tensor | None = None,
    dim_size: int | None = None,
    reduce: str = "sum",
) -> Tensor:
    """Any of the reductions below, by name."""
    result: Tensor = torch.ops.gatherops_scatter.reduce(
        src, index, index.dim() - 1, out, dim_size, reduce, "trunc", False
    )[0]
    return result


def segment_sum_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each group's sum."""
    return segment_coo(src, index, out, dim_size, "sum")


def segment_mean_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> Tensor:
    """Each group's mean."""
    return segment_coo(src, index, out, dim_size, "mean")


def segment_min_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's minimum, and its place in `src`. An empty group has 0 and the axis's length."""
    values, places = torch.ops.gatherops_scatter.reduce(
        src, index, index.dim() - 1, out, dim_size, "min", "trunc", True
    )
    return values, places


def segment_max_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: int | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its place in `src`. An empty group has 0 and the axis's length."""
    values, places = torch.ops.gatherops_scatter.reduce(
        src, index, index.dim() - 1, out, dim_size, "max", "trunc", True
    )
    return values, places


def gather_coo(src: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    """Each group's row, once for each of its members."""
    result: Tensor = torch.ops.gatherops_scatter.gather_coo(src, index, out)
    return result


segment_add_coo = segment_sum_coo
