"""gatherops in place of `pointnet2_batch_cuda`: mmcv's functions, with the sizes first."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gatherops.compat._mmcv import points as mmcv

__all__ = [
    "ball_query_wrapper",
    "farthest_point_sampling_wrapper",
    "furthest_point_sampling_wrapper",
    "gather_points_grad_wrapper",
    "gather_points_wrapper",
    "group_points_grad_wrapper",
    "group_points_wrapper",
    "three_interpolate_grad_wrapper",
    "three_interpolate_wrapper",
    "three_nn_wrapper",
]
SERVES_ANY_NAME = True


def sizes_first(function: Callable[..., None], count: int) -> Callable[..., None]:
    """The function, with its last `count` arguments moved to the front."""

    def reordered(*arguments: Any) -> None:
        function(*arguments[count:], *arguments[:count])

    return reordered


farthest_point_sampling_wrapper = sizes_first(mmcv.furthest_point_sampling_forward, 3)
# Its name before OpenPCDet 0.5, and so in many forks.
furthest_point_sampling_wrapper = farthest_point_sampling_wrapper
gather_points_wrapper = sizes_first(mmcv.gather_points_forward, 4)
gather_points_grad_wrapper = sizes_first(mmcv.gather_points_backward, 4)
group_points_wrapper = sizes_first(mmcv.group_points_forward, 5)
group_points_grad_wrapper = sizes_first(mmcv.group_points_backward, 5)
three_nn_wrapper = sizes_first(mmcv.three_nn_forward, 3)
three_interpolate_wrapper = sizes_first(mmcv.three_interpolate_forward, 4)
three_interpolate_grad_wrapper = sizes_first(mmcv.three_interpolate_backward, 4)


def ball_query_wrapper(
    b: int, n: int, m: int, radius: float, k: int, queries: Tensor, points: Tensor, out: Tensor
) -> None:
    """An empty ball is zeros."""
    mmcv.ball_query_forward(queries, points, out, b, n, m, 0.0, radius, k)
