"""What training code imports from flash_attn."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gatherops
from attention_oracle import make_batch, offsets, rope_formula
from gatherops.compat import _flash_attn as flash_attn
from gatherops.compat._flash_attn import bert_padding, interface, rotary, rotary_layer


def with_gradients(function, *inputs):
    inputs = [x.detach().clone().requires_grad_() for x in inputs]
    output = function(*inputs)
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, *torch.autograd.grad(output, inputs, incoming)


def test_the_packed_forms_train_like_the_plain_one():
    qkv, ends = torch.randn(2, 7, 3, 4, 8), torch.tensor([0, 7, 14], dtype=torch.int32)
    expected = with_gradients(lambda x: gatherops.attention(*x.unbind(2), causal=True), qkv)
    options = {"causal": True, "softcap": -1.0}
    forms = [
        lambda x: flash_attn.flash_attn_qkvpacked_func(x, **options),
        lambda x: flash_attn.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], **options),
        lambda x: flash_attn.flash_attn_varlen_qkvpacked_func(
            x.flatten(0, 1), ends, 7, **options
        ).view(2, 7, 4, 8),
        lambda x: flash_attn.flash_attn_varlen_kvpacked_func(
            x.flatten(0, 1)[:, 0], x.flatten(0, 1)[:, 1:], ends, ends, 7, 7, **options
        ).view(2, 7, 4, 8),
    ]
    for form in forms:
        assert_close(with_gradients(form, qkv), expected)
    with pytest.raises(ValueError, match=r"qkv must have shape \[B, S, 3, H, D\]"):
        flash_attn.flash_attn_qkvpacked_func(qkv[:, :, :2])


def test_rows_past_the_last_offset_give_zeros_and_get_no_gradient():
    qkv, ends = torch.randn(16, 3, 2, 8), torch.tensor([0, 5, 11], dtype=torch.int32)

    def attend(x):
        return flash_attn.flash_attn_varlen_qkvpacked_func(
            x, ends, 6, alibi_slopes=torch.ones(2, 2)
        )

    padded = with_gradients(attend, qkv)
    tight = with_gradients(lambda x: torch.cat([attend(x[:11]), torch.zeros(5, 2, 8)]), qkv)
    assert_close(padded, tight)


@pytest.mark.parametrize("packed", [False, True])
def test_the_signs_of_the_weights_say_what_was_dropped(packed):
    q, k, v = torch.randn(3, 2, 9, 2, 8)
    options = {"dropout_p": 0.25, "causal": True, "return_attn_probs": True}
    if packed:
        tensors = [x.flatten(0, 1) for x in (q, k, v)]
        out, _, signed = flash_attn.flash_attn_varlen_func(
            *tensors, offsets(q), offsets(k), 9, 9, **options
        )
    else:
        out, _, signed = flash_attn.flash_attn_func(q, k, v, **options)
    signed = signed.tril()
    assert (signed < 0).any()
    weights = signed.relu() / signed.abs().sum(-1, keepdim=True) / 0.75
    assert_close(out.view(q.shape), torch.einsum("bhij,bjhd->bihd", weights, v))
    assert flash_attn.flash_attn_func(q, k, v, return_attn_probs=True)[2].numel() == 0


def test_a_causal_alibi_lse_counts_from_the_first_key():
    batch, slopes = make_batch([(3, 9), (6, 6)], kv_heads=6), torch.rand(2, 6)
    options = {"causal": True, "alibi_slopes": slopes, "return_attn_probs": True}
    expected = []
    for q, k, own in zip(batch.q, batch.k, slopes, strict=True):
        scores = torch.einsum("ihd,jhd->hij", q, k) / 24**0.5 + own[:, None, None] * torch.arange(
            len(k)
        )
        seen = torch.ones(len(q), len(k)).tril(len(k) - len(q)).bool()
        expected.append(scores.where(seen, -torch.inf).logsumexp(-1))
    packed = [torch.cat(x) for x in (batch.q, batch.k, batch.v)]
    lse = flash_attn.flash_attn_varlen_func(
        *packed, offsets(batch.q), offsets(batch.k), 6, 9, **options
    )[1]
    assert_close(lse, torch.cat(expected, dim=1))
    first = [x[0][None] for x in (batch.q, batch.k, batch.v)]
    assert_close(
        flash_attn.flash_attn_func(*first, **options | {"alibi_slopes": slopes[0]})[1][0],
        expected[0],
    )


def test_the_private_backward_takes_the_results_of_more_keys_as_in_ring_attention():
    q, k, v, incoming = torch.randn(4, 2, 10, 2, 8)
    rules = (0.0, 0.3, False, -1, -1, 0.0, None)
    out, lse, _, _ = interface._flash_attn_forward(q, k, v, *rules, False)
    grad_q, grad_k, grad_v = torch.empty(2, *q.shape), torch.empty_like(k), torch.empty_like(v)
    for half, keys in enumerate([slice(0, 4), slice(4, 10)]):
        into = grad_q[half], grad_k[:, keys], grad_v[:, keys]
        interface._flash_attn_backward(
            incoming, q, k[:, keys], v[:, keys], out, lse, *into, *rules, False
        )
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(gatherops.attention(*inputs, scale=0.3), inputs, incoming)
    assert_close((grad_q.sum(0), grad_k, grad_v), expected)


def test_the_private_packed_calls_share_their_dropout():
    q, k, v, incoming = torch.randn(4, 12, 2, 8)
    ends = torch.tensor([0, 5, 12], dtype=torch.int32)
    rules = (ends, ends, 7, 7, 0.2, 0.3, True, -1, -1, 0.0, None)
    torch.manual_seed(3)
    out, lse, _, state = interface._flash_attn_varlen_forward(q, k, v, *rules)
    found = torch.empty(3, *q.shape)
    interface._flash_attn_varlen_backward(incoming, q, k, v, out, lse, *found, *rules, False, state)
    inputs = [x.clone().requires_grad_() for x in (q, k, v)]
    torch.manual_seed(3)
    expected = gatherops.varlen_attention(
        *inputs, ends, ends, causal=True, scale=0.3, dropout_p=0.2
    )
    assert_close((out, *found), (expected, *torch.autograd.grad(expected, inputs, incoming)))


def test_seqused_k_leaves_gaps_between_sequences():
    q, (k, v) = torch.randn(4, 2, 8), torch.randn(2, 12, 2, 8)
    ends_q, used = torch.tensor([0, 1, 4]), torch.tensor([2, 5])
    out = interface._flash_attn_varlen_forward(
        q, k, v, ends_q, torch.tensor([0, 6, 12]), 3, 6, 0.0, 0.3, True, seqused_k=used
    )[0]
    k, v = (torch.cat([x[:2], x[6:11]]) for x in (k, v))
    assert_close(
        out,
        gatherops.varlen_attention(
            q, k, v, ends_q, torch.tensor([0, 2, 7]), causal=True, scale=0.3
        ),
    )


def test_unpadding_and_padding_again():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[1, 1, 0, 0], [0, 1, 1, 1]])
    tokens, indices, ends, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), ends.tolist(), longest, used.tolist()) == (
        [0, 1, 5, 6, 7],
        [0, 2, 5],
        3,
        [2, 3],
    )
    assert ends.dtype == torch.int32
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), x * mask[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    _, indices, ends, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), ends.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("inplace", [False, True])
def test_apply_rotary_emb(interleaved, inplace):
    x, starts = torch.randn(2, 5, 3, 12), torch.tensor([4, 0], dtype=torch.int32)
    cos, sin = gatherops.rope_table(9, 8).chunk(2, dim=-1)
    positions = starts[:, None] + torch.arange(5)
    expected = with_gradients(
        lambda x: rope_formula(x, cos[positions], sin[positions], interleaved), x
    )
    options = (cos, sin, interleaved, inplace, starts)
    compiled = torch.compile(rotary_layer.apply_rotary_emb, fullgraph=True, backend="aot_eager")
    ends = torch.tensor([0, 5, 10], dtype=torch.int32)
    forms = [
        lambda x: rotary_layer.apply_rotary_emb(x, *options),
        lambda x: rotary_layer.apply_rotary_emb(x * 1, *options),
        lambda x: compiled(x, *options),
        lambda x: rotary_layer.apply_rotary_emb(x.flatten(0, 1), *options, ends, 5).view(x.shape),
        lambda x: rotary_layer.apply_rotary_emb_torch(
            x, cos[positions], sin[positions], interleaved
        ),
    ]
    for form in forms:
        assert_close(with_gradients(form, x), expected)
    before = x.clone()
    rotary_layer.apply_rotary_emb(x, *options)
    assert_close(x, expected[0] if inplace else before)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_rotary_module_turns_q_and_k(scale_base):
    module, qkv = rotary_layer.RotaryEmbedding(8, scale_base=scale_base), torch.randn(2, 5, 3, 2, 8)
    cos, sin = gatherops.rope_table(8, 8)[3:].chunk(2, dim=-1)
    power = (torch.arange(3, 8)[:, None] - 4) / (scale_base or torch.inf)
    growth = ((torch.arange(0, 8, 2) + 3.2) / 11.2) ** power
    q, k, v = qkv.unbind(2)
    turned = [
        rope_formula(x, cos * factor, sin * factor) for x, factor in ((q, growth), (k, 1 / growth))
    ]
    expected = torch.stack([*turned, v], dim=2)
    assert_close(module(qkv.clone(), seqlen_offset=3), expected)
    assert_close(
        module(qkv.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2), expected.flatten(2, 3)
    )
    assert_close(
        module(q.clone(), qkv[:, :, 1:].clone(), 3), (expected[:, :, 0], expected[:, :, 1:])
    )
    assert not module.state_dict()


@pytest.mark.parametrize("parts", [lambda x: [x[:, :, i] for i in range(2)], lambda x: x.unbind(2)])
def test_rotating_in_place_gives_the_right_gradient_or_raises(parts):
    x, (cos, sin) = torch.randn(1, 6, 2, 2, 8, requires_grad=True), torch.randn(2, 6, 4)

    def gradient(before, inplace):
        q, k = (rotary.apply_rotary(y, cos, sin, inplace=inplace) for y in parts(before(x)))
        return torch.autograd.grad((q * k).sin().sum(), x)[0]

    torch.testing.assert_close(gradient(torch.clone, True), gradient(torch.clone, False))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(torch.tanh, True)  # It saves its result.


@pytest.mark.parametrize("kind", [torch.tensor, np.float32])
def test_numbers_may_be_tensors_or_numpys(kind):
    q = torch.randn(1, 5, 2, 8)
    for softcap in (0.0, 2.0):
        expected = flash_attn.flash_attn_func(q, q, q, softmax_scale=0.25, softcap=softcap)
        for function in (flash_attn.flash_attn_func, flash_attn.flash_attn_with_kvcache):
            actual = function(q, q, q, softmax_scale=kind(0.25), softcap=kind(softcap))
            torch.testing.assert_close(actual, expected)
