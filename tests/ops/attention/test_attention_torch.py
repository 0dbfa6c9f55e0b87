"""Attention as a citizen of PyTorch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gatherops
from attention_oracle import make_batch
from helpers import assert_same_bits, counted_ops, needs_torch, sweep

OPS = torch.ops.gatherops


def dense_inputs(queries=5, keys=9):
    batch = make_batch([(queries, keys)] * 2)
    return [torch.stack(x) for x in (batch.q, batch.k, batch.v)]


def test_opcheck():
    q, k, v = dense_inputs()
    inputs = (q, k, v, *[None] * 7, torch.randn(6), True, 4, None, None, None, 3.0, True)
    torch.library.opcheck(OPS.attention.default, inputs)
    torch.library.opcheck(OPS.attention_into.default, (torch.empty_like(q), *inputs))
    trained = (q.clone().requires_grad_(), *inputs[1:], 0.2, torch.tensor([7]))
    torch.library.opcheck(OPS.attention.default, trained)
    torch.library.opcheck(OPS.merge_attention.default, (q, q[..., 0], -q, q[..., 1]))
    new = torch.randn(2, 2, 24)
    torch.library.opcheck(OPS.write_kv_cache.default, (new, -new, k, v, torch.tensor([3, 11])))


def test_a_decode_step_compiles_whole():
    torch.compiler.reset()
    table = gatherops.rope_table(64, 24)

    def step(qkv, k_cache, v_cache, block_table, lengths):
        q, k, v = qkv.split([6, 2, 2], dim=1)
        gatherops.rope_(q, k, lengths, table)
        slots = block_table.gather(1, lengths[:, None] // 4)[:, 0] * 4 + lengths % 4
        gatherops.write_kv_cache(k, v, k_cache, v_cache, slots)
        return gatherops.paged_attention(
            q, k_cache, v_cache, block_table, lengths + 1, causal=True, window=(7, None), scale=0.2
        )

    *caches, block_table, lengths = make_batch([(1, 10), (1, 19)]).pages(4)
    eager = [torch.randn(2, 10, 24), *caches]
    compiled = [x.clone() for x in eager]
    expected = step(*eager, block_table, lengths)
    assert_close(torch.compile(step, fullgraph=True)(*compiled, block_table, lengths), expected)
    assert_close(compiled, eager, equal_nan=True)


def test_compiles_once_for_every_length():
    torch.compiler.reset()

    def layer(q, k, v):
        return gatherops.attention(q, k, v, causal=True, q_offset=k.shape[1] - 8, return_lse=True)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for step, inputs in enumerate([dense_inputs(5, 9), dense_inputs(7, 13)]):
        with torch._dynamo.config.patch(error_on_recompile=step > 0):
            assert_same_bits(compiled(*inputs), layer(*inputs))


class Layer(torch.nn.Module):
    def __init__(self, dropout_p):
        super().__init__()
        self.sinks, self.dropout_p = torch.nn.Parameter(torch.linspace(-1, 1, 6)), dropout_p

    def forward(self, q, k, v):
        options = {"causal": True, "return_lse": True, "dropout_p": self.dropout_p}
        first = gatherops.attention(q, k[:, :4], v[:, :4], sinks=self.sinks, **options)
        out, lse = gatherops.merge_attention(
            *first, *gatherops.attention(q, k[:, 4:], v[:, 4:], **options)
        )
        return out.square().sum() + lse.sum()


ROUTES = {
    "compiled": lambda layer, _: torch.compile(
        layer, fullgraph=True, dynamic=True, backend="aot_eager"
    ),
    "exported": lambda layer, inputs: torch.export.export(layer, tuple(inputs)).module(),
    "checkpointed": lambda layer, _: partial(checkpoint, layer, use_reentrant=False),
}


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
@pytest.mark.parametrize("route", [*ROUTES, "func"])
def test_every_route_trains_alike(route, dropout_p):
    torch.compiler.reset()
    layer, inputs = Layer(dropout_p), [x.requires_grad_() for x in dense_inputs()]
    routed = ROUTES[route](layer, inputs) if route in ROUTES else None
    torch.manual_seed(1)
    expected = torch.autograd.grad(layer(*inputs), [*inputs, layer.sinks])
    torch.manual_seed(1)
    if routed is None:
        assert_same_bits(torch.func.grad(layer, (0, 1, 2))(*inputs), expected[:3])
    else:
        assert_close(torch.autograd.grad(routed(*inputs), [*inputs, layer.sinks]), expected)


def test_training_under_autocast():
    q, k, v = (x.requires_grad_() for x in dense_inputs())
    expected = gatherops.attention(q.bfloat16(), k.bfloat16(), v.bfloat16())
    with torch.autocast("cpu"):
        out = gatherops.attention(q, k, v.bfloat16())
    assert_same_bits(*(torch.autograd.grad(x.sum(), (q, k, v)) for x in (out, expected)))


def test_what_has_no_gradient_raises():
    q, k, v = dense_inputs()
    for name, size in (("mask", 9), ("alibi_slopes", 6)):
        out = gatherops.attention(q, k, v, **{name: torch.ones(size, requires_grad=True)})
        with pytest.raises(RuntimeError, match=f"{name} must not require a gradient"):
            out.sum().backward()
    tables = torch.tensor([[0], [1]]), torch.tensor([9, 9])
    out = gatherops.paged_attention(q.requires_grad_()[:, 0], k, v, *tables, causal=True)
    with pytest.raises(RuntimeError, match="paged_attention: there is no backward pass"):
        out.sum().backward()
    (gradient,) = torch.autograd.grad(gatherops.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention: a double backward"):
        gradient.sum().backward()
    with pytest.raises(RuntimeError, match="writing in place has no gradient"):
        gatherops.attention(q, k, v, out=torch.empty_like(q))


def test_out_may_be_a_slice_and_autograd_sees_the_write():
    q, k, v = dense_inputs()
    wide = torch.zeros(2, 5, 6, 30)
    out, version = wide[..., 3:27], wide._version
    assert gatherops.attention(q, k, v, out=out) is out
    assert torch.equal(wide, torch.nn.functional.pad(gatherops.attention(q, k, v), (3, 3)))
    assert wide._version > version


def test_autocast_follows_the_values():
    q, k, v = dense_inputs()
    with torch.autocast("cpu"):
        out = gatherops.attention(q, k, v.bfloat16())
    assert_same_bits([out], [gatherops.attention(q.bfloat16(), k.bfloat16(), v.bfloat16())])


def test_strided_input_is_not_copied():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in dense_inputs())
    with counted_ops() as counts:
        gatherops.attention(q, k, v, mask=torch.ones(9, dtype=torch.bool))
    assert (counts["gatherops::attention"], counts["aten::copy_"]) == (1, 0)


def test_calls_from_several_threads():
    batches = [make_batch([(1, 1500), (60, 60)], seed=seed) for seed in range(4)]
    expected = [batch.packed() for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        for results, wanted in zip(
            pool.map(lambda b: b.packed(), batches * 10), expected * 10, strict=True
        ):
            assert_same_bits(results, wanted)


@pytest.mark.parametrize("precision", ["strict", "fast"])
@pytest.mark.parametrize(
    "context",
    [contextlib.nullcontext, torch.autograd.profiler.profile, lambda: torch.autocast("cpu")],
    ids=["plain", "profiled", "autocast"],
)
def test_out_follows_the_same_rules_in_every_mode(context, precision):
    q, k, v = (torch.randn(1, 4, 2, 8) for _ in "qkv")
    expected = gatherops.attention(q, k, v, precision=precision)
    with context():
        assert gatherops.attention(q, k, v, out=q * 0, precision=precision).equal(expected)
        with pytest.raises(ValueError, match="overlap"):
            gatherops.attention(q, k, v, out=k, precision=precision)
        with pytest.raises(TypeError, match="dtype"):
            gatherops.attention(q, k, v.bfloat16(), out=v.bfloat16(), precision=precision)


@needs_torch("2.10", "its compiler does not keep the generator's state for a checkpoint")
@pytest.mark.parametrize("budget", [0, 0.5, 1])
@pytest.mark.parametrize("compiler", sweep(["aot_eager", "inductor"], quick=["aot_eager"]))
def test_a_memory_budget_does_not_change_what_the_backward_pass_drops(compiler, budget):
    def twice(q, k, v):
        return torch.stack([gatherops.attention(q, k, v, dropout_p=0.5) for _ in range(2)])

    q, k, upstream = torch.randn(3, 1, 16, 1, 16)
    # With one-hot values, the output is the kept weights.
    v = torch.eye(16).view(1, 16, 1, 16).requires_grad_()
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        weights = torch.compile(twice, backend=compiler, fullgraph=True)(q, k, v)
        weights.sum(0).backward(upstream)
    assert not weights[0].equal(weights[1])
    torch.testing.assert_close(v.grad[0, :, 0], weights.sum(0)[0, :, 0].T @ upstream[0, :, 0])
