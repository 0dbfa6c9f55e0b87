"""Gives each kind of deformable node its formula, as one ONNX function for all shapes and settings.

ONNX Runtime runs our kernel where the library is registered, and otherwise the function. Before
1.27 it knows a function by its name alone, so two nodes of one kind cannot have different ones.
"""

import itertools
import math
from typing import Any

from onnxscript import ir

from gatherops.onnx._onnxruntime import DOMAIN

_INT64, _BOOL = ir.DataType.INT64, ir.DataType.BOOL
# Each node's inputs, up to the optional starts of the levels.
_INPUTS = {
    "DeformAttn": ("value", "locations", "weights", "shapes"),
    "FusedDeformAttn": ("value", "references", "offsets", "logits", "box_scale", "shapes"),
}
_POINT_INPUTS = ("locations", "weights", "offsets", "logits")


class _Builder:
    """`builder.Add(a, b)` appends a node. An int or a list is int64, and a float is `wide`."""

    def __init__(self, wide: ir.DataType, prefix: str) -> None:
        self.nodes: list[Any] = []
        self.wide, self._prefix = wide, prefix

    def __getattr__(self, kind: str) -> Any:
        def append(*inputs: Any, **attributes: Any) -> Any:
            return self.append(ir.node(kind, list(map(self._value, inputs)), attributes))

        return append

    def append(self, node: Any) -> Any:
        node.name = node.outputs[0].name = f"{self._prefix}_{len(self.nodes)}"
        self.nodes.append(node)
        return node.outputs[0]

    def _value(self, given: Any) -> Any:
        if isinstance(given, ir.Value):
            return given
        dtype = self.wide if isinstance(given, float) else _INT64
        return self.Constant(value=ir.tensor(given, dtype=dtype))

    def setting(self, name: str, kind: ir.AttributeType) -> Any:
        """An attribute of the node that calls the function."""
        field = "value_ints" if kind is ir.AttributeType.INTS else "value_int"
        return self.append(ir.Node("", "Constant", [], [ir.RefAttr(field, name, kind)]))

    def size(self, tensor: Any, axis: int) -> Any:
        return self.Gather(self.Shape(tensor), axis)

    def up_to(self, count: Any) -> Any:
        return self.Range(0, count, 1)

    def column(self, tensor: Any, index: int) -> Any:
        return self.Gather(tensor, index, axis=-1)

    def all_of(self, first: Any, *others: Any) -> Any:
        return self.And(first, self.all_of(*others)) if others else first

    def zero_if(self, holds: Any, rule: str) -> Any:
        """ONNX has no assertions, but a Gather fails out of range, and its name is reported."""
        breaks = self.ReduceMax(self.Cast(self.Not(holds), to=_INT64), keepdims=0)
        zero = self.Gather([0], breaks)
        zero.producer().name = f"{self._prefix}: {rule}"
        return zero


def _starts_of(op: _Builder, value: Any, shapes: Any) -> Any:
    """For levels that follow one another."""
    areas = op.Mul(op.column(shapes, 0), op.column(shapes, 1))
    fill = op.Equal(op.ReduceSum(areas, keepdims=0), op.size(value, 1))
    zero = op.zero_if(fill, "the levels must have as many pixels as the value")
    return op.Add(op.CumSum(areas, 0, exclusive=1), zero)


def _points_on_one_axis(op: _Builder, points: Any, weights: Any) -> tuple[Any, Any]:
    """As `[B, Q, M, K, 2]` and `[B, Q, M, K]`."""
    count = op.ReduceProd(op.Shape(weights, start=3))
    shape = op.Concat(op.Shape(weights, end=3), count, axis=0)
    points = op.Reshape(op.Cast(points, to=op.wide), op.Concat(shape, [2], axis=0), allowzero=1)
    return points, op.Reshape(op.Cast(weights, to=op.wide), shape, allowzero=1)


def _levels_of_points(op: _Builder, weights: Any, shapes: Any) -> tuple[Any, Any]:
    """Each point's level, and how many points that level has."""
    listed = op.setting("points_per_level", ir.AttributeType.INTS)
    total, levels = op.size(weights, 3), op.Shape(shapes, end=1)
    counts = op.Expand(op.Where(op.Less(listed, 0), op.Div(total, levels), listed), levels)
    passed = op.GreaterOrEqual(op.Unsqueeze(op.up_to(total), [1]), op.CumSum(counts, 0))
    level = op.ReduceSum(op.Cast(passed, to=_INT64), [1], keepdims=0)
    return level, op.Gather(counts, level)


def _locations(op: _Builder, given: dict[str, Any], offsets: Any, level: Any, count: Any) -> Any:
    """From reference points, or from boxes."""
    references = op.Cast(given["references"], to=op.wide)
    own = op.Min(level, op.Sub(op.size(references, 2), 1))
    each = op.Unsqueeze(op.Gather(references, own, axis=2), [2])
    centres, extents = op.Gather(each, [0, 1], axis=-1), op.Gather(each, [-2, -1], axis=-1)
    sides = op.Cast(op.Gather(op.Gather(given["shapes"], level), [1, 0], axis=1), to=op.wide)
    shares = op.Div(op.Cast(given["box_scale"], to=op.wide), op.Cast(count, to=op.wide))
    in_boxes = op.Mul(op.Mul(offsets, op.Unsqueeze(shares, [1])), extents)
    has_boxes = op.Equal(op.size(references, 3), 4)
    return op.Add(centres, op.Where(has_boxes, in_boxes, op.Div(offsets, sides)))


