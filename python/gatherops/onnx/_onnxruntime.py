"""Our ops as the nodes of plugins/onnxruntime."""

from collections.abc import Callable
from functools import partial
from typing import Any

from gatherops._ops.sparse import conv, map_ops
from gatherops._torch.op import ALL_OPS, Op
from gatherops.onnx._nodes import float64s, int64s, level_tables, node

DOMAIN = "gatherops"
_node = partial(node, DOMAIN)


def _as_input(value: Any) -> Any:
    if isinstance(value, float):
        return float64s([value])
    return float64s(value) if isinstance(value, (tuple, list)) else value


def _described(op: Op[Any, Any], args: Any) -> Any:
    """The node that follows from an `OpDef`."""
    assert op.op_def is not None
    named = dict(zip(op.signature.names, op.signature.flatten(args), strict=True))
    if "shape_list" in named:  # An attribute could not hold sizes that change between runs.
        named["spatial_shapes"], named["level_start_index"] = level_tables(args.levels)
        del named["shape_list"], named["start_list"]
    named |= {name: int64s([named[name]]) for name in op.op_def.sizes if named[name] is not None}
    inputs = [_as_input(named.pop(name)) for name in op.op_def.node_inputs]
    return _node(op.op_def.node, inputs, op.signature.num_results, **named)


def _kernel_map(window: map_ops.Window, *inputs: Any, **attributes: Any) -> Any:
    attributes |= window._asdict()
    coords, shape = attributes.pop("coords"), int64s(attributes.pop("spatial_shape"))
    return _node("KernelMap", (coords, shape, *inputs), 7, **attributes)


def _map_from_pairs(args: map_ops.PairArgs) -> Any:
    inputs = args.in_rows, args.out_rows, args.taps, int64s([args.num_in, args.num_out])
    return _node("MapFromPairs", inputs, 7, kernel_size=args.kernel_size)


def _conv(args: conv.ConvArgs | conv.FusedArgs) -> Any:
    residual, relu = (
        (args.residual, args.relu) if isinstance(args, conv.FusedArgs) else (None, False)
    )
    groups = max(args.features.shape[1] // max(args.weight.shape[-2], 1), 1)
    inputs = args.features, args.weight, *args.kmap, args.bias, residual
    return _node("SparseConv", inputs, relu=relu, groups=groups)


_BY_HAND: dict[str, Callable[[Any], Any]] = {
    "sparse_kernel_map": lambda args: _kernel_map(args.window, keep_repeats=args.keep_repeats),
    "sparse_kernel_map_onto": lambda args: _kernel_map(args.window, args.out_coords, args.offsets),
    "sparse_map_from_pairs": _map_from_pairs,
    "sparse_conv": _conv,
    "sparse_conv_fused": _conv,
}


def _translation(op: Op[Any, Any]) -> Callable[..., Any]:
    make_node = _BY_HAND.get(op.name, partial(_described, op))

    def translate(*inputs: Any) -> Any:
        return make_node(op.signature.unflatten(inputs))

    return translate


TRANSLATIONS = {
    op.overload: _translation(op)
    for op in ALL_OPS
    if op.name in _BY_HAND or (op.op_def and op.op_def.node)
}
