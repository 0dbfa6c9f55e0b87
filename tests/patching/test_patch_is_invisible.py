"""`patch` changes speed and nothing else, and says so wherever stock code runs."""

import copy
import functools

import pytest
import torch
import transformers
from packaging.version import Version
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama

import gatherops
import model_sweep
import tiny_detectors
from gatherops import _C
from gatherops._patching import fallback
from model_sweep import counted_kernel_calls
from test_patch import ENTRY_POINTS, first_layer, record_first_layer
from tiny_language_models import LAYERS, build, prompts

pytestmark = pytest.mark.usefixtures("_short_prompts_run_on_ours")

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
TOKENS = prompts("none")["input_ids"]
both_attentions = pytest.mark.parametrize("implementation", ["sdpa", "eager"])


def twins(family="llama", implementation="eager", **changes):
    stock, ours = (build(family, implementation, **changes) for _ in range(2))
    gatherops.patch(ours)
    return stock, ours


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def class_of(family):
    if "minimax" in family and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this transformers names its layers otherwise")
    name = (model_sweep.CAUSAL | model_sweep.SEQ2SEQ).get(family)
    return name or pytest.skip(f"this transformers has no {family}")


@pytest.mark.parametrize("family", ["gemma4_text", "minimax_m3_vl_text", "gpt2", "bart", "t5"])
def test_models_with_paths_of_their_own_are_switched_and_unchanged(family):
    verdict, reason = model_sweep.judge(family, class_of(family))
    assert verdict == "switched", reason


def test_the_sweep_catches_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(_C, "attention", lambda _, out, *__: out.zero_())
    assert model_sweep.judge("llama", class_of("llama"))[0] == "WRONG"


@pytest.mark.parametrize(
    ("family", "usual"),
    [("gemma4_text", "sdpa"), ("minimax_m3_vl_text", "sdpa"), ("pegasus_x", "eager")],
)
def test_under_our_name_they_are_right_or_raise(family, usual):
    stock, named = (
        model_sweep.build(family, class_of(family), name, True) for name in (usual, "gatherops")
    )
    faults = model_sweep.compare(stock, named, refusal=NotImplementedError)[1]
    assert [fault for fault in faults if "weights" not in fault] == []  # SDPA gives none.
    if family == "minimax_m3_vl_text":
        with pytest.raises(NotImplementedError, match="`block_indices`, which we do not know"):
            named(TOKENS)


@both_attentions
def test_whisper_is_switched(implementation):
    sizes = {
        "d_model": 48,
        "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32,
        "max_source_positions": 15,
    }
    config = transformers.WhisperConfig(**sizes, encoder_layers=1, decoder_layers=1)
    model = transformers.WhisperModel._from_config(config, attn_implementation=implementation)
    inputs = {"input_features": torch.randn(2, 80, 30), "decoder_input_ids": TOKENS}
    expected = model.eval()(**inputs).last_hidden_state
    assert gatherops.patch(model).replaced["attention"] == 3
    with counted_kernel_calls() as calls:
        assert_close(model(**inputs).last_hidden_state, expected, **CLOSE)
    assert len(calls) == 3


def test_the_config_and_the_random_state_stay(tmp_path):
    model = build("qwen3")
    config, state = model.config, torch.get_rng_state()
    gatherops._patching.attention_functions.convention_of.cache_clear()
    gatherops.patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.config is config
    config.output_attentions = True
    assert len(model(TOKENS).attentions) == LAYERS
    model.save_pretrained(tmp_path)
    config.output_attentions = False
    model.set_attn_implementation("sdpa")
    with counted_kernel_calls() as calls:
        model(TOKENS, output_hidden_states=True)
    assert len(calls) == LAYERS


def test_long_eager_masks_give_the_same_even_for_padding():
    stock, ours = twins()
    inputs = prompts("left", 200)
    assert_close(ours(**inputs).logits, stock(**inputs).logits, **CLOSE)


