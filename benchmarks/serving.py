"""`make bench-vllm`: vLLM on our plugin, beside stock transformers' `generate_batch`."""

import argparse
import cProfile
import os
import pstats
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers

NEW_TOKENS = 64
Prompts = list[list[int]]


class Run(NamedTuple):
    """Seconds are counted from when all the requests were submitted."""

    first_token_seconds: list[float]
    seconds: float
    tokens: list[list[int]]


def run_vllm(engine: Any, prompts: Prompts) -> Run:
    """Step the engine until every request has its tokens."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False
    )
    start = time.perf_counter()
    names = [f"{start}-{number}" for number in range(len(prompts))]
    for name, prompt in zip(names, prompts, strict=True):
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
    first: dict[str, float] = {}
    tokens = {}
    while engine.has_unfinished_requests():
        for output in engine.step():
            first.setdefault(output.request_id, time.perf_counter() - start)
            tokens[output.request_id] = list(output.outputs[0].token_ids)
    return Run(list(first.values()), time.perf_counter() - start, [tokens[name] for name in names])


def run_transformers(model: Any, batch_tokens: int, prompts: Prompts) -> Run:
    """The time that it takes to set its cache up is left out."""
    blocks = sum(len(prompt) + NEW_TOKENS + 512 for prompt in prompts) // 256
    results = model.generate_batch(
        prompts,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=blocks, max_batch_tokens=batch_tokens),
        record_timestamps=True,
    ).values()
    start = min(x.created_time for x in results)
    end = max(x.timestamps[-1] for x in results)
    return Run(
        [x.timestamps[0] - start for x in results],
        end - start,
        [x.generated_tokens for x in results],
    )


def main() -> None:
    """Print a row for each contender in each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", default=["1x128", "8x128", "1x2048", "8x2048"])
    parser.add_argument(
        "--batch-tokens", nargs="*", type=int, default=[512, 2048], help="the peer's"
    )
    parser.add_argument("--step-tokens", type=int, default=512, help="vLLM's")
    parser.add_argument("--profile", action="store_true", help="list the plugin's Python time")
    options = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM

    stock = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    server = LLM(
        options.model,
        dtype=options.dtype,
        enable_prefix_caching=False,
        max_num_batched_tokens=options.step_tokens,
    )
    contenders: dict[str, Callable[[Prompts], Run]] = {"vLLM": partial(run_vllm, server.llm_engine)}
    for size in options.batch_tokens:
        contenders[f"generate_batch, {size}"] = partial(run_transformers, stock, size)
    for run in contenders.values():
        run([[1, 2, 3]])

    torch.manual_seed(0)
    print("| case | contender | first token, s | tokens/s | replies equal to vLLM's |")
    for case in options.cases:
        requests, length = map(int, case.split("x"))
        prompts = torch.randint(100, stock.config.vocab_size, (requests, length)).tolist()
        rounds = [
            {name: run(prompts) for name, run in contenders.items()} for _ in range(options.rounds)
        ]
        for name in contenders:
            first = statistics.median(statistics.mean(x[name].first_token_seconds) for x in rounds)
            rate = requests * NEW_TOKENS / statistics.median(x[name].seconds for x in rounds)
            equal = sum(
                a == b
                for a, b in zip(rounds[0][name].tokens, rounds[0]["vLLM"].tokens, strict=True)
            )
            print(
                f"| {case} | {name} | {first:.3g} | {rate:.3g} | {equal} of {requests} |",
                flush=True,
            )
        if options.profile:
            with cProfile.Profile() as profile:
                contenders["vLLM"](prompts)
            pstats.Stats(profile).sort_stats("cumulative").print_stats("gatherops_vllm", 14)


if __name__ == "__main__":
    main()
