"""Compiled calls that write in place must change the very bytes that eager ones do."""

import pytest
import torch
from torch.testing import assert_close

import gatherops
from gatherops.compat import _flash_attn, vllm
from helpers import NEW_TORCH

TABLE = gatherops.rope_table(9, 8)
ROWS = torch.randn(2, 3, 2, 8, generator=torch.Generator().manual_seed(0))
SLOTS = torch.tensor([17, -1, 2])
BLOCKS = torch.tensor([[3, 0]])


def write(a, b):
    gatherops.write_kv_cache(*ROWS, a, b, SLOTS)


def rotate(a, b):
    gatherops.rope_(a, b, torch.arange(4) + 1, TABLE)


def rotate_as_vllm(a, b):
    vllm.rotary_embedding(torch.arange(4), a[1].flatten(1), b[2], 8, TABLE, True)


def attend(a, b):
    return gatherops.attention(b, b, b, causal=True, out=a, return_lse=True)[1]


def append(a, b):
    q, k, v = ROWS[:1], ROWS[:1], ROWS[1:]
    return _flash_attn.flash_attn_with_kvcache(q, a, b, k, v, cache_seqlens=2, block_table=BLOCKS)


# Each gives two `[5, 4, 2, 8]` views of a `[4, 2, 5, 4, 4, 8]` pool.
VIEWS = {
    "select": lambda pool, i: (pool[i, 0, :, :, :2], pool[i, 1, :, :, 2:]),
    "slice": lambda pool, i: pool.view(-1, 4, 2, 8)[5 * i : 5 * i + 10].split(5),
    "slice of a slice": lambda pool, i: pool.view(-1, 4, 4, 8)[i + 1 : i + 6].split(2, dim=2),
}
CALLS = [write, rotate, rotate_as_vllm, attend, append]


def assert_writes_alike(function, arguments_of, **options):
    torch.compiler.reset()
    compiled = torch.compile(function, **options)
    for index in range(4):
        ours = torch.randn(2, 4, 2, 5, 4, 4, 8)
        eager = ours.clone()
        # The pool itself starts inside its storage.
        results = compiled(*arguments_of(ours[1], index)), function(*arguments_of(eager[1], index))
        assert_close(ours, eager)
        assert_close(*results)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_views_made_inside_the_graph(call, view, compiler):
    def function(pool, index):
        return call(*VIEWS[view](pool, index))

    assert_writes_alike(function, lambda *given: given, backend=compiler)


@pytest.mark.slow
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_views_given_as_arguments(call, view, dynamic):
    assert_writes_alike(call, VIEWS[view], dynamic=dynamic)


def test_inductor_writes_the_layer_that_is_asked_for():
    def step(pool, layer):
        a, b = pool[layer, :, :, :, :2]
        write(a, b)
        rotate(a, b)
        return attend(a, b) + a.sum()

    assert_writes_alike(step, lambda *given: given, fullgraph=NEW_TORCH)


def test_inductor_keeps_both_writes_to_one_temporary():
    def function(pool, layer):
        pool = pool.sin()
        rotate(*VIEWS["select"](pool, layer))
        return pool + 1

    assert_writes_alike(function, lambda *given: given, fullgraph=NEW_TORCH)


@pytest.mark.slow
@pytest.mark.parametrize("call", [write, rotate, attend])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "how", ["a layer in a tensor", "a temporary", "a pool of its own", "dynamic"]
)
def test_other_ways_to_a_view(call, mode, how):
    def function(pool, index):
        if how == "a layer in a tensor":
            index = index.item()
            torch._check(index >= 0)
            torch._check(index < 4)
        if how == "a temporary":
            pool = pool.transpose(0, 1).sin().transpose(0, 1)
        return call(*VIEWS["select"](pool, index)), pool + 1

    def arguments(pool, index):
        own = pool.clone() if how in ("a pool of its own", "dynamic") else pool
        return own, torch.tensor(index) if how == "a layer in a tensor" else index

    with mode():
        assert_writes_alike(
            function, arguments, fullgraph=NEW_TORCH, dynamic=how == "dynamic" or None
        )


def test_a_layer_of_a_pool_is_written_without_a_copy_of_the_pool(monkeypatch):
    addresses, kernel = [], gatherops._C.run

    def spy(op_def, args):
        addresses.append(args.tokens.k_cache.data_ptr())
        kernel(op_def, args)

    monkeypatch.setattr(gatherops._C, "run", spy)
    torch.compiler.reset()
    compiled = torch.compile(lambda pool, i: write(pool[i, 0], pool[i, 1]), fullgraph=NEW_TORCH)
    pool = torch.zeros(4, 2, 5, 4, 2, 8)
    for layer in range(4):
        compiled(pool, layer)
    assert addresses == [layer.data_ptr() for layer in pool]


def test_inductor_follows_interleaved_arguments_to_each_layer():
    assert_writes_alike(write, VIEWS["slice of a slice"], dynamic=False, fullgraph=NEW_TORCH)


def test_a_graph_for_views_of_one_buffer_does_not_serve_views_of_two():
    def views(pool, index):
        return pool[0, 0, :, :, :2], (pool.clone() if index else pool)[0, 0, :, :, 2:]

    def function(a, b):
        write(a, b)
        return b.clone()

    assert_writes_alike(function, views, dynamic=False, backend="aot_eager")


def test_layers_that_lie_apart_share_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(write, backend="aot_eager", fullgraph=NEW_TORCH)
    pool = torch.zeros(4, 2, 5, 4, 2, 8)
    compiled(*pool[0])
    with torch.compiler.set_stance("fail_on_recompile"):
        for layer in pool[1:]:
            compiled(*layer)
    assert pool[0].any()
    assert torch.equal(pool, pool[:1].expand_as(pool))


def test_inductor_keeps_the_halves_of_one_buffer_apart():
    def halves(pool, index):
        return pool.view(-1, 2, 5, 4, 2, 8)[index].unbind()

    assert_writes_alike(write, halves, dynamic=True, fullgraph=NEW_TORCH)


@pytest.mark.parametrize(
    ("slots", "error"),
    [([-1, -1, -1], None), ([0, -5, 19], None), ([1, 1, 2], "repeat"), ([0, 1, 20], "below")],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_slots_of_a_view_are_skipped_and_refused_as_in_eager(slots, error, dynamic):
    def store(pool, slots):
        gatherops.write_kv_cache(*ROWS, pool[1], pool[2], slots)

    torch.compiler.reset()
    compiled = torch.compile(store, backend="aot_eager", fullgraph=NEW_TORCH, dynamic=dynamic)
    pool, slots = torch.randn(2, 3, 5, 4, 2, 8)[1], torch.tensor(slots)
    expected = pool.clone()
    if error is None:
        store(expected, slots)
        compiled(pool, slots)
    else:
        with pytest.raises(ValueError, match=error):
            compiled(pool, slots)
    assert torch.equal(pool, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda pool: gatherops.write_kv_cache(*ROWS[..., :1], pool[1], pool[2], SLOTS),
        lambda pool: gatherops.attention(ROWS[:1, :1], ROWS[:1], ROWS[:1], out=pool[1]),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_to_a_view_does_not_broadcast(call, dynamic):
    torch.compiler.reset()
    with pytest.raises(Exception, match="must have shape"):
        torch.compile(call, backend="aot_eager", dynamic=dynamic)(torch.zeros(2, 3, 5, 4, 2, 8)[1])
