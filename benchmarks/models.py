"""Benchmark cases for whole transformers models, patched beside stock, with seeded weights."""

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from examples.random_models import deformable_detr, smollm2
from torch import Tensor

import gatherops
from gatherops._cli.bench.case import DTYPES, Call, Case, Contender, Work
from gatherops._cli.bench.sizes import sized

# Rounding grows through a model's layers.
_TOLERANCES = {"float32": 1e-3, "bfloat16": 1e-1}


def beside_stock(stock: Any, bind: Callable[[Any], Call], dtype: str = "float32") -> Work:
    """The two share their parameters, so that neither finds them in a warmer cache."""
    stock.to(torch.get_default_device())  # Some parameters ignore the default device.
    patched = copy.deepcopy(stock, {id(parameter): parameter for parameter in stock.parameters()})
    gatherops.patch(patched)
    peer = Contender("stock", partial(bind, stock), tolerance=_TOLERANCES[dtype])
    return Work(bind(patched), [peer], flops=0, bytes=0)


def _step(model: Any, training: bool, **inputs: Any) -> Call:
    def call() -> list[Tensor]:
        with torch.inference_mode(not training):
            logits = model(**inputs).logits
        if training:
            model.zero_grad()
            logits.square().mean().backward()
        return [logits.detach()]

    return call


def _detect(training: bool) -> Work:
    model, image = (
        deformable_detr(sized(6, 1), sized(300, 10)),
        torch.randn(1, 3, sized(800, 64), sized(1200, 64)),
    )
    return beside_stock(model, partial(_step, training=training, pixel_values=image))


def _language_model(dtype: str) -> Any:
    return smollm2(sized(49152, 256), sized(30, 1)).to(DTYPES[dtype])


def _read(lengths: tuple[int, ...], dtype: str, training: bool = False) -> Work:
    model, lengths = _language_model(dtype), tuple(sized(n, n % 31 + 9) for n in lengths)
    tokens = torch.randint(model.config.vocab_size, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    inputs = {"input_ids": tokens, "attention_mask": mask.long(), "use_cache": not training}
    bind = partial(_step, training=training, logits_to_keep=0 if training else 1, **inputs)
    return beside_stock(model, bind, dtype)


def _decode(batch: int, context: int, dtype: str) -> Work:
    stock, context = _language_model(dtype), sized(context, 300)
    config = stock.config
    cache = transformers.DynamicCache()
    for layer in range(config.num_hidden_layers):
        past = torch.randn(2, batch, config.num_key_value_heads, context, config.head_dim)
        cache.update(*past.to(stock.dtype), layer)
    # Newer versions of transformers renamed the argument.
    name = "cache" if "cache" in inspect.signature(stock.forward).parameters else "past_key_values"
    inputs = {"input_ids": torch.randint(config.vocab_size, (batch, 1)), name: cache}

    def bind(model: Any) -> Call:
        step = _step(model, False, **inputs)
        return lambda: (step(), cache.crop(-1))[0]

    return beside_stock(stock, bind, dtype)


def cases() -> Iterator[Case]:
    """A detector and a language model, in inference and training."""
    builds: dict[str, Callable[[], Work]] = {
        "deformable-detr/inference": partial(_detect, False),
        "deformable-detr/training": partial(_detect, True),
    }
    for tokens in (4, 32, 512, 4096):
        builds[f"smollm2/prompt-{tokens}/float32"] = partial(_read, (tokens,), "float32")
    for tokens in (32, 4096):
        builds[f"smollm2/prompt-{tokens}/bfloat16"] = partial(_read, (tokens,), "bfloat16")
    for dtype in _TOLERANCES:
        builds[f"smollm2/padded-prompts/{dtype}"] = partial(_read, (256, 200, 90, 17), dtype)
        for batch, context in ((1, 4), (1, 512), (1, 4096), (1, 16384), (8, 1024)):
            builds[f"smollm2/decode-{batch}x{context}/{dtype}"] = partial(
                _decode, batch, context, dtype
            )
    for tokens in (32, 1024):
        builds[f"smollm2/training-{tokens}/float32"] = partial(_read, (tokens,), "float32", True)
    for name, build in builds.items():
        yield Case(f"model/{name}", build, by_default=False)
