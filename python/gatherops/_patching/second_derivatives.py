"""Lets a patched layer train on our kernels, and keep the second derivatives of its stock code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatherops._torch import transforms
from gatherops._torch.op import Op
from gatherops._torch.signature import Args


def _output(results: Any) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]


class _TwiceDifferentiable(torch.autograd.Function):
    """Our kernels, but the stock code for a gradient that is to be differentiated again."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *inputs, ctx.op, ctx.stock = arguments
        results = ctx.op(ctx.op.signature.unflatten(inputs))
        ctx.op.gradient.save(ctx, ctx.op.signature, inputs, results)
        return _output(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        signature, gradient = ctx.op.signature, ctx.op.gradient
        if not torch.is_grad_enabled():
            return transforms.in_order(ctx, signature, gradient.differentiate(ctx, signature, grad))
        # Aliases, so that one input's gradient does not also flow through another made of it.
        inputs = [x.view_as(x) if isinstance(x, Tensor) else x for x in gradient.saved(ctx)[0]]
        chosen = {
            name: x for name, x in zip(signature.names, inputs, strict=True) if name in ctx.needs
        }
        output = ctx.stock(signature.unflatten(inputs))
        found = torch.autograd.grad(
            output, list(chosen.values()), grad, create_graph=True, allow_unused=True
        )
        return transforms.in_order(ctx, signature, dict(zip(chosen, found, strict=True)))


def call_twice_differentiably(
    op: Op[Args, Any], args: Args, stock: Callable[[Args], Tensor]
) -> Tensor:
    """The op's first result, which `stock` computes too."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not torch.is_grad_enabled():  # type: ignore[attr-defined,no-untyped-call]
        return _output(op(args))
    return _TwiceDifferentiable.apply(*op.signature.flatten(args), op, stock)  # type: ignore[no-any-return]
