"""`flash_attn.layers.rotary`."""

from typing import Any

import torch
from torch import Tensor, nn

from gatherops.compat._flash_attn.rotary import (
    apply_rotary_emb,
    apply_rotary_emb_kv_,
    apply_rotary_emb_qkv_,
    apply_rotary_emb_torch,
    rotate_half,
)

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

apply_rotary_emb_func = apply_rotary_emb


class RotaryEmbedding(nn.Module):
    """Keeps the tables, and rotates in place. With `scale_base` it is xPos (Sun et al., 2022).

    Subclasses reach for the private names, so those are FlashAttention's too.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        decay = (self._fractions(device) + 0.4) / 1.4
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        fits = held is not None and (held.device, held.dtype) == (device, dtype)
        if fits and seqlen <= self._seq_len_cached and not (self.training and held.is_inference()):
            return
        self._seq_len_cached = seqlen
        # A model that was cast to 16 bits has rounded its buffer.
        precise = self.inv_freq.dtype == torch.float32
        frequencies = self.inv_freq if precise else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        table = torch.stack([angles.cos(), angles.sin()])
        if self.scale is not None and self.scale_base is not None:
            growth = self.scale.float() ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (table / growth).to(dtype)
            table = table * growth
        self._cos_cached, self._sin_cached = table.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotate packed `qkv`; or with `kv`, take the first as q and return both."""
        if max_seqlen is None and isinstance(seqlen_offset, int):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        if self._cos_cached is None:
            raise ValueError("RotaryEmbedding: a tensor of offsets needs max_seqlen")
        of_queries = self._cos_cached, self._sin_cached
        of_keys = of_queries if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *of_queries, *of_keys, self.interleaved, seqlen_offset, num_heads_q
            )
        q = apply_rotary_emb(qkv, *of_queries, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_keys, self.interleaved, seqlen_offset)
