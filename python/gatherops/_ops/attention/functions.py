"""Attention: three views of one engine."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from gatherops import _C
from gatherops._ops.attention.ops import AttentionArgs, IntoArgs, forward_op, into_op
from gatherops._ops.kv_cache import NO_SCALES, CacheScale, Scales, scales_of
from gatherops._torch import checks
from gatherops._torch.op import is_plain
from gatherops._torch.versions import is_exporting

Window = tuple[int | None, int | None]
Precision = Literal["strict", "fast"]

# The one call of a kernel that no `Op` makes. It has a name so that `run` can count it.
stock_layout_kernel: Callable[..., None] = _C.attention


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    dropout_p: float = 0.0,
    precision: Precision = "strict",
) -> Any:
    """Softmax attention with no score matrix.

    Differentiable once in q, k, v and `sinks`, through the output and the LSE.
    Scores go through scale, softcap, ALiBi and mask, and then the softmax. A query that sees no key
    gives zeros and, without sinks, an LSE of -inf.

    Args:
        q: `[B, Sq, H, D]`.
        k: `[B, Sk, Hkv, D]`. Query head h reads KV head `h // (H // Hkv)`.
        v: `[B, Sk, Hkv, Dv]`.
        causal: A query at position p sees no key after p.
        mask: Bool (True keeps) or additive float; broadcasts to `[B, H, Sq, Sk]`.
        window: `(left, right)` keeps keys p - left to p + right; None is no limit.
        q_offset: Query i stands at position `i + q_offset`: an int, or `[B]`. By default Sk - Sq.
        scale: By default 1 / sqrt(D).
        softcap: A score s becomes `softcap * tanh(s / softcap)`.
        alibi_slopes: `[H]` or `[B, H]`; subtracts slope times the distance to the key.
        sinks: `[H]`: one more logit in each denominator, and in the LSE.
        return_lse: Also return each row's natural log-sum-exp, float32, shaped `q.shape[:-1]`.
        out: Where to write the output, if no gradient is needed.
        dropout_p: The chance that a weight is dropped. The seed comes from torch's generator.
        precision: "fast" lets a CPU round the softmax weights to the data's 16 bits, as SDPA does.

    Returns:
        The output, `[B, Sq, H, Dv]`; with `return_lse`, the output and the LSE.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument.
    """
    checks.require_tensors("attention", q=q, k=k, v=v)
    return attend(
        "attention",
        q,
        k,
        v,
        causal=causal,
        mask=mask,
        window=window,
        q_offset=q_offset,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
        out=out,
        precision=precision,
        dropout_p=dropout_p,
    )


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    dropout_p: float = 0.0,
    precision: Precision = "strict",
) -> Any:
    """`attention` for sequences packed along the first axis.

    `q` is `[T, H, D]`, `k` `[Tk, Hkv, D]` and `v` `[Tk, Hkv, Dv]`. Sequence b has the rows from
    `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. `mask` broadcasts to `[T, H, most keys]`, indexed by
    position in the sequence. The other options are as in `attention`.
    """
    name = "varlen_attention"
    checks.require_tensors(
        name, q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )
    return attend(
        name,
        q,
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        causal=causal,
        mask=mask,
        window=window,
        q_offset=q_offset,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
        out=out,
        precision=precision,
        dropout_p=dropout_p,
    )


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    kv_lens: Tensor,
    *,
    causal: bool,
    cu_seqlens_q: Tensor | None = None,
    mask: Tensor | None = None,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
    precision: Precision = "strict",
) -> Any:
    """`attention` over a paged cache, read in place.

    `q` is `[T, H, D]`: one token a sequence, or any mix of prefill and decode with `cu_seqlens_q`.
    The caches are `[blocks, page, Hkv, D]`, with any strides. Key j of sequence b lies in block
    `block_table[b, j // page]`, and `kv_lens`, `[B]`, counts the new tokens too. Slots past
    `kv_lens`, unused table entries and pages wholly before the window are never read.

    The caches have q's dtype, or are `float8_e4m3fn` or `int8`, or have 16 bits beside a float32 q.
    A stored value times `k_scale` or `v_scale`, a number or a float32 `[Hkv]`, is the real value.
    An int8 cache needs both. Each may be the `[blocks, page, Hkv]` that `write_kv_cache` fills.

    `causal` has no default: a wrong one would pass every decode test and leak the future in
    prefill. The other options are as in `varlen_attention`, but there is no dropout, and a backward
    pass raises.
    """
    name = "paged_attention"
    checks.require_tensors(
        name,
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
    )
    if cu_seqlens_q is not None:
        checks.require_tensors(name, cu_seqlens_q=cu_seqlens_q)
    return attend(
        name,
        q,
        k_cache,
        v_cache,
        cu_seqlens_q=cu_seqlens_q,
        block_table=block_table,
        kv_lens=kv_lens,
        causal=causal,
        mask=mask,
        window=window,
        q_offset=q_offset,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
        out=out,
        precision=precision,
        scales=scales_of(name, k_cache, v_cache, k_scale, v_scale),
    )


def attend_heads_first(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool = False,
    window: Window = (None, None),
    q_offset: int | None = None,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Any:
    """Fast `attention` on `[B, H, S, D]`. At short context, the long way would lose to SDPA."""
    if is_plain((q, k, v, mask, sinks)):
        batch, heads, tokens, _ = q.shape
        out = q.new_empty((batch, tokens, heads, v.shape[-1]))
        args = AttentionArgs(
            q,
            k,
            v,
            mask=mask,
            sinks=sinks,
            causal=causal,
            left=window[0],
            right=window[1],
            q_offset=q_offset,
            scale=scale,
            softcap=softcap,
            fast=True,
        )
        stock_layout_kernel(args, out, None, True)
        return out
    return attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        causal=causal,
        mask=mask,
        window=window,
        q_offset=q_offset,
        scale=scale,
        softcap=softcap,
        sinks=sinks,
        precision="fast",
    )


def _sides(op_name: str, window: Any) -> list[int | None]:
    if not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise ValueError(f"{op_name}: window must be a pair (left, right), got {window!r}")
    return [None if n is None else checks.int_list(op_name, "window", [n])[0] for n in window]


def new_seed(device: torch.device) -> Tensor:
    """Drawn on the device, so that compiled graphs and CUDA graphs get a new one at each run."""
    if not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled()) or is_exporting():
        return torch.randint(2**62, (1,), device=device)
    from torch.utils.checkpoint import checkpoint  # In torch 2.5, it brings sympy.

    # Under a memory budget, the backward pass may draw again. Only in a checkpoint does the
    # compiler then restore the generator.
    return checkpoint(_draw_seed, torch.empty(0, device=device), use_reentrant=False)


def _draw_seed(like: Tensor) -> Tensor:
    """Inductor would put its own generator in place of `randint`, and not restore that one."""
    return torch.ops.aten.random.to(like.new_zeros(1, dtype=torch.int64), 2**62)  # type: ignore[no-any-return]


def attend(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    block_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    causal: bool,
    mask: Tensor | None = None,
    window: Window | None,
    q_offset: int | Tensor | None = None,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None = None,
    return_lse: bool,
    out: Tensor | None = None,
    dropout_p: float = 0.0,
    seed: Tensor | None = None,
    precision: Precision,
    scales: Scales = NO_SCALES,
) -> Any:
    """Any of the three calls."""
    # Absent options are passed over without a call, as this is a fair part of a decode step.
    if not (mask is None and alibi_slopes is None and sinks is None and out is None):
        optional = checks.present(mask=mask, alibi_slopes=alibi_slopes, sinks=sinks, out=out)
        checks.require_tensors(name, **optional)
    if causal not in (False, True):
        raise TypeError(f"{name}: causal must be True or False, got {causal!r}")
    if precision not in ("strict", "fast"):
        raise ValueError(f"{name}: precision must be 'strict' or 'fast', got {precision!r}")
    left, right = (None, None) if window is None else _sides(name, window)
    q_offsets, offset = None, None
    if q_offset is not None and isinstance(q_offset, Tensor):
        q_offsets = q_offset
    elif q_offset is not None:
        (offset,) = checks.int_list(name, "q_offset", [q_offset])
    scale = None if scale is None else checks.real(name, "scale", scale)
    softcap = None if softcap is None else checks.real(name, "softcap", softcap)

    # A GPU's backward pass is faster from the LSE.
    wants_lse = bool(return_lse) or (
        q.is_cuda and torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    )
    drops = not (isinstance(dropout_p, (int, float)) and dropout_p == 0)
    # By position, which takes half as long.
    args = AttentionArgs(
        q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, kv_lens, mask, q_offsets, alibi_slopes,
        sinks, bool(causal), left, right, offset, scale, softcap, wants_lse,
        checks.real(name, "dropout_p", dropout_p) if drops else 0.0,
        (new_seed(q.device) if seed is None else seed) if drops else None,
        precision == "fast", *scales,
    )  # fmt: skip
    if out is None:
        out, lse = forward_op(args)
    else:
        checks.require_writable(name, {"out": out}, q, k, v, mask, alibi_slopes, sinks)
        lse = into_op(IntoArgs(out, args))
    return (out, lse) if return_lse else out
