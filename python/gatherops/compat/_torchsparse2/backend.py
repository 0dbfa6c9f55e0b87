"""gatherops in place of `torchsparse.backend`, whose hash table point-voxel networks use."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops import sparse
from gatherops.compat._torchsparse.functional import sphashquery
from gatherops.compat._torchsparse.nn_utils import get_kernel_offsets

__all__ = ["GPUHashTable"]
SERVES_ANY_NAME = True


class GPUHashTable:
    """A lookup gives a row plus 1, or 0 if there is none. Coordinates are (x, y, z, batch)."""

    def __init__(self, *_: Tensor | int) -> None:
        self._entries: Tensor | None = None

    def insert_coords(self, entries: Tensor) -> None:
        """Fill the table, once."""
        if self._entries is not None:
            raise NotImplementedError("GPUHashTable: only one insertion is supported")
        self._entries = entries.clone()

    insert_vals = insert_coords

    def _held(self) -> Tensor:
        if self._entries is None:
            raise NotImplementedError("GPUHashTable: a lookup needs an insertion into this object")
        return self._entries

    def lookup_vals(self, keys: Tensor) -> Tensor:
        """`[M]`."""
        return (sphashquery(keys, self._held()) + 1).int()

    def lookup_coords(
        self, coords: Tensor, kernel_sizes: Tensor, strides: Tensor, kernel_volume: int
    ) -> Tensor:
        """`[M, K]`: each tap's neighbour of each coordinate times the stride."""
        offsets = pad(get_kernel_offsets(kernel_sizes, device=coords.device), (0, 1))
        around = (coords * pad(strides, (0, 1), value=1))[:, None] + offsets
        rows = sparse.find(self._held(), around.flatten(0, 1))
        return (rows + 1).to(torch.int32).view(around.shape[:2])
