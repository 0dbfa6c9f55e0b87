"""The torch ops behind attention, and their backward pass."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import private
from gatherops._torch.op import Op
from gatherops._torch.tensors import by_name, new_gradients, new_like, only_wanted, wanted_among

_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? block_table, Tensor? kv_lens, Tensor? mask, Tensor? q_offsets, Tensor? alibi_slopes, "
    "Tensor? sinks, bool causal, SymInt? left, SymInt? right, SymInt? q_offset, float? scale, "
    "float? softcap, bool return_lse, float dropout_p=0., Tensor? seed=None, bool fast=False, "
    "Tensor? k_scales=None, Tensor? v_scales=None, float k_scale=1., float v_scale=1."
)
_DIFFERENTIABLE = "q", "k", "v", "sinks"


class AttentionArgs(NamedTuple):
    """The tables that are given say whether a call is dense, variable-length or paged."""

    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    block_table: Tensor | None = None
    kv_lens: Tensor | None = None
    mask: Tensor | None = None
    q_offsets: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    causal: bool = False
    left: int | None = None
    right: int | None = None
    q_offset: int | None = None
    scale: float | None = None
    softcap: float | None = None
    return_lse: bool = False
    dropout_p: float = 0.0
    seed: Tensor | None = None
    fast: bool = False
    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0


class IntoArgs(NamedTuple):
    out: Tensor
    call: AttentionArgs


class BackwardArgs(NamedTuple):
    grad_output: Tensor
    grad_lse: Tensor | None
    output: Tensor | None
    lse: Tensor | None
    wanted: Sequence[bool]
    forward: AttentionArgs


def _new_lse(args: AttentionArgs) -> Tensor:
    """Empty if it is not wanted: an op cannot return None."""
    dtype = torch.float64 if args.q.dtype == torch.float64 else torch.float32
    return args.q.new_empty(args.q.shape[:-1] if args.return_lse else 0, dtype=dtype)


def _new_results(args: AttentionArgs) -> tuple[Tensor, Tensor]:
    q, v = args.q, args.v
    alike = q.dim() == 0 or v.dim() == 0 or q.shape[-1] == v.shape[-1]
    return new_like(q) if alike else q.new_empty((*q.shape[:-1], v.shape[-1])), _new_lse(args)


def _kernel(args: AttentionArgs) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(args)
    _C.attention(args, out, lse if args.return_lse else None)
    return out, lse


def _into_kernel(args: IntoArgs) -> Tensor:
    lse = _new_lse(args.call)
    _C.attention(args.call, args.out, lse if args.call.return_lse else None)
    torch.autograd.graph.increment_version(args.out)
    return lse


def _into_with_torch_writes(args: IntoArgs) -> Tensor:
    with private.DisableAutocast():  # `out` fixes the dtype.
        result, lse = forward_op(args.call)
    out = args.out
    if result.shape != out.shape or result.dtype != out.dtype:
        error = ValueError if result.dtype == out.dtype else TypeError
        raise error(
            f"attention: out must have shape {list(result.shape)} and dtype {result.dtype}, "
            f"got {list(out.shape)} and {out.dtype}"
        )
    out.copy_(result)
    return lse


def _autocast(args: AttentionArgs) -> AttentionArgs:
    """Follow `v`: rotary embedding often leaves q and k wider, and a cache must not be copied."""
    if 1 in (args.k.dtype.itemsize, args.v.dtype.itemsize):
        return args
    return args._replace(q=args.q.to(args.v.dtype), k=args.k.to(args.v.dtype))


def _drops(args: AttentionArgs, _: Collection[str]) -> Sequence[str]:
    """A paged call has no backward pass, and keeps only the table that says so."""
    return [name for name in args._fields if name != "block_table"] if _is_paged(args) else []


def _keeps(args: AttentionArgs, results: tuple[Tensor, Tensor]) -> Sequence[Tensor | None]:
    """The CPU kernels find the results again."""
    return results if args.return_lse and args.q.is_cuda and not _is_paged(args) else (None, None)


def _is_paged(args: AttentionArgs) -> bool:
    return args.block_table is not None


def _differentiate(
    args: AttentionArgs,
    needs: Collection[str],
    kept: Sequence[Tensor | None],
    grad_output: Tensor,
    grad_lse: Tensor | None = None,
) -> dict[str, Tensor | None]:
    if _is_paged(args):
        raise RuntimeError(
            "paged_attention: there is no backward pass; train with varlen_attention"
        )
    for name in ("mask", "alibi_slopes"):
        if name in needs:
            raise RuntimeError(
                f"attention: {name} must not require a gradient, as it would get none"
            )
    output, lse = kept
    backward = BackwardArgs(
        grad_output,
        grad_lse if args.return_lse else None,
        output,
        lse,
        wanted_among(_DIFFERENTIABLE, needs),
        args._replace(fast=False),
    )
    return by_name(_DIFFERENTIABLE, backward_op(backward))


def _new_gradients(args: BackwardArgs) -> tuple[Tensor, ...]:
    call = args.forward
    sinks = call.q if call.sinks is None else call.sinks
    return new_gradients([call.q, call.k, call.v, sinks], args.wanted)


def _backward(args: BackwardArgs) -> tuple[Tensor, ...]:
    gradients = _new_gradients(args)
    grad = args.grad_output
    if grad.is_cuda and grad.dtype.itemsize == 2 and grad.dim() and grad.stride(-1) != 1:
        grad = grad.contiguous()  # As after `out.sum()`. Tensor cores need whole rows.
    incoming, results = (grad, args.grad_lse), (args.output, args.lse)
    _C.attention_backward(args.forward, incoming, results, only_wanted(gradients, args.wanted))
    return gradients


def _scores(args: AttentionArgs) -> Any:
    """As for SDPA, masked scores count. Without the lengths' values, it is the most possible."""
    q, k, table = args.q, args.k, args.block_table
    lengths = args.kv_lens if args.cu_seqlens_k is None else args.cu_seqlens_k
    if lengths is None:
        return q.shape[0] * q.shape[1] * k.shape[1]
    if private.is_fake(q) or q.is_meta:
        return q.shape[0] * (k.shape[0] if table is None else table.shape[1] * k.shape[1])
    queries = 1 if args.cu_seqlens_q is None else args.cu_seqlens_q.diff()
    return int((queries * (lengths.diff() if table is None else lengths).long()).sum())


def _flops(args: AttentionArgs, of_q: int = 1, of_v: int = 1) -> Any:
    """For this many products with q's channels, and with v's."""
    channels = of_q * args.q.shape[-1] + of_v * args.v.shape[-1]
    return 2 * _scores(args) * args.q.shape[-2] * channels


forward_op = Op(
    f"attention({_SCHEMA}) -> (Tensor, Tensor)",
    AttentionArgs,
    _new_results,
    kernel=_kernel,
    flops=_flops,
    autocast=_autocast,
)
forward_op.define_gradient(_differentiate, drops=_drops, keeps=_keeps)
backward_op = Op(
    "attention_backward(Tensor grad_output, Tensor? grad_lse, Tensor? output, Tensor? lse, "
    f"bool[4] wanted, {_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    BackwardArgs,
    _new_gradients,
    kernel=_backward,
    flops=lambda args: _flops(args.forward, of_q=3, of_v=2),
)
backward_op.forbid_double_backward("attention")
into_op = Op(
    f"attention_into(Tensor(a!) out, {_SCHEMA}) -> Tensor",
    IntoArgs,
    lambda args: _new_lse(args.call),
    kernel=_into_kernel,
    flops=lambda args: _flops(args.call),
)
into_op.define_writes(_into_with_torch_writes)
