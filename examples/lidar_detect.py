"""Trains a small LiDAR detector on scenes that it generates, and draws its boxes from above."""

import math
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional

import devices
import training
from gatherops import boxes, sparse
from gatherops.sparse import nn

REACH, SENSOR_HEIGHT = 24.0, 1.8  # In metres.
VOXEL, GRID, STRIDE = (0.2, 0.2, 0.25), (16, 240, 240), 4
CAR, WALL, POLE = (4.3, 1.8, 1.5), (8.0, 0.4, 3.0), (0.3, 0.3, 3.5)
HELD_OUT_SCENES = range(-20, 0)
MATCHING_IOU = 0.5


class Scene(NamedTuple):
    """A scan, and the boxes of the cars that it shows."""

    points: Tensor
    cars: Tensor


def _cast_rays(solids: Tensor) -> tuple[Tensor, Tensor]:
    """Where a spinning sensor's rays end, and which box each hits, or -1 for the ground."""
    up, turn = torch.meshgrid(
        torch.linspace(-0.22, 0.02, 20), torch.arange(720) * math.tau / 720, indexing="ij"
    )
    rays = torch.stack([up.cos() * turn.cos(), up.cos() * turn.sin(), up.sin()], -1).view(-1, 3)
    cos, sin = solids[:, 6].cos(), solids[:, 6].sin()

    def in_box_frames(v: Tensor) -> Tensor:
        x, y, z = v.unbind(-1)
        return torch.stack(torch.broadcast_tensors(cos * x + sin * y, cos * y - sin * x, z))

    centres, half = in_box_frames(solids[None, :, :3]), solids[:, 3:6].T[:, None] / 2
    directions = in_box_frames(rays[:, None])
    near, far = (centres - half) / directions, (centres + half) / directions
    enters, leaves = near.minimum(far).amax(0), near.maximum(far).amin(0)
    distance, hit = enters.where((enters > 0) & (enters < leaves), math.inf).min(1)
    ground = torch.where(rays[:, 2] < 0, -SENSOR_HEIGHT / rays[:, 2], math.inf)
    return rays * distance.minimum(ground)[:, None], hit.where(distance < ground, -1)


def make_scene(seed: int) -> Scene:
    """Cars, walls and poles that stand apart, at any angle."""
    generator = torch.Generator().manual_seed(seed)
    kinds = torch.tensor([CAR] * 14 + [WALL] * 3 + [POLE] * 8)
    random = torch.rand(len(kinds), 7, generator=generator)
    sizes = kinds * (0.9 + 0.2 * random[:, :3])
    radius, bearing = 6 + (REACH - 9) * random[:, 3].sqrt(), math.tau * random[:, 4]
    centres = torch.stack(
        [radius * bearing.cos(), radius * bearing.sin(), sizes[:, 2] / 2 - SENSOR_HEIGHT], 1
    )
    solids = torch.cat([centres, sizes, math.pi * random[:, 5:6]], 1)
    apart = boxes.nms(solids, random[:, 6], 0.0)
    solids, is_car = solids[apart], apart < 14
    points, hit = _cast_rays(solids)
    points += 0.02 * torch.randn(points.shape, generator=generator)
    is_seen = (hit + 1).bincount(minlength=len(solids) + 1)[1:] >= 25
    return Scene(points[points.isfinite().all(1)], solids[is_car & is_seen])


def to_voxels(points: Tensor) -> sparse.SparseTensor:
    """A voxel's features are its points' mean place inside it, and their height."""
    voxels = sparse.voxelize(points, VOXEL, (-REACH, -REACH, -2, REACH, REACH, 2))
    inside = (voxels.features / points.new_tensor(VOXEL)) % 1
    coords = functional.pad(voxels.coords.flip(1), (1, 0))  # (batch, z, y, x)
    return sparse.SparseTensor(torch.cat([inside, voxels.features[:, 2:]], 1), coords, GRID)


def build_detector() -> nn.Sequential:
    """Each cell of the ground plane that holds points gives a score and a box."""
    layers: list[nn.SubMConv3d | nn.Conv3d] = [
        nn.SubMConv3d(4, 16, 3),
        nn.Conv3d(16, 32, 2, 2),
        nn.SubMConv3d(32, 32, 3),
        nn.Conv3d(32, 64, (8, 2, 2), (8, 2, 2)),
        *(nn.SubMConv3d(64, 64, (1, size, size)) for size in (3, 5, 3, 3)),
    ]
    units = (
        nn.Sequential(
            x, torch.nn.BatchNorm1d(x.out_channels, track_running_stats=False), torch.nn.ReLU()
        )
        for x in layers
    )
    return nn.Sequential(*units, torch.nn.Linear(64, 9))


