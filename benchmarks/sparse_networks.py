"""Two LiDAR networks in spconv's terms, so that they run on spconv and on our drop-in."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


def _unit(spconv: Any, layer: Any, activate: bool = True) -> Any:
    activation = [nn.ReLU(inplace=True)] if activate else []
    return spconv.SparseSequential(layer, nn.BatchNorm1d(layer.out_channels), *activation)


def second(spconv: Any) -> nn.Module:
    """The backbone of SECOND and CenterPoint."""

    def subm(inputs: int, outputs: int, level: int) -> Any:
        layer = spconv.SubMConv3d(inputs, outputs, 3, bias=False, indice_key=f"subm{level}")
        return _unit(spconv, layer)

    units = [subm(4, 16, 0), subm(16, 16, 0)]
    for level, (inputs, outputs, padding) in enumerate(
        [(16, 32, 1), (32, 64, 1), (64, 64, (0, 1, 1))], start=1
    ):
        units.append(_unit(spconv, spconv.SparseConv3d(inputs, outputs, 3, 2, padding, bias=False)))
        units += [subm(outputs, outputs, level), subm(outputs, outputs, level)]
    units.append(_unit(spconv, spconv.SparseConv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False)))
    return spconv.SparseSequential(*units)  # type: ignore[no-any-return]


class _Residual(nn.Module):
    def __init__(self, spconv: Any, inputs: int, outputs: int, level: int) -> None:
        super().__init__()

        def subm(channels: int, kernel: int, activate: bool) -> Any:
            key = f"subm{level}"
            layer = spconv.SubMConv3d(channels, outputs, kernel, bias=False, indice_key=key)
            return _unit(spconv, layer, activate)

        self.body = nn.Sequential(subm(inputs, 3, True), subm(outputs, 3, False))
        self.shortcut = nn.Identity() if inputs == outputs else subm(inputs, 1, False)

    def forward(self, x: Any) -> Any:
        y = self.body(x)
        return y.replace_feature((y.features + self.shortcut(x).features).relu_())


class MinkUNet(nn.Module):
    """MinkUNet-34: 46 submanifold layers of 27 taps on five levels."""

    def __init__(self, spconv: Any) -> None:
        super().__init__()

        def blocks(inputs: int, outputs: int, count: int, level: int) -> nn.Sequential:
            widths = pairwise([inputs] + [outputs] * count)
            return nn.Sequential(*(_Residual(spconv, *width, level) for width in widths))

        self.stem = _unit(spconv, spconv.SubMConv3d(4, 32, 5, bias=False, indice_key="stem"))
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        widths = [32, 32, 64, 128, 256]
        for level, count in enumerate((2, 3, 4, 6)):
            width, key = widths[level], f"down{level}"
            layer = spconv.SparseConv3d(width, width, 2, 2, bias=False, indice_key=key)
            stage = blocks(width, widths[level + 1], count, level + 1)
            self.down.append(nn.Sequential(_unit(spconv, layer), stage))
        for level, (inputs, outputs) in zip(
            (3, 2, 1, 0), pairwise((256, 256, 128, 96, 96)), strict=True
        ):
            layer = spconv.SparseInverseConv3d(inputs, outputs, 2, f"down{level}", bias=False)
            self.up.append(_unit(spconv, layer))
            self.merge.append(blocks(outputs + widths[level], outputs, 2, level))

    def forward(self, x: Any) -> Any:
        """96 channels on the input's rows."""
        skips = [self.stem(x)]
        for stage in self.down:
            skips.append(stage(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = up(x)
            x = merge(x.replace_feature(torch.cat([x.features, skips.pop().features], dim=1)))
        return x


def sorted_features(x: Any) -> Tensor:
    """The rows in order of their coordinates, since libraries number their outputs differently."""
    key = x.indices[:, 0].long()
    for column, size in zip(x.indices[:, 1:].unbind(1), x.spatial_shape, strict=True):
        key = key * size + column
    return x.features.index_select(0, key.argsort())  # type: ignore[no-any-return]
