"""Attention and rotary embedding in plain PyTorch, sharing nothing with the library."""

from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch

import gatherops
import gpu_mirror
from helpers import assert_accurate


def formula(
    q,
    k,
    v,
    *,
    causal=False,
    mask=None,
    window=None,
    q_offset=None,
    scale=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout=1,
    weight_dtype=None,
):
    """One sequence: q `[Sq, H, D]`, mask `[Sq, H, Sk]`. Returns the output and the LSE."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->ihj", q, k) * (q.shape[2] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    positions = torch.arange(len(q)) + (len(k) - len(q) if q_offset is None else q_offset)
    ahead = (torch.arange(len(k)) - positions[:, None])[:, None]
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(q.dtype)[:, None] * ahead.abs()
    hidden = (ahead > 0) & causal
    left, right = window or (None, None)
    hidden = hidden if left is None else hidden | (ahead < -left)
    hidden = hidden if right is None else hidden | (ahead > right)
    if mask is not None and mask.dtype == torch.bool:
        hidden = hidden | ~mask
    elif mask is not None:
        scores, hidden = scores + mask.to(q.dtype), hidden | mask.isneginf()
    scores = scores.masked_fill(hidden, -torch.inf)
    sinks = torch.full(q.shape[1:2], -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, sinks.to(q.dtype).expand(q.shape[:2])[..., None]], dim=2)
    empty = scores.isneginf().all(2, keepdim=True)
    scores = scores.masked_fill(empty, 0)  # Or its gradients would be NaN.
    lse = scores.logsumexp(2).masked_fill(empty[..., 0], -torch.inf)
    weights = scores.softmax(2).masked_fill(empty, 0)
    weights = weights.to(weight_dtype or q.dtype).to(q.dtype)
    return torch.einsum("ihj,jhd->ihd", (weights[..., :-1] * dropout).to(q.dtype), v), lse


def rope_formula(x, cos, sin, interleaved=False):
    """As a product of complex numbers. cos and sin are `[..., pairs]`."""
    pairs = cos.shape[-1]
    turned, kept = x[..., : 2 * pairs], x[..., 2 * pairs :]
    parts = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    product = torch.complex(*parts) * torch.complex(cos.to(x.dtype), sin.to(x.dtype))[..., None, :]
    turned = torch.stack([product.real, product.imag], dim=-1 if interleaved else -2)
    return torch.cat([turned.flatten(-2), kept], dim=-1)


def offsets(sequences):
    return torch.tensor([0, *accumulate(map(len, sequences))], dtype=torch.int32)


@dataclass
class Batch:
    """Sequences, each `[tokens, heads, channels]`, and options as the packed call takes them."""

    q: list
    k: list
    v: list
    options: dict = field(default_factory=dict)

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def pages(self, page, seed=0):
        """Shuffled caches with NaN wherever no key lies, and a table with -1 likewise."""
        counts = [-(-len(k) // page) for k in self.k]
        blocks = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(seed))
        table = torch.full((len(counts), max(counts) + 1), -1)
        caches = [
            x[0].new_full((len(blocks), page, *x[0].shape[1:]), torch.nan) for x in (self.k, self.v)
        ]
        for b, own in enumerate(blocks[2:].split(counts)):
            table[b, : len(own)] = own
            keys = torch.arange(len(self.k[b]))
            for cache, sequences in zip(caches, (self.k, self.v), strict=True):
                cache[own[keys // page], keys % page] = sequences[b]
        return *caches, table, torch.tensor([len(k) for k in self.k])

    def dense(self, arrange=lambda x: x):
        q, k, v = (arrange(torch.stack(x)) for x in (self.q, self.k, self.v))
        options = dict(self.options)
        if "mask" in options:
            options["mask"] = options["mask"].unflatten(0, q.shape[:2]).transpose(1, 2)
        return [x.flatten(0, 1) for x in gatherops.attention(q, k, v, return_lse=True, **options)]

    def packed(self, arrange=lambda x: x):
        tensors = (arrange(torch.cat(x)) for x in (self.q, self.k, self.v))
        return gatherops.varlen_attention(
            *tensors, offsets(self.q), offsets(self.k), return_lse=True, **self.options
        )

    def paged(self, arrange=lambda x: x, page=16, seed=0):
        k, v, *tables = self.pages(page, seed)
        options = {
            "causal": False,
            "cu_seqlens_q": offsets(self.q),
            "return_lse": True,
        } | self.options
        return gatherops.paged_attention(
            *map(arrange, (torch.cat(self.q), k, v)), *tables, **options
        )

    def expected(self, dtype=torch.float64):
        results, starts = [], offsets(self.q)
        for b, tensors in enumerate(zip(self.q, self.k, self.v, strict=True)):
            options = dict(self.options)
            if "mask" in options:
                options["mask"] = options["mask"][starts[b] : starts[b + 1], :, : len(self.k[b])]
            for name, rank in (("q_offset", 1), ("alibi_slopes", 2)):
                if torch.is_tensor(options.get(name)) and options[name].dim() == rank:
                    options[name] = options[name][b]
            results.append(formula(*(x.to(dtype) for x in tensors), **options))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def assert_accurate(self, results):
        (out, lse), exact, plain = results, self.expected(), self.expected(torch.float32)
        assert (out.dtype, lse.dtype) == (self.q[0].dtype, torch.float32)
        if gpu_mirror.active and out.dtype != torch.float32:
            # Tensor cores may have twice the error of SDPA, which rounds its weights and results.
            # SDPA lacks most of the options, so the formula does the same in its place.
            sdpa = (
                self.with_options(weight_dtype=out.dtype).expected(torch.float32)[0].to(out.dtype)
            )
            assert_accurate(out, exact[0], sdpa, times=2)
        else:
            assert_accurate(out, exact[0], plain[0])
        empty = exact[1].isneginf()
        assert torch.equal(lse.isneginf(), empty)
        assert_accurate(*(x.masked_fill(empty, 0) for x in (lse, exact[1], plain[1])))


def make_batch(
    lengths, *, heads=6, kv_heads=2, channels=24, value_channels=None, dtype=torch.float32, seed=0
):
    """`lengths` holds (queries, keys) for each sequence."""
    random = torch.Generator().manual_seed(seed)

    def draw(side, *shape):
        return [torch.randn(pair[side], *shape, generator=random).to(dtype) for pair in lengths]

    return Batch(
        draw(0, heads, channels),
        draw(1, kv_heads, channels),
        draw(1, kv_heads, value_channels or channels),
    )
