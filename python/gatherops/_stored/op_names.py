"""The ops that only exported programs of format versions 1 and 2 call. Each passes its call on."""

from functools import partial
from typing import Any

import torch

from gatherops._torch.op import LIBRARY

_ATTENTION = (
    "Tensor(a!)? out, Tensor q, Tensor k, Tensor v, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, "
    "Tensor? block_table, Tensor? kv_lens, Tensor? mask, Tensor? q_offsets, Tensor? alibi_slopes, "
    "Tensor? sinks, bool causal, SymInt? left, SymInt? right, SymInt? q_offset, float? scale, "
    "float? softcap, bool return_lse"
)
_ROPE = "Tensor(a!)? q, Tensor(b!)? k, Tensor positions, Tensor table, bool interleaved"
_WRITE = "Tensor k, Tensor v, Tensor(a!)? k_cache, Tensor(b!)? v_cache, Tensor slots"
_SCALES = "Tensor? k_scales, Tensor? v_scales, float k_scale, float v_scale"
# Each one's schema, and today's op.
STORED_OPS = {
    f"write_scaled_kv_cache({_WRITE.replace('?', '')}, {_SCALES}) -> ()": "write_kv_cache",
    f"attention_into_on_bases({_ATTENTION}, SymInt[] places) -> Tensor": "attention_into_in_bases",
    f"rope_on_bases({_ROPE}, SymInt[] places) -> ()": "rope_in_bases",
    f"write_kv_cache_on_bases({_WRITE}, SymInt[] places) -> ()": "write_kv_cache_in_bases",
    f"write_scaled_kv_cache_on_bases({_WRITE}, {_SCALES}, SymInt[] places) -> ()": (
        "write_kv_cache_in_bases"
    ),
}


def _pass_on(name: str, *inputs: Any) -> Any:
    in_todays_order = (inputs[-1], *inputs[:-1]) if name.endswith("_in_bases") else inputs
    return getattr(torch.ops.gatherops, name).default(*in_todays_order)


def register() -> None:
    """Define them."""
    for schema, name in STORED_OPS.items():
        LIBRARY.impl(LIBRARY.define(schema), partial(_pass_on, name), "CompositeImplicitAutograd")
