"""Benchmark cases and peers for sparse convolution."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import DTYPES, TOLERANCES, Call, Case, Contender, Work
from gatherops._ops.sparse.conv import conv_gradients

Scan = Callable[[], Tensor]
TapPairs = list[tuple[Tensor, Tensor]]


def pairs_by_tap(kmap: sparse.KernelMap) -> TapPairs:
    """Each tap's input and output rows, the outputs ascending, which suits PyTorch best."""
    in_rows, out_rows, taps = kmap.pairs()
    order = (taps * kmap.num_out + out_rows).argsort()
    sizes = taps.bincount(minlength=torch.Size(kmap.kernel_size).numel()).tolist()
    return list(zip(in_rows[order].split(sizes), out_rows[order].split(sizes), strict=True))


def per_tap_conv(features: Tensor, weight: Tensor, pairs: TapPairs) -> Tensor:
    """A submanifold convolution in PyTorch: gather, `mm` and scatter, but for the centre tap."""
    taps = weight.flatten(0, -3)
    output = features @ taps[len(taps) // 2]
    for tap, (ins, outs) in enumerate(pairs):
        if tap != len(taps) // 2:
            output.index_add_(0, outs, features.index_select(0, ins) @ taps[tap])
    return output


def _per_tap_gradients(x: Tensor, weight: Tensor, grad: Tensor, pairs: TapPairs) -> list[Tensor]:
    taps = weight.flatten(0, -3)
    grad_x, grad_taps = grad @ taps[len(taps) // 2].T, torch.empty_like(taps)
    for tap, (ins, outs) in enumerate(pairs):
        if tap == len(taps) // 2:
            torch.mm(x.T, grad, out=grad_taps[tap])
        else:
            rows = grad.index_select(0, outs)
            grad_x.index_add_(0, ins, rows @ taps[tap].T)
            torch.mm(x.index_select(0, ins).T, rows, out=grad_taps[tap])
    return [grad_x, grad_taps.view_as(weight)]


def _build_layer(scan: Scan, channels: int, backward: bool, dtype_name: str) -> Work:
    torch.manual_seed(0)
    _, coords = lidar.voxels_of(scan(), 1 if channels < 64 else 4)
    kmap = sparse.kernel_map(coords, lidar.GRID, 3, submanifold=True)
    x, grad = torch.randn(2, len(coords), channels).to(DTYPES[dtype_name])
    weight = (torch.randn(3, 3, 3, channels, channels) / channels).to(x.dtype)

    def ours(dtype: torch.dtype, of_backward: bool = backward) -> Call:
        features, taps, incoming = x.to(dtype), weight.to(dtype), grad.to(dtype)
        if not of_backward:
            return lambda: [sparse.conv(features, taps, kmap)]
        gradients = partial(conv_gradients, incoming, (True, True, False), features, taps, kmap)
        return lambda: [gradient for gradient in gradients() if gradient is not None]

    def per_tap() -> Call:
        pairs = pairs_by_tap(kmap)
        if backward:
            return partial(_per_tap_gradients, x, weight, grad, pairs)
        return lambda: [per_tap_conv(x, weight, pairs)]

    contenders = [Contender("per-tap", per_tap, tolerance=TOLERANCES[dtype_name])]
    for name in DTYPES:
        if name != dtype_name:
            tolerance = max(TOLERANCES[name], TOLERANCES[dtype_name])
            contenders.append(
                Contender(name, partial(ours, DTYPES[name]), tolerance=tolerance, ours=True)
            )
    if backward:
        contenders.append(Contender("forward", partial(ours, x.dtype, False), tolerance=None))
    passes = 2 if backward else 1
    flops = 2 * passes * kmap.num_pairs * channels**2
    return Work(ours(x.dtype), contenders, flops, (1 + passes) * x.nbytes)


def _per_tap_depthwise(features: Tensor, weight: Tensor, pairs: TapPairs) -> Tensor:
    taps = weight.flatten(0, -2)
    output = features * taps[len(taps) // 2]
    for tap, (ins, outs) in enumerate(pairs):
        if tap != len(taps) // 2:
            output.index_add_(0, outs, features.index_select(0, ins) * taps[tap])
    return output


def _per_tap_depthwise_gradients(
    x: Tensor, weight: Tensor, grad: Tensor, pairs: TapPairs
) -> list[Tensor]:
    taps = weight.flatten(0, -2)
    grad_x, grad_taps = grad * taps[len(taps) // 2], torch.empty_like(taps)
    for tap, (ins, outs) in enumerate(pairs):
        if tap == len(taps) // 2:
            grad_taps[tap] = (x * grad).sum(0)
        else:
            rows = grad.index_select(0, outs)
            grad_taps[tap] = x.index_select(0, ins).mul_(rows).sum(0)
            grad_x.index_add_(0, ins, rows.mul_(taps[tap]))
    return [grad_x, grad_taps.view_as(weight)]


def _build_depthwise(scan: Scan, channels: int, size: int, backward: bool, dtype_name: str) -> Work:
    torch.manual_seed(0)
    _, coords = lidar.voxels_of(scan(), 1 if channels < 64 else 4)
    kmap = sparse.kernel_map(coords, lidar.GRID, size, submanifold=True)
    x, grad = torch.randn(2, len(coords), channels).to(DTYPES[dtype_name])
    weight = (torch.randn(size, size, size, 1, channels) / size).to(x.dtype)

    def ours() -> list[Tensor]:
        if not backward:
            return [sparse.conv(x, weight, kmap, groups=channels)]
        gradients = conv_gradients(grad, (True, True, False), x, weight, kmap, channels)
        return [gradient for gradient in gradients if gradient is not None]

    def per_tap() -> Call:
        pairs = pairs_by_tap(kmap)
        if backward:
            return partial(_per_tap_depthwise_gradients, x, weight, grad, pairs)
        return lambda: [_per_tap_depthwise(x, weight, pairs)]

    passes = 2 if backward else 1
    contenders = [Contender("per-tap", per_tap, tolerance=TOLERANCES[dtype_name])]
    moved = (1 + passes) * x.nbytes + 8 * passes * kmap.num_pairs
    return Work(ours, contenders, 2 * passes * kmap.num_pairs * channels, moved)


def _searchsorted_pairs(coords: Tensor) -> TapPairs:
    """One search for each tap, with ascending needles, which is `searchsorted` at its best."""
    _, height, width = (size + 2 for size in lidar.GRID)
    steps = (height * width, width, 1)
    keys, order = (coords[:, 1:].long() * coords.new_tensor(steps, dtype=torch.int64)).sum(1).sort()
    pairs = []
    for offset in itertools.product((-1, 0, 1), repeat=3):
        wanted = keys + sum(step * shift for step, shift in zip(steps, offset, strict=True))
        places = torch.searchsorted(keys, wanted).clamp_(max=len(keys) - 1)
        hits = (keys[places] == wanted).nonzero().squeeze(1)
        pairs.append((order[places[hits]], order[hits]))
    return pairs


def _build_map(scan: Scan) -> Work:
    _, coords = lidar.voxels_of(scan())
    build = partial(sparse.kernel_map, kernel_size=3, submanifold=True)
    kmap = build(coords, lidar.GRID)

    def call(sites: Tensor, grid: tuple[int, ...]) -> Call:
        return lambda: [torch.tensor([build(sites, grid).num_pairs])]

    def searchsorted() -> Call:
        found = map(torch.cat, zip(*_searchsorted_pairs(coords), strict=True))
        if not all(map(torch.equal, found, kmap.pairs())):
            raise AssertionError("its pairs are not ours")
        return lambda: [torch.tensor([sum(len(ins) for ins, _ in _searchsorted_pairs(coords))])]

    def ten_scans() -> Call:
        batch = torch.cat([coords + torch.tensor([i, 0, 0, 0]).int() for i in range(10)])
        return call(batch, lidar.GRID)

    contenders = [
        Contender("searchsorted", searchsorted),
        Contender("100000^3 grid", partial(call, coords, (100_000,) * 3), ours=True),
        Contender("10 scans", ten_scans, tolerance=None),
    ]
    return Work(call(coords, lidar.GRID), contenders, 0, coords.nbytes + 8 * kmap.num_pairs)


def _build_strided_map(scan: Scan) -> Work:
    _, coords = lidar.voxels_of(scan())
    build = partial(sparse.kernel_map, coords, lidar.GRID, 3, stride=2, padding=1)
    return Work(
        lambda: [torch.tensor([build().num_pairs])], [], 0, coords.nbytes + 8 * build().num_pairs
    )


def cases(points: Tensor | None, dtype_name: str = "float32") -> Iterator[Case]:
    """Submanifold layers, and their map. With no points, the scan is simulated."""
    scan = cache(partial(lidar.load_scan, points))
    for direction in ("forward", "backward"):
        for channels in (16, 32, 64, 128):
            build = partial(_build_layer, scan, channels, direction == "backward", dtype_name)
            yield Case(f"sparse_conv/subm3-{channels}/{direction}", build)
        for size, channels in ((3, 32), (3, 128), (7, 96)):
            build = partial(
                _build_depthwise, scan, channels, size, direction == "backward", dtype_name
            )
            yield Case(f"sparse_depthwise/subm{size}-{channels}/{direction}", build)
    yield Case("sparse_map/subm3", partial(_build_map, scan))
    yield Case("sparse_map/strided", partial(_build_strided_map, scan))
