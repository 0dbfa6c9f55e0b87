"""Benchmark cases and peers for the lookups, between a scan's points and its voxels."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import Call, Case, Contender, Work

_CHANNELS = 64
_TORCH_NAMES = {"sum": "sum", "mean": "mean", "max": "amax"}
Scan = Callable[[], Tensor]


def _voxel_of_each_point(scan: Scan) -> tuple[Tensor, Tensor]:
    """Also the voxels' coordinates. Points outside the range are left out."""
    voxels = sparse.voxelize(scan(), lidar.VOXEL_SIZE, lidar.POINT_RANGE)
    return voxels.point_to_voxel[voxels.point_to_voxel >= 0], pad(voxels.coords, (1, 0))


def _build_scatter(scan: Scan, reduce: str) -> Work:
    torch.manual_seed(0)
    rows, coords = _voxel_of_each_point(scan)
    values, count = torch.randn(len(rows), _CHANNELS), len(coords)
    index = rows[:, None].expand_as(values)

    def index_add() -> Call:
        return lambda: [values.new_zeros(count, _CHANNELS).index_add_(0, rows, values)]

    def scatter_reduce() -> Call:
        # Every voxel has a point, so the result need not be cleared first.
        return lambda: [
            values.new_empty(count, _CHANNELS).scatter_reduce_(
                0, index, values, _TORCH_NAMES[reduce], include_self=False
            )
        ]

    peers = [Contender("index_add_", index_add)] if reduce == "sum" else []
    return Work(
        lambda: [sparse.scatter(values, rows, num_rows=count, reduce=reduce)],
        [*peers, Contender("scatter_reduce_", scatter_reduce)],
        flops=values.numel(),
        bytes=values.nbytes + rows.nbytes + 4 * count * _CHANNELS,
    )


def _build_gather(scan: Scan) -> Work:
    torch.manual_seed(0)
    rows, coords = _voxel_of_each_point(scan)
    features = torch.randn(len(coords), _CHANNELS)
    peer = Contender("index_select", lambda: lambda: [features.index_select(0, rows)])
    size = features.nbytes + rows.nbytes + 4 * len(rows) * _CHANNELS
    return Work(lambda: [sparse.gather(features, rows)], [peer], flops=0, bytes=size)


def _build_unique(scan: Scan) -> Work:
    rows, coords = _voxel_of_each_point(scan)
    cells = coords[rows]
    steps = 2 ** torch.tensor([48, 32, 16, 0])

    def with_torch() -> Call:
        # Packed keys are many times faster than `dim=0`.
        return lambda: [torch.tensor([len((cells * steps).sum(1).unique(return_inverse=True)[0])])]

    return Work(
        lambda: [torch.tensor([len(sparse.unique(cells)[0])])],
        [Contender("torch.unique", with_torch)],
        flops=0,
        bytes=cells.nbytes + 8 * len(cells),
        capturable=False,
    )


def cases(points: Tensor | None) -> Iterator[Case]:
    """With no points, the scan is simulated."""
    scan = cache(partial(lidar.load_scan, points))
    for reduce in _TORCH_NAMES:
        yield Case(f"lookup/scatter-{reduce}", partial(_build_scatter, scan, reduce))
    yield Case("lookup/gather", partial(_build_gather, scan))
    yield Case("lookup/unique", partial(_build_unique, scan))
