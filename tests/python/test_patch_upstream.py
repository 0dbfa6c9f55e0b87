"""`patch` on layers that reach their sampling as the detectors' own repositories do."""

import copy
import functools
import pickle

import pytest
import torch
from torch.testing import assert_close

import gatherops
from deform_attn_oracle import formula
from gatherops._integrations import rewire
from support import NEW_TORCH, counted_ops

WIDE, SQUARE = [(3, 5), (2, 2)], [(4, 4), (2, 2)]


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


def draw(shapes):
    sizes = (2, sum(h * w for h, w in shapes), 2, 8), (2, 5, 2, 2, 2, 2), (2, 5, 2, 2, 2)
    return [torch.rand(size, requires_grad=True) for size in sizes]


@pytest.mark.parametrize(
    ("layer", "shapes", "is_ours"),
    [
        (ByAttribute(flat_core, "default"), WIDE, True),
        (ByAttribute(core_of_levels, "default"), WIDE, True),
        (ByAttribute(flat_core, "discrete"), SQUARE, True),
        (ByAttribute(core_of_levels, "discrete"), WIDE, False),
        (LikeMmcv(), WIDE, True),
        (LikeRfDetr(), WIDE, True),
        (LikeRfDetr(merged=True), WIDE, True),
        (LikeRfDetr(gain=2), WIDE, False),
    ],
)
def test_a_patched_layer_gives_stock_results(layer, shapes, is_ours):
    def results(model):
        output = model(*inputs, shapes)
        first = torch.autograd.grad(
            output.square().sum(), inputs, create_graph=True, materialize_grads=True
        )
        if not NEW_TORCH:  # Its grid_sample has no second derivative.
            return output, *first
        second = torch.autograd.grad(first[0].square().sum(), inputs[2])
        return output, *first, *second

    inputs, patched = draw(shapes), copy.deepcopy(layer)
    state = torch.get_rng_state()
    patch = gatherops.patch(patched)
    assert patch.replaced == {"deform_attn": 1}
    assert torch.equal(torch.get_rng_state(), state)
    for model in (patched, pickle.loads(pickle.dumps(patched))):
        with counted_ops() as counts:
            assert_close(results(model), results(layer), atol=1e-4, rtol=1e-4)
        assert counts["gatherops::deform_attn"] == is_ours
    with pytest.warns(UserWarning, match="patched already"):
        gatherops.patch(patched)
    patch.undo()
    with counted_ops() as counts:
        patched(*inputs, shapes)
    assert not counts["gatherops::deform_attn"]
    assert not rewire.recipes_of(patched)


def test_a_patched_layer_needs_no_extension():
    layer, inputs = LikeMmcv(), draw(WIDE)
    expected = layer(*inputs, WIDE)
    gatherops.patch(layer)
    assert_close(layer(*inputs, WIDE, as_on_a_gpu=True), expected)


def test_a_fork_that_computes_something_else_is_left():
    def shifted(value, shapes, locations, weights, num_points_list, method):
        return flat_core(value, shapes, locations + 0.01, weights, num_points_list, method)

    layer = ByAttribute(shifted, "default")
    with pytest.warns(UserWarning, match="does not compute what ours does"):
        assert not gatherops.patch(layer).replaced
