"""gatherops in place of `spconv.pytorch.functional`: sums of tensors on different sites."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._ops.sparse.lookup import add_rows
from gatherops._torch import versions
from gatherops.compat._shared.keyed_tensor import SparseConvTensor

__all__ = ["sparse_add", "sparse_add_hash_based"]


def _summed(
    name: str, tensors: Sequence[SparseConvTensor], order: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    grids = [(x.batch_size, *x.spatial_shape) for x in tensors]
    if not grids or any(grid != grids[0] for grid in grids):
        raise ValueError(
            f"{name}: the tensors must have one batch size and spatial shape, got {grids}"
        )
    features, indices = [x.features for x in tensors], [x.indices for x in tensors]
    if order is not None:
        features, indices = [torch.cat(features)[order]], [torch.cat(indices)[order]]
    return add_rows(name, features, indices)


def _with_keys(
    tensors: Sequence[SparseConvTensor], features: Tensor, indices: Tensor
) -> SparseConvTensor:
    """A layer checks a map's indices before it uses it, so every key may stay."""
    return tensors[0]._on_rows(features, indices)._combined(features, tensors)


def sparse_add(*tens: SparseConvTensor) -> SparseConvTensor:
    """The sum on all the tensors' sites, sorted by coordinate."""
    features, indices = _summed("sparse_add", tens)
    kmap = sparse.kernel_map(indices, tens[0].spatial_shape, 1)
    return _with_keys(_largest_first(tens), sparse.avg_pool(features, kmap), kmap._out_coords)


def sparse_add_hash_based(*tens: SparseConvTensor) -> SparseConvTensor:
    """The same, with the rows of the tensor that has the most first, in their order."""
    tensors = _largest_first(tens)
    order = _rows_of_largest_first(tensors) if tensors and versions.is_exporting() else None
    return _with_keys(tensors, *_summed("sparse_add_hash_based", tensors, order))


def _rows_of_largest_first(tensors: Sequence[SparseConvTensor]) -> Tensor:
    """That order of all their rows, as arithmetic that a graph can hold."""
    device = tensors[0].features.device
    sizes = torch.cat([torch.full((1,), x.features.shape[0], device=device) for x in tensors])
    numbers = torch.arange(len(tensors), device=device)
    ranks = sizes * len(tensors) - numbers
    starts = (sizes * (ranks > ranks[:, None])).sum(1)
    places = torch.cat(
        [
            starts[i] + torch.arange(x.features.shape[0], device=device)
            for i, x in enumerate(tensors)
        ]
    )
    return places.scatter(0, places, torch.arange(places.shape[0], device=device))


def _largest_first(tensors: Sequence[SparseConvTensor]) -> Sequence[SparseConvTensor]:
    """An exported program cannot choose by its data, and keeps the given order."""
    if versions.is_exporting():
        return tensors
    return sorted(tensors, key=lambda x: -x.features.shape[0])
