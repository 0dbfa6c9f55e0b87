"""Our rotation in the models that vLLM runs in transformers' own code, such as Llama."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

import gatherops


@functools.cache
def _with_forward(kind: Any, forward: Callable[..., Any]) -> type[nn.Module]:
    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def switch_rotation(model: nn.Module) -> None:
    """Patch the attention layers, which vLLM has given a `forward` with fused weights."""
    layer: Any
    for layer in model.modules():
        bound = vars(layer).get("forward")
        if inspect.ismethod(bound) and "apply_rotary_pos_emb" in bound.__code__.co_names:
            # `patch` works on classes.
            layer.__class__ = _with_forward(layer.__class__, bound.__func__)
            del vars(layer)["forward"]
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Any other rotation stays as it is.
                gatherops.patch(layer, ops=["rope"])
