"""Makes ONNX nodes while torch's exporter translates a graph."""

from collections.abc import Sequence
from typing import Any

import onnx
import onnxscript
from onnx.defs import OpSchema
from onnxscript import ir

from gatherops._ops.deform_attn.args import Levels

op: Any = onnxscript.opset18
_ANY_TENSOR = [
    f"tensor({name})"
    for name in ("float", "float16", "bfloat16", "double", "int32", "int64", "bool")
]
_KINDS = {int: OpSchema.AttrType.INT, list: OpSchema.AttrType.INTS, str: OpSchema.AttrType.STRING}


def node(domain: str, name: str, inputs: Sequence[Any], outputs: int = 1, **settings: Any) -> Any:
    """A node that ONNX has no schema for. Inputs and settings that are None are left out."""
    attributes = {
        key: int(x) if isinstance(x, bool) else list(x) if isinstance(x, (tuple, list)) else x
        for key, x in settings.items()
        if x is not None
    }
    optional = OpSchema.FormalParameterOption.Optional
    ins, outs = [f"in{i}" for i in range(len(inputs))], [f"out{i}" for i in range(outputs)]
    schema = OpSchema(
        name,
        domain,
        1,
        inputs=[OpSchema.FormalParameter(x, x.upper(), param_option=optional) for x in ins],
        outputs=[OpSchema.FormalParameter(x, x.upper()) for x in outs],
        type_constraints=[(x.upper(), _ANY_TENSOR, "") for x in (*ins, *outs)],
        attributes=[OpSchema.Attribute(key, _KINDS[type(x)]) for key, x in attributes.items()],
    )
    opset = onnxscript.values.Opset(domain, 1)
    return onnxscript.values.Op(opset, name, schema)(*inputs, **attributes)


def int64s(numbers: Sequence[Any]) -> Any:
    """A vector of numbers, some of which may be sizes that are known only at run time."""
    if all(isinstance(x, int) for x in numbers):
        return op.Constant(value=ir.tensor(list(numbers), dtype=ir.DataType.INT64))
    parts = (int64s([x]) if isinstance(x, int) else op.Reshape(x, int64s([1])) for x in numbers)
    return op.Concat(*parts, axis=0)


def float64s(numbers: Sequence[float]) -> Any:
    """An attribute would have only 32 bits."""
    return op.Constant(value=ir.tensor(list(numbers), dtype=ir.DataType.DOUBLE))


def level_tables(levels: Levels) -> tuple[Any, Any]:
    """`[L, 2]`, and `[L]` or None, in int64."""
    shapes, starts, shape_list, start_list, _ = levels
    if shape_list is not None:
        shapes = op.Reshape(int64s(shape_list), int64s([-1, 2]))
    if start_list is not None:
        starts = int64s(start_list)
    wide = onnx.TensorProto.INT64
    return op.Cast(shapes, to=wide), None if starts is None else op.Cast(starts, to=wide)
