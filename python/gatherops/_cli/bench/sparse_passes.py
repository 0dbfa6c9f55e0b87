"""Benchmark cases for single passes of wide layers, down to a last level's few rows."""

import importlib
from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import Call, Case, Contender, Work
from gatherops._cli.bench.sizes import sized
from gatherops._cli.bench.sparse import Scan, pairs_by_tap, per_tap_conv
from gatherops._ops.sparse.conv import conv_gradients

# Channels, and how many times larger the voxels are. Of a real scan, 20 leaves some 2,000 rows.
_LAYERS = ((64, 4), (256, 4), (64, 20), (128, 20), (256, 20), (512, 60))
_GRADIENTS = {"features": (True, False, False), "weight": (False, True, False)}


def _spconv(x: Tensor, weight: Tensor, coords: Tensor) -> Call:
    """With its map kept from the first call. Its threads race, so it needs `--threads 1`."""
    spconv = importlib.import_module("spconv.pytorch")
    layer = spconv.SubMConv3d(x.shape[1], x.shape[1], 3, bias=False, indice_key="map").eval()
    layer.weight.requires_grad_(False).copy_(weight.movedim(-1, 0))
    mapped = layer(spconv.SparseConvTensor(x, coords, lidar.GRID, 1)).replace_feature(x)
    return lambda: [layer(mapped).features]


def _build(scan: Scan, channels: int, coarser: int, name: str) -> Work:
    torch.manual_seed(0)
    channels = sized(channels, 40)
    _, coords = lidar.voxels_of(scan(), coarser)
    kmap = sparse.kernel_map(coords, lidar.GRID, 3, submanifold=True)
    x, grad = torch.randn(2, len(coords), channels)
    weight = torch.randn(3, 3, 3, channels, channels) / channels
    flops, moved = 2 * kmap.num_pairs * channels**2, 2 * x.nbytes + weight.nbytes
    if name in _GRADIENTS:
        gradients = partial(conv_gradients, grad, _GRADIENTS[name], x, weight, kmap)
        return Work(lambda: [each for each in gradients() if each is not None], [], flops, moved)

    def per_tap() -> Call:
        pairs = pairs_by_tap(kmap)
        return lambda: [per_tap_conv(x, weight, pairs)]

    contenders = [
        Contender("per-tap", per_tap),
        Contender("spconv", partial(_spconv, x, weight, coords), ("spconv",), by_default=False),
    ]
    return Work(lambda: [sparse.conv(x, weight, kmap)], contenders, flops, moved)


def cases(points: Tensor | None) -> Iterator[Case]:
    """Submanifold layers of 27 taps. With no points, the scan is simulated."""
    scan = cache(partial(lidar.load_scan, points))
    for channels, coarser in _LAYERS:
        for name in ("forward", *_GRADIENTS):
            build = partial(_build, scan, channels, coarser, name)
            yield Case(f"sparse_pass/{channels}-voxels-x{coarser}/{name}", build, by_default=False)
