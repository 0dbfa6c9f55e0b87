"""What every operator needs to become a torch op."""

import numbers
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from gatherops import _C
from gatherops._torch import compiled_writes, transforms, versions
from gatherops._torch.versions import hidden_from_dynamo

_T = TypeVar("_T")
_F = TypeVar("_F", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("gatherops", "DEF")
# By the op's id, as hashing an op runs Python code.
_KERNELS: dict[int, Callable[..., Any]] = {}
_GRADIENTS: dict[int, transforms.Gradient] = {}
_AUTOCASTING: set[int] = set()
_UNUSUAL_KEYS = ~(
    torch._C.DispatchKeySet(torch._C.DispatchKey.BackendSelect)
    | torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
).raw_repr()


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """Register an op and return it. `custom_op` would cost six times as much a call."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    # Every device reaches the kernel, whose error says which ones it takes. After a graph break an
    # op runs eagerly, and Dynamo would take its kernel for user code.
    _LIBRARY.impl(name, hidden_from_dynamo(kernel), "CompositeExplicitAutograd")
    op = getattr(torch.ops.gatherops, name).default

    def guarding_fake(*inputs: Any) -> Any:
        compiled_writes.guard_offsets(compiled_writes.written(op, inputs))
        return fake(*inputs)

    torch.library.register_fake(op, guarding_fake if op._schema.is_mutable else fake, lib=_LIBRARY)
    torch.library.register_vmap(op, transforms.vmap_rule(op), lib=_LIBRARY)
    _KERNELS[id(op)], _GRADIENTS[id(op)] = kernel, transforms.Gradient()
    autograd = transforms.autograd_kernel(op, _GRADIENTS[id(op)])
    _LIBRARY.impl(name, hidden_from_dynamo(autograd), "Autograd", with_keyset=True)
    return op


def define_gradient(
    op: Any, backward: Callable[..., Any], save: Callable[..., None] | None = None
) -> None:
    """Register the backward pass of an op, which returns the gradients of its leading inputs."""
    gradient = _GRADIENTS[id(op)]
    gradient.backward, gradient.save = backward, save


def define_writes(op: Any, fake: Callable[..., Any], with_torch_writes: Callable[..., Any]) -> None:
    """Make an op that writes in place compile rightly, given the same in torch's own writes."""
    kernels = (compiled_writes.on_bases(op, kernel) for kernel in (_KERNELS[id(op)], fake))
    twin = define(
        compiled_writes.schema_on_bases(op),
        *kernels,
        tags=versions.tags("needs_exact_strides"),
    )
    rule = compiled_writes.functionalization_rule(op, twin, with_torch_writes)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=_LIBRARY)


def forbid_gradient(op: Any, message: str) -> None:
    """Make a backward pass through an op raise."""

    def backward(*_: Any) -> NoReturn:
        raise RuntimeError(message)

    define_gradient(op, backward)


def forbid_double_backward(backward_op: Any, op_name: str) -> None:
    """Make a backward pass through a backward op raise."""
    forbid_gradient(
        backward_op, f"{op_name}: a double backward (the gradient of a gradient) is not supported"
    )


