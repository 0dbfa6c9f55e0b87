"""gatherops in place of Pointcept's `pointops`. An offset is the end of each sample's rows."""

import torch
from torch import Tensor

from gatherops import sparse
from gatherops.compat._shared import clouds
from gatherops.compat._shared.clouds import Clouds, ending_at

__all__ = [
    "aggregation",
    "attention_fusion_step",
    "attention_relation_step",
    "batch2offset",
    "farthest_point_sampling",
    "grouping",
    "grouping2",
    "interpolation",
    "interpolation2",
    "knn_query",
    "knn_query_and_group",
    "offset2batch",
    "query_and_group",
    "random_ball_query",
    "subtraction",
]
SERVES_ANY_NAME = True

# A ball holds the points this near its centre, whatever its least radius.
_CORE_RADIUS = 1e-5**0.5


def _points_and_queries(
    xyz: Tensor, offset: Tensor, new_xyz: Tensor | None, new_offset: Tensor | None
) -> tuple[Clouds, Clouds]:
    points = ending_at(xyz.detach(), offset)
    if new_xyz is None or new_offset is None:
        return points, points
    return points, ending_at(new_xyz.detach(), new_offset)


def _found(rows: Tensor, squares: Tensor) -> tuple[Tensor, Tensor]:
    return rows.int(), squares.float().masked_fill(rows < 0, clouds.FAR).sqrt()


def knn_query(
    nsample: int,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`[M, nsample]` rows and their distances, nearest first. A spare slot holds -1 and 1e5."""
    return _found(*clouds.nearest(*_points_and_queries(xyz, offset, new_xyz, new_offset), nsample))


def random_ball_query(
    nsample: int,
    max_radius: float,
    min_radius: float,
    xyz: Tensor,
    offset: Tensor,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same for the points of each ball that come first in a random order of their sample."""
    points, queries = _points_and_queries(xyz, offset, new_xyz, new_offset)
    order = torch.randperm(len(xyz), device=xyz.device)
    order = order[points.samples()[order].argsort(stable=True)]
    shuffled = points._replace(rows=points.rows[order])
    rows = clouds.in_ball(shuffled, queries, max_radius, nsample, min_radius, _CORE_RADIUS)
    rows = torch.cat([order, order.new_tensor([-1])])[rows]
    return _found(rows, (grouping2(points.rows, rows) - queries.rows[:, None]).square().sum(2))


def farthest_point_sampling(xyz: Tensor, offset: Tensor, new_offset: Tensor) -> Tensor:
    """The rows of each sample, up to its `new_offset`."""
    counts = ending_at(xyz, new_offset).offsets.diff()
    return clouds.farthest_of_each(ending_at(xyz, offset), counts).int()


def grouping2(input: Tensor, idx: Tensor) -> Tensor:
    """`[M, nsample, C]`. A spare slot is zeros."""
    return sparse.gather(input, idx.flatten()).view(*idx.shape, input.shape[1])


def grouping(
    idx: Tensor, feat: Tensor, xyz: Tensor, new_xyz: Tensor | None = None, with_xyz: bool = False
) -> Tensor:
    """The same in float32 or wider, and `with_xyz` after each point's place from its query."""
    grouped = grouping2(feat, idx).to(torch.promote_types(feat.dtype, torch.float32))
    if not with_xyz:
        return grouped
    places = grouping2(xyz, idx) - (xyz if new_xyz is None else new_xyz)[:, None]
    return torch.cat([places.masked_fill(idx[..., None] < 0, 0), grouped], 2)


def interpolation(
    xyz: Tensor, new_xyz: Tensor, feat: Tensor, offset: Tensor, new_offset: Tensor, k: int = 3
) -> Tensor:
    """The mean of each new point's neighbours, weighted by their inverse distances."""
    rows, distances = knn_query(k, xyz, offset, new_xyz, new_offset)
    weights = (distances + 1e-8).reciprocal()
    return sparse.gather(feat.float(), rows, weights / weights.sum(1, keepdim=True))


interpolation2 = interpolation


def subtraction(input1: Tensor, input2: Tensor, idx: Tensor) -> Tensor:
    """`[N, nsample, C]`: each row of `input1`, less its neighbours in `input2`."""
    return input1[:, None] - grouping2(input2, idx)


def aggregation(input: Tensor, position: Tensor, weight: Tensor, idx: Tensor) -> Tensor:
    """`[N, C]`: the sum of the neighbours and their positions. The weights repeat along C."""
    channels = torch.arange(input.shape[1], device=input.device) % weight.shape[2]
    return ((grouping2(input, idx) + position) * weight[..., channels]).sum(1)


def _rows_of(groups: Tensor, rows: Tensor) -> Tensor:
    return sparse.gather(groups.flatten(1), rows).view(len(rows), *groups.shape[1:])


def attention_relation_step(
    query: Tensor, key: Tensor, weight: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """`[M, G]`: a weighted dot product for each pair. As in pointops, the weight is constant."""
    return (_rows_of(query, index_target) * _rows_of(key, index_refer) * weight.detach()).sum(2)


def attention_fusion_step(
    weight: Tensor, value: Tensor, index_target: Tensor, index_refer: Tensor
) -> Tensor:
    """`[N, G, C]`: each target's weighted sum of the values that it refers to."""
    terms = weight[..., None] * _rows_of(value, index_refer)
    return sparse.scatter(terms.flatten(1), index_target, num_rows=len(value)).view(value.shape)


def knn_query_and_group(
    feat: Tensor,
    xyz: Tensor,
    offset: Tensor | None = None,
    new_xyz: Tensor | None = None,
    new_offset: Tensor | None = None,
    idx: Tensor | None = None,
    nsample: int | None = None,
    with_xyz: bool = False,
) -> tuple[Tensor, Tensor]:
    """`grouping` of `idx`, which is by default that of `knn_query`, and `idx`."""
    if idx is None:
        if nsample is None or offset is None:
            raise ValueError("knn_query_and_group: without idx, nsample and offset must be given")
        idx, _ = knn_query(nsample, xyz, offset, new_xyz, new_offset)
    return grouping(idx, feat, xyz, new_xyz, with_xyz), idx


def query_and_group(
    nsample: int,
    xyz: Tensor,
    new_xyz: Tensor,
    feat: Tensor,
    idx: Tensor | None,
    offset: Tensor,
    new_offset: Tensor,
    dilation: int = 0,
    with_feat: bool = True,
    with_xyz: bool = True,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same, with `dilation` neighbours skipped after each, or fewer in a small sample."""
    if idx is None:
        points, queries = _points_and_queries(xyz, offset, new_xyz, new_offset)
        reach = (nsample - 1) * (dilation + 1)
        rows, _ = clouds.nearest(points, queries, reach + 1)
        last = (points.offsets.diff() - 1).clamp(0, reach)[queries.samples(), None]
        slots = torch.arange(nsample, device=xyz.device) * last // max(nsample - 1, 1)
        idx = rows.gather(1, slots).int()
    return (grouping(idx, feat, xyz, new_xyz, with_xyz), idx) if with_feat else idx


def offset2batch(offset: Tensor) -> Tensor:
    """Each row's sample."""
    return torch.repeat_interleave(ending_at(offset, offset).offsets.diff())


def batch2offset(batch: Tensor) -> Tensor:
    """The reverse of `offset2batch`."""
    return torch.bincount(batch).cumsum(0, dtype=torch.int32)
