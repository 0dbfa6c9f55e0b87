"""OpenVINO's paged attention as a peer. It is what its own language-model pipeline runs."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from benchmarks import runtimes

_BLOCK = 32
_TYPES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16", torch.int32: "i32"}
_CAPABILITIES = {torch.float32: "FP32", torch.bfloat16: "BF16", torch.float16: "FP16"}


def _shared(tensor: Tensor) -> Any:
    openvino = runtimes.import_openvino()
    kind = getattr(openvino.Type, _TYPES[tensor.dtype])
    return openvino.Tensor(tensor.view(torch.uint8).numpy(), list(tensor.shape), kind)


def _model(dtype: torch.dtype, heads: int, kv_heads: int, channels: int, window: int) -> Any:
    openvino = runtimes.import_openvino()
    types, parameter = openvino.Type, openvino.opset13.parameter

    def number(value: float, kind: Any = types.i32) -> Any:
        return openvino.opset13.constant(value, kind)

    def empty(kind: Any = types.i32) -> Any:
        return openvino.op.Constant(kind, openvino.Shape([0]), [])

    data = getattr(types, _TYPES[dtype])
    tokens = [parameter([-1, count * channels], data) for count in (heads, kv_heads, kv_heads)]
    caches = [parameter([-1] * 4, types.dynamic) for _ in "kv"]
    tables = [parameter([-1], types.i32) for _ in range(4)]
    longest = parameter([], types.i32)
    scores = [number(channels**-0.5, types.f32), number(window), empty(types.f32), longest]
    # Eviction, rotation, sparsity, sinks and speculation are all off.
    unused = [empty(), empty(), empty(), empty(types.f32), empty(types.f32), number(0), number(0)]
    unused += [empty(data), number(0), *(empty() for _ in range(4)), empty(types.u8), empty()]
    inputs = [x.output(0) for x in (*tokens, *caches, *tables, *scores, *unused)]
    node = openvino.op._PagedAttentionExtension(inputs)
    for part in "kv":
        node.get_rt_info()[f"num_{part}_heads"] = kv_heads
        node.get_rt_info()[f"{part}_head_size"] = channels
    return openvino.Model([node.output(0)], [*tokens, *caches, *tables, longest])


def attention(
    q: Tensor, k: Sequence[Tensor], v: Sequence[Tensor], queries: Sequence[int], left: int | None
) -> Callable[[], Tensor]:
    """Causal attention of packed q over each sequence's K and V, `[Hkv, keys, D]`.

    A call also writes the new tokens to the cache, which the operator cannot be asked to skip.
    Where the CPU has no arithmetic in q's dtype, OpenVINO computes in float32 from a float16 cache.
    """
    kv_heads, _, channels = k[0].shape
    native = _CAPABILITIES[q.dtype] in runtimes.openvino_capabilities()
    dtype, stored = (q.dtype, q.dtype) if native else (torch.float32, torch.float16)
    model = _model(dtype, q.shape[1], kv_heads, channels, 0 if left is None else left + 1)
    request = runtimes.openvino_request(model, _TYPES[dtype], KV_CACHE_PRECISION=_TYPES[stored])

    keys = [x.shape[1] for x in k]
    pages = [-(-count // _BLOCK) for count in keys]
    blocks = torch.randperm(sum(pages), dtype=torch.int32)

    def cache(sequences: Sequence[Tensor]) -> Tensor:
        padded = [torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % _BLOCK)) for x in sequences]
        in_order = torch.cat(padded, dim=1).unflatten(1, (-1, _BLOCK)).transpose(0, 1)
        return torch.index_select(in_order, 0, blocks.argsort()).to(stored).contiguous()

    def newest(sequences: Sequence[Tensor]) -> Tensor:
        tails = [x[:, -count:] for x, count in zip(sequences, queries, strict=True)]
        return torch.cat(tails, dim=1).transpose(0, 1).flatten(1).to(dtype).contiguous()

    def integers(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32)

    past = integers(keys) - integers(queries)
    tables = past, integers([0, *accumulate(queries)]), blocks, integers([0, *accumulate(pages)])
    inputs = q.flatten(1).to(dtype), newest(k), newest(v), cache(k), cache(v), *tables
    for place, tensor in enumerate(inputs):
        request.set_input_tensor(place, _shared(tensor))
    longest = runtimes.import_openvino().Tensor(integers([max(keys)])[0].numpy())
    request.set_input_tensor(len(inputs), longest)
    output = torch.empty_like(inputs[0])
    request.set_output_tensor(0, _shared(output))

    def call(_alive: object = inputs) -> Tensor:
        request.infer(share_outputs=True)
        return output.view(q.shape)

    return call
