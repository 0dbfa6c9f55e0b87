"""The arithmetic of the drop-ins' instance norm and group norm."""

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._torch.tensors import widened


def normalised(
    features: Tensor, samples: Tensor, batch_size: int, *, groups: int, eps: float
) -> Tensor:
    """Each sample's groups of channels, at mean 0 and biased variance 1, in float32 or wider."""
    if features.shape[1] % groups:
        raise ValueError(f"the channels must be a multiple of {groups}, got {features.shape[1]}")
    grouped = widened(features).unflatten(1, (groups, -1))

    def mean_of(rows: Tensor) -> Tensor:
        means = sparse.global_pool(rows.mean(2), samples, batch_size)
        return sparse.gather(means, samples)[..., None]

    centred = grouped - mean_of(grouped)
    return torch.flatten(centred * (mean_of(centred.square()) + eps).rsqrt(), 1)
