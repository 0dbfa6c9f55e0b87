"""Benchmark cases and peers for neighbours and samples of a scan."""

import importlib
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

import gatherops
from gatherops import _kernels
from gatherops._cli.bench.case import EXACT, Call, Case, Contender, Work
from gatherops._cli.bench.lidar import load_scan
from gatherops._cli.bench.sizes import sized

Cloud = Callable[[], Tensor]


def _build_knn(cloud: Cloud, k: int) -> Work:
    points = cloud()

    def scipy(builds: bool) -> Call:
        array = points.cpu().double().numpy()
        # Sliding midpoints build faster than medians, and search a scan no slower.
        build = partial(importlib.import_module("scipy.spatial").cKDTree, balanced_tree=False)
        built = build(array)

        def call() -> list[Tensor]:
            tree = build(array) if builds else built
            distances = tree.query(array, k, workers=torch.get_num_threads())[0]
            return [torch.from_numpy(distances[:, -1] ** 2)]

        return call

    peers = [
        Contender("cKDTree", partial(scipy, True), ("scipy",)),
        Contender("cKDTree, prebuilt", partial(scipy, False), ("scipy",)),
    ]
    size = len(points) * (12 + 12 * k)
    return Work(lambda: [gatherops.points.knn(points, points, k)[1][:, -1]], peers, 0, size)


def _build_farthest(cloud: Cloud, count: int) -> Work:
    points, count = cloud(), sized(count, 16)

    def fpsample(height: int) -> Call:
        sampling = importlib.import_module("fpsample").bucket_fps_kdline_sampling
        sample = partial(sampling, points.cpu().numpy(), count, height, 0)
        # It starts from the first row in its own order, so ours is checked from that row.
        theirs = torch.as_tensor(sample().astype("int64"))
        rolled = points.roll(-int(theirs[0]), 0)
        if not rolled[gatherops.points.farthest_points(rolled, count)].equal(points[theirs]):
            raise AssertionError("its points are not ours")
        return lambda: [torch.tensor([len(sample())])]

    peers = [Contender(f"fpsample, h={h}", partial(fpsample, h), ("fpsample",)) for h in (7, 9)]
    return Work(
        lambda: [torch.tensor([len(gatherops.points.farthest_points(points, count))])],
        peers,
        flops=0,
        bytes=points.nbytes,
        capturable=False,
    )


def _build_ball(cloud: Cloud, samples: int, radius: float, k: int) -> Work:
    points = cloud()
    queries = points[gatherops.points.farthest_points(points, sized(samples, 16))]

    def ours() -> list[Tensor]:
        return [gatherops.points.ball_query(points, queries, radius, k)]

    def brute_force() -> Call:
        return partial(_kernels.preferring, "neighbours_brute_force", ours)

    peer = Contender("brute force", brute_force, tolerance=EXACT)
    return Work(ours, [peer], flops=0, bytes=points.nbytes + 8 * k * len(queries))


def cases(points: Tensor | None) -> Iterator[Case]:
    """Each of ours includes building its index."""
    cloud = cache(lambda: load_scan(points)[:, :3].contiguous())
    yield Case("points/knn-16", partial(_build_knn, cloud, 16))
    yield Case("points/farthest-4096", partial(_build_farthest, cloud, 4096))
    yield Case("points/ball-16-of-2048", partial(_build_ball, cloud, 2048, 0.8, 16))
