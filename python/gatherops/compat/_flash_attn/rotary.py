"""The functions of `flash_attn.layers.rotary` and `flash_attn.ops.triton.rotary`."""

import torch
from torch import Tensor

import gatherops
from gatherops._torch import checks, private

__all__ = ["apply_rotary"]


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        steps = torch.arange(x.shape[1], device=x.device)
        return steps + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    rows = torch.arange(x.shape[0], device=x.device, dtype=cu_seqlens.dtype)
    sequences = torch.bucketize(rows, cu_seqlens[1:-1].contiguous(), right=True)
    firsts = cu_seqlens[:-1] - offsets
    return (rows - firsts[sequences]).where(rows < cu_seqlens[-1], 0)


def _overwrite(x: Tensor, rotated: Tensor) -> Tensor:
    """Autograd forbids writing to a leaf or to some views, which FlashAttention does unseen."""
    compiling = torch.compiler.is_compiling()
    if not (rotated.requires_grad and (x.is_leaf or (not compiling and private.is_view(x)))):
        return x.copy_(rotated)
    if compiling or x.is_leaf or private.creation_meta(x) == private.CreationMeta.DEFAULT:
        x.detach().copy_(rotated.detach())
        return rotated
    # Counted now, a write to one part of an `unbind` would forbid any use of the other parts.
    # Counted in the backward pass, it still stops each earlier operator that saved the old values.
    x.data.copy_(rotated.detach())
    written = x.detach()
    rotated.register_hook(lambda _: torch.autograd.graph.increment_version(written))
    return rotated


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotate `[B, S, H, D]`, or packed `[T, H, D]`, by tables of `[positions, rotary_dim / 2]`."""
    checks.require_tensors("apply_rotary", x=x, cos=cos, sin=sin)
    checks.require_constants("apply_rotary", "cos and sin", (cos, sin))
    if x.dim() != (4 if cu_seqlens is None else 3) or cos.dim() != 2 or cos.shape != sin.shape:
        raise ValueError(
            "apply_rotary: x must have shape [B, S, H, D], or [T, H, D] with cu_seqlens, and cos "
            f"and sin [positions, pairs], got {list(x.shape)}, {list(cos.shape)} "
            f"and {list(sin.shape)}"
        )
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    # Unlike indexing, this refuses a negative position.
    cos, sin = (
        t.index_select(0, positions.flatten()).unflatten(0, positions.shape) for t in (cos, sin)
    )
    if cos.dtype != x.dtype:
        cos, sin = cos.float(), sin.float()
    rotated, _ = gatherops.apply_rope(
        x, None, cos, -sin if conjugate else sin, interleaved=interleaved
    )
    return _overwrite(x, rotated) if inplace else rotated


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate q and k in place, in `[B, S, 3, H, D]`, or in `[B, S, num_heads_q + 2 Hkv, D]`."""
    if qkv.dim() == 5 and qkv.shape[2] == 3:
        sizes = [qkv.shape[3]] * 3
    elif qkv.dim() == 4 and num_heads_q is not None and (qkv.shape[2] - num_heads_q) % 2 == 0:
        sizes = [num_heads_q, *[(qkv.shape[2] - num_heads_q) // 2] * 2]
    else:
        raise ValueError(
            "apply_rotary_emb_qkv_: qkv must have shape [B, S, 3, H, D], or with num_heads_q "
            f"[B, S, num_heads_q + 2 Hkv, D], got {list(qkv.shape)}"
        )
    q, k, v = qkv.flatten(2, -2).split(sizes, dim=2)
    of_keys = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary(q, cos, sin, seqlen_offsets, interleaved=interleaved)
    k = apply_rotary(k, *of_keys, seqlen_offsets, interleaved=interleaved)
    return _overwrite(qkv, torch.cat([q, k, v], dim=2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate k in place, in `[B, S, 2, H, D]`."""
    if kv.dim() != 5 or kv.shape[2] != 2:
        raise ValueError(
            f"apply_rotary_emb_kv_: kv must have shape [B, S, 2, H, D], got {list(kv.shape)}"
        )
    k = apply_rotary(kv[:, :, 0], cos, sin, seqlen_offsets, interleaved=interleaved)
    return _overwrite(kv, torch.stack([k, kv[:, :, 1]], dim=2))


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair (a, b) becomes (-b, a)."""
    axis = -1 if interleaved else -2
    a, b = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack([-b, a], dim=axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """The same rotation in torch's own operators, with `cos` and `sin` as `[..., S, pairs]`."""
    cos, sin = (
        (t.repeat_interleave(2, dim=-1) if interleaved else t.tile(2)).unsqueeze(-2)
        for t in (cos, sin)
    )
    turned, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([turned * cos + rotate_half(turned, interleaved) * sin, rest], dim=-1)
