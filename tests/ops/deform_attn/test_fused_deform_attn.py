import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gatherops
from deform_attn_oracle import SHAPES, fused_formula
from helpers import assert_accurate, assert_same_bits, counted_ops

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def make_inputs(shapes=SHAPES, points=(4, 4), size=2, levels=None, sizes=(2, 11, 3, 8)):
    batch, queries, heads, channels = sizes
    return [
        torch.randn(batch, sum(h * w for h, w in shapes), heads, channels),
        torch.rand(batch, queries, levels or len(shapes), size),
        2 * torch.randn(batch, queries, heads, sum(points), 2),
        2 * torch.randn(batch, queries, heads, sum(points)),
    ]


def results(function, inputs, shapes=SHAPES, points=(4, 4), incoming=None, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = function(leaves[0], shapes, *leaves[1:], points_per_level=list(points), **options)
    incoming = torch.ones_like(output) if incoming is None else incoming.to(output.dtype)
    return [output.detach(), *torch.autograd.grad(output, leaves, incoming)]


def assert_matches_the_oracle(inputs, *arguments, **options):
    ours = results(gatherops.fused_deform_attn, inputs, *arguments, **options)
    exact = results(fused_formula, [x.double() for x in inputs], *arguments, **options)
    plain = results(fused_formula, [x.float() for x in inputs], *arguments, **options)
    for actual, *expected, like in zip(ours, exact, plain, [inputs[0], *inputs], strict=True):
        assert actual.dtype == like.dtype
        assert_accurate(actual, *expected)


@given(data=st.data())
def test_matches_the_oracle(backend, data):
    def number(low, high):
        return data.draw(st.integers(low, high))

    torch.manual_seed(number(0, 999))
    shapes = [(number(2, 12), number(2, 12)) for _ in range(number(1, 4))]
    points = [number(1, 9) for _ in shapes]
    sizes = number(1, 2), number(8, 40), number(1, 3), number(2, 40)
    levels = data.draw(st.sampled_from([1, len(shapes)]))
    inputs = make_inputs(shapes, points, 2 * number(1, 2), levels, sizes)
    inputs = [x.to(data.draw(st.sampled_from(DTYPES))) for x in inputs]
    # Few 16-bit numbers lie near a pixel's centre, but those lie on it, where gradients jump.
    inputs[1] = inputs[1].float() + 1e-3 * torch.rand(inputs[1].shape)
    if data.draw(st.booleans()):
        inputs = [x.transpose(1, -1).contiguous().transpose(1, -1) for x in inputs]
    incoming = torch.randn(*sizes[:2], sizes[2] * sizes[3]).to(inputs[0].dtype)
    assert_matches_the_oracle(inputs, shapes, points, incoming, box_scale=0.8)


def test_a_fresh_layers_points_land_on_the_side_of_exact_arithmetic(backend):
    """They lie on pixel centres, to within the rounding of their reference points."""
    shapes, points = [(13, 21)], [8]
    value, _, offsets, logits = make_inputs(shapes, points, sizes=(1, 273, 2, 4))
    centres = torch.cartesian_prod((torch.arange(13) + 0.5) / 13, (torch.arange(21) + 0.5) / 21)
    inputs = [value, centres.flip(1)[None, :, None] + 6e-8, offsets.round(), logits]
    ours = results(gatherops.fused_deform_attn, inputs, shapes, points)
    exact = results(fused_formula, [x.double() for x in inputs], shapes, points)
    assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.usefixtures("_without_atomics")
def test_a_point_that_is_not_finite_adds_nothing_and_a_logit_may_mask(backend, size):
    inputs = make_inputs(size=size)
    inputs[2][0, 0, 0, 1], inputs[3][0, 1, 0, 2] = 1e9, -1e9
    expected = results(gatherops.fused_deform_attn, inputs)
    inputs[2][0, 0, 0, 1], inputs[3][0, 1, 0, 2] = torch.tensor([torch.nan, torch.inf]), -torch.inf
    assert_close(results(gatherops.fused_deform_attn, inputs), expected, rtol=0, atol=0)
    inputs[3][1, 5, 2, 7] = torch.nan
    output = results(gatherops.fused_deform_attn, inputs)[0].view(2, 11, 3, 8)
    assert output.isnan().all(-1).nonzero().tolist() == [[1, 5, 2]]


@pytest.mark.parametrize("size", [2, 4])
def test_gradcheck(size):
    inputs = [x.double().requires_grad_() for x in make_inputs(size=size, sizes=(1, 2, 2, 2))]

    def call(value, *points):
        return gatherops.fused_deform_attn(value, SHAPES, *points, points_per_level=[3, 5])

    assert torch.autograd.gradcheck(call, inputs, nondet_tol=1e-12)


def test_levels_may_have_an_axis_a_table_and_any_order():
    value, references, offsets, logits = inputs = make_inputs()
    actual = gatherops.fused_deform_attn(
        value.roll(12, dims=1),
        torch.tensor(SHAPES),
        references,
        *(x.unflatten(3, (2, 4)) for x in (offsets, logits)),
        level_start_index=[12, 0],
    )
    assert_same_bits([actual], results(gatherops.fused_deform_attn, inputs)[:1])


def test_it_compiles_whole_and_keeps_its_dtypes_under_autocast():
    inputs = make_inputs(size=4)
    inputs[2:] = [x.bfloat16() for x in inputs[2:]]
    expected = results(gatherops.fused_deform_attn, inputs)
    torch.compiler.reset()
    compiled = torch.compile(gatherops.fused_deform_attn, backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu"), counted_ops() as counts:
        assert_same_bits(results(compiled, inputs), expected)
    assert counts["gatherops::fused_deform_attn_backward"] >= 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"reference_points": torch.rand(2, 11, 3, 2)}, ValueError, r"L or 1.*got \[2, 11, 3, 2\]"),
        ({"reference_points": torch.rand(2, 11, 2, 3)}, ValueError, "2 or 4"),
        ({"reference_points": torch.rand(2, 11, 2)}, ValueError, "reference_points must have"),
        ({"logits": torch.rand(2, 11, 3, 8).double()}, TypeError, "logits must have the dtype"),
        ({"offsets": torch.ones(2, 11, 3, 8, 2).long()}, TypeError, "offsets must be float32"),
        ({"box_scale": float("inf")}, ValueError, "box_scale must be finite"),
        ({"box_scale": torch.ones((), requires_grad=True)}, ValueError, "box_scale must not"),
        ({"points_per_level": [4, 3]}, ValueError, "8 points of offsets"),
    ],
)
def test_bad_arguments(change, error, message):
    names = ["value", "reference_points", "offsets", "logits"]
    arguments = dict(zip(names, make_inputs(), strict=True), points_per_level=[4, 4])
    with pytest.raises(error, match=f"^fused_deform_attn: .*{message}"):
        gatherops.fused_deform_attn(spatial_shapes=SHAPES, **arguments | change)
