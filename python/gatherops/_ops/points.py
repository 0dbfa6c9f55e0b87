"""Neighbours and samples of point clouds: the functions, and the torch ops behind them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops._ops.sparse.gather import gather, scatter
from gatherops._torch import checks
from gatherops._torch.op import Op
from gatherops._torch.tensors import as_wide_as, sum_dtype, widened


class KnnArgs(NamedTuple):
    points: Tensor
    queries: Tensor
    k: int
    point_offsets: Tensor | None
    query_offsets: Tensor | None


class BallArgs(NamedTuple):
    points: Tensor
    queries: Tensor
    radius: float
    k: int
    min_radius: float
    point_offsets: Tensor | None
    query_offsets: Tensor | None


class FarthestArgs(NamedTuple):
    points: Tensor
    count: int  # type: ignore[assignment]
    point_offsets: Tensor | None


def knn(
    points: Tensor,
    queries: Tensor,
    k: int,
    *,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each query's `k` nearest points, nearest first.

    Args:
        points: `[N, 3]`.
        queries: `[M, 3]`.
        k: How many to find.
        point_offsets: `[B + 1]`, from 0 to N. They divide a batch into its clouds.
        query_offsets: `[B + 1]`, from 0 to M. Give both or neither.

    Returns:
        `[M, k]` int64 rows of `points`, and their squared distances, which are differentiable.
        Those are float32, or float64 if either input is. A spare slot holds -1 and infinity.
    """
    name = "points.knn"
    _require_clouds(name, points=points, queries=queries)
    _require_offsets(name, point_offsets=point_offsets, query_offsets=query_offsets)
    both = as_wide_as(points, queries), as_wide_as(queries, points)
    return _knn_op(KnnArgs(*both, checks.row_count(name, "k", k), point_offsets, query_offsets))


def ball_query(
    points: Tensor,
    queries: Tensor,
    radius: float,
    k: int,
    *,
    min_radius: float = 0.0,
    point_offsets: Tensor | None = None,
    query_offsets: Tensor | None = None,
) -> Tensor:
    """For each query, the `k` lowest rows with `min_radius <= distance < radius`, ascending.

    The result is `[M, k]` int64, and a spare slot holds -1. `knn` explains the other arguments.
    """
    name = "points.ball_query"
    _require_clouds(name, points=points, queries=queries)
    _require_offsets(name, point_offsets=point_offsets, query_offsets=query_offsets)
    return _ball_op(
        BallArgs(
            as_wide_as(points.detach(), queries),
            as_wide_as(queries.detach(), points),
            checks.real(name, "radius", radius),
            checks.row_count(name, "k", k),
            checks.real(name, "min_radius", min_radius),
            point_offsets,
            query_offsets,
        )
    )


def farthest_points(points: Tensor, count: int, *, point_offsets: Tensor | None = None) -> Tensor:
    """From each cloud's first row on, the row that is farthest from all those before it.

    The result is `[count]` int64, or `[B, count]` with offsets. No row comes twice, and a spare
    slot holds -1. `knn` explains the other arguments.
    """
    name = "points.farthest_points"
    _require_clouds(name, points=points)
    _require_offsets(name, point_offsets=point_offsets)
    count = checks.row_count(name, "count", count)
    return _farthest_op(FarthestArgs(points.detach(), count, point_offsets))


def _require_clouds(op_name: str, **arguments: Tensor) -> None:
    checks.require_tensors(op_name, **arguments)
    checks.require_rank(op_name, 2, "[N, 3]", **arguments)


def _require_offsets(op_name: str, **arguments: Tensor | None) -> None:
    given = checks.present(**arguments)
    checks.require_tensors(op_name, **given)
    checks.require_rank(op_name, 1, "[B + 1]", **given)
    for name, offsets in given.items():
        if offsets.shape[0] == 0:
            raise ValueError(f"{op_name}: {name} must have shape [B + 1], got [0]")


def _new_rows(args: KnnArgs | BallArgs) -> Tensor:
    return args.points.new_empty((args.queries.shape[0], args.k), dtype=torch.int64)


def _fake_knn(args: KnnArgs) -> tuple[Tensor, Tensor]:
    rows = _new_rows(args)
    return rows, rows.new_empty(rows.shape, dtype=sum_dtype(args.points))


def _fake_farthest(args: FarthestArgs) -> Tensor:
    clouds = () if args.point_offsets is None else (args.point_offsets.shape[0] - 1,)
    return args.points.new_empty((*clouds, args.count), dtype=torch.int64)


def _differentiate(
    args: KnnArgs, _: Any, kept: Sequence[Tensor], __: Any, grad: Tensor
) -> dict[str, Tensor | None]:
    (rows,) = kept
    neighbours = gather(widened(args.points), rows.flatten()).view(*rows.shape, 3)
    is_found = (rows >= 0)[..., None]
    gaps = torch.where(is_found, neighbours - widened(args.queries)[:, None], 0)
    pulls = 2 * gaps * torch.where(is_found, grad[..., None], 0)
    on_points = scatter(pulls.flatten(0, 1), rows.flatten(), num_rows=args.points.shape[0])
    return {
        "points": on_points.to(args.points.dtype),
        "queries": -pulls.sum(1).to(args.queries.dtype),
    }


_knn_op = Op("knn", KnnArgs, _fake_knn)
_knn_op.define_gradient(_differentiate, keeps=lambda _, results: results[:1])
_ball_op = Op("ball_query", BallArgs, _new_rows)
_farthest_op = Op("farthest_points", FarthestArgs, _fake_farthest)
