"""Deformable attention as the node of the plugin that TensorRT ships."""

from typing import Any

from onnx import TensorProto

from gatherops._ops.deform_attn.plain import forward_op
from gatherops.onnx._nodes import int64s, level_tables, node, op

PLUGIN = "MultiscaleDeformableAttnPlugin_TRT"


def _deform_attn(*inputs: Any) -> Any:
    args = forward_op.signature.unflatten(inputs)
    value: Any = args.value
    locations, weights, counts = (
        args.sampling_locations,
        args.attention_weights,
        args.levels.points_per_level,
    )
    shapes, starts = level_tables(args.levels)
    if starts is None:
        pixels = op.ReduceProd(shapes, int64s([1]), keepdims=0)
        starts = op.CumSum(pixels, op.Constant(value_int=0), exclusive=1)
    # Its floats have one type. Narrowing the locations would move the points.
    floats, dtype = [value, locations, weights], value.dtype
    is_mixed = any(x.dtype != dtype for x in floats)
    if is_mixed:
        floats = [op.Cast(x, to=TensorProto.FLOAT) for x in floats]
    if counts is not None:
        by_level = [0, 0, 0, len(counts), counts[0]]
        floats[1] = op.Reshape(floats[1], int64s([*by_level, 2]))
        floats[2] = op.Reshape(floats[2], int64s(by_level))
    levels = (op.Cast(x, to=TensorProto.INT32) for x in (shapes, starts))
    by_head = node(
        "trt.plugins",
        PLUGIN,
        (floats[0], *levels, *floats[1:]),
        plugin_version="2",
        plugin_namespace="",
    )
    by_head.dtype = floats[0].dtype if not is_mixed else type(dtype).FLOAT
    output = op.Reshape(by_head, int64s([0, 0, -1]))
    return op.Cast(output, to=int(dtype)) if is_mixed else output


TRANSLATIONS = {forward_op.overload: _deform_attn}
