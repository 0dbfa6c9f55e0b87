"""Each feature of attention, in a family that has it."""

from unittest import mock

import pytest
import torch
import transformers as tf
from vllm import EngineArgs
from vllm.model_executor.models import registry

import gatherops
from engines import (
    GROUPED,
    PROMPTS,
    SMALL,
    assert_greedy,
    generate,
    log_probabilities,
    seeded,
    serving,
    started,
)

LLAMA = tf.LlamaConfig(**GROUPED)
LATENT = tf.DeepseekV3Config(
    **SMALL,
    num_key_value_heads=4,
    intermediate_size=128,
    first_k_dense_replace=2,
    q_lora_rank=64,
    max_position_embeddings=256,
)
FAMILIES = {
    "llama": LLAMA,
    "window": tf.MistralConfig(**GROUPED, sliding_window=24),
    "softcap": tf.Gemma2Config(
        **GROUPED,
        sliding_window=24,
        attn_logit_softcapping=2.0,
        query_pre_attn_scalar=32,
        tie_word_embeddings=True,
    ),
    "normed": tf.Qwen3Config(**GROUPED),
    "head of 72": tf.Phi3Config(
        **SMALL | {"hidden_size": 288}, intermediate_size=128, pad_token_id=0, eos_token_id=1
    ),
    "alibi": tf.BloomConfig(**SMALL),
    "learned positions": tf.GPT2Config(**SMALL, bos_token_id=1, eos_token_id=1),
    "interleaved rope": tf.CohereConfig(**SMALL, intermediate_size=128, eos_token_id=1),
    "experts": tf.Qwen3MoeConfig(
        **GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    ),
    "sinks": tf.GptOssConfig(
        **GROUPED | {"head_dim": 64, "max_position_embeddings": 131072},
        sliding_window=24,
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
    "latent": LATENT,
}


@pytest.fixture(autouse=True)
def _inspect_models_in_this_process(monkeypatch):
    """Saves half a minute for each family."""
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda function: function())


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_and_cached_prefixes_give_transformers_tokens(family):
    stock = seeded(FAMILIES[family])
    with serving(stock) as engine, torch.profiler.profile() as profile:
        results = generate(engine) + generate(engine, PROMPTS[:1])
    # In BLOOM, vLLM takes the exact GELU.
    assert_greedy(stock, results, 2e-3 if family == "alibi" else 1e-4)
    assert results[-1].num_cached_tokens >= 48
    ours = " ".join({x.name for x in profile.events() if x.name.startswith("gatherops::")})
    assert "attention" in ours
    assert ("rope" in ours) == (family not in ("alibi", "learned positions"))


def test_preempted_requests_go_on_rightly():
    stock = seeded(LLAMA)
    with serving(
        stock, num_gpu_blocks_override=9, enable_prefix_caching=False, disable_log_stats=False
    ) as engine:
        assert_greedy(stock, generate(engine))
        (preemptions,) = (x for x in engine.get_metrics() if x.name == "vllm:num_preemptions")
    assert preemptions.value > 0


def test_two_processes_give_the_same_tokens(monkeypatch):
    stock = seeded(LLAMA)
    with mock.patch.dict("os.environ"), serving(stock, tensor_parallel_size=2) as engine:
        assert_greedy(stock, generate(engine))


@pytest.mark.parametrize(
    ("config", "cache", "stored", "tolerance"),
    [
        (LLAMA, "auto", torch.bfloat16, 0.03),
        (LLAMA, "fp8", torch.float8_e4m3fn, 0.1),
        (LLAMA, "fp8_per_token_head", torch.float8_e4m3fn, 0.1),
        (LLAMA, "int8_per_token_head", torch.int8, 0.02),
        (LATENT, "fp8", torch.float8_e4m3fn, 0.1),
    ],
)
def test_narrow_dtypes_stay_close(config, cache, stored, tolerance):
    stock = seeded(config)
    watched = mock.patch.object(gatherops, "paged_attention", wraps=gatherops.paged_attention)
    dtype = "bfloat16" if cache == "auto" else "float32"
    with serving(stock, dtype=dtype, kv_cache_dtype=cache) as engine, watched as attend:
        results = generate(engine)
    assert attend.call_args.kwargs["k_cache"].dtype == stored
    for result in results:
        expected, served = log_probabilities(stock, result)
        chosen = expected.gather(1, torch.tensor(result.outputs[0].token_ids)[:, None])[:, 0]
        assert (served - chosen).abs().mean() < tolerance


def test_the_default_cache_is_no_larger_than_its_requests_can_fill():
    with serving(seeded(LLAMA)) as engine:
        blocks = engine.llm_engine.vllm_config.cache_config.num_gpu_blocks
    assert 4 * 112 <= blocks * 16 <= 5 * 112


def test_an_encoder_gives_transformers_embeddings():
    name, texts = (
        "sentence-transformers/all-MiniLM-L6-v2",
        ["A ship passed.", "Bees make honey and wax."],
    )
    with started(name, runner="pooling") as engine:
        results = engine.embed(texts, use_tqdm=False)
    stock = tf.AutoModel.from_pretrained(name)
    for result in results:
        mean = stock(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].mean(0)
        torch.testing.assert_close(torch.tensor(result.outputs.embedding), mean / mean.norm())


@pytest.mark.parametrize(
    ("config", "options", "named"),
    [
        (
            tf.Mamba2Config(
                vocab_size=512, hidden_size=128, num_hidden_layers=1, num_heads=4, n_groups=1
            ),
            {},
            "state-space",
        ),
        (LLAMA, {"quantization": "fp8", "dtype": "bfloat16"}, "quantised weights"),
        (LLAMA, {"enable_lora": True}, "LoRA"),
        (LLAMA, {"pipeline_parallel_size": 2}, "does not serve pipeline parallelism"),
        (
            tf.MixtralConfig(**GROUPED),
            {"enable_expert_parallel": True},
            "does not serve expert parallelism",
        ),
        (LLAMA, {"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2 not supported"),
        (
            LLAMA,
            {"kv_transfer_config": {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}},
            "model: KV connector not supported",
        ),
        (LLAMA, {"hf_overrides": {"is_mm_prefix_lm": True}}, "model: partial multimodal token"),
        (
            LLAMA,
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}},
            "speculative|ngram",
        ),
    ],
)
def test_what_is_not_served_is_refused_at_the_start(config, options, named):
    with (
        pytest.raises((NotImplementedError, ValueError), match=named),
        serving(seeded(config), **options),
    ):
        pass


def test_data_parallelism_is_refused_as_the_server_reads_its_arguments(tmp_path):
    seeded(LLAMA).save_pretrained(tmp_path)
    arguments = EngineArgs(model=str(tmp_path), skip_tokenizer_init=True, data_parallel_size=2)
    with pytest.raises(NotImplementedError, match="does not serve data parallelism"):
        arguments.create_engine_config()
