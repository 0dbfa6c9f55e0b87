"""gatherops in place of FlashAttention 2, for inference. An option that it lacks raises.

Results are always repeatable, whatever `deterministic` says.
"""

from typing import Any

import torch
from torch import Tensor

import gatherops
from gatherops import _library

__all__ = ["__version__", "flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

# The version whose interface this is; callers compare it.
__version__ = "2.8.3"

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
    "block_table": ("B", "pages"),
}


def _refuse(function: str, **unsupported: bool) -> None:
    for option, given in unsupported.items():
        if given:
            raise NotImplementedError(f"{function}: gatherops does not support this {option}")


def _options(
    function: str,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    slopes: Tensor | None,
) -> dict[str, Any]:
    def limits(sides: tuple[int, int]) -> tuple[int | None, ...]:
        return tuple(None if side < 0 else side for side in sides)

    return {
        "scale": scale,
        "causal": causal,
        "window": _library.converted(function, "window_size", "hold integers", limits, window),
        "softcap": softcap or None,
        "alibi_slopes": slopes,
    }


def _their_lse(lse: Tensor) -> Tensor:
    """Heads come before tokens, and a row without keys has +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf).transpose(-1, -2).contiguous()


def _with_probabilities(result: Any, wanted: bool) -> Any:
    """Without dropout, FlashAttention too returns the LSE and no probabilities."""
    return (result[0], _their_lse(result[1]), None) if wanted else result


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
    _refuse(name, dropout_p=dropout_p != 0)
    options = _options(name, softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = gatherops.attention(q, k, v, return_lse=return_attn_probs, **options)
    return _with_probabilities(result, return_attn_probs)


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
    _refuse(name, dropout_p=dropout_p != 0)
    options = _options(name, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = return_attn_probs
    if block_table is None:
        result = gatherops.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        _library.require_tensors(name, cu_seqlens_k=cu_seqlens_k)
        lengths = cu_seqlens_k.diff()
        result = gatherops.paged_attention(
            q, k, v, block_table, lengths, cu_seqlens_q=cu_seqlens_q, **options
        )
    return _with_probabilities(result, return_attn_probs)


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
    # Callers pass 1 for results that do not depend on the batch, which ours never do.
    _refuse(name, cache_leftpad=cache_leftpad is not None, num_splits=num_splits not in (0, 1))
    tables = _library.present(cache_batch_idx=cache_batch_idx, block_table=block_table)
    if isinstance(cache_seqlens, Tensor):
        tables["cache_seqlens"] = cache_seqlens
    elif cache_seqlens is not None:
        (cache_seqlens,) = _library.int_list(name, "cache_seqlens", [cache_seqlens])
    new = _library.present(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    _library.require_tensors(name, q=q, k_cache=k_cache, v_cache=v_cache, **new, **tables)
    _library.require_indices(name, **tables)
    _check_shapes(name, {"q": q, "k_cache": k_cache, "v_cache": v_cache} | new | tables)
    rules = {
        "k and v must come together": (k is None) == (v is None),
        "k needs cache_seqlens": k is None or cache_seqlens is not None,
        "rotary_cos and rotary_sin must come together": (rotary_cos is None)
        == (rotary_sin is None),
        "rotary_cos needs k and v": rotary_cos is None or k is not None,
        "cache_batch_idx and block_table exclude each other": cache_batch_idx is None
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
    options = _options(name, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["cu_seqlens_q"] = torch.arange(batch + 1, device=q.device) * queries
    pages = block_table, cache_seqlens + (0 if k is None else k.shape[1])

    if k is not None and v is not None:
        # With no channels of V, this checks every argument and computes nothing.
        gatherops.paged_attention(q.flatten(0, 1), k_cache, v_cache[..., :0], *pages, **options)
        positions = cache_seqlens[:, None].long() + torch.arange(k.shape[1], device=q.device)
        if rotary_cos is not None and rotary_sin is not None:
            in_order = causal or options["window"] != (None, None)
            steps = torch.arange(queries if in_order else 1, device=q.device)
            q = _rotated(
                q, cache_seqlens[:, None] + steps, rotary_cos, rotary_sin, rotary_interleaved
            )
            k = _rotated(k, positions, rotary_cos, rotary_sin, rotary_interleaved)
        slots = _slots(block_table, positions, k_cache.shape[1])
        gatherops.write_kv_cache(k.flatten(0, 1), v.flatten(0, 1), k_cache, v_cache, slots)

    out, lse = gatherops.paged_attention(
        q.flatten(0, 1), k_cache, v_cache, *pages, return_lse=True, **options
    )
    out = out.unflatten(0, (batch, queries))
    return (out, _their_lse(lse.unflatten(0, (batch, queries)))) if return_softmax_lse else out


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
    rows = min(len(cos), len(sin))
    if ((positions < 0) | (positions >= rows)).any():
        raise ValueError(
            f"flash_attn_with_kvcache: positions must lie within the {rows} rows of "
            f"rotary_cos and rotary_sin, got {int(positions.min())} to {int(positions.max())}"
        )
    return gatherops.apply_rope(x, None, cos[positions], sin[positions], interleaved=interleaved)[0]


def _slots(block_table: Tensor, positions: Tensor, page: int) -> Tensor:
    if (positions < 0).any():
        raise ValueError("flash_attn_with_kvcache: cache_seqlens must not be negative")
    blocks = block_table.long().gather(1, positions // page)
    if (blocks < 0).any():
        raise ValueError("flash_attn_with_kvcache: block_table must name a block for each new key")
    return (blocks * page + positions % page).flatten()
