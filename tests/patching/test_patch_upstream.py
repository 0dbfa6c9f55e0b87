"""`patch` on layers that reach their sampling as the detectors' own repositories do."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import gatherops
from gatherops._patching import rewire
from helpers import counted_ops
from upstream_layers import ByAttribute, LikeMmcv, LikeRfDetr, core_of_levels, flat_core

WIDE, SQUARE = [(3, 5), (2, 2)], [(4, 4), (2, 2)]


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
        if torch.__version__ < "2.12":  # Its grid_sample has no second derivative.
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
