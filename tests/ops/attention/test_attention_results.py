"""What attention computes, on every back end."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gatherops
from attention_oracle import Batch, make_batch, offsets
from helpers import LAYOUTS, assert_same_bits, laid_out

pytestmark = pytest.mark.usefixtures("backend")

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# One that decodes and one that prefills.
both_kernels = pytest.mark.parametrize("queries", [2, 40])


@st.composite
def option_sets(draw, batch):
    random = torch.Generator().manual_seed(draw(st.integers(0, 2**31)))
    count, heads, dtype = len(batch.q), batch.q[0].shape[1], batch.q[0].dtype
    keys = max(map(len, batch.k))
    noise = torch.randn(sum(map(len, batch.q)), heads, keys, generator=random)
    padding = (torch.arange(keys) >= keys // 2).expand(noise.shape)
    additive = noise.masked_fill(noise < -0.5, -torch.inf)
    side = st.none() | st.integers(0, keys)
    choices = {
        "causal": st.booleans(),
        "mask": st.sampled_from([noise > -0.5, padding, additive, additive.to(dtype)]),
        "window": st.tuples(side, side),
        "q_offset": st.integers(-3, keys)
        | st.just(torch.randint(-3, keys + 1, (count,), generator=random)),
        "scale": st.sampled_from([0.3, -0.1]),
        "softcap": st.sampled_from([1.0, 50.0]),
        "alibi_slopes": st.sampled_from(
            [torch.rand(shape, generator=random) for shape in ((heads,), (count, heads))]
        ),
        "sinks": st.just((3 * torch.randn(heads, generator=random)).to(dtype)),
    }
    return {name: draw(choice) for name, choice in choices.items() if draw(st.integers(0, 2)) == 0}


@st.composite
def batches(draw, uniform):
    sizes = st.tuples(st.sampled_from([1, 1, 2, 5, 17, 70]), st.sampled_from([1, 16, 33, 97, 200]))
    lengths = draw(st.lists(sizes, min_size=2, max_size=3))
    # The tolerance comes from the formula's largest error, which needs enough rows.
    lengths = (
        lengths[:1] * (2 if lengths[0][0] > 5 else 8)
        if uniform
        else [*lengths, (12, 40), (0, 5), (1, 0)]
    )
    kv_heads = draw(st.integers(1, 3))
    batch = make_batch(
        lengths,
        heads=kv_heads * draw(st.sampled_from([1, 3, 4, 5, 7])),
        kv_heads=kv_heads,
        channels=draw(st.integers(2, 40)),
        value_channels=draw(st.integers(1, 70)),
        dtype=draw(st.sampled_from(DTYPES)),
        seed=draw(st.integers(0, 2**31)),
    )
    return batch.with_options(**draw(option_sets(batch)))


arrangements = st.sampled_from(LAYOUTS).map(lambda layout: partial(laid_out, layout=layout))


@given(batches(uniform=True), arrangements)
def test_dense_matches_the_oracle(batch, arrange):
    batch.assert_accurate(batch.dense(arrange))


@given(batches(uniform=False), arrangements, st.sampled_from([1, 3, 16, 256]))
def test_packed_and_paged_match_the_oracle_and_each_other(batch, arrange, page):
    packed = batch.packed()
    batch.assert_accurate(packed)
    assert_same_bits(batch.paged(arrange, page), packed)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("channels", "value_channels"),
    [(72, 72), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256), (576, 512)],
)
def test_head_sizes(channels, value_channels, dtype):
    batch = make_batch(
        [(1, 70), (19, 100)], channels=channels, value_channels=value_channels, dtype=dtype
    )
    batch = batch.with_options(causal=True)
    batch.assert_accurate(batch.paged())


@both_kernels
@pytest.mark.parametrize("window", [None, (1500, 0)])
def test_long_sequences_whose_keys_are_cut(queries, window):
    batch = make_batch([(queries, 4099), (1, 9)], heads=4, kv_heads=1, channels=16)
    batch = batch.with_options(
        causal=True, window=window, sinks=torch.tensor([0.0, 9, -torch.inf, 200])
    )
    batch.assert_accurate(batch.paged())


def test_float64_is_computed_in_float64():
    batch = make_batch([(5, 9)], dtype=torch.float64).with_options(causal=True, softcap=2.0)
    assert_close(batch.dense(), batch.expected(), rtol=1e-12, atol=1e-12)


def test_the_oracle_agrees_with_sdpa():
    batch = make_batch([(9, 9)], dtype=torch.float64).with_options(causal=True)
    by_head = (x[0].transpose(0, 1) for x in (batch.q, batch.k, batch.v))
    sdpa = torch.nn.functional.scaled_dot_product_attention(
        *by_head, is_causal=True, enable_gqa=True
    )
    assert_close(batch.expected()[0], sdpa.transpose(0, 1))


@both_kernels
def test_large_scores_do_not_overflow(queries):
    batch = make_batch([(queries, 150)] * 4).with_options(scale=300.0)
    batch.assert_accurate(batch.dense())


@both_kernels
def test_a_row_masked_by_the_lowest_float_is_uniform_as_in_pytorch(queries):
    batch = make_batch([(queries, 50)], heads=2)
    out, _ = batch.with_options(mask=torch.full((queries, 2, 50), torch.finfo().min)).dense()
    assert_close(out, batch.v[0].mean(0).expand(out.shape))


@both_kernels
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}], ids=str)
@pytest.mark.parametrize("keys", [100, 1100])
def test_nan_reaches_exactly_the_rows_that_see_it(queries, options, keys):
    batch = make_batch([(queries, keys)], channels=8).with_options(causal=True, **options)
    batch.k[0][-1, 0, 3] = torch.nan
    batch.q[0][0, 4, 0] = torch.nan
    batch.v[0][7, 1, 5] = torch.nan
    for actual, expected in zip(batch.dense(), batch.expected(), strict=True):
        assert 0 < expected.isnan().sum() < expected.numel()
        assert torch.equal(actual.isnan(), expected.isnan())


@both_kernels
def test_pages_before_the_window_are_not_read(queries):
    batch = make_batch([(queries, 200)]).with_options(causal=True, window=(30, None))
    k, v, table, lengths = batch.pages(8)
    gone = (200 - queries - 30) // 8
    k[table[0, :gone]] = v[table[0, :gone]] = torch.nan
    table[0, : gone - 1] = -1
    results = gatherops.paged_attention(
        batch.q[0],
        k,
        v,
        table,
        lengths,
        cu_seqlens_q=offsets(batch.q),
        return_lse=True,
        **batch.options,
    )
    assert_same_bits(results, batch.dense())


def test_sequences_may_share_pages_in_a_head_major_pool():
    batch = make_batch([(1, 40), (1, 40)])
    batch.k[1], batch.v[1] = batch.k[0][:25], batch.v[0][:25]
    k, v, table, lengths = batch.pages(8)
    k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    out = gatherops.paged_attention(torch.cat(batch.q), k, v, table[[0, 0]], lengths, causal=True)
    assert_same_bits([out], batch.packed()[:1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_same_bits_at_any_thread_count_and_beside_any_batch_mates(dtype):
    lengths = [(1, 2100), (150, 230), (3, 40), (9, 1300)]
    batch = make_batch(lengths, channels=16, dtype=dtype).with_options(
        causal=True, window=(1200, 0)
    )
    torch.set_num_threads(1)
    alone = [
        Batch([q], [k], [v], batch.options).dense()
        for q, k, v in zip(batch.q, batch.k, batch.v, strict=True)
    ]
    expected = [torch.cat(parts) for parts in zip(*alone, strict=True)]
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        assert_same_bits(batch.paged(seed=threads), expected)


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8), (2, 3, 2, 0)], ids=str)
def test_empty_tensors(shape):
    x = torch.ones(shape)
    out, lse = gatherops.attention(x, x, x, mask=torch.tensor(True), return_lse=True)
    assert out.shape == shape
    assert_close(lse, torch.full(shape[:-1], 3.0).log())


@both_kernels
def test_blocks_past_32_bit_offsets(tmp_path, queries):
    batch = make_batch([(queries, 48)], dtype=torch.bfloat16)
    huge = torch.from_file(str(tmp_path / "sparse"), True, 2**32 + 8192, dtype=torch.bfloat16)
    k, v = (huge.as_strided((3, 16, 2, 24), (2**31, 48, 24, 1), at) for at in (0, 4096))
    gatherops.write_kv_cache(batch.k[0], batch.v[0], k, v, torch.arange(48))
    tables = torch.tensor([[0, 1, 2]]), torch.tensor([48])
    out = gatherops.paged_attention(
        batch.q[0], k, v, *tables, causal=False, cu_seqlens_q=offsets(batch.q)
    )
    assert_same_bits([out], batch.dense()[:1])


@pytest.mark.parametrize("dtype", DTYPES)
def test_merging_shards_gives_the_whole(dtype):
    whole = make_batch([(20, 60)], dtype=dtype).with_options(causal=True, sinks=torch.randn(6))
    q, k, v = whole.q[0][None], whole.k[0][None], whole.v[0][None]
    first = gatherops.attention(
        q, k[:, :50], v[:, :50], q_offset=40, return_lse=True, **whole.options
    )
    second = gatherops.attention(q, k[:, 50:], v[:, 50:], causal=True, return_lse=True)
    out, lse = gatherops.merge_attention(*first, *second)
    expected = whole.expected()
    assert_close(out[0].double(), expected[0], rtol=0, atol=1e-6 + 2 * torch.finfo(dtype).eps)
    assert_close(lse[0], expected[1].float())
    # The first ten rows see nothing of the second shard.
    assert_same_bits([out[:, :10], lse[:, :10]], [x[:, :10] for x in first])


def test_merging_two_empty_parts_gives_zeros_whatever_they_hold(backend):
    part = torch.full((2, 5), torch.nan), torch.full((2,), -torch.inf)
    assert_same_bits(gatherops.merge_attention(*part, *part), [torch.zeros(2, 5), part[1]])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_write_kv_cache_changes_only_its_slots(layout):
    k, v = torch.randn(4, 2, 5), torch.randn(4, 2, 3)
    caches = [laid_out(torch.randn(3, 4, 2, size), layout) for size in (5, 3)]
    expected = [cache.clone() for cache in caches]
    for cache, new in zip(expected, (k, v), strict=True):
        cache[[2, 0, 1], [3, 0, 2]] = new[[0, 2, 3]]
    gatherops.write_kv_cache(k, v, *caches, torch.tensor([11, -1, 0, 6], dtype=torch.int32))
    assert_same_bits(caches, expected)
