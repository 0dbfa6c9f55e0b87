"""What every operator needs to become a torch op."""

import functools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any, Generic, NoReturn, TypeVar

import torch
from torch import Tensor

from gatherops import _C
from gatherops._torch import compiled_writes, private, transforms, versions
from gatherops._torch.private import hidden_from_dynamo
from gatherops._torch.signature import Args, Signature
from gatherops._torch.transforms import Gradient

Results = TypeVar("Results")

LIBRARY = torch.library.Library("gatherops", "DEF")
ALL_OPS: list["Op[Any, Any]"] = []


class Op(Generic[Args, Results]):
    """A torch op, which takes its arguments as one named tuple.

    Args:
        definition: The name of its `OpDef`; or its schema, for a call with a binding of its own.
        args: The named tuple.
        fake: Makes uninitialised results. For an `OpDef`, it makes the real ones too, unless their
            sizes depend on the data.
        kernel: Runs a call that has no `OpDef`.
        flops: What `FlopCounterMode` counts. As for torch's own ops, a multiply-add is two.
        autocast: Casts the arguments under autocast.
        check: Runs only on the way to the dispatcher, as kernels check for themselves.
        tags: The names of torch's tags.
    """

    def __init__(
        self,
        definition: str,
        args: type[Args],
        fake: Callable[[Args], Results],
        *,
        kernel: Callable[[Args], Results] | None = None,
        flops: Callable[[Args], Any] | None = None,
        autocast: Callable[[Args], Args] | None = None,
        check: Callable[[Args], None] | None = None,
        tags: Sequence[str] = (),
    ) -> None:
        self.op_def = _C.op_def(definition) if kernel is None else None
        self.signature = Signature(self.op_def.schema if self.op_def else definition, args)
        self.name, self.flops, self.gradient = self.signature.name, flops, Gradient[Args, Results]()
        self._fake, self._check, self._autocasts = fake, check, autocast is not None
        self._kernel = kernel or self._described_kernel()
        self._host_tables = self.op_def.host_tables if self.op_def else []
        if self.op_def and self.op_def.sizes_depend_on_data:
            tags = "dynamic_output_shape", "cudagraph_unsafe"
        self.overload = _register(
            self.signature, self._flat_kernel, self._flat_fake, self.gradient, tags
        )
        if autocast is not None:
            self._register_autocast(autocast)
        ALL_OPS.append(self)

    def __call__(self, args: Args) -> Results:
        """Call the op, or just its kernel if the dispatcher would add nothing but microseconds."""
        if is_plain(args) and not (self._autocasts and private.is_any_autocast_enabled()):
            try:
                return self._kernel(args)
            except _C.RecordedFault:
                raise
            except (TypeError, ValueError):
                # Nothing is written yet. A fake may accept the call, or else the op raises.
                pass
        if self._check is not None:
            self._check(args)
        return self.overload(*self.signature.flatten(args))  # type: ignore[no-any-return]

    def define_gradient(
        self,
        backward: Callable[..., dict[str, Tensor | None]],
        *,
        drops: Callable[[Args, Collection[str]], Collection[str]] | None = None,
        keeps: Callable[[Args, Results], Sequence[Tensor | None]] | None = None,
    ) -> None:
        """Register the backward pass. `Gradient` explains the three functions."""
        self.gradient.backward, self.gradient.drops, self.gradient.keeps = backward, drops, keeps

    def forbid_double_backward(self, label: str) -> None:
        """For a backward op: make a backward pass through it raise."""

        def backward(*_: Any) -> NoReturn:
            raise RuntimeError(
                f"{label}: a double backward (the gradient of a gradient) is not supported"
            )

        self.define_gradient(backward, drops=lambda *_: self.signature.names)

    def define_writes(self, with_torch_writes: Callable[[Args], Results]) -> None:
        """Make an op that writes in place compile rightly, given the same in torch's own writes."""
        twin = compiled_writes.twin_signature(self.signature)
        kernel, fake = (
            compiled_writes.in_bases(twin, x) for x in (self._flat_kernel, self._flat_fake)
        )
        self.with_torch_writes = with_torch_writes
        rule = compiled_writes.functionalization_rule(
            self.signature,
            self.overload,
            _register(twin, kernel, fake, Gradient(), ["needs_exact_strides"]),
            lambda *inputs: with_torch_writes(self.signature.unflatten(inputs)),
        )
        if not private.is_missing(mode := private.FunctionalTensorMode):
            torch.library.register_torch_dispatch(self.overload, mode, rule, lib=LIBRARY)

    def _described_kernel(self) -> Callable[[Args], Any]:
        op_def, fake, signature = self.op_def, self._fake, self.signature
        assert op_def is not None

        def with_results_of_its_own(args: Args) -> Any:
            return _C.run(op_def, args)

        def with_one_result(args: Args) -> Any:
            _C.run(op_def, args, result := fake(args))
            return result

        def with_several_results(args: Args) -> Any:
            results: Any = fake(args)
            _C.run(op_def, args, *results)
            return results

        def in_place(args: Args) -> None:
            _C.run(op_def, args)
            private.increment_version([x for x in targets_of(args) if x is not None])

        if signature.written:
            # The getter gives a tuple only for several names.
            paths = [signature.paths[index] for index in signature.written]
            targets_of = operator.attrgetter(*paths, *paths[:1] * (len(paths) == 1))
            return in_place
        if op_def.sizes_depend_on_data:
            return with_results_of_its_own
        return with_one_result if signature.num_results == 1 else with_several_results

    def _flat_kernel(self, *inputs: Any) -> Results:
        return self._kernel(self.signature.unflatten(inputs))

    def _flat_fake(self, *inputs: Any) -> Results:
        """The kernels check the devices in C++."""
        named = zip(self.signature.names, inputs, strict=False)
        tensors = [(name, x) for name, x in named if isinstance(x, Tensor)]
        for name, tensor in tensors[1:]:
            first, device = tensors[0][0], tensors[0][1].device
            if tensor.device != device and not (tensor.is_cpu and name in self._host_tables):
                raise ValueError(
                    f"{self.name}: {name} must be on the device of {first}, {device}, "
                    f"got {tensor.device}"
                )
        return self._fake(self.signature.unflatten(inputs))

    def _register_autocast(self, cast: Callable[[Args], Args]) -> None:
        def kernel(*inputs: Any) -> Any:
            with private.ExcludeDispatchKeyGuard(_keys("AutocastCPU", "AutocastCUDA")):
                args = cast(self.signature.unflatten(inputs))
                return self.overload(*self.signature.flatten(args))

        for key in ("AutocastCPU", "AutocastCUDA"):
            LIBRARY.impl(self.name, hidden_from_dynamo(kernel), key)


