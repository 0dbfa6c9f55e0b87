"""The sizes at which real detectors call deformable attention, and inputs like theirs."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from gatherops._cli.bench.sizes import sized

Levels = tuple[tuple[int, int], ...]

_SPREAD_PIXELS = 3.0


@dataclass(frozen=True)
class Workload:
    """One layer's sizes.

    `queries` of None means one query for each pixel, as in an encoder. `spread` says where a query
    samples: a few "pixels" from its reference point, or anywhere in a "box" around it.
    """

    name: str
    levels: Levels
    queries: int | None
    spread: Literal["pixels", "box"]
    points: int | tuple[int, ...] = 4
    batch: int = 1
    heads: int = 8
    channels: int = 32

    @property
    def points_per_level(self) -> list[int]:
        """A count for each level."""
        if isinstance(self.points, int):
            return [self.points] * len(self.levels)
        return list(self.points)

    def as_run(self) -> "Workload":
        """Shrunk under `--small`."""
        return replace(
            self,
            levels=tuple((sized(height, 3), sized(width, 4)) for height, width in self.levels),
            queries=self.queries and sized(self.queries, 10),
            batch=sized(self.batch, 2),
        )


def _squares(*sides: int) -> Levels:
    return tuple((side, side) for side in sides)


_DETR = ((100, 167), (50, 84), (25, 42), (13, 21))
_CAMERA = ((116, 200), (58, 100), (29, 50), (15, 25))

WORKLOADS = (
    Workload("detr-encoder", _DETR, None, "pixels"),
    Workload("detr-decoder-300", _DETR, 300, "box"),
    Workload("detr-decoder-900", _DETR, 900, "box"),
    Workload("rt-detr", _squares(80, 40, 20), 300, "box"),
    Workload("d-fine", _squares(80, 40, 20), 300, "box", points=(3, 6, 3)),
    Workload("rf-detr-24", _squares(24), 300, "box", points=2, heads=16, channels=16),
    Workload("rf-detr-44", _squares(44), 300, "box", points=2, heads=16, channels=16),
    Workload("rf-detr-training", _squares(36), 3900, "box", points=2, heads=16, channels=16),
    Workload("mask2former", _squares(32, 64, 128), None, "pixels"),
    Workload("bevformer-temporal", _squares(200), None, "pixels", batch=2),
    Workload("bevformer-spatial", _CAMERA, 9700, "pixels", points=8, batch=6),
    Workload("one-head", _DETR, None, "pixels", heads=1),
)


def pixel_centres(levels: Levels) -> Tensor:
    """Each pixel's (x, y), with the maps spanning 0 to 1."""
    grids = (
        torch.cartesian_prod((torch.arange(h) + 0.5) / h, (torch.arange(w) + 0.5) / w).flip(-1)
        for h, w in levels
    )
    return torch.cat(list(grids))


def make_inputs(workload: Workload) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Seeded float32 value, locations `[B, Q, M, K, 2]`, weights and incoming gradient."""
    random = torch.Generator().manual_seed(0)
    batch, heads, counts = workload.batch, workload.heads, workload.points_per_level
    pixels = sum(height * width for height, width in workload.levels)
    queries = workload.queries or pixels
    sides = torch.tensor(workload.levels).flip(-1).repeat_interleave(torch.tensor(counts), dim=0)
    shape = (batch, queries, heads, sum(counts), 2)

    if workload.queries is None:
        centres = pixel_centres(workload.levels)[None, :, None, None]
    else:
        centres = torch.rand(batch, queries, 1, 1, 2, generator=random)
    if workload.spread == "pixels":
        offsets = torch.randn(shape, generator=random) * _SPREAD_PIXELS / sides
    else:
        boxes = 0.05 + 0.45 * torch.rand(batch, queries, 1, 1, 2, generator=random)
        offsets = (torch.rand(shape, generator=random) - 0.5) * boxes

    # The location gradient jumps at whole pixels, where peers could rightly round either way.
    position = (centres + offsets) * sides - 0.5
    position = position.floor() + (position - position.floor()).clamp(0.001, 0.999)
    return (
        torch.randn(batch, pixels, heads, workload.channels, generator=random),
        (position + 0.5) / sides,
        torch.randn(shape[:-1], generator=random).softmax(-1),
        torch.randn(batch, queries, heads * workload.channels, generator=random),
    )
