"""Kernel maps, convolution and pooling against oracles."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gatherops import sparse
from helpers import LAYOUTS, assert_accurate, assert_same_bits, laid_out
from sparse_oracle import (
    Geometry,
    dense_conv,
    geometries,
    listed_pairs,
    pair_conv,
    random_coords,
    with_gradients,
)

DTYPES = st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16])
CHANNELS = st.sampled_from([1, 3, 4, 5, 16, 17, 40, 70])


def pair_list(kmap):
    return sorted(zip(*(column.tolist() for column in kmap.pairs()), strict=True))


def check_against(oracle, function, inputs, grad_output):
    actual = with_gradients(function, inputs, grad_output)
    exact = with_gradients(oracle, inputs, grad_output, torch.float64)
    plain = with_gradients(oracle, inputs, grad_output, torch.float32)
    for ours, *expected in zip(actual, exact, plain, strict=True):
        assert (ours.dtype, ours.shape) == (inputs[0].dtype, expected[0].shape)
        if ours.numel():
            assert_accurate(ours, *expected)


@given(geometries(axes=(1, 2, 3, 4), repeats=True))
def test_a_map_holds_exactly_the_pairs_of_the_definition(backend, geometry):
    kmap = geometry.map()
    outputs, pairs = listed_pairs(geometry, kmap.out_shape)
    assert kmap.out_coords.dtype == geometry.coords.dtype
    assert kmap.out_coords.tolist() == outputs
    assert pair_list(kmap) == pairs
    assert (kmap.num_in, kmap.num_out) == (len(geometry.coords), len(outputs))
    assert kmap.num_pairs == len(pairs)

    back = kmap.inverse()
    assert torch.equal(back.out_coords, geometry.coords)
    assert back.out_shape == geometry.shape
    assert pair_list(back) == sorted((out, row, tap) for row, out, tap in pairs)


@settings(max_examples=40)
@given(geometries(), CHANNELS, CHANNELS, DTYPES, st.sampled_from(LAYOUTS))
def test_conv_and_its_gradients_equal_the_dense_ones(backend, geometry, cin, cout, dtype, layout):
    kmap = geometry.map()
    shapes = (kmap.num_in, cin), (*geometry.kernel_size, cin, cout), (cout,), (kmap.num_out, cout)
    *inputs, grad_output = (laid_out(torch.randn(shape).to(dtype), layout) for shape in shapes)

    def oracle(*tensors):
        dense = dense_conv(geometry, *tensors)
        assert dense.shape[1:-1] == kmap.out_shape
        return dense[tuple(kmap.out_coords.long().T)]

    check_against(oracle, lambda x, w, b: sparse.conv(x, w, kmap, b), inputs, grad_output)


@settings(max_examples=25)
@given(geometries(axes=(1, 3, 4), repeats=True), st.booleans(), CHANNELS, DTYPES)
def test_conv_with_repeats_and_its_inverse_follow_the_pairs(backend, geometry, back, cin, dtype):
    kmap = geometry.map().inverse() if back else geometry.map()
    shapes = (kmap.num_in, cin), (*geometry.kernel_size, cin, 5), (kmap.num_out, 5)
    *inputs, grad_output = (torch.randn(shape).to(dtype) for shape in shapes)
    check_against(
        lambda x, w: pair_conv(x, w, kmap.pairs(), kmap.num_out),
        lambda x, w: sparse.conv(x, w, kmap),
        inputs,
        grad_output,
    )


@pytest.mark.parametrize("pairs", [0, 50, 3000])
def test_from_pairs_takes_any_order_and_sums_repeats(backend, pairs):
    lists = [torch.randint(limit, (2 * pairs,))[::2] for limit in (7, 11, 6)]
    lists[1] = lists[1].int()
    kmap = sparse.KernelMap.from_pairs(*lists, num_in=7, num_out=12, kernel_size=(2, 3))
    assert (kmap.out_coords, kmap.out_shape, kmap.num_pairs) == (None, None, pairs)
    check_against(
        lambda x, w: pair_conv(x, w, lists, 12),
        lambda x, w: sparse.conv(x, w, kmap),
        [torch.randn(7, 9), torch.randn(2, 3, 9, 20)],
        torch.randn(12, 20),
    )


@settings(max_examples=30)
@given(geometries(repeats=True), st.sampled_from([1, 5, 19]), DTYPES, st.booleans())
def test_pooling_reads_the_inputs_present(backend, geometry, channels, dtype, maximum):
    kmap = geometry.map()
    ins, outs, taps = kmap.pairs()
    table = torch.full((kmap.num_out, torch.Size(geometry.kernel_size).numel()), -1)
    table[outs, taps] = ins

    def oracle(features):
        filler = features.new_full((1, channels), -torch.inf if maximum else 0)
        windows = torch.cat([features, filler])[table]
        if maximum:  # argmax gives the first of equals.
            return windows.gather(1, windows.argmax(1, keepdim=True)).squeeze(1)
        return windows.sum(1) / (table >= 0).sum(1, keepdim=True)

    pool = sparse.max_pool if maximum else sparse.avg_pool
    negative_with_ties = -torch.randint(1, 4, (kmap.num_in, channels)).to(dtype)
    grad_output = torch.randn(kmap.num_out, channels).to(dtype)
    check_against(oracle, lambda x: pool(x, kmap), [negative_with_ties], grad_output)


def test_a_row_without_inputs_is_zero_and_a_repeated_pair_wins_once(backend):
    zeros = torch.zeros(2, dtype=torch.int64)
    kmap = sparse.KernelMap.from_pairs(zeros, zeros, zeros, num_in=1, num_out=2, kernel_size=1)
    for pool in (sparse.max_pool, sparse.avg_pool):
        output, gradient = with_gradients(
            lambda x, pool=pool: pool(x, kmap), [torch.tensor([[-3.0]])], torch.ones(2, 1)
        )
        assert (output.tolist(), gradient.tolist()) == ([[-3], [0]], [[1]])


def test_a_nan_reaches_only_the_results_that_read_it(backend):
    coords = torch.tensor([[0, 0], [0, 1], [0, 2], [0, 7]])
    kmap = sparse.kernel_map(coords, [8], 3, submanifold=True)
    features = torch.tensor([[1.0], [torch.nan], [5.0], [1.0]])
    conv = sparse.conv(features, torch.ones(3, 1, 1), kmap)
    for result in (conv, sparse.max_pool(features, kmap), sparse.avg_pool(features, kmap)):
        assert result.isnan().flatten().tolist() == [True, True, True, False]


def test_inputs_that_no_window_holds_give_an_empty_output(backend):
    kmap = sparse.kernel_map(torch.tensor([[0, 1, 1], [1, 3, 0]]), (4, 4), 1, stride=2)
    assert kmap.out_coords.shape == (0, 3)
    inputs = [torch.randn(2, 3), torch.randn(1, 1, 3, 4), torch.randn(4)]
    output, *gradients = with_gradients(
        lambda x, w, b: sparse.conv(x, w, kmap, b), inputs, torch.ones(0, 4)
    )
    assert output.shape == (0, 4)
    assert_close(gradients, list(map(torch.zeros_like, inputs)))


@pytest.mark.parametrize("options", [{"submanifold": True}, {"stride": 2}, {"transposed": True}])
@pytest.mark.parametrize(("side", "shift"), [(100_000, 99_990), (2**40, 2**39)])
def test_a_huge_grid_gives_the_pairs_of_a_small_one(backend, options, side, shift):
    near = random_coords(60, (5, 5, 5), dtype=torch.int64) + torch.tensor([0, 2, 2, 2])
    far = near + torch.tensor([5000, shift, shift, shift])
    small = sparse.kernel_map(near, (10,) * 3, 3, **options)
    assert pair_list(sparse.kernel_map(far, (side,) * 3, 3, **options)) == pair_list(small)


def test_sites_at_opposite_corners_of_a_huge_grid_are_not_neighbours(backend):
    last = 99_999
    coords = torch.tensor([[0, 0, 0, last], [0, 0, 1, 0], [0, last, last, last], [1, 0, 0, 0]])
    assert sparse.kernel_map(coords, (100_000,) * 3, 3, submanifold=True).num_pairs == 4


@pytest.mark.parametrize("options", [{"submanifold": True}, {"stride": (2, 2, 2)}])
def test_many_rows_give_the_same_bits_at_any_thread_count(backend, options):
    geometry = Geometry(random_coords(9000, (20, 30, 30), repeats=True), (20, 30, 30), (3,) * 3)
    geometry.options = options
    inputs = [torch.randn(9000, 6), torch.randn(3, 3, 3, 6, 9), torch.randn(9)]
    grad_output = torch.randn(geometry.map().num_out, 9)
    runs = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        kmap = geometry.map()
        runs.append(
            with_gradients(lambda x, w, b, m=kmap: sparse.conv(x, w, m, b), inputs, grad_output)
        )
    assert_same_bits(runs[0], runs[1])
    assert_same_bits(runs[0], runs[2])
    check_against(
        lambda x, w, b: pair_conv(x, w, kmap.pairs(), kmap.num_out) + b,
        lambda x, w, b: sparse.conv(x, w, kmap, b),
        inputs,
        grad_output,
    )


def test_a_samples_bits_depend_on_neither_batch_mates_nor_row_order(backend):
    coords = random_coords(600, (8, 8, 8))
    features, weight = torch.randn(600, 20), torch.randn(3, 3, 3, 20, 24)

    def run(rows):
        kmap = sparse.kernel_map(coords[rows], (8, 8, 8), 3, submanifold=True)
        return sparse.conv(features[rows], weight, kmap)

    own = (coords[:, 0] == 1).nonzero().flatten().flip(0)
    assert_same_bits([run(torch.arange(600))[own]], [run(own)])


@pytest.mark.parametrize(("taps", "stride"), [(33, 1), (50, 3)])
def test_a_long_kernels_outputs(backend, taps, stride):
    cells = [taps, taps + 5, 3 * taps]
    coords = torch.tensor([[0, cell] for cell in cells])
    kmap = sparse.kernel_map(coords, (5 * taps,), taps, stride=stride)
    reached = [at // stride for x in cells for at in range(x - taps + 1, x + 1) if at % stride == 0]
    assert kmap.out_coords[:, 1].tolist() == sorted(set(reached))
    assert kmap.num_pairs == len(reached)