def _register(
    signature: Signature[Any],
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: Gradient[Any, Any],
    tags: Sequence[str],
) -> Any:
    """`custom_op` would cost six times as much a call."""
    name = LIBRARY.define(signature.schema, tags=versions.tags("pt2_compliant_tag", *tags))
    # Every device reaches the kernel, whose error says which ones it takes. After a graph break an
    # op runs eagerly, and Dynamo would take its kernel for user code.
    LIBRARY.impl(name, hidden_from_dynamo(kernel), "CompositeExplicitAutograd")
    overload = getattr(torch.ops.gatherops, name).default

    def guarding_fake(*inputs: Any) -> Any:
        compiled_writes.guard_offsets(compiled_writes.written(signature, inputs))
        return fake(*inputs)

    torch.library.register_fake(overload, guarding_fake if signature.written else fake, lib=LIBRARY)
    torch.library.register_vmap(overload, transforms.vmap_rule(signature, overload), lib=LIBRARY)
    autograd = transforms.autograd_kernel(signature, overload, gradient)
    LIBRARY.impl(name, hidden_from_dynamo(autograd), "Autograd", with_keyset=True)
    return overload


@functools.cache
def _keys(first: str, second: str) -> Any:
    sets = (private.DispatchKeySet(getattr(private.DispatchKey, key)) for key in (first, second))
    return next(sets) | next(sets)


# A missing name stands in for the mask, and raises when that is used.
_UNUSUAL_KEYS = next(
    filter(private.is_missing, (private.DispatchKeySet, private.DispatchKey)), None
) or (~_keys("BackendSelect", "ADInplaceOrView").raw_repr())


def is_plain(args: tuple[Any, ...]) -> bool:
    """No tracer, transform, mode or profiler is active, and the tensors are just their memory."""
    return not (
        torch.compiler.is_compiling()
        or private.included_dispatch_keys().raw_repr() & _UNUSUAL_KEYS
        or private.is_profiler_enabled()
        or private.is_function_mode_enabled()
        or private.is_in_forward_ad()
    ) and _C.all_plain(args, torch.is_grad_enabled())
