"""gatherops in place of `torchsparse.utils`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops.compat._shared.arrays import ravel_hash
from gatherops.compat._torchsparse import utils as older
from gatherops.compat._torchsparse.tensor import make_ntuple
from gatherops.compat._torchsparse2.tensor import SparseTensor, to_dense

__all__ = [
    "make_divisible",
    "make_ntuple",
    "make_tensor",
    "ravel_hash",
    "sparse_collate",
    "sparse_collate_fn",
    "sparse_quantize",
    "to_dense",
]


def make_tensor(x: Any, dtype: torch.dtype, device: Any) -> Tensor:
    """From a tuple."""
    return torch.tensor(x, dtype=dtype, device=device)


def make_divisible(x: int, divisor: int) -> int:
    """Round up to a multiple."""
    return x + -x % divisor


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct cells, sorted; if asked, their first points and each point's cell."""
    return older.quantized(coords, voxel_size, return_index, return_inverse, from_zero=False)


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One batch of the samples, with the batch index as the first coordinate."""
    feats, coords = older.stacked(inputs)
    return SparseTensor(feats, coords.roll(1, 1), inputs[0].stride)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """A `collate_fn` for dicts of sparse tensors, arrays and other such dicts."""
    return older.collated(inputs, sparse_collate) if isinstance(inputs[0], dict) else inputs
