"""The torch ops behind attention, and their backward pass."""

from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import library

# The tables that are given say which view a call is.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? block_table, Tensor? kv_lens, Tensor? mask, Tensor? q_offsets, Tensor? alibi_slopes, "
    "Tensor? sinks, bool causal, SymInt? left, SymInt? right, SymInt? q_offset, float? scale, "
    "float? softcap, bool return_lse"
)
# The dropout, the precision and the cache's scales, when they ask for nothing.
NO_EXTRAS = (0.0, None, False, None, None, 1.0, 1.0)
_TENSORS, _RETURN_LSE = 11, 17
# Where q, k, v and the sinks are among the inputs.
_DIFFERENTIABLE = (0, 1, 2, 10)
_CONSTANTS = {"mask": 7, "alibi_slopes": 9}


def _new_lse(q: Tensor, wanted: bool) -> Tensor:
    """Empty if it is not wanted: an op cannot return None."""
    dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    return q.new_empty(q.shape[:-1] if wanted else 0, dtype=dtype)


def _new_results(q: Tensor, v: Tensor, return_lse: bool) -> tuple[Tensor, Tensor]:
    alike = q.dim() == 0 or v.dim() == 0 or q.shape[-1] == v.shape[-1]
    out = library.new_like(q) if alike else q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, _new_lse(q, return_lse)


def _kernel(*inputs: Any) -> tuple[Tensor, Tensor]:
    out, lse = _new_results(inputs[0], inputs[2], inputs[_RETURN_LSE])
    _C.attention(inputs, out, lse if inputs[_RETURN_LSE] else None)
    return out, lse


def _out_kernel(out: Tensor, *inputs: Any) -> Tensor:
    lse = _new_lse(inputs[0], inputs[_RETURN_LSE])
    _C.attention(inputs, out, lse if inputs[_RETURN_LSE] else None)
    torch.autograd.graph.increment_version(out)
    return lse


def _fake(*inputs: Any) -> tuple[Tensor, Tensor]:
    library.require_one_device(forward_op, inputs)
    return _new_results(inputs[0], inputs[2], inputs[_RETURN_LSE])


def _out_fake(*arguments: Any) -> Tensor:
    library.require_one_device(out_op, arguments)
    return _new_lse(arguments[1], arguments[1 + _RETURN_LSE])


def _out_with_torch_writes(out: Tensor, *inputs: Any) -> Tensor:
    with torch._C._DisableAutocast():  # `out` fixes the dtype.
        result, lse = forward_op(*inputs)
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
    if 1 in (k.dtype.itemsize, v.dtype.itemsize):
        return (q, k, v, *rest)
    return (q.to(v.dtype), k.to(v.dtype), v, *rest)


def _save(ctx: Any, inputs: list[Any], results: tuple[Tensor, Tensor]) -> None:
    ctx.is_paged = inputs[5] is not None
    if ctx.is_paged:
        return
    # The dispatcher leaves off trailing arguments that have their defaults.
    inputs = [*inputs, *(0.0, None)[len(inputs) - _RETURN_LSE - 1 :]][: _RETURN_LSE + 3]
    ctx.settings, seed = inputs[_TENSORS:-1], inputs[-1]
    ctx.has_lse = inputs[_RETURN_LSE]
    # The CPU kernels find the results again.
    kept = results if ctx.has_lse and inputs[0].is_cuda else (None, None)
    ctx.save_for_backward(*kept, *inputs[:_TENSORS], seed)


def _differentiate(ctx: Any, grad_output: Tensor, grad_lse: Tensor) -> list[Tensor | None]:
    if ctx.is_paged:
        raise RuntimeError(
            "paged_attention: there is no backward pass; train with varlen_attention"
        )
    for name, place in _CONSTANTS.items():
        if ctx.needs_input_grad[place]:
            raise RuntimeError(
                f"attention: {name} must not require a gradient, as it would get none"
            )
    output, lse, *tensors, seed = ctx.saved_tensors
    wanted = [ctx.needs_input_grad[place] for place in _DIFFERENTIABLE]
    incoming = grad_output, grad_lse if ctx.has_lse else None
    found = backward_op(*incoming, output, lse, wanted, *tensors, *ctx.settings, seed)
    by_place = dict(zip(_DIFFERENTIABLE, library.only_wanted(found, wanted), strict=True))
    return [by_place.get(place) for place in range(_TENSORS)]


def _new_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    wanted, q, *_ = arguments[4:]
    inputs = [arguments[5 + place] for place in _DIFFERENTIABLE]
    return library.new_gradients([q if x is None else x for x in inputs], wanted)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    gradients = _new_gradients(*arguments)
    wanted = library.only_wanted(gradients, arguments[4])
    _C.attention_backward(arguments[5:], arguments[:2], arguments[2:4], wanted)
    return gradients


forward_op = library.define(
    f"attention({_INPUTS}, float dropout_p=0., Tensor? seed=None, bool fast=False, "
    "Tensor? k_scales=None, Tensor? v_scales=None, float k_scale=1., float v_scale=1.)"
    " -> (Tensor, Tensor)",
    _kernel,
    _fake,
)
backward_op = library.define(
    "attention_backward(Tensor grad_output, Tensor? grad_lse, Tensor? output, Tensor? lse, "
    f"bool[4] wanted, {_INPUTS}, float dropout_p, Tensor? seed)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _new_gradients,
)
out_op = library.define(
    f"attention_out(Tensor(a!) out, {_INPUTS}, float dropout_p, Tensor? seed, bool fast, "
    "Tensor? k_scales, Tensor? v_scales, float k_scale, float v_scale) -> Tensor",
    _out_kernel,
    _out_fake,
)
# Stored programs call this one, and fix the arguments of its twin.
_stored_out_op = library.define(
    f"attention_into(Tensor(a!) out, {_INPUTS}) -> Tensor", _out_kernel, _out_fake
)
for _op in (out_op, _stored_out_op):
    library.define_writes(_op, _out_fake, _out_with_torch_writes)
library.define_autocast(forward_op, _autocast)
library.define_gradient(forward_op, _differentiate, _save)
library.forbid_double_backward(backward_op, "attention")
