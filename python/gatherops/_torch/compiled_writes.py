"""Keeps `torch.compile` from writing to the wrong part of a tensor's storage.

torch loses a view's offset in two places: when a custom op writes to it, and when it shares storage
with another input of the graph. Neither raises.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gatherops._torch import private
from gatherops._torch.signature import Signature


def written(signature: Signature[Any], inputs: Sequence[Any]) -> list[Tensor]:
    """The tensors that a call writes to."""
    return [inputs[index] for index in signature.written if inputs[index] is not None]


def twin_signature(signature: Signature[Any]) -> Signature[Any]:
    """An op's twin, which takes each view that it writes to as its base and its layout in that.

    The layouts come first, so that the op can gain arguments at its end.
    """
    # A base is given once, for its first view.
    rest = re.sub(r"!\) ", "!)? ", signature.schema.partition("(")[2])
    schema = f"{signature.name.rstrip('_')}_in_bases(SymInt[] layouts, {rest}"
    return signature.with_leading(schema, "layouts")


def in_bases(twin: Signature[Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The twin's kernel or fake, from the op's."""

    def on_views(layouts: Sequence[Any], *bases: Any) -> Any:
        numbers, inputs = iter(layouts), list(bases)
        for index in numbers:
            base = bases[next(numbers)]
            rank, offset = next(numbers), next(numbers)
            shape, strides = ([next(numbers) for _ in range(rank)] for _ in range(2))
            axes = [(*axis, next(numbers)) for axis in zip(base.shape, base.stride(), strict=True)]
            if type(base) is Tensor and any(n > 1 and now != traced for n, now, traced in axes):
                raise RuntimeError(f"{twin.name}: the compiler changed the strides of a target")
            inputs[index] = base.as_strided(shape, strides, base.storage_offset() + offset)
        return kernel(*inputs)

    return on_views


def functionalization_rule(
    signature: Signature[Any], op: Any, twin: Any, with_torch_writes: Callable[..., Any]
) -> Callable[..., Any]:
    """Never hand torch a view to write to.

    The twin writes in place. torch's own operators replay a view, and so serve where its layout is
    unknown, but the compiler then tends to copy all of the base.
    """

    def rule(mode: Any, _: Any, types: Any, inputs: tuple[Any, ...], keywords: Any) -> Any:
        targets = written(signature, inputs)
        if all(_base_of(x) is x and _is_static(x.storage_offset()) for x in targets):
            return mode.__torch_dispatch__(op, types, inputs, keywords)
        with mode:
            if not all(map(_has_known_layout, targets)):
                return with_torch_writes(*inputs)
            return twin(*_with_bases(signature, inputs))

    return rule


def _with_bases(signature: Signature[Any], inputs: Sequence[Any]) -> list[Any]:
    """The twin's arguments. Inductor would make two buffers of a temporary that is given twice."""
    arguments, layouts = list(inputs), []
    holders: dict[int, int] = {}
    for index in signature.written:
        if (view := inputs[index]) is not None:
            base = _base_of(view)
            holder = holders.setdefault(id(base), index)
            arguments[index] = base if holder == index else None
            layouts += [index, holder, *_layout_of(view)]
    return [layouts, *arguments]


def _base_of(tensor: Tensor) -> Tensor:
    base = private.get_base(tensor)
    return tensor if base is None else base


def _is_static(number: int | torch.SymInt) -> bool:
    return type(number) is int


def _has_known_layout(view: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    base = _base_of(view)
    return (
        base.dtype == view.dtype
        and _is_static(base.storage_offset())
        and not has_free_unbacked_symbols(view)
    )


def _layout_of(view: Tensor) -> list[Any]:
    base = _base_of(view)
    offset = _from_symbols(view.storage_offset()) - base.storage_offset()
    return [view.dim(), offset, *view.shape, *view.stride(), *base.stride()]


def _from_symbols(number: Any) -> Any:
    """The same number, traced as arithmetic: Inductor takes any tensor's traced offset for 0."""
    if _is_static(number):
        return number
    shapes, expression = number.node.shape_env, number.node.expr
    symbols = {x: shapes.create_symintnode(x, hint=None) for x in expression.free_symbols}
    return private.sympy_interp(private.PythonReferenceAnalysis, symbols, expression)


def guard_offsets(targets: Sequence[Tensor]) -> None:
    """While Dynamo traces a write, make its graph recompile for inputs at other offsets.

    Inputs that may overlap are rebuilt from their base at the offsets of the first call.
    """
    private.require(private.FunctionalTensorMode)  # Without it, our rule is not registered.
    if (frame := private.traced_frame()) is not None:
        if torch.__version__ < "2.10":  # Dynamo then breaks the graph, and the call runs eagerly.
            raise NotImplementedError("gatherops compiles writes in place only from torch 2.10 on")
        for storage in {private.storage_id(target) for target in targets}:
            # At the end, as inputs are found when they are first used.
            frame.output.add_graph_finalizer(partial(_finalize, frame.output, storage))


def _finalize(graph: Any, storage: int, module: torch.fx.GraphModule) -> None:
    offsets = _guard_inputs(graph, storage)
    # The cache on disk knows a graph by its code, and not by its inputs' offsets. The note also
    # keeps it from serving what it compiled for a release without these rules.
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(
            private.assert_in_graph, (True, f"gatherops writes at {offsets}")
        )
    module.recompile()


def _guard_inputs(graph: Any, storage: int) -> list[int]:
    inputs = [
        x
        for x in graph.graphargs
        if isinstance(x.fake_tensor, Tensor) and x.fake_tensor.layout == torch.strided
        if private.storage_id(x.fake_tensor) == storage
    ]
    with graph.shape_env.suppress_guards():
        overlapping = private.compute_overlapping_tensors([x.fake_tensor for x in inputs])
    if len(overlapping) < 2:
        return []
    static = [x for x in inputs if _is_static(x.fake_tensor.storage_offset())]
    for x in static:
        offset = private.TensorPropertySource(x.source, private.TensorProperty.STORAGE_OFFSET)
        private.install_guard(offset.make_guard(private.GuardBuilder.EQUALS_MATCH))
    guard = private.StorageOverlap([inputs[i].source for i in overlapping], [])
    graph.tracing_context.guards_context.aotautograd_guards.append(guard)
    return [x.fake_tensor.storage_offset() for x in static]
