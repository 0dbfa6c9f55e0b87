"""Benchmark cases for voxelization, beside spconv's generator."""

import importlib
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, from_numpy

from gatherops import sparse
from gatherops._cli.bench import lidar
from gatherops._cli.bench.case import EXACT, Call, Case, Contender, Work
from gatherops._cli.bench.sparse import Scan

# The voxels' size, and the most points and voxels.
_GENERATORS = {
    "10-points": (lidar.VOXEL_SIZE, 10, 120_000),
    "pillars": ((0.2, 0.2, 8.0), 20, 40_000),
}


def _build_mean(scan: Scan) -> Work:
    voxelize = partial(sparse.voxelize, scan(), lidar.VOXEL_SIZE, lidar.POINT_RANGE)
    return Work(voxelize, [], 0, 2 * scan().nbytes)


def _build_padded(scan: Scan, size: Sequence[float], max_points: int, max_voxels: int) -> Work:
    points = scan()

    def ours() -> list[Tensor]:
        limits = {"max_points": max_points, "max_voxels": max_voxels}
        return [sparse.voxelize(points, size, lidar.POINT_RANGE, **limits).features]

    def generate(utils: Any, tensorview: Any) -> Call:
        settings = list(size), list(lidar.POINT_RANGE), points.shape[1], max_voxels, max_points
        generator, array = utils.Point2VoxelCPU3d(*settings), tensorview.from_numpy(points.numpy())
        return lambda: [from_numpy(generator.point_to_voxel(array)[0].numpy())]

    def spconv() -> Call:
        return generate(*map(importlib.import_module, ("spconv.utils", "cumm.tensorview")))

    def drop_in() -> Call:
        from gatherops.compat._spconv import tensorview, utils

        return generate(utils, tensorview)

    contenders = [
        Contender("spconv", spconv, ("spconv",), EXACT),
        Contender("drop-in", drop_in, ("numpy",), EXACT, ours=True),
    ]
    return Work(ours, contenders, 0, points.nbytes + ours()[0].nbytes)


def cases(points: Tensor | None) -> Iterator[Case]:
    """CenterPoint's voxels and PointPillars' pillars. With no points, the scan is simulated."""
    scan = cache(partial(lidar.load_scan, points))
    yield Case("voxelize/mean", partial(_build_mean, scan))
    for name, settings in _GENERATORS.items():
        yield Case(f"voxelize/{name}", partial(_build_padded, scan, *settings))
