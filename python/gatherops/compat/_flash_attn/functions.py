"""FlashAttention's six differentiable functions."""

from typing import Any

from torch import Tensor

from gatherops._torch import checks
from gatherops.compat._flash_attn.conventions import Call, Packing


def _attend(call: Call, return_attn_probs: bool, *tensors: Tensor) -> Any:
    if not return_attn_probs:
        return call.run(*tensors)
    return call.seeded(tensors[0]).their_results(*tensors, with_weights=True)


def _unpacked(function: str, name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """One tensor for each letter of its name."""
    checks.require_tensors(function, **{name: packed})
    if packed.dim() != rank or packed.shape[-3] != len(name):
        raise ValueError(
            f"{function}: {name} must have shape [{'B, S' if rank == 5 else 'T'}, "
            f"{len(name)}, H, D], got {list(packed.shape)}"
        )
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[B, S, H, D]`."""
    name = "flash_attn_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(Call(name, *options), return_attn_probs, q, k, v)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `kv` as `[B, Sk, 2, Hkv, D]`."""
    name = "flash_attn_kvpacked_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(Call(name, *options), return_attn_probs, q, *_unpacked(name, "kv", kv, 5))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `qkv` as `[B, S, 3, H, D]`."""
    name = "flash_attn_qkvpacked_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(Call(name, *options), return_attn_probs, *_unpacked(name, "qkv", qkv, 5))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed sequences; with `block_table`, k and v are paged caches."""
    name = "flash_attn_varlen_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table)
    return _attend(Call(name, *options, packing), return_attn_probs, q, k, v)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `kv` as `[Tk, 2, Hkv, D]`."""
    name = "flash_attn_varlen_kvpacked_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _attend(
        Call(name, *options, packing), return_attn_probs, q, *_unpacked(name, "kv", kv, 4)
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """With `qkv` as `[T, 3, H, D]`."""
    name = "flash_attn_varlen_qkvpacked_func"
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    packing = Packing(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return _attend(
        Call(name, *options, packing), return_attn_probs, *_unpacked(name, "qkv", qkv, 4)
    )
