"""Batches of point clouds as PointNet++ and its descendants hold them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops import points as native
from gatherops import sparse
from gatherops._torch import checks

# The distance that the originals start a search from.
FAR = 1e10
# Its square is just above the least normal float32, so its ball holds only the centre.
AT_THE_CENTRE = 2e-19


class Clouds(NamedTuple):
    """Rows of all the samples, and the offsets that divide them."""

    rows: Tensor
    offsets: Tensor

    def samples(self) -> Tensor:
        """Each row's sample."""
        return torch.repeat_interleave(self.offsets.diff(), output_size=len(self.rows))


def dense(batch: Tensor) -> Clouds:
    """From `[B, N, C]`."""
    checks.require_tensors("gatherops.compat", points=batch)
    checks.require_rank("gatherops.compat", 3, "[B, N, C]", points=batch)
    offsets = torch.arange(len(batch) + 1, device=batch.device) * batch.shape[1]
    return Clouds(batch.flatten(0, 1), offsets)


def stacked(rows: Tensor, counts: Tensor) -> Clouds:
    """From each sample's number of rows."""
    return ending_at(rows, counts.long().cumsum(0))


def ending_at(rows: Tensor, ends: Tensor) -> Clouds:
    """From offsets with no leading zero."""
    return Clouds(rows, pad(ends.long(), (1, 0)).to(rows.device))


def starts_for(points: Clouds, queries: Clouds) -> Tensor:
    """`[M, 1]`: the first row of `points` in each query's sample."""
    return points.offsets[queries.samples()][:, None]


def nearest(points: Clouds, queries: Clouds, k: int) -> tuple[Tensor, Tensor]:
    """`points.knn`, without a gradient."""
    both = points.rows.detach(), queries.rows.detach()
    return native.knn(*both, k, point_offsets=points.offsets, query_offsets=queries.offsets)


def nearest_in_sample(
    points: Clouds, queries: Clouds, k: int, spare: float = math.inf
) -> tuple[Tensor, Tensor]:
    """Rows are counted from the sample's first. A spare slot holds 0 and `spare`."""
    rows, distances = nearest(points, queries, k)
    return (rows - starts_for(points, queries)).clamp(min=0), distances.masked_fill(rows < 0, spare)


def in_ball(
    points: Clouds,
    queries: Clouds,
    radius: float,
    k: int,
    min_radius: float = 0.0,
    core_radius: float = AT_THE_CENTRE,
) -> Tensor:
    """`points.ball_query`, but `min_radius` excludes nothing within `core_radius`."""

    def search(inner: float, outer: float) -> Tensor:
        offsets = {"point_offsets": points.offsets, "query_offsets": queries.offsets}
        return native.ball_query(points.rows, queries.rows, outer, k, min_radius=inner, **offsets)

    if min_radius <= core_radius:
        return search(0.0, max(radius, core_radius))
    both = torch.cat([search(0.0, core_radius), search(min_radius, radius)], 1)
    past = len(points.rows)
    lowest = both.masked_fill(both < 0, past).sort(1).values[:, :k]
    return lowest.masked_fill(lowest == past, -1)


def repeat_first_hit(rows: Tensor, if_empty: int) -> Tensor:
    """Spare slots take the first row. An empty ball is `if_empty`, and then zeros."""
    padded = torch.where(rows < 0, rows[:, :1], rows).clamp(min=0)
    padded[:, :1].masked_fill_(rows[:, :1] < 0, if_empty)
    return padded


def ball_in_sample(
    points: Clouds, queries: Clouds, radius: float, k: int, if_empty: int, min_radius: float = 0.0
) -> Tensor:
    """Rows are counted from the sample's first, and padded by `repeat_first_hit`."""
    rows = in_ball(points, queries, radius, k, min_radius)
    return repeat_first_hit(rows - starts_for(points, queries), if_empty)


def farthest_in_sample(points: Clouds, count: int) -> Tensor:
    """`[B, count]`, from each sample's first row, which follows its last distinct point."""
    rows = native.farthest_points(points.rows, count, point_offsets=points.offsets)
    # Adding zero makes -0 and 0 the same bits.
    bits = (sparse.gather(points.rows.detach(), rows.flatten()).double() + 0).view(torch.int64)
    samples = torch.arange(len(rows), device=rows.device).repeat_interleave(count)
    first_rows, _ = sparse.unique(torch.cat([samples[:, None], bits], 1))
    is_new = torch.zeros_like(samples).index_fill_(0, first_rows, 1).view_as(rows)
    return (rows - points.offsets[:-1, None]).clamp(min=0) * is_new


def farthest_of_each(points: Clouds, counts: Tensor) -> Tensor:
    """So many rows of each sample, one sample after another, numbered through the batch."""
    most = int(counts.max()) if len(counts) else 0
    rows = farthest_in_sample(points, most) + points.offsets[:-1, None]
    return rows[torch.arange(most, device=rows.device) < counts.to(rows.device)[:, None]]


@torch.no_grad()
def farthest_by_distances(distances: Tensor, count: int) -> Tensor:
    """`[B, count]` from a table `[B, N, N]`, whose distances may be in any space."""
    samples = torch.arange(len(distances), device=distances.device)
    gaps = torch.full(distances.shape[:2], FAR, device=distances.device)
    rows = samples.new_zeros((len(distances), count))
    for step in range(1, count):
        gaps = torch.minimum(gaps, distances[samples, rows[:, step - 1]])
        rows[:, step] = gaps.argmax(1)
    return rows
