"""Folds BatchNorm and ReLU into the sparse convolutions before them."""

import copy
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn

from gatherops.sparse._foldable import Chain, Foldable

_Model = TypeVar("_Model", bound=nn.Module)
_NORM_FORWARDS = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)


def fuse(model: _Model) -> _Model:
    """Return a copy of an eval-mode network that runs each convolution's BatchNorm and ReLU in it.

    It takes our modules and those of the drop-ins. It folds the layers that follow a convolution in
    a `Sequential`, nested ones included, and puts `Identity` in their places. Layers that a model's
    own `forward` calls, or that have hooks, stay as they are.

    Raises:
        TypeError: If `model` is no module.
        ValueError: If any of its modules is in training mode.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"sparse.fuse: model must be a torch.nn.Module, got {type(model).__name__}")
    for path, module in model.named_modules():
        if module.training:
            raise ValueError(
                f"sparse.fuse: model must be in eval mode, got {path or 'it'} in training mode; "
                "call model.eval() first"
            )
    fused = copy.deepcopy(model)
    _fuse_within(fused)
    return fused


def _fuse_within(module: nn.Module) -> None:
    if not _is_chain(module):
        for child in module.children():
            _fuse_within(child)
        return
    conv = None
    for chain, name, layer in list(_steps(module)):
        if conv is not None and _fold(layer, conv):
            chain.add_module(name, nn.Identity().eval())
        elif isinstance(layer, Foldable) and _is_unobserved(layer) and layer._can_fold():
            # A copy, as the same layer may run elsewhere with other followers.
            conv = _own_copy(layer)
            chain.add_module(name, conv)
        elif type(layer) is not nn.Identity or not _is_unobserved(layer):
            conv = None
            _fuse_within(layer)


def _is_chain(module: nn.Module) -> bool:
    """Whether it only runs its children in turn, and hands the plain ones the features."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return Chain in owner.__bases__ and "forward" not in vars(module)


def _is_unobserved(module: nn.Module) -> bool:
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _own_copy(module: _Model) -> _Model:
    """Shares the parameters and children, but not the tables that hold them."""
    other = copy.copy(module)
    vars(other).update({k: copy.copy(v) for k, v in vars(module).items() if isinstance(v, dict)})
    return other


def _steps(chain: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Module]]:
    """The layers in the order in which they run, each with its place."""
    for name, layer in list(chain._modules.items()):
        assert layer is not None
        if _is_chain(layer) and _is_unobserved(layer):
            chain.add_module(name, inner := _own_copy(layer))
            yield from _steps(inner)
        else:
            yield chain, name, layer


def _fold(layer: nn.Module, conv: Foldable) -> bool:
    if not _is_unobserved(layer):
        return False
    if type(layer) is nn.ReLU:
        conv._activation = "relu"
        return True
    if (
        conv._activation is not None
        or not isinstance(layer, (nn.BatchNorm1d, nn.SyncBatchNorm))
        or type(layer).forward not in _NORM_FORWARDS
        or layer.running_mean is None
        or layer.running_var is None
        or layer.num_features != conv.out_channels
    ):
        return False
    with torch.no_grad():
        scale = (layer.running_var.double() + layer.eps).rsqrt()
        if layer.weight is not None:
            scale = scale * layer.weight.double()
        shift = -layer.running_mean.double() * scale
        if layer.bias is not None:
            shift = shift + layer.bias.double()
        conv._scale_and_shift(scale, shift)
    return True
