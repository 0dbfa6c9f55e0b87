"""Reductions of the segments between offsets. They overwrite `out`."""

import torch
from torch import Tensor

from gatherops.compat._torch_scatter import reductions  # noqa: F401  It defines the ops.

__all__ = [
    "gather_csr",
    "segment_add_csr",
    "segment_csr",
    "segment_max_csr",
    "segment_mean_csr",
    "segment_min_csr",
    "segment_sum_csr",
]


def segment_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None, reduce: str = "sum"
) -> Tensor:
    """Any of the reductions below, by name."""
    result: Tensor = torch.ops.gatherops_scatter.reduce_csr(src, indptr, out, reduce, False)[0]
    return result


def segment_sum_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each group's sum."""
    return segment_csr(src, indptr, out, "sum")


def segment_mean_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each group's mean."""
    return segment_csr(src, indptr, out, "mean")


def segment_min_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's minimum, and its place in `src`. An empty group has 0 and the axis's length."""
    values, places = torch.ops.gatherops_scatter.reduce_csr(src, indptr, out, "min", True)
    return values, places


def segment_max_csr(
    src: Tensor, indptr: Tensor, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each group's maximum, and its place in `src`. An empty group has 0 and the axis's length."""
    values, places = torch.ops.gatherops_scatter.reduce_csr(src, indptr, out, "max", True)
    return values, places


def gather_csr(src: Tensor, indptr: Tensor, out: Tensor | None = None) -> Tensor:
    """Each group's row, once for each of its members."""
    result: Tensor = torch.ops.gatherops_scatter.gather_csr(src, indptr, out)
    return result


segment_add_csr = segment_sum_csr
