"""Switches a loaded transformers model's attention, which its configs name."""

import copy
import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from gatherops._integrations import rewire
from gatherops._integrations.transformers_batching import NAME

_MARKER = "_gatherops_attention"


def keep_registered() -> None:
    """A patched model refers to this, so that unpickling it imports gatherops."""


def _attention_layers(module: nn.Module, supported: bool = False) -> Iterator[nn.Module]:
    """Layers that look their attention up by name, in models that allow a third party's."""
    supported = getattr(module, "_supports_attention_backend", supported)
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    looks_up = rewire.global_used_by(type(module).forward, "ALL_ATTENTION_FUNCTIONS") is not None
    if supported and looks_up and implementation in ("eager", "sdpa"):
        yield module
    for child in module.children():
        yield from _attention_layers(child, supported)


def switch(model: nn.Module, _problems: list[str]) -> rewire.Switched:
    """Give the model its own copies of its configs, as others may share them, and edit those."""
    layers: list[Any] = list(dict.fromkeys(_attention_layers(model)))
    if not layers:
        return 0, []
    config_class = sys.modules["transformers.configuration_utils"].PretrainedConfig
    copies: dict[int, Any] = {}
    undos = [
        rewire.replace_attribute(module, name, copy.deepcopy(member, copies))
        for module in model.modules()
        for name, member in list(vars(module).items())
        if isinstance(member, config_class)
    ]
    for layer in layers:
        # The public setter would also reach sub-configs whose models do not allow it.
        layer.config._attn_implementation_internal = NAME
    vars(model)[_MARKER] = keep_registered
    return len(layers), [*undos, functools.partial(vars(model).pop, _MARKER, None)]
