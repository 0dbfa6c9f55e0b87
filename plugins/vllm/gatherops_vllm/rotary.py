"""vLLM's multimodal rotary layer on `apply_rope`."""

from functools import cached_property

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

import gatherops


@MRotaryEmbedding.register_oot
class MultimodalRotary(MRotaryEmbedding):
    """Rotates by a token's time, height and width, each in its own channels."""

    @cached_property
    def _axis_of_each_column(self) -> Tensor:
        sizes = torch.tensor(self.mrope_section)
        if not self.mrope_interleaved:
            return torch.arange(len(sizes)).repeat_interleave(sizes).repeat(2)
        pairs = torch.arange(self.rotary_dim // 2)
        axes = pairs % len(sizes)
        return axes.where(pairs // len(sizes) < sizes[axes], 0).repeat(2)

    def forward_cpu(
        self, positions: Tensor, query: Tensor, key: Tensor, offsets: None = None
    ) -> tuple[Tensor, Tensor]:
        if positions.dim() == 1:
            rows = self.cos_sin_cache[positions]
        else:
            rows = self.cos_sin_cache.gather(0, positions[self._axis_of_each_column].T)
        q, k = (x.reshape(len(rows), -1, self.head_size) for x in (query, key))
        cos, sin = rows.chunk(2, -1)
        q, k = gatherops.apply_rope(q, k, cos, sin, interleaved=not self.is_neox_style)
        return q.reshape(query.shape), k.reshape(key.shape)
