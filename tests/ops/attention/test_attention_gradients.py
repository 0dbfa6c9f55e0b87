"""Attention's gradients and dropout, on every back end."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from test_attention_results import DTYPES, arrangements, batches
from torch.testing import assert_close

import gatherops
import gpu_mirror
from attention_oracle import formula, make_batch, offsets
from helpers import assert_accurate, assert_same_bits

pytestmark = pytest.mark.usefixtures("backend")


def gradients(batch, call, dtype=None):
    """Of a seeded loss on the output and the LSE, for q, k, v and any sinks."""

    def leaf(x):
        return x.detach().to(dtype or x.dtype).requires_grad_()

    packed = [leaf(torch.cat(x)) for x in (batch.q, batch.k, batch.v)]
    sinks = {"sinks": leaf(batch.options["sinks"])} if "sinks" in batch.options else {}
    q, k, v = (
        x.split([len(part) for part in parts])
        for x, parts in zip(packed, (batch.q, batch.k, batch.v), strict=True)
    )
    out, lse = call(replace(batch, q=q, k=k, v=v).with_options(**sinks))
    random = torch.Generator().manual_seed(1)
    incoming = [
        torch.randn(x.shape, generator=random).to(batch.q[0].dtype).to(x.dtype) for x in (out, lse)
    ]
    return torch.autograd.grad((out, lse), [*packed, *sinks.values()], incoming)


def assert_accurate_gradients(batch, call):
    exact, plain = (
        gradients(batch, lambda b, dtype=dtype: b.expected(dtype), dtype)
        for dtype in (torch.float64, torch.float32)
    )
    for ours, wanted, rough in zip(gradients(batch, call), exact, plain, strict=True):
        if gpu_mirror.active and ours.dtype != torch.float32:  # Tensor cores round three times.
            bound = 2 * torch.finfo(ours.dtype).eps * max(float(wanted.abs().max()), 1)
            assert_close(ours.double(), wanted, rtol=0, atol=bound)
        elif ours.dim() == 1:  # Too few sinks for the formula's largest error to mean much.
            assert_close(ours, wanted.to(ours.dtype), rtol=torch.finfo(ours.dtype).eps, atol=2e-5)
        else:
            assert_accurate(ours, wanted, rough)


@settings(max_examples=25)
@given(batches(uniform=True), arrangements)
def test_dense_gradients_match_the_oracle(batch, arrange):
    assert_accurate_gradients(batch, lambda b: b.dense(arrange))


@settings(max_examples=25)
@given(batches(uniform=False), arrangements)
def test_packed_gradients_match_the_oracle(batch, arrange):
    assert_accurate_gradients(batch, lambda b: b.packed(arrange))


@pytest.mark.parametrize("dtype", DTYPES)
def test_wide_heads_of_two_sizes(dtype):
    batch = make_batch([(70, 110)], heads=4, channels=192, value_channels=128, dtype=dtype)
    assert_accurate_gradients(batch.with_options(causal=True), lambda b: b.dense())


def test_rows_that_are_cut_into_parts_give_the_same_bits_on_any_thread_count():
    batch = make_batch([(400, 400)], heads=4, kv_heads=1, channels=8)
    batch = batch.with_options(causal=True, window=(150, None), sinks=torch.arange(4.0))
    assert_accurate_gradients(batch, lambda b: b.dense())
    results = []
    for threads in (1, 5):
        torch.set_num_threads(threads)
        results.append(gradients(batch, lambda b: b.dense()))
    assert_same_bits(*results)


def test_a_row_masked_by_the_lowest_number_has_even_weights():
    """Its LSE is that number, and no longer says how many keys there were."""
    q, k, v = torch.randn(3, 1, 6, 1, 8)
    mask = torch.full((6, 6), torch.finfo(torch.float32).min)
    gatherops.attention(q, k, v.requires_grad_(), mask=mask).sum().backward()
    assert_close(v.grad, torch.ones_like(v))


def test_keys_outside_every_sequence_get_zeros():
    q, k, v = (torch.randn(n, 2, 8, requires_grad=True) for n in (3, 9, 9))
    gatherops.varlen_attention(q, k, v, torch.tensor([0, 3]), torch.tensor([2, 6])).sum().backward()
    for gradient in (k.grad, v.grad):
        assert gradient.flatten(1).any(1).tolist() == [2 <= key < 6 for key in range(9)]


@pytest.mark.parametrize("spoilt", range(4))
def test_a_nan_reaches_the_gradients(spoilt):
    *inputs, incoming = tensors = list(torch.randn(4, 1, 5, 1, 4))
    tensors[spoilt][0, 2, 0, 1] = torch.nan
    inputs = [x.clone().requires_grad_() for x in inputs]
    grad_q, grad_k, _ = torch.autograd.grad(gatherops.attention(*inputs), inputs, incoming)
    assert grad_q[0, 2].isnan().all()
    assert grad_k.isnan().all()


@pytest.mark.parametrize("empty", ["B", "Sq", "Sk", "H", "D", "Dv"])
def test_empty_tensors(empty):
    n = {"B": 2, "Sq": 3, "Sk": 4, "H": 2, "D": 5, "Dv": 6} | {empty: 0}
    shapes = [(n["Sq"], n["H"], n["D"]), (n["Sk"], 1, n["D"]), (n["Sk"], 1, n["Dv"])]
    inputs = [torch.randn(n["B"], *shape, requires_grad=True) for shape in shapes]
    q, k, v = (x.transpose(1, 2) for x in inputs)
    expected = torch.autograd.grad(((q @ k.mT).softmax(-1) @ v).sum(), inputs)
    assert_close(torch.autograd.grad(gatherops.attention(*inputs, scale=1).sum(), inputs), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_merged_halves_have_the_gradients_of_the_whole(dtype):
    def in_halves(batch):
        (q,), (k,), (v,) = ([x[0][None]] for x in (batch.q, batch.k, batch.v))
        halves = (
            gatherops.attention(
                q, k[:, i : i + 9], v[:, i : i + 9], causal=True, q_offset=-i, return_lse=True
            )
            for i in (0, 9)
        )
        return [x[0] for x in gatherops.merge_attention(*next(halves), *next(halves))]

    batch = make_batch([(18, 18)], dtype=dtype).with_options(causal=True)
    exact = gradients(batch, lambda b: b.expected(), torch.float64)
    for ours, wanted in zip(gradients(batch, in_halves), exact, strict=True):
        bound = 8 * torch.finfo(dtype).eps * float(wanted.abs().max())
        assert_close(ours.double(), wanted, rtol=0, atol=bound)


def test_merge_passes_gradcheck():
    out, lse = torch.randn(2, 3, 5, dtype=torch.float64), torch.randn(2, 3, dtype=torch.float64)
    inputs = [x.clone().requires_grad_() for x in (out[0], lse[0], out[1], lse[1])]
    assert torch.autograd.gradcheck(gatherops.merge_attention, inputs)


def kept_weights(seed, batch, queries, heads, keys, p):
    """`[B, Sq, H, Sk]`. With one-hot values, the output is the weights."""
    q, one_hot = torch.zeros(batch, queries, heads, 1), torch.eye(keys)[None, :, None]
    torch.manual_seed(seed)
    v = one_hot.expand(batch, keys, 1, keys)
    return gatherops.attention(q, v[..., :1], v, dropout_p=p) != 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("queries", [1, 70])
def test_dropout_drops_the_same_weights_in_both_passes(queries, dtype):
    kept = kept_weights(5, 4, queries, 6, 100, 0.3)
    batch = make_batch([(queries, 100)] * 4, dtype=dtype).with_options(causal=True, softcap=3.0)

    class WithDropout(type(batch)):
        def expected(self, dtype=torch.float64):
            results = [
                formula(
                    q.to(dtype),
                    k.to(dtype),
                    v.to(dtype),
                    dropout=own.double() / 0.7,
                    **self.options,
                )
                for q, k, v, own in zip(self.q, self.k, self.v, kept, strict=True)
            ]
            return [torch.cat(parts) for parts in zip(*results, strict=True)]

    def dropped(b):
        torch.manual_seed(5)
        return b.with_options(dropout_p=0.3).packed()

    batch = WithDropout(**vars(batch))
    batch.assert_accurate(dropped(batch))
    assert_accurate_gradients(batch, dropped)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_is_even_and_independent(p):
    kept = torch.stack([kept_weights(seed, 4, 64, 4, 64, p) for seed in range(3)])
    scores = (kept.double() - (1 - p)) / (p * (1 - p)) ** 0.5
    assert abs(scores.mean()) < 4.5 / scores.numel() ** 0.5
    for axis in range(5):
        neighbours = scores * scores.roll(1, axis)
        assert abs(neighbours.mean()) < 4.5 / scores.numel() ** 0.5
    assert_close(scores.sum(-1).var().item(), 64.0, rtol=0.12, atol=0)


def test_dropout_at_its_limits():
    q, k, v = torch.randn(3, 1, 20, 2, 8)
    out, lse = gatherops.attention(q, k, v, dropout_p=1.0, return_lse=True)
    assert not out.any()
    assert_close(lse, gatherops.attention(q, k, v, return_lse=True)[1])
    state = torch.get_rng_state()
    gatherops.attention(q, k, v, dropout_p=0.0)
    assert torch.equal(state, torch.get_rng_state())
    ends = offsets(q)
    for bad in (-0.1, 1.5, float("nan")):
        with pytest.raises(ValueError, match="dropout_p must be from 0 to 1"):
            gatherops.varlen_attention(q[0], k[0], v[0], ends, ends, dropout_p=bad)


@pytest.mark.parametrize("queries", [1, 40])
def test_a_small_gradient_of_the_lse_survives_a_large_one_of_the_output(backend, queries):
    q, k = torch.randn(1, queries, 2, 16).requires_grad_(), torch.randn(1, 1, 2, 16)
    out, lse = gatherops.attention(q, k, 100 * torch.randn_like(k), scale=1.0, return_lse=True)
    # With one key, the output does not depend on q.
    (gradient,) = torch.autograd.grad(100 * out.sum() + 1e-3 * lse.sum(), q)
    torch.testing.assert_close(gradient, 1e-3 * k.expand_as(q), rtol=1e-5, atol=0)
