"""What the drop-ins' loader helpers do with NumPy arrays. Only calling them needs NumPy."""

from typing import Any

import torch
from torch import Tensor


def as_tensor(rows: Any) -> Tensor:
    """A tensor as it is, or a copy of an array, which may be read-only or have negative strides."""
    return rows if isinstance(rows, Tensor) else torch.as_tensor(rows.copy())


def ravel_hash(x: Any) -> Any:
    """Each row's number in the box that the rows of a matrix span."""
    import numpy as np

    cells = (x - x.min(0)).astype(np.int64)
    return np.asarray(np.ravel_multi_index(tuple(cells.T), cells.max(0) + 1), np.uint64)
