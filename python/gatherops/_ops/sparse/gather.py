"""From rows to other rows: the functions, and the torch ops behind them."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gatherops._ops.sparse.pool import require_rows
from gatherops._torch import checks
from gatherops._torch.op import Op

# As sparse::Reduction numbers them.
_SUM, _MEAN, _MAX, _MIN = range(4)
_REDUCTIONS = {"sum": _SUM, "mean": _MEAN, "max": _MAX, "min": _MIN}
_POOL_MODES = {"avg": _MEAN, "sum": _SUM, "max": _MAX}


class GatherArgs(NamedTuple):
    features: Tensor
    rows: Tensor
    weights: Tensor | None


class ScatterArgs(NamedTuple):
    values: Tensor
    rows: Tensor
    weights: Tensor | None
    num_rows: int
    reduce: int


class ScatterBackwardArgs(NamedTuple):
    grad_output: Tensor
    values: Tensor | None
    rows: Tensor
    weights: Tensor | None
    reduce: int
    wanted: Sequence[bool]  # The gradients of the values, and of the weights.


class GlobalPoolArgs(NamedTuple):
    features: Tensor
    samples: Tensor
    batch_size: int
    reduce: int


def gather(features: Tensor, rows: Tensor, weights: Tensor | None = None) -> Tensor:
    """`output[m] = sum over k of weights[m, k] * features[rows[m, k]]`, as `[M, C]`.

    Differentiable in the features and the weights.

    Args:
        features: `[N, C]`.
        rows: `[M, K]` or `[M]`, int32 or int64. An entry of -1 adds nothing.
        weights: Shaped as `rows`; by default ones.
    """
    require_rows("sparse.gather", features=features)
    _require_links("sparse.gather", rows, weights)
    return _gather_op(GatherArgs(features, rows, weights))


def scatter(
    values: Tensor,
    rows: Tensor,
    weights: Tensor | None = None,
    *,
    num_rows: int,
    reduce: str = "sum",
) -> Tensor:
    """Send each term, `weights[m, k] * values[m]`, to row `rows[m, k]`, and reduce them there.

    The result is `[num_rows, C]`, and is differentiable in the values and the weights. A row with
    no term is zero. With "sum", this is the transpose of `gather`.

    Args:
        values: `[M, C]`.
        rows: `[M, K]` or `[M]`, int32 or int64. An entry of -1 sends nothing.
        weights: Shaped as `rows`; by default ones.
        num_rows: The result's.
        reduce: "sum", "mean", "max" or "min". A mean divides by the number of terms. Of a tie, the
            first term gets the whole gradient.
    """
    name = "sparse.scatter"
    require_rows(name, values=values)
    _require_links(name, rows, weights)
    if rows.shape[0] != values.shape[0]:
        raise ValueError(
            f"{name}: rows must have an entry for each of the {values.shape[0]} values, "
            f"got shape {list(rows.shape)}"
        )
    num_rows = checks.row_count(name, "num_rows", num_rows)
    number = checks.choice(name, "reduce", reduce, _REDUCTIONS)
    return _scatter_op(ScatterArgs(values, rows, weights, num_rows, number))


def global_pool(features: Tensor, samples: Tensor, batch_size: int, mode: str = "avg") -> Tensor:
    """Reduce each sample's rows: `[N, C]` to `[batch_size, C]`. A sample with no row is zero.

    Args:
        features: `[N, C]`. The result is differentiable in them.
        samples: `[N]`, int32 or int64: each row's batch index, such as `coords[:, 0]`.
        batch_size: The number of samples.
        mode: "avg", "sum" or "max". On a tie, the lowest row gets the gradient of a maximum.
    """
    name = "sparse.global_pool"
    require_rows(name, features=features)
    checks.require_tensors(name, samples=samples)
    checks.require_indices(name, samples=samples)
    batch_size = checks.row_count(name, "batch_size", batch_size)
    number = checks.choice(name, "mode", mode, _POOL_MODES)
    return _pool_op(GlobalPoolArgs(features, samples, batch_size, number))


def _require_links(name: str, rows: Tensor, weights: Tensor | None) -> None:
    checks.require_tensors(name, rows=rows, **checks.present(weights=weights))
    checks.require_indices(name, rows=rows)
    if rows.dim() not in (1, 2):
        raise ValueError(f"{name}: rows must have shape [M, K] or [M], got {list(rows.shape)}")
    if weights is not None and weights.shape != rows.shape:
        raise ValueError(
            f"{name}: weights must have the shape of rows, {list(rows.shape)}, "
            f"got {list(weights.shape)}"
        )


def _new_rows(like: Tensor, count: Any) -> Tensor:
    return like.new_empty((count, like.shape[-1]))


def _fake_gradients(args: ScatterBackwardArgs) -> tuple[Tensor, Tensor]:
    grad, weights = args.grad_output, args.weights
    return (
        _new_rows(grad, args.rows.shape[0] if args.wanted[0] else 0),
        weights.new_empty(args.rows.shape)
        if args.wanted[1] and weights is not None
        else grad.new_empty(0),
    )


def _differentiate_gather(
    args: GatherArgs, needs: Sequence[str], kept: Sequence[Tensor], grad: Tensor
) -> dict[str, Tensor | None]:
    features, rows, weights = args
    gradients: dict[str, Tensor | None] = {}
    if "features" in needs:
        count = kept[0].shape[0]
        gradients["features"] = _scatter_op(ScatterArgs(grad, rows, weights, count, _SUM))
    if "weights" in needs:
        transposed = ScatterBackwardArgs(features, grad, rows, weights, _SUM, [False, True])
        gradients["weights"] = _backward_op(transposed)[1]
    return gradients


def _differentiate_scatter(
    args: ScatterArgs, needs: Sequence[str], _: Any, grad: Tensor
) -> dict[str, Tensor | None]:
    wanted = ["values" in needs, "weights" in needs]
    values, weights = _backward_op(
        ScatterBackwardArgs(grad, args.values, args.rows, args.weights, args.reduce, wanted)
    )
    return {"values": values, "weights": weights}


def _differentiate_pool(
    args: GlobalPoolArgs, _: Any, __: Any, grad: Tensor
) -> dict[str, Tensor | None]:
    shares = ScatterBackwardArgs(
        grad, args.features, args.samples, None, args.reduce, [True, False]
    )
    return {"features": _backward_op(shares)[0]}


def _differentiate_again(
    args: ScatterBackwardArgs, needs: Sequence[str], _: Any, grad: Tensor, __: Tensor
) -> dict[str, Tensor | None]:
    """With constant weights, a sum and a mean are linear, and this op is their transpose."""
    if args.reduce in (_MAX, _MIN) or args.wanted[1] or "weights" in needs:
        raise RuntimeError(
            "sparse.scatter: a double backward (the gradient of a gradient) is not supported for "
            "a maximum, a minimum or the weights"
        )
    count = args.grad_output.shape[0]
    return {
        "grad_output": _scatter_op(ScatterArgs(grad, args.rows, args.weights, count, args.reduce))
    }


def _unless_read(name: str, reduce: int, needs: Collection[str]) -> list[str]:
    return [] if reduce in (_MAX, _MIN) or "weights" in needs else [name]


_gather_op = Op(
    "sparse_gather",
    GatherArgs,
    lambda args: _new_rows(args.features, args.rows.shape[0]),
    flops=lambda args: 2 * args.rows.numel() * args.features.shape[-1],
)
# An empty tensor remembers the number of rows, where the features themselves are not needed.
_gather_op.define_gradient(
    _differentiate_gather,
    drops=lambda _, needs: _unless_read("features", _SUM, needs),
    keeps=lambda args, _: [args.rows.new_empty((args.features.shape[0], 0))],
)
_scatter_op = Op(
    "sparse_scatter",
    ScatterArgs,
    lambda args: _new_rows(args.values, args.num_rows),
    flops=lambda args: 2 * args.rows.numel() * args.values.shape[-1],
)
_scatter_op.define_gradient(
    _differentiate_scatter, drops=lambda args, needs: _unless_read("values", args.reduce, needs)
)
_backward_op = Op(
    "sparse_scatter_backward",
    ScatterBackwardArgs,
    _fake_gradients,
    flops=lambda args: 2 * sum(args.wanted) * args.rows.numel() * args.grad_output.shape[-1],
)
_backward_op.define_gradient(_differentiate_again)
_pool_op = Op(
    "sparse_global_pool",
    GlobalPoolArgs,
    lambda args: _new_rows(args.features, args.batch_size),
    flops=lambda args: args.features.numel(),
)
_pool_op.define_gradient(
    _differentiate_pool, drops=lambda args, needs: _unless_read("features", args.reduce, needs)
)
