"""`flash_attn.bert_padding`: between padded batches and packed sequences."""

import torch
from torch import Tensor
from torch.nn.functional import pad

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows at `indices`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at `indices`, and all rows."""
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Rows of zeros, with `values` at `indices`."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Packed tokens as `[batch, seqlen, ...]`, with zeros for padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def _pack(states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != states.shape[:2]:
        raise ValueError(
            f"unpad_input: the mask must have shape {list(states.shape[:2])}, "
            f"got {list(kept.shape)}"
        )
    indices = kept.flatten().nonzero()[:, 0]
    offsets = pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return states.flatten(0, 1)[indices], indices, offsets, int(pad(lengths, (1, 0)).max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens of either mask, their indices, `cu_seqlens`, the most, and those in use."""
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    packed = _pack(hidden_states, kept, kept.sum(-1, dtype=torch.int32))
    return (*packed, attention_mask.sum(-1, dtype=torch.int32))


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input`, where each row of the mask lists the lengths of its sequences."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])
