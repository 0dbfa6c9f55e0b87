"""Checks and conversions of arguments, on their way to an op."""

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from gatherops._torch import private, transforms

_T = TypeVar("_T")


def require_tensors(op_name: str, **arguments: Any) -> None:
    """Raise unless all are strided tensors that carry no forward-mode tangent."""
    for name, tensor in arguments.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op_name}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided:
            raise ValueError(
                f"{op_name}: {name} must be a plain strided tensor, got layout {tensor.layout}"
            )
    if private.is_in_forward_ad():
        transforms.refuse_tangents(op_name, arguments.values())


def require_indices(op_name: str, **arguments: Tensor) -> None:
    """Raise unless these tensors are int32 or int64."""
    for name, tensor in arguments.items():
        if tensor.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{op_name}: {name} must be int32 or int64, got {tensor.dtype}")


def require_rank(op_name: str, rank: int, axes: str, **arguments: Tensor) -> None:
    """Raise unless these tensors have so many axes, which `axes` spells out."""
    for name, tensor in arguments.items():
        if tensor.dim() != rank:
            raise ValueError(f"{op_name}: {name} must have shape {axes}, got {list(tensor.shape)}")


def require_writable(
    op_name: str, targets: dict[str, Tensor | None], *sources: Tensor | None
) -> None:
    """For calls that write in place, which neither autograd nor a lazy negation would see."""
    for name, target in targets.items():
        if target is not None and not torch.compiler.is_compiling() and target.is_neg():
            raise ValueError(f"{op_name}: {name} must be writable, got a lazily negated view")
    transforms.refuse_gradients(op_name, (*targets.values(), *sources))


def present(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None."""
    return {name: argument for name, argument in arguments.items() if argument is not None}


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


def row_count(op_name: str, name: str, value: Any) -> int:
    """Convert a size of a result, which is refused before any memory is asked for."""
    (count,) = int_list(op_name, name, [value])
    if not torch.compiler.is_compiling() and type(count) is int and not 0 <= count < 2**31:
        raise ValueError(f"{op_name}: {name} must be at least 0 and below 2^31, got {count}")
    return count


def choice(op_name: str, name: str, value: Any, meanings: Mapping[str, _T]) -> _T:
    """What one of a few words stands for."""
    if not (isinstance(value, str) and value in meanings):
        raise ValueError(f"{op_name}: {name} must be one of {list(meanings)}, got {value!r}")
    return meanings[value]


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
    tensors = [x for x in private.tree_leaves(values) if isinstance(x, Tensor)]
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
