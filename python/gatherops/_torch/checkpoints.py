"""Keeps reentrant checkpointing from cutting the graph at a sparse tensor, which it does silently.

It runs its function inside an autograd function, whose arguments and results must be tensors.
"""

import sys
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

from gatherops._torch import private

_Rows = TypeVar("_Rows")
_MESSAGE = (
    "checkpoint: with use_reentrant=True, no gradient passes through a sparse tensor that enters "
    "or leaves the function; pass use_reentrant=False"
)


class _NoWayBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, _: Tensor) -> Tensor:
        return features.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError(_MESSAGE)


def guarded(features: _Rows) -> _Rows:
    """The features for a new sparse tensor. If it leaves a checkpoint, its backward pass raises."""
    # Only inference mode and an autograd function's forward turn this off.
    if torch.compiler.is_compiling() or private.is_forward_grad_enabled():
        return features
    if torch.is_inference_mode_enabled() or torch.is_grad_enabled():
        return features
    from torch.utils.checkpoint import CheckpointFunction  # In torch 2.5, it brings sympy.

    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not CheckpointFunction.forward.__code__:
        frame = frame.f_back
    if frame is None or not (isinstance(features, Tensor) and features.is_floating_point()):
        return features
    if frame.f_locals["ctx"].next_functions:
        with torch.enable_grad():
            return _NoWayBack.apply(features, torch.empty(0, requires_grad=True))  # type: ignore[no-any-return]
    wrapped = private.tree_leaves([x for x in frame.f_locals["args"] if not isinstance(x, Tensor)])
    if any(isinstance(x, Tensor) and x.grad_fn is not None for x in wrapped):
        raise RuntimeError(_MESSAGE)
    return features