def test_a_hook_still_gets_eager_weights():
    seen = []
    with pytest.warns(UserWarning, match="a forward hook"):  # noqa: PT031
        for model in twins():
            model.model.layers[1].self_attn.register_forward_hook(lambda *x: seen.append(x[2][1]))
            model(TOKENS)
    assert_close(*seen, **CLOSE)


EAGER = modeling_llama.eager_attention_forward


def tempered(module, query, key, value, attention_mask, scaling, dropout=0.0, heat=None, **kwargs):
    return EAGER(module, query, key, value, attention_mask, scaling / (heat or 1), dropout)


def doubled(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
    return EAGER(module, query, key, 2 * value, attention_mask, scaling, dropout)


def by_layer(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
    scaling /= 1 + getattr(module, "layer_idx", 0)
    return EAGER(module, query, key, value, attention_mask, scaling, dropout)


def opaque(module, query, key, value, attention_mask, **kwargs):
    return tempered(module, query, key, value, attention_mask, **kwargs)


def test_a_keyword_that_we_do_not_know_reaches_the_stock_function(monkeypatch):
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", tempered)
    stock, ours = twins()
    with counted_kernel_calls() as calls:
        assert_close(ours(TOKENS).logits, stock(TOKENS).logits, **CLOSE)
        with pytest.warns(UserWarning, match="given `heat`"):
            assert_close(ours(TOKENS, heat=9).logits, stock(TOKENS, heat=9).logits, **CLOSE)
    assert len(calls) == LAYERS


@pytest.mark.parametrize("function", [doubled, by_layer, opaque])
def test_another_eager_function_is_left_and_named(function, monkeypatch):
    _, earlier = twins()
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", function)
    stock, ours = build("llama"), build("llama")
    with pytest.warns(UserWarning, match=r"layers\.0\.self_attn \(its eager attention is not"):
        record = gatherops.patch(ours)
    assert list(record.left) == [f"model.layers.{i}.self_attn" for i in range(LAYERS)]
    for model in (ours, earlier):
        assert_close(model(TOKENS).logits, stock(TOKENS).logits, **CLOSE)


def test_a_rotation_that_is_replaced_later_is_the_one_that_runs(monkeypatch):
    stock, ours = twins()
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q * 2, k))
    assert_close(ours(TOKENS).logits, stock(TOKENS).logits, **CLOSE)


def test_attention_in_a_models_own_code_is_named():
    config = transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2)
    with pytest.warns(UserWarning, match=r"h\.0\.self_attention \(it computes attention in code"):
        gatherops.patch(transformers.BloomModel(config))


def test_layers_with_the_hooks_of_a_device_map_are_switched():
    stock, ours = build("llama", "sdpa"), build("llama", "sdpa")
    for layer in ours.model.layers:  # As accelerate wraps them.
        module = layer.self_attn
        module._old_forward = module.forward
        module.forward = functools.partial(lambda m, *a, **k: m._old_forward(*a, **k), module)
    record = gatherops.patch(ours)
    with counted_kernel_calls() as calls:
        assert_close(ours(TOKENS).logits, stock(TOKENS).logits, **CLOSE)
        record.undo()
        ours(TOKENS)
    assert len(calls) == LAYERS


def test_patches_undo_in_any_order():
    model = build("llama")
    rope, attention = (gatherops.patch(model, ops=name) for name in ("rope", "attention"))
    rope.undo()
    with counted_kernel_calls() as calls:
        model(TOKENS)
    assert len(calls) == LAYERS
    attention.undo()
    assert type(model.model.layers[0].self_attn) is modeling_llama.LlamaAttention


@both_attentions
@pytest.mark.parametrize("family", ["llama", "cohere"])
def test_autocast_leaves_the_dtypes_of_the_cache(family, implementation):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [model(TOKENS, use_cache=True) for model in twins(family, implementation)]
    caches = [output.get("cache") or output["past_key_values"] for output in outputs]
    assert len({(c.layers[0].keys.dtype, c.layers[0].values.dtype) for c in caches}) == 1


