"""ONNX Runtime and OpenVINO as peers, on a fused operator or an exported PyTorch formula."""

import contextlib
import functools
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gatherops._cli.bench.case import Call, Contender


class Calling(torch.nn.Module):
    """A function as a module for the exporter. `owner` holds the parameters that it uses."""

    def __init__(self, function: Callable[..., Any], owner: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, *tensors: Tensor) -> Any:
        """Call it."""
        return self.function(*tensors)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Keeps the exporter's progress and warnings out of the table."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore")
        yield


def _export(formula: Callable[..., Any], inputs: Sequence[Tensor]) -> bytes:
    with quietly():
        program = torch.onnx.export(
            Calling(formula).eval(), tuple(inputs), dynamo=True, opset_version=23
        )
    assert program is not None
    return bytes(program.model_proto.SerializeToString())


def _session(model: bytes, library: str | None = None) -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run, but must not go on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if library is not None:
        options.register_custom_ops_library(library)
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def group_query_attention(
    q: Tensor, k: Tensor, v: Tensor, left: int | None
) -> Callable[[], Tensor]:
    """ONNX Runtime's fused causal attention, its cache bound in place.

    q is `[B, Sq, H, D]`; k and v are `[B, Hkv, Sk, D]`, and end with the queries' own keys.
    """
    from onnx import helper

    batch, queries, heads, _ = q.shape
    _, kv_heads, keys, _ = k.shape
    tensors = {
        "query": q.flatten(2),
        "key": k[:, :, -queries:].transpose(1, 2).flatten(2).contiguous(),
        "value": v[:, :, -queries:].transpose(1, 2).flatten(2).contiguous(),
        "past_key": k.clone(),
        "past_value": v.clone(),
        "seqlens_k": torch.full((batch,), keys - 1, dtype=torch.int32),
        "total_sequence_length": torch.tensor([keys], dtype=torch.int32),
    }
    results = {
        "output": torch.empty_like(tensors["query"]),
        "present_key": tensors["past_key"],
        "present_value": tensors["past_value"],
    }

    def declare(named: dict[str, Tensor]) -> list[Any]:
        kinds = (helper.np_dtype_to_tensor_dtype(x.numpy().dtype) for x in named.values())
        return list(
            map(helper.make_tensor_value_info, named, kinds, (x.shape for x in named.values()))
        )

    node = helper.make_node(
        "GroupQueryAttention",
        list(tensors),
        list(results),
        domain="com.microsoft",
        num_heads=heads,
        kv_num_heads=kv_heads,
        local_window_size=-1 if left is None else left + 1,
    )
    graph = helper.make_graph([node], "attention", declare(tensors), declare(results))
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    session = _session(
        helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    )
    binding = session.io_binding()
    for named, bind in ((tensors, binding.bind_input), (results, binding.bind_output)):
        for name, tensor in named.items():
            bind(name, "cpu", 0, tensor.numpy().dtype, tensor.shape, tensor.data_ptr())

    def call(_alive: object = tensors) -> Tensor:
        session.run_with_iobinding(binding)
        return results["output"].view(-1, *q.shape[2:])

    return call


def in_onnxruntime(model: bytes, inputs: Sequence[Tensor], library: str | None = None) -> Call:
    """A run of the graph, on as many threads as torch has."""
    session = _session(model, library)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: [torch.from_numpy(array) for array in session.run(None, feed)]


def import_openvino() -> Any:
    """Importing OpenVINO reports home, unless its telemetry package fails to import."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


def openvino_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> Call:
    """OpenVINO's fused attention, on contiguous `[B, H, S, D]`."""
    openvino = import_openvino()
    inputs = [q, k, v, *([] if mask is None else [mask])]
    slots = [openvino.opset13.parameter(list(x.shape), x.numpy().dtype) for x in inputs]
    node = openvino.opset13.scaled_dot_product_attention(*slots, causal=causal)
    return _openvino(openvino.Model([node], slots), inputs)


def openvino_capabilities() -> list[str]:
    """The number formats, such as "BF16", that OpenVINO computes in on this CPU."""
    return list(import_openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"))


def openvino_request(model: Any, precision: str = "f32", **more: str) -> Any:
    """Compile a model for torch's thread count. Left alone, it drops to bfloat16 where it can."""
    core = import_openvino().Core()
    model = core.read_model(model) if isinstance(model, bytes) else model
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
    }
    return core.compile_model(model, "CPU", settings | more).create_infer_request()


def _openvino(model: Any, inputs: Sequence[Tensor]) -> Call:
    request = openvino_request(model)
    arrays = [tensor.numpy() for tensor in inputs]

    def call() -> list[Tensor]:
        outputs = request.infer(arrays, share_inputs=True, share_outputs=True)
        return [torch.from_numpy(array) for array in outputs.values()]

    return call


def contenders(formula: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Contender]:
    """Both runtimes on one export of `formula`, with fixed shapes."""
    model = functools.cache(lambda: _export(formula, inputs))
    return [
        Contender(
            "onnxruntime", lambda: in_onnxruntime(model(), inputs), ("onnxruntime", "onnxscript")
        ),
        Contender("openvino", lambda: _openvino(model(), inputs), ("openvino", "onnxscript")),
    ]
