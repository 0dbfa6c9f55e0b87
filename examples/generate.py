"""Generate text with a language model, stock and patched, at short and at long context."""

import argparse
import copy
import inspect
import statistics
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

import devices
import gatherops
from random_models import smollm2

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Explain in a few sentences why the sky is blue."


@dataclass
class Generation:
    """Greedy decoding one step at a time, so that two models can take turns."""

    model: Any
    inputs: Tensor
    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    cache: Any = None

    @torch.inference_mode()
    def step(self) -> None:
        """Read the prompt, or the last token, and choose the next."""
        # Newer versions of transformers renamed the argument.
        renamed = "cache" in inspect.signature(self.model.forward).parameters
        past = {"cache" if renamed else "past_key_values": self.cache}
        start = devices.clock(self.inputs.device)
        output = self.model(self.inputs, logits_to_keep=1, **past)
        self.inputs, self.cache = (
            output.logits.argmax(-1),
            output["cache"] if "cache" in output else output["past_key_values"],
        )
        self.seconds.append(devices.clock(self.inputs.device) - start)
        self.tokens.append(int(self.inputs))


def load(name: str | None, dtype: torch.dtype) -> tuple[Any, Any]:
    """The model and its tokenizer; or random weights and bytes, if the default can't be fetched."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name or DEFAULT_MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name or DEFAULT_MODEL, dtype=dtype
        )
    except (OSError, ValueError) as error:
        if name is not None:
            raise SystemExit(f"Could not load the model {name}: {error}") from None
        print(f"Could not download {DEFAULT_MODEL}. Using its shape with SEEDED RANDOM weights.")
        model, tokenizer = smollm2(vocab_size=384).to(dtype), transformers.ByT5Tokenizer()
    return model.eval(), tokenizer


def make_prompt(tokenizer: Any, least_tokens: int) -> Tensor:
    """The question, after as many lines of a weather log as it takes to reach the length."""
    lines: list[str] = []
    while True:
        text = "\n".join([*lines, QUESTION])
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": text}]
            text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        tokens: Tensor = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        if tokens.shape[1] >= least_tokens:
            return tokens
        days = range(len(lines) + 1, len(lines) + 6)
        lines += [f"On day {day} the noon temperature was {day * 7 % 23} degrees." for day in days]


def compare(models: dict[str, Any], tokenizer: Any, prompt: Tensor, new_tokens: int) -> bool:
    """Print both models' speeds, and return whether they chose the same tokens."""
    print(f"\nA prompt of {prompt.shape[1]} tokens, and {new_tokens} new ones.", flush=True)
    runs = {name: Generation(model, prompt) for name, model in models.items()}
    for _ in range(new_tokens):
        for run in runs.values():
            run.step()
    print(f"{'tokens a second':16}{'prompt':>9}{'generation':>12}")
    for name, run in runs.items():
        reading, writing = prompt.shape[1] / run.seconds[0], 1 / statistics.median(run.seconds[1:])
        print(f"{name:16}{reading:9.0f}{writing:12.1f}")
    print(repr(tokenizer.decode(runs["patched"].tokens, skip_special_tokens=True)))
    same = runs["stock"].tokens == runs["patched"].tokens
    print("The greedy tokens are the same." if same else "The greedy tokens differ.")
    return same


def main() -> int:
    """Run the comparison; the status is 1 if float32 tokens differ."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a hub name or a folder (default {DEFAULT_MODEL})")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--long", type=int, default=4000, help="tokens in the long prompt")
    parser.add_argument("--tokens", type=int, default=40, help="tokens to generate")
    devices.add_option(parser)
    options = parser.parse_args()
    if options.tokens < 2:
        parser.error(f"--tokens must be at least 2, got {options.tokens}")

    device = devices.choose(options.device)
    stock, tokenizer = load(options.model, getattr(torch, options.dtype))
    stock.to(device)
    models = {"stock": stock, "patched": copy.deepcopy(stock)}
    replaced = gatherops.patch(models["patched"]).replaced
    print(
        f"{type(stock).__name__} in {options.dtype}; stock is {stock.config._attn_implementation}."
    )
    print(f"Patched {replaced['attention']} attention and {replaced['rope']} rotary layers.")
    prompts = [make_prompt(tokenizer, length).to(device) for length in (0, options.long)]
    for model in models.values():
        Generation(model, prompts[0]).step()  # The first call pages the weights in.
    same = [compare(models, tokenizer, prompt, options.tokens) for prompt in prompts]
    return 0 if all(same) or options.dtype != "float32" else 1


if __name__ == "__main__":
    sys.exit(main())
