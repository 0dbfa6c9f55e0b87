"""Runs the backbone of SECOND and CenterPoint on a LiDAR scan, beside plain PyTorch."""

import argparse
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import devices
from gatherops import lidar, sparse
from gatherops.sparse import nn


def build_backbone() -> nn.Sequential:
    """Twelve convolutions, each followed by BatchNorm and ReLU."""
    subm = partial(nn.SubMConv3d, kernel_size=3, bias=False)
    layers: list[nn.SubMConv3d | nn.Conv3d] = [subm(4, 16), subm(16, 16)]
    for inputs, outputs, padding in ((16, 32, (1, 1, 1)), (32, 64, (1, 1, 1)), (64, 64, (0, 1, 1))):
        layers.append(nn.Conv3d(inputs, outputs, 3, 2, padding, bias=False))
        layers += [subm(outputs, outputs), subm(outputs, outputs)]
    layers.append(nn.Conv3d(64, 128, (3, 1, 1), (2, 1, 1), bias=False))
    return nn.Sequential(
        *(
            nn.Sequential(layer, torch.nn.BatchNorm1d(layer.out_channels), torch.nn.ReLU(True))
            for layer in layers
        )
    )


def in_plain_pytorch(backbone: nn.Sequential, x: sparse.SparseTensor) -> Callable[[], Tensor]:
    """The same network as a gather, `mm` and scatter for each tap. It is given its maps."""
    steps = []
    coords, shape = x.coords, x.spatial_shape
    for unit in backbone:
        layer: Any
        layer, *rest = unit.children()
        if isinstance(layer, nn.SubMConv3d):
            kmap = sparse.kernel_map(coords, shape, layer.kernel_size, submanifold=True)
        else:
            window = {"stride": layer.stride, "padding": layer.padding}
            kmap = sparse.kernel_map(coords, shape, layer.kernel_size, **window)
        assert kmap.out_coords is not None
        assert kmap.out_shape is not None
        coords, shape = kmap.out_coords, kmap.out_shape
        ins, outs, taps = kmap.pairs()
        products = [
            (ins[taps == tap], outs[taps == tap], weight)
            for tap, weight in enumerate(layer.weight.flatten(0, 2))
        ]
        steps.append(((kmap.num_out, layer.out_channels), products, torch.nn.Sequential(*rest)))

    def run() -> Tensor:
        features = x.features
        for size, products, finish in steps:
            sums = features.new_zeros(size)
            for ins, outs, weight in products:
                sums.index_add_(0, outs, features.index_select(0, ins) @ weight)
            features = finish(sums)
        return features

    return run


def median_ms(call: Callable[[], object], runs: int, device: torch.device) -> float:
    """The median time of a call."""
    times = []
    for _ in range(runs):
        start = devices.clock(device)
        call()
        times.append(devices.clock(device) - start)
    return 1e3 * statistics.median(times)


def main() -> None:
    """Voxelize, run both ways, and compare."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scan",
        nargs="?",
        type=Path,
        help="a KITTI or nuScenes .bin, .npy, .pcd or .ply (default: simulated)",
    )
    parser.add_argument(
        "--columns",
        type=int,
        metavar="N",
        help="the numbers for each point in a scan without a header: 4 for KITTI, 5 for nuScenes",
    )
    parser.add_argument("--runs", type=int, default=5)
    devices.add_option(parser)
    options = parser.parse_args()
    try:
        points = (
            lidar.read_scan(options.scan, options.columns)
            if options.scan
            else lidar.simulated_scan()
        )
    except (OSError, ValueError) as error:
        sys.exit(f"Could not read the scan {options.scan}: {error}")

    device = devices.choose(options.device)
    voxels = sparse.voxelize(points.to(device), (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3))
    coords = torch.nn.functional.pad(voxels.coords.flip(1), (1, 0))  # (batch, z, y, x)
    source = options.scan or "A simulated scan"
    print(f"{source}: {len(points):,} points in {len(coords):,} voxels. The weights are random.")
    if not len(coords):
        sys.exit("No point lies within the detector's range.")

    def tensor() -> sparse.SparseTensor:
        return sparse.SparseTensor(voxels.features, coords, (41, 1440, 1440))

    torch.manual_seed(0)
    backbone = build_backbone().to(device).eval()
    with torch.no_grad():
        plain = in_plain_pytorch(backbone, tensor())
        output, expected = backbone(tensor()), plain()
        runs = max(options.runs, 1)
        ours = median_ms(lambda: backbone(tensor()), runs, device)
        theirs = median_ms(plain, runs, device)
    print(f"Output: {output}")
    print(f"gatherops, maps included   {ours:7.1f} ms")
    print(f"plain PyTorch, maps given  {theirs:7.1f} ms  ({theirs / ours:.1f}x)")
    difference = (output.features - expected).abs().max() / expected.abs().max()
    print(f"Largest difference: {difference:.1e} of the largest output")


if __name__ == "__main__":
    main()
