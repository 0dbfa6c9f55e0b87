"""The drop-ins for flash_attn and vLLM."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import gatherops
from attention_oracle import Batch, make_batch, offsets, rope_formula
from gatherops import compat
from gatherops.compat import _flash_attn as flash_attn
from helpers import counted_ops, run_python, sweep

SLOPES = torch.linspace(0.05, 0.3, 6)
THEIRS = {
    "softmax_scale": 0.3,
    "causal": True,
    "window_size": (4, -1),
    "softcap": 2.0,
    "alibi_slopes": SLOPES,
}
OURS = {"scale": 0.3, "causal": True, "window": (4, None), "softcap": 2.0, "alibi_slopes": SLOPES}
every_option = pytest.mark.parametrize(("theirs", "ours"), [({}, {}), (THEIRS, OURS)])


@pytest.mark.parametrize("first", sweep(["pass", "import transformers"], ["import transformers"]))
def test_install_does_not_break_transformers(first):
    program = f"""
        {first}
        import gatherops
        gatherops.compat.install("flash_attn")
        from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
        from flash_attn.flash_attn_interface import flash_attn_func as again
        assert again is flash_attn_func
        from transformers import LlamaForCausalLM, utils
        utils.import_utils.is_torch_cuda_available = lambda: True
        utils.is_flash_attn_2_available.cache_clear()
        assert utils.is_flash_attn_2_available()
        import importlib.metadata, flash_attn
        assert importlib.metadata.version("flash_attn") == flash_attn.__version__
        # What xformers, vLLM and diffusers reach for once they find the package.
        assert flash_attn.flash_attn_interface.flash_attn_gpu.varlen_fwd
        from flash_attn.ops.triton.rotary import apply_rotary
        from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward
        from flash_attn.layers.rotary import RotaryEmbedding
        from flash_attn.bert_padding import unpad_input
    """
    run_python(code=program)


@every_option
def test_flash_attn_func(theirs, ours):
    batch = make_batch([(7, 5)] * 2).with_options(**ours)
    tensors = [torch.stack(x) for x in (batch.q, batch.k, batch.v)]
    out, lse = (x.unflatten(0, (2, 7)) for x in batch.expected(torch.float32))
    assert_close(flash_attn.flash_attn_func(*tensors, **theirs), out)
    their_lse = flash_attn.flash_attn_func(*tensors, return_attn_probs=True, **theirs)[1]
    assert_close(their_lse, lse.where(lse.isfinite(), torch.inf).transpose(1, 2))


@every_option
@pytest.mark.parametrize("paged", [False, True])
def test_flash_attn_varlen_func(theirs, ours, paged):
    batch = make_batch([(3, 9), (6, 6)]).with_options(**ours)
    k, v, table, _ = (
        batch.pages(4) if paged else (torch.cat(batch.k), torch.cat(batch.v), None, None)
    )
    out = flash_attn.flash_attn_varlen_func(
        torch.cat(batch.q),
        k,
        v,
        offsets(batch.q),
        offsets(batch.k),
        6,
        9,
        block_table=table,
        **theirs,
    )
    assert_close(out, batch.expected(torch.float32)[0])


@every_option
@pytest.mark.parametrize("cache", ["rows", "indexed", "paged"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_kvcache_appends_rotates_and_attends(theirs, ours, cache, interleaved):
    whole = make_batch([(3, 12), (3, 12)])
    k_cache, v_cache, table, _ = whole.pages(4 if cache == "paged" else 12)
    where = {"block_table": table} if cache == "paged" else {"cache_batch_idx": table[:, 0].int()}
    if cache == "rows":
        k_cache, v_cache, where = torch.stack(whole.k), torch.stack(whole.v), {}
    past = torch.tensor([9, 2], dtype=torch.int32)
    k, v = torch.randn(2, 2, 3, 2, 24)
    cos, sin = gatherops.rope_table(12, 16).chunk(2, dim=-1)

    def turned(x, positions):
        return rope_formula(x, cos[positions], sin[positions], interleaved)

    expected = Batch(
        [turned(whole.q[b], n + torch.arange(3) * bool(ours)) for b, n in enumerate(past)],
        [
            torch.cat([whole.k[b][:n], turned(k[b], n + torch.arange(3))])
            for b, n in enumerate(past)
        ],
        [torch.cat([whole.v[b][:n], v[b]]) for b, n in enumerate(past)],
        ours,
    ).expected(torch.float32)
    out, lse = flash_attn.flash_attn_with_kvcache(
        torch.stack(whole.q),
        k_cache,
        v_cache,
        k,
        v,
        cos,
        sin,
        past,
        rotary_interleaved=interleaved,
        return_softmax_lse=True,
        **where,
        **theirs,
    )
    assert_close([out.flatten(0, 1), lse.transpose(1, 2).flatten(0, 1)], expected)


def test_kvcache_without_lengths_reads_the_whole_cache():
    q, k, v = torch.randn(3, 2, 5, 2, 8)
    assert_close(flash_attn.flash_attn_with_kvcache(q, k, v), gatherops.attention(q, k, v))


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (TypeError, {"cache_leftpad": torch.zeros(2)}),
        (ValueError, {"cache_leftpad": torch.tensor([0, 5])}),
        (ValueError, {"cache_leftpad": torch.tensor([0, -1])}),
        (ValueError, {"cache_batch_idx": torch.tensor([0, -1])}),
        (ValueError, {"cache_seqlens": 8}),
        (ValueError, {"cache_seqlens": -1}),
        (ValueError, {"cache_seqlens": None}),
        (ValueError, {"v": None}),
        (ValueError, {"alibi_slopes": torch.ones(5)}),
        (ValueError, {"rotary_cos": torch.ones(3, 4), "rotary_sin": torch.ones(3, 4)}),
    ],
)
def test_kvcache_refuses_before_it_writes(error, change):
    new, caches = torch.ones(2, 1, 2, 8), torch.zeros(2, 2, 8, 2, 8)
    with pytest.raises(error):
        flash_attn.flash_attn_with_kvcache(
            new, *caches, **{"k": new, "v": new, "cache_seqlens": 3} | change
        )
    assert not caches.any()


def test_kvcache_never_reads_its_left_padding():
    q, (k, v) = torch.randn(2, 1, 2, 8), torch.randn(2, 2, 9, 2, 8)
    padding, ends = torch.tensor([0, 3]), torch.tensor([5, 9])
    k[1, :3] = v[1, :3] = torch.nan
    out = flash_attn.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=ends, cache_leftpad=padding, num_splits=4
    )
    for b, keys in enumerate(map(slice, padding, ends)):
        assert_close(out[b], gatherops.attention(q[None, b], k[None, b, keys], v[None, b, keys])[0])


def test_kvcache_takes_padding_requests_and_keys_that_require_a_gradient():
    new, caches = torch.randn(3, 1, 2, 8, requires_grad=True), torch.zeros(2, 2, 4, 2, 8)
    table = torch.tensor([[0], [1], [0]])
    out = flash_attn.flash_attn_with_kvcache(
        new, *caches, new, new, cache_seqlens=0, block_table=table
    )
    assert torch.equal(caches[0, :, 0], new[[2, 1], 0])
    assert_close(out[1], new[1])


def test_kvcache_compiles_whole_and_reads_nothing_on_the_host():
    torch.compiler.reset()
    q, k, v = torch.randn(3, 2, 1, 2, 8)
    rest = (k, v, *gatherops.rope_table(9, 8).chunk(2, dim=-1), torch.tensor([3, 7]))
    eager = [torch.randn(2, 9, 2, 8) for _ in range(2)]
    compiled = [x.clone() for x in eager]
    attend = partial(
        flash_attn.flash_attn_with_kvcache, causal=True, cache_leftpad=torch.tensor([1, 0])
    )
    with counted_ops() as counts:
        expected = attend(q, *eager, *rest)
    assert counts["aten::item"] == counts["aten::nonzero"] == 0
    out = torch.compile(attend, fullgraph=True, backend="aot_eager")(q, *compiled, *rest)
    assert_close([out, *compiled], [expected, *eager])


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("table_dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_vllm_offset_inverse_and_any_table(inverse, table_dtype):
    q, table = torch.randn(5, 3, 16), gatherops.rope_table(20, 8).to(table_dtype)
    positions = torch.randint(20, (5,))
    cos, sin = table[positions].chunk(2, -1)
    expected = torch.cat([q[..., :6], rope_formula(q[..., 6:], cos, -sin if inverse else sin)], -1)
    compat.vllm.rotary_embedding(positions, q, None, 16, table, True, 6, inverse)
    assert_close(q, expected)
    for bad_positions, offset in ((positions + 20, 6), (positions - 20, 6), (positions, 10)):
        with pytest.raises(ValueError, match="rope: "):
            compat.vllm.rotary_embedding(bad_positions, q, None, 16, table, True, offset, inverse)
    assert_close(q, expected)


@pytest.mark.parametrize("is_neox", [False, True])
@pytest.mark.parametrize("leading", [(5,), (2, 5)])
def test_vllm_rotary_embedding(is_neox, leading):
    fused, table = torch.randn(*leading, 7 * 16), gatherops.rope_table(20, 8)
    positions = torch.randint(20, leading)
    heads = fused.unflatten(-1, (7, 16))
    expected = heads.clone()
    expected[..., :6, :] = rope_formula(
        heads[..., :6, :], *table[positions].chunk(2, -1), not is_neox
    )
    compat.vllm.rotary_embedding(positions, fused[..., :48], heads[..., 3:5, :], 16, table, is_neox)
    compat.vllm.rotary_embedding(positions, fused[..., 80:96], None, 16, table, is_neox)
    assert_close(heads, expected)
    with pytest.raises(ValueError, match="query must have heads of 15"):
        compat.vllm.rotary_embedding(positions, fused, None, 15, table, is_neox)


def test_any_negative_side_means_no_window():
    q = torch.randn(1, 5, 2, 8)
    actual = flash_attn.flash_attn_func(q, q, q, window_size=(-1.0, -torch.inf))
    assert torch.equal(actual, gatherops.attention(q, q, q))
