import pytest
import torch
import transformers

from engines import GROUPED, PROMPTS, generate, seeded, serving

STOCK = seeded(transformers.Qwen3Config(**GROUPED, eos_token_id=2))


@pytest.fixture(scope="module")
def engine():
    with serving(STOCK) as started:
        yield started


def tokens(engine, prompts=PROMPTS[:1], **options):
    return [list(x.outputs[0].token_ids) for x in generate(engine, prompts, **options)]


def test_a_seed_fixes_the_tokens_in_any_batch(engine):
    (alone,) = tokens(engine, temperature=1.5, top_p=0.95, seed=1)
    assert tokens(engine, PROMPTS[::-1], temperature=1.5, top_p=0.95, seed=1)[-1] == alone
    assert tokens(engine, temperature=1.5, top_p=0.95, seed=2) != [alone]
    assert tokens(engine, temperature=1.0, top_k=1) == tokens(engine)


def test_draws_follow_the_distribution(engine):
    logits, count = torch.tensor([-torch.inf, 0, 2, -torch.inf, 4, -torch.inf]), 40_000
    slots = torch.arange(count) % 200
    drawn = torch.ops._C.gumbel_sample_cpu(
        logits.expand(count, -1),
        slots,
        torch.full((200,), 2.0),
        torch.arange(200) - 100,
        torch.arange(count) // 200,
        True,
        False,
        False,
    )
    shares = drawn.bincount(minlength=6) / count
    torch.testing.assert_close(shares, (logits / 2).softmax(0), rtol=0.04, atol=0)


def test_biases_and_limits_apply_to_each_request(engine):
    assert {x for row in tokens(engine, PROMPTS, logit_bias={100: 100}) for x in row} == {100}
    (row,) = tokens(engine, temperature=1.0, allowed_token_ids=[50, 60], frequency_penalty=2.0)
    assert set(row) == {50, 60}
    rows = tokens(engine, PROMPTS, logit_bias={2: 100}, min_tokens=3, stop_token_ids=[2])
    assert [len(row) for row in rows] == [4] * len(PROMPTS)


@torch.no_grad()
def test_a_prompts_log_probabilities_are_transformers(engine):
    for result in generate(engine, prompt_logprobs=0, max_tokens=1):
        ids = torch.tensor(result.prompt_token_ids)
        expected = STOCK(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        steps = zip(ids[1:].tolist(), result.prompt_logprobs[1:], strict=True)
        served = torch.tensor([step[token].logprob for token, step in steps])
        torch.testing.assert_close(served, expected, rtol=0, atol=1e-4)
