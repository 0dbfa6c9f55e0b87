"""When a patched layer trains on our attention, and how it keeps its stock second derivatives."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatherops import _library
from gatherops._attention import attend_heads_first
from gatherops._attention_ops import backward_op, forward_op

# With fewer, SDPA is as fast, or our autograd's fixed costs outweigh the gain.
_LEAST_QUERIES = 128
_LEAST_SCORES = 1 << 19


@_library.constant_when_compiled
def _beats_sdpa_in(dtype: torch.dtype) -> bool:
    """SDPA's 16-bit products may run on AMX. Those who turn its flash kernel off want another."""
    has_amx = torch.cpu._is_amx_tile_supported()
    suits = dtype == torch.float32 or (dtype in (torch.float16, torch.bfloat16) and not has_amx)
    return suits and torch.backends.cuda.flash_sdp_enabled()


def is_faster(query: Tensor, key: Tensor, *constants: Tensor | None) -> bool:
    """For `[B, H, S, D]`. No GPU has timed our backward pass, and `constants` get no gradient."""
    if not query.is_cpu or query.dim() != 4 or key.dim() != 4:
        return False
    batch, heads, queries, _ = query.shape
    narrowed = torch.is_autocast_enabled("cpu") and query.dtype != torch.float64
    sizes = queries >= _LEAST_QUERIES, batch * heads * queries * key.shape[2] >= _LEAST_SCORES
    if torch.compiler.is_compiling():  # A graph for every length must not ask.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        sizes = statically_known_true(sizes[0]), statically_known_true(sizes[1])
    return (
        all(sizes)
        and _beats_sdpa_in(torch.get_autocast_dtype("cpu") if narrowed else query.dtype)
        and not any(x is not None and x.requires_grad for x in constants)
    )


class _Trained(torch.autograd.Function):
    """Our kernels, but the stock code for a gradient that is to be differentiated again."""

    @staticmethod
    def forward(ctx: Any, stock: Any, settings: Any, *tensors: Any) -> Tensor:
        ctx.stock, ctx.settings = stock, settings
        ctx.save_for_backward(*tensors)
        return _library.call(forward_op, *_op_inputs(settings, *tensors))[0]  # type: ignore[no-any-return]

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
        *qkv, sinks = _library.call(backward_op, grad, None, None, None, wanted, *inputs, 0.0, None)
        gradients = [x.transpose(1, 2) if x.dim() > 1 else x for x in qkv]
        return None, None, *_library.only_wanted([*gradients, sinks], wanted), None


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
