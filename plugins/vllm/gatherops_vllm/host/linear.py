"""The linear layers, on torch's fastest products, as vLLM's own need its compiled module."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.model_executor.layers.linear import LinearBase

_onednn = torch.ops.mkldnn
# From this many rows on, widening 16-bit weights costs less than torch's fallback for them.
_MIN_WIDENED_ROWS = 12
_WIDENED_ELEMENTS = 1 << 20
_TYPICAL_ROWS = 32


def _on_onednn(packed: Tensor | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """For a few rows, this takes about half of MKL's time on an AMD processor."""
    return _onednn._linear_pointwise(x, weight if packed is None else packed, bias, "none", [], "")


def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.numel() < _MIN_WIDENED_ROWS * x.shape[-1]:
        return functional.linear(x, weight, bias)
    wide, parts = x.float(), weight.split(max(_WIDENED_ELEMENTS // weight.shape[1], 1))
    output = torch.cat([functional.linear(wide, part.float()) for part in parts], -1)
    return (output if bias is None else output + bias).to(x.dtype)


def choose_products(model: nn.Module) -> None:
    """Set the `cpu_linear` that each of vLLM's layers calls."""
    if not torch.backends.mkldnn.is_available():
        return
    has_products = {
        torch.bfloat16: _onednn._is_mkldnn_bf16_supported(),
        torch.float16: _onednn._is_mkldnn_fp16_supported(),
    }
    layer: Any
    for layer in model.modules():
        if getattr(layer, "cpu_linear", None) is None or layer.weight.dim() != 2:
            continue
        if layer.weight.dtype != torch.float32:
            if not has_products[layer.weight.dtype]:
                layer.cpu_linear = _widened
        elif isinstance(layer, LinearBase) and not getattr(layer, "_cpu_skip_gemm_dispatch", False):
            packed = _onednn._reorder_linear_weight(layer.weight, _TYPICAL_ROWS)
            layer.cpu_linear = partial(_on_onednn, packed)
            layer.weight = nn.Parameter(layer.weight.new_empty(0), requires_grad=False)
        else:  # Others read this weight too, and a packed copy would double its memory.
            layer.cpu_linear = partial(_on_onednn, None)
