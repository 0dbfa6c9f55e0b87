"""Print a language model's perplexity on a text, with its KV cache in each dtype."""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import gatherops

PER_TOKEN = "per token"
# Each setting's dtype, and the value that a head's largest calibrated element is stored as.
SETTINGS: dict[str, tuple[torch.dtype, Any]] = {
    "float32": (torch.float32, None),
    "bfloat16": (torch.bfloat16, None),
    "float8_e4m3fn, scales of 1": (torch.float8_e4m3fn, None),
    "float8_e4m3fn, calibrated": (torch.float8_e4m3fn, 448),
    "int8, calibrated": (torch.int8, 127),
    "float8_e4m3fn, per token": (torch.float8_e4m3fn, PER_TOKEN),
    "int8, per token": (torch.int8, PER_TOKEN),
}


class ThroughCache:
    """An attention function that writes one sequence to a cache of one page, and reads it there."""

    def __init__(self) -> None:
        """The first sequence that it sees calibrates the scales."""
        self.setting = SETTINGS["float32"]
        self.largest: dict[int, list[Tensor]] = {}

    def __call__(
        self, layer: Any, q: Tensor, k: Tensor, v: Tensor, _mask: object, **options: Any
    ) -> tuple[Tensor, None]:
        """As transformers calls it, on `[1, H, S, D]`."""
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        largest = self.largest.setdefault(layer.layer_idx, [x.abs().amax((0, 2)) for x in (k, v)])
        dtype, top = self.setting
        if top == PER_TOKEN:
            scales = {name: torch.empty(1, *k.shape[:2]) for name in ("k_scale", "v_scale")}
        else:
            scales = {"k_scale": largest[0] / top, "v_scale": largest[1] / top} if top else {}
        k_cache, v_cache = (torch.empty(1, *x.shape, dtype=dtype) for x in (k, v))
        gatherops.write_kv_cache(k, v, k_cache, v_cache, torch.arange(len(k)), **scales)
        ends = torch.tensor([0, len(q)])
        output = gatherops.paged_attention(
            q,
            k_cache,
            v_cache,
            ends[None, :1],
            ends[1:],
            causal=True,
            cu_seqlens_q=ends,
            scale=options["scaling"],
            k_scale=scales.get("k_scale"),
            v_scale=scales.get("v_scale"),
        )
        return output[None], None


@torch.inference_mode()
def main() -> None:
    """Calibrate on the text's first window, and score the following ones."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama-like model's name or folder")
    parser.add_argument("text", type=Path)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=1024, help="in each window")
    arguments = parser.parse_args()

    attention = ThroughCache()
    transformers.AttentionInterface.register("through_cache", attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, attn_implementation="through_cache"
    )
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text.read_text("utf-8-sig"), return_tensors="pt").input_ids
    needed = (1 + arguments.windows) * arguments.tokens
    if tokens.numel() < needed:
        parser.error(f"the text has {tokens.numel()} tokens, and {needed} are needed")
    calibration, *windows = tokens[:, :needed].split(arguments.tokens, dim=1)

    model(calibration)
    for name, setting in SETTINGS.items():
        attention.setting = setting
        losses = [model(window, labels=window).loss.item() for window in windows]
        print(f"{name}: {math.exp(sum(losses) / len(losses)):.3f}", flush=True)


if __name__ == "__main__":
    main()
