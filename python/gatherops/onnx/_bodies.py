"""Gives each deformable node its formula as an ONNX function.

ONNX Runtime runs our kernel where the library is registered, and otherwise the function.
"""

from typing import Any, NamedTuple

import onnx
import torch
from onnxscript import ir
from torch import Tensor

from gatherops._deform_attn_formula import formula, fused_formula
from gatherops.onnx._onnxruntime import DOMAIN

_DTYPES = {
    ir.DataType.FLOAT: torch.float32,
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    ir.DataType.DOUBLE: torch.float64,
}


class _Form(NamedTuple):
    """All that a formula fixes. The first two axes of each floating input stay free."""

    is_fused: bool
    floats: tuple[tuple[torch.dtype, tuple[int, ...]], ...]
    counts: tuple[int, ...] | None
    discrete: bool
    has_starts: bool


def _form_of(node: Any) -> _Form:
    is_fused = node.op_type == "FusedDeformAttn"
    floats = tuple((_DTYPES[x.dtype], tuple(x.shape[2:])) for x in node.inputs[: 3 + is_fused])
    if not all(isinstance(size, int) for _, sizes in floats for size in sizes):
        raise ValueError(
            "gatherops.onnx.export: deformable attention's heads, channels, levels and points must "
            f"be constants, got {[str(x.shape) for x in node.inputs[: len(floats)]]}"
        )
    counts = node.attributes.get("points_per_level")
    return _Form(
        is_fused,
        floats,
        None if counts is None else tuple(counts.value),
        not is_fused and bool(node.attributes["discrete"].value),
        len(node.inputs) == (7 if is_fused else 5),
    )


class _Formula(torch.nn.Module):
    """Takes a node's inputs."""

    def __init__(self, form: _Form) -> None:
        super().__init__()
        self.form = form

    def forward(self, inputs: list[Tensor]) -> Tensor:
        given = inputs if self.form.has_starts else [*inputs, None]
        if not self.form.is_fused:
            return formula(*given, None, None, self.form.counts, self.form.discrete)  # type: ignore[call-arg]
        *floats, box_scale, shapes, starts = given
        return fused_formula(*floats, shapes, starts, None, None, self.form.counts, box_scale)


def _export_formula(form: _Form, opset: int) -> onnx.ModelProto:
    levels = len(form.counts) if form.counts else form.floats[-1][1][1]
    inputs = [
        torch.zeros(2, 5 if i == 0 else 3, *sizes, dtype=dtype)
        for i, (dtype, sizes) in enumerate(form.floats)
    ]
    inputs += [torch.ones(1, dtype=torch.float64)] * form.is_fused
    inputs += [torch.ones(levels, 2).long(), *[torch.zeros(levels).long()] * form.has_starts]
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    shapes = [free if i < len(form.floats) else None for i in range(len(inputs))]
    program = torch.onnx.export(
        _Formula(form).eval(),
        (inputs,),
        dynamic_shapes=(shapes,),
        opset_version=opset,
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def _function(node: Any, form: _Form, opset: int) -> Any:
    model = _export_formula(form, opset)
    graph = model.graph
    # A function has no initialisers.
    constants = [
        onnx.helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer
    ]
    for step in graph.node:
        step.ClearField("metadata_props")
    function = onnx.helper.make_function(
        DOMAIN,
        node.op_type,
        [x.name for x in graph.input],
        [x.name for x in graph.output],
        [*constants, *graph.node],
        model.opset_import,
        attributes=list(node.attributes),
        overload=node.overload,
    )
    return ir.serde.deserialize_function(function)


def add_to(model: Any) -> None:
    """Nodes of one form share a function, which their `overload` names."""
    overloads: dict[_Form, str] = {}
    for node in model.graph.all_nodes():
        if node.domain != DOMAIN or not node.op_type.endswith("DeformAttn"):
            continue
        form = _form_of(node)
        is_new = form not in overloads
        node.overload = overloads.setdefault(form, f"form{len(overloads)}")
        if is_new:
            function = _function(node, form, model.opset_imports[""])
            model.functions[function.identifier()] = function
