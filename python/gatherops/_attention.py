"""Attention for inference: three views of one engine, and the torch ops behind them."""

import numbers
from typing import Any

import torch
from torch import Tensor

from gatherops import _C, _library

Window = tuple[int | None, int | None]

# The tables that are given say which view a call is.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? block_table, Tensor? kv_lens, Tensor? mask, Tensor? q_offsets, Tensor? alibi_slopes, "
    "Tensor? sinks, bool causal, SymInt? left, SymInt? right, SymInt? q_offset, float? scale, "
    "float? softcap, bool return_lse"
)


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
) -> Any:
    """Softmax attention with no score matrix. A backward pass through it raises.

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
        out: Where to write the output.

    Returns:
        The output, `[B, Sq, H, Dv]`; with `return_lse`, the output and the LSE.

    Raises:
        TypeError: For a wrong type or dtype.
        ValueError: For any other bad argument.
    """
    _library.require_tensors("attention", q=q, k=k, v=v)
    options = (causal, mask, window, q_offset, scale, softcap, alibi_slopes, sinks, return_lse, out)
    return _call("attention", (q, k, v, None, None, None, None), *options)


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
) -> Any:
    """`attention` for sequences packed along the first axis.

    `q` is `[T, H, D]`, `k` `[Tk, Hkv, D]` and `v` `[Tk, Hkv, Dv]`. Sequence b has the rows from
    `cu_seqlens[b]` up to `cu_seqlens[b + 1]`. `mask` broadcasts to `[T, H, most keys]`, indexed by
    position in the sequence. The other options are as in `attention`.
    """
    name = "varlen_attention"
    _library.require_tensors(
        name, q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k
    )
    options = (causal, mask, window, q_offset, scale, softcap, alibi_slopes, sinks, return_lse, out)
    return _call(name, (q, k, v, cu_seqlens_q, cu_seqlens_k, None, None), *options)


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
) -> Any:
    """`attention` over a paged cache, read in place.

    `q` is `[T, H, D]`: one token a sequence, or any mix of prefill and decode with `cu_seqlens_q`.
    The caches are `[blocks, page, Hkv, D]`, with any strides. Key j of sequence b lies in block
    `block_table[b, j // page]`, and `kv_lens`, `[B]`, counts the new tokens too. Slots past
    `kv_lens`, unused table entries and pages wholly before the window are never read.

    `causal` has no default: a wrong one would pass every decode test and leak the future in
    prefill. The other options are as in `varlen_attention`.
    """
    name = "paged_attention"
    _library.require_tensors(
        name,
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        block_table=block_table,
        kv_lens=kv_lens,
    )
    if cu_seqlens_q is not None:
        _library.require_tensors(name, cu_seqlens_q=cu_seqlens_q)
    options = (causal, mask, window, q_offset, scale, softcap, alibi_slopes, sinks, return_lse, out)
    return _call(name, (q, k_cache, v_cache, cu_seqlens_q, None, block_table, kv_lens), *options)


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
    """`attention` on `[B, H, S, D]`. At short context, the long way would be slower than SDPA."""
    if _library.is_plain((q, k, v, mask, sinks)):
        batch, heads, tokens, _ = q.shape
        out = q.new_empty((batch, tokens, heads, v.shape[-1]))
        settings = (causal, *window, q_offset, scale, softcap)
        inputs = (q, k, v, None, None, None, None, mask, None, None, sinks, *settings)
        _C.attention(inputs, out, None, True)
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
    )


def _real(op_name: str, name: str, number: Any) -> Any:
    if isinstance(number, (float, torch.SymFloat)):
        return number
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{op_name}: {name} must be a number, got {type(number).__name__}")
    return float(number)


def _sides(op_name: str, window: Any) -> list[int | None]:
    if not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise ValueError(f"{op_name}: window must be a pair (left, right), got {window!r}")
    return [None if n is None else _library.int_list(op_name, "window", [n])[0] for n in window]


