"""gatherops in place of `torchsparse.utils`, which loaders call on NumPy arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops.compat._shared.arrays import as_tensor, ravel_hash
from gatherops.compat._torchsparse.tensor import SparseTensor, StridedTensor, make_ntuple

__all__ = ["make_ntuple", "ravel_hash", "sparse_collate", "sparse_collate_fn", "sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct cells, sorted and from 0; if asked, their first points and each point's cell."""
    return quantized(coords, voxel_size, return_index, return_inverse, from_zero=True)


def quantized(
    coords: Any, voxel_size: Any, return_index: bool, return_inverse: bool, *, from_zero: bool
) -> Any:
    """The same, with or without the shift."""
    import numpy as np

    cells = np.floor(np.asarray(coords) / np.broadcast_to(voxel_size, 3))
    if from_zero and np.isfinite(cells).all():
        cells -= cells.min(0)
    if not (np.abs(cells) < 2**31).all():
        raise ValueError("sparse_quantize: coords over voxel_size must be finite and fit int32")
    _, first_rows, inverse = np.unique(ravel_hash(cells), return_index=True, return_inverse=True)
    results = [
        cells[first_rows].astype(np.int32),
        *[first_rows] * return_index,
        *[inverse] * return_inverse,
    ]
    return results if len(results) > 1 else results[0]


def stacked(inputs: Sequence[StridedTensor]) -> tuple[Tensor, Tensor]:
    """The samples' features, and their coordinates followed by the batch index."""
    if any(x.stride != inputs[0].stride for x in inputs):
        raise ValueError("sparse_collate: the inputs must have one stride")
    coords = [
        torch.nn.functional.pad(as_tensor(x.coords), (0, 1), value=b) for b, x in enumerate(inputs)
    ]
    return torch.cat([as_tensor(x.feats) for x in inputs]), torch.cat(coords)


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One batch of the samples, with the batch index as the last coordinate."""
    return SparseTensor(*stacked(inputs), inputs[0].stride)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """A `collate_fn` for dicts of sparse tensors, arrays and other such dicts."""
    return collated(inputs, sparse_collate) if isinstance(inputs[0], dict) else inputs


def collated(values: Sequence[Any], collate: Callable[[Any], StridedTensor]) -> Any:
    """One value of each sample, as a batch."""
    if isinstance(values[0], dict):
        return {name: collated([each[name] for each in values], collate) for name in values[0]}
    if isinstance(values[0], StridedTensor):
        return collate(values)
    is_array = isinstance(values[0], Tensor) or type(values[0]).__name__ == "ndarray"
    return torch.stack(list(map(as_tensor, values))) if is_array else values
