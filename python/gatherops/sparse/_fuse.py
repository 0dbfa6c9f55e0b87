"""Folds BatchNorm and ReLU into the sparse convolutions before them."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn

from gatherops.sparse._foldable import Chain, Foldable, RowWise

_Model = TypeVar("_Model", bound=nn.Module)
_NORM_FORWARDS = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)
_FOLD_NUMBERS = itertools.count()
_APART = (
    "sparse.fuse: a convolution has taken over the BatchNorm or ReLU after it, and the model runs "
    "the two apart or reads what passes between them; fuse each stage that it runs by itself"
)


def fuse(model: _Model) -> _Model:
    """Return a copy of an eval-mode network that runs each convolution's BatchNorm and ReLU in it.

    It takes our modules and those of the drop-ins. It folds the layers that follow a convolution in
    a `Sequential`, nested ones included, and puts `Identity` in their places. Layers that a model's
    own `forward` calls, or that have hooks, stay as they are. The copy raises `RuntimeError` if it
    runs only part of a fold, or reads the tensor inside one.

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
            chain.add_module(name, _placeholder_after(conv))
        elif isinstance(layer, Foldable) and _is_unobserved(layer) and layer._can_fold():
            # A copy, as the same layer may run elsewhere with other followers.
            conv = _own_copy(layer)
            chain.add_module(name, conv)
        elif type(layer) is not nn.Identity or not _is_unobserved(layer):
            conv = None
            _fuse_within(layer)


class _Unfinished:
    """A convolution's result on its way through the places of the layers that it has taken over."""

    def __init__(self, result: Any, folds: tuple[int, ...]) -> None:
        self.result, self.folds = result, folds

    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError if name.startswith("__") else RuntimeError)(_APART)


def _hold_back(conv: Any, _: Any, result: Any) -> _Unfinished:
    return _Unfinished(result, conv._folds)


def _pass_place(placeholder: Any, _: Any, held: Any) -> Any:
    if not (isinstance(held, _Unfinished) and held.folds[0] == placeholder._fold):
        raise RuntimeError(_APART)
    return _Unfinished(held.result, held.folds[1:]) if len(held.folds) > 1 else held.result


def _placeholder_after(conv: Any) -> nn.Module:
    placeholder: Any = nn.Identity().eval()
    placeholder._fold = next(_FOLD_NUMBERS)
    placeholder.register_forward_hook(_pass_place)
    if not conv._folds:
        conv.register_forward_hook(_hold_back)
    conv._folds += (placeholder._fold,)
    return placeholder  # type: ignore[no-any-return]


def _owner_of_forward(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if "forward" in vars(kind))


def _unwraps(module: nn.Module) -> bool:
    """Whether a chain hands its plain children the features, as torch's `Sequential` does not."""
    return Chain in _owner_of_forward(module).__bases__


def _is_chain(module: nn.Module) -> bool:
    """Whether it only runs its children in turn."""
    is_sequential = _unwraps(module) or _owner_of_forward(module) is nn.Sequential
    return is_sequential and "forward" not in vars(module)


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
        if _is_chain(layer) and _is_unobserved(layer) and _unwraps(layer) >= _unwraps(chain):
            chain.add_module(name, inner := _own_copy(layer))
            yield from _steps(inner)
        else:
            yield chain, name, layer


def _fold(layer: nn.Module, conv: Foldable) -> bool:
    if not _is_unobserved(layer):
        return False
    forward: Any = type(layer).forward
    if isinstance(layer, RowWise) and RowWise in _owner_of_forward(layer).__bases__:
        layer, forward = layer._plain_layer()
        if not _is_unobserved(layer):
            return False
    if forward is nn.ReLU.forward:
        conv._activation = "relu"
        return True
    if (
        conv._activation is not None
        or not isinstance(layer, (nn.BatchNorm1d, nn.SyncBatchNorm))
        or forward not in _NORM_FORWARDS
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