def test_transforms_and_the_flop_counter_see_the_same_model():
    def results(model):
        def loss(x):
            return model(inputs_embeds=x, use_cache=False).logits.square().mean()

        x = model.get_input_embeddings()(TOKENS)
        with FlopCounterMode(display=False) as counter:
            loss(x)
        derivatives = (
            torch.func.vmap(torch.func.grad(loss))(x[:, None]),
            torch.func.jvp(loss, (x,), (x,)),
        )
        return derivatives, counter.get_total_flops()

    (expected, stock_flops), (actual, our_flops) = map(results, twins())
    assert_close(actual, expected, **CLOSE)
    assert stock_flops <= our_flops < 1.02 * stock_flops


@pytest.mark.parametrize("family", ENTRY_POINTS)
def test_a_detectors_layer_keeps_its_second_derivative(family):
    model, inputs, _ = tiny_detectors.build(family)
    arguments, keywords, _ = record_first_layer(model, inputs)
    stock, ours = first_layer(model), copy.deepcopy(first_layer(model))
    gatherops.patch(ours)

    @torch.enable_grad()
    def curvature(layer):
        parameters = list(layer.parameters())
        loss = layer(*arguments, **keywords)[0].square().mean()
        slopes = torch.autograd.grad(loss, parameters, create_graph=True, materialize_grads=True)
        penalty = sum(slope.square().sum() for slope in slopes)
        return torch.autograd.grad(penalty, parameters, materialize_grads=True)

    try:
        expected = curvature(stock)
    except RuntimeError as error:
        pytest.skip(f"nor has stock code in this torch: {error}")
    assert_close(curvature(ours), expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def old_card(monkeypatch):
    monkeypatch.setattr(_C, "cuda_refusal", lambda index: "the card is sm_75" if index else None)
    fallback.refusal.cache_clear()
    yield
    fallback.refusal.cache_clear()


@pytest.mark.usefixtures("old_card")
def test_an_unusable_card_is_named_when_patching_and_when_running():
    model = build("llama")
    with FakeTensorMode():
        tensors = [torch.empty(1, device=f"cuda:{index}") for index in range(2)]
    model.parameters = lambda: tensors
    with pytest.warns(UserWarning, match="on cuda:1, the card is sm_75"):
        gatherops.patch(model)
    assert fallback.runs_on(tensors[0])
    with pytest.warns(UserWarning, match="on cuda:1, the card is sm_75"):
        assert not fallback.runs_on(tensors[1])


def batched_tokens(model):
    results = model.generate_batch(
        TOKENS.tolist(),
        transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16),
        progress_bar=False,
    )
    tokens = [results[name].generated_tokens for name in sorted(results)]
    assert list(map(len, tokens)) == [4, 4]
    return tokens


def test_continuous_batching_stays_stock_where_keys_change_after_caching():
    stock, ours = twins("diffllama", "sdpa", num_attention_heads=4, hidden_size=32)
    with pytest.warns(UserWarning, match="continuous batching"):
        assert batched_tokens(ours) == batched_tokens(stock)


@pytest.mark.parametrize("implementation", ["sdpa", "gatherops"])
def test_continuous_batching_stays_stock_on_an_unusable_device(implementation, monkeypatch):
    stock, ours = build("llama"), build("llama", implementation)
    gatherops.patch(ours)
    monkeypatch.setattr(fallback, "refusal", lambda *_: "the card is sm_75")
    monkeypatch.setattr("gatherops._patching.transformers_batching.attend", None)
    with pytest.warns(UserWarning, match="the card is sm_75"):
        assert batched_tokens(ours) == batched_tokens(stock)
    assert ours.config._attn_implementation == implementation
