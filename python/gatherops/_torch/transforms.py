"""How our ops meet autograd and `vmap`.

The rules sit in the dispatcher, so they hold for exported programs and backward ops too.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from gatherops._torch.versions import is_written


@dataclass
class Gradient:
    """An op's backward pass, which returns the gradients of its leading inputs."""

    backward: Callable[..., Sequence[Tensor | None]] | None = None
    save: Callable[..., None] | None = None


def refuse_tangents(op_name: str, inputs: Iterable[Any]) -> None:
    """Raise if an input has a forward-mode tangent, which torch would drop without a word."""
    if forward_ad._current_level >= 0 and any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in inputs
    ):
        raise NotImplementedError(f"{op_name}: forward-mode differentiation is not supported")


def refuse_gradients(op_name: str, inputs: Iterable[Any]) -> None:
    """Raise if a call that writes in place would cut an input off from its gradient."""
    if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
        raise RuntimeError(
            f"{op_name}: writing in place has no gradient, but an argument requires one; "
            "call it under torch.no_grad()"
        )


def autograd_kernel(op: Any, gradient: Gradient) -> Callable[..., Any]:
    """Like the kernel of `register_autograd`, which fails under `torch.func` and drops tangents.

    As in torch's own ops, it records one level of differentiation and passes the call on.
    """
    name, writes = op._opname, op._schema.is_mutable

    def redispatch(keys: Any, inputs: Sequence[Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *inputs)

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, keys = arguments
        with _outer_levels_recording():
            output = redispatch(keys, inputs)
        if gradient.save is not None:
            gradient.save(ctx, inputs, output)
        return output

    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        assert gradient.backward is not None
        leading = gradient.backward(ctx, *incoming)
        return (*leading, *[None] * (len(ctx.needs_input_grad) - len(leading)))

    members = {
        "forward": staticmethod(forward),
        "backward": staticmethod(backward),
        "_compiled_autograd_key": staticmethod(torch.autograd.Function._compiled_autograd_key),
    }
    base = torch.autograd.function._SingleLevelFunction
    function: Any = type(f"gatherops_{name}", (base,), members)

    def kernel(keys: Any, *inputs: Any) -> Any:
        refuse_tangents(name, inputs)
        if torch.is_grad_enabled() and any(
            isinstance(x, Tensor) and x.requires_grad for x in inputs
        ):
            if writes:
                refuse_gradients(name, inputs)
            with enable_single_level_autograd_function():
                return function.apply(*inputs, keys)
        return redispatch(keys, inputs)

    return kernel


@contextlib.contextmanager
def _outer_levels_recording() -> Iterator[None]:
    """A Function's forward runs with both modes off, which would hide it from outer transforms."""
    if not torch._C._are_functorch_transforms_active():
        yield
        return
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def vmap_rule(op: Any) -> Callable[..., Any]:
    """Call the op on each slice. The kernels spread even one slice over all threads."""

    def rule(info: Any, axes: Sequence[Any], *inputs: Any) -> tuple[Any, Any]:
        if torch.Tag.dynamic_output_shape in op.tags:
            raise RuntimeError(f"{op._opname}: vmap cannot map a result whose size depends on data")
        arguments = zip(op._schema.arguments, inputs, axes, strict=False)
        if any(is_written(a) and x is not None and axis is None for a, x, axis in arguments):
            raise RuntimeError(f"{op._opname}: vmap must map every tensor that is written to")

        def sliced(index: int) -> Iterator[Any]:
            for x, axis in zip(inputs, axes, strict=True):
                yield x.select(axis, index) if isinstance(axis, int) else x

        results = [op(*sliced(index)) for index in range(info.batch_size)]
        if not op._schema.returns:
            return None, None
        if len(op._schema.returns) == 1:
            return torch.stack(results), 0
        stacks = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacks, (0,) * len(stacks)

    return rule
