"""The samples of deformable attention and of its drop-ins."""

import torch

import deform_attn_oracle
import gatherops
import sparse_oracle
from gatherops.compat import _mx_driving, mmcv
from gatherops.compat._mmcv import ms_deform_attn
from samples import Sample


def sample(value, shapes, locations, weights, starts=None, points=None, mode="bilinear"):
    shapes = [tuple(map(int, shape)) for shape in shapes]
    if starts is not None:
        levels = zip(map(int, starts), shapes, strict=True)
        value = torch.cat([value[:, start : start + h * w] for start, (h, w) in levels], dim=1)
    if points is None:
        points = [locations.shape[4]] * len(shapes)
        locations, weights = locations.flatten(3, 4), weights.flatten(3, 4)
    # An empty map reads as one pixel of zeros.
    maps = value.split([h * w for h, w in shapes], dim=1)
    value = torch.cat([x if x.shape[1] else x.sum(1, keepdim=True) for x in maps], dim=1)
    shapes = [(h, w) if h * w else (1, 1) for h, w in shapes]
    return deform_attn_oracle.formula(
        value, shapes, locations, weights, points_per_level=list(map(int, points)), mode=mode
    )


def sample_gradients(value, shapes, starts, locations, weights, grad):
    inputs = value, locations, weights
    function = lambda v, *points: sample(v, shapes, *points, starts)  # noqa: E731
    return sparse_oracle.with_gradients(function, inputs, grad)[1:]


def samples():
    problem = deform_attn_oracle.make_problem(queries=3, points=(2, 2))
    value, shapes, locations, weights = problem.arguments()
    five = {
        "value": value,
        "shapes": torch.tensor(shapes),
        "starts": torch.tensor([0, 42]),
        "locations": locations,
        "weights": weights,
    }
    four = {name: x for name, x in five.items() if name != "starts"}

    def drop_in(function, *last):
        return lambda **arguments: function(*arguments.values(), *last)

    def direct(value, shapes, starts, locations, weights, points, mode):
        options = {"level_start_index": starts, "points_per_level": points, "mode": mode}
        return gatherops.deform_attn(value, shapes, locations, weights, **options)

    def fused(value, shapes, references, offsets, logits, points, box_scale):
        options = {"points_per_level": points, "box_scale": box_scale}
        return gatherops.fused_deform_attn(value, shapes, references, offsets, logits, **options)

    def unfused(value, shapes, references, offsets, logits, points, box_scale):
        options = {"points_per_level": list(map(int, points)), "box_scale": float(box_scale)}
        shapes = [tuple(map(int, shape)) for shape in shapes]
        return deform_attn_oracle.fused_formula(
            value, shapes, references, offsets, logits, **options
        )

    raw = {"references": torch.rand(2, 3, 2, 4), "offsets": problem.locations}
    raw |= {"logits": problem.weights, "points": [1, 3], "box_scale": 0.5}
    flat = {"locations": problem.locations, "weights": problem.weights, "points": [1, 3]}
    lists = {"shapes": shapes, "starts": [12, 0]}
    return {
        "deform_attn": Sample(
            direct,
            sample,
            five | flat | {"mode": "bilinear"},
            differentiable=("value", "locations", "weights"),
        ),
        "deform_attn lists": Sample(direct, sample, five | flat | lists | {"mode": "discrete"}),
        "fused_deform_attn": Sample(
            fused,
            unfused,
            {"value": value, "shapes": shapes} | raw,
            differentiable=("value", "references", "offsets", "logits"),
        ),
        "ms_deform_attn_forward": Sample(
            drop_in(ms_deform_attn.ms_deform_attn_forward, 64), sample, five
        ),
        "ms_deform_attn_backward": Sample(
            drop_in(ms_deform_attn.ms_deform_attn_backward, 64),
            sample_gradients,
            five | {"grad": problem.grad_output},
        ),
        "mmcv function": Sample(
            drop_in(mmcv.MultiScaleDeformableAttnFunction.apply, 64), sample, five
        ),
        "mmcv pytorch": Sample(
            drop_in(mmcv.multi_scale_deformable_attn_pytorch),
            sample,
            four,
            differentiable=("value", "locations", "weights"),
        ),
        "mx_driving attention": Sample(
            drop_in(_mx_driving.multi_scale_deformable_attn), sample, five
        ),
    }
