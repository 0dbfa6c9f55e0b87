"""Keeps `torch.compile` from writing to the wrong part of a tensor's storage.

torch loses a view's offset in two places: when a custom op writes to it, and when it shares storage
with another input of the graph. Neither raises.
"""

import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from gatherops._torch.versions import is_written


def written(op: Any, inputs: Sequence[Any]) -> list[Tensor]:
    """The tensors that a call writes to."""
    pairs = zip(op._schema.arguments, inputs, strict=True)
    return [tensor for argument, tensor in pairs if is_written(argument) and tensor is not None]


def schema_on_bases(op: Any) -> str:
    """An op's twin, which takes each view that it writes to as its base and a place in that."""
    arguments, results = str(op._schema).partition("(")[2].rsplit(") ->", 1)
    arguments = re.sub(r"!\) ", "!)? ", arguments)  # A base is given once, for its first view.
    return f"{op._opname.rstrip('_')}_on_bases({arguments}, SymInt[] places) ->{results}"


def on_bases(op: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """The twin's kernel or fake, from the op's."""

    def twin(*arguments: Any) -> Any:
        *inputs, places = arguments
        numbers = iter(places)
        bases = list(inputs)
        for index in numbers:
            base = bases[next(numbers)]
            rank, offset = next(numbers), next(numbers)
            shape, strides = ([next(numbers) for _ in range(rank)] for _ in range(2))
            axes = [(*axis, next(numbers)) for axis in zip(base.shape, base.stride(), strict=True)]
            if type(base) is Tensor and any(n > 1 and now != traced for n, now, traced in axes):
                raise RuntimeError(f"{op._opname}: the compiler changed the strides of a target")
            inputs[index] = base.as_strided(shape, strides, base.storage_offset() + offset)
        return kernel(*inputs)

    return twin


def functionalization_rule(
    op: Any, twin: Any, with_torch_writes: Callable[..., Any]
) -> Callable[..., Any]:
    """Never hand torch a view to write to.

    The twin writes in place. torch's own operators replay a view, and so serve where its place is
    unknown, but the compiler then tends to copy all of the base.
    """

    def rule(
        mode: FunctionalTensorMode, _: Any, types: Any, inputs: tuple[Any, ...], keywords: Any
    ) -> Any:
        targets = written(op, inputs)
        if all(_base_of(x) is x and _is_static(x.storage_offset()) for x in targets):
            return mode.__torch_dispatch__(op, types, inputs, keywords)
        with mode:
            if not all(map(_has_known_place, targets)):
                return with_torch_writes(*inputs)
            return twin(*_with_bases(op, inputs))

    return rule


def _with_bases(op: Any, inputs: Sequence[Any]) -> list[Any]:
    """The twin's arguments. Inductor would make two buffers of a temporary that is given twice."""
    arguments, places = list(inputs), []
    holders: dict[int, int] = {}
    for index, (argument, view) in enumerate(zip(op._schema.arguments, inputs, strict=True)):
        if is_written(argument) and view is not None:
            base = _base_of(view)
            holder = holders.setdefault(id(base), index)
            arguments[index] = base if holder == index else None
            places += [index, holder, *_place_of(view)]
    return [*arguments, places]


def _base_of(tensor: Tensor) -> Tensor:
    from torch._higher_order_ops.auto_functionalize import get_base

    base = get_base(tensor)
    return tensor if base is None else base


def _is_static(number: int | torch.SymInt) -> bool:
    return type(number) is int


def _has_known_place(view: Tensor) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    base = _base_of(view)
    return (
        base.dtype == view.dtype
        and _is_static(base.storage_offset())
        and not has_free_unbacked_symbols(view)
    )


def _place_of(view: Tensor) -> list[Any]:
    base = _base_of(view)
    offset = _from_symbols(view.storage_offset()) - base.storage_offset()
    return [view.dim(), offset, *view.shape, *view.stride(), *base.stride()]


def _from_symbols(number: Any) -> Any:
    """The same number, traced as arithmetic: Inductor takes any tensor's traced offset for 0."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    if _is_static(number):
        return number
    shapes, expression = number.node.shape_env, number.node.expr
    symbols = {x: shapes.create_symintnode(x, hint=None) for x in expression.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, symbols, expression)


def guard_offsets(targets: Sequence[Tensor]) -> None:
    """While Dynamo traces a write, make its graph recompile for inputs at other offsets.

    Inputs that may overlap are rebuilt from their base at the offsets of the first call.
    """
    if (frame := _traced_frame()) is not None:
        if torch.__version__ < "2.10":  # Dynamo then breaks the graph, and the call runs eagerly.
            raise NotImplementedError("gatherops compiles writes in place only from torch 2.10 on")
        for storage in {target.untyped_storage()._cdata for target in targets}:
            # At the end, as inputs are found when they are first used.
            frame.output.add_graph_finalizer(partial(_finalize, frame.output, storage))


def _traced_frame() -> Any:
    """Asked through Dynamo's own accessor, so that a rename in torch raises."""
    if "torch._dynamo" not in sys.modules:
        return None
    from torch._dynamo.symbolic_convert import InstructionTranslator

    current = InstructionTranslator.current_tx
    try:
        return current()
    except AttributeError:  # Dynamo has traced nothing on this thread.
        return None


def _finalize(graph: Any, storage: int, module: torch.fx.GraphModule) -> None:
    offsets = _guard_inputs(graph, storage)
    # The cache on disk knows a graph by its code, and not by its inputs' offsets. The note also
    # keeps it from serving what it compiled for a release without these rules.
    with module.graph.inserting_before(module.graph.output_node()):
        module.graph.call_function(torch._assert, (True, f"gatherops writes at {offsets}"))
    module.recompile()


def _guard_inputs(graph: Any, storage: int) -> list[int]:
    from torch._C._dynamo.guards import compute_overlapping_tensors
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource
    from torch._guards import StorageOverlap

    inputs = [
        x
        for x in graph.graphargs
        if isinstance(x.fake_tensor, Tensor) and x.fake_tensor.layout == torch.strided
        if x.fake_tensor.untyped_storage()._cdata == storage
    ]
    with graph.shape_env.suppress_guards():
        overlapping = compute_overlapping_tensors([x.fake_tensor for x in inputs])
    if len(overlapping) < 2:
        return []
    static = [x for x in inputs if _is_static(x.fake_tensor.storage_offset())]
    for x in static:
        offset = TensorPropertySource(x.source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
    guard = StorageOverlap([inputs[i].source for i in overlapping], [])
    graph.tracing_context.guards_context.aotautograd_guards.append(guard)
    return [x.fake_tensor.storage_offset() for x in static]
