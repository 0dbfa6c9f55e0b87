"""From coordinates to rows: the functions, and the torch ops behind them."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops._ops.sparse.gather import gather
from gatherops._torch import checks
from gatherops._torch.op import Op


class FindArgs(NamedTuple):
    coords: Tensor
    queries: Tensor


class UniqueArgs(NamedTuple):
    coords: Tensor


class AddArgs(NamedTuple):
    features: Tensor
    coords: Tensor
    other_features: Tensor | None = None
    other_coords: Tensor | None = None


def find(coords: Tensor, queries: Tensor) -> Tensor:
    """The lowest row of `coords` that equals each query, or -1, as `[M]` int64.

    Args:
        coords: `[N, columns]`, int32 or int64, with any values.
        queries: `[M, columns]`, likewise.
    """
    _require_coordinates("sparse.find", coords=coords, queries=queries)
    return _find_op(FindArgs(coords, queries))


def unique(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct coordinate, ascending, and each row's place among those.

    Both are int64, and `coords[first_rows][inverse]` equals `coords`.
    """
    _require_coordinates("sparse.unique", coords=coords)
    return _unique_op(UniqueArgs(coords))


def add_rows(
    name: str, features: Sequence[Tensor], coords: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """The sum at each distinct coordinate, and those in the order in which they first appear."""
    if any(x.shape[1] != features[0].shape[1] for x in features):
        channels = [x.shape[1] for x in features]
        raise ValueError(f"{name}: the tensors must have equal numbers of channels, got {channels}")
    terms = list(zip(_promoted(features), _promoted(coords), strict=True))
    sums, sites, _ = _add_op(AddArgs(*terms[0], *(terms[1] if len(terms) > 1 else ())))
    for term in terms[2:]:
        sums, sites, _ = _add_op(AddArgs(sums, sites, *term))
    return sums, sites


def _promoted(tensors: Sequence[Tensor]) -> list[Tensor]:
    dtype = reduce(torch.promote_types, [x.dtype for x in tensors])
    return [x.to(dtype) for x in tensors]


def _require_coordinates(op_name: str, **arguments: Tensor) -> None:
    checks.require_tensors(op_name, **arguments)
    checks.require_indices(op_name, **arguments)
    checks.require_rank(op_name, 2, "[N, columns]", **arguments)


def _new_indices(like: Tensor, count: Any) -> Tensor:
    return like.new_empty((count,), dtype=torch.int64)


def _fake_unique(args: UniqueArgs) -> tuple[Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size()
    return _new_indices(args.coords, count), _new_indices(args.coords, args.coords.shape[0])


def _fake_add(args: AddArgs) -> tuple[Tensor, Tensor, Tensor]:
    features, coords, _, other = args
    count = torch.library.get_ctx().new_dynamic_size()
    return (
        features.new_empty((count, features.shape[1])),
        coords.new_empty((count, coords.shape[1])),
        _new_indices(coords, coords.shape[0] + (0 if other is None else other.shape[0])),
    )


def _differentiate_add(
    args: AddArgs, needs: Sequence[str], kept: Sequence[Tensor], grad: Tensor, *_: Any
) -> dict[str, Tensor | None]:
    others = 0 if args.other_coords is None else args.other_coords.shape[0]
    parts = kept[0].split_with_sizes([args.coords.shape[0], others])
    rows = {"features": parts[0], "other_features": parts[1]}
    return {name: gather(grad, rows[name]) for name in needs}


_find_op = Op("sparse_find", FindArgs, lambda x: _new_indices(x.coords, x.queries.shape[0]))
_unique_op = Op("sparse_unique", UniqueArgs, _fake_unique)
_add_op = Op("sparse_add", AddArgs, _fake_add)
_add_op.define_gradient(
    _differentiate_add,
    drops=lambda *_: ["features", "other_features"],
    keeps=lambda _, results: results[2:],
)
