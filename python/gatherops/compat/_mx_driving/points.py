"""The neighbours, sampling, grouping and interpolation of `mx_driving`. Rows are int32."""

from torch import Tensor

from gatherops.compat._shared import clouds, grouping
from gatherops.compat._shared.clouds import dense

__all__ = [
    "furthest_point_sample_with_dist",
    "furthest_point_sampling",
    "group_points",
    "knn",
    "npu_furthest_point_sampling",
    "npu_group_points",
    "three_interpolate",
    "three_nn",
]


def knn(k: int, xyz: Tensor, center_xyz: Tensor | None = None, transposed: bool = False) -> Tensor:
    """`[B, k, M]`, nearest first. The clouds are `[B, 3, N]` if transposed."""
    points, queries = (
        x.mT if transposed else x for x in (xyz, xyz if center_xyz is None else center_xyz)
    )
    rows, _ = clouds.nearest_in_sample(dense(points), dense(queries), k)
    return rows.view(*queries.shape[:2], k).mT.int().contiguous()


def three_nn(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """`[B, M, 3]` distances and rows."""
    rows, squares = clouds.nearest_in_sample(dense(source), dense(target), 3)
    shape = *target.shape[:2], 3
    return squares.sqrt().to(source.dtype).view(shape), rows.int().view(shape)


def furthest_point_sampling(point_xyz: Tensor, num_points: int) -> Tensor:
    """`[B, num_points]`."""
    return clouds.farthest_in_sample(dense(point_xyz), num_points).int()


def furthest_point_sample_with_dist(points_dist: Tensor, num_points: int) -> Tensor:
    """The same, from a table of distances."""
    return clouds.farthest_by_distances(points_dist, num_points).int()


def group_points(features: Tensor, indices: Tensor) -> Tensor:
    """`[B, C, M, nsample]`. Differentiable."""
    return grouping.group(features, indices)


def three_interpolate(features: Tensor, indices: Tensor, weight: Tensor) -> Tensor:
    """`[B, C, M]`. Differentiable in the features."""
    return grouping.interpolate(features, indices, weight.detach()).contiguous()


npu_furthest_point_sampling, npu_group_points = furthest_point_sampling, group_points
