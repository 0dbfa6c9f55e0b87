"""The kernels on bfloat16 dot products: by the instructions where there are some, else a model."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import gatherops
import sparse_oracle
from attention_oracle import Batch, formula, make_batch
from gatherops import _kernels, sparse
from helpers import LAYOUTS, assert_accurate, assert_same_bits, laid_out

KERNELS = {"strict": "attention_bf16", "fast": "attention_bf16_fast"}


@pytest.fixture
def on_kernel(backend):
    """Makes a call on a named kernel, and fails if that kernel does not take it."""
    if backend == "cuda" or not any(
        kernel.can_run for kernel in _kernels.listed(backend) if kernel.name == "attention_bf16"
    ):
        pytest.skip(f"no bfloat16 dot products on {backend}")

    def run(name, call):
        results = []
        logged = lambda: _kernels.chosen_and_applicable(lambda: results.append(call()))  # noqa: E731
        assert name in _kernels.preferring(name, logged)[0]
        return results[0]

    return run


@pytest.mark.parametrize(("channels", "value_channels"), [(1, 3), (33, 17), (128, 128)])
@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "softcap": 3.0}, {"window": (37, 2), "scale": -0.2}], ids=str
)
def test_strict_keeps_the_guarantee(on_kernel, channels, value_channels, options):
    sizes = {"channels": channels, "value_channels": value_channels}
    batch = make_batch([(45, 211), (1, 70)], dtype=torch.bfloat16, **sizes).with_options(**options)
    batch.assert_accurate(on_kernel("attention_bf16", batch.paged))


@pytest.mark.parametrize(("tokens", "channels"), [(27, 8), (201, 64), (300, 128)])
@pytest.mark.parametrize("causal", [False, True])
def test_fast_has_at_most_twice_the_error_of_sdpa(on_kernel, tokens, channels, causal):
    batch = make_batch([(tokens, tokens)], heads=2, channels=channels, dtype=torch.bfloat16)
    batch = batch.with_options(causal=causal)
    out, lse = on_kernel("attention_bf16_fast", batch.with_options(precision="fast").dense)
    by_head = (x[0].transpose(0, 1)[None] for x in (batch.q, batch.k, batch.v))
    sdpa = scaled_dot_product_attention(*by_head, is_causal=causal)[0].transpose(0, 1)
    exact = batch.expected()
    assert (out - exact[0]).abs().max() <= 2 * (sdpa - exact[0]).abs().max()
    assert (out - exact[0]).norm() <= 2 * (sdpa - exact[0]).norm()
    assert_accurate(lse, exact[1], batch.expected(torch.float32)[1])


@pytest.mark.parametrize("precision", KERNELS)
@pytest.mark.parametrize("left", [100, 1201])
def test_same_bits_at_any_thread_count_and_beside_any_batch_mates(on_kernel, precision, left):
    batch = make_batch([(1, 300), (151, 230), (9, 1300)], channels=16, dtype=torch.bfloat16)
    batch = batch.with_options(window=(left, 0), precision=precision)
    torch.set_num_threads(1)
    alone = [
        _kernels.preferring(KERNELS[precision], Batch([q], [k], [v], batch.options).dense)
        for q, k, v in zip(batch.q, batch.k, batch.v, strict=True)
    ]
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        together = on_kernel(KERNELS[precision], batch.paged)
        assert_same_bits(together, map(torch.cat, zip(*alone, strict=True)))


def test_subnormal_keys_count_as_zeros_and_subnormal_values_only_when_fast(on_kernel):
    q, k, v = (torch.full((1, 25, 1, 2), x).bfloat16() for x in (2.0**126, 2.0**-127, 2.0**-127))
    for precision, value in (("strict", 2.0**-127), ("fast", 0)):
        out, lse = on_kernel(
            KERNELS[precision],
            lambda x=precision: gatherops.attention(
                q, k[:, :1], v[:, :1], precision=x, return_lse=True
            ),
        )
        assert lse.unique().tolist() == [0]
        assert out.unique().tolist() == [value]


@pytest.mark.parametrize("precision", KERNELS)
def test_nan_reaches_the_rows_that_see_it(on_kernel, precision):
    q, k, v = torch.randn(3, 1, 40, 1, 8).bfloat16()
    k[0, 21, 0, 3] = torch.nan
    out = on_kernel(
        KERNELS[precision], lambda: gatherops.attention(q, k, v, causal=True, precision=precision)
    )
    assert torch.equal(out.isnan(), (torch.arange(40) >= 21)[:, None, None].expand_as(out))


@pytest.mark.parametrize("channels", [7, 64])
def test_attention_gradients_keep_the_guarantee(on_kernel, channels):
    *inputs, grad = torch.randn(4, 110, 2, channels).bfloat16()

    def gradients(function, dtype):
        given = [x.to(dtype) for x in inputs]
        return sparse_oracle.with_gradients(function, given, grad.to(dtype))[1:]

    def ours(*tensors):
        return gatherops.attention(*(x[None] for x in tensors), causal=True)[0]

    def plain(*tensors):
        return formula(*tensors, causal=True)[0]

    actual = on_kernel("attention_backward_bf16", lambda: gradients(ours, torch.bfloat16))
    expected = gradients(plain, torch.float64), gradients(plain, torch.float32)
    for each in zip(actual, *expected, strict=True):
        assert_accurate(*each)


@pytest.mark.parametrize("channels", [1, 5, 16, 70])
def test_convolution_keeps_the_guarantee_and_its_bits_on_any_strides(on_kernel, channels):
    kmap = sparse.kernel_map(sparse_oracle.random_coords(60, (4, 5, 6)), (4, 5, 6), 3, padding=1)
    features = torch.randn(60, channels).bfloat16()
    weight = torch.randn(3, 3, 3, channels, 21).bfloat16()
    first, *others = (
        on_kernel(
            "conv_bf16",
            lambda x=layout: sparse.conv(laid_out(features, x), laid_out(weight, x), kmap),
        )
        for layout in LAYOUTS
    )
    pairs = [x.long() for x in kmap.pairs()]
    exact, plain = (
        sparse_oracle.pair_conv(features.to(dtype), weight.to(dtype), pairs, len(first))
        for dtype in (torch.float64, torch.float32)
    )
    assert_accurate(first, exact, plain)
    assert_same_bits(others, [first] * len(others))


@pytest.mark.parametrize("precision", ["Fast", None, 1])
def test_an_unknown_precision_is_refused(precision):
    x = torch.ones(1, 1, 1, 8)
    with pytest.raises(ValueError, match="precision must be"):
        gatherops.attention(x, x, x, precision=precision)
