"""transformers on our attention and rotary embedding, against its eager attention."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.testing import assert_close

import gatherops
from gatherops._patching import attention_speed, transformers_attention, transformers_batching
from helpers import ROOT, counted_ops, run_python
from tiny_language_models import DECODERS, LAYERS, OTHER_ROTATIONS, build, prompts

pytestmark = pytest.mark.usefixtures("_short_prompts_run_on_ours")

ATTENTION, ROPE = "gatherops::attention", "gatherops::apply_rope"
every_decoder = pytest.mark.parametrize("family", DECODERS)
every_model = pytest.mark.parametrize("family", [*DECODERS, "bert"])
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def patched(family, **changes):
    model = build(family, **changes)
    gatherops.patch(model)
    return model


def logits(model, inputs):
    """Of the tokens that are not padding, with how often each op ran."""
    with torch.no_grad(), counted_ops() as counts:
        return model(**inputs).logits[inputs["attention_mask"].bool()], counts


@every_model
@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_logits_match_eager(family, padding):
    expected, _ = logits(build(family), prompts(padding))
    rope_layers = 0 if family == "bert" else LAYERS
    for model, ropes in ((build(family, "gatherops"), 0), (patched(family), rope_layers)):
        actual, counts = logits(model, prompts(padding))
        assert (counts[ATTENTION], counts[ROPE]) == (LAYERS, ropes)
        assert_close(actual, expected, **CLOSE)


@pytest.mark.parametrize("family", OTHER_ROTATIONS)
def test_other_pairings_are_recognised(family):
    actual, counts = logits(patched(family), prompts("left"))
    assert counts[ROPE] == LAYERS
    assert_close(actual, logits(build(family), prompts("left"))[0], **CLOSE)


def test_a_model_that_extends_its_additive_mask_gets_one():
    if not hasattr(transformers, "DeepseekV4Config"):
        pytest.skip("this transformers has no DeepSeek V4")
    sizes = {
        "sliding_window": 6,
        "num_hidden_layers": 4,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "head_dim": 16,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    }
    actual, counts = logits(patched("deepseek_v4", **sizes), prompts("left"))
    assert counts[ATTENTION] == 4
    assert_close(actual, logits(build("deepseek_v4", **sizes), prompts("left"))[0], **CLOSE)


def test_a_rotation_that_we_do_not_know_is_left(monkeypatch):
    monkeypatch.setattr(
        "transformers.models.llama.modeling_llama.apply_rotary_pos_emb",
        lambda q, k, cos, sin: (q * 2, k),
    )
    assert gatherops.patch(build("llama")).replaced == {"attention": LAYERS}


@every_decoder
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("padding", "length"), [("none", 4), ("none", 13), ("left", 13), ("right", 13)]
)
def test_generation_matches_eager(family, cache, padding, length):
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    options |= {"output_logits": True, "return_dict_in_generate": True, **prompts(padding, length)}
    expected, model = build(family).generate(**options), patched(family)
    with counted_ops() as counts:
        actual = model.generate(**options)
    assert counts[ATTENTION] == 6 * LAYERS
    assert_close(actual.logits, expected.logits, **CLOSE)
    assert torch.equal(actual.sequences, expected.sequences)


@pytest.fixture
def _short_prompts_train_on_ours(monkeypatch):
    monkeypatch.setattr(attention_speed, "_LEAST_QUERIES", 1)
    monkeypatch.setattr(attention_speed, "_LEAST_SCORES", 1)


def loss_of(model, padding):
    inputs = prompts(padding)
    return model(**inputs).logits[inputs["attention_mask"].bool()].square().mean()


def gradients(model, loss):
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@every_model
@pytest.mark.usefixtures("_short_prompts_train_on_ours")
@pytest.mark.parametrize("padding", ["none", "right"])
def test_training_matches_eager(family, padding):
    stock = build(family)
    expected = gradients(stock, loss_of(stock, padding))
    for model in (patched(family), build(family, "gatherops")):
        with counted_ops() as counts:
            actual = gradients(model, loss_of(model, padding))
        assert counts["gatherops::attention_backward"] == LAYERS
        assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("_short_prompts_train_on_ours")
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_gradient_penalty_matches_eager(family):
    def penalised(model):
        weight = model.get_input_embeddings().weight
        (first,) = torch.autograd.grad(loss_of(model, "right"), weight, create_graph=True)
        return gradients(model, first.square().sum())

    assert_close(penalised(patched(family)), penalised(build(family)), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(("tokens", "backward_calls"), [(16, 0), (512, 1)])
def test_only_long_sequences_train_on_our_kernel(tokens, backward_calls):
    q = torch.randn(1, 2, tokens, 8, requires_grad=True)
    with counted_ops() as counts:
        transformers_attention.attention_forward(torch.nn.Module(), q, q, q, None)[
            0
        ].sum().backward()
    assert counts["gatherops::attention_backward"] == backward_calls


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_dropout_is_applied(family):
    model = patched(family, attention_dropout=0.5).train()
    first, counts = logits(model, prompts("none"))
    assert counts[ATTENTION] == 0
    assert not torch.allclose(first, logits(model, prompts("none"))[0], **CLOSE)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_attention_weights_are_given_on_request(family):
    with torch.no_grad():
        weights = [
            m(**prompts("none"), output_attentions=True).attentions
            for m in (patched(family), build(family))
        ]
    assert_close(*weights, **CLOSE)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 9])
def test_the_kernel_and_the_training_path_read_their_arguments_alike(causal, queries):
    q, (k, v) = torch.randn(2, 4, queries, 8), torch.randn(2, 2, 2, 9, 8)
    options = {
        "is_causal": causal,
        "sliding_window": 3,
        "position_bias": torch.randn(1, 4, queries, 9),
    }
    for extra in ({}, {"softcap": 1.0, "s_aux": torch.randn(4)}):
        forward = transformers_attention.attention_forward
        inferred, _ = forward(torch.nn.Module(), q, k, v, None, **options, **extra)
        trained, _ = forward(
            torch.nn.Module(), q.clone().requires_grad_(), k, v, None, **options, **extra
        )
        assert_close(inferred, trained)
    # A window of 3 ends two keys before the last query.
    v[:, :, :6] = 0
    assert_close(
        forward(torch.nn.Module(), q, k, v, None, **options, **extra)[0][:, -1], inferred[:, -1]
    )


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_16_bit_inference(how):
    expected, _ = logits(build("llama"), prompts("left"))
    model = patched("llama").to(torch.bfloat16 if how == "bfloat16" else torch.float32)
    with torch.autocast("cpu", enabled=how == "autocast"):
        actual, counts = logits(model, prompts("left"))
    assert (counts[ATTENTION], counts[ROPE]) == (LAYERS, LAYERS)
    assert_close(actual.float(), expected, rtol=0, atol=0.05 * float(expected.abs().max()))


def test_patch_leaves_a_shared_config_and_undoes():
    model = build("llama", "sdpa")
    config, sibling = model.config, type(model)(model.config)
    stock, _ = logits(model, prompts("left"))
    keys = list(model.state_dict())
    patch = gatherops.patch(model)
    assert patch.replaced == {"attention": LAYERS, "rope": LAYERS}
    assert list(model.state_dict()) == keys
    assert not any(op.startswith("gatherops") for op in logits(sibling, prompts("left"))[1])
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        counts = logits(clone, prompts("left"))[1]
        assert (counts[ATTENTION], counts[ROPE]) == (LAYERS, LAYERS)
    patch.undo()
    assert model.config is config
    restored, counts = logits(model, prompts("left"))
    assert torch.equal(restored, stock)
    assert (counts[ATTENTION], counts[ROPE]) == (0, 0)


def test_ops_chooses_what_is_switched():
    assert gatherops.patch(build("llama"), ops=["rope"]).replaced == {"rope": LAYERS}


def test_a_pickle_opens_without_importing_gatherops_first(tmp_path):
    torch.save(patched("bert"), tmp_path / "model.pt")
    program = """
        import sys, torch
        from helpers import counted_ops
        model = torch.load(sys.argv[1], weights_only=False)
        with torch.no_grad(), counted_ops() as counts:
            model(torch.ones(1, 4, dtype=torch.long))
        assert counts["gatherops::attention"] == 2
    """
    run_python(tmp_path / "model.pt", code=program, cwd=ROOT / "tests" / "support")


def test_a_patched_model_compiles_whole():
    torch.compiler.reset()
    compiled = torch.compile(patched("llama"), fullgraph=True, backend="aot_eager")
    logits(compiled, prompts("left"))
    actual, counts = logits(compiled, prompts("left"))
    assert (counts[ATTENTION], counts[ROPE]) == (LAYERS, LAYERS)
    assert_close(actual, logits(build("llama"), prompts("left"))[0], **CLOSE)


@every_decoder
def test_continuous_batching_reads_the_pool_in_place(family, monkeypatch):
    random = torch.Generator().manual_seed(2)
    requests = [torch.randint(2, 64, (length,), generator=random) for length in (3, 21, 9, 14)]
    stock = build(family)
    expected = [
        stock.generate(tokens[None], max_new_tokens=10, do_sample=False)[0, len(tokens) :].tolist()
        for tokens in requests
    ]

    pools = []

    def spy(q, k_cache, *rest, **options):
        pools.append(k_cache.untyped_storage().data_ptr())
        return gatherops.paged_attention(q, k_cache, *rest, **options)

    monkeypatch.setattr(transformers_batching, "paged_attention", spy)
    model = patched(family)
    # A small token budget splits the prompts, and mixes their pieces with decoding.
    results = model.generate_batch(
        [tokens.tolist() for tokens in requests],
        transformers.GenerationConfig(max_new_tokens=10, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=32, max_batch_tokens=16),
        progress_bar=False,
    )
    assert [results[name].generated_tokens for name in sorted(results)] == expected
    assert len(pools) >= 9 * LAYERS
    assert len(set(pools)) <= LAYERS
    assert model.config._attn_implementation == "eager"
