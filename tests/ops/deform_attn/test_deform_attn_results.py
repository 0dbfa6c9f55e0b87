"""What deformable attention computes, on every back end."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gatherops
from deform_attn_oracle import make_problem
from helpers import LAYOUTS, assert_same_bits, laid_out

pytestmark = pytest.mark.usefixtures("backend")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
MODES = ["bilinear", "discrete"]
NOT_FINITE = [torch.nan, torch.inf, -torch.inf]


@st.composite
def problems(draw):
    shapes = draw(
        st.lists(st.tuples(st.integers(1, 23), st.integers(1, 23)), min_size=1, max_size=5)
    )
    dtype = draw(st.sampled_from(DTYPES))
    problem = make_problem(
        shapes,
        [draw(st.integers(0 if level else 1, 9)) for level in range(len(shapes))],
        batch=draw(st.integers(1, 3)),
        # The tolerance comes from the formula's largest error, which needs enough numbers.
        queries=draw(st.integers(12, 70)),
        heads=draw(st.integers(1, 4)),
        channels=draw(st.integers(1, 100)),
        dtype=dtype,
        point_dtype=draw(st.sampled_from([dtype, torch.float32])),
        mode=draw(st.sampled_from(["bilinear", *MODES])),
        seed=draw(st.integers(0, 2**31)),
    )
    return problem.map(lambda tensor: laid_out(tensor, draw(st.sampled_from(LAYOUTS))))


@given(problems())
def test_matches_the_oracle(problem):
    problem.assert_accurate(problem.ours())


@pytest.mark.parametrize("channels", [64, 769, 1024, 2048])
def test_wide_heads(channels):
    problem = make_problem(channels=channels, batch=1)
    problem.assert_accurate(problem.ours())


def test_many_points():
    problem = make_problem(points=(700, 333), batch=1)
    problem.assert_accurate(problem.ours())


def test_slopes_survive_a_large_common_offset():
    problem = make_problem(channels=32)
    # Away from the border, where the offset itself is a slope.
    problem = replace(problem, value=problem.value + 4096, locations=0.35 + problem.locations / 4)
    problem.assert_accurate(problem.ours())


def test_a_side_too_long_for_float32_coordinates():
    problem = make_problem([(1, 2**21 + 1)], [4], batch=1, heads=1, channels=1)
    for ours, exact in zip(problem.ours(), problem.exact(), strict=True):
        assert_close(ours, exact.float())


def test_float64_is_computed_in_float64():
    problem = make_problem(dtype=torch.float64)
    assert_close(problem.ours(), problem.exact(), rtol=1e-12, atol=1e-12)


def test_a_hand_worked_sample():
    value = torch.tensor([1.0, 2.0, 3.0, 5.0]).view(1, 4, 1, 1)
    locations = torch.tensor([[0.25, 0.25], [0.5, 0.25], [0.5, 0.5], [1.0, 0.75], [0.25, 1.25]])
    output = gatherops.deform_attn(
        value, [(2, 2)], locations.view(1, 5, 1, 1, 1, 2), torch.full((1, 5, 1, 1, 1), 2.0)
    )
    assert output.flatten().tolist() == [2.0, 3.0, 5.5, 5.0, 0.0]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("side", [8, 7, 167])
def test_pixel_centres_and_edges_fall_as_in_exact_arithmetic(side, mode):
    # Every half pixel from -1.5 on, and the float32 on either side: results jump at these.
    steps = torch.arange(-2, 2 * side + 3) / (2 * side)
    steps = torch.cat([steps, steps.nextafter(steps + 1), steps.nextafter(steps - 1)])
    problem = make_problem([(side, side)], [1], batch=1, heads=1, queries=len(steps), mode=mode)
    problem.locations = torch.stack([steps, steps.roll(7)], dim=-1).view(1, -1, 1, 1, 2)
    for ours, exact in zip(problem.ours(), problem.exact(), strict=True):
        assert_close(ours.double(), exact, rtol=0, atol=1e-6 * float(exact.abs().max()))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 40])
def test_points_outside_the_map_add_exactly_zero(dtype, queries):
    problem = make_problem(dtype=dtype, queries=queries)
    problem.locations[..., 0] = torch.tensor([-0.2, 1.2, 1e30, -1e30, 3.0, *NOT_FINITE])
    for tensor in (problem.value, problem.weights, problem.grad_output):
        tensor.fill_(torch.nan)
    for result in problem.ours():
        assert (result == 0).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("bad", NOT_FINITE)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.usefixtures("_without_atomics")
def test_a_location_that_is_not_finite_counts_as_absent(mode, bad, axis):
    problem = make_problem(mode=mode)
    absent = problem.map(torch.clone)
    absent.weights[..., 2] = 0
    expected = absent.ours()
    expected[3][..., 2] = 0
    problem.locations[..., 2, axis] = bad
    assert_close(problem.ours(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [2, 60])
def test_nan_reaches_exactly_the_results_that_read_it(dtype, queries):
    problem = make_problem(dtype=dtype, point_dtype=torch.float32, queries=queries, channels=19)
    problem.value[:, [0, 20, 53], :, 18] = torch.nan
    ours, exact = problem.ours(), problem.exact()
    assert 0 < exact[0].isnan().sum() < exact[0][..., 18::19].numel()
    for actual, expected in zip(ours, exact, strict=True):
        assert torch.equal(actual.isnan(), expected.isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_is_widened_and_rounded_as_torch_does(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    # 1.5 makes ties, and the others overflow or land among the subnormals.
    weights = torch.tensor([1.0, 1.5, 1.001, 0.37, 300.0])
    output = gatherops.deform_attn(
        every.view(1, 1, 1, -1),
        [(1, 1)],
        torch.zeros(1, 5, 1, 1, 1, 2),
        weights.view(1, 5, 1, 1, 1),
        mode="discrete",
    )
    once = weights.double()[:, None] * every.double()
    by_float32 = once.float().to(dtype)
    # The reference rounds once, which can differ where float32 rounds onto a tie.
    exact_in_float32 = (once.float() == once) | once.isnan()
    assert_close(
        output[0][exact_in_float32], by_float32[exact_in_float32], rtol=0, atol=0, equal_nan=True
    )
    assert_close(output[0], by_float32, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("heads", "queries"), [(1, 900), (3, 300), (1, 70)])
@pytest.mark.usefixtures("_without_atomics")
def test_same_bits_at_any_thread_count(dtype, heads, queries):
    problem = make_problem(
        [(30, 41), (9, 8)], [5, 3], batch=1, heads=heads, queries=queries, channels=72, dtype=dtype
    )
    torch.set_num_threads(1)
    expected = problem.ours()
    for threads in (2, 3, 7):
        torch.set_num_threads(threads)
        assert_same_bits(problem.ours(), expected)


def test_every_thread_flushes_subnormals_if_the_caller_does(backend):
    if backend == "cuda":
        pytest.skip("the mode is the CPU's")
    value = torch.full((1, 64, 1, 64), 1e-39)
    locations, weights = torch.rand(1, 20000, 1, 1, 4, 2), torch.rand(1, 20000, 1, 1, 4)
    torch.set_num_threads(2)
    # This also starts the threads, which would otherwise inherit the mode.
    assert gatherops.deform_attn(value, [(8, 8)], locations, weights).all()
    torch.set_flush_denormal(True)
    flushed = gatherops.deform_attn(value, [(8, 8)], locations, weights)
    torch.set_flush_denormal(False)
    assert not flushed.any()


@pytest.mark.usefixtures("_without_atomics")
def test_same_bits_whatever_the_batch_mates_and_strides():
    problem = make_problem(batch=5, queries=50, channels=40)
    together = problem.ours()
    assert_same_bits(problem.map(lambda x: x[3:4]).ours(), [x[3:4] for x in together])
    for layout in LAYOUTS:
        assert_same_bits(problem.map(lambda x, to=layout: laid_out(x, to)).ours(), together)


@pytest.mark.usefixtures("_without_atomics")
def test_broadcast_inputs():
    problem = make_problem().map(lambda x: x[:1, ..., :1].expand(x.shape))
    assert_same_bits(problem.ours(), problem.map(torch.Tensor.contiguous).ours())


@pytest.mark.parametrize("wanted", list(itertools.product([False, True], repeat=3))[1:])
@pytest.mark.usefixtures("_without_atomics")
def test_each_subset_of_gradients(wanted):
    problem = make_problem()
    value, shapes, *points = problem.arguments()
    leaves = [x.clone().requires_grad_(on) for x, on in zip((value, *points), wanted, strict=True)]
    gatherops.deform_attn(leaves[0], shapes, *leaves[1:]).backward(problem.grad_output)
    for leaf, expected in zip(leaves, problem.ours()[1:], strict=True):
        if leaf.requires_grad:
            assert_same_bits([leaf.grad], [expected.view(leaf.shape)])


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 0},
        {"queries": 0},
        {"heads": 0},
        {"channels": 0},
        {"points": (0, 0)},
        {"shapes": [(0, 3), (2, 0)]},
    ],
    ids=str,
)
def test_empty_tensors(sizes):
    problem = make_problem(**sizes)
    like = (problem.grad_output, problem.value, problem.locations, problem.weights)
    assert_close(problem.ours(), [torch.zeros_like(x) for x in like], rtol=0, atol=0)


@pytest.mark.parametrize("table", [list, torch.IntTensor, torch.LongTensor])
@pytest.mark.usefixtures("_without_atomics")
def test_levels_may_lie_anywhere_in_value(table):
    problem = make_problem()
    first, second = problem.value.split([42, 12], dim=1)
    gap = torch.full_like(first[:, :5], torch.nan)
    value = torch.cat([second, gap, first, gap], dim=1).requires_grad_()
    output = gatherops.deform_attn(
        value, table(problem.shapes), *problem.arguments()[2:], level_start_index=table([17, 0])
    )
    output.backward(problem.grad_output)
    expected, grad_value = problem.ours()[:2]
    zeros = torch.zeros_like(gap)
    moved = torch.cat([grad_value[:, 42:], zeros, grad_value[:, :42], zeros], dim=1)
    assert_same_bits([output.detach(), value.grad], [expected, moved])


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.usefixtures("_without_atomics")
def test_offsets_past_32_bits(tmp_path, queries, axis):
    problem = make_problem([(4, 4)], [4], heads=2, queries=queries, dtype=torch.bfloat16)
    strides = list(problem.value.stride())
    strides[axis] = 2**32 // (problem.value.shape[axis] - 1) + 1
    # A sparse file: only the pages that are touched exist.
    huge = torch.from_file(str(tmp_path / "huge"), True, 2**32 + 4096, dtype=torch.bfloat16)
    spread = huge.as_strided(problem.value.shape, strides).copy_(problem.value)
    assert_same_bits(replace(problem, value=spread).ours(), problem.ours())
