"""A vLLM attention back end on `paged_attention`, `varlen_attention` and `write_kv_cache`."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
)

import gatherops

_UNCACHED = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_SCALE_BYTES = 4


@dataclass
class Step:
    """One step's batch. vLLM's own tensors are already what `paged_attention` takes."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool


class Builder(AttentionMetadataBuilder):
    """Makes a `Step` for all the layers that share a block table."""

    step_type = Step

    def __init__(self, kv_cache_spec: Any, layer_names: Any, vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise NotImplementedError("gatherops takes one `causal` for the whole batch")
        return self.step_type(
            batch.num_actual_tokens,
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            batch.causal,
        )


class Impl(AttentionImpl):
    """One layer's attention."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype = num_kv_heads, kv_cache_dtype
        self.attn_type, self.sliding_window, self.sinks = attn_type, sliding_window, sinks
        # vLLM's window counts the query's own position.
        reach = None if sliding_window is None else sliding_window - 1
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "window": (reach, reach),
            "softcap": logits_soft_cap or None,
            "alibi_slopes": None
            if alibi_slopes is None
            else torch.as_tensor(alibi_slopes, dtype=torch.float32),
            "precision": "fast",
        }
        self._pool: Tensor | None = None
        self._caches: dict[str, Any] = {}

    def _caches_in(self, pool: Tensor, layer: Any) -> dict[str, Any]:
        """The caches and scales, as views of `[blocks, heads, page, K, V and any two scales]`."""
        if pool is not self._pool:
            self._pool, self._caches = pool, {}
            rows = typed_pool(pool, self.kv_cache_dtype).transpose(1, 2)
            if self.kv_cache_dtype.endswith("per_token_head"):
                scales = rows[..., -2 * _SCALE_BYTES :].view(torch.float32)
                self._caches = {"k_scale": scales[..., 0], "v_scale": scales[..., 1]}
                rows = rows[..., : -2 * _SCALE_BYTES]
            elif rows.dtype == torch.float8_e4m3fn:
                self._caches = {"k_scale": layer._k_scale_float, "v_scale": layer._v_scale_float}
            self._caches |= {
                "k_cache": rows[..., : self.head_size],
                "v_cache": rows[..., self.head_size :],
            }
        return self._caches

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in _UNCACHED and kv_cache.numel():
            tokens = len(slot_mapping)
            caches = self._caches_in(kv_cache, layer)
            gatherops.write_kv_cache(key[:tokens], value[:tokens], slots=slot_mapping, **caches)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("gatherops does not quantise attention's output")
        if (step := attn_metadata) is None:  # The run only measures memory.
            return output.zero_()
        tokens, starts = step.num_actual_tokens, step.query_start_loc
        options: dict[str, Any] = self._options | {"sinks": self.sinks, "out": output[:tokens]}
        if self.attn_type in _UNCACHED:
            q, k, v = query[:tokens], key[:tokens], value[:tokens]
            gatherops.varlen_attention(q, k, v, starts, starts, **options)
        else:
            gatherops.paged_attention(
                query[:tokens],
                block_table=step.block_table,
                kv_lens=step.seq_lens,
                cu_seqlens_q=starts,
                causal=step.causal and self.attn_type == AttentionType.DECODER,
                **options,
                **self._caches_in(kv_cache, layer),
            )
        return output


def typed_pool(pool: Tensor, kv_cache_dtype: str) -> Tensor:
    """The pool in its own dtype, as vLLM allocates float8 as bytes."""
    return pool.view(torch.float8_e4m3fn) if kv_cache_dtype.startswith("fp8") else pool


def _supported(*_: Any) -> bool:
    return True


class BaseBackend(AttentionBackend):
    """What both back ends serve. vLLM's class refuses each feature that is not claimed."""

    supported_dtypes = (torch.bfloat16, torch.float16, torch.float32)
    supported_kv_cache_dtypes: tuple[str, ...] = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3")

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False  # Those for a CPU assume the layout of vLLM's own kernel.


class Backend(BaseBackend):
    supported_kv_cache_dtypes = (
        *BaseBackend.supported_kv_cache_dtypes,
        "int8_per_token_head",
        "fp8_per_token_head",
    )
    forward_includes_kv_cache_update = False
    supports_sink = supports_sliding_window = supports_non_causal = staticmethod(_supported)
    supports_attn_type = supports_head_size_v = staticmethod(_supported)

    @staticmethod
    def get_name() -> str:
        return "CPU_ATTN"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        if (row := spec.head_size + spec.head_size_v) % _SCALE_BYTES:
            raise NotImplementedError(
                f"per-token scales need K and V rows of whole words, got {row} bytes"
            )
        return replace(spec, state_content_bytes=row + 2 * _SCALE_BYTES)
