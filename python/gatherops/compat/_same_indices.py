"""Tells whether two tensors of indices are equal, mostly without reading them.

Comparing waits for a GPU. So tensors that are known to be equal share a token, which holds until
torch counts a write to the tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gatherops import _torch_versions

_TOKENS: Any = WeakIdKeyDictionary()


def _state(tensor: Tensor) -> tuple[Any, ...] | None:
    """None if a write would leave no trace: in an inference tensor, or in memory NumPy shares."""
    if _torch_versions.is_exporting() and not torch.compiler.is_dynamo_compiling():
        return None if tensor.is_inference() else (tensor._version,)
    if (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or not torch._C._has_storage(tensor)  # Left over from a transform.
        or tensor.is_inference()
        or not tensor.untyped_storage().resizable()
    ):
        return None
    return tensor._version, tensor.data_ptr(), tensor.shape, tensor.stride()


def _token(tensor: Tensor) -> object | None:
    if (state := _state(tensor)) is None:
        return None
    known, token = _TOKENS.get(tensor, (None, None))
    if known != state:
        _TOKENS[tensor] = state, (token := object())
    return token  # type: ignore[no-any-return]


def note_equal(tensor: Tensor, source: Tensor) -> None:
    """Remember that `tensor` holds what `source` does."""
    if (token := _token(source)) is not None and (state := _state(tensor)) is not None:
        _TOKENS[tensor] = state, token


def copy_of(source: Tensor) -> Tensor:
    """A copy that counts its writes, under `inference_mode` too."""
    if torch.compiler.is_dynamo_compiling():
        return source.clone()
    with torch.inference_mode(False):
        tensor = source.clone()
    note_equal(tensor, source)
    return tensor


def are_equal(tensor: Tensor, source: Tensor) -> bool:
    """As `torch.equal`, for tensors of one dtype and device. An export knows only the tokens."""
    if (token := _token(tensor)) is not None and token is _token(source):
        return True
    if _torch_versions.is_exporting():
        return False
    if equal := torch.equal(tensor, source):
        note_equal(tensor, source)
    return equal


def require_equal(tensor: Tensor, source: Tensor, message: str) -> None:
    """Raise unless they are equal. An exported program does so when it runs."""
    if tensor is source or are_equal(tensor, source):
        return
    if not _torch_versions.is_exporting():
        raise ValueError(message)
    torch._check(tensor.shape[0] == source.shape[0])
    torch._assert_async((tensor == source).all(), message)
