"""vLLM's `rotary_embedding` op."""

from torch import Tensor

from gatherops import _library
from gatherops._rope import rope_

__all__ = ["rotary_embedding"]


def rotary_embedding(
    positions: Tensor,
    query: Tensor,
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> None:
    """Rotate in place. `query` and `key` end in `[heads, head_size]`, flattened or not."""
    tensors = _library.present(key=key) | {"query": query, "cos_sin_cache": cos_sin_cache}
    _library.require_tensors("rotary_embedding", positions=positions, **tensors)
    if isinstance(head_size, float) and head_size % 1 == 0:
        head_size = int(head_size)
    (head_size,) = _library.int_list("rotary_embedding", "head_size", [head_size])

    def by_head(name: str, tensor: Tensor) -> Tensor:
        flattened = tensor.dim() == positions.dim() + 1
        if flattened and head_size > 0 and tensor.shape[-1] % head_size == 0:
            tensor = tensor.unflatten(-1, (tensor.shape[-1] // head_size, head_size))
        if tensor.shape[:-2] != positions.shape or tensor.shape[-1] != head_size:
            raise ValueError(
                f"rotary_embedding: {name} must have heads of {head_size} for positions of shape "
                f"{list(positions.shape)}, got {list(tensor.shape)}"
            )
        return tensor

    q = by_head("query", query)
    if key is None:
        rope_(q, None, positions, cos_sin_cache, interleaved=not is_neox)
    else:
        rope_(q, by_head("key", key), positions, cos_sin_cache, interleaved=not is_neox)
