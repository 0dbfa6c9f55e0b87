"""What `FlopCounterMode` counts for each op. As for torch's own, a multiply-add is two."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from gatherops._import_hooks import when_imported


def register() -> None:
    """Add the formulas when the counter is imported."""
    when_imported("torch.utils.flop_counter", _register_formulas)


def _scores(q: Tensor, k: Tensor, *tables: Any) -> Any:
    """As for SDPA, masked scores count. Without the lengths' values, it is the most possible."""
    cu_seqlens_q, cu_seqlens_k, block_table, kv_lens = tables
    if cu_seqlens_k is None and block_table is None:
        return q.shape[0] * q.shape[1] * k.shape[1]
    if is_fake(q) or q.is_meta:
        return q.shape[0] * (
            k.shape[0] if block_table is None else block_table.shape[1] * k.shape[1]
        )
    keys = cu_seqlens_k.diff() if block_table is None else kv_lens
    queries = 1 if cu_seqlens_q is None else cu_seqlens_q.diff()
    return int((queries * keys.long()).sum())


def _attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    return 2 * _scores(q, k, *rest[:4]) * q.shape[-2] * (q.shape[-1] + v.shape[-1])


def _attention_backward(*arguments: Any) -> Any:
    """As for SDPA: three products with q's channels, and two with v's."""
    q, k, v, *tables = arguments[5:12]
    return 2 * _scores(q, k, *tables) * q.shape[-2] * (3 * q.shape[-1] + 2 * v.shape[-1])


def _deform_attn(value: Tensor, _: Tensor, weights: Tensor, *rest: Any) -> Any:
    corners = 1 if rest[-1] else 4
    return 2 * corners * weights.numel() * value.shape[-1]


def _deform_attn_backward(_: Tensor, wanted: list[bool], *inputs: Any) -> Any:
    """The locations and the weights share their dot products."""
    return (wanted[0] + any(wanted[1:])) * _deform_attn(*inputs)


def _fused_deform_attn(value: Tensor, _: Tensor, offsets: Tensor, logits: Tensor, *__: Any) -> Any:
    return _deform_attn(value, offsets, logits, False)


def _fused_deform_attn_backward(_: Tensor, wanted: list[bool], *inputs: Any) -> Any:
    return (wanted[0] + any(wanted[1:])) * _fused_deform_attn(*inputs)


def _conv(_: Tensor, weight: Tensor, __: Any, *kmap: Any) -> Any:
    return 2 * kmap[-1].shape[0] * weight.shape[-2] * weight.shape[-1]


def _conv_backward(_: Tensor, wanted: list[bool], x: Tensor, weight: Tensor, *kmap: Tensor) -> Any:
    return sum(wanted[:2]) * _conv(x, weight, None, *kmap)


def _pool(rows: Tensor, _: Any, *kmap: Tensor) -> Any:
    return kmap[-1].shape[0] * rows.shape[-1]


def _rotation(q: Tensor, k: Tensor | None, rotary_dim: Any) -> Any:
    return 3 * rotary_dim * sum(x.shape[:-1].numel() for x in (q, k) if x is not None)


def _rope(q: Tensor, k: Tensor | None, _: Tensor, table: Tensor, *__: Any) -> Any:
    return _rotation(q, k, table.shape[-1])


def _apply_rope(q: Tensor, k: Tensor | None, cos: Tensor, *rest: Any) -> Any:
    per_channel = rest[-1]
    return _rotation(q, k, cos.shape[-1] * (1 if per_channel else 2))


_FORMULAS: dict[str, Any] = {
    "attention": _attention,
    "attention_into": lambda _, *inputs: _attention(*inputs),
    "attention_out": lambda _, *inputs: _attention(*inputs),
    "merge_attention": lambda out, *_: 3 * out.numel(),
    "attention_backward": _attention_backward,
    "merge_attention_backward": lambda grad_out, *_: 5 * grad_out.numel(),
    "deform_attn": _deform_attn,
    "deform_attn_backward": _deform_attn_backward,
    "fused_deform_attn": _fused_deform_attn,
    "fused_deform_attn_backward": _fused_deform_attn_backward,
    "sparse_conv": _conv,
    "sparse_conv_fused": _conv,
    "sparse_conv_backward": _conv_backward,
    "sparse_pool": _pool,
    "sparse_pool_backward": _pool,
    "rope": _rope,
    "rope_": _rope,
    "apply_rope": _apply_rope,
}


def _register_formulas(flop_counter: Any) -> None:
    for name, formula in _FORMULAS.items():
        add = flop_counter.register_flop_formula(getattr(torch.ops.gatherops, name), get_raw=True)
        add(lambda *inputs, formula=formula, **_: formula(*inputs))
