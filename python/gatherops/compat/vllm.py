"""vLLM's `rotary_embedding` op."""

import torch
from torch import Tensor

from gatherops._ops.rope.rotation import rope_
from gatherops._torch import checks

__all__ = ["rotary_embedding"]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """Rotate in place. `query` and `key` end in `[heads, head_size]`, flattened or not.

    The rotated channels start at `rope_dim_offset`, and `inverse` rotates the other way.
    """
    tensors = checks.present(key=key) | {"query": query, "cos_sin_cache": cos_sin_cache}
    checks.require_tensors("rotary_embedding", positions=positions, **tensors)
    if isinstance(head_size, float) and head_size % 1 == 0:
        head_size = int(head_size)
    (head_size,) = checks.int_list("rotary_embedding", "head_size", [head_size])
    (offset,) = checks.int_list("rotary_embedding", "rope_dim_offset", [rope_dim_offset])
    if offset != 0 and not 0 <= offset <= head_size:
        raise ValueError(
            f"rotary_embedding: rope_dim_offset must be from 0 to {head_size}, got {offset}"
        )

    def by_head(name: str, tensor: Tensor) -> Tensor:
        flattened = tensor.dim() == positions.dim() + 1
        if flattened and head_size > 0 and tensor.shape[-1] % head_size == 0:
            tensor = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))
        if tensor.shape[:-2] != positions.shape or tensor.shape[-1] != head_size:
            raise ValueError(
                f"rotary_embedding: {name} must have heads of {head_size} for positions of shape "
                f"{list(positions.shape)}, got {list(tensor.shape)}"
            )
        return tensor[..., offset:] if offset else tensor

    q, k = by_head("query", query), None if key is None else by_head("key", key)
    table = cos_sin_cache
    if inverse or (table.is_floating_point() and table.dtype not in (q.dtype, torch.float32)):
        positions, table = _own_rows(positions, table, q.dtype, bool(inverse))
    rope_(q, k, positions, table, interleaved=not is_neox)  # type: ignore[type-var]


def _own_rows(
    positions: Tensor, table: Tensor, dtype: torch.dtype, inverse: bool
) -> tuple[Tensor, Tensor]:
    """A table with a row for each token, in a dtype that the kernels take, and positions in it."""
    checks.require_indices("rotary_embedding", positions=positions)
    if table.dim() != 2 or len(table) == 0 or not table.is_floating_point():
        return positions, table  # For `rope_` to refuse.
    flat = positions.flatten()
    inside = (flat >= 0) & (flat < len(table))
    rows = table[flat.where(inside, 0)].to(torch.promote_types(dtype, torch.float32))
    if inverse:
        rows[:, rows.shape[1] // 2 :].neg_()
    # A position outside the table stays outside.
    own = torch.arange(len(flat), device=flat.device).where(inside, -1)
    return own.view(positions.shape), rows
