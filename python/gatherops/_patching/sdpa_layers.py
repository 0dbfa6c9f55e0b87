"""Switches any layer that calls SDPA: those of timm, diffusers and torch.nn, or a user's own.

Finding a layer only decides whether to watch its calls, so a false find costs no more than time.
Pickles of patched models refer to `recipe` by name.
"""

import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gatherops._patching import attention_speed, rewire, transformers_layers
from gatherops._patching.sdpa_calls import SDPA, SdpaMode, is_ordinary

TORCH_LAYERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
# diffusers looks its attention up in a table, behind the last of these.
_SIGNS = {SDPA, "multi_head_attention_forward", "dispatch_attention_fn"}
_MAX_CALL_DEPTH = 3
# Watching costs a few microseconds for each torch call, which smaller inputs notice.
_MIN_ELEMENTS = 1 << 13
_COMPILES_MODES = torch.__version__ >= "2.7"


class _Watching(threading.local):
    already = False


_WATCHING = _Watching()


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _reaches_sdpa(function: Any, owner: type | None, depth: int = _MAX_CALL_DEPTH) -> bool:
    """Follows the names of global functions, and of the owner's methods."""
    if not inspect.isfunction(function) or not inspect.isfunction(
        function := inspect.unwrap(function)
    ):
        return False
    names = set(_names_in(function.__code__))
    scope = function.__globals__
    if names & _SIGNS or any(
        scope.get(x) is nn.functional.scaled_dot_product_attention for x in names
    ):
        return True
    bases = [vars(base) for base in (owner.__mro__ if owner else ()) if base is not nn.Module]
    callees = [getattr(x[name], "__func__", x[name]) for x in bases for name in names & x.keys()]
    callees += [x for name in names if inspect.isfunction(x := scope.get(name))]
    return depth > 0 and any(
        _reaches_sdpa(x, owner, depth - 1) for x in callees if x is not function
    )


@functools.cache
def may_call_sdpa(kind: type[nn.Module]) -> bool:
    """Whether `forward` may lead to SDPA, other than through a submodule."""
    if rewire.global_used_by(kind.forward, transformers_layers.REGISTRY) is not None:
        return False
    # In diffusers, a layer's processor does its work, and can be replaced.
    has_processor = hasattr(kind, "set_processor")
    return has_processor or issubclass(kind, TORCH_LAYERS) or _reaches_sdpa(kind.forward, kind)


def _is_worth_watching(layer: nn.Module, arguments: Any, keywords: dict[str, Any]) -> bool:
    tensors = [x for x in (*arguments, *keywords.values()) if isinstance(x, Tensor)]
    if not tensors or not all(map(is_ordinary, tensors)):
        return False
    if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
        return False
    if torch.compiler.is_compiling():
        return _COMPILES_MODES
    if _WATCHING.already or sum(x.numel() for x in tensors) < _MIN_ELEMENTS:
        return False
    if isinstance(layer, TORCH_LAYERS):
        return _beats_fused_path(layer, tensors, arguments, keywords)
    return True


def _beats_fused_path(
    layer: Any, tensors: list[Tensor], arguments: Any, keywords: dict[str, Any]
) -> bool:
    """Under a mode, torch's layers leave their fused path, which pays only if we take the call."""
    is_attention = isinstance(layer, nn.MultiheadAttention)
    if is_attention and (
        arguments[4] if len(arguments) > 4 else keywords.get("need_weights", True)
    ):
        return False
    attention = layer if is_attention else layer.self_attn
    keys = keywords.get("key", tensors[min(1, len(tensors) - 1) if is_attention else 0])
    axis = int(getattr(attention, "batch_first", False) and keys.dim() == 3)
    return bool(keys.dim() >= 2 and keys.shape[axis] >= attention_speed.LEAST_UNFUSED_KEYS)


def recipe(layer: type[nn.Module]) -> Callable[..., Any]:
    """The layer's own `forward`, with its calls of SDPA sent to us."""
    stock = layer.forward

    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        if not _is_worth_watching(self, arguments, keywords):
            return stock(self, *arguments, **keywords)
        if torch.compiler.is_compiling():
            with SdpaMode():
                return stock(self, *arguments, **keywords)
        _WATCHING.already = True
        try:
            with SdpaMode():
                return stock(self, *arguments, **keywords)
        finally:
            _WATCHING.already = False

    forward.__code__ = forward.__code__.replace()  # torch.compile caches by code object.
    return functools.wraps(stock)(forward)


def is_switched(module: nn.Module) -> bool:
    """Whether `patch` has sent a module's calls of SDPA to us."""
    return recipe in rewire.recipes_of(module)


def switch(module: nn.Module) -> rewire.Undo | None:
    """Switch one module if it may call SDPA."""
    if isinstance(module, torch.jit.ScriptModule) or not may_call_sdpa(rewire.stock_class(module)):
        return None
    return rewire.replace_forward(module, recipe)
