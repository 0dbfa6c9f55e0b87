"""gatherops in place of `torchsparse.nn`."""

from torch import nn

from gatherops.compat._torchsparse.nn import (
    BatchNorm,
    GlobalAvgPool,
    GlobalMaxPool,
    GroupNorm,
    LeakyReLU,
    ReLU,
    SparseCrop,
    _OnFeatures,
)
from gatherops.compat._torchsparse2.conv import Conv3d

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LeakyReLU",
    "ReLU",
    "SiLU",
    "SparseCrop",
]


class SiLU(_OnFeatures, nn.SiLU):
    """`SiLU` of the features."""


class InstanceNorm(_OnFeatures, nn.InstanceNorm1d):
    """`InstanceNorm1d` of the features, which normalises each row, as in TorchSparse."""
