"""Benchmark cases for attention's forward and backward passes together."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import gatherops
from gatherops._cli.bench.case import DTYPES, TOLERANCES, Call, Case, Contender, Work
from gatherops._cli.bench.sizes import sized

# Batch, tokens, query heads, KV heads, channels, and whether it is causal.
_SIZES = {
    "causal-2048": (1, 2048, 32, 8, 128, True),
    "causal-2048-mqa": (1, 2048, 8, 1, 128, True),
    "causal-8x128": (8, 128, 12, 12, 64, True),
    "points-16x1024": (16, 1024, 8, 8, 16, False),
}


def _step(attend: Callable[..., Tensor], tensors: list[Tensor], heads_first: bool) -> Call:
    """Each contender gets its own layout, contiguous, and its results are viewed as ours."""

    def view(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if heads_first else x

    *inputs, incoming = (view(x).contiguous().detach() for x in tensors)

    def step() -> list[Tensor]:
        with torch.enable_grad():
            output = attend(*(x.requires_grad_() for x in inputs))
        gradients = torch.autograd.grad(output, inputs, incoming)
        return [view(x) for x in (output.detach(), *gradients)]

    return step


def _build(name: str, dtype: str) -> Work:
    batch, tokens, heads, kv_heads, channels, causal = _SIZES[name]
    batch, tokens, heads, kv_heads = (
        sized(batch, 2),
        sized(tokens, 40),
        sized(heads, 2),
        sized(kv_heads, 2),
    )
    torch.manual_seed(0)
    tensors = [
        torch.randn(batch, tokens, count, channels).to(DTYPES[dtype])
        for count in (heads, kv_heads, kv_heads, heads)
    ]
    sdpa = partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=heads != kv_heads)
    scores = batch * heads * tokens * ((tokens + 1) // 2 if causal else tokens)
    return Work(
        ours=_step(partial(gatherops.attention, causal=causal), tensors, False),
        contenders=[
            Contender("sdpa", partial(_step, sdpa, tensors, True), (), 4 * TOLERANCES[dtype])
        ],
        flops=14 * scores * channels,
        bytes=3 * sum(x.nbytes for x in tensors),
    )


def cases() -> Iterator[Case]:
    """Three language models' layers and Point Transformer V3's, in each dtype."""
    for name in _SIZES:
        for dtype in DTYPES:
            yield Case(f"attention_training/{name}/{dtype}", partial(_build, name, dtype))
