"""From coordinates to rows. Both calls are kernel maps of one tap."""

import torch
from torch import Tensor

from gatherops._ops.sparse.kernel_map import kernel_map, spatial_axes
from gatherops._torch import checks


def find(coords: Tensor, queries: Tensor) -> Tensor:
    """The lowest row of `coords` that equals each query, or -1, as `[M]` int64.

    Args:
        coords: `[N, 1 + ndim]`, int32 or int64. They may be negative.
        queries: `[M, 1 + ndim]`, likewise.
    """
    return _find("sparse.find", coords, queries)


def unique(coords: Tensor) -> tuple[Tensor, Tensor]:
    """The first row of each distinct coordinate, ascending, and each row's place among those.

    Both are int64, and `coords[first_rows][inverse]` equals `coords`.
    """
    first = _find("sparse.unique", coords, coords)
    is_first = first == torch.arange(first.shape[0], device=first.device)
    return is_first.nonzero()[:, 0], (is_first.cumsum(0) - 1)[first]


def _find(name: str, coords: Tensor, queries: Tensor) -> Tensor:
    checks.require_tensors(name, coords=coords, queries=queries)
    checks.require_indices(name, coords=coords, queries=queries)
    if queries.shape[1:] != (1 + spatial_axes(name, coords),):
        raise ValueError(
            f"{name}: queries must have shape [M, {coords.shape[1]}], got {list(queries.shape)}"
        )
    if coords.dtype != queries.dtype:
        coords, queries = coords.long(), queries.long()
    kmap = kernel_map(coords, None, 1, out_coords=queries)
    inputs, outputs = kmap._inputs, kmap._outputs
    found = queries.new_full(queries.shape[:1], -1, dtype=torch.int64)
    rows = inputs.order.index_select(0, outputs.other).long()
    return found.index_put((outputs.order.index_select(0, outputs.own),), rows)
