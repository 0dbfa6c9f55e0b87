"""gatherops in place of the two functions of `torch_cluster` that Pointcept calls."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops.compat._shared import clouds

__all__ = ["__version__", "grid_cluster", "knn"]
SERVES_ANY_NAME = True

__version__ = "1.6.3"


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """`[2, pairs]`: rows of y, and their nearest rows of x. `batch_size` is not needed."""
    x, y = (points[:, None] if points.dim() == 1 else points for points in (x, y))
    if cosine or x.shape[1] > 3:
        raise NotImplementedError(
            "torch_cluster.knn: gatherops has Euclidean distances in up to three dimensions, "
            f"got {x.shape[1]} and cosine={cosine}"
        )
    batches = [
        points.new_zeros(len(points), dtype=torch.int64) if batch is None else batch
        for points, batch in ((x, batch_x), (y, batch_y))
    ]
    if any((batch.diff() < 0).any() for batch in batches):
        raise ValueError("torch_cluster.knn: batch_x and batch_y must be sorted")
    samples = len(torch.cat(batches).bincount())
    points, queries = (
        clouds.stacked(pad(rows, (0, 3 - rows.shape[1])), batch.bincount(minlength=samples))
        for rows, batch in zip((x, y), batches, strict=True)
    )
    rows, _ = clouds.nearest(points, queries, k)
    return torch.stack([(rows >= 0).nonzero()[:, 0], rows[rows >= 0]])


def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """The number of each point's cell, with the first axis innermost."""
    pos = pos[:, None] if pos.dim() == 1 else pos
    start, end = pos.amin(0) if start is None else start, pos.amax(0) if end is None else end
    strides = pad(((end - start) / size).long()[:-1] + 1, (1, 0), value=1).cumprod(0)
    return (((pos - start) / size).long() * strides).sum(1)
