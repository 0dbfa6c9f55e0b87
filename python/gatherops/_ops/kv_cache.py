"""Fills a paged KV cache."""

from typing import NamedTuple

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import checks
from gatherops._torch.op import Op

CacheScale = float | Tensor | None


class Scales(NamedTuple):
    """A tensor has one for each KV head, or for each token too, and comes before the number."""

    k_scales: Tensor | None = None
    v_scales: Tensor | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0


class Tokens(NamedTuple):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    slots: Tensor


class WriteArgs(NamedTuple):
    tokens: Tokens
    scales: Scales


class TokenScaleArgs(NamedTuple):
    tokens: Tokens
    k_scale: Tensor
    v_scale: Tensor


class RowArgs(NamedTuple):
    k: Tensor
    v: Tensor
    k_dtype: torch.dtype
    v_dtype: torch.dtype
    scales: Scales


NO_SCALES = Scales()
_WRITE = _C.op_def("write_kv_cache")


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

    For latent attention (MLA), `v` and `v_cache` may be the first channels of `k` and `k_cache`,
    with the same scale.

    Args:
        k: `[T, Hkv, D]`.
        v: `[T, Hkv, Dv]`.
        k_cache: `[blocks, page, Hkv, D]`, with any strides. It has k's dtype, or is `float8_e4m3fn`
            or `int8`, or has 16 bits beside a float32 k.
        v_cache: `[blocks, page, Hkv, Dv]`.
        slots: `[T]`: `block * page + offset`. A negative slot is skipped; a repeated one raises.
        k_scale: A stored key times this is the real one: a positive number, or a float32 `[Hkv]`.
            An int8 cache needs it. Beside an 8-bit cache it may also be a float32
            `[blocks, page, Hkv]`, in which the write stores a scale for each token and head.
        v_scale: Likewise for the values.
    """
    name = "write_kv_cache"
    checks.require_tensors(name, k=k, v=v, k_cache=k_cache, v_cache=v_cache, slots=slots)
    checks.require_writable(name, {"k_cache": k_cache, "v_cache": v_cache}, k, v)
    tokens = Tokens(k, v, k_cache, v_cache, slots)
    if isinstance(k_scale, Tensor) and k_scale.dim() == 3 and isinstance(v_scale, Tensor):
        checks.require_writable(name, {"k_scale": k_scale, "v_scale": v_scale}, k, v)
        _scaling_op(TokenScaleArgs(tokens, k_scale, v_scale))
    else:
        _write_op(WriteArgs(tokens, scales_of(name, k_cache, v_cache, k_scale, v_scale)))


def scales_of(
    op_name: str, k_cache: Tensor, v_cache: Tensor, k_scale: CacheScale, v_scale: CacheScale
) -> Scales:
    """From the public arguments."""
    if (k_scale is None or v_scale is None) and k_cache.dtype == v_cache.dtype == torch.int8:
        raise ValueError(
            f"{op_name}: an int8 cache needs k_scale and v_scale, such as the largest magnitude "
            "that you expect over 127"
        )
    if k_scale is None and v_scale is None:
        return NO_SCALES
    tensors: list[Tensor | None] = []
    numbers = []
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        if is_tensor := isinstance(scale, Tensor):
            checks.require_tensors(op_name, **{name: scale})
        tensors.append(scale if isinstance(scale, Tensor) else None)
        numbers.append(1.0 if is_tensor or scale is None else checks.real(op_name, name, scale))
    return Scales(tensors[0], tensors[1], numbers[0], numbers[1])


def _checked_slots(args: Tokens) -> Tensor:
    """Check a write, and return each token's slot, or -1 if it is to be skipped."""
    k, v, k_cache, v_cache, slots = args
    for name, tokens, cache in (("k", k, k_cache), ("v", v, v_cache)):
        if tokens.shape[-1:] != cache.shape[-1:] or cache.dim() != 4:
            raise ValueError(
                f"write_kv_cache: {name} must have shape [T, Hkv, D] and {name}_cache "
                f"[blocks, page, Hkv, D], got {list(tokens.shape)} and {list(cache.shape)}"
            )
    # With no channels, this checks the rest and writes nothing.
    empty = Tokens(k[..., :0], v[..., :0], k_cache[..., :0], v_cache[..., :0], slots)
    _C.run(_WRITE, WriteArgs(empty, NO_SCALES))
    inside = (slots >= 0) & (slots < k_cache.shape[0] * k_cache.shape[1])
    return slots.long().where(inside, -1).contiguous()


