"""How a patched layer trains on our attention, and keeps its stock second derivatives."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatherops._ops.attention.functions import attend_heads_first
from gatherops._ops.attention.ops import backward_op, forward_op
from gatherops._torch import library


class _Trained(torch.autograd.Function):
    """Our kernels, but the stock code for a gradient that is to be differentiated again."""

    @staticmethod
    def forward(ctx: Any, stock: Any, settings: Any, *tensors: Any) -> Tensor:
        ctx.stock, ctx.settings = stock, settings
        ctx.save_for_backward(*tensors)
        return library.call(forward_op, *_op_inputs(settings, *tensors))[0]  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:6]
        if torch.is_grad_enabled():
            # Aliases, so that one input's gradient does not also flow through another made of it.
            qkv = [x.view_as(x) for x in tensors[:3]]
            chosen = list(itertools.compress([*qkv, tensors[3]], wanted))
            found = iter(torch.autograd.grad(ctx.stock(*qkv), chosen, grad, create_graph=True))
            return None, None, *(next(found) if needed else None for needed in wanted), None
        inputs = _op_inputs(ctx.settings, *tensors)
        *qkv, sinks = library.call(backward_op, grad, None, None, None, wanted, *inputs, 0.0, None)
        gradients = [x.transpose(1, 2) if x.dim() > 1 else x for x in qkv]
        return None, None, *library.only_wanted([*gradients, sinks], wanted), None


def _op_inputs(settings: Any, *tensors: Any) -> tuple[Any, ...]:
    *qkv, sinks, mask = tensors
    return (*(x.transpose(1, 2) for x in qkv), *[None] * 4, mask, None, None, sinks, *settings)


def train(
    stock: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    **options: Any,
) -> Tensor:
    """`attend_heads_first`, which gives what `stock(q, k, v)` does."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return attend_heads_first(q, k, v, mask, **options)  # type: ignore[no-any-return]
    rules = options.get("causal", False), *options.get("window", (None, None))
    settings = (*rules, options.get("q_offset"), options["scale"], options["softcap"], False)
    return _Trained.apply(stock, settings, q, k, v, options["sinks"], mask)  # type: ignore[no-any-return]
