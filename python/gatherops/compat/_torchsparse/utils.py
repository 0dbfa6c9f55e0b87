"""gatherops in place of `torchsparse.utils`, which loaders call on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops.compat._shared.arrays import as_tensor, ravel_hash
from gatherops.compat._torchsparse.tensor import SparseTensor, make_ntuple

__all__ = ["make_ntuple", "ravel_hash", "sparse_collate", "sparse_collate_fn", "sparse_quantize"]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The distinct cells, sorted and from 0; if asked, their first points and each point's cell."""
    import numpy as np

    cells = np.floor(np.asarray(coords) / np.broadcast_to(voxel_size, 3))
    if np.isfinite(cells).all():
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


def sparse_collate(inputs: Sequence[SparseTensor]) -> SparseTensor:
    """One batch of the samples, with the batch index as the last coordinate."""
    if any(x.stride != inputs[0].stride for x in inputs):
        raise ValueError("sparse_collate: the inputs must have one stride")
    coords = [
        torch.nn.functional.pad(as_tensor(x.coords), (0, 1), value=b) for b, x in enumerate(inputs)
    ]
    return SparseTensor(
        torch.cat([as_tensor(x.feats) for x in inputs]), torch.cat(coords), inputs[0].stride
    )


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """A `collate_fn` for dicts of sparse tensors, arrays and other such dicts."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {name: _collated([sample[name] for sample in inputs]) for name in inputs[0]}


def _collated(values: list[Any]) -> Any:
    if isinstance(values[0], SparseTensor):
        return sparse_collate(values)
    is_array = isinstance(values[0], Tensor) or type(values[0]).__name__ == "ndarray"
    return torch.stack(list(map(as_tensor, values))) if is_array else sparse_collate_fn(values)
