"""How our ops meet autograd and `vmap`.

The rules sit in the dispatcher, so they hold for exported programs and backward ops too.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gatherops._torch import private
from gatherops._torch.signature import Args, Signature

Results = TypeVar("Results")


@dataclass
class Gradient(Generic[Args, Results]):
    """An op's backward pass. Arguments are named as in its schema.

    Attributes:
        backward: Takes the arguments, the names of those that need a gradient, the kept tensors and
            each result's gradient. It returns gradients by name.
        drops: Given the first two of those, it names the tensors that `backward` can do without.
            They are not saved, and reach it as None.
        keeps: Picks the results that `backward` needs.
    """

    backward: Callable[..., dict[str, Tensor | None]] | None = None
    drops: Callable[[Args, Collection[str]], Collection[str]] | None = None
    keeps: Callable[[Args, Results], Sequence[Tensor | None]] | None = None

    def save(
        self, ctx: Any, signature: Signature[Args], inputs: Sequence[Any], results: Results
    ) -> None:
        """For an autograd function whose first inputs are the op's."""
        args, inputs = signature.unflatten(inputs), signature.completed(inputs)
        names = signature.names
        ctx.needs = [name for name, x in zip(names, ctx.needs_input_grad, strict=False) if x]
        ctx.num_inputs = len(ctx.needs_input_grad)
        dropped = self.drops(args, ctx.needs) if self.drops else ()
        ctx.indices = [
            i for i, x in enumerate(inputs) if isinstance(x, Tensor) and names[i] not in dropped
        ]
        ctx.settings = [None if isinstance(x, Tensor) else x for x in inputs]
        kept = self.keeps(args, results) if self.keeps else ()
        ctx.save_for_backward(*(inputs[index] for index in ctx.indices), *kept)

    @staticmethod
    def saved(ctx: Any) -> tuple[list[Any], Sequence[Tensor | None]]:
        """The inputs and the kept tensors. Checkpointing lets them be read only once."""
        inputs, tensors = list(ctx.settings), ctx.saved_tensors
        for index, tensor in zip(ctx.indices, tensors, strict=False):
            inputs[index] = tensor
        return inputs, tensors[len(ctx.indices) :]

    def differentiate(
        self, ctx: Any, signature: Signature[Args], *incoming: Tensor | None
    ) -> dict[str, Tensor | None]:
        """Run `backward` on what was saved."""
        assert self.backward is not None
        inputs, kept = self.saved(ctx)
        return self.backward(signature.unflatten(inputs), ctx.needs, kept, *incoming)


def in_order(
    ctx: Any, signature: Signature[Any], gradients: dict[str, Tensor | None]
) -> tuple[Tensor | None, ...]:
    """One for each input of the autograd function."""
    every = [gradients.get(name) if name in ctx.needs else None for name in signature.names]
    return (*every, *[None] * ctx.num_inputs)[: ctx.num_inputs]


def refuse_tangents(op_name: str, inputs: Iterable[Any]) -> None:
    """Raise if an input has a forward-mode tangent, which torch would drop without a word."""
    if private.is_in_forward_ad() and any(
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


def autograd_kernel(
    signature: Signature[Any], op: Any, gradient: Gradient[Any, Any]
) -> Callable[..., Any]:
    """Like the kernel of `register_autograd`, which fails under `torch.func` and drops tangents.

    As in torch's own ops, it records one level of differentiation and passes the call on.
    """
    name, writes = signature.name, signature.written

    def redispatch(keys: Any, inputs: Sequence[Any]) -> Any:
        with private.AutoDispatchBelowAutograd():
            return op.redispatch(keys & private.after_autograd_keyset, *inputs)

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, keys = arguments
        with _outer_levels_recording():
            output = redispatch(keys, inputs)
        gradient.save(ctx, signature, inputs, output)
        return output

    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return in_order(ctx, signature, gradient.differentiate(ctx, signature, *incoming))

    @functools.cache
    def function() -> Any:
        private.require(private.SingleLevelFunction)
        members = {
            "forward": staticmethod(forward),
            "backward": staticmethod(backward),
            "_compiled_autograd_key": staticmethod(private.compiled_autograd_key),
        }
        return type(f"gatherops_{name}", (private.SingleLevelFunction,), members)

    def kernel(keys: Any, *inputs: Any) -> Any:
        refuse_tangents(name, inputs)
        if torch.is_grad_enabled() and any(
            isinstance(x, Tensor) and x.requires_grad for x in inputs
        ):
            if writes:
                refuse_gradients(name, inputs)
            with private.enable_single_level_functions():
                return function().apply(*inputs, keys)
        return redispatch(keys, inputs)

    return kernel


@contextlib.contextmanager
def _outer_levels_recording() -> Iterator[None]:
    """A Function's forward runs with both modes off, which would hide it from outer transforms."""
    if not private.are_functorch_transforms_active():
        yield
        return
    with torch.enable_grad(), private.set_forward_grad_enabled(True):
        yield


def vmap_rule(signature: Signature[Any], op: Any) -> Callable[..., Any]:
    """Call the op on each slice. The kernels spread even one slice over all threads."""

    def rule(info: Any, axes: Sequence[Any], *inputs: Any) -> tuple[Any, Any]:
        if torch.Tag.dynamic_output_shape in op.tags:
            raise RuntimeError(
                f"{signature.name}: vmap cannot map a result whose size depends on data"
            )
        if any(inputs[i] is not None and axes[i] is None for i in signature.written):
            raise RuntimeError(f"{signature.name}: vmap must map every tensor that is written to")

        def sliced(index: int) -> Iterator[Any]:
            for x, axis in zip(inputs, axes, strict=True):
                yield x.select(axis, index) if isinstance(axis, int) else x

        results = [op(*sliced(index)) for index in range(info.batch_size)]
        if signature.num_results == 0:
            return None, None
        if signature.num_results == 1:
            return torch.stack(results), 0
        stacks = tuple(torch.stack(parts) for parts in zip(*results, strict=True))
        return stacks, (0,) * len(stacks)

    return rule