def cell_centres(output: sparse.SparseTensor) -> Tensor:
    """In metres, at about the height of a car's middle."""
    ground = (output.coords[:, [3, 2]] + 0.5) * STRIDE * VOXEL[0] - REACH
    return functional.pad(ground, (0, 1), value=CAR[2] / 2 - SENSOR_HEIGHT)


def encode(cars: Tensor, centres: Tensor) -> Tensor:
    """Twice the angle, as a box that is turned half round is the same box."""
    angle, sizes = 2 * cars[:, 6:], cars[:, 3:6] / cars.new_tensor(CAR)
    return torch.cat([cars[:, :3] - centres, sizes.log(), angle.cos(), angle.sin()], 1)


def decode(codes: Tensor, centres: Tensor) -> Tensor:
    """The inverse of `encode`."""
    sizes = codes[:, 3:6].exp() * codes.new_tensor(CAR)
    return torch.cat([codes[:, :3] + centres, sizes, codes[:, 7:].atan2(codes[:, 6:7]) / 2], 1)


def loss_of(output: sparse.SparseTensor, cars: Tensor) -> Tensor:
    """A cell at a car learns that car's box, and scores how well it has learnt it."""
    logits, codes, centres = output.features[:, 0], output.features[:, 1:], cell_centres(output)
    owner = boxes.first_containing(cars, centres, margin=0.4)
    at_car = owner >= 0
    codes, centres, wanted = codes[at_car], centres[at_car], cars[owner[at_car]]
    quality = torch.zeros_like(logits)
    quality[at_car] = boxes.iou(decode(codes.detach(), centres), wanted, aligned=True)
    box_loss = (codes - encode(wanted, centres)).abs().sum() / max(len(codes), 1)
    return box_loss + 10 * functional.binary_cross_entropy_with_logits(logits, quality)


@torch.no_grad()
def detect(detector: nn.Sequential, points: Tensor) -> Tensor:
    """From a scan to boxes, best first."""
    output = detector(to_voxels(points))
    scores = output.features[:, 0].sigmoid()
    likely = scores > 0.35
    found = decode(output.features[likely, 1:], cell_centres(output)[likely])
    return found[boxes.nms(found, scores[likely], 0.05)].cpu()


def draw(scene: Scene, found: Tensor, path: Path, pixels: int = 720) -> None:
    """The scan from above, with the true boxes and the found ones."""
    picture = Image.new("RGB", (pixels, pixels), "white")
    pen = ImageDraw.Draw(picture)

    def on_picture(places: Tensor) -> list[float]:
        return [
            *((torch.view_as_real(places.conj().resolve_conj()) / REACH + 1) * pixels / 2)
            .flatten()
            .tolist()
        ]

    pen.point(on_picture(torch.complex(scene.points[:, 0], scene.points[:, 1])), "grey")
    for line, (name, cars, colour) in enumerate(
        (("true", scene.cars, "green"), ("found", found, "red"))
    ):
        pen.text((12, 12 + 14 * line), name, colour)
        for x, y, _, length, width, _, angle in cars.tolist():
            corners = [
                complex(a * length, b * width) / 2 for a, b in ((1, 1), (1, -1), (-1, -1), (-1, 1))
            ]
            turned = torch.tensor(corners) * complex(math.cos(angle), math.sin(angle))
            pen.polygon(on_picture(turned + complex(x, y)), outline=colour, width=2)
    picture.save(path)


def main() -> None:
    """Train, test on new scenes, and draw one."""
    options = training.parse_options(__doc__, 800, "lidar_boxes.png")
    device = devices.choose(options.device)
    torch.manual_seed(0)
    detector = build_detector().to(device)

    def loss_at(step: int) -> Tensor:
        points, cars = (x.to(device) for x in make_scene(step))
        return loss_of(detector(to_voxels(points)), cars)

    training.train(detector, loss_at, steps=options.steps, peak_rate=0.01, report_every=100)
    scenes = [make_scene(seed) for seed in HELD_OUT_SCENES]
    found = [detect(detector, scene.points.to(device)) for scene in scenes]
    overlaps = [boxes.iou(x.cars, y) for x, y in zip(scenes, found, strict=True)]
    matched = sum(int((x > MATCHING_IOU).any(1).sum()) for x in overlaps)
    print(
        f"On {len(scenes)} new scenes it found {matched} of {sum(map(len, overlaps))} cars at an "
        f"IoU above {MATCHING_IOU}, with {sum(map(len, found)) - matched} other boxes."
    )
    draw(scenes[0], found[0], options.picture)
    print(f"Wrote {options.picture}")


if __name__ == "__main__":
    main()
