"""Scales that the write chooses for each token and head, and caches whose V is a part of K."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gatherops
from helpers import assert_same_bits, needs_torch

HIGHEST = {torch.int8: 127, torch.float8_e4m3fn: 448}
eight_bits = pytest.mark.parametrize("stored", HIGHEST)


def pool(stored, blocks=3, page=4, heads=2, channels=8):
    """Two caches, and their scales, of which those that are never written must never be read."""
    caches = torch.zeros(2, blocks, page, heads, channels, dtype=stored)
    k_scale, v_scale = torch.full((2, blocks, page, heads), math.nan)
    return caches, {"k_scale": k_scale, "v_scale": v_scale}


def real(cache, scale, slots):
    return (cache.double() * scale.double()[..., None]).flatten(0, 1)[slots]


def causal_attention(q, k, v, scale):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    seen = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q))
    return torch.einsum("hqk,khd->qhd", scores.where(seen, -math.inf).softmax(-1), v)


def read(q, k_cache, v_cache, table, length, **options):
    ends = torch.tensor([0, len(q)])
    return gatherops.paged_attention(
        q,
        k_cache,
        v_cache,
        table[None],
        torch.tensor([length]),
        causal=True,
        cu_seqlens_q=ends,
        **options,
    )


@given(
    stored=st.sampled_from(list(HIGHEST)),
    keys=st.integers(1, 220),
    queries=st.sampled_from([1, 3, 40]),
    page=st.sampled_from([1, 5, 16]),
    heads=st.sampled_from([1, 2, 5, 8]),
    channels=st.integers(1, 40),
)
def test_tokens_of_any_size_are_kept_and_read(
    backend, stored, keys, queries, page, heads, channels
):
    torch.manual_seed(keys)
    table = torch.randperm(keys // page + 1)
    slots = (table[:, None] * page + torch.arange(page)).flatten()[:keys]
    caches, scales = pool(stored, len(table), page, heads, channels)
    tokens = torch.randn(2, keys, heads, channels) * 10 ** (-3 * torch.rand(2, keys, heads, 1))
    gatherops.write_kv_cache(*tokens, *caches, slots, **scales)

    kept = [real(cache, scale, slots) for cache, scale in zip(caches, scales.values(), strict=True)]
    for x, held, scale in zip(tokens, kept, scales.values(), strict=True):
        largest = x.abs().amax(-1)
        assert torch.equal(scale.flatten(0, 1)[slots], largest / torch.tensor(HIGHEST[stored]))
        assert scale.isfinite().sum() == keys * heads
        half_step = 1 / 254 if stored == torch.int8 else 1 / 28
        assert ((held - x).abs() <= 1.001 * half_step * largest[..., None]).all()

    q = torch.randn(min(queries, keys), 2 * heads, channels)
    actual = read(q, *caches, table, keys, scale=0.7, **scales)
    assert_close(actual.double(), causal_attention(q, *kept, 0.7), rtol=0, atol=3e-6)


def test_zeros_get_a_valid_scale_and_an_infinity_spoils_only_itself(backend):
    caches, scales = pool(torch.float8_e4m3fn, channels=3)
    k = torch.tensor([[[0.0, 0, 0], [math.inf, -2, 1]]])
    gatherops.write_kv_cache(k, k, *caches, torch.tensor([0]), **scales)
    assert (scales["k_scale"][0, 0] > 0).all()
    held = real(caches[0], scales["k_scale"], [0])
    assert_close(held.float(), k.where(k.isfinite(), math.nan), equal_nan=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v_scale": 1.0}, ValueError, "both be outputs"),
        ({"k_scale": torch.ones(2)}, ValueError, "both be outputs"),
        ({"v_scale": torch.ones(2)}, ValueError, "v_scale must have"),
        ({"v_scale": torch.ones(3, 4, 2).double()}, TypeError, "v_scale must"),
        ({"v_scale": torch.ones(2).expand(3, 4, 2)}, ValueError, "overlap"),
        ({"k": torch.full((1, 2, 8), math.nan)}, ValueError, "must be finite"),
        ({"k_cache": torch.zeros(3, 4, 2, 8)}, TypeError, "needs an 8-bit cache"),
    ],
)
def test_bad_writes_write_nothing(change, error, message):
    caches, scales = pool(torch.int8)
    k, v = torch.randn(2, 1, 2, 8)
    good = {"k": k, "v": v, "k_cache": caches[0], "v_cache": caches[1], "slots": torch.tensor([1])}
    with pytest.raises(error, match=message):
        gatherops.write_kv_cache(**good | scales | change)
    assert not caches.any()
    assert all(scale.isnan().all() for scale in scales.values())


@pytest.mark.parametrize(
    ("stored", "scale"),
    [(torch.float32, None), (torch.int8, 0.03), (torch.int8, torch.empty(2, 4, 1))],
)
@pytest.mark.parametrize(
    "compiled", [False, pytest.param(True, marks=needs_torch("2.10", "it compiles no writes"))]
)
def test_values_may_be_the_first_channels_of_the_keys(stored, scale, compiled):
    cache, k, q = (
        torch.zeros(2, 4, 1, 12, dtype=stored),
        torch.randn(7, 1, 12),
        torch.randn(7, 4, 12),
    )
    scales, slots = {"k_scale": scale, "v_scale": scale}, torch.arange(7)

    def write(k, cache):
        gatherops.write_kv_cache(k, k[..., :8], cache, cache[..., :8], slots, **scales)

    (torch.compile(write, fullgraph=True, backend="aot_eager") if compiled else write)(k, cache)
    held = real(cache, torch.as_tensor(1.0 if scale is None else scale), slots)
    assert_close(held.float(), k, rtol=0, atol=0.02)
    actual = read(q, cache, cache[..., :8], torch.arange(2), 7, scale=0.3, **scales)
    assert_close(actual, causal_attention(q, held, held[..., :8], 0.3).float())


def test_other_values_or_scales_cannot_share_the_keys_cache():
    cache, k, slots = torch.zeros(2, 4, 1, 12), torch.randn(7, 1, 12), torch.arange(7)
    for v, v_scale in ((k[..., 4:], None), (k[..., :8], 2.0)):
        with pytest.raises(ValueError, match="v_cache must not overlap k_cache"):
            gatherops.write_kv_cache(k, v, cache, cache[..., :8], slots, v_scale=v_scale)


@needs_torch("2.10", "it compiles no writes")
@eight_bits
def test_scales_inside_a_pool_of_bytes_compile(stored):
    def write(k, v, pages):
        parts = pages.unbind(3)
        k_scale, v_scale = (x[..., 8:].view(torch.float32)[..., 0] for x in parts)
        caches = (x[..., :8].view(stored) for x in parts)
        gatherops.write_kv_cache(
            k, v, *caches, torch.tensor([5, -1, 2]), k_scale=k_scale, v_scale=v_scale
        )

    tokens, pools = torch.randn(2, 3, 2, 8), torch.zeros(2, 3, 4, 2, 2, 12, dtype=torch.uint8)
    eager, compiled = (x.clone() for x in pools)
    write(*tokens, eager)
    torch.compile(write, fullgraph=True, backend="aot_eager")(*tokens, compiled)
    assert eager.any()
    assert_same_bits([compiled], [eager])
