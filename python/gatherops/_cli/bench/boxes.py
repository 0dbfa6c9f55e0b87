"""Benchmark cases and peers for rotated boxes."""

import importlib
import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from torch import Tensor

from gatherops import boxes
from gatherops._cli.bench.case import EXACT, Call, Case, Contender, Work
from gatherops._cli.bench.lidar import load_scan
from gatherops._cli.bench.sizes import sized


def _cars(count: int) -> Tensor:
    """In a square of 70 m about the origin, as seven columns."""
    low = torch.tensor([-35, -35, 0, 3.5, 1.6, 1.4, -math.pi])
    high = torch.tensor([35, 35, 1, 5, 2, 1.8, math.pi])
    return low + (high - low) * torch.rand(sized(count, 40), 7)


def _from_above(cars: Tensor) -> Tensor:
    return cars[:, [0, 1, 3, 4, 6]]


def _build_nms(count: int, threshold: float, max_boxes: int | None) -> Work:
    torch.manual_seed(0)
    cars = _from_above(_cars(count))
    scores = torch.randperm(len(cars)) + 1.0

    def opencv() -> Call:
        cv2 = importlib.import_module("cv2")
        rectangles = [((x, y), (dx, dy), math.degrees(a)) for x, y, dx, dy, a in cars.tolist()]
        suppress = partial(cv2.dnn.NMSBoxesRotated, rectangles, scores.tolist(), 0, threshold)
        return lambda: [torch.as_tensor(suppress())[:max_boxes]]

    return Work(
        lambda: [boxes.nms(cars, scores, threshold, max_boxes=max_boxes)],
        [Contender("opencv", opencv, ("cv2",), EXACT, by_default=count <= 4096)],
        flops=0,
        bytes=cars.nbytes + scores.nbytes,
        capturable=False,
    )


def _build_iou(count: int) -> Work:
    torch.manual_seed(0)
    a, b = _from_above(_cars(count)), _from_above(_cars(count))

    def with_shapely() -> Call:
        shapely = importlib.import_module("shapely")
        first, second = (shapely.polygons(_corners(x.cpu().double()).numpy()) for x in (a, b))

        def call() -> list[Tensor]:
            i, j = shapely.STRtree(second).query(first, "intersects")
            shared = shapely.area(shapely.intersection(first[i], second[j]))
            union = shapely.area(first)[i] + shapely.area(second)[j] - shared
            result = torch.zeros(len(a), len(b))
            result[i, j] = torch.as_tensor(shared / union).float()
            return [result]

        return call

    peer = Contender("shapely", with_shapely, ("shapely",))
    return Work(lambda: [boxes.iou(a, b)], [peer], flops=0, bytes=4 * len(a) * len(b))


def _corners(flat: Tensor) -> Tensor:
    signs = flat.new_tensor([[1, 1], [-1, 1], [-1, -1], [1, -1]])
    turned = torch.view_as_complex(signs * flat[:, None, 2:4] / 2) * (1j * flat[:, 4:]).exp()
    return torch.view_as_real(turned) + flat[:, None, :2]


def _inside(cars: Tensor, points: Tensor) -> list[Tensor]:
    x, y, z = (points[:, None] - cars[:, :3]).unbind(2)
    cos, sin, half = cars[:, 6].cos(), cars[:, 6].sin(), cars[:, 3:6].T / 2
    is_over = ((x * cos + y * sin).abs() < half[0]) & ((y * cos - x * sin).abs() < half[1])
    return [is_over & (z.abs() <= half[2])]


def _build_contains(scan: Callable[[], Tensor], count: int) -> Work:
    torch.manual_seed(0)
    cars, points = _cars(count), scan()[:, :3]

    def compiled() -> Call:
        torch.compiler.reset()
        return partial(torch.compile(_inside, dynamic=False), cars, points)

    peers = [
        Contender("eager", lambda: partial(_inside, cars, points)),
        Contender("compiled", compiled),
    ]
    size = len(points) * (12 + len(cars))
    return Work(lambda: [boxes.contains(cars, points)], peers, flops=0, bytes=size)


def cases(points: Tensor | None) -> Iterator[Case]:
    """Suppression as SECOND and PV-RCNN use it, matching, and a loader's test of a whole scan."""
    yield Case("boxes/nms-4096-at-0.3", partial(_build_nms, 4096, 0.3, None))
    yield Case("boxes/nms-4096-at-0.01", partial(_build_nms, 4096, 0.01, None))
    yield Case("boxes/nms-9000-at-0.8-keep-512", partial(_build_nms, 9000, 0.8, 512))
    yield Case("boxes/iou-1000x1000", partial(_build_iou, 1000))
    yield Case("boxes/contains-64", partial(_build_contains, cache(partial(load_scan, points)), 64))
