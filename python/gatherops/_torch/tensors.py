"""Makes the results and the gradients of ops."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor


def new_like(tensor: Tensor) -> Tensor:
    """An uninitialised, contiguous tensor of the same shape and dtype."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def new_gradients(inputs: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Uninitialised gradients. One that is not wanted is empty: an op cannot return None."""
    pairs = zip(inputs, wanted, strict=True)
    return tuple(tensor.new_empty(tensor.shape if needed else 0) for tensor, needed in pairs)


def only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """None in place of each gradient that is not wanted."""
    return tuple(g if needed else None for g, needed in zip(gradients, wanted, strict=True))


def wanted_among(names: Sequence[str], needs: Collection[str]) -> list[bool]:
    """A backward op's `wanted`."""
    return [name in needs for name in names]


def by_name(names: Sequence[str], gradients: Sequence[Tensor | None]) -> dict[str, Tensor | None]:
    """What a backward pass returns."""
    return dict(zip(names, gradients, strict=True))


def sum_dtype(tensor: Tensor) -> torch.dtype:
    """float64 for such a tensor, and float32 for any other."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def as_wide_as(tensor: Tensor, other: Tensor) -> Tensor:
    """A floating tensor in float64, if the other is."""
    return (
        tensor.double() if other.dtype == torch.float64 and tensor.is_floating_point() else tensor
    )
