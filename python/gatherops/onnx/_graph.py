"""Runs torch's exporter with a target's translations."""

import re
from typing import Any

import torch

from gatherops._torch import onnx_target
from gatherops.onnx import _bodies, _onnxruntime, _tensorrt

_TRANSLATIONS: dict[str, Any] = {
    "onnxruntime": _onnxruntime.TRANSLATIONS,
    "tensorrt": _tensorrt.TRANSLATIONS,
}
_UNTRANSLATED = re.compile(r"No ONNX function found for <OpOverload\(op='gatherops\.(\w+)'")


def export(model: torch.nn.Module, args: Any, target: str, options: dict[str, Any]) -> Any:
    """Returns the `ONNXProgram`."""
    table = _TRANSLATIONS[target] | (options.pop("custom_translation_table", None) or {})
    try:
        with onnx_target.exporting_for(target):
            program: Any = torch.onnx.export(
                model, args, dynamo=True, custom_translation_table=table, **options
            )
    except torch.onnx.OnnxExporterError as error:
        if missing := _UNTRANSLATED.search(str(error)):
            raise ValueError(
                f"gatherops.onnx.export: the model must call only operators that {target} can "
                f"run, got gatherops.{missing[1]}"
            ) from error
        raise
    _bodies.add_to(program.model)
    for node in program.model.graph.all_nodes():
        program.model.opset_imports.setdefault(node.domain, 1)
    return program
