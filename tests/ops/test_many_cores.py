"""What does not depend on timing, at thread counts that the machine need not have."""

from functools import partial

import pytest
import torch

import gatherops
from gatherops import _C, sparse
from gatherops.__main__ import main
from gatherops._ops.sparse.conv import conv_gradients

GRID = (20, 100, 100)


def training(function, inputs):
    leaves = [x.requires_grad_() for x in inputs]
    incoming = torch.randn_like(function(*leaves))

    def call():
        output = function(*leaves)
        return [output, *torch.autograd.grad(output, leaves, incoming)]

    return call, [*inputs, incoming]


def encoder(channels):
    levels = ((40, 50), (20, 25), (10, 13), (5, 7))
    pixels = sum(height * width for height, width in levels)
    value, weights = torch.randn(1, pixels, 8, channels), torch.rand(1, pixels, 8, 4, 4)
    locations = 1.2 * torch.rand(*weights.shape, 2) - 0.1
    return training(
        lambda value, *points: gatherops.deform_attn(value, levels, *points),
        [value, locations, weights],
    )


def attention(tokens, heads, kv_heads, **options):
    inputs = [torch.randn(1, tokens, count, 32) for count in (heads, kv_heads, kv_heads)]
    return training(partial(gatherops.attention, causal=True, **options), inputs)


def sites(count):
    cells = torch.randperm(torch.Size(GRID).numel())[:count]
    return torch.stack(torch.unravel_index(cells, (1, *GRID)), 1).int()


def layer(gradients):
    kmap = sparse.kernel_map(sites(10_000) // 2, GRID, 3, submanifold=True)
    x, weight = torch.randn(kmap.num_in, 128), torch.randn(3, 3, 3, 128, 128)
    if not gradients:
        return lambda: [sparse.conv(x, weight, kmap)], [x, weight]
    return lambda: conv_gradients(x, (True, True, False), x, weight, kmap)[:2], [x, x, weight]


def kernel_map(**options):
    coords = sites(70_000)
    return lambda: sparse.kernel_map(coords, GRID, 3, **options).pairs(), [coords]


# What makes the call, and the most regions that it may start.
CASES = {
    "bordered encoder": (partial(encoder, 32), 5),
    "general encoder": (partial(encoder, 24), 5),
    "attention": (partial(attention, 1024, 8, 2), 25),
    "attention in a window": (partial(attention, 20_000, 1, 1, window=(64, 0)), 60),
    "conv": (partial(layer, False), 3),
    "conv gradients": (partial(layer, True), 5),
    "submanifold map": (partial(kernel_map, submanifold=True), 8),
    "strided map": (partial(kernel_map, stride=2, padding=1), 15),
}


@pytest.mark.parametrize("name", CASES)
def test_many_threads_get_tasks_and_give_the_same_bits_in_bounded_memory(name):
    build, most_regions = CASES[name]
    call, inputs = build()
    expected, regions, _, _ = _C.simulate(call, 1)
    assert not regions
    tensor_bytes = sum(x.nbytes for x in (*inputs, *expected))
    for threads in (7, 15, 16, 63, 64):
        results, regions, _, scratch = _C.simulate(call, threads)
        assert all(map(torch.equal, results, expected))
        assert len(regions) <= most_regions
        assert max(tasks for _, _, tasks, *_ in regions) >= threads
        assert 0 < scratch <= 2 * tensor_bytes + 2e6 * threads


def test_threads_share_the_copies_of_an_encoders_heads():
    (call, (value, *_)), threads = encoder(32), 64
    assert _C.simulate(call, threads)[3] < 1.5 * value.nbytes + 100_000 * threads


def test_bench_simulates(capsys):
    assert main(["bench", "d-fine/forward", "--simulate", "16", "--regions", "--rounds", "1"]) == 0
    printed = capsys.readouterr().out
    assert "upper bounds" in printed
    assert "forward.cc:" in printed


@pytest.mark.parametrize("arguments", [["--regions"], ["--simulate", "4", "--threads", "2"]])
def test_bench_refuses_options_that_a_simulation_would_ignore(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert "must" in capsys.readouterr().err
