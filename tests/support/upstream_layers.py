"""Layers that reach their sampling as the detectors' own repositories do.

Released pickles name them, so only ever add to them.
"""

import functools

import torch

from deform_attn_oracle import formula


def flat_core(value, shapes, locations, weights, num_points_list, method="default"):
    shapes = [tuple(map(int, shape)) for shape in shapes]
    if method == "discrete":  # As upstream, x stops at the height.
        limits = [
            [(h - 1) / w, 9]
            for (h, w), n in zip(shapes, num_points_list, strict=True)
            for _ in range(n)
        ]
        locations = torch.minimum(locations, torch.tensor(limits))
    mode = "bilinear" if method == "default" else method
    return formula(value, shapes, locations, weights, points_per_level=num_points_list, mode=mode)


def core_of_levels(value, shapes, locations, weights, num_points_list, method="default"):
    rows = torch.cat(value, -1).permute(0, 3, 1, 2)
    return flat_core(rows, shapes, locations, weights, num_points_list, method)


def multi_scale_deformable_attn_pytorch(value, shapes, locations, weights):
    points = [locations.shape[4]] * len(shapes)
    return flat_core(value, shapes, locations.flatten(3, 4), weights.flatten(3, 4), points)


def ms_deform_attn_core_pytorch(
    value, shapes, locations, weights, value_spatial_shapes_hw=None, gain=1
):
    weights = weights.unflatten(3, (len(shapes), -1))
    locations = locations.view(*weights.shape, 2)
    return gain * multi_scale_deformable_attn_pytorch(
        value.permute(0, 3, 1, 2), shapes, locations, weights
    )


class MultiScaleDeformableAttnFunction:
    @staticmethod
    def apply(*_):
        raise NameError("the extension is not built")


class ByAttribute(torch.nn.Module):
    def __init__(self, core, method):
        super().__init__()
        self.by_level = core is core_of_levels
        self.ms_deformable_attn_core = functools.partial(core, method=method)

    def forward(self, value, locations, weights, shapes):
        if self.by_level:
            value = value.permute(0, 2, 3, 1).split([h * w for h, w in shapes], -1)
        return self.ms_deformable_attn_core(
            value, shapes, locations.flatten(3, 4), weights.flatten(3, 4), [1, 3]
        )


class LikeMmcv(torch.nn.Module):
    def forward(self, value, locations, weights, shapes, as_on_a_gpu=False):
        shapes = torch.tensor(shapes)
        if as_on_a_gpu:
            starts = torch.tensor([0, shapes[0].prod()])
            return MultiScaleDeformableAttnFunction.apply(
                value, shapes, starts, locations, weights, 64
            )
        return multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)


class LikeRfDetr(torch.nn.Module):
    def __init__(self, merged=False, gain=1):
        super().__init__()
        self.merged, self.gain = merged, gain

    def forward(self, value, locations, weights, shapes):
        locations = locations.flatten(3, 4) if self.merged else locations
        tensors = value.permute(0, 2, 3, 1), torch.tensor(shapes), locations, weights.flatten(3, 4)
        return ms_deform_attn_core_pytorch(*tensors, value_spatial_shapes_hw=shapes, gain=self.gain)
