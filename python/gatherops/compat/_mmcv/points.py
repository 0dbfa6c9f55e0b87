"""The neighbours, sampling, grouping and interpolation of `mmcv._ext`."""

from torch import Tensor

from gatherops.compat._shared import clouds, grouping
from gatherops.compat._shared.buffers import accumulate, fill
from gatherops.compat._shared.clouds import dense, stacked

__all__ = [
    "ball_query_forward",
    "furthest_point_sampling_forward",
    "furthest_point_sampling_with_dist_forward",
    "gather_points_backward",
    "gather_points_forward",
    "group_points_backward",
    "group_points_forward",
    "knn_forward",
    "stack_ball_query_forward",
    "stack_group_points_backward",
    "stack_group_points_forward",
    "three_interpolate_backward",
    "three_interpolate_forward",
    "three_nn_forward",
]


def ball_query_forward(
    queries: Tensor,
    points: Tensor,
    idx: Tensor,
    b: int,
    n: int,
    m: int,
    min_radius: float,
    max_radius: float,
    nsample: int,
) -> None:
    """An empty ball is zeros."""
    found = clouds.ball_in_sample(dense(points), dense(queries), max_radius, nsample, 0, min_radius)
    fill((idx, found))


def stack_ball_query_forward(
    queries: Tensor,
    query_counts: Tensor,
    points: Tensor,
    point_counts: Tensor,
    idx: Tensor,
    max_radius: float,
    nsample: int,
) -> None:
    """An empty ball starts with -1."""
    both = stacked(points, point_counts), stacked(queries, query_counts)
    fill((idx, clouds.ball_in_sample(*both, max_radius, nsample, -1)))


def knn_forward(
    points: Tensor,
    queries: Tensor,
    idx: Tensor,
    dist2: Tensor,
    b: int,
    n: int,
    m: int,
    nsample: int,
) -> None:
    """Nearest first."""
    rows, distances = clouds.nearest_in_sample(dense(points), dense(queries), nsample, clouds.FAR)
    fill((idx, rows), (dist2, distances))


def three_nn_forward(
    queries: Tensor, points: Tensor, dist2: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    """Nearest first."""
    rows, distances = clouds.nearest_in_sample(dense(points), dense(queries), 3)
    fill((idx, rows), (dist2, distances))


def furthest_point_sampling_forward(
    points: Tensor, temp: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    """`temp` is the original's scratch memory."""
    fill((idx, clouds.farthest_in_sample(dense(points), m)))


def furthest_point_sampling_with_dist_forward(
    distances: Tensor, temp: Tensor, idx: Tensor, b: int, n: int, m: int
) -> None:
    """The same, from a table of distances."""
    fill((idx, clouds.farthest_by_distances(distances, m)))


def group_points_forward(features: Tensor, idx: Tensor, out: Tensor, *_: int, **__: int) -> None:
    """The sizes that follow are those of the tensors."""
    fill((out, grouping.group(features.detach(), idx)))


def group_points_backward(grad: Tensor, idx: Tensor, out: Tensor, *_: int, **__: int) -> None:
    """Add the features' gradient to `out`."""
    accumulate(out, grouping.group_gradient(grad, idx, out.shape[2]))


gather_points_forward, gather_points_backward = group_points_forward, group_points_backward


def stack_group_points_forward(
    features: Tensor,
    feature_counts: Tensor,
    idx: Tensor,
    idx_counts: Tensor,
    out: Tensor,
    *_: int,
    **__: int,
) -> None:
    """`[M, C, nsample]`."""
    fill((out, grouping.group_stacked(features, feature_counts, idx, idx_counts)))


def stack_group_points_backward(
    grad: Tensor,
    idx: Tensor,
    idx_counts: Tensor,
    feature_counts: Tensor,
    out: Tensor,
    *_: int,
    **__: int,
) -> None:
    """Add the features' gradient to `out`."""
    accumulate(out, grouping.group_stacked_gradient(grad, out, feature_counts, idx, idx_counts))


def three_interpolate_forward(
    features: Tensor, idx: Tensor, weight: Tensor, out: Tensor, *_: int, **__: int
) -> None:
    """`[B, C, M]`."""
    fill((out, grouping.interpolate(features.detach(), idx, weight.detach())))


def three_interpolate_backward(
    grad: Tensor, idx: Tensor, weight: Tensor, out: Tensor, *_: int, **__: int
) -> None:
    """Add the features' gradient to `out`."""
    accumulate(out, grouping.interpolate_gradient(grad, idx, weight, out.shape[2]))
