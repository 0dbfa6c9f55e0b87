"""Patches the layers that `patch` knows, as a program makes them."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import wrapt
from torch import nn

from gatherops._patching import sdpa_layers, upstream_deform_attn
from gatherops._patching.patch import switch_layers
from gatherops._running import session
from gatherops._torch import versions


class _Nesting(threading.local):
    depth = 0


_MODELS = _Nesting()


def _then_patch_layer(construct: Callable[..., None], operator: str) -> Callable[..., None]:
    @functools.wraps(construct)
    def __init__(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        for reason in switch_layers(self, [operator]).left.values():
            kind = type(self).__name__
            session.say_once(kind, f"leaving stock code in {kind}, as {reason}")

    return __init__


def _then_patch_model(make: Callable[..., Any]) -> Callable[..., Any]:
    """Only the outermost call patches, as by then the model is whole and has its weights."""

    @functools.wraps(make)
    def make_and_patch(owner: Any, *arguments: Any, **keywords: Any) -> Any:
        _MODELS.depth += 1
        try:
            result = make(owner, *arguments, **keywords)
        finally:
            _MODELS.depth -= 1
        if not _MODELS.depth:
            model = owner if result is None else result[0] if isinstance(result, tuple) else result
            switch_layers(model, None)
        return result

    return make_and_patch


def _on_new_class(kind: Any, wrap: Callable[[Any], None]) -> None:
    inherited = vars(kind).get("__init_subclass__")

    def __init_subclass__(cls: Any, /, **keywords: Any) -> None:
        if inherited is None:
            super(kind, cls).__init_subclass__(**keywords)
        else:
            inherited.__func__(cls, **keywords)
        wrap(cls)

    kind.__init_subclass__ = classmethod(__init_subclass__)


def _watch_layer(cls: Any) -> None:
    forward = vars(cls).get("forward")
    is_ours = "_gatherops" in vars(cls)
    if not inspect.isfunction(forward) or is_ours or cls.__module__.startswith("transformers."):
        return
    if upstream_deform_attn.may_sample(forward):
        cls.__init__ = _then_patch_layer(cls.__init__, "deform_attn")
    if sdpa_layers.may_call_sdpa(cls):
        cls.__init__ = _then_patch_layer(cls.__init__, "attention")


def _watch_model(cls: Any) -> None:
    if "__init__" in vars(cls):
        cls.__init__ = _then_patch_model(cls.__init__)


def _watch_transformers(modeling_utils: Any) -> None:
    import transformers

    if versions.is_tested("transformers", transformers.__version__):
        base = modeling_utils.PreTrainedModel
        base.from_pretrained = classmethod(_then_patch_model(base.from_pretrained.__func__))
        _on_new_class(base, _watch_model)


def watch_new_classes() -> None:
    """Only the classes that may hold such a layer get another `__init__`."""
    _on_new_class(nn.Module, _watch_layer)
    for kind in sdpa_layers.TORCH_LAYERS:
        _watch_layer(kind)
    wrapt.register_post_import_hook(_watch_transformers, "transformers.modeling_utils")
