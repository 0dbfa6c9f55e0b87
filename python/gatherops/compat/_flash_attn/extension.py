"""`flash_attn_2_cuda`, the compiled extension, which xformers and ring attention call directly.

Its arguments are positional. It records no gradient; its callers do that themselves.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gatherops._ops.attention.ops import AttentionArgs, BackwardArgs, backward_op
from gatherops.compat._flash_attn.conventions import Call, Packing

__all__ = ["bwd", "fwd", "varlen_bwd", "varlen_fwd"]

Tensors = tuple[Tensor, ...]


def _refuse(name: str, **arguments: Any) -> None:
    for argument, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name}: gatherops does not support this {argument}")


@torch.no_grad()
def _forward(call: Call, qkv: Tensors, out: Tensor | None, with_weights: bool) -> Tensors:
    call = call.seeded(qkv[0])
    result, lse, weights = call.their_results(*qkv, with_weights=with_weights)
    state = lse.new_zeros(2, dtype=torch.int64) if call.seed is None else call.seed.repeat(2)
    return result if out is None else out.copy_(result), lse, weights, state


@torch.no_grad()
def _backward(
    call: Call, qkv: Tensors, given: Tensors, into: tuple[Tensor | None, ...], state: Tensor | None
) -> Tensors:
    """The given output and LSE may cover more keys than these, as in ring attention."""
    grad_output, whole_output, whole_lse = given
    if call.dropout_p != 0:
        if state is None:
            raise ValueError(f"{call.name}: dropout needs the forward call's rng_state")
        call = replace(call, seed=state[:1].to(qkv[0].device))
    output, lse = call.run(*qkv, return_lse=True)
    keys = qkv[1].shape[1] if call.packing is None else call.packing.max_keys
    own_lse = call.their_lse(lse, keys, keys)
    # What part of each row's softmax these keys have.
    share = (own_lse - whole_lse).exp().masked_fill(own_lse.isposinf(), 0).transpose(-1, -2)
    wide = grad_output.to(lse.dtype)
    delta = (wide * whole_output).sum(-1)
    incoming = (wide * share[..., None]).to(output.dtype), share * ((wide * output).sum(-1) - delta)
    left, right = call.window()
    forward = AttentionArgs(
        qkv[0],
        qkv[1],
        qkv[2],
        **call.tables(qkv[0]),
        causal=call.causal,
        left=left,
        right=right,
        scale=call.factor(),
        softcap=call.cap(),
        return_lse=True,
        dropout_p=call.dropout_p,
        seed=call.seed,
    )
    found = backward_op(BackwardArgs(*incoming, output, lse, [True, True, True, False], forward))
    pairs = zip(into, found[:3], strict=True)
    return (*(x if to is None else to.copy_(x) for to, x in pairs), delta.transpose(-1, -2))


def fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, alibi_slopes: Tensor | None,
    dropout_p: float, scale: float, causal: bool, left: int, right: int, softcap: float,
    return_softmax: bool, generator: None,
) -> Tensors:  # fmt: skip
    """The output, the LSE, the weights and the state of the random numbers."""
    _refuse("fwd", generator=generator)
    call = Call("fwd", dropout_p, scale, causal, (left, right), softcap, alibi_slopes)
    return _forward(call, (q, k, v), out, return_softmax)


def varlen_fwd(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    seqused_k: Tensor | None, leftpad_k: Tensor | None, block_table: Tensor | None,
    alibi_slopes: Tensor | None, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
    scale: float, zero_tensors: bool, causal: bool, left: int, right: int, softcap: float,
    return_softmax: bool, generator: None, num_splits: int = 0,
) -> Tensors:  # fmt: skip
    """As `fwd`. `seqused_k` gives each sequence's keys, which may then have gaps between them."""
    _refuse("varlen_fwd", generator=generator, leftpad_k=leftpad_k)
    if seqused_k is not None and block_table is None:  # Each key is a page.
        block_table = cu_seqlens_k[:-1, None] + torch.arange(max_seqlen_k, device=k.device)
        k, v = k[:, None], v[:, None]
    packing = Packing(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, seqused_k
    )
    options = (dropout_p, scale, causal, (left, right), softcap, alibi_slopes, packing)
    return _forward(Call("varlen_fwd", *options), (q, k, v), out, return_softmax)


def bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, alibi_slopes: Tensor | None, dropout_p: float,
    scale: float, causal: bool, left: int, right: int, softcap: float, deterministic: bool,
    generator: None, rng_state: Tensor | None,
) -> Tensors:  # fmt: skip
    """The three gradients, and each row's sum of `dout * out`."""
    _refuse("bwd", generator=generator)
    call = Call("bwd", dropout_p, scale, causal, (left, right), softcap, alibi_slopes)
    return _backward(call, (q, k, v), (dout, out, lse), (dq, dk, dv), rng_state)


def varlen_bwd(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dq: Tensor | None,
    dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
    scale: float, zero_tensors: bool, causal: bool, left: int, right: int, softcap: float,
    deterministic: bool, generator: None, rng_state: Tensor | None,
) -> Tensors:  # fmt: skip
    """As `bwd`."""
    _refuse("varlen_bwd", generator=generator)
    packing = Packing(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, scale, causal, (left, right), softcap, alibi_slopes, packing)
    return _backward(
        Call("varlen_bwd", *options), (q, k, v), (dout, out, lse), (dq, dk, dv), rng_state
    )
