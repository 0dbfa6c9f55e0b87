"""A call in FlashAttention's terms, and its results in that library's conventions."""

from dataclasses import dataclass, replace
from typing import Any, TypedDict

import torch
from torch import Tensor

from gatherops._ops.attention.functions import attend, new_seed
from gatherops._torch import checks


class Tables(TypedDict, total=False):
    """The index tables and the slopes of a call, under our names."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    block_table: Tensor
    kv_lens: Tensor
    alibi_slopes: Tensor | None


@dataclass(frozen=True)
class Packing:
    """Where packed sequences lie. With `block_table`, K and V are paged caches."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_queries: int
    max_keys: int
    block_table: Tensor | None = None
    used_keys: Tensor | None = None

    def key_counts(self) -> Tensor:
        """For each sequence."""
        return self.cu_seqlens_k.diff() if self.used_keys is None else self.used_keys

    def places(self, offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        """Each token's sequence and its place there. Padding continues the last sequence."""
        rows = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
        sequences = torch.bucketize(rows, offsets[1:-1].contiguous(), right=True)
        return sequences, rows - offsets[sequences]


def _padding_for_tensor_cores(q: Tensor, k: Tensor, v: Tensor) -> int:
    """They need heads in multiples of 8 channels, so FlashAttention pads the others with zeros."""
    is_half = q.dtype in (torch.float16, torch.bfloat16)
    if not (q.is_cuda and is_half and q.dim() and q.shape[-1:] == k.shape[-1:] == v.shape[-1:]):
        return 0
    return -q.shape[-1] % 8


@dataclass(frozen=True)
class Call:
    """All of a call but q, k and v."""

    name: str
    dropout_p: float
    scale: float | None
    causal: bool
    window_size: tuple[int, int]
    softcap: float
    slopes: Tensor | None
    packing: Packing | None = None
    seed: Tensor | None = None

    def seeded(self, q: Tensor) -> "Call":
        """The same call, which drops the same weights each time that it runs."""
        checks.require_tensors(self.name, q=q)
        return replace(self, seed=new_seed(q.device)) if self.dropout_p != 0 else self

    def window(self) -> Any:
        """A negative side is no limit."""

        def limits(sides: tuple[int, int]) -> tuple[int | None, ...]:
            return tuple(None if side < 0 else side for side in sides)

        return checks.converted(self.name, "window_size", "hold integers", limits, self.window_size)

    def factor(self) -> float | None:
        """The scale of the scores."""
        return None if self.scale is None else self._number("softmax_scale", self.scale)

    def cap(self) -> float | None:
        """A softcap that is not positive is off."""
        softcap = None if self.softcap is None else self._number("softcap", self.softcap)
        return None if softcap is None or softcap <= 0 else softcap

    def _number(self, name: str, number: Any) -> Any:
        if isinstance(number, Tensor) and number.numel() == 1:
            checks.require_constants(self.name, name, number)
            number = number.item()
        return checks.real(self.name, name, number)

    def run(self, q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False) -> Any:
        """The results in our own conventions."""
        checks.require_tensors(self.name, q=q, k=k, v=v)
        if padding := _padding_for_tensor_cores(q, k, v):
            channels, scale = q.shape[-1], self.factor()
            padded = replace(self, scale=channels**-0.5 if scale is None else scale)
            q, k, v = (torch.nn.functional.pad(x, (0, padding)) for x in (q, k, v))
            out, lse = padded.run(q, k, v, return_lse=True)
            return (out[..., :channels], lse) if return_lse else out[..., :channels]
        return attend(
            self.name,
            q,
            k,
            v,
            **self.tables(q),
            causal=self.causal,
            window=self.window(),
            scale=self.factor(),
            softcap=self.cap(),
            return_lse=return_lse,
            dropout_p=self.dropout_p,
            seed=self.seed,
            precision="fast",
        )

    def tables(self, q: Tensor) -> Tables:
        """Rows past the last offset become one more sequence, which has no keys."""
        packing, slopes = self.packing, self.slopes
        if packing is None:
            return {"alibi_slopes": slopes}
        offsets = {"cu_seqlens_q": packing.cu_seqlens_q, "cu_seqlens_k": packing.cu_seqlens_k}
        tables = offsets | checks.present(block_table=packing.block_table)
        checks.require_tensors(self.name, q=q, **tables, **checks.present(alibi_slopes=slopes))
        checks.require_indices(self.name, **tables)
        shapes = [list(x.shape) for x in (q, *tables.values())]
        if q.dim() != 3 or len(shapes[1]) != 1 or shapes[1] != shapes[2] or shapes[1] == [0]:
            raise ValueError(
                f"{self.name}: q must have shape [T, H, D], and cu_seqlens_q and cu_seqlens_k "
                f"[B + 1], got {shapes[0]}, {shapes[1]} and {shapes[2]}"
            )

        def extended(rows: Tensor) -> Tensor:
            return torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))]) if rows.dim() else rows

        ends_q, ends_k = offsets.values()
        ends_q = torch.cat([ends_q, ends_q.new_full((1,), q.shape[0])])
        if slopes is not None and slopes.dim() == 2:
            slopes = extended(slopes)
        if packing.block_table is None:
            ends_k = torch.cat([ends_k, ends_k[-1:]])
            return {"cu_seqlens_q": ends_q, "cu_seqlens_k": ends_k, "alibi_slopes": slopes}
        if self.dropout_p != 0:
            raise NotImplementedError(f"{self.name}: a paged call takes no dropout_p")
        return {
            "cu_seqlens_q": ends_q,
            "block_table": extended(packing.block_table),
            "kv_lens": extended(packing.key_counts()),
            "alibi_slopes": slopes,
        }

    def has_shifted_lse(self, max_keys: int) -> bool:
        """Under a plain causal mask, FlashAttention's ALiBi adds slope times the key's position."""
        left, right = self.window()
        causal = self.causal or right == 0
        return self.slopes is not None and causal and (left is None or left >= max_keys)

    def their_lse(self, lse: Tensor, keys: int | Tensor, max_keys: int) -> Tensor:
        """Heads come before tokens, and a row without keys has +inf.

        `keys` is for a dense call: one number, or `[B]`.
        """
        if self.slopes is not None and self.has_shifted_lse(max_keys) and lse.numel() > 0:
            slopes, packing = self.slopes.to(lse.dtype), self.packing
            if packing is None:
                queries = lse.shape[1]
                last = keys[:, None] if isinstance(keys, Tensor) else keys
                positions = torch.arange(queries, device=lse.device) + (last - queries)
                slopes = slopes.unsqueeze(-2)
            else:
                sequences, places = packing.places(packing.cu_seqlens_q, lse.shape[0])
                positions = places + (packing.key_counts() - packing.cu_seqlens_q.diff())[sequences]
                slopes = slopes[sequences] if slopes.dim() == 2 else slopes
            lse = lse + slopes * positions[..., None]
        return lse.masked_fill(lse.isneginf(), torch.inf).transpose(-1, -2).contiguous()

    def their_results(
        self, q: Tensor, k: Tensor, v: Tensor, *, with_weights: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the LSE and the weights, which are empty without dropout."""
        out, lse = self.run(q, k, v, return_lse=True)
        keys = k.shape[1] if self.packing is None else self.packing.max_keys
        drops = with_weights and self.dropout_p != 0
        weights = self._signed_weights(q.detach(), k.detach(), keys) if drops else q.new_empty(0)
        return out, self.their_lse(lse, keys, keys), weights

    def _signed_weights(self, q: Tensor, k: Tensor, keys: int) -> Tensor:
        """`[B, H, Sq, Sk]`: each weight over its row's largest, and negative if it is dropped.

        With one-hot values, attention's output is its weights.
        """
        packing = self.packing
        columns = torch.arange(keys, device=q.device)
        places = columns if packing is None else packing.places(packing.cu_seqlens_k, len(k))[1]
        one_hot = (places[:, None, None] == columns).float().expand(*k.shape[:-1], keys)
        weights: Tensor = replace(self, dropout_p=0.0).run(q.float(), k.float(), one_hot)
        even = replace(self, scale=0.0, slopes=None).run(q.float(), k.float(), one_hot)
        if keys > 0:
            weights = weights / weights.amax(-1, keepdim=True).clamp(min=1e-30)
        # A dropped weight must stay below zero when it is rounded.
        dropped = -weights.clamp(min=torch.finfo(q.dtype).tiny)
        weights = weights.where(even > 0, dropped).to(q.dtype)
        if packing is not None:
            rows = packing.cu_seqlens_q[:-1, None] + torch.arange(
                packing.max_queries, device=q.device
            )
            inside = rows < packing.cu_seqlens_q[1:, None]
            weights = weights[rows.where(inside, 0)].where(inside[..., None, None], 0)
        return weights.transpose(1, 2).contiguous()
