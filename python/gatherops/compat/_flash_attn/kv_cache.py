"""`flash_attn_with_kvcache`. It reads no tensor on the host, so a CUDA graph can capture it."""

from typing import Any

import torch
from torch import Tensor

import gatherops
from gatherops._ops.append_plan import AppendArgs, AppendPlan, plan_op
from gatherops._torch import checks
from gatherops.compat._flash_attn.conventions import Call

_AXES = {
    "q": ("B", "Sq", "H", "D"),
    "k_cache": ("blocks", "page", "Hkv", "D"),
    "v_cache": ("blocks", "page", "Hkv", "Dv"),
    "k": ("B", "new", "Hkv", "D"),
    "v": ("B", "new", "Hkv", "Dv"),
    "rotary_cos": ("positions", "pairs"),
    "rotary_sin": ("rows", "pairs"),
    "cache_seqlens": ("B",),
    "cache_batch_idx": ("B",),
    "cache_leftpad": ("B",),
    "block_table": ("B", "pages"),
}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Append k and v at `cache_seqlens`, and attend to the cache. An error writes nothing."""
    name = "flash_attn_with_kvcache"
    checks.int_list(name, "num_splits", [num_splits])  # Only a hint: the kernels choose.
    tables = checks.present(
        cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad, block_table=block_table
    )
    if isinstance(cache_seqlens, Tensor):
        tables["cache_seqlens"] = cache_seqlens
    elif cache_seqlens is not None:
        (cache_seqlens,) = checks.int_list(name, "cache_seqlens", [cache_seqlens])
    new = checks.present(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    checks.require_tensors(name, q=q, k_cache=k_cache, v_cache=v_cache, **new, **tables)
    checks.require_indices(name, **tables)
    _check_shapes(name, {"q": q, "k_cache": k_cache, "v_cache": v_cache} | new | tables)
    for table_name in ("rotary_cos", "rotary_sin"):
        checks.require_constants(name, table_name, new.get(table_name))
    rules = {
        "k and v must come together": (k is None) == (v is None),
        "k needs cache_seqlens": k is None or cache_seqlens is not None,
        "rotary_cos and rotary_sin must come together": (rotary_cos is None)
        == (rotary_sin is None),
        "rotary_cos needs k and v": rotary_cos is None or k is not None,
        "cache_batch_idx and block_table exclude each other": cache_batch_idx is None
        or block_table is None,
        "cache_leftpad and block_table exclude each other": cache_leftpad is None
        or block_table is None,
    }
    for rule, holds in rules.items():
        if not holds:
            raise ValueError(f"{name}: {rule}")

    batch, queries = q.shape[:2]
    if cache_batch_idx is not None:  # Each row of the cache is one page.
        block_table = cache_batch_idx[:, None]
    max_keys = (1 if block_table is None else block_table.shape[1]) * k_cache.shape[1]
    if not isinstance(cache_seqlens, Tensor):
        length = max_keys if cache_seqlens is None else cache_seqlens
        cache_seqlens = torch.full((batch,), length, device=q.device)
    call = Call(name, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options: dict[str, Any] = {
        "causal": causal,
        "window": call.window(),
        "scale": call.factor(),
        "softcap": call.cap(),
        "alibi_slopes": alibi_slopes,
        "precision": "fast",
    }
    new_tokens = 0 if k is None else k.shape[1]
    # Without a causal mask or a window, all queries stand at the first new token's position.
    query_steps = queries if causal or options["window"] != (None, None) else 1
    if rotary_cos is None or rotary_sin is None:
        cos, sin, steps = q.new_empty((0, 0)), q.new_empty((0, 0)), 0
    elif rotary_cos.dtype != rotary_sin.dtype:
        raise ValueError(f"{name}: rotary_cos and rotary_sin must have one dtype")
    else:
        cos, sin, steps = rotary_cos.detach(), rotary_sin.detach(), max(query_steps, new_tokens)
    blocks, page = k_cache.shape[:2]
    args = AppendArgs(
        cos, sin, cache_seqlens, block_table, steps, queries, new_tokens, blocks, page
    )
    plan = AppendPlan(*plan_op(args))
    table = plan.cache_rows[:, None] if block_table is None else block_table
    options["cu_seqlens_q"] = None if queries == 1 else plan.cu_seqlens_q

    def paged(values: Tensor) -> tuple[Tensor, ...]:
        whole = k_cache, values, table, plan.kv_lens
        return whole if cache_leftpad is None else _without_left_padding(*whole, cache_leftpad)

    if k is not None and v is not None:
        # With no channels of V, this checks every argument and computes nothing.
        gatherops.paged_attention(q.flatten(0, 1), *paged(v_cache[..., :0]), **options)
        if rotary_cos is not None:
            q, k = _rotated(q, k, plan, query_steps, rotary_interleaved)
        with torch.no_grad():
            gatherops.write_kv_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, plan.slots)

    cache = paged(v_cache)
    out, lse = gatherops.paged_attention(q.flatten(0, 1), *cache, return_lse=True, **options)
    out = out.unflatten(0, (batch, queries))
    if not return_softmax_lse:
        return out
    return out, call.their_lse(lse.unflatten(0, (batch, queries)), cache[-1], max_keys)


def _check_shapes(function: str, tensors: dict[str, Tensor]) -> None:
    """What must hold before the tensors are reshaped. The kernels check the rest."""
    sizes: dict[str, int] = {}
    for name, tensor in tensors.items():
        axes = _AXES[name]
        known = {axis: sizes[axis] for axis in axes if axis in sizes}
        if tensor.dim() != len(axes) or any(
            sizes.setdefault(axis, size) != size
            for axis, size in zip(axes, tensor.shape, strict=True)
        ):
            raise ValueError(
                f"{function}: {name} must have shape [{', '.join(axes)}]"
                f"{f' with {known}' if known else ''}, got {list(tensor.shape)}"
            )
        if tensor.device != tensors["q"].device:
            raise ValueError(f"{function}: {name} must be on the device of q, got {tensor.device}")


def _rotated(
    q: Tensor, k: Tensor, plan: AppendPlan, query_steps: int, interleaved: bool
) -> tuple[Tensor, Tensor]:
    if q.shape[1] == k.shape[1] == query_steps:
        return gatherops.apply_rope(q, k, plan.cos, plan.sin, interleaved=interleaved)

    def rotated(x: Tensor, steps: int) -> Tensor:
        cos, sin = plan.cos[:, :steps], plan.sin[:, :steps]
        return gatherops.apply_rope(x, None, cos, sin, interleaved=interleaved)[0]

    return rotated(q, query_steps), rotated(k, k.shape[1])


def _without_left_padding(
    k_cache: Tensor, v_cache: Tensor, rows: Tensor, ends: Tensor, padding: Tensor
) -> tuple[Tensor, ...]:
    """Pages of one token can start anywhere, so the padding is never read."""
    length = k_cache.shape[1]
    columns = padding[:, None] + torch.arange(length, device=rows.device)
    table = (rows * length + columns).where((columns >= 0) & (columns < length), -1)
    caches = (cache.flatten(0, 1)[:, None] for cache in (k_cache, v_cache))
    return (*caches, table, ends - padding)
