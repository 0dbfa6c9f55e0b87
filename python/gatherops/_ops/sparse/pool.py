"""Sparse pooling: the functions, and the torch ops behind them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops._ops.sparse.conv import conv
from gatherops._ops.sparse.kernel_map import KernelMap, map_tensors
from gatherops._ops.sparse.map_ops import MapTensors
from gatherops._torch import checks
from gatherops._torch.op import Op


class PoolArgs(NamedTuple):
    features: Tensor
    maximum: bool
    kmap: MapTensors


class PoolBackwardArgs(NamedTuple):
    grad_output: Tensor
    max_of: Tensor | None  # The features of a max pool. An average pool needs none.
    kmap: MapTensors


def max_pool(features: Tensor, kmap: KernelMap) -> Tensor:
    """The largest of the inputs present in each window: `[N, C]` to `[kmap.num_out, C]`.

    Differentiable once; on a tie the gradient goes to the lowest tap. A row with no input is zero.
    """
    return _pool("sparse.max_pool", features, kmap, True)


def avg_pool(features: Tensor, kmap: KernelMap) -> Tensor:
    """The mean of the inputs present in each window: `[N, C]` to `[kmap.num_out, C]`.

    Differentiable once. A row with no input is zero.
    """
    return _pool("sparse.avg_pool", features, kmap, False)


def sum_pool(features: Tensor, kmap: KernelMap) -> Tensor:
    """The sum of the inputs present in each window: `[N, C]` to `[kmap.num_out, C]`."""
    name = "sparse.sum_pool"
    require_rows(name, features=features)
    map_tensors(name, kmap)
    channels = features.shape[1]
    ones = features.new_ones(()).expand(*kmap.kernel_size, min(channels, 1), channels)
    with torch.autocast("cuda" if features.is_cuda else "cpu", enabled=False):
        return conv(features, ones, kmap, groups=max(channels, 1))


def require_rows(op_name: str, **arguments: Tensor) -> None:
    """Raise unless these are floating-point matrices."""
    checks.require_tensors(op_name, **arguments)
    for name, rows in arguments.items():
        if rows.dim() != 2:
            raise ValueError(f"{op_name}: {name} must have shape [N, C], got {list(rows.shape)}")
        if rows.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise TypeError(
                f"{op_name}: {name} must be float32, float16, bfloat16 or float64, got {rows.dtype}"
            )


def _pool(name: str, features: Tensor, kmap: KernelMap, maximum: bool) -> Tensor:
    require_rows(name, features=features)
    return _forward_op(PoolArgs(features, maximum, map_tensors(name, kmap)))


def _new_rows(like: Tensor, order: Tensor) -> Tensor:
    return like.new_empty((order.shape[0], like.shape[-1]))


def _differentiate(args: PoolArgs, _: Any, __: Any, grad: Tensor) -> dict[str, Tensor | None]:
    max_of = args.features if args.maximum else None
    return {"features": _backward_op(PoolBackwardArgs(grad, max_of, args.kmap))}


_forward_op = Op(
    "sparse_pool",
    PoolArgs,
    lambda args: _new_rows(args.features, args.kmap.out_order),
    flops=lambda args: args.kmap.out_own.shape[0] * args.features.shape[-1],
)
_forward_op.define_gradient(
    _differentiate, drops=lambda args, _: [] if args.maximum else ["features"]
)
_backward_op = Op(
    "sparse_pool_backward",
    PoolBackwardArgs,
    lambda args: _new_rows(args.grad_output, args.kmap.in_order),
    flops=lambda args: args.kmap.out_own.shape[0] * args.grad_output.shape[-1],
)
_backward_op.forbid_double_backward("sparse pooling")
