"""What a server does around attention: filling the cache, and joining results over its shards."""

from typing import Any

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import library

CacheScale = float | Tensor | None


def write_kv_cache(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    k_scale: CacheScale = None,
    v_scale: CacheScale = None,
) -> None:
    """Copy new keys and values into a paged cache. On an error nothing is written.

    With a scale, or into a narrower cache, values are divided by the scale and rounded to nearest
    even. Finite values saturate in 8 bits. A float8 cache stores an infinity as NaN, and an int8
    cache refuses both.

    Args:
        k: `[T, Hkv, D]`.
        v: `[T, Hkv, Dv]`.
        k_cache: `[blocks, page, Hkv, D]`, with any strides. It has k's dtype, or is `float8_e4m3fn`
            or `int8`, or has 16 bits beside a float32 k.
        v_cache: `[blocks, page, Hkv, Dv]`.
        slots: `[T]`: `block * page + offset`. A negative slot is skipped; a repeated one raises.
        k_scale: A stored key times this is the real one: a positive number, or a float32 `[Hkv]`.
            An int8 cache needs it.
        v_scale: Likewise for the values.
    """
    name = "write_kv_cache"
    library.require_tensors(name, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
    library.require_writable(name, {"k_cache": k_cache, "v_cache": v_cache}, k, v)
    scales = scale_inputs(name, k_cache, v_cache, k_scale, v_scale)
    library.call(_scaled_write_op if scales else _write_op, k, v, k_cache, v_cache, slots, *scales)


def scale_inputs(
    op_name: str, k_cache: Tensor, v_cache: Tensor, k_scale: CacheScale, v_scale: CacheScale
) -> tuple[Any, ...]:
    """The scales as an op takes them: two tensors or None, and two numbers. Empty without any."""
    if (k_scale is None or v_scale is None) and k_cache.dtype == v_cache.dtype == torch.int8:
        raise ValueError(
            f"{op_name}: an int8 cache needs k_scale and v_scale, such as the largest magnitude "
            "that you expect over 127"
        )
    if k_scale is None and v_scale is None:
        return ()
    tensors, numbers = [], []
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if is_tensor := isinstance(scale, Tensor):
            library.require_tensors(op_name, **{name: scale})
        tensors.append(scale if is_tensor else None)
        numbers.append(1.0 if is_tensor or scale is None else library.real(op_name, name, scale))
    return (*tensors, *numbers)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """Join attention over two disjoint sets of keys, and return the output and the LSE.

    Outputs are `[..., Dv]` and LSEs `[...]`, as `return_lse=True` gives them. A part whose LSE is
    -inf is left out, as is one with +inf, FlashAttention's mark for a row that sees no key. Give
    `sinks` to one of the parts only. Differentiable once in all four.
    """
    library.require_tensors("merge_attention", out_a=out_a, lse_a=lse_a, out_b=out_b, lse_b=lse_b)
    return library.call(_merge_op, out_a, lse_a, out_b, lse_b)  # type: ignore[no-any-return]


def _write(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Any
) -> None:
    _C.write_kv_cache(k, v, k_cache, v_cache, slots, scales)
    torch.autograd.graph.increment_version((k_cache, v_cache))


def _write_fake(*inputs: Any) -> None:
    library.require_one_device(_write_op if len(inputs) == 5 else _scaled_write_op, inputs)


def _checked_slots(*inputs: Tensor) -> Tensor:
    """Check a write, and return each token's slot, or -1 if it is to be skipped."""
    k, v, k_cache, v_cache, slots = inputs
    for name, tokens, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if tokens.shape[-1:] != cache.shape[-1:] or cache.dim() != 4:
            raise ValueError(
                f"write_kv_cache: {name} must have shape [T, Hkv, D] and {name}_cache "
                f"[blocks, page, Hkv, D], got {list(tokens.shape)} and {list(cache.shape)}"
            )
    # With no channels, this checks the rest and writes nothing.
    _C.write_kv_cache(k[..., :0], v[..., :0], k_cache[..., :0], v_cache[..., :0], slots, ())
    inside = (slots >= 0) & (slots < k_cache.shape[0] * k_cache.shape[1])
    return slots.long().where(inside, -1).contiguous()


def _checked_slots_fake(*inputs: Tensor) -> Tensor:
    library.require_one_device(_slots_op, inputs)
    return inputs[-1].new_empty(inputs[-1].shape, dtype=torch.int64)


def _new_rows(
    k: Tensor, v: Tensor, k_dtype: torch.dtype, v_dtype: torch.dtype, *_: Any
) -> tuple[Tensor, Tensor]:
    return k.new_zeros(k.shape, dtype=k_dtype), v.new_zeros(v.shape, dtype=v_dtype)


def _cache_rows(
    k: Tensor, v: Tensor, k_dtype: torch.dtype, v_dtype: torch.dtype, *scales: Any
) -> tuple[Tensor, Tensor]:
    """The tokens as caches of these dtypes would hold them."""
    keys, values = _new_rows(k, v, k_dtype, v_dtype)
    _C.write_kv_cache(k, v, keys[None], values[None], torch.arange(len(k), device=k.device), scales)
    return keys, values


def _write_with_torch_writes(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, *scales: Any
) -> None:
    slots = _slots_op(k, v, k_cache, v_cache, slots)
    if scales or (k.dtype, v.dtype) != (k_cache.dtype, v_cache.dtype):
        # A skipped token may hold anything, and int8 refuses what is not finite.
        k, v = (tokens.where(slots[:, None, None] >= 0, 0) for tokens in (k, v))
        k, v = _rows_op(k, v, k_cache.dtype, v_cache.dtype, *(scales or (None, None, 1.0, 1.0)))
    if slots.numel() == 0 or 0 in k_cache.shape[:2]:
        return
    # Shapes must not depend on data, so a skipped token repeats the write of a kept one. If none is
    # kept, they rewrite the first slot with what it holds.
    tokens = torch.arange(slots.shape[0], device=slots.device).where(slots >= 0, slots.argmax())
    slots = slots[tokens]
    kept, slots = (slots >= 0)[:, None, None], slots.clamp(min=0)
    places = slots // k_cache.shape[1], slots % k_cache.shape[1]
    for rows, cache in ((k, k_cache), (v, v_cache)):
        cache.index_put_(places, rows[tokens].where(kept, cache[places]))


def _merge_fake(*inputs: Tensor) -> tuple[Tensor, Tensor]:
    library.require_one_device(_merge_op, inputs)
    return library.new_like(inputs[0]), library.new_like(inputs[1])


def _merge(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = library.new_like(out_a), library.new_like(lse_a)
    _C.merge_attention(out_a, lse_a, out_b, lse_b, out, lse)
    return out, lse


def _new_merge_gradients(_: Tensor, __: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(library.new_like(x) for x in inputs)


def _merge_backward(grad_out: Tensor, grad_lse: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    gradients = _new_merge_gradients(grad_out, grad_lse, *inputs)
    _C.merge_attention_backward(grad_out, grad_lse, inputs, gradients)
    return gradients


_slots_op = library.define(
    "checked_cache_slots(Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slots)"
    " -> Tensor",
    _checked_slots,
    _checked_slots_fake,
)
_write_op = library.define(
    "write_kv_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slots)"
    " -> ()",
    _write,
    _write_fake,
)
library.define_writes(_write_op, _write_fake, _write_with_torch_writes)
_SCALES = "Tensor? k_scales, Tensor? v_scales, float k_scale, float v_scale"
_rows_op = library.define(
    f"cache_rows(Tensor k, Tensor v, ScalarType k_dtype, ScalarType v_dtype, {_SCALES})"
    " -> (Tensor, Tensor)",
    _cache_rows,
    _new_rows,
)
# An op of its own, as stored programs fix the arguments of the other one's twin.
_scaled_write_op = library.define(
    "write_scaled_kv_cache(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, "
    f"Tensor slots, {_SCALES}) -> ()",
    _write,
    _write_fake,
)
library.define_writes(_scaled_write_op, _write_fake, _write_with_torch_writes)
_merge_op = library.define(
    "merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)",
    _merge,
    _merge_fake,
)
_merge_backward_op = library.define(
    "merge_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor out_a, Tensor lse_a, "
    "Tensor out_b, Tensor lse_b) -> (Tensor, Tensor, Tensor, Tensor)",
    _merge_backward,
    _new_merge_gradients,
)
library.define_gradient(
    _merge_op,
    lambda ctx, *incoming: _merge_backward_op(*incoming, *ctx.saved_tensors),
    lambda ctx, inputs, _: ctx.save_for_backward(*inputs),
)
library.forbid_double_backward(_merge_backward_op, "merge_attention")
