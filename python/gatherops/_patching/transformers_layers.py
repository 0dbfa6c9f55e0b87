"""Switches the attention layers of a loaded transformers model.

The model's config, and so its masks and branches, stay as they are. Only the function that a layer
looks up is replaced. Pickles of patched models refer to the two recipes by name.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from gatherops._patching import reading, rewire
from gatherops._patching.attention_functions import Function, convention_of, stand_in

REGISTRY = "ALL_ATTENTION_FUNCTIONS"
CALLEE = "attention_interface"
# A model with one of these copes without the attention weights.
_BACKEND_FLAGS = ("sdpa", "flash_attn", "flex_attn", "attention_backend")


class _Registry:
    """Gives what the real one gives, with stand-ins for the functions that we serve."""

    def __init__(self, real: Callable[[], Any], stand_ins: list[tuple[Function, Function]]) -> None:
        self._real = real
        self._stand_ins = stand_ins

    def get_interface(self, *arguments: Any, **keywords: Any) -> Any:
        found = self._real().get_interface(*arguments, **keywords)
        for stock, ours in self._stand_ins:
            if found is stock:
                return ours
        return found


def eager_functions(forward: Callable[..., Any]) -> list[Function]:
    """The functions that a layer falls back on when it has no other."""
    names = inspect.unwrap(forward).__code__.co_names
    found = (rewire.global_used_by(forward, n) for n in names if "eager_attention_forward" in n)
    return [function for function in found if function is not None]


def _rewired(forward: Callable[..., Any], eager: bool) -> Callable[..., Any]:
    registry = rewire.global_used_by(forward, REGISTRY)
    if registry is None or not reading.only_calls(forward, REGISTRY, "get_interface"):
        return forward  # A pickle from another version of transformers.
    from gatherops._patching import transformers_batching

    transformers_batching.register()
    functions = [(registry["sdpa"], False), *((f, True) for f in eager_functions(forward) if eager)]
    stand_ins = [
        (function, stand_in(function, convention))
        for function, is_eager in functions
        if (convention := convention_of(function, is_eager)) is not None
    ]
    return rewire.with_global(forward, REGISTRY, lambda real: _Registry(real, stand_ins))


def sdpa_recipe(layer: type[nn.Module]) -> Callable[..., Any]:
    """For a layer whose eager attention must stay, as its weights may be needed unannounced."""
    return _rewired(layer.forward, eager=False)


def recipe(layer: type[nn.Module]) -> Callable[..., Any]:
    """For a layer that is served under both names."""
    return _rewired(layer.forward, eager=True)


def looks_up_attention(module: nn.Module) -> bool:
    """Whether a module is a stock attention layer, or one that we have switched."""
    return rewire.global_used_by(rewire.stock_class(module).forward, REGISTRY) is not None


def is_switched(module: nn.Module) -> bool:
    """Whether `patch` has switched a module's attention."""
    return bool({recipe, sdpa_recipe} & set(rewire.recipes_of(module)))


def _why_eager_must_stay(forward: Callable[..., Any], owner: nn.Module | None) -> str | None:
    functions = eager_functions(forward)
    if not functions or not all(convention_of(function, True) for function in functions):
        return "its eager attention is not one that we can be shown to compute"
    if not any(getattr(owner, f"_supports_{flag}", False) for flag in _BACKEND_FLAGS):
        return "its model may need the weights of eager attention"
    if "output_attentions" in inspect.signature(forward).parameters:
        announced = reading.passes_on(forward, "output_attentions", CALLEE)
    else:
        announced = "attentions" in "".join(getattr(owner, "_can_record_outputs", None) or ())
    return None if announced else "it does not say when it needs eager weights; load it with SDPA"


def _switch_layer(layer: nn.Module, owner: nn.Module | None) -> rewire.Undo | None:
    name = getattr(getattr(layer, "config", None), "_attn_implementation", None)
    if is_switched(layer) or name == "gatherops":
        return None
    forward = rewire.stock_class(layer).forward
    if name not in ("sdpa", "eager", None):
        raise rewire.CannotRewireError(f"it uses {name}; load the model with SDPA")
    if not reading.only_calls(forward, REGISTRY, "get_interface"):
        raise rewire.CannotRewireError("it finds its attention in a way that we do not know")
    if any(parameter.is_cuda for parameter in layer.parameters()):
        raise rewire.CannotRewireError(
            "it is on a GPU, where our attention has not been timed against torch's; "
            'attn_implementation="gatherops" asks for ours'
        )
    reason = _why_eager_must_stay(forward, owner)
    if name != "sdpa" and reason is not None:
        raise rewire.CannotRewireError(reason)
    if name == "sdpa" and not convention_of(
        rewire.global_used_by(forward, REGISTRY)["sdpa"], False
    ):
        raise rewire.CannotRewireError("its SDPA is not one that we can be shown to compute")
    return rewire.replace_forward(layer, recipe if reason is None else sdpa_recipe)


def _with_owners(module: nn.Module, owner: nn.Module | None) -> Iterator[tuple[nn.Module, Any]]:
    owner = module if hasattr(module, "_supports_sdpa") else owner
    yield module, owner
    for child in module.children():
        yield from _with_owners(child, owner)


def switch(model: nn.Module, left: dict[str, str]) -> list[rewire.Undo]:
    """Switch each layer that looks its attention up by name."""
    owners = dict(_with_owners(model, None))

    def switch_one(module: nn.Module) -> rewire.Undo | None:
        return _switch_layer(module, owners[module]) if looks_up_attention(module) else None

    return rewire.each_module(switch_one)(model, left)


def own_attention_layers(model: nn.Module) -> list[str]:
    """The paths of the layers that seem to compute attention without looking it up."""

    def is_attention(module: nn.Module) -> bool:
        return type(module).__name__.endswith("Attention")

    return [
        path
        for path, module in model.named_modules()
        if is_attention(module) and rewire.stock_class(module).__module__.startswith("transformers")
        if sum(map(is_attention, module.modules())) == 1
        if not any(map(looks_up_attention, module.modules()))
    ]
