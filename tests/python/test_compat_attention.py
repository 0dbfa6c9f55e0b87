"""The drop-ins for flash_attn and vLLM."""

import pytest
import torch
from torch.testing import assert_close

import gatherops
from attention_oracle import Batch, make_batch, offsets, rope_formula
from gatherops import compat
from gatherops.compat import _flash_attn as flash_attn
from support import run_python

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


@pytest.mark.parametrize("first", ["pass", "import transformers"])
def test_install_does_not_break_transformers(first):
    program = f"""
        {first}
        import gatherops
        gatherops.compat.install("flash_attn")
        from flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
        from flash_attn.flash_attn_interface import flash_attn_func as again
        assert again is flash_attn_func
        from transformers import LlamaForCausalLM, utils
        assert not utils.is_flash_attn_2_available()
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
        (NotImplementedError, {"cache_leftpad": torch.zeros(2)}),
        (NotImplementedError, {"num_splits": 4}),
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


def test_dropout_raises():
    x, ends = torch.ones(1, 2, 1, 8), torch.tensor([0, 2])
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_func(x, x, x, dropout_p=0.1)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn.flash_attn_varlen_func(x[0], x[0], x[0], ends, ends, 2, 2, 0.1)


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
    compat.rotary_embedding(positions, fused[..., :48], heads[..., 3:5, :], 16, table, is_neox)
    compat.vllm.rotary_embedding(positions, fused[..., 80:96], None, 16, table, is_neox)
    assert_close(heads, expected)
    with pytest.raises(ValueError, match="query must have heads of 15"):
        compat.rotary_embedding(positions, fused, None, 15, table, is_neox)


def test_any_negative_side_means_no_window():
    q = torch.randn(1, 5, 2, 8)
    actual = flash_attn.flash_attn_func(q, q, q, window_size=(-1.0, -torch.inf))
    assert torch.equal(actual, gatherops.attention(q, q, q))