def _call(
    name: str,
    tensors: tuple[Tensor | None, ...],
    causal: bool,
    mask: Tensor | None,
    window: Window | None,
    q_offset: int | Tensor | None,
    scale: float | None,
    softcap: float | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
    out: Tensor | None,
) -> Any:
    # Absent options are passed over without a call, as this is a fair part of a decode step.
    if not (mask is None and slopes is None and sinks is None and out is None):
        optional = _library.present(mask=mask, alibi_slopes=slopes, sinks=sinks, out=out)
        _library.require_tensors(name, **optional)
    if causal not in (False, True):
        raise TypeError(f"{name}: causal must be True or False, got {causal!r}")
    left, right = (None, None) if window is None else _sides(name, window)
    each, shared = None, None
    if q_offset is not None and isinstance(q_offset, Tensor):
        each = q_offset
    elif q_offset is not None:
        (shared,) = _library.int_list(name, "q_offset", [q_offset])
    scale = None if scale is None else _real(name, "scale", scale)
    softcap = None if softcap is None else _real(name, "softcap", softcap)

    settings = bool(causal), left, right, shared, scale, softcap, bool(return_lse)
    inputs = (*tensors, mask, each, slopes, sinks, *settings)
    if out is None:
        out, lse = _library.call(_op, *inputs)
    else:
        _library.require_writable(name, {"out": out}, *tensors, mask, slopes, sinks)
        lse = _library.call(_out_op, out, *inputs)
    return (out, lse) if return_lse else out


def _new_lse(q: Tensor, wanted: bool) -> Tensor:
    """Empty if it is not wanted: an op cannot return None."""
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty(q.shape[:-1] if wanted else 0, dtype=dtype)


def _new_results(q: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    alike = q.dim() == 0 or v.dim() == 0 or q.shape[-1] == v.shape[-1]
    out = _library.new_like(q) if alike else q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, _new_lse(q, return_lse)


def _kernel(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(inputs[0], inputs[2], inputs[-1])
    _C.attention(inputs, out, lse if inputs[-1] else None)
    return out, lse


def _out_kernel(out: Tensor, *inputs: Any) -> Tensor:
    lse = _new_lse(inputs[0], inputs[-1])
    _C.attention(inputs, out, lse if inputs[-1] else None)
    torch.autograd.graph.increment_version(out)
    return lse


def _fake(*inputs: Any) -> tuple[Tensor, Tensor]:
    _library.require_one_device(_op, inputs)
    return _new_results(inputs[0], inputs[2], inputs[-1])


def _out_fake(*arguments: Any) -> Tensor:
    _library.require_one_device(_out_op, arguments)
    return _new_lse(arguments[1], arguments[-1])


def _out_with_torch_writes(out: Tensor, *inputs: Any) -> Tensor:
    result, lse = _op(*inputs)
    if result.shape != out.shape or result.dtype != out.dtype:
        error = ValueError if result.dtype == out.dtype else TypeError
        raise error(
            f"attention: out must have shape {list(result.shape)} and dtype {result.dtype}, "
            f"got {list(out.shape)} and {out.dtype}"
        )
    out.copy_(result)
    return lse  # type: ignore[no-any-return]


def _autocast(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
    """Follow `v`: rotary embedding often leaves q and k wider, and a cache must not be copied."""
    return (q.to(v.dtype), k.to(v.dtype), v, *rest)


_op = _library.define(f"attention({_INPUTS}) -> (Tensor, Tensor)", _kernel, _fake)
_out_op = _library.define(
    f"attention_into(Tensor(a!) out, {_INPUTS}) -> Tensor", _out_kernel, _out_fake
)
_library.define_writes(_out_op, _out_fake, _out_with_torch_writes)
_library.define_autocast(_op, _autocast)
_library.forbid_gradient(
    _op, "attention: gatherops has no backward pass for it; train with PyTorch's own attention"
)
