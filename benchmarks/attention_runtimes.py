"""The fused attention of ONNX Runtime and of OpenVINO, as peers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks import openvino_paged, runtimes
from gatherops._cli.bench.attention import Inputs, Problem, Workload, explicit_mask, peer_call
from gatherops._cli.bench.case import Call, Contender


def _openvino_batch(workload: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """For prefill, its inputs are transposed and its KV heads repeated beforehand."""
    batch, kv_heads, keys, channels = k.shape
    queries = len(q) // batch
    if queries == 1:
        decode = runtimes.openvino_attention(
            q.view(batch, kv_heads, -1, channels), k, v, None, False
        )
        return lambda: decode()[0].view(q.shape)
    by_head = q.view(batch, queries, -1, channels).transpose(1, 2).contiguous()
    k, v = (x.repeat_interleave(q.shape[1] // kv_heads, dim=1) for x in (k, v))
    mask = explicit_mask(workload, queries, keys)
    prefill = runtimes.openvino_attention(by_head, k, v, mask, mask is None)
    return lambda: prefill()[0].transpose(1, 2).reshape(q.shape)


def _onnxruntime_batch(workload: Workload, q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    return runtimes.group_query_attention(q.view(len(k), -1, *q.shape[1:]), k, v, workload.left)


def _openvino_paged(workload: Workload, inputs: Inputs) -> Call:
    queries = [count for count, _ in workload.sequences]
    call = openvino_paged.attention(inputs.q, inputs.k, inputs.v, queries, workload.left)
    return lambda: [call()]


def contenders(problem: Problem) -> list[Contender]:
    """Those that have a kernel for the problem's dtype."""
    workload, inputs, tolerance = problem.workload, problem.inputs, problem.tolerance
    dtype, contenders = inputs.q.dtype, []
    if dtype != torch.bfloat16:  # Its CPU kernel has none.
        prepare = partial(peer_call, _onnxruntime_batch, workload, inputs)
        contenders.append(Contender("onnxruntime", prepare, ("onnxruntime", "onnx"), tolerance))
    if dtype == torch.float32:
        prepare = partial(peer_call, _openvino_batch, workload, inputs)
        contenders.append(Contender("openvino", prepare, ("openvino",), tolerance))
    prepare = partial(_openvino_paged, workload, inputs)
    contenders.append(Contender("openvino-paged", prepare, ("openvino",), tolerance))
    return contenders
