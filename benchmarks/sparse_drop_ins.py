"""One MinkUNet on our own layers and on each drop-in's, to show what a drop-in adds."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import Call, Contender, Work
from gatherops.compat import _torchsparse as torchsparse
from gatherops.compat import _torchsparse2 as torchsparse2
from gatherops.compat._minkowski import tensors as minkowski
from gatherops.compat._minkowski.windowed import MinkowskiConvolution, MinkowskiConvolutionTranspose
from gatherops.compat._spconv import layers as spconv
from gatherops.compat._spconv.pytorch import SparseConvTensor
from gatherops.compat._torchsparse.nn import Conv3d
from gatherops.compat._torchsparse2 import conv as torchsparse2_conv

# Even sides, so that halving loses no site.
_GRID = (48, *lidar.GRID[1:])


class _Library(NamedTuple):
    #: Takes Cin, Cout, the kernel size, the level, and 1, 2 or -2 for the same, coarser or finer
    #: sites.
    layer: Callable[[int, int, int, int, int], nn.Module]
    stored: Callable[[Tensor], Tensor]
    tensor: Callable[[Tensor, Tensor], Any]
    features: Callable[[Any], Tensor]
    with_features: Callable[[Any, Tensor], Any]


def _native_layer(inputs: int, outputs: int, size: int, _: int, step: int) -> nn.Module:
    if step == 2:
        return sparse.nn.Conv3d(inputs, outputs, size, step, bias=False)
    return (sparse.nn.SubMConv3d if step == 1 else sparse.nn.InverseConv3d)(
        inputs, outputs, size, bias=False
    )


def _spconv_layer(inputs: int, outputs: int, size: int, level: int, step: int) -> nn.Module:
    kind = {"subm": step == 1, "inverse": step < 0, "indice_key": (level, size)}
    return spconv.SparseConvolution(3, inputs, outputs, size, abs(step), bias=False, **kind)  # type: ignore[arg-type]


def _minkowski_layer(inputs: int, outputs: int, size: int, _: int, step: int) -> nn.Module:
    kind = MinkowskiConvolutionTranspose if step < 0 else MinkowskiConvolution
    return kind(inputs, outputs, size, abs(step), dimension=3)


def _first_axis_fastest(weight: Tensor) -> Tensor:
    return weight.permute(2, 1, 0, 3, 4).flatten(0, 2)


_NATIVE = _Library(
    _native_layer,
    lambda weight: weight,
    lambda rows, coords: sparse.SparseTensor(rows, coords, _GRID),
    lambda x: x.features,
    sparse.SparseTensor.with_features,
)
_DROP_INS = {
    "spconv drop-in": _Library(
        _spconv_layer,
        lambda weight: weight.movedim(-1, 0),
        lambda rows, coords: SparseConvTensor(rows, coords, _GRID, 1),
        lambda x: x.features,
        SparseConvTensor.replace_feature,
    ),
    "MinkowskiEngine drop-in": _Library(
        _minkowski_layer,
        _first_axis_fastest,
        minkowski.SparseTensor,
        lambda x: x.F,
        minkowski.SparseTensor._like,
    ),
    "torchsparse drop-in": _Library(
        lambda inputs, outputs, size, _, step: Conv3d(
            inputs, outputs, size, abs(step), transposed=step < 0
        ),
        lambda weight: _first_axis_fastest(weight) if len(weight) % 2 else weight.flatten(0, 2),
        lambda rows, coords: torchsparse.SparseTensor(rows, coords.roll(-1, 1)),
        lambda x: x.F,
        torchsparse.SparseTensor._like,
    ),
    "torchsparse 2.1 drop-in": _Library(
        lambda inputs, outputs, size, _, step: torchsparse2_conv.Conv3d(
            inputs, outputs, size, abs(step), transposed=step < 0
        ),
        lambda weight: _first_axis_fastest(weight) if len(weight) % 2 else weight.flatten(0, 2),
        lambda rows, coords: torchsparse2.SparseTensor(rows, coords, spatial_range=(1, *_GRID)),
        lambda x: x.F,
        torchsparse2.SparseTensor._like,
    ),
}


class _Unit(nn.Module):
    """A convolution, BatchNorm, any shortcut, and ReLU."""

    def __init__(
        self, library: _Library, inputs: int, outputs: int, size: int, level: int, step: int = 1
    ) -> None:
        super().__init__()
        self.library = library
        with torch.random.fork_rng():
            self.conv = library.layer(inputs, outputs, size, level, step)
        weight = torch.randn(size, size, size, inputs, outputs) / (size * inputs**0.5)
        next(self.conv.parameters()).data.copy_(library.stored(weight))
        self.norm = nn.BatchNorm1d(outputs)

    def forward(self, x: Any, shortcut: Tensor | None = None) -> Any:
        y = self.conv(x)
        rows = self.norm(self.library.features(y))
        return self.library.with_features(
            y, (rows if shortcut is None else rows + shortcut).relu_()
        )


class _Block(nn.Module):
    def __init__(self, library: _Library, inputs: int, outputs: int, level: int) -> None:
        super().__init__()
        self.first, self.second = (_Unit(library, n, outputs, 3, level) for n in (inputs, outputs))
        self.shortcut = (
            nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)
        )

    def forward(self, x: Any) -> Any:
        return self.second(self.first(x), self.shortcut(self.first.library.features(x)))


class _MinkUNet14(nn.Module):
    """The smallest of the family, where maps and wrappers weigh most."""

    def __init__(self, library: _Library) -> None:
        super().__init__()
        self.library = library
        self.stem = _Unit(library, 4, 32, 5, 0)
        self.down, self.up, self.merge = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        widths = [32, 32, 64, 128, 256]
        for level, (inputs, outputs) in enumerate(pairwise(widths)):
            stage = (
                _Unit(library, inputs, inputs, 2, level, 2),
                _Block(library, inputs, outputs, level + 1),
            )
            self.down.append(nn.Sequential(*stage))
        for level, (inputs, outputs) in zip(
            (3, 2, 1, 0), pairwise((256, 128, 128, 96, 96)), strict=True
        ):
            self.up.append(_Unit(library, inputs, outputs, 2, level, -2))
            self.merge.append(_Block(library, outputs + widths[level], outputs, level))

    def forward(self, rows: Tensor, coords: Tensor) -> Tensor:
        features = self.library.features
        skips = [self.stem(self.library.tensor(rows, coords))]
        for stage in self.down:
            skips.append(stage(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = up(x)
            x = merge(
                self.library.with_features(x, torch.cat([features(x), features(skips.pop())], 1))
            )
        return features(x)


def build(scan: Callable[[], Tensor], training: bool) -> Work:
    """Maps included, with the same weights."""
    rows, coords = lidar.voxels_of(scan())
    rows = (rows - rows.mean(0)) / rows.std(0)

    def call(library: _Library) -> Call:
        torch.manual_seed(0)
        model = _MinkUNet14(library).train(training)

        def step() -> list[Tensor]:
            with torch.set_grad_enabled(training):
                output = model(rows, coords)
            if training:
                model.zero_grad()
                output.square().mean().backward()
            return [output.detach()]

        return step

    contenders = [
        Contender(name, partial(call, library), tolerance=1e-3, ours=True)
        for name, library in _DROP_INS.items()
    ]
    return Work(call(_NATIVE), contenders, 0, 0)