def _new_rows(args: RowArgs) -> tuple[Tensor, Tensor]:
    k, v = args.k, args.v
    return k.new_zeros(k.shape, dtype=args.k_dtype), v.new_zeros(v.shape, dtype=args.v_dtype)


def _cache_rows(args: RowArgs) -> tuple[Tensor, Tensor]:
    """The tokens as caches of these dtypes would hold them."""
    keys, values = _new_rows(args)
    slots = torch.arange(len(keys), device=keys.device)
    _C.run(_WRITE, WriteArgs(Tokens(args.k, args.v, keys[None], values[None], slots), args.scales))
    return keys, values


def _write_with_torch_writes(args: WriteArgs) -> None:
    k, v, k_cache, v_cache, _ = args.tokens
    slots, scales = _slots_op(args.tokens), args.scales
    is_scaled = scales.k_scales is not None or scales.v_scales is not None or scales != NO_SCALES
    if is_scaled or (k.dtype, v.dtype) != (k_cache.dtype, v_cache.dtype):
        # A skipped token may hold anything, and int8 refuses what is not finite.
        k, v = (tokens.where(slots[:, None, None] >= 0, 0) for tokens in (k, v))
        k, v = _rows_op(RowArgs(k, v, k_cache.dtype, v_cache.dtype, scales))
    _put_rows(slots, (k, k_cache), (v, v_cache))


def _scale_with_torch_writes(args: TokenScaleArgs) -> None:
    k, v, k_cache, v_cache, _ = args.tokens
    slots = _slots_op(args.tokens)
    k, v = (tokens.where(slots[:, None, None] >= 0, 0) for tokens in (k, v))
    keys, values = (k_cache.new_zeros((1, *x.shape)) for x in (k, v))
    k_scale, v_scale = (args.k_scale.new_zeros((1, *k.shape[:2])) for _ in "kv")
    in_order = torch.arange(slots.shape[0], device=slots.device)
    _scaling_op(TokenScaleArgs(Tokens(k, v, keys, values, in_order), k_scale, v_scale))
    # K goes last, as V may be a part of it.
    _put_rows(slots, (values[0], v_cache), (v_scale[0, ..., None], args.v_scale[..., None]))
    _put_rows(slots, (keys[0], k_cache), (k_scale[0, ..., None], args.k_scale[..., None]))


def _put_rows(slots: Tensor, *rows_and_caches: tuple[Tensor, Tensor]) -> None:
    blocks, page = rows_and_caches[0][1].shape[:2]
    if slots.numel() == 0 or 0 in (blocks, page):
        return
    # Shapes must not depend on data, so a skipped token repeats the write of a kept one. If none is
    # kept, they rewrite the first slot with what it holds.
    tokens = torch.arange(slots.shape[0], device=slots.device).where(slots >= 0, slots.argmax())
    slots = slots[tokens]
    kept, slots = (slots >= 0)[:, None, None], slots.clamp(min=0)
    places = slots // page, slots % page
    for rows, cache in rows_and_caches:
        cache.index_put_(places, rows[tokens].where(kept, cache[places]))


_write_op = Op("write_kv_cache", WriteArgs, lambda _: None)
_write_op.define_writes(_write_with_torch_writes)
_scaling_op = Op("write_kv_cache_and_scales", TokenScaleArgs, lambda _: None)
_scaling_op.define_writes(_scale_with_torch_writes)
_slots_op = Op(
    "checked_cache_slots(Tensor k, Tensor v, Tensor k_cache, Tensor v_cache, Tensor slots)"
    " -> Tensor",
    Tokens,
    lambda args: args.slots.new_empty(args.slots.shape, dtype=torch.int64),
    kernel=_checked_slots,
)
_rows_op = Op(
    "cache_rows(Tensor k, Tensor v, ScalarType k_dtype, ScalarType v_dtype, Tensor? k_scales, "
    "Tensor? v_scales, float k_scale, float v_scale) -> (Tensor, Tensor)",
    RowArgs,
    _new_rows,
    kernel=_cache_rows,
)
