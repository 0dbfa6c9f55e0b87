"""Trains a small sparse U-Net to label the voxels of generated scenes by shape alone."""

from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

import devices
import training
from gatherops import sparse
from gatherops.sparse import nn

CLASSES = {"ground": "#b8b2a3", "box": "#2f6fde", "ball": "#e8a013", "pole": "#d1345b"}
VOXEL_SIZE, RANGE, GRID = 0.2, (0, 0, 0, 16, 16, 6.4), (80, 80, 32)
HELD_OUT_SCENES = 16


def surface(kind: str, count: int) -> Tensor:
    """Points on an object of random size that stands on the origin."""
    size = 0.6 + 0.7 * torch.rand(3)
    if kind == "ball":
        return (F.normalize(torch.randn(count, 3)) + torch.tensor([0, 0, 1])) * size[0]
    if kind == "pole":
        ring = 0.2 * F.normalize(torch.randn(count // 3, 2))
        return torch.cat([ring, 3 * size[2] * torch.rand(count // 3, 1)], dim=1)
    on_faces = F.normalize(2 * torch.rand(count, 3) - 1, p=torch.inf)
    turn = torch.linalg.matrix_exp(
        torch.rand(()) * torch.tensor([[0, -2, 0], [2, 0, 0], [0, 0, 0]])
    )
    return torch.mm((on_faces + torch.tensor([0, 0, 1])) * size, turn)


def scene() -> tuple[Tensor, Tensor]:
    """The cells and labels of a sloping ground with nine objects on it."""
    slope = 0.08 * (torch.rand(2) - 0.5)
    parts = [(F.pad(16 * torch.rand(6000, 2), (0, 1)), 0)]
    for place in torch.cartesian_prod(*[torch.tensor([3.0, 8.0, 13.0])] * 2):
        label = int(torch.randint(1, len(CLASSES), ()))
        offset = F.pad(place + torch.rand(2) - 0.5, (0, 1))
        parts.append((surface(list(CLASSES)[label], 900) + offset, label))
    points = torch.cat([part for part, _ in parts])
    labels = torch.cat([torch.full((len(part),), label) for part, label in parts])
    points[:, 2] += 1.3 + points[:, :2] @ slope
    points += 0.02 * torch.randn_like(points)
    # The label rides along as a fourth feature, and a voxel takes that of its first point.
    voxels = sparse.voxelize(
        torch.cat([points, labels[:, None]], 1), VOXEL_SIZE, RANGE, max_points=1
    )
    return voxels.coords, voxels.features[:, 0, 3].long()


def batch(scenes: int) -> tuple[sparse.SparseTensor, Tensor]:
    """New scenes. Every feature is 1, so the network sees only which cells are occupied."""
    cells, labels = zip(*(scene() for _ in range(scenes)), strict=True)
    coords = torch.cat([F.pad(part, (1, 0), value=index) for index, part in enumerate(cells)])
    return sparse.SparseTensor(torch.ones(len(coords), 1), coords, GRID), torch.cat(labels)


def unit(layer: nn.SubMConv3d | nn.Conv3d | nn.InverseConv3d) -> nn.Sequential:
    """A convolution with BatchNorm and ReLU."""
    return nn.Sequential(layer, torch.nn.BatchNorm1d(layer.out_channels), torch.nn.ReLU())


class Level(nn.Module):
    """One level of the U, with the coarser ones inside it."""

    def __init__(self, width: int, *coarser: int) -> None:
        super().__init__()
        self.enter = unit(nn.SubMConv3d(width, width, 3))
        self.detour = None
        if coarser:
            self.detour = nn.Sequential(
                unit(nn.Conv3d(width, coarser[0], 2, stride=2)),
                Level(*coarser),
                unit(nn.InverseConv3d(coarser[0], width, 2)),
            )
        self.leave = unit(nn.SubMConv3d(width, width, 3))

    def forward(self, x: sparse.SparseTensor) -> sparse.SparseTensor:
        """Features of the same width on the same sites."""
        x = self.enter(x)
        result: sparse.SparseTensor = self.leave(x + self.detour(x) if self.detour else x)
        return result


def draw(coords: Tensor, views: dict[str, Tensor], path: Path) -> None:
    """Isometric views of one scene, side by side."""
    width = 680
    picture = Image.new("RGB", (width * len(views), 460), "white")
    pen = ImageDraw.Draw(picture)
    colours = list(CLASSES.values())
    far_first = coords.sum(1).argsort()
    for index, (title, labels) in enumerate(views.items()):
        pen.text((index * width + 20, 12), title, fill="black")
        for (x, y, z), label in zip(coords[far_first].tolist(), labels[far_first], strict=True):
            left, top = (index + 0.5) * width + 4 * (x - y), 140 + 2 * (x + y) - 4 * z
            pen.rectangle((left - 2, top - 2, left + 2, top + 2), fill=colours[label])
    for index, (name, colour) in enumerate(CLASSES.items()):
        pen.text((20, 390 + 14 * index), name, fill=colour)
    picture.save(path)


def main() -> None:
    """Train, test on new scenes, and draw one."""
    options = training.parse_options(__doc__, 600, "segmentation.png")
    device = devices.choose(options.device)
    torch.manual_seed(0)
    held_out, truth = batch(HELD_OUT_SCENES)
    model = nn.Sequential(
        unit(nn.SubMConv3d(1, 16, 3)), Level(16, 32, 48, 64), torch.nn.Linear(16, len(CLASSES))
    ).to(device)

    def loss_at(_step: int) -> Tensor:
        x, labels = batch(2)
        return F.cross_entropy(model(x.to(device)).features, labels.to(device))

    training.train(model, loss_at, steps=options.steps, peak_rate=0.02, report_every=50)
    with torch.no_grad():
        predicted = model.eval()(held_out.to(device)).features.argmax(1).cpu()
    right = (predicted == truth).float()
    print(f"Held-out accuracy: {right.mean():.1%} of {len(truth):,} voxels")
    print(", ".join(f"{name} {right[truth == i].mean():.1%}" for i, name in enumerate(CLASSES)))
    first = held_out.coords[:, 0] == 0
    views = {"truth": truth[first], "prediction": predicted[first]}
    draw(held_out.coords[first, 1:], views, options.picture)
    print(f"Wrote {options.picture}")


if __name__ == "__main__":
    main()
