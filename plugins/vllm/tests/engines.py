"""Starts vLLM on tiny seeded models, and compares its tokens with those of transformers."""

import contextlib
import tempfile

import torch
import transformers
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

SMALL = {
    "vocab_size": 512,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.1,
}
GROUPED = SMALL | {
    "intermediate_size": 128,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
NEW_TOKENS = 24
_shared = torch.randint(3, 500, (70,), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [[*_shared, 7, 8, 9], _shared[:5], _shared[:28:-1], [*_shared, 11]]


def seeded(config, kind=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    return kind.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    ).eval()


@contextlib.contextmanager
def started(model, **options):
    engine = LLM(model, **{"dtype": "float32", "max_num_seqs": 4, "block_size": 16} | options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


@contextlib.contextmanager
def serving(stock, **options):
    """Prompts go in chunks of 32 tokens."""
    usual = {"skip_tokenizer_init": True, "max_model_len": 112, "max_num_batched_tokens": 32}
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        with started(folder, **usual | options) as engine:
            yield engine


def generate(engine, prompts=PROMPTS, **options):
    usual = {"temperature": 0, "max_tokens": NEW_TOKENS, "ignore_eos": True, "logprobs": 0}
    sampling = SamplingParams(detokenize=False, **usual | options)
    return engine.generate([{"prompt_token_ids": x} for x in prompts], sampling, use_tqdm=False)


@torch.no_grad()
def log_probabilities(stock, result, **inputs):
    """Those of transformers for each step, and the served ones of the chosen tokens."""
    prompt, reply = result.prompt_token_ids, result.outputs[0]
    logits = stock(torch.tensor([[*prompt, *reply.token_ids[:-1]]]), **inputs).logits[
        0, len(prompt) - 1 :
    ]
    served = [
        step[token].logprob for token, step in zip(reply.token_ids, reply.logprobs, strict=True)
    ]
    return logits.log_softmax(-1), torch.tensor(served)


def assert_greedy(stock, results, tolerance=1e-4, **inputs):
    for result in results:
        expected, served = log_probabilities(stock, result, **inputs)
        assert list(result.outputs[0].token_ids) == expected.argmax(-1).tolist()
        torch.testing.assert_close(served, expected.amax(-1), rtol=0, atol=tolerance)
