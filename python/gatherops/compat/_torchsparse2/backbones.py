"""gatherops in place of `torchsparse.backbones`. Layers have the names that checkpoints use."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import nn

from gatherops.compat._torchsparse.tensor import cat, make_ntuple
from gatherops.compat._torchsparse2.nn import BatchNorm, Conv3d, ReLU
from gatherops.compat._torchsparse2.tensor import SparseTensor

__all__ = [
    "SparseConvBlock",
    "SparseConvTransposeBlock",
    "SparseResBlock",
    "SparseResNet",
    "SparseResNet21D",
    "SparseResUNet",
    "SparseResUNet42",
]


def _normed(inputs: int, outputs: int, kernel_size: Any, **settings: Any) -> list[nn.Module]:
    return [Conv3d(inputs, outputs, kernel_size, **settings), BatchNorm(outputs)]


class SparseConvBlock(nn.Sequential):
    """A convolution, BatchNorm and ReLU."""

    _transposed = False

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: int = 1,
    ) -> None:
        settings = {"stride": stride, "dilation": dilation, "transposed": self._transposed}
        super().__init__(*_normed(in_channels, out_channels, kernel_size, **settings), ReLU(True))


class SparseConvTransposeBlock(SparseConvBlock):
    """The same, transposed."""

    _transposed = True


class SparseResBlock(nn.Module):
    """Two convolutions beside a shortcut."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        dilation: int = 1,
    ) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *SparseConvBlock(in_channels, out_channels, kernel_size, stride, dilation),
            *_normed(out_channels, out_channels, kernel_size, dilation=dilation),
        )
        keeps_shape = in_channels == out_channels and max(make_ntuple(stride, 3)) == 1
        self.shortcut = (
            nn.Identity()
            if keeps_shape
            else nn.Sequential(*_normed(in_channels, out_channels, 1, stride=stride))
        )
        self.relu = ReLU(True)

    def forward(self, x: SparseTensor) -> Any:
        """Apply the block."""
        return self.relu(self.main(x) + self.shortcut(x))


class SparseResNet(nn.ModuleList):
    """Stages of (number of blocks, channels, kernel size, stride)."""

    def __init__(
        self, blocks: Sequence[Any], *, in_channels: int = 4, width_multiplier: float = 1.0
    ) -> None:
        widths = [in_channels, *(int(stage[1] * width_multiplier) for stage in blocks)]
        super().__init__(
            nn.Sequential(
                SparseConvBlock(before, width, size, stride),
                *(SparseResBlock(width, width, size) for _ in range(count - 1)),
            )
            for (before, width), (count, _, size, stride) in zip(
                itertools.pairwise(widths), blocks, strict=True
            )
        )
        self.blocks, self.in_channels, self.width_multiplier = blocks, in_channels, width_multiplier

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        """Each stage's output."""
        return [x := stage(x) for stage in self]


class SparseResNet21D(SparseResNet):
    """An encoder for detection."""

    def __init__(self, **kwargs: Any) -> None:
        halving = [(3, width, 3, 2) for width in (32, 64, 128)]
        super().__init__([(3, 16, 3, 1), *halving, (1, 128, (1, 3, 1), (1, 2, 1))], **kwargs)


def _two_blocks(inputs: int, outputs: int) -> list[nn.Module]:
    return [SparseResBlock(inputs, outputs, 3), SparseResBlock(outputs, outputs, 3)]


class SparseResUNet(nn.Module):
    """A U-Net of residual blocks."""

    def __init__(
        self,
        stem_channels: int,
        encoder_channels: list[int],
        decoder_channels: list[int],
        *,
        in_channels: int = 4,
        width_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.stem_channels, self.in_channels = stem_channels, in_channels
        self.encoder_channels, self.decoder_channels = encoder_channels, decoder_channels
        self.width_multiplier = width_multiplier
        down = [int(width_multiplier * width) for width in (stem_channels, *encoder_channels)]
        up = [down[-1], *(int(width_multiplier * width) for width in decoder_channels)]
        self.stem = nn.Sequential(
            *SparseConvBlock(in_channels, down[0], 3), *SparseConvBlock(down[0], down[0], 3)
        )
        self.encoders = nn.ModuleList(
            nn.Sequential(SparseConvBlock(before, before, 2, 2), *_two_blocks(before, width))
            for before, width in itertools.pairwise(down)
        )
        self.decoders: Any = nn.ModuleList(
            nn.ModuleDict(
                {
                    "upsample": SparseConvTransposeBlock(before, width, 2, 2),
                    "fuse": nn.Sequential(*_two_blocks(width + skipped, width)),
                }
            )
            for (before, width), skipped in zip(itertools.pairwise(up), down[-2::-1], strict=True)
        )

    def forward(self, x: SparseTensor) -> list[SparseTensor]:
        """The outputs of the stem, each encoder and each decoder."""
        levels = [x := stage(x) for stage in (self.stem, *self.encoders)]
        for decoder, skipped in zip(self.decoders, levels[-2::-1], strict=True):
            levels.append(decoder["fuse"](cat([decoder["upsample"](levels[-1]), skipped])))
        return levels


class SparseResUNet42(SparseResUNet):
    """A network for segmentation."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(32, [32, 64, 128, 256], [256, 128, 96, 96], **kwargs)
