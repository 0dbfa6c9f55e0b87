"""Sparse pooling: the functions, and the torch ops behind them."""

from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.sparse.conv import conv
from gatherops._ops.sparse.kernel_map import IN_ORDER, MAP_SCHEMA, OUT_ORDER, KernelMap, map_tensors
from gatherops._torch import library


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
    library.require_tensors(op_name, **arguments)
    for name, rows in arguments.items():
        if rows.dim() != 2:
            raise ValueError(f"{op_name}: {name} must have shape [N, C], got {list(rows.shape)}")
        if rows.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
            raise TypeError(
                f"{op_name}: {name} must be float32, float16, bfloat16 or float64, got {rows.dtype}"
            )


def _pool(name: str, features: Tensor, kmap: KernelMap, maximum: bool) -> Tensor:
    require_rows(name, features=features)
    return library.call(_forward_op, features, maximum, *map_tensors(name, kmap))  # type: ignore[no-any-return]


def _new_rows(like: Tensor, order: Tensor) -> Tensor:
    return like.new_empty((order.shape[0], like.shape[-1]))


def _forward(features: Tensor, maximum: bool, *kmap: Tensor) -> Tensor:
    output = _new_rows(features, kmap[OUT_ORDER])
    _C.sparse_pool(features, maximum, kmap, output)
    return output


def _forward_fake(features: Tensor, maximum: bool, *kmap: Tensor) -> Tensor:
    library.require_one_device(_forward_op, (features, maximum, *kmap))
    return _new_rows(features, kmap[OUT_ORDER])


def _new_gradient(grad_output: Tensor, _: Tensor | None, *kmap: Tensor) -> Tensor:
    return _new_rows(grad_output, kmap[IN_ORDER])


def _backward(grad_output: Tensor, max_of: Tensor | None, *kmap: Tensor) -> Tensor:
    """`max_of` holds the features of a max pool. An average pool needs none."""
    gradient = _new_gradient(grad_output, max_of, *kmap)
    _C.sparse_pool_backward(max_of, kmap, grad_output, gradient)
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    features, maximum, *kmap = inputs
    ctx.save_for_backward(features if maximum else None, *kmap)


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return (_backward_op(grad_output, *ctx.saved_tensors),)


_forward_op = library.define(
    f"sparse_pool(Tensor features, bool maximum, {MAP_SCHEMA}) -> Tensor", _forward, _forward_fake
)
_backward_op = library.define(
    f"sparse_pool_backward(Tensor grad_output, Tensor? max_of, {MAP_SCHEMA}) -> Tensor",
    _backward,
    _new_gradient,
)
library.define_gradient(_forward_op, _differentiate, _save)
library.forbid_double_backward(_backward_op, "sparse pooling")
