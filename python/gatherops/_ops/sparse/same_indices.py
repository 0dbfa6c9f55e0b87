"""Tells whether two tensors of indices are equal. Programs edit them in place, in many ways.

The CPU compares them. That would wait for a GPU, and an export has no values. There, tensors that
are known to be equal share a token, which holds until torch counts a write to the tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gatherops import _C
from gatherops._torch import onnx_target, private, versions

_EDITED = "sparse: coordinates were edited in place, unseen, after a layer had used them"
_TOKENS: Any = WeakIdKeyDictionary()


class _Token:
    sorted_in: tuple[int, ...] | None = None  # The grid, for the outputs of a map.


def has_memory(tensor: Tensor) -> bool:
    """Whether it is a plain tensor in an eager call."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or private.are_functorch_transforms_active()
        or not private.has_storage(tensor)  # Left over from a transform.
        or tensor.is_meta
        or private.is_fake(tensor)
    )


def _state(tensor: Tensor) -> tuple[Any, ...] | None:
    """None for a tensor that gets no token."""
    if versions.is_exporting() and not torch.compiler.is_dynamo_compiling():
        return None if tensor.is_inference() else (private.version_of(tensor),)
    if not has_memory(tensor) or tensor.is_cpu or tensor.is_inference():
        return None
    return private.version_of(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()


def _token(tensor: Tensor) -> _Token | None:
    if (state := _state(tensor)) is None:
        return None
    known, token = _TOKENS.get(tensor, (None, None))
    if known != state:
        _TOKENS[tensor] = state, (token := _Token())
    return token  # type: ignore[no-any-return]


def note_equal(tensor: Tensor, source: Tensor) -> None:
    """Remember that `tensor` holds what `source` does."""
    if (token := _token(source)) is not None and (state := _state(tensor)) is not None:
        _TOKENS[tensor] = state, token


def note_sorted(coords: Tensor, shape: tuple[int, ...] | None) -> None:
    """Remember that these are distinct, ascending and inside a grid, as a map's outputs are."""
    if has_memory(coords) and (token := _token(coords)) is not None:
        token.sorted_in = shape


def are_known_sorted(coords: Tensor, shape: Sequence[int]) -> bool:
    """Whether `note_sorted` holds for them. It never does on the CPU, or for a tracer."""
    if not has_memory(coords) or private.count_dispatch_modes():
        return False
    return (token := _token(coords)) is not None and token.sorted_in == tuple(shape)


def copy_of(source: Tensor) -> Tensor:
    """A copy that counts its writes, under `inference_mode` too."""
    if torch.compiler.is_dynamo_compiling():
        return source.clone()
    with torch.inference_mode(False):
        tensor = source.clone()
    note_equal(tensor, source)
    return tensor


def are_equal(tensor: Tensor, source: Tensor) -> bool:
    """As `torch.equal`. An export knows only the tokens."""
    if has_memory(tensor) and has_memory(source) and tensor.is_cpu and source.is_cpu:
        if tensor.dtype == source.dtype and tensor.is_contiguous() and source.is_contiguous():
            return tensor.shape == source.shape and _C.same_bytes(tensor, source)
        return torch.equal(tensor, source)
    exporting = versions.is_exporting()
    if (token := _token(tensor)) is not None and token is _token(source):
        if not exporting:  # A write through `.data`, or by another library, is not counted.
            private.assert_async(_all_equal(tensor, source), _EDITED)
        return True
    if equal := not exporting and torch.equal(tensor, source):
        note_equal(tensor, source)
    return equal


def are_still_equal(tensor: Tensor, source: Tensor) -> bool:
    """For tensors that were once equal. A graph that cannot tell assumes so, and checks."""
    if not _lacks_values(tensor):
        return are_equal(tensor, source)
    if (token := _token(tensor)) is not None and (other := _token(source)) is not None:
        return token is other
    if onnx_target.current() is not None:  # It would drop the check.
        return False
    private.assert_async(_all_equal(tensor, source), _EDITED)
    return True


def if_equal(result: Tensor, tensor: Tensor, source: Tensor, message: str) -> Tensor:
    """Return `result`, or raise if the other two differ. A graph does so when it runs."""
    if tensor is source:
        return result
    if _lacks_values(tensor):
        if (token := _token(tensor)) is None or token is not _token(source):
            return onnx_target.checked(result, _all_equal(tensor, source), message)
    elif not are_equal(tensor, source):
        raise ValueError(message)
    return result


def _lacks_values(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or tensor.is_meta or private.is_fake(tensor)


def _all_equal(tensor: Tensor, source: Tensor) -> Tensor:
    private.check(tensor.shape[0] == source.shape[0])
    return (tensor == source).all()
