"""`flash_attn_with_kvcache`. It reads no tensor on the host, so a CUDA graph can capture it."""

from typing import Any

import torch
from torch import Tensor

import gatherops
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
    if block_table is None:  # Each row of the cache is one page.
        rows = torch.arange(batch, device=q.device) if cache_batch_idx is None else cache_batch_idx
        block_table = rows[:, None]
    if cache_seqlens is None:
        cache_seqlens = block_table.shape[1] * k_cache.shape[1]
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, device=q.device)
    call = Call(name, 0.0, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options: dict[str, Any] = {
        "causal": causal,
        "window": call.window(),
        "scale": call.factor(),
        "softcap": call.cap(),
        "alibi_slopes": alibi_slopes,
        "precision": "fast",
        "cu_seqlens_q": torch.arange(batch + 1, device=q.device) * queries,
    }
    ends = cache_seqlens + (0 if k is None else k.shape[1])

    def paged(values: Tensor) -> tuple[Tensor, ...]:
        whole = k_cache, values, block_table, ends
        return whole if cache_leftpad is None else _without_left_padding(*whole, cache_leftpad)

    if k is not None and v is not None:
        # With no channels of V, this checks every argument and computes nothing.
        gatherops.paged_attention(q.flatten(0, 1), *paged(v_cache[..., :0]), **options)
        positions = cache_seqlens[:, None].long() + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            in_order = causal or options["window"] != (None, None)
            steps = torch.arange(queries if in_order else 1, device=q.device)
            q = _rotated(
                q, cache_seqlens[:, None] + steps, rotary_cos, rotary_sin, rotary_interleaved
            )
            k = _rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
        slots = _slots(block_table, positions, k_cache)
        with torch.no_grad():
            gatherops.write_kv_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)

    cache = paged(v_cache)
    out, lse = gatherops.paged_attention(q.flatten(0, 1), *cache, return_lse=True, **options)
    out = out.unflatten(0, (batch, queries))
    if not return_softmax_lse:
        return out
    max_keys = block_table.shape[1] * k_cache.shape[1]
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


def _rotated(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The kernel checks the positions: each token's own row, or -1 if the tables have none."""
    rows = min(cos.shape[0], sin.shape[0])
    if rows == 0 or cos.dtype != sin.dtype:
        raise ValueError(
            "flash_attn_with_kvcache: rotary_cos and rotary_sin must have rows, and one dtype"
        )
    inside = (positions >= 0) & (positions < rows)
    picked = positions.where(inside, 0).flatten()
    table = torch.cat([cos[picked], sin[picked]], dim=-1)
    own = torch.arange(picked.shape[0], device=x.device).view(positions.shape).where(inside, -1)
    try:
        return gatherops.rope(x, None, own, table, interleaved=interleaved)[0]
    except ValueError as error:
        raise ValueError(
            f"flash_attn_with_kvcache: positions must lie within the {rows} rows of rotary_cos "
            f"and rotary_sin, whose pairs must fit a head ({error})"
        ) from None


def _slots(block_table: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
    """Of tokens that share a slot, as padding requests do, the last is written."""
    blocks, page = cache.shape[:2]
    pages = positions // page
    # One more entry, for a page that the table lacks.
    table = torch.nn.functional.pad(block_table.long(), (0, 1), value=-1)
    last = block_table.shape[1]
    block = table.gather(1, pages.where((pages >= 0) & (pages < last), last))
    # The kernel would skip a negative slot, and refuses one past the cache.
    slots = (block.where(block >= 0, blocks) * page + positions % page).flatten()
    ordered, order = slots.sort(stable=True)
    repeated = torch.cat([ordered[:-1] == ordered[1:], ordered[-1:] < 0])
    return slots.scatter(0, order, ordered.masked_fill(repeated, -1))


def _without_left_padding(
    k_cache: Tensor, v_cache: Tensor, rows: Tensor, ends: Tensor, padding: Tensor
) -> tuple[Tensor, ...]:
    """Pages of one token can start anywhere, so the padding is never read."""
    length = k_cache.shape[1]
    columns = padding[:, None] + torch.arange(length, device=rows.device)
    table = (rows * length + columns).where((columns >= 0) & (columns < length), -1)
    caches = (cache.flatten(0, 1)[:, None] for cache in (k_cache, v_cache))
    return (*caches, table, ends - padding)
