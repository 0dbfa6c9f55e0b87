"""Finds deformable attention in transformers models, which reach it in three ways.

Pickles of patched models refer to this module's public functions by name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from gatherops._ops.deform_attn.plain import args_of, forward_op, widen_to_fit
from gatherops._patching import rewire
from gatherops._patching.fallback import SAMPLING_TARGETS, runs_on
from gatherops._patching.second_derivatives import call_twice_differentiably
from gatherops._torch import onnx_target, private

_CORE_CLASS = "MultiScaleDeformableAttention"
_CORE_ATTRIBUTE = "ms_deformable_attn_core"
_V1 = "multi_scale_deformable_attention"
_V2 = "multi_scale_deformable_attention_v2"

_POINTS = ["sampling_locations", "attention_weights"]
_PARAMETERS = {
    _CORE_CLASS: [
        *("self", "value", "value_spatial_shapes", "value_spatial_shapes_list"),
        *("level_start_index", *_POINTS, "im2col_step"),
    ],
    _V1: ["value", "value_spatial_shapes", *_POINTS],
    _V2: ["value", "value_spatial_shapes", *_POINTS, "num_points_list", "method"],
}
_MODES = {"default": "bilinear", "discrete": "discrete"}


def run_or_stock(
    stock: Callable[[Tensor, Tensor, Tensor], Tensor],
    value: Tensor,
    shapes: Any,
    locations: Tensor,
    weights: Tensor,
    **options: Any,
) -> Tensor:
    """What `stock(value, locations, weights)` gives, with torch's type promotion."""
    if not runs_on(value, SAMPLING_TARGETS):
        return stock(value, locations, weights)
    locations, weights = widen_to_fit(value, locations, weights)
    args = args_of(value, shapes, locations, weights, **options)
    if not onnx_target.takes_deform_attn(value, args.levels.points_per_level, args.discrete):
        return stock(value, locations, weights)
    return call_twice_differentiably(
        forward_op, args, lambda given: stock(*in_one_dtype(*given[:3]))
    )


def in_one_dtype(*tensors: Tensor) -> list[Tensor]:
    """The widest, as stock code needs once autocast is off."""
    wide = functools.reduce(torch.promote_types, (x.dtype for x in tensors))
    return [x.to(wide) for x in tensors]


def core_recipe(stock: type[nn.Module]) -> Callable[..., Tensor]:
    """For the parameter-free module that most families hold as `attn`."""

    def forward(
        self: nn.Module,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: Any,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Any:
        tables = (value_spatial_shapes, value_spatial_shapes_list, level_start_index)

        def as_stock(value: Tensor, *points: Tensor) -> Any:
            return stock.forward(self, value, *tables, *points, im2col_step)

        # As in the stock code, the list alone says where the levels lie.
        return run_or_stock(
            as_stock, value, value_spatial_shapes_list, sampling_locations, attention_weights
        )

    return forward


def _v1(stock: Callable[..., Tensor], value: Tensor, shapes: Any, *points: Tensor) -> Tensor:
    return run_or_stock(lambda x, *at: stock(x, shapes, *at), value, shapes, *points)


def v2(
    stock: Callable[..., Tensor],
    value: Tensor,
    value_spatial_shapes: Any,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: list[int],
    method: str = "default",
) -> Tensor:
    """Stands in for `multi_scale_deformable_attention_v2`, given as `stock`."""

    def as_stock(value: Tensor, *points: Tensor) -> Tensor:
        return stock(value, value_spatial_shapes, *points, num_points_list, method)

    points = sampling_locations, attention_weights
    if method not in _MODES:
        return as_stock(value, *points)
    options: dict[str, Any] = {"points_per_level": num_points_list, "mode": _MODES[method]}
    return run_or_stock(as_stock, value, value_spatial_shapes, *points, **options)


_STAND_INS: dict[str, Callable[..., Tensor]] = {_V1: _v1, _V2: v2}


def _is_stock(function: Any, name: str) -> TypeGuard[Callable[..., Tensor]]:
    """A look-alike from elsewhere, or with other arguments, may compute something else."""
    return (
        inspect.isfunction(function)
        and (function.__module__ or "").startswith("transformers.")
        and list(inspect.signature(function).parameters) == _PARAMETERS[name]
    )


def _stock_global(layer: type[nn.Module]) -> str | None:
    used = (
        name for name in _STAND_INS if _is_stock(rewire.global_used_by(layer.forward, name), name)
    )
    return next(used, None)


def global_recipe(stock: type[nn.Module]) -> Callable[..., Any]:
    """For layers whose `forward` calls a function of its module."""
    name = _stock_global(stock)
    if name is None:  # A pickle from another version of transformers.
        return stock.forward
    ours, probed = _STAND_INS[name], rewire.global_used_by(stock.forward, name)

    def stand_in_for(real: Callable[[], Any]) -> Callable[..., Any]:
        def stand_in(*arguments: Any, **keywords: Any) -> Any:
            if real() is probed:
                return ours(probed, *arguments, **keywords)
            return real()(*arguments, **keywords)

        return stand_in

    return rewire.with_global(stock.forward, name, stand_in_for)


def give_stock_sampling(layer: Any) -> None:
    """Give an empty layer what its class may sample with, in bilinear mode."""
    scope = type(layer).forward.__globals__
    layer.method = layer.decoder_method = "default"
    layer.im2col_step = 64
    setattr(layer, _CORE_ATTRIBUTE, scope.get(_V2))
    if _CORE_CLASS in scope:
        layer.attn = scope[_CORE_CLASS]()


def plain_sampling_test(stock: type[nn.Module]) -> Callable[[Any], bool]:
    """Tells whether a layer's sampling would be our bilinear kernel, seen by nobody."""
    callee = _stock_global(stock) or ""
    scope, probed = stock.forward.__globals__, rewire.global_used_by(stock.forward, callee)

    def by_module(layer: Any) -> bool:
        core = layer.attn
        return core_recipe in rewire.recipes_of(core) and not (
            "forward" in core.__dict__
            or not rewire.runs_its_recipes(core)
            or core._forward_hooks
            or core._forward_pre_hooks
            or core._backward_hooks
            or core._backward_pre_hooks
            or private.has_global_forward_hooks()
        )

    def by_attribute(layer: Any) -> bool:
        core = getattr(layer, _CORE_ATTRIBUTE)
        is_ours = isinstance(core, functools.partial) and core.func is v2
        return is_ours and layer.decoder_method == "default"

    def by_global(layer: Any) -> bool:
        return scope[callee] is probed and (callee == _V1 or layer.method == "default")

    if callee:
        return by_global
    return by_attribute if _CORE_ATTRIBUTE in stock.forward.__code__.co_names else by_module


def switch(module: nn.Module) -> rewire.Undo | None:
    """Switch one module if it runs deformable attention, and return how to switch it back."""
    layer = type(module)
    if layer.__name__ == _CORE_CLASS and _is_stock(layer.forward, _CORE_CLASS):
        return rewire.replace_forward(module, core_recipe)
    if _is_stock(core := vars(module).get(_CORE_ATTRIBUTE), _V2):
        return rewire.replace_attribute(module, _CORE_ATTRIBUTE, functools.partial(v2, core))
    if _stock_global(layer) is not None:
        return rewire.replace_forward(module, global_recipe)
    return None
