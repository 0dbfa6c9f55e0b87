"""gatherops in place of `torchsparse.nn`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gatherops._ops.sparse.conv import reset_uniform
from gatherops._ops.sparse.kernel_map import kernel_sizes
from gatherops.compat._shared.sample_norm import normalised
from gatherops.compat._shared.tap_conv import TapConvolution
from gatherops.compat._torchsparse import functional
from gatherops.compat._torchsparse.tensor import NOT_2_1, SparseTensor, make_ntuple
from gatherops.sparse._foldable import RowWise
from gatherops.sparse._tensor import rows_for

__all__ = [
    "BatchNorm",
    "Conv3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "GroupNorm",
    "LeakyReLU",
    "ReLU",
    "SparseCrop",
]


class Conv3d(TapConvolution):
    """Its kernel is `[K, Cin, Cout]`, or `[Cin, Cout]` for one tap."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any = 3,
        stride: Any = 1,
        dilation: Any = 1,
        bias: bool = False,
        transposed: bool = False,
        **others: Any,
    ) -> None:
        super().__init__()
        # Version 2.1 has `padding` before `dilation`.
        if others or min(make_ntuple(dilation, 3)) < 1:
            got = f"the arguments {list(others)}" if others else f"a dilation of {dilation}"
            raise TypeError(f"Conv3d: got {got}; {NOT_2_1}")
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size, self.stride = (
            kernel_sizes("Conv3d", kernel_size, 3),
            make_ntuple(stride, 3),
        )
        self.dilation, self.transposed = dilation, transposed
        self.kernel_volume = math.prod(self.kernel_size)
        taps = (self.kernel_volume,) if self.kernel_volume > 1 else ()
        self.kernel = nn.Parameter(torch.empty(*taps, in_channels, out_channels))
        self.register_parameter("bias", nn.Parameter(torch.empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters uniformly, by the fan of the inputs or of the outputs."""
        channels = self.out_channels if self.transposed else self.in_channels
        reset_uniform(channels * self.kernel_volume, self.kernel, self.bias)

    def forward(self, input: SparseTensor) -> SparseTensor:
        """Apply the layer."""
        window = self.stride, self.dilation, self.transposed
        return functional.conv3d(
            input, self.kernel, self.kernel_size, self.bias, *window, _activation=self._activation
        )

    def extra_repr(self) -> str:
        """The layer's settings."""
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}, "
            f"stride={self.stride}, transposed={self.transposed}"
        )


class _OnFeatures(nn.Module, RowWise):
    def forward(self, input: Any) -> Any:
        return input._like(super().forward(rows_for(self, input.feats)))


class BatchNorm(_OnFeatures, nn.BatchNorm1d):
    """`BatchNorm1d` of the features."""


class ReLU(_OnFeatures, nn.ReLU):
    """`ReLU` of the features."""


class LeakyReLU(_OnFeatures, nn.LeakyReLU):
    """`LeakyReLU` of the features."""


class GroupNorm(nn.GroupNorm):
    """`GroupNorm` of each sample's features."""

    def forward(self, input: Any) -> Any:
        """Apply the layer."""
        feats = normalised(
            input.feats, *functional.samples_of(input), groups=self.num_groups, eps=self.eps
        )
        return input._like(
            (feats * self.weight + self.bias if self.affine else feats).to(input.feats.dtype)
        )


class GlobalAvgPool(nn.Module):
    """Each sample's mean."""

    def forward(self, input: SparseTensor) -> Tensor:
        """`[B, C]`."""
        return functional.global_avg_pool(input)


class GlobalMaxPool(nn.Module):
    """Each sample's maximum."""

    def forward(self, input: SparseTensor) -> Tensor:
        """`[B, C]`."""
        return functional.global_max_pool(input)


class SparseCrop(nn.Module):
    """Keeps the rows inside a box."""

    def __init__(self, coords_min: Any = None, coords_max: Any = None) -> None:
        super().__init__()
        self.coords_min, self.coords_max = coords_min, coords_max

    def forward(self, input: SparseTensor) -> Any:
        """Crop it."""
        return functional.spcrop(input, self.coords_min, self.coords_max)
