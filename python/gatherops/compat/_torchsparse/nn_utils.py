"""gatherops in place of `torchsparse.nn.utils`."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatherops.compat._torchsparse.conv import window_of
from gatherops.compat._torchsparse.tensor import SparseTensor, make_ntuple

__all__ = ["fapply", "get_kernel_offsets"]


def get_kernel_offsets(
    size: Any, stride: Any = 1, dilation: Any = 1, device: Any = "cpu"
) -> Tensor:
    """Each tap's offset, as int32 `[K, 3]`. x runs fastest if K is odd, and z if it is even."""
    size, stride, dilation = (make_ntuple(x, 3) for x in (size, stride, dilation))
    window = window_of(size, tuple(map(math.prod, zip(stride, dilation, strict=True))))
    axes = [
        [first + i * step for i in range(k)] for k, first, step in zip(*window[:3], strict=True)
    ]
    order = -1 if math.prod(size) % 2 else 1
    offsets = [offset[::order] for offset in itertools.product(*axes[::order])]
    return torch.tensor(offsets, dtype=torch.int32, device=device)


def fapply(
    input: SparseTensor, fn: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> SparseTensor:
    """Apply a function to the features."""
    return input._like(fn(input.feats, *args, **kwargs))
