"""Multi-head latent attention (MLA), as in DeepSeek: one KV head, whose V is a part of its K."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

import gatherops
from gatherops_vllm.attention import BaseBackend, Builder, Step, typed_pool


class LatentStep(Step):
    """Calls every token a decode, so that vLLM sends prompts through the latent cache too.

    Chunks and cached prefixes then need no expansion of past keys.
    """

    num_prefills = 0

    @property
    def decode(self) -> Step:
        return self

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens


class LatentBuilder(Builder):
    step_type = LatentStep


class LatentImpl(MLAAttentionImpl):
    """One layer's attention, between the projections that vLLM applies."""

    supports_pcp = False

    def __init__(self, *, scale: float, kv_cache_dtype: str, kv_lora_rank: int, **_: Any) -> None:
        self.scale, self.kv_cache_dtype, self.kv_lora_rank = (
            float(scale),
            kv_cache_dtype,
            kv_lora_rank,
        )

    def _caches_in(self, pool: Tensor, scale: Tensor) -> dict[str, Any]:
        rows = typed_pool(pool, self.kv_cache_dtype).unsqueeze(2)
        factor = float(scale) if rows.dtype == torch.float8_e4m3fn else None
        return {
            "k_cache": rows,
            "v_cache": rows[..., : self.kv_lora_rank],
            "k_scale": factor,
            "v_scale": factor,
        }

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel():
            slots = slot_mapping.flatten()
            k = torch.cat([kv_c_normed[:, None], k_pe], -1)[: len(slots)]
            caches = self._caches_in(kv_cache, k_scale)
            gatherops.write_kv_cache(k, k[..., : self.kv_lora_rank], slots=slots, **caches)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Step,
        layer: Any,
    ) -> tuple[Tensor, None]:
        output = gatherops.paged_attention(
            torch.cat(q, -1) if isinstance(q, tuple) else q,
            block_table=attn_metadata.block_table,
            kv_lens=attn_metadata.seq_lens,
            cu_seqlens_q=attn_metadata.query_start_loc,
            causal=attn_metadata.causal,
            scale=self.scale,
            precision="fast",
            **self._caches_in(kv_c_and_k_pe_cache, layer._k_scale),
        )
        return output, None


class LatentBackend(BaseBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True
