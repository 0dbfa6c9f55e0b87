"""Benchmark cases for attention that is not causal: biases, short sequences and masks of blocks."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import gatherops
from gatherops._cli.bench.case import Call, Case, Contender, Work
from gatherops._cli.bench.sizes import sized

_BLOCK = 128


def _bias(heads: int, tokens: int) -> Tensor:
    return torch.randn(1, heads, tokens, tokens)


def _an_eighth_of_the_blocks(_heads: int, tokens: int) -> Tensor:
    blocks = torch.arange(tokens) // sized(_BLOCK, 5)
    return (blocks[:, None] - blocks) % 8 == 0


# Batch, tokens, heads, channels, and what makes the mask.
_SIZES: dict[str, tuple[int, int, int, int, Callable[[int, int], Tensor] | None]] = {
    "bias-2x512": (2, 512, 12, 64, _bias),
    "bias-64x49": (64, 49, 6, 32, _bias),
    "short-256x8": (256, 8, 12, 64, None),
    "short-128x12": (128, 12, 12, 64, None),
    "short-128x17": (128, 17, 12, 64, None),
    "short-64x32": (64, 32, 12, 64, None),
    "blocks-2048": (1, 2048, 12, 64, _an_eighth_of_the_blocks),
}


def _build(name: str) -> Work:
    batch, tokens, heads, channels, make_mask = _SIZES[name]
    batch, tokens, heads = sized(batch, 2), sized(tokens, 40), sized(heads, 2)
    torch.manual_seed(0)
    q, k, v = torch.randn(3, batch, tokens, heads, channels)
    mask = make_mask and make_mask(heads, tokens)

    def ours(mask: Tensor | None) -> Call:
        return lambda: [gatherops.attention(q, k, v, mask=mask)]

    def sdpa() -> Call:
        query, key, value = (x.transpose(1, 2).contiguous() for x in (q, k, v))
        return lambda: [scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)]

    contenders = [Contender("sdpa", sdpa)]
    if mask is not None:
        contenders.append(Contender("no mask", partial(ours, None), tolerance=None))
    kept = mask.float().mean().item() if mask is not None and mask.dtype == torch.bool else 1
    return Work(ours(mask), contenders, 4 * kept * q.numel() * tokens, 4 * q.nbytes)


def cases() -> Iterator[Case]:
    """The layers of T5 and Swin, batches of short sequences, and sparse attention by blocks."""
    for name in _SIZES:
        yield Case(f"attention_masks/{name}", partial(_build, name))
