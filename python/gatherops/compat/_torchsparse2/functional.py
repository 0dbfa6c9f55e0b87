"""gatherops in place of `torchsparse.nn.functional`."""

import torch
from torch import Tensor

from gatherops.compat._torchsparse import functional as older
from gatherops.compat._torchsparse.functional import (
    global_avg_pool,
    global_max_pool,
    leaky_relu,
    relu,
    spcount,
    spcrop,
    spdevoxelize,
    sphashquery,
    spvoxelize,
)
from gatherops.compat._torchsparse2 import config as conv_config
from gatherops.compat._torchsparse2.config import *
from gatherops.compat._torchsparse2.conv import conv3d
from gatherops.compat._torchsparse2.maps import spdownsample, spupsample_generative
from gatherops.compat._torchsparse2.tensor import SparseTensor

__all__ = [
    "calc_ti_weights",
    "conv3d",
    "conv_config",
    "global_avg_pool",
    "global_max_pool",
    "leaky_relu",
    "relu",
    "silu",
    "spcount",
    "spcrop",
    "spdevoxelize",
    "spdownsample",
    "sphash",
    "sphashquery",
    "spupsample_generative",
    "spvoxelize",
]
__all__ += conv_config.__all__


def sphash(coords: Tensor, offsets: Tensor | None = None) -> Tensor:
    """64-bit hashes of `[N, 4]`, as `[N]`; or of each row plus each of `[K, 3]`, as `[K, N]`."""
    return older.fnv_hashes(coords, offsets, first_axis=1)


def calc_ti_weights(coords: Tensor, idx_query: Tensor, scale: float = 1) -> Tensor:
    """The trilinear weights `[N, 8]` of each point's corners, which sum to 1 over those present."""
    if idx_query.shape != (coords.shape[0], 8):
        raise ValueError(
            f"calc_ti_weights: idx_query must have shape [{coords.shape[0]}, 8], "
            f"as in TorchSparse 2.1, got {list(idx_query.shape)}"
        )
    return older.calc_ti_weights(coords, idx_query.T, scale).T.contiguous()


def silu(input: SparseTensor, inplace: bool = True) -> SparseTensor:
    """Of the features."""
    return input._like(torch.nn.functional.silu(input.feats, inplace))
