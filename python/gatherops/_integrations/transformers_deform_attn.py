"""Finds deformable attention in transformers models, which reach it in three ways.

Pickles of patched models refer to this module's public functions by name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

from torch import Tensor, nn

from gatherops._deform_attn import deform_attn, widen_to_fit
from gatherops._integrations import rewire
from gatherops._library import runs_on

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


def _run(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """`deform_attn`, with the type promotion that the stock code gets from torch."""
    locations, weights = widen_to_fit(value, locations, weights)
    return deform_attn(value, shapes, locations, weights, **options)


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
        points = (sampling_locations, attention_weights)
        if runs_on(value):
            # As in the stock code, the list alone says where the levels lie.
            return _run(value, value_spatial_shapes_list, *points)
        tables = (value_spatial_shapes, value_spatial_shapes_list, level_start_index)
        return stock.forward(self, value, *tables, *points, im2col_step)

    return forward


def _v1(stock: Callable[..., Tensor], value: Tensor, *arguments: Any) -> Tensor:
    return (_run if runs_on(value) else stock)(value, *arguments)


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
    inputs = (value, value_spatial_shapes, sampling_locations, attention_weights)
    if runs_on(value) and method in _MODES:
        return _run(*inputs, points_per_level=num_points_list, mode=_MODES[method])
    return stock(*inputs, num_points_list, method)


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
    stand_in = functools.partial(_STAND_INS[name], rewire.global_used_by(stock.forward, name))
    return rewire.with_global(stock.forward, name, stand_in)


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
