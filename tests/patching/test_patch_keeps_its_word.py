"""`patch` runs the loaded code, counts only what it speeds up, and is never the slower way."""

import copy
import linecache
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import gatherops
from helpers import counted_ops, run_python
from tiny_detectors import build

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "num_key_value_heads": 2}
TOKENS = torch.arange(8)[None]


def language_model(kind="Llama", **settings):
    config = getattr(transformers, f"{kind}Config")(**SIZES | settings)
    return transformers.AutoModel.from_config(config).eval()


@torch.no_grad()
def test_a_forward_that_is_put_on_the_class_later_runs(monkeypatch):
    stock = language_model()
    gatherops.patch(patched := copy.deepcopy(stock))
    kind = type(stock.layers[0].self_attn)
    original = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *x, **k: (original(*x, **k)[0] + TOKENS.T, None))
    assert_close(patched(TOKENS)[0], stock(TOKENS)[0])
    monkeypatch.undo()
    with counted_ops() as counts:
        patched(TOKENS)
    assert counts["gatherops::attention"] == 2


@torch.no_grad()
def test_a_deformable_layer_is_fused_without_its_source(monkeypatch):
    model, inputs, layers = build("rt_detr")
    expected = model(**inputs).last_hidden_state
    gatherops._patching.transformers_fused_deform._probe.cache_clear()
    monkeypatch.setattr(linecache, "getlines", mock.Mock(side_effect=AssertionError))
    state = torch.get_rng_state()
    gatherops.patch(model, ops=["deform_attn"])
    monkeypatch.undo()
    assert torch.get_rng_state().equal(state)
    with counted_ops() as counts:
        assert_close(model(**inputs).last_hidden_state, expected, rtol=1e-4, atol=1e-4)
    assert counts["gatherops::fused_deform_attn"] == layers


@pytest.mark.filterwarnings("ignore:patch")
@pytest.mark.parametrize(
    ("kind", "settings", "layers"),
    [
        ("DeepseekV3", LATENT | {"rope_interleave": True}, 0),
        ("DeepseekV3", LATENT | {"rope_interleave": False}, 2),
        ("SmolLM3", {"no_rope_layers": [1, 0]}, 1),
    ],
)
@torch.no_grad()
def test_a_rotary_layer_counts_only_if_our_kernel_runs_in_it(kind, settings, layers):
    model = language_model(kind, **settings)
    record = gatherops.patch(model, ops=["rope"])
    with counted_ops() as counts:
        model(TOKENS)
    assert record.replaced["rope"] == counts["gatherops::apply_rope"] == layers


@pytest.mark.parametrize("has_amx", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_with_amx_a_prefill_in_16_bits_stays_on_sdpa(monkeypatch, has_amx, dtype):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    patched, asked = language_model().to(dtype), language_model().to(dtype)
    gatherops.patch(patched)
    asked.set_attn_implementation("gatherops")

    def our_calls(model, tokens):
        with counted_ops() as counts:
            model(tokens)
        return counts["gatherops::attention"]

    long = TOKENS.repeat(1, 32)
    assert our_calls(patched, long) == (0 if has_amx and dtype == torch.bfloat16 else 2)
    assert our_calls(patched, TOKENS[:, :1]) == our_calls(asked, long) == 2


@pytest.mark.parametrize(("tokens", "calls"), [(120, 0), (128, 2)])
@torch.no_grad()
def test_a_short_prompt_without_grouped_heads_stays_on_sdpa(tokens, calls):
    gatherops.patch(model := language_model(num_key_value_heads=2))
    with counted_ops() as counts:
        model(TOKENS.repeat(1, tokens // 8))
    assert counts["gatherops::attention"] == calls


def test_attention_on_a_gpu_stays_stock(monkeypatch):
    model = language_model()
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", True, raising=False)
    with pytest.warns(UserWarning, match="on a GPU"):
        assert not gatherops.patch(model, ops=["attention"]).replaced


def test_importing_gatherops_wraps_nothing_in_transformers():
    run_python(
        code="""
        from transformers.generation.continuous_batching import cache, continuous_api
        import gatherops

        for kind in (cache.PagedAttentionCache, continuous_api.ContinuousBatchingManager):
            for member in vars(kind).values():
                assert "gatherops" not in getattr(member, "__globals__", {}).get("__name__", "")
        """
    )
