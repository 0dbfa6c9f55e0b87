"""KV caches of 8 bits, of 16 bits beside float32 queries, and with scales."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import gatherops
from attention_oracle import Batch, make_batch, offsets
from helpers import NEW_TORCH, assert_same_bits

FLOAT8 = torch.float8_e4m3fn
EIGHT_BITS = [FLOAT8, torch.int8]
DATA = [torch.float32, torch.float16, torch.bfloat16]
MIXTURES = [(data, stored) for data in DATA for stored in (*EIGHT_BITS, data)]
MIXTURES += [(torch.float32, torch.float16), (torch.float32, torch.bfloat16)]


def per_head(scale):
    return torch.as_tensor(1.0 if scale is None else scale, dtype=torch.float32).reshape(-1, 1)


def said(scale, dtype):
    return 1.0 if scale is None and dtype == torch.int8 else scale


def quantized(x, dtype, scale=None):
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    bounded = x.float() / per_head(scale)
    bounded = bounded.clamp(info.min, info.max) if dtype in EIGHT_BITS else bounded
    return (bounded if dtype.is_floating_point else bounded.nan_to_num(0).round()).to(dtype)


def written(x, dtype, scale=None):
    """The tokens of `[T, Hkv, D]` as a cache holds them."""
    k_cache, v_cache = (torch.zeros(len(x), 1, *x.shape[1:], dtype=dtype) for _ in "kv")
    slots, scale = torch.arange(len(x)), said(scale, dtype)
    gatherops.write_kv_cache(x, x, k_cache, v_cache, slots, k_scale=scale, v_scale=scale)
    assert_same_bits([k_cache], [v_cache])
    return k_cache[:, 0]


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def all_values(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize("stored", EIGHT_BITS)
@pytest.mark.parametrize("data", [*DATA, torch.float64])
def test_all_256_values_are_written_as_they_are(backend, data, stored):
    values = all_values(stored).view(1, 1, -1)
    cache = written(values.to(data), stored)
    numbers = ~values.float().isnan()
    assert_same_numbers(cache, values)
    assert torch.equal(cache.view(torch.uint8)[numbers], values.view(torch.uint8)[numbers])


@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_ties_go_to_even_and_their_neighbours_to_the_nearest(backend, stored):
    values = all_values(stored).float().nan_to_num(0).unique()
    ties = (values[1:] + values[:-1]) / 2
    near = torch.stack([ties.nextafter(values[:-1]), ties, ties.nextafter(values[1:])])[:, None]
    below, tied, above = written(near, stored)[:, 0]
    assert_same_numbers(below, values[:-1])
    assert_same_numbers(above, values[1:])
    assert torch.equal((tied.float() - ties).abs(), values[1:] - ties)
    assert not (tied.view(torch.uint8) & 1).any()


@pytest.mark.parametrize(
    ("stored", "lowest", "highest"), [(FLOAT8, -448, 448), (torch.int8, -128, 127)]
)
def test_finite_values_saturate_in_8_bits(backend, stored, lowest, highest):
    beyond = torch.tensor([1.04 * highest, 1.1 * highest, 1e6, 3e38])
    x = torch.cat([-beyond, beyond, torch.tensor([1e-40])])
    expected = torch.tensor([lowest] * 4 + [highest] * 4 + [0])
    assert_same_numbers(written(x[None, None], stored)[0, 0], expected)


@pytest.mark.parametrize("scale", [None, 0.5])
@pytest.mark.parametrize("width", [1, 19])
def test_what_is_not_finite_stays_visible(backend, scale, width):
    x = torch.tensor([math.inf, -math.inf, math.nan, 7e4, -1e30]).repeat(width)[None, None]
    for stored in (torch.float16, torch.bfloat16):
        assert_same_numbers(written(x, stored, scale), (x / (scale or 1)).to(stored))
    assert written(x, FLOAT8, scale).float().isnan().equal(~x.isfinite())


@pytest.mark.parametrize("spoilt", [math.inf, -math.inf, math.nan])
def test_int8_refuses_what_is_not_finite_unless_the_token_is_skipped(spoilt):
    _, k, v, *caches = small_step(torch.int8)
    v[2, 1, 5] = spoilt
    write = partial(gatherops.write_kv_cache, k, v, *caches, k_scale=0.1, v_scale=0.1)
    with pytest.raises(ValueError, match="finite"):
        write(torch.arange(3))
    assert all((cache == 1).all() for cache in caches)
    write(torch.tensor([0, 1, -1]))
    assert_same_bits([caches[1][0, :2]], [quantized(v[:2], torch.int8, 0.1)])


@pytest.mark.parametrize("scales", [{}, {"k_scale": 0.1}, {"v_scale": 0.1}])
def test_int8_needs_both_scales(scales):
    q, k, v, *caches = small_step(torch.int8)
    tables = torch.tensor([[1]]), torch.tensor([3])
    with pytest.raises(ValueError, match="int8 cache needs k_scale and v_scale"):
        gatherops.write_kv_cache(k, v, *caches, torch.arange(3), **scales)
    with pytest.raises(ValueError, match="int8 cache needs k_scale and v_scale"):
        gatherops.paged_attention(q, *caches, *tables, causal=True, **scales)


@pytest.mark.parametrize(("data", "stored"), MIXTURES)
@pytest.mark.parametrize("scale", [None, 0.013, torch.tensor([0.02, 3.0, 0.004])])
def test_writing_divides_by_the_scale_and_rounds_once(backend, data, stored, scale):
    x = torch.randn(40, 3, 37).to(data)
    assert_same_bits([written(x, stored, scale)], [quantized(x, stored, scale)])


@pytest.mark.parametrize("stored", EIGHT_BITS)
@pytest.mark.parametrize("data", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("queries", "channels"), [(1, 32), (1, 5), (28, 32)])
def test_all_256_values_are_read_as_they_are(backend, data, stored, queries, channels):
    values = all_values(stored)
    # Each is the one key and value of a sequence, in a channel of its own among zeros.
    places = torch.arange(256), 0, 0, torch.arange(256) % channels
    cache = torch.zeros(256, 1, 1, channels)
    cache[places] = values.float()
    q = torch.ones(256 * queries, 1, channels, dtype=data)
    tables = torch.arange(256)[:, None], torch.ones(256, dtype=torch.int64)
    options = {"causal": False, "cu_seqlens_q": torch.arange(257) * queries, "scale": 1.0}
    options |= dict.fromkeys(("k_scale", "v_scale"), said(None, stored))
    attend = partial(gatherops.paged_attention, q, return_lse=True, **options)
    zeros, cache = torch.zeros_like(cache, dtype=stored), cache.to(stored)
    lse = attend(cache, zeros, *tables)[1][::queries, 0]
    # A GPU's fused exponent may move the LSE by an ulp, which still tells all the values apart.
    assert_close(lse, values.float(), rtol=2**-22 * (backend == "cuda"), atol=0, equal_nan=True)
    assert_same_numbers(attend(zeros, cache, *tables)[0][::queries], cache[:, 0])


def attend_to_stored(batch, stored, k_scale, v_scale, page=16):
    """Returns the results, and the batch of real values that they are held to."""
    k_cache, v_cache, *tables = batch.pages(page)
    caches = quantized(k_cache, stored, k_scale), quantized(v_cache, stored, v_scale)
    options = {"causal": False, "cu_seqlens_q": offsets(batch.q), "return_lse": True}
    options |= batch.options | {"k_scale": said(k_scale, stored), "v_scale": said(v_scale, stored)}
    real = (
        [quantized(x, stored, scale).double() * per_head(scale) for x in sequences]
        for sequences, scale in ((batch.k, k_scale), (batch.v, v_scale))
    )
    results = gatherops.paged_attention(torch.cat(batch.q), *caches, *tables, **options)
    return results, Batch(batch.q, *real, batch.options)


SCALES = st.sampled_from([None, 2**-5, torch.tensor(0.03), torch.tensor([0.02, 0.05])])


@given(
    mixture=st.sampled_from(MIXTURES),
    scales=st.tuples(SCALES, SCALES),
    group=st.sampled_from([1, 3, 4]),
    channels=st.sampled_from([(64, 64), (128, 128), (80, 48), (19, 41)]),
    page=st.sampled_from([1, 16, 50]),
    options=st.sampled_from(
        [{}, {"causal": True}, {"window": (20, 0), "softcap": 2.0}, {"sinks": torch.ones(1)}]
    ),
)
def test_attention_is_accurate_on_the_real_values(
    backend, mixture, scales, group, channels, page, options
):
    batch = make_batch(
        [(1, 1100), (1, 33), (30, 130), (2, 0)],
        heads=2 * group,
        channels=channels[0],
        value_channels=channels[1],
        dtype=mixture[0],
    )
    if "sinks" in options:
        options = {"sinks": options["sinks"].expand(2 * group)}
    results, real = attend_to_stored(batch.with_options(**options), mixture[1], *scales, page)
    real.assert_accurate(results)


def small_step(stored=FLOAT8):
    k, v = torch.randn(2, 3, 2, 8)
    caches = [torch.ones(2, 4, 2, 8, dtype=stored) for _ in "kv"]
    return torch.randn(1, 4, 8), k, v, *caches


def step(q, k, v, k_cache, v_cache, out=None, **scales):
    gatherops.write_kv_cache(k, v, k_cache, v_cache, torch.tensor([4, 5, 6]), **scales)
    tables = torch.tensor([[1]]), torch.tensor([3])
    return gatherops.paged_attention(q, k_cache, v_cache, *tables, causal=True, out=out, **scales)


@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize(
    ("scale", "error", "rule"),
    [
        *((x, ValueError, "be positive") for x in (0, -1.0, math.nan, math.inf, 1e-45, 1e39)),
        *((torch.tensor([1, x]), ValueError, "be positive") for x in (0.0, -2.0, math.nan)),
        (torch.ones(3), ValueError, r"broadcast to \[Hkv\]"),
        (torch.ones(2, 1), ValueError, r"broadcast to \[Hkv\]"),
        (torch.ones(2, device="meta"), ValueError, "be (on|a plain)"),
        (torch.ones(2).double(), TypeError, "be float32"),
        (torch.ones(2).bfloat16(), TypeError, "be float32"),
        ("1", TypeError, "be a number"),
        ([1.0, 1.0], TypeError, "be a number"),
    ],
)
def test_a_bad_scale_is_refused_before_anything_is_written(name, scale, error, rule):
    q, k, v, *caches = small_step()
    out = torch.ones_like(q)
    with pytest.raises(error, match=f"{name}s? must {rule}"):
        gatherops.write_kv_cache(k, v, *caches, torch.arange(3), **{name: scale})
    tables = torch.tensor([[1]]), torch.tensor([3])
    with pytest.raises(error, match=f"{name}s? must {rule}"):
        gatherops.paged_attention(q, *caches, *tables, causal=True, out=out, **{name: scale})
    assert all((x.float() == 1).all() for x in (*caches, out))


@pytest.mark.parametrize(
    ("data", "stored"),
    [
        (torch.float32, torch.float8_e5m2),
        (torch.float32, torch.float8_e4m3fnuz),
        (torch.float32, torch.uint8),
        (torch.float32, torch.float64),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float32),
    ],
)
def test_other_mixtures_are_refused(data, stored):
    q, k, v, *caches = small_step(stored)
    with pytest.raises(TypeError, match=r"k_cache must have .* float8_e4m3fn or int8"):
        gatherops.write_kv_cache(k.to(data), v.to(data), *caches, torch.arange(3))
    tables = torch.tensor([[1]]), torch.tensor([3])
    with pytest.raises(TypeError, match=r"k_cache must have .* float8_e4m3fn or int8"):
        gatherops.paged_attention(q.to(data), *caches, *tables, causal=True)


@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_only_caches_may_have_8_bits(stored):
    q = torch.ones(1, 4, 2, 8)
    narrow, tables = q.to(stored), (torch.tensor([[0]]), torch.tensor([3]))
    scaled = {"causal": True, "k_scale": 1, "v_scale": 1}
    for call in (
        lambda: gatherops.attention(q, narrow, narrow),
        lambda: gatherops.attention(narrow, narrow, narrow),
        lambda: gatherops.attention(q, q, q, mask=narrow[0, 0, 0, 0]),
        lambda: gatherops.paged_attention(narrow[0, :1], narrow, narrow, *tables, **scaled),
        lambda: gatherops.paged_attention(q[0, :1], narrow, q, *tables, causal=True),
        lambda: gatherops.paged_attention(q[0, :1], q, narrow, *tables, causal=True),
        lambda: gatherops.write_kv_cache(
            narrow[0],
            narrow[0],
            narrow.clone(),
            narrow.clone(),
            torch.arange(4),
            k_scale=1,
            v_scale=1,
        ),
        lambda: gatherops.rope(narrow[0], None, torch.arange(4), gatherops.rope_table(4, 8)),
    ):
        with pytest.raises(TypeError, match=str(stored).removeprefix("torch.")):
            call()


@pytest.mark.parametrize("stored", [*EIGHT_BITS, torch.float16])
@pytest.mark.parametrize("inside", [False, True], ids=["whole", "inside a pool"])
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_compiled_step_gives_the_same_bits(stored, inside, compiler, request):
    if inside and compiler == "inductor" and stored == torch.float8_e4m3fn:
        reason = "Inductor cannot compile a write to a float8 view of an input with dynamic sizes"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=False))

    def run(q, k, v, pool, v_scale):
        out = torch.empty_like(q)
        return step(q, k, v, pool[0], pool[1], out, k_scale=0.05, v_scale=v_scale)

    def pool():
        return torch.ones(3, 2, 2, 4, 2, 8, dtype=stored)[int(inside)]

    inputs, scale, pools = small_step()[:3], torch.tensor([0.02, 0.04]), (pool(), pool())
    torch.compiler.reset()
    compiled = torch.compile(run, backend=compiler, fullgraph=NEW_TORCH, dynamic=inside)
    assert_same_bits(
        [compiled(*inputs, pools[0], scale), pools[0]], [run(*inputs, pools[1], scale), pools[1]]
    )


def test_an_exported_step_keeps_its_scales():
    class Step(torch.nn.Module):
        def forward(self, q, k, v, k_cache, v_cache, v_scale):
            return step(q, k, v, k_cache, v_cache, k_scale=0.05, v_scale=v_scale)

    inputs = *small_step(), torch.tensor([0.02, 0.04])
    program = torch.export.export(Step(), tuple(x.clone() for x in inputs)).run_decompositions()
    copies = [x.clone() for x in inputs]
    assert_same_bits([program.module()(*copies), *copies], [Step()(*inputs), *inputs])


@pytest.mark.parametrize("stored", EIGHT_BITS)
def test_autocast_leaves_queries_and_caches_as_they_are(stored):
    inputs = small_step(stored)
    with torch.autocast("cpu", torch.bfloat16):
        result = step(*inputs, k_scale=0.05, v_scale=0.05)
    assert_same_bits([result], [step(*inputs, k_scale=0.05, v_scale=0.05)])
