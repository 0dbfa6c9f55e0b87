"""The functions that take several reductions. Their `eps` and 1e-6 are torch_scatter's."""

import torch
from torch import Tensor

from gatherops.compat._torch_scatter.by_index import scatter
from gatherops.compat._torch_scatter.reductions import broadcast

__all__ = ["scatter_log_softmax", "scatter_logsumexp", "scatter_softmax", "scatter_std"]


def _at_members(reduced: Tensor, src: Tensor, index: Tensor, dim: int) -> Tensor:
    return reduced.gather(dim, broadcast(index, src, dim))


def _peaks(src: Tensor, index: Tensor, dim: int, dim_size: int | None) -> Tensor:
    """What to take from each group so that its exponentials do not overflow."""
    if not src.is_floating_point():
        raise ValueError("torch_scatter: a softmax or a logsumexp needs floating-point data")
    return scatter(src.detach(), index, dim, None, dim_size, "max")


def scatter_softmax(
    src: Tensor, index: Tensor, dim: int = -1, dim_size: int | None = None
) -> Tensor:
    """The softmax within each group."""
    peaks = _peaks(src, index, dim, dim_size)
    powers = (src - _at_members(peaks, src, index, dim)).exp()
    return powers / _at_members(scatter(powers, index, dim, None, peaks.size(dim)), src, index, dim)


def scatter_log_softmax(
    src: Tensor, index: Tensor, dim: int = -1, eps: float = 1e-12, dim_size: int | None = None
) -> Tensor:
    """Its logarithm."""
    peaks = _peaks(src, index, dim, dim_size)
    lowered = src - _at_members(peaks, src, index, dim)
    totals = scatter(lowered.exp(), index, dim, None, peaks.size(dim))
    return lowered - _at_members((totals + eps).log(), src, index, dim)


def scatter_logsumexp(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    eps: float = 1e-12,
) -> Tensor:
    """It includes what `out` holds. A group with no term above -inf keeps that, or is 0."""
    peaks = _peaks(src, index, dim, dim_size if out is None else out.size(dim))
    lowered = src - _at_members(peaks.nan_to_num(), src, index, dim)
    totals = scatter(lowered.exp(), index, dim, None, peaks.size(dim))
    result = (totals + eps).log() + peaks
    if out is None:
        return result.masked_fill(totals == 0, 0)
    held = out.clone()
    return out.copy_(torch.where(totals == 0, held, torch.logaddexp(result, held)))


def scatter_std(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: int | None = None,
    unbiased: bool = True,
) -> Tensor:
    """Each group's standard deviation. `out` collects the squared deviations."""
    means = scatter(src, index, dim, None, dim_size if out is None else out.size(dim), "mean")
    counts = scatter(torch.ones_like(src), index, dim, None, means.size(dim))
    deviations = src - _at_members(means, src, index, dim)
    squares = scatter(deviations.square(), index, dim, out, means.size(dim))
    return (squares / ((counts - int(unbiased)).clamp(min=1) + 1e-6)).sqrt()
