"""Benchmark cases and peers for rotary embedding."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import gatherops
from gatherops._cli.bench.case import DTYPES, TOLERANCES, Call, Case, Contender, Formula, Work
from gatherops._cli.bench.sizes import sized

_HEADS = (32, 8)
_CHANNELS = 128
_POSITIONS = 8192


def _formula(q: Tensor, k: Tensor, positions: Tensor, table: Tensor) -> list[Tensor]:
    cos, sin = table[positions].unsqueeze(-2).chunk(2, dim=-1)
    halves = (tensor.chunk(2, dim=-1) for tensor in (q, k))
    return [torch.cat([x * cos - y * sin, y * cos + x * sin], dim=-1) for x, y in halves]


def _fused(q: Tensor, k: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """As ONNX's own operator."""
    rotate = partial(
        torch.onnx.ops.rotary_embedding, cos_cache=cos, sin_cache=sin, position_ids=positions[None]
    )
    return [rotate(x.flatten(1)[None], num_heads=x.shape[1]).view(x.shape) for x in (q, k)]


def build(tokens: int, dtype_name: str) -> Work:
    """One case's inputs and peers."""
    tokens = sized(tokens, 8)
    torch.manual_seed(0)
    dtype, tolerance = DTYPES[dtype_name], TOLERANCES[dtype_name]
    q, k = (torch.randn(tokens, heads, _CHANNELS).to(dtype) for heads in _HEADS)
    positions = torch.arange(tokens) + 1000
    table = gatherops.rope_table(max(_POSITIONS, tokens + 1000), _CHANNELS)
    # Rotating these again and again keeps their size, so the work stays the same.
    our_q, our_k = q.clone(), k.clone()

    def peer(formula: Callable[..., list[Tensor]]) -> Call:
        return partial(formula, q, k, positions, table.to(dtype))

    def compiled() -> Call:
        torch.compiler.reset()
        return peer(torch.compile(_formula, dynamic=False))

    exportable = Formula(
        _fused, (q, k, positions, *(x.contiguous() for x in table.chunk(2, dim=1)))
    )
    return Work(
        ours=partial(gatherops.rope_, our_q, our_k, positions, table),
        contenders=[
            Contender("eager", partial(peer, _formula), tolerance=tolerance),
            Contender("compiled", compiled, tolerance=tolerance),
            Contender("neg_", lambda: lambda: (our_q.neg_(), our_k.neg_()), tolerance=None),
        ],
        flops=3 * (q.numel() + k.numel()),
        bytes=q.nbytes + k.nbytes + table[positions].nbytes,
        problem=exportable if dtype == torch.float32 else None,
    )


def cases() -> Iterator[Case]:
    """A prompt and a single token, rotated in place."""
    for tokens in (4096, 1):
        for dtype in DTYPES:
            yield Case(f"rope/{tokens}-tokens/{dtype}", partial(build, tokens, dtype))
