"""Finds deformable attention in the detectors' own repositories, and in mmcv.

Their functions share names but not layouts, and forks change them, so a numerical probe decides.
Pickles of patched models refer to this module's public functions by name.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gatherops._patching import rewire
from gatherops._patching.fallback import SAMPLING_TARGETS, runs_on
from gatherops._patching.transformers_deform_attn import run_or_stock
from gatherops.compat import mmcv

_ATTRIBUTE = "ms_deformable_attn_core"
_GLOBALS = ("ms_deform_attn_core_pytorch", "multi_scale_deformable_attn_pytorch")
# What mmcv, Grounding DINO and BEVFormer call in place of the second on a GPU.
_EXTENSIONS = ("MultiScaleDeformableAttnFunction", "MultiScaleDeformableAttnFunction_fp32")
_MODES = {"default": "bilinear", "discrete": "discrete"}
# The value is [B, S, M, D]; or [B, M, D, S], with weights [B, Q, M, L * P]; or that, split by
# level.
_LAYOUTS = ("channels last", "pixels last", "by level")
_UNKNOWN = "its sampling function does not compute what ours does"


def _as_stock_takes(layout: str, value: Tensor, shapes: Any) -> Any:
    if layout == "channels last":
        return value
    value = value.permute(0, 2, 3, 1)
    if layout == "pixels last":
        return value.contiguous()
    return value.split([int(height) * int(width) for height, width in shapes], -1)


def _as_we_take(layout: str, value: Any) -> Tensor:
    if layout == "by level":
        return torch.cat([level.permute(0, 3, 1, 2) for level in value], 1)
    return value if layout == "channels last" else value.permute(0, 3, 1, 2)  # type: ignore[no-any-return]


class StandIn:
    """In place of a stock function, which keeps the calls that ours would answer differently."""

    def __init__(self, stock: Callable[..., Tensor], layout: str) -> None:
        self.stock, self.layout = stock, layout
        parameters = list(inspect.signature(stock).parameters.values())[4:]
        self.defaults = {parameter.name: parameter.default for parameter in parameters}

    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self.stock, self.layout)

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        """What the stock function gives."""
        if len(arguments) < 4:
            return self.stock(*arguments, **keywords)
        value, given_shapes, locations, weights, *rest = arguments
        given = dict(zip(self.defaults, rest, strict=False)) | keywords
        shapes = given.pop("value_spatial_shapes_hw", None) or given_shapes
        points = given.pop("num_points_list", None)
        mode = _MODES.get(given.pop("method", self.defaults.get("method", "default")))
        if (
            mode is None
            or not runs_on(locations, SAMPLING_TARGETS)
            or any(
                name not in self.defaults or x is not self.defaults[name]
                for name, x in given.items()
            )
            # The stock code clamps x by the height.
            or (mode == "discrete" and any(height != width for height, width in shapes))
        ):
            return self.stock(*arguments, **keywords)

        def as_stock(value: Tensor, locations: Tensor, our_weights: Tensor) -> Tensor:
            value = _as_stock_takes(self.layout, value, shapes)
            return self.stock(
                value,
                given_shapes,
                locations,
                our_weights.reshape(weights.shape),
                *rest,
                **keywords,
            )

        if points is None and locations.dim() == 5:
            points = [locations.shape[3] // len(shapes)] * len(shapes)
        tensors = (
            _as_we_take(self.layout, value),
            shapes,
            locations,
            weights.reshape(locations.shape[:-1]),
        )
        return run_or_stock(as_stock, *tensors, points_per_level=points, mode=mode)


def _agrees(stand_in: StandIn, shapes: Sequence[tuple[int, int]]) -> bool:
    random = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.rand(shape, generator=random, dtype=torch.float32) * 1.4 - 0.2

    listed = "num_points_list" in stand_in.defaults
    value = _as_stock_takes(stand_in.layout, draw(2, sum(h * w for h, w in shapes), 3, 8), shapes)
    locations = draw(2, 7, 3, 6, 2) if listed else draw(2, 7, 3, 2, 3, 2)
    weights = (
        draw(2, 7, 3, 6) if listed or stand_in.layout == "pixels last" else draw(2, 7, 3, 2, 3)
    )
    arguments = value, torch.tensor(shapes), locations, weights, *[[2, 4]] * listed
    try:
        expected = stand_in.stock(*arguments)
    except Exception:  # It takes another layout.
        return False
    actual = stand_in(*arguments)
    return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)


def _stand_in_for(stock: Callable[..., Tensor]) -> StandIn | None:
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        for layout in _LAYOUTS:
            stand_in = StandIn(stock, layout)
            if _agrees(stand_in, [(5, 5), (3, 3)]) and (
                stand_in.defaults.get("method") == "discrete" or _agrees(stand_in, [(4, 7), (3, 2)])
            ):
                return stand_in
    return None


@functools.cache
def _stand_in_for_global(stock: Callable[..., Tensor]) -> StandIn | None:
    return _stand_in_for(stock)


def _sampling_global(layer: type[nn.Module]) -> tuple[str, Any] | None:
    for name in _GLOBALS:
        stock = rewire.global_used_by(layer.forward, name)
        if inspect.isfunction(stock) and not stock.__module__.startswith("gatherops."):
            return name, stock
    return None


class _Extension:
    """In place of an autograd function on a compiled extension, which may not even be built."""

    def __init__(self, real: Callable[[], Any]) -> None:
        self._real, self._seen = real, real()

    def apply(self, value: Tensor, *others: Any) -> Any:
        is_ours = self._real() is self._seen and runs_on(value, SAMPLING_TARGETS)
        return (mmcv.MultiScaleDeformableAttnFunction if is_ours else self._real()).apply(
            value, *others
        )


def global_recipe(stock: type[nn.Module]) -> Callable[..., Any]:
    """For layers whose `forward` calls a function of its module."""
    name, probed = _sampling_global(stock) or ("", None)
    ours = probed and _stand_in_for_global(probed)
    if not ours:  # A pickle from another version of the detector.
        return stock.forward

    def unless_replaced(real: Callable[[], Any]) -> Callable[..., Any]:
        return lambda *arguments, **keywords: (ours if real() is probed else real())(
            *arguments, **keywords
        )

    forward = rewire.with_global(stock.forward, name, unless_replaced)
    for extension in _EXTENSIONS:
        if rewire.global_used_by(stock.forward, extension) is not None:
            forward = rewire.with_global(forward, extension, _Extension)
    return forward


def may_sample(forward: Callable[..., Any]) -> bool:
    """Whether a class's `forward` names a sampling function that `switch` looks for."""
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and not {_ATTRIBUTE, *_GLOBALS}.isdisjoint(code.co_names)


def switch(module: nn.Module) -> rewire.Undo | None:
    """Switch one module if it is such a layer, and return how to switch it back."""
    if rewire.stock_class(module).__module__.startswith("transformers."):
        return None
    core = vars(module).get(_ATTRIBUTE)
    function = getattr(core, "func", core)
    if (
        core is not None
        and inspect.isfunction(function)
        and not function.__module__.startswith("gatherops.")
    ):
        if (stand_in := _stand_in_for(core)) is None:
            raise rewire.CannotRewireError(_UNKNOWN)
        return rewire.replace_attribute(module, _ATTRIBUTE, stand_in)
    if (found := _sampling_global(type(module))) is None:
        return None
    if _stand_in_for_global(found[1]) is None:
        raise rewire.CannotRewireError(_UNKNOWN)
    return rewire.replace_forward(module, global_recipe)
