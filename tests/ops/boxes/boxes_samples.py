"""The samples of the box operators."""

import torch

import geometry_oracle
from gatherops import boxes
from samples import Sample


def samples():
    a, b, points = torch.rand(6, 7) + 0.5, torch.rand(4, 7) + 0.5, torch.rand(9, 3) + 0.5
    located = {"boxes": a, "points": points, "margin": 0.05}
    ranked = {"boxes": a, "scores": torch.rand(6), "threshold": 0.2}
    ranked |= {"labels": torch.tensor([0, 1, 0, 1, 1, 1]), "max_boxes": 5}
    calls = {
        "intersection": {"a": a[:4], "b": b, "aligned": True},
        "iou": {"a": a, "b": b},
        "nms": ranked,
        "contains": located,
        "first_containing": located,
    }
    return {
        f"boxes.{name}": Sample(getattr(boxes, name), getattr(geometry_oracle, name), arguments)
        for name, arguments in calls.items()
    }