def new_gradients(inputs: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Uninitialised gradients. One that is not wanted is empty: an op cannot return None."""
    pairs = zip(inputs, wanted, strict=True)
    return tuple(tensor.new_empty(tensor.shape if needed else 0) for tensor, needed in pairs)


def only_wanted(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """None in place of each gradient that is not wanted."""
    return tuple(g if needed else None for g, needed in zip(gradients, wanted, strict=True))


def define_autocast(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """Under autocast, pass an op's arguments through `cast` first."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU) | torch._C.DispatchKeySet(
        torch._C.DispatchKey.AutocastCUDA
    )

    def kernel(*arguments: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(keys):
            return op(*cast(*arguments))

    for key in ("AutocastCPU", "AutocastCUDA"):
        _LIBRARY.impl(op, hidden_from_dynamo(kernel), key)
    _AUTOCASTING.add(id(op))


def call(op: Any, *inputs: Any, check: Callable[..., None] | None = None) -> Any:
    """Call an op, or just its kernel if the dispatcher would add nothing but microseconds.

    `check(*inputs)` runs only on the way to the dispatcher, as kernels check for themselves.
    """
    if is_plain(inputs) and not (id(op) in _AUTOCASTING and torch._C._is_any_autocast_enabled()):
        try:
            return _KERNELS[id(op)](*inputs)
        except (TypeError, ValueError):
            # Nothing is written yet. A fake may accept the call, or else the op raises.
            pass
    if check is not None:
        check(*inputs)
    return op(*inputs)


def is_plain(inputs: tuple[Any, ...]) -> bool:
    """No tracer, transform, mode or profiler is active, and the tensors are just their memory."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_KEYS
        or torch._C._autograd._profiler_enabled()
        or torch._C._is_torch_function_mode_enabled()
        or forward_ad._current_level >= 0
    ) and _C.all_plain(inputs, torch.is_grad_enabled())


def require_tensors(op_name: str, **arguments: Any) -> None:
    """Raise unless all are strided tensors that carry no forward-mode tangent."""
    for name, tensor in arguments.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op_name}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ValueError(
                f"{op_name}: {name} must be a plain strided tensor, got layout {tensor.layout}"
            )
    if forward_ad._current_level >= 0:
        transforms.refuse_tangents(op_name, arguments.values())


def require_indices(op_name: str, **arguments: Tensor) -> None:
    """Raise unless these tensors are int32 or int64."""
    for name, tensor in arguments.items():
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{op_name}: {name} must be int32 or int64, got {tensor.dtype}")


def require_writable(
    op_name: str, targets: dict[str, Tensor | None], *sources: Tensor | None
) -> None:
    """For calls that write in place, which neither autograd nor a lazy negation would see."""
    for name, target in targets.items():
        if target is not None and not torch.compiler.is_compiling() and target.is_neg():
            raise ValueError(f"{op_name}: {name} must be writable, got a lazily negated view")
    transforms.refuse_gradients(op_name, (*targets.values(), *sources))


def constant_when_compiled(function: _F) -> _F:
    """As `torch.compiler.assume_constant_result`, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def present(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None."""
    return {name: argument for name, argument in arguments.items() if argument is not None}


def require_one_device(op: Any, inputs: Sequence[Any], host_tables: Container[str] = ()) -> None:
    """Raise unless the tensors share a device. Fakes need this; kernels check in C++.

    The arguments named in `host_tables` may also be on the CPU.
    """
    first, *others = op._schema.arguments
    for argument, tensor in zip(others, inputs[1:], strict=False):  # Defaults are left off.
        if not isinstance(tensor, Tensor) or (tensor.is_cpu and argument.name in host_tables):
            continue
        if tensor.device != inputs[0].device:
            raise ValueError(
                f"{op._opname}: {argument.name} must be on the device of {first.name}, "
                f"{inputs[0].device}, got {tensor.device}"
            )


def new_like(tensor: Tensor) -> Tensor:
    """An uninitialised, contiguous tensor of the same shape and dtype."""
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def int_list(op_name: str, name: str, values: Iterable[Any]) -> list[int]:
    """Convert Python, NumPy or tensor integers, leaving symbolic ones symbolic."""
    try:
        integers = [n if isinstance(n, (int, torch.SymInt)) else operator.index(n) for n in values]
    except TypeError:
        raise TypeError(f"{op_name}: {name} must hold integers, got {values!r}") from None
    for number in integers:
        if not torch.compiler.is_compiling() and type(number) is int and abs(number) >= 2**62:
            raise ValueError(f"{op_name}: {name} must hold integers below 2^62, got {number}")
    return integers  # type: ignore[return-value]


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def real(op_name: str, name: str, number: Any) -> Any:
    """Convert a Python or NumPy number, leaving a symbolic one symbolic."""
    if isinstance(number, (float, torch.SymFloat)):
        return number
    if not isinstance(number, numbers.Real):
        raise TypeError(f"{op_name}: {name} must be a number, got {type(number).__name__}")
    return float(number)


def converted(op_name: str, name: str, rule: str, convert: Callable[[Any], _T], value: Any) -> _T:
    """`convert(value)`, or an error which says that the argument must follow `rule`."""
    try:
        return convert(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"{op_name}: {name} must {rule}, got {value!r}") from None


def require_constants(op_name: str, name: str, values: Any) -> None:
    """Raise if reading `values` as numbers would cut them off from autograd."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
    transforms.refuse_tangents(op_name, tensors)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise ValueError(f"{op_name}: {name} must not require a gradient, as it would get none")


def float_list(op_name: str, name: str, values: Any, count: int) -> list[float]:
    """Convert exactly `count` Python, NumPy or tensor numbers."""
    require_constants(op_name, name, values)
    floats = converted(op_name, name, "hold numbers", lambda xs: [float(x) for x in xs], values)
    if len(floats) != count:
        raise ValueError(f"{op_name}: {name} must hold {count} numbers, got {values!r}")
    return floats