def _neighbours(op: _Builder, location: Any, size: Any, discrete: Any) -> list[tuple[Any, ...]]:
    """The two pixels of a point along one axis, each with its share and whether it is read."""
    finite = op.Less(op.Abs(location), math.inf)
    bounded = op.Min(op.Max(op.Where(finite, location, 0.0), -2.0), 2.0)
    position = op.Sub(op.Mul(bounded, op.Cast(size, to=op.wide)), 0.5)
    floor = op.Floor(position)
    fraction = op.Where(discrete, 0.0, op.Sub(position, floor))
    before = op.Cast(floor, to=_INT64)
    nearest = op.Min(op.Max(op.Add(before, 1), 0), op.Sub(size, 1))
    first = op.Where(discrete, nearest, before)
    second = op.Where(discrete, -1, op.Add(before, 1))
    return [
        (pixel, share, op.all_of(finite, op.GreaterOrEqual(pixel, 0), op.Less(pixel, size)))
        for pixel, share in ((first, op.Sub(1.0, fraction)), (second, fraction))
    ]


def _sample(
    op: _Builder, given: dict[str, Any], locations: Any, weights: Any, level: Any, discrete: Any
) -> Any:
    value, starts = given["value"], given["starts"]
    batch, pixels, heads = (op.size(value, axis) for axis in range(3))
    heights, widths = op.column(given["shapes"], 0), op.column(given["shapes"], 1)
    fit = op.all_of(
        op.GreaterOrEqual(op.Min(heights, widths, starts), 0),
        op.LessOrEqual(op.Add(starts, op.Mul(heights, widths)), pixels),
    )
    starts = op.Add(starts, op.zero_if(fit, "each level must lie within the value"))
    height, width, start = (op.Gather(table, level) for table in (heights, widths, starts))

    # Row 0 is zeros, for whatever reads nothing: a zero weight would let a NaN pixel through.
    rows = op.Pad(op.Flatten(op.Cast(value, to=op.wide), axis=3), [1, 0, 0, 0])
    first_pixels = op.Add(op.Unsqueeze(op.Mul(op.up_to(batch), pixels), [1, 2, 3]), start)
    first_rows = op.Add(op.Mul(first_pixels, heads), op.Unsqueeze(op.Add(op.up_to(heads), 1), [1]))
    terms = []
    for (x, x_share, has_x), (y, y_share, has_y) in itertools.product(
        _neighbours(op, op.column(locations, 0), width, discrete),
        _neighbours(op, op.column(locations, 1), height, discrete),
    ):
        inside = op.And(has_x, has_y)
        row = op.Add(first_rows, op.Mul(op.Add(op.Mul(y, width), x), heads))
        shares = op.Where(inside, op.Mul(op.Mul(weights, x_share), y_share), 0.0)
        corners = op.Gather(rows, op.Where(inside, row, 0))
        terms.append(op.MatMul(op.Unsqueeze(shares, [3]), corners))
    total = op.Add(op.Add(*terms[:2]), op.Add(*terms[2:]))
    shape = op.Concat(op.Shape(total, end=2), op.ReduceProd(op.Shape(value, start=2)), axis=0)
    return op.CastLike(op.Reshape(total, shape, allowzero=1), value)


def _function(kind: str, has_starts: bool, wide: ir.DataType, opset: int) -> ir.Function:
    op = _Builder(wide, kind)
    inputs = {name: ir.Value(name=name) for name in (*_INPUTS[kind], *["starts"] * has_starts)}
    given = dict(inputs)
    if not has_starts:
        given["starts"] = _starts_of(op, given["value"], given["shapes"])
    # A negative count stands for equal ones.
    attributes = [ir.AttrInt64s("points_per_level", [-1])]
    points, weights = _points_on_one_axis(
        op, *(given[name] for name in _INPUTS[kind] if name in _POINT_INPUTS)
    )
    level, count = _levels_of_points(op, weights, given["shapes"])
    if kind == "FusedDeformAttn":
        points, weights = _locations(op, given, points, level, count), op.Softmax(weights, axis=3)
        discrete = op.Cast(0, to=_BOOL)
    else:
        attributes.append(ir.AttrInt64("discrete", 0))
        discrete = op.Cast(op.setting("discrete", ir.AttributeType.INT), to=_BOOL)
    output = _sample(op, given, points, weights, level, discrete)
    graph = ir.Graph(list(inputs.values()), [output], nodes=op.nodes, opset_imports={"": opset})
    return ir.Function(DOMAIN, kind, graph=graph, attributes=attributes)


def add_to(model: Any) -> None:
    """Add a function for each kind of node that the model has."""
    for kind, names in _INPUTS.items():
        nodes = [x for x in model.graph.all_nodes() if (x.domain, x.op_type) == (DOMAIN, kind)]
        if not nodes:
            continue
        is_double = any(node.inputs[0].dtype == ir.DataType.DOUBLE for node in nodes)
        wide = ir.DataType.DOUBLE if is_double else ir.DataType.FLOAT
        without_starts = [node for node in nodes if len(node.inputs) == len(names)]
        has_starts = len(without_starts) < len(nodes)
        for number, node in enumerate(without_starts if has_starts else ()):
            op = _Builder(wide, f"{kind}_starts_{number}")
            starts = _starts_of(op, node.inputs[0], node.inputs[-1])
            node.graph.insert_before(node, op.nodes)
            node.resize_inputs(len(names) + 1)
            node.replace_input_with(len(names), starts)
        function = _function(kind, has_starts, wide, model.opset_imports[""])
        model.functions[function.identifier()] = function
    # A function's attributes have had defaults since this version.
    model.ir_version = max(model.ir_version, 9)
