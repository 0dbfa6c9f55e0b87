"""Deformable attention in plain PyTorch, sharing nothing with the library."""

from dataclasses import dataclass, replace

import torch
from torch.nn.functional import grid_sample

import gatherops
from helpers import assert_accurate

SHAPES = [(6, 7), (3, 4)]


@dataclass
class Problem:
    value: torch.Tensor
    shapes: list
    locations: torch.Tensor  # [B, Q, M, sum(points), 2]
    weights: torch.Tensor
    grad_output: torch.Tensor
    points: list
    mode: str

    def arguments(self):
        """For `deform_attn` without `points_per_level`."""
        by_level = [x.unflatten(3, (len(self.shapes), -1)) for x in (self.locations, self.weights)]
        return self.value, self.shapes, *by_level

    def map(self, change):
        names = ("value", "locations", "weights", "grad_output")
        return replace(self, **{name: change(getattr(self, name)) for name in names})

    def results(self, function):
        """The output and the three gradients."""
        leaves = [x.detach().requires_grad_() for x in (self.value, self.locations, self.weights)]
        output = function(
            leaves[0], self.shapes, *leaves[1:], points_per_level=self.points, mode=self.mode
        )
        gradients = torch.autograd.grad(output, leaves, self.grad_output, materialize_grads=True)
        return [output.detach(), *gradients]

    def ours(self):
        return self.results(gatherops.deform_attn)

    def exact(self):
        return self.map(torch.Tensor.double).results(formula)

    def assert_accurate(self, results):
        plain = self.map(torch.Tensor.float).results(formula)
        like = (self.grad_output, self.value, self.locations, self.weights)
        for actual, exact, rough, model in zip(results, self.exact(), plain, like, strict=True):
            assert actual.dtype == model.dtype
            assert_accurate(actual.reshape(exact.shape), exact, rough)


def make_problem(
    shapes=SHAPES,
    points=(4, 4),
    *,
    batch=2,
    queries=11,
    heads=3,
    channels=8,
    dtype=torch.float32,
    point_dtype=None,
    mode="bilinear",
    seed=0,
):
    random = torch.Generator().manual_seed(seed)
    pixels = sum(height * width for height, width in shapes)
    leading = (batch, queries, heads, sum(points))
    return Problem(
        value=torch.randn(batch, pixels, heads, channels, generator=random).to(dtype),
        shapes=list(shapes),
        locations=(torch.rand(*leading, 2, generator=random) * 1.4 - 0.2).to(point_dtype or dtype),
        weights=torch.randn(leading, generator=random).to(point_dtype or dtype),
        grad_output=torch.randn(batch, queries, heads * channels, generator=random).to(dtype),
        points=list(points),
        mode=mode,
    )


def _sample(image, where, mode):
    """[N, D, H, W] at [N, Q, P, 2], as [N, D, Q, P]."""
    if mode == "bilinear":
        return grid_sample(image, 2 * where - 1, align_corners=False)
    height, width = image.shape[2:]
    column = (where[..., 0] * width + 0.5).trunc().clamp(0, width - 1).long()
    row = (where[..., 1] * height + 0.5).trunc().clamp(0, height - 1).long()
    index = (row * width + column).flatten(1)[:, None].expand(-1, image.shape[1], -1)
    return image.flatten(2).gather(2, index).unflatten(2, where.shape[1:3])


def formula(value, shapes, locations, weights, *, points_per_level, mode):
    """For finite locations only."""
    images = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], dim=2)
    places = locations.transpose(1, 2).flatten(0, 1).split(points_per_level, dim=2)
    samples = [
        _sample(image.unflatten(2, shape), where, mode)
        for image, shape, where in zip(images, shapes, places, strict=True)
        if where.numel()
    ]
    total = (torch.cat(samples, dim=3) * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(3)
    return total.reshape(value.shape[0], -1, locations.shape[1]).transpose(1, 2)


def fused_formula(value, shapes, references, offsets, logits, *, points_per_level, box_scale=0.5):
    by_level = zip(shapes, offsets.split(points_per_level, dim=3), strict=True)
    locations = []
    for level, ((height, width), moves) in enumerate(by_level):
        reference = references[:, :, None, None, level % references.shape[2]]
        if references.shape[3] == 2:
            locations.append(reference + moves / moves.new_tensor([width, height]))
        else:
            sides = reference[..., 2:] * box_scale
            locations.append(reference[..., :2] + moves / moves.shape[3] * sides)
    options = {"points_per_level": points_per_level, "mode": "bilinear"}
    return formula(value, shapes, torch.cat(locations, dim=3), logits.softmax(-1), **options)
